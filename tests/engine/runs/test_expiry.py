from datetime import datetime, timezone

import pytest

from tests.behaviour.helpers import Work, one_step
from workflow_app import Debounce, Exclusive, FlowControl
from workflow_app.models import EngineMessage, WorkflowRun

WHY = "RunExpired: The run had not begun when it expired."


@pytest.mark.parametrize("held_by", ["a pause", "a limit", "a key", "an outage"])
def test_a_run_that_has_not_begun_in_time_is_canceled_and_says_why(site, held_by):
    flow = one_step(site, work := Work())
    options = {
        "a limit": {"flow_control": FlowControl("k", rate=1, period="1d")},
        "a key": {"exclusive": Exclusive("k")},
    }
    options = options.get(held_by, {})
    if options:
        site.start(site.serve(lambda context: context.sleep("long", "1d"), "other"), **options)
    if held_by == "a pause":
        site.client.pause(queue="default")
    run_id = site.client.trigger(flow, expires="1m", **options)
    site.now += 61 * (held_by == "an outage")

    site.advance(61)

    log = site.log(run_id)
    assert (log.state, log.error, site.client.status(run_id).error, work.calls) == ("canceled", WHY, WHY, 0)
    assert WorkflowRun.objects.get(run_id=run_id).error == WHY


def test_a_run_that_has_begun_goes_on_through_its_retries(site):
    log = site.run(one_step(site, Work("ok", failures=2)), expires="5s")
    assert (log.result, EngineMessage.objects.count()) == ("ok", 0)


def test_a_duration_counts_from_when_the_run_is_due_and_a_moment_does_not(site):
    flow, moment = one_step(site, Work("ok")), datetime.fromtimestamp(site.now + 60, timezone.utc)
    late = site.start(flow, delay="1h", expires=moment)
    assert site.run(flow, delay="1h", expires="1m").result == "ok"
    assert site.log(late).state == "canceled"
    assert site.finish(site.client.resume(late)).result == "ok"


def test_it_moves_with_a_debounce(site):
    flow = one_step(site, Work("ok"))
    for _ in range(4):
        run_id = site.start(flow, debounce=Debounce("k", 30), expires=10)
        site.advance(20)
    assert site.finish(run_id).result == "ok"
