"""Requests and answers as HTTP carries them, between the view and a broker that is not in its process."""

from .. import __version__
from . import headers as h
from . import values
from .answers import MAX_ERROR_LENGTH, NON_RETRYABLE, REJECTED, Answer, ErrorDetails, Response
from .history import CALL
from .messages import RunAddress, StepAddress
from .requests import Kind, Request
from .settings import read_configuration, settings_headers

_ANSWER_HEADERS = {
    h.CONTENT_TYPE: h.JSON,
    h.SDK_VERSION: h.PROTOCOL_VERSION,
    h.SDK: f"workflow-app@{__version__}",
}
KIND_HEADERS = {
    Kind.FAILURE_CALLBACK: {h.IS_FAILURE: "true", h.IS_FAILURE_CALLBACK: "true"},
    Kind.CALL_RESULT: {h.IS_CALL_RESULT: "true"},
    Kind.TRIGGER: {h.SDK_VERSION: h.PROTOCOL_VERSION, h.UNKNOWN_SDK: "true"},
    Kind.DELIVERY: {h.SDK_VERSION: h.PROTOCOL_VERSION},
    Kind.PLAIN_START: {},
}


def read_request(url: str, headers: h.Headers, body: bytes = b"") -> Request:
    get = headers.get
    return Request(
        _read_kind(headers),
        RunAddress(get(h.RUN_ID, ""), url, h.read_count(get(h.CREATED_AT)), read_depth(headers)),
        headers,
        h.read_list(get(h.LABEL)),
        get(h.MESSAGE_ID, ""),
        h.read_count(get(h.RETRIED)) or 0,
        read_configuration(headers),
        read_marker(headers),
        read_called_step(headers),
        body,
        version=get(h.SDK_VERSION, ""),
    )


def _read_kind(headers: h.Headers) -> Kind:
    if headers.get(h.IS_FAILURE) == "true" or h.IS_FAILURE_CALLBACK in headers:
        return Kind.FAILURE_CALLBACK
    if h.IS_CALL_RESULT in headers:
        return Kind.CALL_RESULT
    if h.UNKNOWN_SDK in headers:
        return Kind.TRIGGER
    return Kind.DELIVERY if h.SDK_VERSION in headers else Kind.PLAIN_START


def request_headers(request: Request) -> h.Headers:
    """Spelled as QStash spells them."""
    headers = {
        # To the Python SDK, the version means that the body is a history.
        **{name: value for name, value in request.headers.items() if name != h.SDK_VERSION},
        **settings_headers(request.configuration, as_reported=True),
        h.MESSAGE_ID: request.message_id,
        h.RETRIED: str(request.retried),
        h.RUN_ID: request.run.run_id,
        h.CREATED_AT: str(request.run.created_ms or ""),
    }
    return {**headers, **marker_header(request.marker), **KIND_HEADERS[request.kind]}


def marker_header(marker: bool) -> h.Headers:
    return {h.GUARD_MARKER: "true"} if marker else {}


def read_marker(headers: h.Headers) -> bool:
    return headers.get(h.GUARD_MARKER, "").lower() == "true"


def label_header(labels: list[str]) -> h.Headers:
    return {h.LABEL: ",".join(labels)} if labels else {}


def depth_header(depth: int) -> h.Headers:
    return {h.INVOKE_COUNT: str(depth)} if depth else {}


def read_depth(headers: h.Headers) -> int:
    return h.read_count(headers.get(h.INVOKE_COUNT)) or 0


def called_step_headers(step: StepAddress | None) -> h.Headers:
    if step is None:
        return {}
    return {
        h.IS_CALL_RESULT: "true",
        h.STEP_ID: str(step.number),
        h.STEP_NAME: h.quote_name(step.name),
        h.STEP_TYPE: step.kind,
        h.STEP_CONCURRENT: str(step.group_size),
    }


def read_called_step(headers: h.Headers) -> StepAddress | None:
    get = headers.get
    if not ((number := h.read_count(get(h.STEP_ID))) and (name := h.unquote_name(get(h.STEP_NAME, "")))):
        return None
    return StepAddress(number, name, get(h.STEP_TYPE, CALL), h.read_count(get(h.STEP_CONCURRENT)) or 1)


def write_answer(answer: Answer) -> Response:
    if answer.response:
        return answer.response
    error = answer.error
    if not answer.ok:
        stack = {"stack": error.stack} if error.stack else {}
        body = values.dumps({"error": error.type, "message": error.message, **stack})
    elif answer.outcome:
        body = values.dumps({"workflowRunId": answer.run_id, "finishCondition": answer.outcome})
    else:
        body = f'{{"result":{answer.result or "null"}}}'
    headers = {
        **_ANSWER_HEADERS,
        h.ERROR_STEP_NAME: h.quote_name(error.step or ""),
        h.RETRY_AFTER: "" if answer.retry_after is None else str(answer.retry_after),
        h.NON_RETRYABLE: "true" if answer.status == NON_RETRYABLE else "",
        h.SIGNALLED: "true" if answer.is_signalled else "",
        h.NO_FAILURE_HANDLER: "true" if answer.ok and not (answer.outcome or answer.result) else "",
    }
    return Response(answer.status, {name: value for name, value in headers.items() if value}, body.encode())


def read_answer(status: int, headers: h.Headers, body: bytes) -> Answer:
    """Also that of a third party, or of a proxy or a crash in the endpoint's place."""
    step = h.unquote_name(headers.get(h.ERROR_STEP_NAME, "")) or None
    decoded = values.decode(body)
    fields = decoded if isinstance(decoded, dict) else {}
    if isinstance(message := fields.get("message"), str):
        error = ErrorDetails(str(fields.get("error") or ""), message, str(fields.get("stack") or ""), step)
    else:
        text = body[:MAX_ERROR_LENGTH].decode(errors="replace").strip()
        error = ErrorDetails("", text or f"The endpoint answered {status}.", "", step)
    is_forbidden = status == NON_RETRYABLE and headers.get(h.NON_RETRYABLE) == "true"
    return Answer(
        status,
        error,
        is_final=is_forbidden or (status == REJECTED and h.SDK_VERSION in headers),
        is_signalled=h.SIGNALLED in headers,
        outcome=str(fields.get("finishCondition") or ""),
        response=Response(status, headers, body),
    )
