"""Keeps signatures, cookies and credentials out of the records."""

import re
from typing import Any

from ..protocol import values
from ..protocol.history import (
    CALL,
    FROM_CALLBACK,
    TO_CALLBACK,
    WAIT_FOR_WEBHOOK,
    Entry,
    StepRecord,
    from_base64,
    to_base64,
)
from ..protocol.messages import step_fields

REDACTED = "[redacted]"

_SECRET = re.compile(
    "api|auth|cookie|credential|csrf|hmac|jwt|key|pass|secret|session|sign|token", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/?#]*@")
_URL_PARAMETER = re.compile(r"(?<=[?&])([^=&]+)=[^&]*")


def redact_headers(headers: dict[str, Any]) -> dict[str, Any]:
    """Values may be text or, as in the broker's JSON, lists of it."""
    return {
        name: ([REDACTED] if isinstance(value, list) else REDACTED) if _SECRET.search(name) else value
        for name, value in headers.items()
    }


def redact_url(url: str) -> str:
    def redact(match: re.Match[str]) -> str:
        return f"{match[1]}={REDACTED}" if _SECRET.search(match[1]) else match[0]

    return _URL_PARAMETER.sub(redact, _URL_LOGIN.sub("", url))


def redact_step(step: StepRecord) -> StepRecord:
    """The results of a call and of a webhook hold another party's headers."""
    if step.out and step.kind == CALL:
        return step._replace(out=_redact_exchange(step.out))
    if step.out and step.kind == WAIT_FOR_WEBHOOK:
        data = from_base64(step.out).decode(errors="replace")
        return step._replace(out=to_base64(_redact_exchange(data).encode()))
    return step


def redact_entry(entry: Entry, step: StepRecord | None) -> Entry:
    # Replay skips these, and they hold all that was sent to a third party.
    if entry.call_type in (TO_CALLBACK, FROM_CALLBACK):
        return entry._replace(body="")
    if step is None or (redacted := redact_step(step)) is step:
        return entry
    fields = {**step_fields(step.number, step.name, step.kind, step.group_size), "out": redacted.out}
    return entry._replace(body=to_base64(values.dumps(fields).encode()))


def redact_callback(body: bytes) -> str:
    """Only what a replay needs of a callback. The payload is in the run's first entry."""
    fields = values.decode(body)
    if not isinstance(fields, dict):
        return ""
    kept = {
        name: fields[name] for name in ("status", "header", "body", "retried", "maxRetries") if name in fields
    }
    return _redact_exchange(values.dumps(kept))


def _redact_exchange(text: str) -> str:
    fields = values.decode(text)
    if not (isinstance(fields, dict) and isinstance(fields.get("header"), dict)):
        return text
    fields["header"] = redact_headers(fields["header"])
    if isinstance(fields.get("url"), str):
        fields["url"] = redact_url(fields["url"])
    return values.dumps(fields)
