"""The same work on DBOS."""

import os
import sqlite3
import subprocess
import sys
import threading
import time
from functools import partial

from dbos import DBOS, DBOSClient

from . import measuring

URL = os.environ["DATABASE_URL"].replace("postgres://", "postgresql://")
IS_SQLITE = URL.startswith("sqlite")
may_start = threading.Event()


@DBOS.step()
def step(number):
    return number


@DBOS.workflow(name="count")
def count(steps):
    may_start.wait()
    # With the time, since on SQLite it stores whole seconds. Both sides take it before their last commit.
    return sum(step(number) for number in range(steps)), time.time()


def ended_at(handle, steps):
    result, at = handle.get_result()
    assert result == measuring.total(steps)
    return at


def launch(polling, threads=None):
    if IS_SQLITE:  # its connections leave synchronous at SQLite's default, FULL
        sqlite3.connect(URL.removeprefix("sqlite:///")).execute("PRAGMA journal_mode=WAL").connection.close()
    DBOS(config={"name": "bench", "system_database_url": URL, "log_level": "ERROR"})
    DBOS.launch()
    return DBOS.register_queue("queue", worker_concurrency=threads, polling_interval_sec=polling)


def throughput(runs, steps, threads):
    queue = launch(polling=0.05, threads=threads)
    handles = [queue.enqueue(count, steps) for _ in range(runs)]
    time.sleep(0.2)
    began = time.time()
    may_start.set()
    ended = max(ended_at(handle, steps) for handle in reversed(handles))
    DBOS.destroy()
    return {"steps/s": runs * steps / (ended - began)}


def work():
    may_start.set()
    launch(polling=0.01)
    print(flush=True)
    sys.stdin.read()
    DBOS.destroy()


def latency():
    command = [sys.executable, "-m", __spec__.name, "work", "{}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        time.sleep(2)
        client = DBOSClient(system_database_url=URL)
        options = {"queue_name": "queue", "workflow_name": "count"}
        milliseconds = measuring.median_latency(
            lambda: client.enqueue(options, 3), partial(ended_at, steps=3)
        )
        idle = measuring.idle_cpu(worker.pid)
        worker.communicate()
    return {"ms": milliseconds, "idle %": idle}


if __name__ == "__main__":
    measuring.serve(throughput, work, latency)
