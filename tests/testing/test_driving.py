import time
import traceback
from datetime import datetime, timedelta, timezone

import pytest
from django.utils import timezone as django_timezone
from django.utils.timezone import now as imported_now

from tests.behaviour.test_odd_exceptions import Abort, Empty, Frozen, Undecided
from workflow_app import Client, FlowControl, NonRetryableError, WorkflowError, WorkflowView, steps
from workflow_app.testing import WorkflowTester, WorkflowTestError


def explode():
    raise KeyError("the cause")


def test_thirty_days_five_retries_and_an_approval_take_no_waiting(workflows, routes, monkeypatch):
    @routes.serve
    def renewal(context):
        context.sleep("trial", "30d")
        context.run("charge", lambda: "paid", retries=5)
        return context.wait_for_event("approval", "approved").event_data

    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("It slept."))
    workflows.stub("charge", raises=ConnectionError, times=5)
    began = workflows.now

    run = workflows.start(renewal)
    assert run.state == "sleeping"
    run.advance_to("approval")
    assert run.state == "waiting"
    run.notify("approved", {"by": "finance"})

    assert run.result == {"by": "finance"}
    attempts = run.step("charge").attempts
    assert [type(attempt.error) for attempt in attempts] == [*[ConnectionError] * 5, type(None)]
    assert attempts[0].at == began + timedelta(days=30)
    assert workflows.now == attempts[-1].at > began + timedelta(days=31)


STOPS = {
    "run": (lambda c: c.run("a", lambda: 1), "succeeded"),
    "run with settings": (lambda c: [c.invoke("child", "child"), c.run("a", int, retries=7)], "succeeded"),
    "member": (lambda c: c.parallel(steps.Run("other", int), steps.Run("a", int)), "succeeded"),
    "child": (lambda c: c.invoke("a", "child"), "succeeded"),
    "early event": (lambda c: c.wait_for_event("a", "early"), "succeeded"),
    "wait": (lambda c: c.wait_for_event("a", "never"), "waiting"),
    "sleep of no length": (lambda c: c.sleep("a", 0), "sleeping"),
}


@pytest.mark.parametrize(("declare", "state"), STOPS.values(), ids=STOPS)
def test_advance_to_executes_no_later_step(workflows, routes, declare, state):
    routes.serve(lambda context: context.run("inner", int), "child")
    executed = []

    @routes.serve
    def flow(context):
        context.sleep("night", "8h")
        declare(context)
        context.run("b", lambda: executed.append("b"))

    run = workflows.start(flow).notify("early").advance_to("a").advance_to("a")

    assert (run.step("a").state, executed) == (state, [])
    assert (run.finish().state, executed) == ("succeeded", ["b"])


def test_advance_to_a_step_that_fails_for_good_raises_after_on_failure(workflows, routes):
    told = []

    @routes.serve
    class Doomed(WorkflowView):
        def workflow(self, context):
            context.sleep("night", "8h")
            context.run("a", explode, retries=0)

        def on_failure(self, *args):
            told.append(True)

    with pytest.raises(KeyError):
        workflows.start(Doomed).advance_to("a")
    assert told == [True]


def test_advance_stops_short_of_what_is_not_due(workflows, routes):
    @routes.serve
    def nap(context):
        for _ in range(3):
            context.sleep("nap", 0.1)
        context.sleep("night", "8h")

    run = workflows.start(nap)
    workflows.advance(0.3)
    assert [step.state for step in run.steps] == [*["succeeded"] * 3, "sleeping"]
    workflows.advance("7h59m")
    assert run.state == "sleeping"
    workflows.advance(timedelta(minutes=1))
    assert run.state == "succeeded"


def test_finish_stops_the_clock_at_the_end_of_its_own_run(workflows, routes):
    nap = routes.serve(lambda context: context.sleep("nap", context.request_payload), "nap")
    began = workflows.now
    long, short = workflows.start(nap, "2h"), workflows.start(nap, "1h")

    short.finish()

    assert workflows.now == began + timedelta(hours=1)
    assert (long.state, short.state) == ("sleeping", "succeeded")


def test_a_wait_that_nobody_answers_times_out(workflows, routes):
    wait = routes.serve(lambda context: context.wait_for_event("wait", "never").timeout, "wait")
    assert workflows.run(wait).result is True


def test_a_broadcast_returns_the_runs_that_it_woke(workflows, routes):
    wait = routes.serve(lambda context: context.wait_for_event("wait", "bell").event_data, "wait")
    assert workflows.notify("bell") == []
    wait.trigger()
    wait.trigger()

    woken = workflows.notify("bell", 7)

    assert woken == workflows.runs
    assert [run.result for run in woken] == [7, 7]


@pytest.mark.parametrize("is_broadcast", [False, True])
def test_an_event_with_the_same_key_does_not_answer_the_next_wait(workflows, routes, is_broadcast):
    twice = routes.serve(lambda c: [c.wait_for_event(name, "bell").event_data for name in "ab"], "twice")
    run = workflows.start(twice)

    for data, key in [(1, "click"), (2, "click"), (3, "another click")]:
        (workflows if is_broadcast else run).notify("bell", data, idempotency_key=key)

    assert run.result == [1, 3]


def test_a_webhook_gets_its_request(workflows, routes):
    @routes.serve
    def hooked(context):
        request = context.wait_for_webhook("wait", context.create_webhook("hook")).request
        return [request.method, request.headers["x-sig"], request.body.decode()]

    run = workflows.start(hooked)
    with pytest.raises(WorkflowTestError, match="Name the create_webhook"):
        run.send_webhook("wait")
    run.send_webhook("hook", {"ok": "да"}, method="PUT", headers={"X-Sig": "s"})

    assert run.result == ["PUT", "s", '{"ok":"да"}']


def test_a_rate_limit_holds_on_the_virtual_clock(workflows, routes):
    limit = FlowControl("mail", rate=1, period="1m")
    mail = routes.serve(lambda context: context.run("send", lambda: None, flow_control=limit), "mail")
    Client().trigger_many(mail, range(3))
    began = workflows.now

    starts = [run.finish().step("send").attempts[0].at - began for run in workflows.runs]

    assert starts == [timedelta(minutes=n) for n in range(3)]


def test_djangos_now_follows_the_clock_and_is_given_back(db, routes):
    @routes.serve
    def dated(context):
        context.sleep("month", "31d")
        return context.run("look", lambda: [django_timezone.now(), imported_now()])

    with WorkflowTester() as workflows:
        workflows.now = datetime(2020, 1, 1, tzinfo=timezone.utc)
        assert workflows.run(dated).result == ["2020-02-01T00:00:00Z"] * 2
        # Templates convert only what passes for a datetime.
        with django_timezone.override("Asia/Tokyo"):
            assert django_timezone.template_localtime(workflows.now).hour == 9

    assert django_timezone.now().year > 2020
    with pytest.raises(WorkflowTestError, match="inside its `with` block"):
        workflows.start(dated)
    assert len(workflows.runs) == 1


class TestFailure:
    def test_the_original_exception_is_raised_once_on_failure_has_run(self, workflows, routes):
        told = []
        flow = routes.serve(
            lambda context: context.run("work", explode),
            "flow",
            on_failure=lambda self, context, failure: told.append(failure.step),
        )

        with pytest.raises(KeyError, match="the cause") as raised:
            workflows.run(flow)

        assert traceback.extract_tb(raised.tb)[-1].name == "explode"
        assert told == ["work"]
        [run] = workflows.runs
        assert (run.state, run.error) == ("failed", raised.value)
        assert (run.step("work").state, len(run.step("work").attempts)) == ("failed", 4)

    def test_advance_raises_it_once(self, workflows, routes):
        run = workflows.start(routes.serve(lambda context: context.run("work", explode), "flow"))
        assert (run.state, run.step("work").state, run.error) == ("running", "retrying", None)

        with pytest.raises(KeyError):
            workflows.advance("1d")
        workflows.advance("1d")

        for read in (lambda: run.result, run.finish):
            with pytest.raises(KeyError):
                read()

    def test_a_failure_without_an_exception_gives_its_reason(self, workflows, routes):
        with pytest.raises(WorkflowError, match="returned before its first step"):
            workflows.run(routes.serve(lambda context: None, "empty"))

    def test_a_childs_failure_is_left_to_its_parent(self, workflows, routes):
        child = routes.serve(lambda context: context.run("work", explode), "child")
        run = workflows.run(routes.serve(lambda context: context.invoke("ask", child, 5).is_failed, "parent"))

        assert run.result is True
        assert workflows.runs == [run]
        assert [(each.payload, type(each.error)) for each in run.children] == [(5, KeyError)]

    def test_a_bug_in_on_failure_is_not_hidden_by_the_runs_own_error(self, workflows, routes):
        flow = routes.serve(lambda context: context.run("work", explode), "flow", on_failure=lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            workflows.run(flow)

    @pytest.mark.parametrize("verdict", [pytest.fail.Exception, KeyboardInterrupt])
    def test_an_interrupt_is_not_retried(self, workflows, routes, verdict):
        workflows.stub("work", raises=verdict, times=1)
        with pytest.raises(verdict):
            workflows.run(routes.serve(lambda context: context.run("work", lambda: 1), "flow"))

    def test_a_resumed_run_shows_the_steps_that_it_inherits(self, workflows, routes):
        flow = routes.serve(lambda context: [context.run(name, lambda: 1) for name in "ab"], "flow")
        workflows.stub("b", raises=NonRetryableError("no"), times=1)
        with pytest.raises(NonRetryableError):
            workflows.run(flow)
        [failed] = workflows.runs

        resumed = workflows.get(Client().resume(failed.id))
        assert resumed.state == "queued"

        assert [(step.result, len(step.attempts)) for step in resumed.finish().steps] == [(1, 0), (1, 1)]
        assert [step.state for step in failed.steps] == ["succeeded", "failed"]


class TestMistakes:
    def test_a_runaway_is_stopped_and_named(self, workflows, routes):
        @routes.serve
        def poller(context):
            while True:
                context.sleep("pause", "1m")

        workflows.max_deliveries = 20
        with pytest.raises(
            WorkflowTestError, match=r"after 20 deliveries.* step 'pause' of poller \(21 times"
        ):
            workflows.run(poller)

        stopped_at = len(workflows.runs[0].steps)
        workflows.advance("5m")
        assert len(workflows.runs[0].steps) == stopped_at + 5

    def test_a_runaway_in_which_no_time_passes_is_stopped_too(self, workflows, routes):
        again = routes.serve(lambda context: context.run("again", lambda: again.trigger()), "again")
        workflows.max_deliveries = 20
        with pytest.raises(WorkflowTestError, match="step 'again' of again"):
            workflows.start(again)

    def test_errors_say_where_the_run_stands(self, workflows, routes):
        run = workflows.start(routes.serve(lambda context: context.wait_for_event("review", "e"), "flow"))

        with pytest.raises(WorkflowTestError, match=r"no result.* is 'waiting'.*'review' waiting"):
            _ = run.result
        with pytest.raises(WorkflowTestError, match=r"'reveiw' has not begun.*'review' succeeded"):
            run.advance_to("reveiw")
        with pytest.raises(WorkflowTestError, match="event 'e' comes too late"):
            run.notify("e")
        with pytest.raises(WorkflowTestError, match="No run has the id 'other'"):
            workflows.get("other")


def test_steps_show_their_settings_decisions_and_cost(workflows, routes):
    limit = FlowControl("gate", parallelism=1)

    @routes.serve
    def gated(context):
        context.run("first", lambda: 1, flow_control=limit)
        context.run("second", lambda: 2, retries=0)
        context.parallel(steps.Run("member", lambda: 3, retry_delay="5"), steps.Sleep("nap", "1h"))

    run = workflows.start(gated, retries=7)

    assert [(s.name, s.kind, s.state, s.result, s.decisions) for s in run.steps] == [
        ("first", "Run", "succeeded", 1, ["ask", "execute"]),
        ("second", "Run", "succeeded", 2, ["execute"]),
        ("member", "Run", "succeeded", 3, ["execute"]),
        ("nap", "SleepFor", "sleeping", None, []),
    ]
    settings = [step.settings for step in run.steps[:3]]
    assert [(each.flow_control, each.retries, each.retry_delay) for each in settings] == [
        (limit, 7, None),
        (None, 0, None),
        (None, 7, "5"),
    ]
    assert run.state == "sleeping"
    assert (run.finish().requests, run.warnings) == (8, [])


def test_settings_that_changed_under_a_run_give_a_warning(workflows, routes):
    retries = [1]

    @routes.serve
    def flow(context):
        context.sleep("nap", 1)
        context.run("work", lambda: None, retries=retries[0])

    run = workflows.start(flow)
    retries[0] = 2

    assert run.finish().step("work").decisions == ["warn"]
    assert "wants retries=2" in run.warnings[0]


def test_a_canceled_run_shows_the_step_that_it_was_in(workflows, routes):
    run = workflows.start(routes.serve(lambda context: context.sleep("nap", "1d"), "flow"))
    Client().cancel(run.id)
    assert (run.finish().state, run.step("nap").state) == ("canceled", "canceled")


@pytest.mark.parametrize("kind", [Abort, Empty, Frozen, Undecided])
def test_an_odd_exception_is_retried_and_raised_as_itself(workflows, routes, kind):
    workflows.stub("work", raises=kind("no funds"))
    with pytest.raises(kind):
        workflows.run(routes.serve(lambda context: context.run("work", int, retries=1), "flow"))

    [run] = workflows.runs
    assert len(run.step("work").attempts) == 2
    for read in (run.finish, lambda: run.result):
        with pytest.raises(kind):
            read()
