"""Flow control across two worker processes.

Each takes one step at a time. So while one is in a step, it is the other that holds messages back,
and two steps that overlap are in two processes.
"""

from uuid import uuid4

import pytest

from tests.support.processes import eventually
from workflow_app import Client, FlowControl
from workflow_app.models import Delivery

from .project.workflows import After, Calls, OneStep, Quick, ThenSleeps, TwoKeys

PLACES = ["nothing", "run", "sleep", "group", "call", "invoke", "wait"]


@pytest.fixture(scope="module", autouse=True)
def workers(deploy):
    with deploy() as deployment:
        yield deployment.workers(2, "--concurrency", 1)


@pytest.fixture
def key():
    return uuid4().hex


def under_run_limit():
    return {"flow_control": FlowControl(uuid4().hex, parallelism=5)}


def start_after(place, runs, desk, **payload):
    desk.open("third-party")
    run_ids = runs.start(After, 3, under_run_limit(), after=place, **payload)
    for run_id in run_ids if place == "wait" else []:
        eventually(lambda run_id=run_id: Client().waiters(run_id))
    for run_id in run_ids if place == "wait" else []:
        Client().notify(run_id)
    return run_ids


def sole_visitor(runs, desk, key, others, place="step"):
    """Wait until the others have come as far as they can, and see that they did not get in."""
    eventually(
        lambda: len(desk.present(place)) > 1 or (desk.present(place) and runs.held_back(key) == others)
    )
    [visitor] = desk.present(place)
    return visitor


@pytest.mark.parametrize("place", PLACES)
def test_a_limit_of_one_holds_for_a_step_after(place, runs, desk, key):
    run_ids = start_after(place, runs, desk, key=key)

    for others in (2, 1, 0):
        sole_visitor(runs, desk, key, others).release()

    runs.results(*run_ids)
    assert sorted(each.run_id for each in desk.visits()) == sorted(run_ids)


@pytest.mark.parametrize("place", PLACES)
def test_without_settings_steps_overlap_after(place, runs, desk, workers):
    run_ids = start_after(place, runs, desk)

    assert {each.pid for each in runs.visitors(2)} == {each.pid for each in workers}

    desk.open("step")
    runs.results(*run_ids)


def test_in_a_group_each_key_keeps_its_limit_and_neither_waits_for_the_other(runs, desk, key):
    [run_id] = runs.start(TwoKeys, 1, under_run_limit(), key=key)
    [stays] = runs.visitors(1, "a")

    for _ in range(3):
        [passes] = runs.visitors(1, "b")
        passes.release()
    assert sole_visitor(runs, desk, f"{key}a", 2, "a") is stays
    for others in (2, 1, 0):
        sole_visitor(runs, desk, f"{key}a", others, "a").release()

    runs.results(run_id)
    assert len(desk.visits("a")) == len(desk.visits("b")) == 3


def test_in_a_group_the_second_key_keeps_its_limit_too(runs, desk, key):
    desk.open("a")
    [run_id] = runs.start(TwoKeys, 1, under_run_limit(), key=key)

    for others in (2, 1, 0):
        sole_visitor(runs, desk, f"{key}b", others, "b").release()

    runs.results(run_id)
    assert len(desk.visits("b")) == 3


@pytest.mark.parametrize(("watched", "other"), ["ab", "ba"])
def test_without_settings_the_members_of_a_group_overlap(watched, other, runs, desk):
    desk.open(other)
    [run_id] = runs.start(TwoKeys, 1, under_run_limit())

    assert len({each.pid for each in runs.visitors(2, watched)}) == 2

    desk.open(watched)
    runs.results(run_id)


def test_of_two_processes_that_race_for_the_last_slot_one_gets_it(runs, desk, key):
    for _ in range(8):
        # Both messages appear in one commit, and both workers are idle.
        run_ids = runs.start(OneStep, 2, {"flow_control": FlowControl(key, parallelism=1)})

        sole_visitor(runs, desk, key, 1).release()
        runs.visitors(1)[0].release()

        runs.results(*run_ids)


def test_a_rate_is_shared_by_the_processes(runs, desk, key, workers):
    run_ids = runs.start(OneStep, 5, key=key, limits={"rate": 3, "period": "1h"})
    assert {each.pid for each in runs.visitors(2)} == {each.pid for each in workers}

    desk.open("step")

    eventually(lambda: sum(runs.log(each).state == "succeeded" for each in run_ids) >= 3)
    eventually(lambda: len(desk.visits()) + runs.held_back(key) == 5)
    assert len(desk.visits()) == 3
    assert Client().cancel(*run_ids) == 2


def test_what_a_rate_holds_back_starts_in_the_next_period(runs, desk, key):
    desk.open("step")
    run_ids = runs.start(OneStep, 3, key=key, limits={"rate": 2, "period": 1})

    runs.results(*run_ids)

    deliveries = Delivery.objects.filter(run__run_id__in=run_ids)
    accepted = min(each.run.created_at for each in deliveries)
    last_start = max(each.started_at for each in deliveries.filter(step_name="step"))
    assert (last_start - accepted).total_seconds() >= 1


def test_a_run_that_sleeps_holds_no_slot(runs, desk, key):
    run_ids = runs.start(ThenSleeps, 2, key=key)
    first = sole_visitor(runs, desk, key, 1)

    first.release()

    [second] = runs.visitors(1)
    assert {first.run_id, second.run_id} == set(run_ids)
    assert Client().cancel(*run_ids) == 2


def test_a_canceled_run_keeps_its_slot_until_its_step_returns_and_the_result_changes_nothing(runs, desk, key):
    [canceled] = runs.start(OneStep, key=key)
    [first] = runs.visitors(1)
    Client().cancel(canceled)

    [waiting] = runs.start(OneStep, key=key)
    assert sole_visitor(runs, desk, key, 1) is first
    desk.open("step")

    runs.results(waiting)
    log = runs.log(canceled)
    assert (log.state, log.result) == ("canceled", None)
    assert [step for step in log.steps if step.state == "succeeded"] == []


def test_a_slow_third_party_does_not_stop_the_steps_of_other_runs(runs, desk):
    calling = runs.start(Calls, 3)
    runs.visitors(2, "third-party")  # as many as the workers can take

    runs.results(*runs.start(Quick, 3))

    assert [runs.log(each).state for each in calling] == ["running"] * 3
    desk.open("third-party")
    assert runs.results(*calling) == [204] * 3
