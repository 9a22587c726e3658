"""Steps that time out or are told to stop, in a real worker."""

from uuid import uuid4

import pytest

from tests.support.processes import eventually
from workflow_app import Client
from workflow_app.models import EngineMessage

from .project.models import Write
from .project.timed import Charges, Stops, TimesOut
from .runs import on_postgresql, query

DELIVERY_TIMEOUT = 2


@pytest.fixture(scope="module", autouse=True)
def worker(deploy):
    with deploy() as deployment:
        deployment.configure(DELIVERY_TIMEOUT=DELIVERY_TIMEOUT)
        yield deployment.worker()


@pytest.fixture(autouse=True)
def _no_writes():
    Write.objects.all().delete()


def writes():
    return list(Write.objects.order_by("id").values_list("step", flat=True))


def running(key):
    return sum(each.running for each in Client().flow_keys(key))


def test_an_attempt_that_hangs_can_no_longer_commit(runs, desk):
    [run_id] = runs.start(TimesOut, timeout=0.7, atomic=True)

    hung, _ = runs.visitors(2)
    desk.open("step")

    [attempt] = runs.results(run_id)
    assert (attempt > hung.retried, writes()) == (True, [f"attempt {attempt}"])


def test_the_retry_waits_for_the_slot_until_the_code_has_stopped(runs, desk):
    key = uuid4().hex
    [run_id] = runs.start(TimesOut, timeout=0.3, key=key)
    [hung] = runs.visitors()

    eventually(lambda: runs.held_back(key))

    assert [attempt.message for attempt in runs.log(run_id).failed_attempts] == [
        "StepTimeout: The attempt took longer than its timeout of 0.3s."
    ]
    assert (desk.visits(), running(key)) == ([hung], 1)
    desk.open("step")
    assert runs.results(run_id) != [0]


def test_code_that_never_stops_gives_its_slot_up_and_its_last_timeout_is_caught(runs, desk):
    key = uuid4().hex
    [run_id] = runs.start(TimesOut, timeout=0.1, key=key, retries=0)

    assert runs.results(run_id) == ["StepTimeout"]
    assert (len(desk.present()), running(key)) == (1, 0)


def test_an_undo_waits_for_the_code_of_a_step_that_has_timed_out(runs, desk):
    [run_id] = runs.start(Charges)
    [charge] = runs.visitors()
    eventually(lambda: "timed out is still running" in Client().status(run_id).reason)

    charge.release()

    assert (runs.ended(run_id)[0].state, writes()) == ("failed", ["charge", "refund"])


def test_an_undo_does_not_wait_for_ever(runs, desk):
    assert (runs.ended(*runs.start(Charges))[0].state, writes()) == ("failed", ["refund"])
    assert len(desk.present()) == 1


def test_a_timeout_may_exceed_the_delivery_timeout(runs, desk):
    [patient] = runs.start(TimesOut, timeout="1h", retries=0)
    runs.visitors()

    assert runs.results(*runs.start(TimesOut, retries=0)) == ["DeliveryTimeout"]
    desk.open("step")
    assert runs.results(patient) == [0]


@on_postgresql
def test_a_running_query_is_canceled(runs):
    [run_id] = runs.start(TimesOut, timeout=0.5, atomic=True, retries=0, sleeps_in_query=True)

    assert (runs.results(run_id), writes()) == (["StepTimeout"], [])
    assert not query("SELECT count(*) FROM pg_stat_activity WHERE query = 'SELECT pg_sleep(60)'")


@pytest.mark.parametrize(
    ("is_async", "force", "written"),
    [(False, False, ["stopped", "undone"]), (True, False, ["stopped", "undone"]), (False, True, ["stopped"])],
)
def test_a_cancel_stops_the_step_before_its_saga_is_undone(runs, desk, is_async, force, written):
    desk.open("step")
    [run_id] = runs.start(Stops, is_async=is_async)
    eventually(desk.visits)

    Client().cancel(run_id, force=force)

    assert runs.ended(run_id)[0].state == "canceled"
    assert eventually(writes) == written


def test_a_step_is_told_when_its_lease_is_lost(runs, desk):
    desk.open("step")
    [run_id] = runs.start(Stops, options={"retries": 0})
    eventually(desk.visits)

    EngineMessage.objects.filter(root=run_id).update(lease="of a worker that has died", due=0)

    assert "WorkerLost" in runs.ended(run_id)[0].error
    eventually(lambda: sorted(writes()) == ["stopped", "undone"])
