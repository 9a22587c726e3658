from contextlib import suppress
from datetime import timedelta

import pytest

from workflow_app import Backoff, NonRetryableError, RetryAfterError, StepFailed

from .helpers import ALWAYS, Work, one_step


@pytest.mark.parametrize(("retries", "attempts"), [(0, 1), (2, 3), (None, 4), (3, 4), (5, 6)])
@pytest.mark.parametrize("comes_first", [True, False])
def test_a_step_gets_one_attempt_more_than_its_retries(site, retries, attempts, comes_first):
    work = Work(failures=ALWAYS)

    @site.serve
    def flow(context):
        if not comes_first:
            context.run("before", Work())
        context.run("work", work, retries=retries)

    log = site.run(flow, retries=3)

    assert (log.state, log.error, work.calls) == ("failed", "RuntimeError: out of order", attempts)


@pytest.mark.parametrize("retries", [0, 9])
def test_no_setting_leaks_into_the_next_step(site, retries):
    after = Work(failures=ALWAYS)
    flow = site.serve(
        lambda c: [c.run("own", Work(), retries=retries, retry_delay="1"), c.run("after", after)], "flow"
    )

    site.run(flow, retries=2, retry_delay="7000")

    assert after.pauses == [7, 7]


def test_each_step_has_all_of_its_retries_and_each_costs_one_request(site):
    first, second = Work(1, failures=2), Work(2, failures=2)

    log = site.run(site.serve(lambda c: [c.run("a", first), c.run("b", second)], "flow"), retries=2)

    assert (log.result, site.requests(log.run_id)) == ([1, 2], 3 + 4)


def test_the_default_is_three_retries(site):
    work = Work(failures=ALWAYS)

    site.run(one_step(site, work))

    assert work.calls == 4


def test_the_default_backoff_is_exponential_up_to_a_day(site):
    work = Work(failures=ALWAYS)

    site.run(one_step(site, work), retries=6)

    assert [int(pause + 0.001) for pause in work.pauses] == [12, 148, 1808, 22026, 86400, 86400]


@pytest.mark.parametrize(
    ("expression", "pauses"),
    [
        ("0", [0, 0, 0]),
        ("1500", [1.5, 1.5, 1.5]),
        ("1000 * pow(2, retried)", [1, 2, 4]),
        ("min(2500, (1 + retried) * 1000)", [1, 2, 2.5]),
        ("pow(10, 400)", [86400] * 3),
    ],
)
def test_a_retry_delay_is_an_expression_in_milliseconds(site, expression, pauses):
    work = Work(failures=ALWAYS)

    site.run(one_step(site, work, retry_delay=expression))

    assert work.pauses == pauses


def test_retried_counts_the_failed_attempts_of_the_delivery_in_hand(site):
    seen, flaky = [], Work(failures=2)

    @site.serve
    def flow(context):
        context.run("flaky", lambda: [seen.append(context.retried), flaky()])
        context.run("next", lambda: seen.append(context.retried))

    site.run(flow)

    assert seen == [0, 1, 2, 0]


def test_a_non_retryable_error_fails_the_run_at_once(site):
    work = Work(failures=ALWAYS, error=NonRetryableError("card stolen"))

    log = site.run(one_step(site, work, retries=5))

    assert (log.error, work.calls) == ("NonRetryableError: card stolen", 1)


@pytest.mark.parametrize("after", [90, "90s", timedelta(seconds=89.5)])
def test_retry_after_beats_the_retry_delay_and_uses_up_a_retry(site, after):
    work = Work(failures=ALWAYS, error=RetryAfterError("busy", after))

    log = site.run(one_step(site, work), retries=2, retry_delay="1")

    assert (log.error, work.pauses) == ("RetryAfterError: busy", [90, 90])


def test_the_log_shows_the_failed_attempts_of_a_live_run(site):
    run_id = site.start(one_step(site, Work(failures=ALWAYS)))
    site.advance(20)

    log = site.log(run_id)

    assert (log.state, log.error) == ("running", None)
    assert [(a.status, a.message, a.step) for a in log.failed_attempts] == [
        (500, "RuntimeError: out of order", "work")
    ] * 2


@pytest.mark.parametrize("delay", ["30s", timedelta(seconds=30), Backoff("30s", factor=1)], ids=str)
def test_a_delay_may_be_a_duration_or_a_backoff(site, delay):
    work = Work(failures=2)
    site.start(one_step(site, work), retry_delay=delay)
    site.advance(59)
    assert work.calls == 2
    site.advance(1)
    assert work.calls == 3


@pytest.mark.parametrize(("retry_on", "calls"), [((KeyError, RuntimeError), 2), (KeyError, 1)])
def test_an_exception_that_retry_on_lacks_is_the_steps_last(site, retry_on, calls):
    work = Work(failures=1)

    @site.serve
    def flow(context):
        with suppress(StepFailed):
            context.run("work", work, retry_on=retry_on, catch_exhausted=True)

    assert (site.run(flow).state, work.calls) == ("succeeded", calls)
