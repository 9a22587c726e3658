"""This app's side. The work is done by real ``workflow_worker`` processes, with no supervisor."""

import itertools
import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager, nullcontext
from io import BytesIO

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "tests.benchmarks.settings"
django.setup()

from django.conf import settings  # noqa: E402
from django.core.handlers.wsgi import WSGIRequest  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.db import connection  # noqa: E402
from django.db.models import Max  # noqa: E402
from django.urls import resolve  # noqa: E402

from workflow_app import Client, FlowControl  # noqa: E402
from workflow_app.models import RunStep, WorkflowRun  # noqa: E402

from . import measuring, stub  # noqa: E402
from .measuring import wait_until  # noqa: E402


@contextmanager
def workers(count=1, *arguments):
    call = "import django, sys; django.setup(); django.core.management.call_command(*sys.argv[1:])"
    command = [sys.executable, "-c", f"import django.core.management; {call}", "workflow_worker", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen(command, **pipes) for _ in range(count)]
    try:
        for process in processes:
            assert process.stdout.readline(), "the worker did not start"
        yield processes
    finally:
        for process in processes:
            process.terminate()
            process.communicate()


@contextmanager
def open_snapshot():
    with closing(connection.copy()) as other, other.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        yield


def new_runs():
    """The records of the runs that are triggered from now on."""
    return WorkflowRun.objects.filter(id__gt=WorkflowRun.objects.aggregate(last=Max("id"))["last"] or 0)


def warm_up(name="count"):
    """Finish one run, so that what is measured does not pay for the worker's imports."""
    run = WorkflowRun.objects.filter(run_id=Client().trigger(name, 1))
    wait_until(run.filter(state="succeeded").exists, pause=0.05)


def work_off(name, runs, steps, each_time=lambda: None):
    """Queue runs that all fall due at one moment. Returns that moment, and the checked runs."""
    measured = new_runs()
    began = time.time() + 0.5 + runs / 1500
    Client().trigger_many(name, [steps] * runs, not_before=began)
    assert time.time() < began, "the runs fell due before all were queued"
    wait_until(lambda: not measured.filter(ended_at=None).exists(), each_time)
    assert measured.filter(state="succeeded", result_json=str(measuring.total(steps))).count() == runs
    return began, measured


def throughput(runs, steps, name="count", processes=1, ended=0, held=0, snapshot=False):
    is_new = not WorkflowRun.objects.exists()
    if ended and is_new:
        from ..support.crowds import add_ended_runs  # writes to private tables

        add_ended_runs(ended)
    with workers(processes) as [worker, *_], open_snapshot() if snapshot else nullcontext():
        if held and is_new:
            Client().trigger_many("count", [1] * held, flow_control=FlowControl("full", rate=1, period="7d"))
            measuring.wait_until_idle(worker)
        warm_up(name)
        began, measured = work_off(name, runs, steps)
    seconds = measured.aggregate(last=Max("ended_at"))["last"].timestamp() - began
    return {"steps/s": runs * steps / seconds}


def latency():
    def ended_at(run_id):
        run = WorkflowRun.objects.get(run_id=run_id)
        assert run.result == measuring.total(3)
        return run.ended_at.timestamp()

    with workers() as [worker]:
        time.sleep(1)
        milliseconds = measuring.median_latency(lambda: Client().trigger("count", 3), ended_at)
        return {"ms": milliseconds, "idle %": measuring.idle_cpu(worker.pid)}


def limited():
    """From the first step's start to the last one's end, by the steps' own clocks."""
    with workers():
        warm_up()
        runs = new_runs()
        Client().trigger_many("slow", [None] * 100)
        wait_until(lambda: runs.filter(state="succeeded").count() == 100)
    spans = [run.result for run in runs]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == 5
    return {"s": max(end for _, end in spans) - min(start for start, _ in spans)}


def memory(runs, steps):
    samples = []
    with workers() as [worker]:
        work_off("count", runs, steps, lambda: samples.append(measuring.resident_megabytes(worker.pid)))
    quarter = len(samples) // 4
    return {
        "peak MB": max(samples),
        "late growth MB": max(samples[3 * quarter :]) - max(samples[: 3 * quarter]),
    }


def steady(minutes, per_second):
    """The peaks in each third of the time. Nothing but the server's own autovacuum frees space."""
    os.environ["BENCH_KEEP"] = "2m"
    peaks, began = {}, time.monotonic()
    with workers() as [worker], connection.cursor() as cursor:
        for second in range(60 * minutes):
            Client().trigger_many("count", [1] * per_second)
            cursor.execute("SELECT pg_database_size(current_database()) / 1e6::float")
            sizes = {"database": cursor.fetchone()[0], "worker": measuring.resident_megabytes(worker.pid)}
            for name, size in sizes.items():
                key = f"{name} {second // (20 * minutes) + 1}"
                peaks[key] = max(peaks.get(key, 0), size)
            time.sleep(max(began + second + 1 - time.monotonic(), 0))
        wait_until(lambda: not WorkflowRun.objects.exclude(state="succeeded").exists())
    return peaks


def storage(runs, steps):
    def size():
        with connection.cursor() as cursor:
            if connection.vendor == "postgresql":
                cursor.execute("VACUUM FULL")
                cursor.execute("SELECT pg_database_size(current_database())")
            else:
                cursor.execute("VACUUM")
                cursor.execute("SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()")
            return cursor.fetchone()[0]

    before = size()
    with workers():
        work_off("count", runs, steps)
    return {"bytes/step": (size() - before) / (runs * steps)}


def deliver(stub_url, recorded, record, follows=True):
    """``follows``: this process has answered the run's previous delivery, which is not timed."""
    settings.WORKFLOW = {
        "QSTASH_URL": stub_url,
        "QSTASH_TOKEN": "token",
        "CURRENT_SIGNING_KEY": stub.KEY,
        "BASE_URL": stub.BASE_URL,
        "RECORD": record,
    }
    view, numbers = resolve("/count").func, itertools.count()

    def environ(done, number):
        headers, body = stub.delivery(done, f"wfr_{number}", recorded + 1)
        return {
            **{f"HTTP_{name.upper().replace('-', '_')}": value for name, value in headers.items()},
            "REQUEST_METHOD": "POST",
            "PATH_INFO": "/count",
            "CONTENT_LENGTH": str(len(body)),
            "wsgi.input": BytesIO(body.encode()),
        }

    def request(environ):
        response = view(WSGIRequest(environ))
        assert response.status_code == 200, response.content

    def prepare():
        number = next(numbers)
        if follows:
            request(environ(recorded - 1, number))
        return environ(recorded, number)

    milliseconds = measuring.median_call(request, prepare, 100)
    stub.check_published(stub_url, recorded)
    assert RunStep.objects.filter(number=recorded + 1, state="succeeded").exists() == record
    return {"ms": milliseconds}


if __name__ == "__main__":
    call_command("migrate", "workflow_app", verbosity=0)
    measuring.serve(throughput, latency, limited, memory, steady, storage, deliver)
