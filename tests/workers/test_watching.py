"""Streams and batches, with real workers."""

import asyncio
import os
import signal
from collections import Counter

import pytest
from django.db import connections

from tests.support.processes import eventually
from workflow_app import Client
from workflow_app.models import EngineMessage, StreamChunk

from .project.models import Write
from .project.watched import Chorus, Fills, Talks
from .runs import on_postgresql


@pytest.fixture(autouse=True)
def _other_threads_share_the_database(deployment, monkeypatch):
    monkeypatch.setitem(connections.settings, "default", connections["default"].settings_dict)


@pytest.mark.parametrize("atomic", [False, pytest.param(True, marks=on_postgresql)])
def test_a_live_reader_gets_a_rollback_when_the_worker_dies(deployment, runs, desk, atomic):
    deployment.worker("--processes", 1)
    [run_id] = runs.start(Talks, atomic=atomic)
    first = next(reader := Client().stream(run_id, timeout=60))

    os.kill(runs.visitors()[0].pid, signal.SIGKILL)
    runs.visitors(2)
    desk.open("step")

    rollback, *rest = reader
    assert (first.value, rollback.kind, rollback.attempt) == ("before", "rollback", first.attempt)
    assert [each.value for each in rest] == ["before", "after", "succeeded"]


def test_what_a_crash_leaves_is_taken_back_at_the_runs_end(deployment, runs):
    deployment.worker("--processes", 1)
    [run_id] = runs.start(Talks, 1, {"retries": 0})
    next(reader := Client().stream(run_id, timeout=60))

    os.kill(runs.visitors()[0].pid, signal.SIGKILL)

    assert [each.kind for each in reader] == ["rollback", "end"]
    assert [each.kind for each in Client().stream(run_id)] == ["end"]


def test_an_attempt_that_has_lost_its_lease_adds_nothing(deployment, runs):
    worker = deployment.worker()
    runs.start(Talks)
    [step] = runs.visitors()
    eventually(StreamChunk.objects.exists)

    EngineMessage.objects.update(lease="of another worker")
    step.release()

    worker.says("after its lease was lost")
    assert [each.values_json for each in StreamChunk.objects.all()] == ['["before"]']


def test_readers_miss_nothing_of_members_that_emit_side_by_side(deployment, runs):
    deployment.workers(2)
    [run_id] = runs.start(Chorus)

    async def read():
        return [each async for each in Client().astream(run_id, timeout=60) if each.kind == "data"]

    async def read_together():
        return await asyncio.gather(*(read() for _ in range(20)))

    first, *others = asyncio.run(read_together())
    assert [each.offset for each in first] == list(range(1, 401))
    assert [each.value for each in first if each.step == "voice 3"] == list(range(100))
    assert others == [first] * 19


def test_atomic_batches_handle_each_row_once_through_a_kill_a_pause_and_a_cancel(deployment, runs, desk):
    Write.objects.bulk_create(Write(step="to do", run_id=n) for n in range(60))
    deployment.worker("--processes", 1)
    [run_id] = runs.start(Fills)

    def let_pass(count):
        for _ in range(count):
            runs.visitors()[0].release()

    let_pass(2)
    os.kill((step := runs.visitors()[0]).pid, signal.SIGKILL)
    step.release()
    let_pass(2)
    Client().pause(run_id=run_id)
    Client().unpause(run_id=run_id)
    let_pass(1)
    runs.visitors()
    Client().cancel(run_id)
    desk.open("step")

    assert runs.results(Client().resume(run_id)) == [60]
    assert Counter(Write.objects.values_list("step", "run_id")) == {("done", str(n)): 1 for n in range(60)}
