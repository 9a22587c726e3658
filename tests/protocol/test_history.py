import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from workflow_app.exceptions import ProtocolError
from workflow_app.protocol.history import (
    STEP,
    STEP_CONFIG,
    Entry,
    History,
    parse_entries,
    to_base64,
    write_entries,
)

from .strategies import damaged, json_values, to_json

RESULT = {"stepId": 1, "stepName": "charge", "stepType": "Run", "concurrent": 1, "out": "7"}
PLAN = {**RESULT, "stepId": 0, "targetStep": 1, "concurrent": 2}


def entry(fields, call_type=STEP):
    return Entry("msg_1", to_base64(fields if isinstance(fields, bytes) else to_json(fields)), call_type)


def history(*entries):
    return History(parse_entries(to_json(write_entries([entry("payload"), *entries]))))


entries = st.builds(
    entry,
    damaged(RESULT) | damaged(PLAN) | json_values | st.binary(max_size=8),
    st.sampled_from([STEP, STEP, STEP_CONFIG, "other"]),
)
sound_entries = st.builds(
    lambda number, out, is_plan: entry(
        {**RESULT, "stepId": 0 if is_plan else number, "targetStep": number, "out": out}
    ),
    st.integers(1, 3),
    st.sampled_from("123"),
    st.booleans(),
)


def test_of_two_results_the_first_counts_and_the_second_is_a_repeat():
    parsed = history(entry(RESULT), entry({**RESULT, "out": "8"}))
    assert (parsed.result(1).out, parsed.is_repeat, parsed.until(2).is_repeat) == ("7", True, False)


def test_a_step_config_request_is_stale_only_once_its_step_has_a_result():
    requests = [entry({"targetStep": number}, STEP_CONFIG) for number in (1, 2)]
    assert [history(entry(RESULT), entry(RESULT), each).is_repeat for each in requests] == [True, False]


def test_entries_of_other_call_types_are_skipped():
    parsed = history(entry(b"\xff", "toCallback"), entry(RESULT, "new"))
    parsed.check()
    assert parsed.steps() == []


@pytest.mark.parametrize("body", [b"", b"\xff", b"[]", b"{}", b"7", b'["a"]', b'[{"body": 7}]', b"[NaN]"])
def test_what_is_no_history_is_refused(body):
    with pytest.raises(ProtocolError, match="history"):
        History(parse_entries(body))


def test_a_step_whose_output_cannot_be_written_back_is_damaged():
    parsed = history(entry({**RESULT, "out": float("inf")}))
    with pytest.raises(ProtocolError, match="Entry 1 of the history is not a valid step"):
        parsed.check()


@given(st.binary() | (json_values | st.lists(damaged(write_entries([entry(RESULT)])[0]))).map(to_json))
def test_any_body_gives_a_history_or_our_error(body):
    try:
        parsed = History(parse_entries(body))
        data = [each.data for each in parsed.entries()]
    except ProtocolError:
        return
    assert len(data) == parsed.length > 0


@example([entry({**RESULT, "concurrent": size}) for size in (-1, 2**31)])
@given(st.lists(entries, max_size=3))
def test_no_entry_can_keep_a_history_from_loading(given_entries):
    """The engine loads histories while it claims, where an error would hold up every other run."""
    parsed = history(*given_entries)
    assert parsed.is_repeat in (True, False)
    for step in parsed.steps():
        assert 0 < step.number < 2**31
        assert 0 < step.group_size < 2**31
        assert isinstance(step.out, str | None)


@given(st.lists(sound_entries, max_size=6), st.data())
def test_a_prefix_reads_as_if_later_entries_did_not_exist(given_entries, data):
    length = data.draw(st.integers(0, len(given_entries)))

    def reading(parsed):
        steps = [(parsed.result(number), parsed.plan(number)) for number in (1, 2, 3)]
        return parsed.entries(), parsed.steps(), parsed.own_step, parsed.is_repeat, steps

    assert reading(history(*given_entries).until(1 + length)) == reading(history(*given_entries[:length]))
