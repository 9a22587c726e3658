"""A recording as a file: JSON, versioned, and without credentials. docs/replay.md describes the format."""

import hashlib
import json
import re
from base64 import b64decode
from dataclasses import asdict, replace
from functools import cache
from types import UnionType
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

from ..codecs import chain, encryption
from ..codecs.chain import open_output
from ..exceptions import ProtocolError, WorkflowError
from ..protocol import values
from ..protocol.history import (
    CREATE_WEBHOOK,
    EVENT_WAITS,
    WAIT_FOR_WEBHOOK,
    Entry,
    History,
    StepEntry,
    from_base64,
    to_base64,
)
from ..protocol.names import full_run_id
from ..protocol.requests import Kind
from .recordings import RecordedDelivery, Recording
from .redaction import redact_entry, redact_output

FORMAT = "workflow_app.run"
VERSION = 1

_WEBHOOK_ID = re.compile(r"evt_[0-9a-f]{32}")
_JSON_TYPES = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}
_KINDS = [kind.value for kind in Kind if kind is not Kind.PLAIN_START]
_hints = cache(get_type_hints)


class BadExport(WorkflowError):
    """A file is no export that this version can read."""


def write_export(recording: Recording) -> str:
    """In ASCII, so that no shell or locale can change it on its way to a file."""
    steps = {step.position: step for step in History(recording.entries).steps()}
    created = (step.out or "" for step in steps.values() if step.kind == CREATE_WEBHOOK)
    secrets = {secret for out in created for secret in _WEBHOOK_ID.findall(out)}
    entries = [
        _redact_entry(entry, steps.get(position), secrets)._asdict()
        for position, entry in enumerate(recording.entries)
    ]
    document = {"format": FORMAT, "version": VERSION, **asdict(replace(recording, entries=[]))}
    return _redact(json.dumps({**document, "entries": entries}, indent=1), secrets)


def read_export(text: str, name: str) -> Recording:
    """``name`` is what an error calls the file."""
    again = "Export the run again with export_workflow_run."
    try:
        document = values.loads(text)
    except ValueError as error:
        raise BadExport(f"{name} is damaged or cut short: it is not JSON ({error}). {again}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BadExport(f"{name} is not an exported run. Make one with export_workflow_run.")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise BadExport(
            f"{name} has format version {version}, but this app reads up to {VERSION}. Upgrade workflow_app."
        )
    try:
        if type(version) is not int or version < 1:
            _refuse("version", "a whole number above 0")
        recording: Recording = _read(Recording, document, "")
        _check(recording)
    except (ValueError, ProtocolError) as error:
        raise BadExport(f"{name} is damaged: {error} {again}") from None
    return recording


def _redact(text: str, secrets: set[str]) -> str:
    """Whoever has a webhook's URL can wake its run, so its secret part is replaced wherever it occurs."""

    def replacement(match: re.Match[str]) -> str:
        digest = hashlib.sha256(match[0].encode()).hexdigest()
        return f"evt_redacted_{digest[:12]}" if match[0] in secrets else match[0]

    return _WEBHOOK_ID.sub(replacement, text)


def _redact_entry(entry: Entry, step: StepEntry | None, secrets: set[str]) -> Entry:
    def inside(encoded: str) -> str:
        return to_base64(_redact(from_base64(encoded).decode("latin-1"), secrets).encode("latin-1"))

    # A webhook's request is encoded twice, and a proxy may have put the URL in its headers.
    if step and step.out and step.kind == WAIT_FOR_WEBHOOK:
        body = {**values.loads(entry.data), "out": inside(step.out)}
        entry = entry._replace(body=to_base64(values.dumps(body).encode()))
    return entry._replace(body=inside(entry.body))


def _read(expected: Any, value: Any, place: str) -> Any:
    """``value`` as the annotated type. Unknown fields are ignored, so that a version can gain some."""
    origin, arguments = get_origin(expected), get_args(expected)
    if origin is UnionType:  # always with None
        return None if value is None else _read(arguments[0], value, place)
    plain = origin or (expected if expected in _JSON_TYPES else dict)
    if type(value) is not plain:
        _refuse(place, _JSON_TYPES[plain])
    if origin is list:
        return [_read(arguments[0], item, f"{place}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        return {key: _read(arguments[1], item, f"{place}[{key!r:.80}]") for key, item in value.items()}
    if expected in _JSON_TYPES:
        return value
    prefix = f"{place}." if place else ""
    return expected(*(_read(hint, value.get(key), prefix + key) for key, hint in _hints(expected).items()))


def _check(recording: Recording) -> None:
    full_run_id(recording.run_id)
    if not recording.entries:
        _refuse("entries", "a list that begins with the payload")
    for index, entry in enumerate(recording.entries):
        try:
            b64decode(entry.body, validate=True)
        except ValueError:
            _refuse(f"entries[{index}].body", "base64")
    History(recording.entries).check()
    for index, delivery in enumerate(recording.deliveries):
        _check_delivery(delivery, f"deliveries[{index}]", len(recording.entries))


def _check_delivery(delivery: RecordedDelivery, place: str, entry_count: int) -> None:
    if delivery.kind not in _KINDS:
        _refuse(f"{place}.kind", f"one of {', '.join(_KINDS)}")
    if not 0 <= delivery.history_length <= entry_count:
        _refuse(f"{place}.history_length", f"at most the number of entries, {entry_count}")
    if delivery.body and not isinstance(values.decode(delivery.body.encode()), dict):
        _refuse(f"{place}.body", "a callback's JSON")


def _refuse(place: str, expected: str) -> NoReturn:
    raise ValueError(f"{place} must be {expected}.")


def decrypted(recording: Recording) -> Recording:
    steps = {step.position: step for step in History(recording.entries).steps()}
    first, *others = recording.entries
    payload = chain.escape(chain.unwrap(first.data, "The payload", "payload"))
    return replace(
        recording,
        headers=recording.headers and {n: encryption.reveal(v) for n, v in recording.headers.items()},
        entries=[
            first._replace(body=to_base64(payload)),
            *(_entry(entry, steps.get(position)) for position, entry in enumerate(others, 1)),
        ],
        steps=[
            replace(step, out=step.out and redact_output(step.kind, open_output(step.kind, step.out)))
            for step in recording.steps
        ],
        deliveries=list(map(_delivery, recording.deliveries)),
    )


def _entry(entry: Entry, step: StepEntry | None) -> Entry:
    if not (step and step.out):
        return entry
    what = f"The result of step {step.name!r}"
    if step.kind in EVENT_WAITS:
        out = to_base64(chain.escape(chain.unwrap(from_base64(step.out), what, "event")))
    else:
        chain.unwrap(step.out.encode(), what, None)  # it raises what open_output would pass over
        out = open_output(step.kind, step.out)
    if out == step.out:
        return entry
    body = values.dumps({**values.loads(entry.data), "out": out}).encode()
    # The records could not redact what they could not read.
    return redact_entry(entry._replace(body=to_base64(body)), step._replace(out=out))


def _delivery(delivery: RecordedDelivery) -> RecordedDelivery:
    error, stack = encryption.reveal(delivery.error), encryption.reveal(delivery.stack)
    return replace(delivery, body=chain.opened(delivery.body), error=error, stack=stack)
