"""The soak's counts are 0 only when nothing went wrong."""

import os
from dataclasses import replace

import pytest

from . import audit
from .audit import Freeze, Overlaps
from .journal import Execution, Journal, noted


def charge(run_id, start, end, pid=1, attempt=0):
    return Execution(pid, run_id, "charge", attempt, ["bank"], start, end, claimed=start)


def test_a_run_without_the_right_result_is_lost():
    assert audit.lost_runs({"a": 1, "b": 2, "c": 3}, {"a": {"number": 1}, "b": {"number": 7}}) == 2


def test_an_undo_must_commit_exactly_once():
    writes = [("a", "release"), ("b", "release"), ("b", "release")]
    assert audit.wrong_undos(writes, ["a", "b", "c"], ["release"]) == 2


def test_a_tick_is_missed_unless_an_outage_excuses_it():
    assert audit.missed_ticks([10, 30], 10, (1, 75), [(48, 52)]) == 2  # 20 and 60


def test_a_doubled_write_does_not_make_up_for_a_missing_one():
    writes = [("a", "ship"), ("a", "ship")]
    assert (audit.doubled_writes(writes), audit.missing_writes(writes, "ab", ["ship"])) == (1, 1)


def test_only_an_attempt_after_the_recorded_one_is_a_repeat():
    executions = [charge("a", 0, 1, attempt=attempt) for attempt in range(3)]
    assert audit.repeats_after_record(executions, {"a": {"attempts": {"charge": 1}}}) == executions[2:]


def test_an_attempt_from_before_a_deploy_is_earlier_though_its_number_is_higher():
    executions = [charge("a", 0, 9, attempt=[0, 1]), charge("a", 5, 6, pid=2, attempt=[1, 0])]
    assert audit.repeats_after_record(executions, {"a": {"attempts": {"charge": [1, 0]}}}) == []
    assert Overlaps(executions, [Freeze(1, 1, 8)], {"bank": 1}).breaches == []


@pytest.mark.parametrize(("start", "breaches"), [(2, 0), (1.9, 1)])
def test_steps_that_overlap_past_the_limit_are_a_breach(start, breaches):
    assert len(Overlaps([charge("a", 0, 2), charge("b", start, 3)], [], {"bank": 1}).breaches) == breaches


@pytest.mark.parametrize(
    ("freezes", "second", "breaches"),
    [
        ([Freeze(1, 1, 8)], charge("a", 5, 6, pid=2, attempt=1), 0),
        ([], charge("a", 5, 6, pid=2, attempt=1), 1),
        ([Freeze(3, 1, 8)], charge("a", 5, 6, pid=2, attempt=1), 1),
        ([Freeze(1, 1, 8)], charge("b", 5, 6, pid=2), 1),
    ],
)
def test_a_step_is_excused_only_if_it_was_frozen_and_taken_over(freezes, second, breaches):
    assert len(Overlaps([charge("a", 0, 9), second], freezes, {"bank": 1}).breaches) == breaches


def test_a_step_that_ran_on_after_it_was_taken_over_is_named():
    frozen, successor = charge("a", 0, 9), charge("a", 5, 6, pid=2, attempt=1)
    assert Overlaps([frozen, successor], [Freeze(1, 1, 8)], {"bank": 1}).past_lease == [frozen]


@pytest.mark.parametrize(("claimed", "is_named"), [(0.9, True), (8.1, False)])
def test_a_step_that_begins_after_a_thaw_is_excused_only_if_it_was_claimed_before(claimed, is_named):
    late = replace(charge("a", 8.2, 8.3), claimed=claimed)
    overlaps = Overlaps([late, charge("a", 12, 13, pid=2, attempt=1)], [Freeze(1, 1, 8)], {"bank": 1})
    assert overlaps.past_lease == [late] * is_named
    assert audit.starts_of("bank", [late], [Freeze(1, 1, 8)]) == [late] * (not is_named)


def test_a_journal_shows_the_steps_in_flight(tmp_path):
    journal = Journal(tmp_path / f"{os.getppid()}-{os.getpid()}.journal")
    with noted(tmp_path, "a", "charge", 0, "bank"):
        assert [each.step for each in journal.in_flight()] == ["charge"]
    assert journal.close() == []
    assert [each.end > each.start for each in journal.executions] == [True]


def test_fixed_windows_breach_a_rate_at_their_edge():
    crowded, spread = ([charge("a", at, at) for at in (0, 9.9, 10, last)] for last in (10.1, 19.9))
    assert audit.crowded_spans(crowded, 2, 10 - audit.DELAY) == [(crowded[1], crowded[3])]
    assert audit.crowded_spans(spread, 2, 10 - audit.DELAY) == []
    assert audit.most_in_a_window([0, 9.9, 10, 10.1], 10) == 3
