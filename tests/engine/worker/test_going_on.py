"""When a call of a workflow goes on past a step, and when it must give its thread up."""

import logging
import weakref
from dataclasses import dataclass
from decimal import Decimal, getcontext

import pytest
from django.db import transaction
from django.utils import translation

from tests.behaviour.helpers import Work, names
from tests.support.going_on import SiteThatGoesOn, Turn
from workflow_app import FlowControl
from workflow_app.engine.store import lines as queries
from workflow_app.engine.worker.advance import LONG_TURN, TURN
from workflow_app.engine.worker.delivery import carry
from workflow_app.host import clock
from workflow_app.models import Delivery, EngineKey, RunStep
from workflow_app.views import deliver

ONE = FlowControl("one", parallelism=1)


@pytest.fixture
def site(db, settings):
    site = SiteThatGoesOn(settings)
    with clock.replaced(lambda: site.now):
        yield site


def two_steps(site, first, second=None, **options):
    """Serve a workflow of two steps, and return it with a list that has an item for each call of it."""
    calls = []

    def flow(context):
        calls.append(context.workflow_run_id)
        context.run("first", first)
        return context.run("second", second or Work(2), **options)

    return site.serve(flow), calls


def test_quick_steps_take_one_call_and_are_recorded_as_deliveries_of_their_own(site):
    flow, calls = two_steps(site, Work(), flow_control=ONE, retries=1)
    log = site.run(flow)
    assert (log.result, names(log), len(calls)) == (2, ["first", "second"], 1)
    assert list(RunStep.objects.values_list("state", "attempts")) == [("succeeded", 1)] * 2
    assert list(Delivery.objects.order_by("id").values_list("history_length", flat=True)) == [1, 2]


def test_a_project_can_have_every_step_replay(site):
    site.configure(ALWAYS_REPLAY=True)
    flow, calls = two_steps(site, Work())
    assert (site.run(flow).result, len(calls)) == (2, 3)


def test_a_step_starts_only_once_the_result_before_it_is_stored(site):
    flow, calls = two_steps(site, Work(), lambda: names(site.log(calls[0])))
    assert site.run(flow).result == ["first"]


def test_each_step_has_its_own_attempts_and_settings(site):
    first = Work(failures=2)

    @site.serve
    def flow(context):
        context.run("first", first)
        return context.run("second", lambda: [context.retried, context.retries], retries=7)

    assert site.run(flow).result == [0, 7]


@pytest.mark.parametrize(
    ("free_threads", "seconds", "expected"),
    [(0, TURN, 1), (0, 2 * TURN, 2), (1, 2 * TURN, 1), (1, 2 * LONG_TURN, 2)],
)
def test_a_run_gives_its_thread_up_when_its_turn_is_over(site, free_threads, seconds, expected):
    site.configure(LEASE=600)
    site.worker.free_threads = free_threads
    flow, calls = two_steps(site, lambda: setattr(site, "now", site.now + seconds))
    assert (site.run(flow).result, len(calls)) == (2, expected)


def test_no_step_begins_on_a_lease_that_is_running_out(site):
    site.configure(LEASE=3)
    flow, calls = two_steps(site, lambda: setattr(site, "now", site.now + 2))
    assert (site.run(flow).result, len(calls)) == (2, 2)


@pytest.mark.parametrize("options", [{"queue": "gpu"}, {"priority": -5}])
def test_a_step_with_another_place_in_the_queue_goes_there(site, options):
    flow, calls = two_steps(site, Work(), **options)
    assert (site.run(flow).result, len(calls)) == (2, 2)


def test_a_cancel_stops_the_run_between_two_steps(site):
    second = Work()
    flow, calls = two_steps(site, lambda: site.client.cancel(calls[0]), second)
    assert (site.run(flow).state, second.calls) == ("canceled", 0)


@pytest.mark.parametrize("paused", [{"workflow": "flow"}, {"queue": "default"}, {"key": "one"}])
def test_a_pause_holds_the_next_step(site, paused):
    second = Work()
    flow, _ = two_steps(site, lambda: site.client.pause(**paused) and None, second, flow_control=ONE)
    site.client.set_limit("one", parallelism=1)
    run_id = site.start(flow)
    assert second.calls == 0
    site.client.unpause(**paused)
    assert (site.finish(run_id).state, second.calls) == ("succeeded", 1)


def test_a_rate_counts_each_step(site):
    work = Work()
    limit = FlowControl("rate", rate=2, period=10)
    site.run(site.serve(lambda c: [c.run("step", work, flow_control=limit) for _ in range(5)], "flow"))
    assert work.pauses == [0, 10, 0, 10]


def test_a_run_does_not_pass_those_that_wait_for_its_key(site):
    order = []

    @site.serve
    def flow(context):
        for _ in range(2):
            context.run("step", lambda: order.append(context.request_payload))

    site.client.trigger_many(flow, ["a", "b"], flow_control=ONE)
    site.settle()
    assert order == list("abab")


def test_a_commit_whose_answer_is_lost_neither_stalls_the_run_nor_repeats_a_step(site, monkeypatch):
    first, second, commit = Work(), Work(2), site.worker.dispatcher._advancer.advance

    def unconfirmed(*arguments):
        monkeypatch.undo()
        commit(*arguments)
        return {}

    monkeypatch.setattr(site.worker.dispatcher._advancer, "advance", unconfirmed)
    run_id = site.start(two_steps(site, first, second)[0])
    site.now += 10
    site.worker.dispatcher.dispatch([], {})
    assert (names(site.finish(run_id)), first.calls, second.calls) == (["first", "second"], 1, 1)


def test_a_workflow_never_waits_for_a_commit_inside_a_transaction(site):
    @site.serve
    def flow(context):
        context.run("first", Work())
        with transaction.atomic():
            context.run("second", Work())

    log = site.run(flow, retries=0)
    assert (log.state, names(log)) == ("failed", ["first"])


def test_a_line_between_steps_is_logged_once(site, caplog):
    @site.serve
    def flow(context):
        context.run("first", Work())
        context.logger.warning("between")
        context.run("second", lambda: context.logger.warning("inside"))

    with caplog.at_level(logging.WARNING, "workflow_app.run"):
        site.run(flow)
    assert [message.split(": ")[1] for message in caplog.messages] == ["between", "inside"]


def test_a_language_that_one_step_activates_does_not_reach_the_next(site):
    flow, calls = two_steps(site, lambda: translation.activate("de"), translation.get_language)
    assert (site.run(flow).result, len(calls)) == ("en-us", 1)


def test_debug_has_every_step_replay(site, settings):
    settings.DEBUG = True
    flow, calls = two_steps(site, Work())
    assert (site.run(flow).result, len(calls)) == (2, 3)


def test_a_result_that_is_no_json_fails_the_run_without_repeating_its_last_step(site):
    work = Work()
    log = site.run(site.serve(lambda context: [context.run("only", work), object()], "flow"))
    assert (log.state, names(log), work.calls) == ("failed", ["only"], 1)


@dataclass
class Cart:
    prices: list[Decimal]


def lower(cart):
    for _ in range(2):  # a new Decimal can get the address of one that has gone
        cart.prices[0] -= 5


@pytest.mark.parametrize("between", [0, 9])
@pytest.mark.parametrize(
    ("get", "change", "read"),
    [
        (lambda c: c.request_payload, lambda v: v["a"].append(90), lambda v: v["a"][-1]),
        (lambda c: c.run("get", lambda: {"a": 100}), lambda v: v.update(a=90), lambda v: v["a"]),
        (lambda c: c.run("get", lambda: {"a": [[100]]})["a"][0], lambda v: v.insert(0, 90), lambda v: v[0]),
        (lambda c: c.run("get", lambda: Cart([Decimal(100)]), returns=Cart), lower, lambda v: int(*v.prices)),
        (lambda c: c.wait_for_event("get", "go").event_data, lambda v: v.insert(0, 90), lambda v: v[0]),
    ],
    ids=["payload", "result", "part of a result", "typed result", "event"],
)
def test_what_a_step_changes_in_place_reaches_no_later_code(site, get, change, read, between):
    @site.serve
    def flow(context):
        value = get(context)
        for _ in range(between):
            context.run("other", lambda: {"unused": []})
        context.run("change", lambda: change(value))
        later = context.run("read", lambda: read(value))
        context.run("change again", lambda: change(value))
        return [later, read(value)]

    run_id = site.client.trigger(flow, {"a": [100]})
    site.client.notify("go", [100], run_id=run_id)
    assert site.finish(run_id).result == [100, 100]


def test_what_the_workflow_itself_changes_needs_no_replay(site):
    calls = []

    @site.serve
    def flow(context):
        calls.append(None)
        seen = context.request_payload
        for _ in range(5):
            seen.append(context.run("count", lambda: {"n": len(seen)}))
        return seen[-1]

    assert (site.run(flow, []).result, len(calls)) == ({"n": 4}, 1)


def test_a_result_that_the_workflow_has_dropped_is_not_kept(site):
    first = []

    @site.serve
    def flow(context):
        first.append(weakref.ref(context.run("get", lambda: Cart([]), returns=Cart)))
        for _ in range(5):
            context.run("other", dict)
        return first[-1]() is None

    assert (site.run(flow).result, len(first)) == (True, 1)


def test_a_steps_decimal_precision_does_not_reach_the_next(site):
    @site.serve
    def flow(context):
        before = getcontext().prec
        context.run("change", lambda: setattr(getcontext(), "prec", 3))
        return context.run("read", lambda: getcontext().prec) == before

    assert site.run(flow).result is True


def test_no_step_goes_on_under_a_key_that_is_pruned_before_it_is_locked(site, monkeypatch):
    site.client.trigger_many(site.serve(lambda c: c.run("only", Work(), flow_control=ONE), "flow"), range(4))
    dispatcher, waiting = site.worker.dispatcher, []
    for claim in dispatcher.dispatch([], {"steps": 4}).claims:
        carry(claim, deliver, turn=Turn(waiting.append))
    lock_keys = queries.lock_keys

    def prune_and_lock(sql, keys):
        sql.send()
        EngineKey.objects.all().delete()
        return lock_keys(sql, keys)

    monkeypatch.setattr(queries, "lock_keys", prune_and_lock)
    assert (len(waiting), dispatcher.go_on(waiting, {"steps": 1})) == (4, {})


@pytest.mark.parametrize(
    "change", [lambda c: c.pause(key="two"), lambda c: c.set_limit("two", rate=1, period="1h")]
)
def test_a_run_that_keeps_its_slot_obeys_an_operator(site, change):
    work, limit = Work(), FlowControl("two", parallelism=2)

    @site.serve
    def flow(context):
        context.run("change", lambda: change(site.client) and None, flow_control=limit)
        for _ in range(3):
            context.run("work", work, flow_control=limit)

    site.start(flow)
    assert work.calls == (0 if site.client.flow_keys()[0].is_paused else 1)
