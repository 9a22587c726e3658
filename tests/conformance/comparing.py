"""Requests as values: without the spelling in which two faithful SDKs may differ."""

import json
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.qstash import Sent, messages_in, to_bytes
from workflow_app.protocol.durations import to_seconds

WIRE = Path(__file__).with_name("wire")

_RANDOM_ID = re.compile(r"(wfr|evt)_[\w-]{15,}")
_DURATIONS = ("upstash-delay", "upstash-timeout", "timeout", "sleepFor")


def load(name):
    return json.loads((WIRE / f"{name}.json").read_text(encoding="utf-8"))


def recorded(requests):
    """The requests of a recording, as the mock would have noted them."""
    bodies = [each["body"].encode() if isinstance(each["body"], str) else each["body"] for each in requests]
    return [
        Sent(each["method"], each["path"].removeprefix("/v2/"), each["headers"], to_bytes(body))
        for each, body in zip(requests, bodies, strict=True)
    ]


def as_values(requests):
    """A message counts the same alone and in a batch."""
    return [_as_value(each) for request in requests for each in messages_in(request) or [request]]


def _as_value(sent):
    # JavaScript's fetch labels any text body so.
    headers = {name: value for name, value in sent.headers.items() if value != "text/plain;charset=UTF-8"}
    return {
        "method": sent.method,
        "target": _plain(urlsplit(sent.target)._replace(query="").geturl()),
        "query": sent.query,
        "headers": _plain(headers),
        "body": _plain(sent.body.decode() or None),
    }


def _plain(value, name=""):
    """JSON without its spacing, key order and nulls, also where it is nested as text."""
    if name in _DURATIONS:
        return to_seconds(value)
    if isinstance(value, dict):
        is_headers = name in ("headers", "timeoutHeaders")
        return {
            key.lower() if is_headers else key: _plain(item, key)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, str):
        with suppress(ValueError):
            return {"json": _plain(json.loads(value))}
        return _RANDOM_ID.sub(r"\1_random", value)
    return value
