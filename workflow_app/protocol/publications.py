"""A published message, read as a broker reads it. Anything malformed raises ``ValueError``."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from . import headers as h
from . import values
from .durations import to_seconds, to_timestamp
from .history import STEP_CONFIG, TO_CALLBACK, read_step
from .messages import Message, RunAddress, step_fields
from .names import RUN_PREFIX, check_labels, check_token, check_url
from .settings import StepSettings, read_settings

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS")


class Purpose(Enum):
    PLAIN = "plain"
    START = "start"
    STEP = "step"
    STEP_CONFIG = "step_config"
    CALL = "call"


class Invoker(NamedTuple):
    """The run that waits for a child, and the step at which it waits."""

    run: RunAddress
    step: dict[str, Any]


class Wait(NamedTuple):
    run_id: str
    event_id: str
    timeout: float
    step: dict[str, Any]


@dataclass(slots=True)
class Publication:
    purpose: Purpose
    destination: str
    headers: h.Headers
    body: bytes
    run_id: str
    settings: StepSettings
    delay: float
    not_before: float | None
    invoker: Invoker | None = None

    def due(self, now: float) -> float:
        return now + self.delay if self.not_before is None else max(now, self.not_before)

    @property
    def sender(self) -> str | None:
        """The id of the run that published it. ``None`` if it comes from outside any run."""
        if self.purpose in (Purpose.START, Purpose.PLAIN):
            return self.invoker.run.run_id if self.invoker else None
        return self.run_id

    @property
    def labels(self) -> list[str]:
        return check_labels(h.read_list(self.headers.get(h.LABEL)))

    @property
    def has_step_settings(self) -> bool:
        return h.STEP_SETTINGS_FEATURE in self.headers.get(h.FEATURE_SET, "")


def read_publication(message: Message) -> Publication:
    destination, headers, body = message
    purpose = _purpose(headers)
    delay, not_before = headers.get(h.DELAY), headers.get(h.NOT_BEFORE)
    publication = Publication(
        purpose,
        destination,
        headers,
        body,
        "" if purpose is Purpose.PLAIN else _read_run_id(headers.get(h.RUN_ID)),
        read_settings(headers),
        to_seconds(delay) if delay else 0,
        _read_moment(not_before) if not_before else None,
    )
    if purpose not in (Purpose.STEP, Purpose.STEP_CONFIG):
        _check_addressing(publication)
    if purpose is Purpose.START and headers.get(h.INVOKE) == "true":
        publication.invoker, publication.body = _read_invocation(body)
    return publication


def read_wait(event_id: str, message: Message) -> Wait:
    fields = _read_object(message.body, "wait")
    run_id = _read_run_id(message.headers.get(h.RUN_ID))
    timeout = "7d" if fields.get("timeout") in (None, "") else fields["timeout"]
    return Wait(run_id, event_id, to_seconds(timeout), _read_step(fields))


def check_method(method: object) -> str:
    if isinstance(method, str) and method.upper() in METHODS:
        return method.upper()
    raise ValueError(f"{method!r:.80} is not a method. Choose from {', '.join(METHODS)}.")


def _purpose(headers: h.Headers) -> Purpose:
    if headers.get(h.INIT) == "true":
        return Purpose.START
    if h.RUN_ID not in headers:
        return Purpose.PLAIN
    return {STEP_CONFIG: Purpose.STEP_CONFIG, TO_CALLBACK: Purpose.CALL}.get(
        headers.get(h.CALL_TYPE, ""), Purpose.STEP
    )


def _read_moment(text: str) -> float:
    try:
        return to_timestamp(float(text))
    except ValueError:
        raise ValueError(f"Not-Before must be Unix seconds, not {text!r:.80}.") from None


def _read_run_id(run_id: Any) -> str:
    check_token(run_id.removeprefix(RUN_PREFIX) if isinstance(run_id, str) else run_id, "run id")
    return str(run_id)


def _check_addressing(publication: Publication) -> None:
    """What only a message with a destination of its own can get wrong."""
    headers = publication.headers
    check_url(publication.destination)
    check_method(headers.get(h.METHOD, "POST"))
    h.check_headers({**h.forwarded(headers), h.CONTENT_TYPE: headers.get(h.CONTENT_TYPE, "")})
    check_labels(h.read_list(headers.get(h.LABEL)))
    to_seconds(headers.get(h.TIMEOUT, 0))
    for callback in (h.CALLBACK, h.FAILURE_CALLBACK):
        if callback in headers:
            check_url(headers[callback])
        if own := h.unnested(callback, headers):
            read_settings(own)
            h.check_headers(h.forwarded(own))


def _read_invocation(body: bytes) -> tuple[Invoker, bytes]:
    fields = _read_object(body, "invocation")
    payload, created_ms = fields.get("body") or "", fields.get("workflowRunCreatedAt")
    if not isinstance(payload, str):
        raise ValueError("An invocation's body must be text.")
    run_id, url = _read_run_id(fields.get("workflowRunId")), str(fields.get("workflowUrl") or "")
    parent = RunAddress(run_id, url, created_ms if isinstance(created_ms, int) else None)
    return Invoker(parent, _read_step(fields)), payload.encode(errors="backslashreplace")


def _read_object(body: bytes, what: str) -> dict[str, Any]:
    fields = values.decode(body)
    if not isinstance(fields, dict):
        raise ValueError(f"The body of this {what} must be a JSON object.")
    return fields


def _read_step(fields: dict[str, Any]) -> dict[str, Any]:
    step = read_step(fields.get("step"))
    if step is None or step.is_plan:
        raise ValueError("'step' must have a stepId, a stepName and a stepType.")
    return step_fields(step.number, step.name, step.kind, step.group_size)
