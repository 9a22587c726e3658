"""This app's side of the groups on streams and batches. The workflows are found by their dotted paths."""

import asyncio
import statistics
import time

from . import measuring, ours  # first, since it sets Django up

# isort: split
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.db.backends.signals import connection_created

from workflow_app import Client
from workflow_app.models import RunStep, StreamChunk, WorkflowRun

from .watched import Fills, Floods, Ticks


def flood(count):
    with ours.workers():
        seconds = Client().result(run_id := Client().trigger(Floods, count))
    assert sum(each.kind == "data" for each in Client().stream(run_id)) == count
    return {"s": seconds, "chunks": StreamChunk.objects.count()}


def readers(count, runs):
    """Each value is the time at which it was emitted."""
    queries, delays = [], []

    def note(execute, *arguments):
        queries.append(None)
        return execute(*arguments)

    async def read(run_id):
        async for event in Client().astream(run_id):
            if event.kind == "data":
                delays.append(1000 * (time.time() - event.value))

    async def read_all():
        await asyncio.gather(*(read(run_ids[number % runs]) for number in range(count)))

    with ours.workers():
        run_ids = Client().trigger_many(Ticks, [200] * runs, delay=2)
        connection_created.connect(
            lambda connection, **_: connection.execute_wrappers.append(note), weak=False
        )
        began = time.monotonic()
        asyncio.run(read_all())
    assert len(delays) == 200 * count
    slowest = statistics.quantiles(delays, n=100)[-1]
    return {
        "median ms": statistics.median(delays),
        "99% ms": slowest,
        "queries/s": len(queries) / (time.monotonic() - began),
    }


def batches(count, is_replayed):
    Group.objects.bulk_create(Group(name=number) for number in range(count))
    sizes = []
    with ours.workers() as [worker]:
        run_id = Client().trigger(Fills, [] if is_replayed else None)
        steps = RunStep.objects.filter(state="succeeded")
        measuring.wait_until(
            lambda: WorkflowRun.objects.exclude(ended_at=None).exists(),
            lambda: sizes.append(measuring.resident_megabytes(worker.pid)),
        )
        assert Client().result(run_id) == count
    ends, fifth = list(steps.order_by("number").values_list("ended_at", flat=True)), count // 5
    early, late = (fifth / (ends[start + fifth] - ends[start]).total_seconds() for start in (0, -fifth - 1))
    return {"early": early, "late": late, "growth MB": sizes[-1] - sizes[len(sizes) // 5]}


if __name__ == "__main__":
    call_command("migrate", "auth", verbosity=0)
    call_command("migrate", "workflow_app", verbosity=0)
    measuring.serve(flood, readers, batches)
