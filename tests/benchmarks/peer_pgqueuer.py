"""The same tasks on PgQueuer, on asyncpg and uvloop."""

import os

import asyncpg
import psycopg
import uvloop
from pgqueuer import AsyncpgDriver, Queries, QueueManager

from . import measuring

URL = os.environ["DATABASE_URL"]
run = uvloop.new_event_loop().run_until_complete


async def _connect():
    return Queries(AsyncpgDriver(await asyncpg.connect(URL)))


async def _work(batch):
    manager = QueueManager(await _connect())

    @manager.entrypoint("nothing")
    async def nothing(job):
        measuring.note_task(int(job.payload))

    print(flush=True)
    await manager.run(batch_size=batch)


def work(batch):
    run(_work(batch))


def tasks(count, batch):
    """It stores no results, so a task's logged success counts as its result."""
    queries, connection = run(_connect()), psycopg.connect(URL, autocommit=True)
    run(queries.install())

    def are_stored():
        sql = "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'"
        return connection.execute(sql).fetchone() == (count,)

    _, enqueued = measuring.enqueue_tasks(lambda: run(queries.enqueue("nothing", b"%d" % count)), count)
    with measuring.peer_worker(__spec__.name, batch=batch) as worker:
        return enqueued | measuring.drain_tasks(worker, are_stored, count)


if __name__ == "__main__":
    measuring.serve(tasks, work)
