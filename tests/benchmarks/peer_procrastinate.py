"""The same tasks on Procrastinate, with a worker in a process of its own."""

import logging
import os

import procrastinate
import psycopg

from . import measuring

logging.disable(logging.WARNING)  # it warns of an app in the main module
URL = os.environ["DATABASE_URL"]
app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=URL))


@app.task(name="nothing")
async def nothing(count):
    """Procrastinate would hand a plain function to a thread, which is slower."""
    return measuring.note_task(count)


def work(threads):
    print(flush=True)
    app.run_worker(concurrency=threads)


def tasks(count, threads):
    """It stores no results, so a task's stored success counts as its result."""
    connection = psycopg.connect(URL, autocommit=True)

    def are_stored():
        sql = "SELECT count(*) FROM procrastinate_jobs WHERE status = 'succeeded'"
        return connection.execute(sql).fetchone() == (count,)

    with app.open():
        app.schema_manager.apply_schema()
        _, enqueued = measuring.enqueue_tasks(lambda: nothing.defer(count=count), count)
    with measuring.peer_worker(__spec__.name, threads=threads) as worker:
        return enqueued | measuring.drain_tasks(worker, are_stored, count)


if __name__ == "__main__":
    measuring.serve(tasks, work)
