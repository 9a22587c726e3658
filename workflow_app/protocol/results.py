"""How results are written: a ``Run`` step's value, failure or cancel, a map's endings, an event's data."""

from typing import Any

from ..exceptions import Canceling, ProtocolError
from . import values
from .history import from_base64

_FAILED = "$stepFailed"
_FAILED_PREFIX = f'{{"{_FAILED}":'

CANCELED = values.dumps({_FAILED: {"type": "Canceled", "message": "The run was canceled.", "cancel": True}})
# One of these ends the error of a run that has failed at the end of its undos. QStash keeps no more of that.
UNDONE = " Its saga was undone, so the run can be restarted, but not resumed."
PARTLY_UNDONE = " An undo of its saga failed too, and the run can be restarted, but not resumed."

# A broker describes a request to a webhook with these, as the event's data.
_TEXT_FIELDS = ("method", "proto", "host", "url")


def note_of_undoing(message: str) -> str:
    return next((note for note in (UNDONE, PARTLY_UNDONE) if message.endswith(note)), "")


def write_value(text: str) -> str:
    # A failure is recognized by its first characters. A space in front marks a value that begins alike.
    return f" {text}" if text.startswith(_FAILED_PREFIX) else text


def write_failure(kind: str, message: str) -> str:
    return values.dumps({_FAILED: {"type": kind, "message": message}})


def is_failure(out: str | None) -> bool:
    return out is not None and out.startswith(_FAILED_PREFIX)


def read_failure(out: str | None) -> tuple[str, str] | None:
    """The type and the message of the failure, if one was recorded. A cancel is raised."""
    match values.decode(out) if is_failure(out) else None:
        case {"$stepFailed": {"cancel": True}}:
            raise Canceling
        case {"$stepFailed": {"type": str(kind), "message": str(message)}}:
            return kind, message
    return None


def count_children(ends: Any) -> dict[str, int]:
    """How the children of a map ended, or the child of an invoke, from its decoded ``out``."""
    ends = [each for each in (ends if isinstance(ends, list) else [ends]) if isinstance(each, dict)]
    failed, canceled = (sum(bool(each.get(name)) for each in ends) for name in ("isFailed", "isCanceled"))
    return {"succeeded": len(ends) - failed - canceled, "failed": failed, "canceled": canceled}


def read_request(data: bytes) -> dict[str, Any] | None:
    """The request's fields, if the event's data is a broker's description of one."""
    fields = values.decode(data) if data.startswith(b"{") else None
    if not (isinstance(fields, dict) and all(isinstance(fields.get(name), str) for name in _TEXT_FIELDS)):
        return None
    try:
        from_base64(fields.get("body") or "")
    except ProtocolError:
        return None
    return fields if isinstance(fields.get("header") or {}, dict) else None


def write_event_data(text: str) -> bytes:
    """A user's JSON as event data. A space in front marks data that looks like a webhook's request."""
    data = text.encode()
    return b" " + data if read_request(data) else data


def read_event_data(data: bytes) -> bytes:
    return data[1:] if data.startswith(b" ") and read_request(data[1:]) else data


# How the result of one of ``context.batches`` begins
BATCH = '{"@batch"'
