"""This app's side, with each of the things that decide which work goes next."""

import time

from . import measuring, ours  # first, since it sets Django up

# isort: split
from django.core.management import call_command
from django.db import transaction
from django.db.models import Max

from workflow_app import Client, FlowControl
from workflow_app.models import WorkflowRun

STEPS = 1


def backlog(runs, priorities=1, fairness_keys=0, paused=0, unserved=0):
    """A worker starts on ``runs`` that are all due, so sorting them is part of the time."""
    client = Client()
    if (paused or unserved) and not WorkflowRun.objects.exists():
        client.pause(queue="paused")
        client.trigger_many("count", [1] * (paused or unserved), queue="paused" if paused else "unserved")
        with ours.workers(1, "--queues", "default,paused") as [worker]:
            measuring.wait_until_idle(worker)
    measured = ours.new_runs()
    with transaction.atomic():
        for number in range(kinds := fairness_keys or priorities):
            key = f"tenant-{number}" if fairness_keys else None
            priority = number if priorities > 1 else None
            client.trigger_many("count", [STEPS] * (runs // kinds), priority=priority, fairness_key=key)
    newest = measured.order_by("id" if priorities > 1 else "-id")[:1]
    with ours.workers(1, "--queues", "default,paused"):
        began = time.time()
        ours.wait_until(lambda: newest.get().ended_at and not measured.filter(ended_at=None).exists())
    assert measured.filter(state="succeeded", result_json=str(measuring.total(STEPS))).count() == runs
    return {"steps/s": runs * STEPS / (measured.aggregate(last=Max("ended_at"))["last"].timestamp() - began)}


def newcomer(runs, limited):
    """From the trigger of another tenant's run to its end, right after a flood has committed."""
    client, limit = Client(), FlowControl("shared", parallelism=5) if limited else None
    with ours.workers():
        with transaction.atomic():
            client.trigger_many("count", [STEPS] * runs, fairness_key="flood", flow_control=limit)
        began = time.time()
        run = WorkflowRun.objects.filter(
            run_id=client.trigger("count", 1, fairness_key="late", flow_control=limit)
        )
        ours.wait_until(lambda: run.get().ended_at)
    return {"s": run.get().ended_at.timestamp() - began}


if __name__ == "__main__":
    call_command("migrate", "workflow_app", verbosity=0)
    measuring.serve(backlog, newcomer)
