from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.protocol.strategies import damaged, step_settings, text, to_json, unless_refused, words
from workflow_app.engine.api import decode
from workflow_app.engine.runs.lifecycle import Start
from workflow_app.engine.store import formats
from workflow_app.protocol import headers as h
from workflow_app.protocol import values
from workflow_app.protocol.commands import (
    HttpRequest,
    Invoker,
    Recipient,
    RequestSettings,
    SaveStep,
    SendCall,
    StartRun,
    Wait,
)
from workflow_app.protocol.messages import RunAddress, StepAddress, Timing, step_fields
from workflow_app.protocol.options import RunOptions
from workflow_app.protocol.settings import NO_SETTINGS
from workflow_app.qstash import encode

URL = "https://shop.test/checkout/"
RUN, PARENT = RunAddress("wfr_1", URL, None, 2), RunAddress("wfr_0", URL, 1000)
STEP = StepAddress(1, "wait 100%", "Wait", 1)
REQUEST = HttpRequest("PUT", URL, {"content-type": "text/plain", "x-key": "k"}, b"\xff", 30)
CHILD = encode.message(StartRun(RUN, b"7", invoker=Invoker(PARENT, STEP)))
CALL = encode.message(SendCall(RUN, STEP, REQUEST, NO_SETTINGS, Recipient(URL)))
WAIT = encode.wait(Wait(RUN, STEP, "paid", 60))

OUR_ERRORS = r"must be|must have|is not a|limits nothing"
_NAMES = [
    *(h.RUN_ID, h.DELAY, h.NOT_BEFORE, h.TIMEOUT, h.METHOD, h.LABEL, h.RETRIES, h.CONTENT_TYPE, h.CALLBACK),
    *(h.FORWARD + "x", f"{h.CALLBACK}-retries", f"{h.FAILURE_CALLBACK}-retry-delay"),
]
changes = st.dictionaries(st.sampled_from(_NAMES), text | words("1", "s", ",", "nan", "get", URL), max_size=2)


@given(step_settings, st.integers(0, 10**6))
def test_a_start_is_read_as_it_was_written(settings, delay):
    options = RunOptions(settings, {"x-tenant": "1"}, ["a", "b"], Timing(delay))
    start = decode.publication(encode.message(StartRun(RUN, b"7", options)))
    assert (start.run, start.body, start.invoker) == (RUN, b"7", None)
    assert replace(start.options, headers=h.users_own(start.options.headers)) == options


@given(step_settings.filter(bool))
def test_a_steps_commands_are_read_as_they_were_written(settings):
    for command in (SaveStep(RUN, b"{}", settings, Timing(5)), RequestSettings.of(RUN, 3, settings)):
        assert decode.publication(encode.message(command)) == command


def test_a_call_is_read_with_its_request_and_its_step():
    call = decode.publication(CALL)
    assert (call.request, formats.called_step(formats.call_details(call))) == (REQUEST, STEP)


def test_a_child_names_its_parent_and_the_step_that_waits():
    start = decode.publication(CHILD)
    assert (start.invoker.run, start.invoker.step, start.body) == (PARENT, STEP, b"7")


def test_not_before_is_rounded_up_beats_a_delay_and_is_never_in_the_past():
    message = encode.message(SaveStep(RUN, b"{}", timing=Timing(delay=500, not_before=99.001)))
    step = decode.publication(message)
    assert message.headers[h.NOT_BEFORE] == "100"
    assert (step.timing.due(0), step.timing.due(200), step.settings) == (100, 200, NO_SETTINGS)


@pytest.mark.parametrize(("timeout", "seconds"), [("0s", 0), (0, 0), ("90s", 90), (None, 7 * 86400)])
def test_a_wait_lasts_a_week_only_if_it_gives_no_timeout(timeout, seconds):
    body = to_json({**values.loads(WAIT.body), "timeout": timeout})
    assert decode.wait("paid", WAIT.headers, body) == Wait(RUN, STEP, "paid", seconds)


@given(st.sampled_from([CHILD, CALL, h.Message(URL, {}, b"")]), changes)
def test_any_headers_give_a_command_that_can_be_carried_out_or_our_error(message, changed):
    with unless_refused(f"{OUR_ERRORS}|is supported only"):
        command = decode.publication(message._replace(headers={**message.headers, **changed}))
        if isinstance(command, Start):
            assert command.options.timing.due(0) >= 0
            assert all(label.isascii() for label in command.options.labels)
        else:
            assert command.timing.due(0) >= 0


@given(
    damaged({**values.loads(CHILD.body), **values.loads(WAIT.body)}), st.none() | damaged(step_fields(*STEP))
)
def test_any_body_gives_an_invocation_and_a_wait_or_our_error(fields, step):
    body = to_json({**fields, "step": step} if step else fields)
    readers = [
        lambda: decode.publication(CHILD._replace(body=body)).invoker,
        lambda: decode.wait("paid", WAIT.headers, body),
    ]
    for read in readers:
        with unless_refused(OUR_ERRORS):
            assert read().step.number > 0
