"""The same work on Absurd, with a worker in a process of its own."""

import os
import time
from contextlib import nullcontext
from functools import partial

import psycopg
from absurd_sdk import Absurd
from absurdctl import BUNDLED_SCHEMA_SQL

from . import measuring

connection = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
app = Absurd(connection)


@app.register_task("count")
def count(steps, context):
    return sum(context.step("step", lambda n=number: n) for number in range(steps))


def work(threads, batch):
    print(flush=True)
    # It has no wake-up, and its default poll of 250 ms would count against it.
    app.start_worker(concurrency=threads, batch_size=batch, poll_interval=0.01)


def _worker(threads, batch):
    connection.execute(BUNDLED_SCHEMA_SQL)
    app.create_queue()
    return measuring.peer_worker(__spec__.name, threads=threads, batch=batch)


def _trigger(runs, steps, singly=False):
    with nullcontext() if singly else connection.transaction():
        return [app.spawn("count", steps)["task_id"] for _ in range(runs)]


def _ask(sql, *parameters):
    return connection.execute(sql, parameters).fetchone()[0]


def _wait(runs):
    measuring.wait_until(lambda: _ask("SELECT count(completed_at) FROM absurd.r_default") == runs)


def _check(task_ids, steps):
    assert all(app.fetch_task_result(each).result == measuring.total(steps) for each in task_ids)


def throughput(runs, steps, threads, batch, singly=False):
    with _worker(threads, batch):
        _trigger(1, 1)
        _wait(1)
        began = time.time()
        task_ids = _trigger(runs, steps, singly)
        _wait(runs + 1)
    _check(task_ids, steps)
    seconds = _ask("SELECT max(completed_at) FROM absurd.r_default").timestamp() - began
    return {"steps/s": runs * steps / seconds}


def step_cost(runs, steps):
    task_ids = []
    with _worker(threads=1, batch=32) as worker:
        trigger, wait = lambda: task_ids.extend(_trigger(runs, steps)), partial(_wait, runs)
        figures = measuring.step_cost(connection.cursor(), worker, trigger, wait, runs * steps)
    _check(task_ids, steps)
    return figures


if __name__ == "__main__":
    measuring.serve(throughput, step_cost, work)
