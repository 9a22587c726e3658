"""This app's side against Absurd and the task queues."""

import time
from functools import partial

from django.db import transaction
from django.utils.module_loading import import_string

from . import measuring
from .ours import Client, WorkflowRun, call_command, connection, new_runs, warm_up, workers

# isort: split
from .workflows import nothing


def _trigger(runs, steps, singly=False):
    client = Client()
    if singly:
        return [client.trigger("count", steps) for _ in range(runs)]
    with transaction.atomic():
        return client.trigger_many("count", [steps] * runs)


def _wait(records, runs):
    measuring.wait_until(lambda: records.exclude(ended_at=None).count() == runs)


def _check(records, runs, result):
    assert records.filter(state="succeeded", result_json=result).count() == runs


def throughput(runs, steps, singly=False):
    """From the first trigger to the last end. Each side has done one run before, and has been idle since."""
    with workers():
        warm_up()
        records, began = new_runs(), time.time()
        _trigger(runs, steps, singly)
        _wait(records, runs)
    _check(records, runs, measuring.total(steps))
    seconds = records.latest("ended_at").ended_at.timestamp() - began
    return {"steps/s": runs * steps / seconds, "ms/step": 1000 * seconds / (runs * steps)}


def tasks(count, as_jobs=False):
    def are_stored():
        return not any(Client().logs(state="running", page_size=1))

    declared = import_string("tests.benchmarks.jobs.nothing") if as_jobs else nothing
    results, enqueued = measuring.enqueue_tasks(lambda: declared.enqueue(count), count)
    with workers() as [worker]:
        drained = measuring.drain_tasks(worker, are_stored, count)
    _check(WorkflowRun.objects, count, count)
    assert {Client().result(getattr(each, "id", each)) for each in results[::-50]} == {count}
    return enqueued | drained


def step_cost(runs, steps):
    with workers() as [worker], connection.cursor() as cursor:
        trigger, wait = partial(_trigger, runs, steps), partial(_wait, WorkflowRun.objects, runs)
        figures = measuring.step_cost(cursor, worker, trigger, wait, runs * steps)
    _check(WorkflowRun.objects, runs, measuring.total(steps))
    return figures


if __name__ == "__main__":
    call_command("migrate", "workflow_app", verbosity=0)
    measuring.serve(throughput, tasks, step_cost)
