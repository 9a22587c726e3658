from datetime import datetime, timedelta, timezone

import pytest

from .helpers import Work


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        (0, 0),
        (0.5, 0.5),
        (90, 90),
        ("90s", 90),
        ("2h", 7200),
        ("1d12h", 129_600),
        (timedelta(days=3), 259_200),
    ],
)
def test_sleep_delays_the_next_step_and_costs_one_request(site, duration, seconds):
    started, after = site.now, Work()
    flow = site.serve(lambda c: [c.sleep("nap", duration), c.run("after", after)], "flow")

    log = site.run(flow)

    assert after.times == [started + seconds]
    assert log.result == [None, None]
    assert site.requests(log.run_id) == 3


@pytest.mark.parametrize("spell", [float, lambda seconds: datetime.fromtimestamp(seconds, timezone.utc)])
@pytest.mark.parametrize("ahead", [600, -600])
def test_sleep_until_wakes_at_its_moment_or_at_once_if_that_is_past(site, spell, ahead):
    started, after = site.now, Work()
    flow = site.serve(lambda c: [c.sleep_until("nap", spell(started + ahead)), c.run("after", after)], "flow")

    log = site.run(flow)

    assert after.times == [started + max(ahead, 0)]
    assert site.requests(log.run_id) == 3


def test_a_final_sleep_keeps_the_run_alive_until_it_has_passed(site):
    run_id = site.start(site.serve(lambda context: context.sleep("nap", 60), "flow"))

    site.advance(59)
    assert site.log(run_id).state == "running"
    site.advance(1)
    assert site.log(run_id).state == "succeeded"


def test_sleeps_in_a_row_add_up(site):
    started, after = site.now, Work()

    site.run(site.serve(lambda c: [c.sleep("a", 10), c.sleep("b", 20), c.run("after", after)], "flow"))

    assert after.times == [started + 30]


@pytest.mark.parametrize(
    "wait",
    [
        lambda context, left: context.sleep("rest", left),
        lambda context, left: context.wait_for_event("rest", "never", timeout=left),
    ],
    ids=["sleep", "wait"],
)
def test_the_time_left_until_a_deadline_may_be_negative_on_a_replay(site, wait):
    deadline = site.now + 60

    @site.serve
    def flow(context):
        wait(context, deadline - site.now)
        context.sleep("longer", 5)
        return "done"

    assert site.run(flow).result == "done"


@pytest.mark.parametrize(
    ("declare", "complaint"),
    [
        (lambda c: c.sleep("nap", "soon"), "'soon' is not a duration"),
        (lambda c: c.sleep("nap", -1), "between 0 and 100 years"),
        (lambda c: c.sleep_until("nap", datetime(2030, 1, 1)), "no time zone"),
        (lambda c: c.sleep_until("nap", 1_900_000_000_000), "Unix seconds"),
    ],
)
def test_a_bad_time_fails_the_run_and_says_why(site, declare, complaint):
    assert complaint in site.run(site.serve(declare, "flow"), retries=0).error


def test_a_trigger_can_be_delayed(site):
    started, work = site.now, Work()
    flow = site.serve(lambda context: context.run("work", work), "flow")

    site.start(flow, delay="2m")
    site.start(flow, not_before=started + 30)
    site.start(flow, delay=5, not_before=started + 60)
    site.advance(600)

    assert work.times == [started + 30, started + 60, started + 120]
