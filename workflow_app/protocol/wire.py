"""Requests and answers as HTTP carries them, between the view and a broker that is not in its process."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from django.utils.datastructures import CaseInsensitiveMapping

from .. import __version__
from ..exceptions import ProtocolError
from . import headers as h
from . import values
from .answers import MAX_ERROR_LENGTH, NON_RETRYABLE, REJECTED, Answer, ErrorDetails, Response
from .history import CALL, from_base64, to_base64
from .messages import RunAddress, StepAddress
from .requests import Kind, Request
from .settings import StepSettings, read_configuration, settings_headers, store_settings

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


@lru_cache(maxsize=1024)
def kept_headers(settings: StepSettings, marker: bool, depth: int, step: StepAddress | None) -> h.Headers:
    """What a delivery's record keeps. With its columns and the run's own headers, a replay needs no more."""
    stored = store_settings(settings, as_reported=True)
    return {**stored, **marker_header(marker), **depth_header(depth), **called_step_headers(step)}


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


@dataclass(frozen=True)
class Failure:
    """Why a run failed, as ``on_failure`` is told. ``step`` is ``None`` if no step raised."""

    status: int
    message: str
    step: str | None
    stack: str
    headers: Mapping[str, str]


@dataclass(frozen=True)
class Callback:
    status: int
    header: dict[str, list[str]]
    body: bytes
    source_body: bytes
    retried: int
    max_retries: int
    run_id: str

    @classmethod
    def parse(cls, data: bytes) -> "Callback":
        try:
            fields = values.loads(data)
            return cls(
                int(fields.get("status") or 0),
                listed_headers(fields.get("header")),
                from_base64(fields.get("body") or ""),
                from_base64(fields.get("sourceBody") or ""),
                int(fields.get("retried") or 0),
                int(fields.get("maxRetries") or 0),
                str(fields.get("workflowRunId") or ""),
            )
        except (AttributeError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise ProtocolError(f"The callback's body cannot be read: {error}.") from None

    @property
    def answer(self) -> Answer:
        headers = {name.lower(): value for name, value in joined_headers(self.header).items()}
        return read_answer(self.status, headers, self.body)

    @property
    def will_be_retried(self) -> bool:
        return not self.answer.ok and self.retried < self.max_retries

    @property
    def failure(self) -> Failure:
        error = self.answer.error
        return Failure(self.status, error.message, error.step, error.stack, joined_headers(self.header))


def answer_fields(answer: Answer) -> dict[str, Any]:
    """An answer as the start of a callback's JSON."""
    status, headers, body = write_answer(answer)
    return {"status": status, "header": titled_headers(headers), "body": to_base64(body)}


def titled_headers(headers: Mapping[str, str]) -> dict[str, list[str]]:
    """Headers inside a JSON body, under the canonical names that the server looks up."""
    return {name.title(): [value] for name, value in headers.items()}


def listed_headers(header: Any) -> dict[str, list[str]]:
    """The broker's header maps give each name a list, but its documentation shows plain text."""
    return {
        name: [str(item) for item in (value if isinstance(value, list) else [value])]
        for name, value in (header or {}).items()
    }


def joined_headers(header: Any) -> CaseInsensitiveMapping[str]:
    return CaseInsensitiveMapping({name: ", ".join(items) for name, items in listed_headers(header).items()})
