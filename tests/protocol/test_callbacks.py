import pytest
from hypothesis import given
from hypothesis import strategies as st

from workflow_app.exceptions import ProtocolError
from workflow_app.protocol import answers
from workflow_app.protocol.history import to_base64
from workflow_app.protocol.wire import Callback, answer_fields

from .strategies import damaged, json_values, text, to_json

FIELDS = {
    "status": 500,
    "header": {"Content-Type": ["text/plain"]},
    "body": to_base64(b"down"),
    "sourceBody": to_base64(b"7"),
    "retried": 1,
    "maxRetries": 3,
    "workflowRunId": "wfr_1",
}


@pytest.mark.parametrize(
    ("changes", "expected"), [({}, True), ({"retried": 3}, False), ({"status": 204}, False)]
)
def test_only_an_error_with_retries_left_will_be_retried(changes, expected):
    assert Callback.parse(to_json({**FIELDS, **changes})).will_be_retried is expected


def test_empty_fields_may_be_absent_and_headers_plain_text():
    callback = Callback.parse(b'{"status": 200, "header": {"Etag": "a"}}')
    assert (callback.body, callback.retried, callback.header) == (b"", 0, {"Etag": ["a"]})


@given(st.binary() | (json_values | damaged(FIELDS)).map(to_json))
def test_any_body_gives_a_callback_that_explains_itself_or_our_error(body):
    try:
        callback = Callback.parse(body)
    except ProtocolError:
        return
    assert isinstance(callback.failure.message, str)
    assert callback.will_be_retried in (True, False)


@given(text.filter(bool), st.text().filter(lambda message: "\x00" not in message))
def test_a_steps_error_reaches_on_failure_unchanged(step, message):
    answer = answers.failed(RuntimeError(message), step)
    failure = Callback.parse(to_json(answer_fields(answer))).failure
    assert (failure.status, failure.step, failure.message) == (500, step, message)
