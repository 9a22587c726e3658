"""A delivery can fail after its publish has landed. These are the ways in which that once went wrong."""

from random import Random

import pytest

from workflow_app import FlowControl, steps, views
from workflow_app.engine.worker.dispatcher import InlineWorker

from .faults import DistantEngine, Faults
from .scenarios import Fault

LIMITS = FlowControl("payments", parallelism=1)


@pytest.fixture
def fail(site):
    """Start a run whose first publish suffers a fault, and return its id once that has failed it."""

    def fail(workflow, fault=Fault.PUBLISH_UNCONFIRMED, seed=0):
        broker = DistantEngine(Faults({fault: {0}}), Random(seed))
        site.worker = InlineWorker(lambda path, request, _, on_start: views.deliver(path, request, broker))
        run_id = site.start(site.serve(workflow, "flow"), retries=0)
        assert site.log(run_id).state == "failed"
        return run_id

    return fail


def test_a_recorded_step_is_not_executed_again(site, fail):
    charges = []
    run_id = fail(lambda context: context.run("charge", lambda: charges.append(1) or "paid"))
    assert (site.finish(site.client.resume(run_id)).result, charges) == ("paid", [1])


def test_a_step_that_had_asked_for_its_settings_is_executed_by_one_message(site, fail):
    charges = []
    run_id = fail(lambda context: context.run("charge", lambda: charges.append(1), flow_control=LIMITS))
    run = site.finish(site.client.resume(run_id, flow_control=LIMITS))
    assert (run.state, charges) == ("succeeded", [1])


def test_a_child_that_is_still_running_is_known_as_the_runs_own(site, fail):
    child = site.serve(lambda context: context.sleep("pack", "1h") or "packed", "child")
    run_id = fail(lambda context: context.invoke("ship", child).body)
    assert site.finish(site.client.resume(run_id)).result == "packed"
    assert len(list(site.client.logs(workflow=child))) == 1


@pytest.mark.parametrize("seed", range(4))
def test_a_group_that_was_planned_in_part_is_completed(site, fail, seed):
    members = [steps.Run("pack", lambda: "packed"), steps.Run("bill", lambda: "billed")]
    run_id = fail(lambda context: context.parallel(*members), Fault.BATCH_HALF_FAILS, seed)
    assert site.finish(site.client.resume(run_id)).result == ["packed", "billed"]


def test_a_repeated_wait_that_was_planned_before_its_group_takes_one_event(site):
    class LastPlanFirst(DistantEngine):
        def publish(self, messages):
            # The first batch lands only in part, and the wait that follows is not confirmed.
            return super().publish(messages if faults.struck else messages[-1:])

    @site.serve
    def flow(context):
        members = [steps.Run("pack", dict), steps.Run("bill", dict), steps.WaitForEvent("first", "paid")]
        first = context.parallel(*members)[-1]
        return [first.event_data, context.wait_for_event("second", "paid", timeout="1h").event_data]

    faults = Faults({Fault.PUBLISH_UNCONFIRMED: {0, 1}})
    broker = LastPlanFirst(faults, Random(0))
    site.worker = InlineWorker(lambda path, request, _, on_start: views.deliver(path, request, broker))
    for data in "ab":
        site.client.notify("paid", data, run_id="wfr_order")
    assert site.finish(site.start(flow, run_id="order")).result == ["a", "b"]
