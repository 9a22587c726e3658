import pytest

from workflow_app import steps

from .helpers import Failures, Work, names, one_step


def test_a_workflow_cancels_itself_after_its_result_is_recorded(site):
    failures, after = Failures(), Work()
    flow = site.serve(lambda c: [c.run("one", Work(1)), c.cancel(), after()], "flow", on_failure=failures)

    log = site.run(flow)

    assert (log.state, names(log), site.requests(log.run_id)) == ("canceled", ["one"], 2)
    assert (after.calls, failures, list(site.client.failed())) == (0, [], [])


def test_a_step_can_cancel_its_run(site):
    log = site.run(site.serve(lambda context: context.run("work", context.cancel, catch=Exception), "flow"))

    assert (log.state, names(log)) == ("canceled", [])


PAUSES = {
    "sleep": lambda c: c.sleep("nap", 60),
    "wait": lambda c: c.wait_for_event("wait", "paid"),
    "backoff": lambda c: c.run("flaky", Work(failures=not c.retried)),
    "group": lambda c: c.parallel(steps.Sleep("nap", 60), steps.WaitForEvent("wait", "paid")),
}


@pytest.mark.parametrize("pause", PAUSES)
def test_a_canceled_run_goes_no_further(site, pause):
    failures, after = Failures(), Work()
    run_id = site.start(
        site.serve(lambda c: [PAUSES[pause](c), c.run("after", after)], "flow", on_failure=failures)
    )
    requests = site.requests(run_id)

    assert site.client.cancel(run_id) == 1

    assert site.client.waiters("paid") == site.client.notify("paid") == []
    log = site.finish(run_id)
    assert (log.state, after.calls, failures, site.requests(run_id)) == ("canceled", 0, [], requests)
    assert log.ended_at is not None


def test_a_queued_run_is_never_delivered(site):
    run_id = site.client.trigger(one_step(site, Work()))

    site.client.cancel(run_id)

    assert (site.finish(run_id).state, site.requests(run_id)) == ("canceled", 0)


def test_the_result_of_a_step_whose_run_was_canceled_meanwhile_changes_nothing(site):
    after = Work()
    flow = site.serve(
        lambda c: [c.run("work", lambda: site.client.cancel("r")), c.run("after", after)], "flow"
    )

    log = site.run(flow, run_id="r")

    assert (log.state, names(log), after.calls, site.requests("wfr_r")) == ("canceled", [], 0, 1)


def test_cancel_counts_only_live_runs(site):
    ended = site.run(one_step(site, Work())).run_id
    site.client.trigger("flow", run_id="live")

    assert site.client.cancel(ended, "unknown", "live", "wfr_live") == 1
    assert site.log(ended).state == "succeeded"


def test_cancel_without_ids_cancels_nothing(site):
    run_id = site.client.trigger(one_step(site, Work()))

    assert site.client.cancel(*[]) == 0
    assert site.finish(run_id).state == "succeeded"


@pytest.mark.parametrize("by_workflow", [False, True])
def test_cancel_goes_past_one_page_and_spares_other_workflows(site, by_workflow):
    run_ids = site.client.trigger_many(one_step(site, Work()), range(105))
    other = site.client.trigger(one_step(site, Work(), name="flow/2"))

    count = site.client.cancel(workflow="flow") if by_workflow else site.client.cancel(*run_ids)

    assert count == 105
    assert [log.run_id for log in site.client.logs(state="running")] == [other]


def test_cancel_takes_ids_or_a_workflow_but_not_both(site):
    with pytest.raises(ValueError, match="not both"):
        site.client.cancel("r", workflow="checkout")
