from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workflow_app.protocol.durations import (
    LAST_MOMENT,
    MAX_SECONDS,
    format_duration,
    to_seconds,
    to_timestamp,
)

from .strategies import json_values, unless_refused, words


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        (0, 0),
        (1.5, 1.5),
        ("90", 90),
        ("90s", 90),
        ("1d12h", 129_600),
        (" 1H 30 m\r\n", 5400),
        ("250ms", 0.25),
        (timedelta(minutes=2), 120),
    ],
)
def test_a_duration_is_read_as_people_write_it(duration, seconds):
    assert to_seconds(duration) == seconds


@pytest.mark.parametrize("duration", ["", "soon", "1w", "-1s", "1e3", "1h30", "٣s", True, None, b"1s"])
def test_what_is_no_duration_is_refused_with_examples(duration):
    with pytest.raises(ValueError, match=r"is not a duration.*'90s'"):
        to_seconds(duration)


@pytest.mark.parametrize("duration", [-1, float("nan"), float("inf"), "36501d", timedelta(seconds=-1)])
def test_a_duration_out_of_range_is_refused(duration):
    with pytest.raises(ValueError, match="between 0 and 100 years"):
        to_seconds(duration)


@given(json_values | st.timedeltas() | words("1", "0", "99999999", ".", "d", "h", "m", "s", "ms", " ", "-"))
def test_anything_gives_seconds_in_range_or_our_error(duration):
    with unless_refused("duration"):
        seconds = to_seconds(duration)
        assert 0 <= seconds <= MAX_SECONDS


@given(st.integers(0, MAX_SECONDS * 1000) | st.integers(0, 1000).map(lambda hours: hours * 3_600_000))
def test_a_duration_survives_its_header_to_the_millisecond(milliseconds):
    assert round(to_seconds(format_duration(milliseconds / 1000)) * 1000) == milliseconds


def test_a_moment_is_an_aware_datetime_or_unix_seconds():
    assert (
        to_timestamp(datetime(1970, 1, 1, 2, tzinfo=timezone(timedelta(hours=1))))
        == to_timestamp(3600)
        == 3600
    )


def test_a_naive_datetime_is_refused():
    with pytest.raises(ValueError, match="has no time zone"):
        to_timestamp(datetime(2030, 1, 1))


def test_milliseconds_are_not_taken_for_a_moment():
    with pytest.raises(ValueError, match="Unix seconds"):
        to_timestamp(1_800_000_000_000)


@given(json_values | st.dates() | st.datetimes(timezones=st.none() | st.just(timezone(timedelta(hours=-11)))))
def test_anything_gives_a_moment_in_range_or_our_error(moment):
    with unless_refused("Give an aware datetime"):
        seconds = to_timestamp(moment)
        assert 0 <= seconds <= LAST_MOMENT
