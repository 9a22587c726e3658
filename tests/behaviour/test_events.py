import pytest

from .helpers import Work


@pytest.fixture
def waiting(site):
    """Waits a minute for each event that the payload names."""

    @site.serve
    def waiting(context):
        results = [context.wait_for_event("wait", event, timeout="1m") for event in context.request_payload]
        return ["timeout" if result.timeout else result.event_data for result in results]

    return waiting


def test_an_event_wakes_every_waiter_and_a_wait_costs_one_request(site, waiting):
    first, second, other = (site.start(waiting, [event]) for event in ("paid", "paid", "shipped"))

    assert {waiter.run_id for waiter in site.client.waiters("paid")} == {first, second}
    woken = site.client.notify("paid", {"by": "Zoë"})
    site.settle()

    assert {waiter.run_id for waiter in woken} == {first, second}
    assert site.log(first).result == site.log(second).result == [{"by": "Zoë"}]
    assert site.log(other).state == "running"
    assert site.client.waiters("paid") == []
    assert site.requests(first) == 2


def test_a_waiter_tells_its_url_and_deadline_which_is_a_week_by_default(site):
    run_id = site.start(site.serve(lambda context: context.wait_for_event("wait", "paid"), "flow"))

    [waiter] = site.client.waiters("paid")

    assert waiter.url == site.log(run_id).url
    assert waiter.deadline.timestamp() == site.now + 7 * 86400


def test_a_wait_times_out(site, waiting):
    run_id = site.start(waiting, ["paid"])

    site.advance(59)
    assert site.log(run_id).state == "running"
    site.advance(1)
    assert site.log(run_id).result == ["timeout"]
    assert site.requests(run_id) == 2


@pytest.mark.parametrize("data", [None, "", "123", "null", 0, False, [], "Привет 🎉", {"a": "\x00"}])
def test_event_data_comes_back_as_it_was_sent(site, waiting, data):
    run_id = site.start(waiting, ["paid"])
    site.client.notify("paid", data)

    assert site.finish(run_id).result == [data]


@pytest.mark.parametrize("event", ["заказ-🎉", "order:7 paid", "a/b", "a?b#c", "50%2F", "../up"])
@pytest.mark.parametrize("addressed", [False, True])
def test_an_event_id_may_hold_any_text(site, waiting, event, addressed):
    run_id = site.start(waiting, [event])

    assert len(site.client.waiters(event)) == 1
    [woken] = site.client.notify(event, "yes", run_id=run_id if addressed else None)
    assert site.finish(woken.run_id).result == ["yes"]


@pytest.mark.parametrize("event", ["", "..", "a\nb", "x" * 201, 7.5])
def test_a_bad_event_id_is_refused_at_the_call(site, event):
    with pytest.raises(ValueError, match="not a valid event id"):
        site.client.notify(event)


def test_a_broadcast_that_woke_nobody_says_so_and_is_not_kept(site, waiting):
    assert site.client.notify("paid", "early") == []
    assert site.run(waiting, ["paid"]).result == ["timeout"]


def test_an_event_for_one_run_wakes_no_other(site, waiting):
    chosen, other = site.start(waiting, ["paid"]), site.start(waiting, ["paid"])

    woken = site.client.notify("paid", "yes", run_id=chosen.removeprefix("wfr_"))

    assert [waiter.run_id for waiter in woken] == [chosen]
    assert (site.finish(chosen).result, site.log(other).result) == (["yes"], ["timeout"])


def test_early_events_for_a_run_are_kept_in_order_and_consumed_once(site, waiting):
    run_id = site.start(waiting, ["other", "paid", "paid", "paid"])

    assert site.client.notify("paid", 1, run_id=run_id) == []
    site.client.notify("paid", 2, run_id=run_id)

    assert site.finish(run_id).result == ["timeout", 1, 2, "timeout"]


def test_an_event_is_kept_for_a_run_that_has_not_started(site, waiting):
    site.client.notify("paid", "early", run_id="order-7")

    assert site.run(waiting, ["paid"], run_id="order-7").result == ["early"]


def test_an_event_that_a_run_left_unread_does_not_reach_its_namesake(site, waiting):
    site.start(waiting, ["other"], run_id="order-7")
    site.client.notify("paid", "stale", run_id="order-7")
    site.finish("order-7")

    assert site.run(waiting, ["paid"], run_id="order-7").result == ["timeout"]


@pytest.mark.parametrize(("seconds", "result"), [(59.999, "event"), (60, "timeout")])
def test_at_the_deadline_exactly_one_of_event_and_timeout_wins(site, waiting, seconds, result):
    run_id = site.start(waiting, ["paid"])
    site.now += seconds

    woken = site.client.notify("paid", "event")

    assert site.finish(run_id).result == [result]
    assert len(woken) == (result == "event")
    assert site.requests(run_id) == 2


def test_only_the_live_wait_gets_an_event_after_an_earlier_one_expired(site, waiting):
    run_id = site.start(waiting, ["paid", "paid"])
    site.advance(90)

    assert len(site.client.notify("paid", "late")) == 1
    assert site.finish(run_id).result == ["timeout", "late"]


def test_a_notify_step_returns_who_it_woke_and_costs_one_request(site, waiting):
    waiter = site.start(waiting, ["paid"])

    @site.serve
    def flow(context):
        return [[w.run_id for w in context.notify("tell", "paid", {"n": 1})] for _ in range(2)]

    log = site.run(flow)

    assert (log.result, site.requests(log.run_id)) == ([[waiter], []], 3)
    assert site.log(waiter).result == [{"n": 1}]


def test_a_notify_step_sends_once_although_the_next_step_is_retried(site, waiting):
    waiter, flaky = site.start(waiting, ["other", "paid", "paid"]), Work(failures=2)

    @site.serve
    def flow(context):
        context.notify("tell", "paid", "once", run_id=waiter)
        context.run("flaky", flaky)

    assert site.run(flow).state == "succeeded"
    assert site.log(waiter).result == ["timeout", "once", "timeout"]
