"""The one place where a value is written and read.

Each codec after JSON puts an envelope in the data's place. An envelope is recognized by its exact spelling,
so a user's value that looks like one is stored with a space in front.
"""

import re
from contextlib import suppress
from functools import partial
from typing import Any

from ..conf import conf
from ..exceptions import ValueUnavailable
from ..host import targets
from ..protocol import results, values
from ..protocol.history import EVENT_WAITS, INVOKE, MAP, NOTIFY
from . import encryption, files, types
from .files import Origin

# How every envelope begins, and a recorded failure too
MARK = '{"$'

_LOOKALIKE = re.compile(rb' *\{"\$(?:encrypted|stored)":')


def write(value: object, what: str, origin: Origin | None, declared: Any = None) -> str:
    """``what`` names the value in an error. Without an ``origin``, it never goes to a file."""
    return wrap(to_json(value, what, declared, may_be_large=bool(origin)).encode(), origin).decode()


def write_payload(value: object, what: str, url: str) -> str:
    return write(value, what, "payload", targets.declared_type(url, "payload_type"))


def write_event(value: object, what: str) -> bytes:
    return wrap(results.write_event_data(to_json(value, what)), "event")


def read(
    data: str | bytes | None, what: str, origin: Origin | None, declared: Any = None, *, foreign: bool = False
) -> Any:
    """Give the ``origin`` if outsiders can write the data: only a file saved for that origin is opened.

    Data is ``foreign`` if its writer did not know the declared type.
    """
    if data and is_wrapped(data):
        data = unwrap(data.encode() if isinstance(data, str) else data, what, origin)
    if declared is None:
        return values.decode(data)
    return types.of(declared).receive(data, what) if foreign else types.of(declared).read(data, what)


def show(text: str | None, origin: Origin | None = None, *, fetch: bool = True) -> Any:
    """As ``read``, for listings: what cannot be opened stays in its envelope."""
    return values.decode(text and opened(text, origin, fetch=fetch))


def opened(text: str, origin: Origin | None = None, *, fetch: bool = True) -> str:
    """The text as it would have been stored with neither encryption nor files, if it can be opened."""
    if is_wrapped(text) and (fetch or encryption.is_envelope(text.encode())):
        with suppress(ValueUnavailable):
            data = text.encode()
            plain = unwrap(data, "It", origin)
            return text if plain is data else escape(plain).decode(errors="replace")
    return text


def to_json(value: object, what: str, declared: Any = None, *, may_be_large: bool = True) -> str:
    setting = "MAX_VALUE_SIZE" if may_be_large and conf.LARGE_VALUE_STORAGE else "MAX_MESSAGE_SIZE"
    encode = partial(values.encode, what=what, limit=getattr(conf, setting), setting=setting)
    return encode(value) if declared is None else types.of(declared).write(value, what, encode)


def wrap(data: bytes, origin: Origin | None) -> bytes:
    if data in (b"", b"null"):
        return data
    wrapped = encryption.encrypt(data) if conf.ENCRYPTION_KEYS else escape(data)
    # The file holds the ciphertext, and the reference stays readable, so pruning needs no key.
    if origin and conf.LARGE_VALUE_STORAGE and len(wrapped) > conf.LARGE_VALUE_SIZE:
        return files.save(wrapped, origin)
    return wrapped


def unwrap(data: bytes, what: str, origin: Origin | None) -> bytes:
    if reference := files.read_reference(data, origin):
        return files.load(reference, what, _decrypt)
    return _decrypt(data, what)


def admit(data: bytes, origin: Origin) -> bytes:
    """Data from outside, wrapped. Whoever has one of the keys may send ciphertext, but never a reference."""
    with suppress(ValueUnavailable):
        if encryption.is_envelope(data) and encryption.decrypt(data, "It"):
            return data
    return wrap(data, origin)


def is_wrapped(data: str | bytes) -> bool:
    """A quick test of whether the data may be an envelope."""
    return data.startswith(MARK) if isinstance(data, str) else data.startswith(MARK.encode())


def is_stored_form(data: bytes) -> bool:
    """Whether the data looks like an envelope, or like a value that ``escape`` has marked."""
    return _LOOKALIKE.match(data) is not None


def is_envelope(data: bytes) -> bool:
    return encryption.is_envelope(data) or files.read_reference(data, None) is not None


def escape(data: bytes) -> bytes:
    return b" " + data if _LOOKALIKE.match(data) else data


def _decrypt(data: bytes, what: str) -> bytes:
    if encryption.is_envelope(data):
        return encryption.decrypt(data, what)
    return data[1:] if data.startswith(b" ") and _LOOKALIKE.match(data) else data


def open_output(kind: str, out: str, *, fetch: bool = True) -> str:
    """An event's data is given and returned as text, not as base64. What cannot be opened stays."""
    if kind in EVENT_WAITS:
        return opened(out, "event", fetch=fetch)
    if results.is_failure(out) and encryption.MARK in out:
        [(name, failure)] = values.loads(out).items()
        return values.dumps({name: {**failure, "message": encryption.reveal(failure["message"])}})
    if kind in (INVOKE, MAP, NOTIFY) and ("$encrypted" in out or "$stored" in out):
        fields = values.decode(out)
        for each in fields if isinstance(fields, list) else [fields]:
            if isinstance(each, dict):
                _open_fields(each, fetch)
        return values.dumps(fields)
    return opened(out, fetch=fetch)


def _open_fields(fields: dict[str, Any], fetch: bool) -> None:
    if isinstance(body := fields.get("body"), str):
        fields["body"] = opened(body, "result", fetch=fetch)
    elif isinstance(body, dict):  # as the records have it
        fields["body"] = show(values.dumps(body), "result", fetch=fetch)
    if isinstance(data := fields.get("eventData"), dict):
        fields["eventData"] = show(values.dumps(data), "event", fetch=fetch)
