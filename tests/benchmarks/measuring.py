"""What both sides measure with. It needs nothing but the standard library, as the peers import it too."""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

TRIGGERS = 40
TIMEOUT = 900
_task_numbers = itertools.count(1)


def serve(*scenarios):
    """Run the scenario that the command line names, and print its figures."""
    name, arguments = sys.argv[1], json.loads(sys.argv[2])
    print(json.dumps({scenario.__name__: scenario for scenario in scenarios}[name](**arguments)))


def total(steps):
    """The result of the workflow that every side runs."""
    return sum(range(steps))


def wait_until(condition, each_time=lambda: None, pause=0.25):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the runs did not end"
        each_time()
        time.sleep(pause)


@contextmanager
def peer_worker(module, **arguments):
    """A process in the scenario ``work`` of a peer's module, which prints a line once it is ready."""
    command = [sys.executable, "-m", module, "work", json.dumps(arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline(), "the worker did not start"
            yield process
        finally:
            process.kill()


def enqueue_tasks(enqueue, count):
    """One by one, with no worker running. The first call warms up. Returns the calls' values and the rate."""
    values = [enqueue()]
    began = time.perf_counter()
    values += [enqueue() for _ in range(count - 1)]
    return values, {"enqueues/s": (count - 1) / (time.perf_counter() - began)}


def note_task(count):
    """The body of every side's task. The first and the last of ``count`` tasks print the time."""
    if next(_task_numbers) in (1, count):
        os.write(1, b"task at %f\n" % time.time())  # Celery replaces sys.stdout
    return count


def drain_tasks(worker, are_stored, count):
    """From the start of the worker's first task until another connection sees every result.

    Polling begins with the last task, so that it takes no processor time from the others.
    """
    times = (float(line.split()[-1]) for line in worker.stdout if line.startswith(b"task at "))
    began, _ = itertools.islice(times, 2)
    wait_until(are_stored, pause=0.005)
    return {"tasks/s": count / (time.time() - began)}


def median_latency(trigger, ended_at):
    """Milliseconds from a trigger to the run's stored end. The gaps are uneven, to miss a poll's beat."""
    gaps, begun = random.Random(0), {}
    for _ in range(TRIGGERS):
        began = time.time()
        begun[trigger()] = began
        time.sleep(gaps.uniform(0.1, 0.15))
    time.sleep(1)
    return 1000 * statistics.median(ended_at(run) - began for run, began in begun.items())


def median_call(function, prepare, repeats):
    """Milliseconds, after a warm-up. ``prepare`` makes each call's argument, and is not timed."""
    times = []
    for _ in range(repeats + 5):
        argument = prepare()
        began = time.perf_counter()
        function(argument)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times[5:])


def idle_cpu(pid, seconds=5):
    """Percent of one core."""

    def used():
        return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))

    before = used()
    time.sleep(seconds)
    return (used() - before) / 1e9 / seconds * 100


def wait_until_idle(worker):
    wait_until(lambda: idle_cpu(worker.pid, seconds=1) < 5)


def processor_ms(pid):
    """Of all the threads that the process has or had. The number is that of clock_getcpuclockid(3)."""
    return 1000 * time.clock_gettime(~pid << 3 | 2)


def step_cost(cursor, worker, trigger, wait, steps):
    """What a step costs PostgreSQL and the worker, with its share of its run's trigger and end.

    ``cursor`` is of the connection that triggers and waits. Its waiting is not counted.
    """

    def ask(sql):
        cursor.execute(sql)
        return [row[0] for row in cursor.fetchall()]

    def server_ms():
        used = {}
        for pid in ask("SELECT pid FROM pg_stat_activity"):
            with suppress(OSError):  # it has just ended
                used[pid] = processor_ms(pid)
        return used

    cursor.execute("CREATE EXTENSION pg_stat_statements")
    [own], [position] = ask("SELECT pg_backend_pid()"), ask("SELECT pg_current_wal_insert_lsn()::text")
    before, worker_before = server_ms(), processor_ms(worker.pid)
    ask("SELECT pg_stat_statements_reset()")
    trigger()
    triggered = {own: processor_ms(own)}
    cursor.execute("SET pg_stat_statements.track = none")
    wait()
    totals = {
        "worker ms": processor_ms(worker.pid) - worker_before,
        "server ms": sum(used - before.get(pid, 0) for pid, used in (server_ms() | triggered).items()),
        "WAL bytes": ask(f"SELECT pg_current_wal_insert_lsn() - '{position}'")[0],
        "statements": ask("SELECT sum(calls) FROM pg_stat_statements")[0],
    }
    return {unit: float(value) / steps for unit, value in totals.items()}


def resident_megabytes(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) / 1024
