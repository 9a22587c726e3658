import pytest
from hypothesis import given
from hypothesis import strategies as st

from workflow_app.protocol import headers as h
from workflow_app.protocol import values
from workflow_app.protocol.messages import Message, RunAddress, Start, step_fields, timing_headers
from workflow_app.protocol.publications import Purpose, read_publication, read_wait
from workflow_app.protocol.settings import NO_SETTINGS, read_settings

from .strategies import damaged, step_settings, text, to_json, unless_refused, words

URL = "https://shop.test/checkout/"
RUN = RunAddress("wfr_1", URL, 1000)
STEP = step_fields(1, "wait", "Wait", 1)
CHILD = Start(URL).message("wfr_2", RUN.invocation(STEP, "7"), {h.INVOKE: "true"})
CALL = RUN.message(b"", {h.CALL_TYPE: "toCallback"})
WAIT = RUN.wait(STEP, 60)

OUR_ERRORS = r"must be|must have|is not a|limits nothing"
_NAMES = [
    *(h.RUN_ID, h.DELAY, h.NOT_BEFORE, h.TIMEOUT, h.METHOD, h.LABEL, h.RETRIES, h.CONTENT_TYPE, h.CALLBACK),
    *(h.FORWARD + "x", f"{h.CALLBACK}-retries", f"{h.FAILURE_CALLBACK}-retry-delay"),
]
changes = st.dictionaries(st.sampled_from(_NAMES), text | words("1", "s", ",", "nan", "get", URL), max_size=2)


@given(step_settings, st.integers(0, 10**6))
def test_a_start_is_read_as_it_was_built(settings, delay):
    message = Start(URL, settings, {"x-tenant": "1"}, ["a", "b"]).message(
        "wfr_1", b"7", timing_headers(delay)
    )
    start = read_publication(message)
    assert (start.purpose, start.run_id, start.sender) == (Purpose.START, "wfr_1", None)
    assert (start.settings, start.labels, start.due(5), start.body) == (settings, ["a", "b"], 5 + delay, b"7")


def test_a_child_names_its_parent_and_the_step_that_waits():
    start = read_publication(CHILD)
    assert (start.invoker, start.sender, start.body) == ((RUN, STEP), "wfr_1", b"7")


def test_not_before_beats_a_delay_and_is_never_in_the_past():
    step = read_publication(RUN.message(b"{}", timing_headers(delay=500, not_before=100)))
    assert (step.due(0), step.due(200), step.settings) == (100, 200, NO_SETTINGS)


@pytest.mark.parametrize(("timeout", "seconds"), [("0s", 0), (0, 0), ("90s", 90), (None, 7 * 86400)])
def test_a_wait_lasts_a_week_only_if_it_gives_no_timeout(timeout, seconds):
    body = to_json({**values.loads(WAIT.body), "timeout": timeout})
    assert read_wait("paid", WAIT._replace(body=body)) == ("wfr_1", "paid", seconds, STEP)


@given(st.sampled_from([CHILD, CALL, Message(URL, {}, b"")]), changes)
def test_any_headers_give_a_publication_that_can_be_carried_out_or_our_error(message, changed):
    with unless_refused(OUR_ERRORS):
        publication = read_publication(message._replace(headers={**message.headers, **changed}))
        # The engine reads these only later, when it is too late to refuse the message.
        for callback in (h.CALLBACK, h.FAILURE_CALLBACK):
            read_settings(h.unnested(callback, publication.headers))
        assert publication.due(0) >= 0
        assert all(label.isascii() for label in publication.labels)


@given(damaged({**values.loads(CHILD.body), **values.loads(WAIT.body)}), st.none() | damaged(STEP))
def test_any_body_gives_an_invocation_and_a_wait_or_our_error(fields, step):
    body = to_json({**fields, "step": step} if step else fields)
    readers = [
        lambda: read_publication(CHILD._replace(body=body)).invoker,
        lambda: read_wait("paid", WAIT._replace(body=body)),
    ]
    for read in readers:
        with unless_refused(OUR_ERRORS):
            step = read().step
            assert step["stepId"] > 0
