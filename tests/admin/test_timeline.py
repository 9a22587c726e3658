from datetime import datetime, timedelta
from itertools import pairwise

import pytest

from workflow_app.admin.timeline import Scale, Stretch, stretches
from workflow_app.client.reasons import length
from workflow_app.models import Delivery, RunStep

START = datetime(2030, 1, 1)


def at(seconds):
    return START + timedelta(seconds=seconds)


def drawn(*moments):
    parts = [Stretch("running", at(start), at(end)) for start, end in pairwise(moments)]
    scale = Scale(parts, START)
    return scale, parts, [(bar.x, bar.width) for bar in map(scale.bar, parts)]


def test_bars_are_to_scale():
    scale, _, bars = drawn(0, 10, 40)

    assert bars == [("0.00%", "25.00%"), ("25.00%", "75.00%")]
    assert (scale.ticks, scale.has_cuts) == (["0 ms", "10 s", "20 s", "30 s", "40 s"], False)


def test_a_long_sleep_is_shortened_and_marked_so_that_quick_steps_stay_visible():
    scale, parts, bars = drawn(0, 1, 86401, 86402)

    assert [width for _, width in bars] == ["33.33%"] * 3
    assert [scale.cuts_in([part]) for part in parts] == [[], ["50.00%"], []]
    assert scale.ticks[-1] == "1 d"


def test_a_step_in_flight_is_queued_and_then_running_until_now():
    step = RunStep(kind="Run", state="running", queued_at=at(0), started_at=at(3))

    assert stretches(step, [], at(5)) == [("queued", at(0), at(3)), ("running", at(3), at(5))]


def test_a_sleep_that_no_worker_ends_goes_on_as_queued():
    step = RunStep(kind="SleepFor", state="sleeping", queued_at=at(0), due_at=at(10))
    attempt = Delivery(status=200, started_at=at(0), ended_at=at(1))

    assert stretches(step, [attempt], at(25))[1:] == [("sleeping", at(1), at(10)), ("queued", at(10), at(25))]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(-1, "0 ms"), (0.04, "40 ms"), (0.9999, "1 s"), (2.54, "2.5 s"), (59.99, "1 min"), (90061, "1 d 1 h")],
)
def test_lengths_are_rounded_for_reading(seconds, text):
    assert length(timedelta(seconds=seconds)) == text
