"""What the admin says of runs that were canceled, failed or were resumed at an awkward moment."""

import pytest
import responses

from tests.records.scenes import approval, failing, record, steps_of, with_a_worker
from workflow_app import FlowControl, NonRetryableError, steps
from workflow_app.engine.worker.delivery import carry
from workflow_app.models import EngineMessage, EngineWorker
from workflow_app.views import deliver

URL = "https://provider.example/charge"


def decline():
    raise NonRetryableError("card declined")


def in_flight(site):
    """Make the attempts that are due, as a worker's threads would. Their steps are recorded as running."""
    dispatcher = site.worker.dispatcher
    claims = dispatcher.dispatch([], {EngineMessage.Lane.STEPS: 9}).claims
    attempts = [carry(claim, deliver, claim.unrecorded.append) for claim in claims]
    site.now += 1
    dispatcher.dispatch([], {})
    return attempts


def settle(site, attempt):
    site.worker.dispatcher.dispatch([attempt], {})


def test_a_charge_that_completes_after_a_cancel_shows_its_output(either_site, operator):
    site = either_site

    def charge():
        site.client.cancel("order")
        return {"paid": 30}

    run_id = site.start(
        site.serve(lambda c: [c.run("charge", charge), c.run("ship", list)], "f"), run_id="order"
    )

    page = operator.run(run_id)
    assert (page.text("#run-state"), steps_of(run_id)) == ("canceled", [("charge", "succeeded")])
    assert '"paid": 30' in page.text("#step-1")
    assert "completed after the run had ended" in page.text("#step-1")
    assert "“charge” completed after the run had ended" in page.text("#status")


@pytest.mark.parametrize(("charge", "state"), [(list, "succeeded"), (failing(1), "canceled")])
def test_a_step_that_outlasts_its_run_has_no_outcome_until_it_ends(site, operator, charge, state):
    run_id = site.client.trigger(site.serve(lambda context: context.run("charge", charge), "flow"))
    [attempt] = in_flight(site)
    site.client.cancel(run_id)

    assert "outcome unknown" in operator.run(run_id).text("#step-1")
    assert "“charge” was executing when the run ended" in operator.run(run_id).text("#status")
    settle(site, attempt)
    assert steps_of(run_id) == [("charge", state)]
    assert "Attempt 1" in operator.run(run_id).text("#step-1")


def test_each_member_of_a_failed_group_has_its_own_state(site, operator):
    site.serve(lambda c: c.parallel(steps.Run("ship", lambda: "sent"), steps.Run("charge", decline)), "flow")
    run_id = site.client.trigger("flow")
    settle(site, *in_flight(site))
    ship, charge = sorted(in_flight(site), key=lambda attempt: attempt.report.step.number)

    settle(site, charge)
    assert steps_of(run_id) == [("ship", "running"), ("charge", "failed")]
    settle(site, ship)

    assert steps_of(run_id) == [("ship", "succeeded"), ("charge", "failed")]
    assert "Step “charge” failed." in operator.run(run_id).text("#status")
    assert "chargeNonRetryableError" in operator.list().text("#result_list").replace(" ", "")
    # Its result came too late for the history.
    assert steps_of(site.client.resume(run_id)) == [("ship", "queued"), ("charge", "queued")]


def test_a_resumed_run_shows_its_earlier_steps_and_its_open_wait(either_site, operator):
    site, charge = either_site, failing(1)

    @site.serve
    def flow(context):
        context.run("reserve", lambda: {"order": 7})
        review, _ = context.parallel(steps.WaitForEvent("review", "reviewed"), steps.Run("charge", charge))
        return review.event_data

    resumed = site.client.resume(site.start(flow, retries=0))

    for state in ("queued", "succeeded"):
        page = operator.run(resumed)
        assert steps_of(resumed) == [("reserve", "succeeded"), ("review", "waiting"), ("charge", state)]
        assert '"order": 7' in page.text("#step-1")
        assert "review: waiting for the event reviewed" in page.text("#status")
        assert operator.url("notify", resumed) in page.links
        site.settle()
    operator.confirm("notify", resumed, event="reviewed", data_text="5")
    assert site.finish(resumed).result == 5


def test_a_rerun_shows_the_steps_that_it_keeps_and_a_restart_none(site):
    site.serve(lambda c: [c.run("a", list), c.run("b", list), c.run("c", decline)], "flow")

    assert steps_of(site.client.rerun(site.start("flow"), from_step="b")) == [("a", "succeeded")]
    assert steps_of(site.client.restart(site.start("flow"))) == []


@pytest.mark.parametrize("together", ["parallel", "race"])
def test_the_awaited_event_is_named_before_any_sleep(site, operator, together):
    members = [*(steps.Sleep(f"nap {n}", 60) for n in range(6)), steps.WaitForEvent("review", "reviewed")]
    run_id = site.start(site.serve(lambda context: getattr(context, together)(*members), "flow"))

    page = operator.run(run_id)

    assert page.text("#reason").startswith("Step “review” waits for the event")
    assert "“reviewed”" in page.text("#reason")
    assert site.client.status(run_id).step == record(run_id).current_step == "review"
    assert "review: waiting for the event reviewed" in page.text("#status")


def test_a_call_shows_how_many_attempts_it_took(either_site, operator):
    site = either_site
    site.serve(lambda context: context.call("pay", url=URL, retries=2).status, "flow")
    with responses.RequestsMock(passthru_prefixes=("http://127.0.0.1",)) as provider:
        for status in (503, 503, 200):
            provider.get(URL, status=status)
        run_id = site.run("flow").run_id

    step = operator.run(run_id).text("#step-1")

    assert ("×3" in step, "Attempt 1" in step) == (True, False)
    assert "The call took 3 attempts, and the last was answered with 200." in step


def test_a_call_that_is_held_or_between_attempts_does_not_wait_for_an_answer(site, operator):
    limit = FlowControl("provider", rate=1, period="1h")
    site.serve(lambda context: context.call("pay", url=URL, retries=1, flow_control=limit), "flow")
    with responses.RequestsMock() as provider:
        provider.get(URL, status=503)
        failed, held = site.start("flow"), site.start("flow")
    with_a_worker(site)

    assert "pay: attempt 1 failed." in operator.run(failed).text("#status")
    page = operator.run(held)
    assert "pay: held by the flow-control key provider" in page.text("#status")
    assert "waiting for an answer" not in page.text()


def test_a_draining_worker_is_named_as_the_cause(site, operator):
    run_id = site.client.trigger(site.serve(approval))
    with_a_worker(site)
    EngineWorker.objects.update(queues="")
    site.now += 120

    assert "shutting down" in operator.run(run_id).text("#overdue")
    assert "shutting down" in site.client.status(run_id).reason
    assert "shutting down" in operator.list().text()


def test_a_step_whose_child_failed_or_was_canceled_is_shown_so(either_site, operator):
    site = either_site
    site.serve(lambda context: context.run("charge", decline), "failing")
    site.serve(lambda context: context.cancel(), "canceling")
    site.serve(lambda context: context.run("fine", lambda: {"isFailed": True}), "fine")
    names = ("failing", "canceling", "fine")
    run_id = site.run(site.serve(lambda c: [c.invoke(name, name).body for name in names], "flow")).run_id

    assert operator.run(run_id).dots == ["failed", "canceled", "succeeded"]


@pytest.mark.parametrize(("child", "blamed"), [(decline, "ask"), (lambda: {"isFailed": True}, "")])
def test_a_failure_after_an_invoke_is_put_down_to_it_only_if_the_child_failed(either_site, child, blamed):
    either_site.serve(lambda context: context.run("work", child), "child")
    flow = either_site.serve(lambda context: [context.invoke("ask", "child"), decline()], "flow")

    assert record(either_site.run(flow).run_id).current_step == blamed


@pytest.mark.parametrize(
    ("before", "heading"),
    [(0, "The run failed before its first step."), (2, "The run failed after step “nap”, outside any step.")],
)
def test_a_failure_between_steps_has_a_heading_with_its_place(site, operator, before, heading):
    flaky = failing(1)

    @site.serve
    def flow(context):
        if before:
            context.run("flaky", flaky)
            context.sleep("nap", 1)
        decline()

    run_id = site.run(flow).run_id

    status = operator.run(run_id).text("#status")
    assert status.startswith(heading)
    assert ("in decline" in status, record(run_id).current_step) == (True, "")


def test_a_run_that_times_out_is_not_blamed_on_an_earlier_attempt(site, operator):
    flaky = failing(1)
    site.serve(lambda context: [context.run("flaky", flaky), approval(context)], "flow")

    status = operator.run(site.run("flow", run_timeout=60).run_id).text("#status")

    assert status.startswith("The run failed at step “review”.")
    assert "provider down" not in status


def two_reviews(context):
    return [context.wait_for_event("review", "reviewed", timeout=60).event_data for _ in range(2)]


def form_of(operator, run_id):
    inputs = [attributes for tag, attributes in operator.open("notify", run_id).tags if tag == "input"]
    return {
        "event": "reviewed",
        **{each["name"]: each["value"] for each in inputs if each["type"] == "hidden"},
    }


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("first", ["admin", "client", "timeout"])
def test_an_event_from_a_stale_page_does_not_answer_the_next_wait(either_site, operator, first, goes_on):
    site = either_site
    run_id = site.start(site.serve(two_reviews))
    form = form_of(operator, run_id)
    if first == "admin":
        operator.confirm("notify", run_id, **form, data_text="1")
    elif first == "client":
        site.client.notify("reviewed", 1)
    else:
        site.now += 60
    if goes_on:
        site.settle()

    page = operator.confirm("notify", run_id, **form, data_text="2")

    assert any(each in page.text() for each in ("nothing was sent", "Nothing was done", "no longer applies"))
    site.settle()
    operator.confirm("notify", run_id, **form_of(operator, run_id), data_text="3")
    assert site.finish(run_id).result == [None if first == "timeout" else 1, 3]


def test_the_page_after_an_event_shows_no_wait(either_site, operator):
    run_id = either_site.start(either_site.serve(approval))

    page = operator.confirm("notify", run_id, event="reviewed", data_text="1")

    assert ("Sent the event" in page.text(), page.text("#run-state")) == (True, "running")
    assert "waiting for the event" not in page.text()
    assert operator.url("notify", run_id) not in page.links
    either_site.settle()
    assert '"event_data": 1' in operator.run(run_id).text("#step-1")


def test_the_page_after_the_cancel_of_a_saga_says_that_it_is_being_undone(site, operator):
    @site.serve
    def flow(context):
        with context.saga() as saga:
            context.run("reserve", list)
            saga.undo("release", list)
            approval(context)

    run_id = site.start(flow)

    page = operator.confirm("cancel", run_id)

    assert "Canceled the run. It ends once its saga is undone." in page.text()
    assert (page.text("#run-state"), page.dots) == ("canceling", ["succeeded", "canceled"])
    assert not {operator.url("notify", run_id), operator.url("cancel", run_id)} & set(page.links)
    assert "canceling" in operator.list().text("#result_list")
    site.settle()
    assert operator.run(run_id).text("#run-state") == "canceled"


def test_failed_runs_that_were_dealt_with_are_marked_and_offer_no_resume(either_site, operator):
    site = either_site
    site.serve(lambda context: context.run("charge", decline), "flow")
    discarded, retried = site.start("flow"), site.start("flow")
    site.client.discard(discarded)
    successor = site.client.restart(retried)

    page = operator.list(state="failed")

    table = page.text("#result_list").replace(" ", "")
    assert (f"{discarded}faileddiscarded" in table, f"{retried}failedretried" in table) == (True, True)
    assert operator.url("change", successor) in page.links
    for run_id in (discarded, retried):
        assert operator.url("resume", run_id) not in operator.run(run_id).links
