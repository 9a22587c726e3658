"""JSON that people type or save."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from ..protocol import values

_NEXT_VALUE = re.compile(r"\S")


def parse_json(text: str, what: str) -> Any:
    try:
        return values.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{what} is not valid JSON: {_locate(error)}. "
            """Text needs double quotes, inside the shell's single ones: '{"order": "A7"}'."""
        ) from None
    except ValueError as error:
        raise ValueError(f"{what} is not valid JSON: {error}.") from None


def read_text(name: str) -> str:
    """A JSON file's text, or standard input's for ``-``."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{name} is not Unicode text at line {line}. Save it as UTF-8.") from None


def read_payloads(name: str) -> list[Any]:
    """The one JSON value in a file, or each of its JSON Lines."""
    text = re.sub(r"\r\n?", "\n", read_text(name))
    payloads: list[Any] = []
    end = 0
    while found := _NEXT_VALUE.search(text, end):
        start = found.start()
        try:
            if payloads and "\n" not in text[end:start]:
                raise json.JSONDecodeError("Expecting one value a line", text, start)
            payload, end = values.load_first(text, start)
        except ValueError as error:
            line = text.count("\n", 0, start) + 1
            raise ValueError(
                f"{name} is not valid JSON: {_describe(error, line)}. No run was started."
            ) from None
        payloads.append(payload)
    if not payloads:
        raise ValueError(f"{name} is empty. It must hold one JSON value, or one a line.")
    return payloads


def _describe(error: ValueError, line: int) -> str:
    """``line`` is where the value begins. One that lacks its end is noticed only on a later line."""
    if not isinstance(error, json.JSONDecodeError):
        return f"{error}, in the value at line {line}"
    return _locate(error) + (f", in the value that begins at line {line}" if error.lineno != line else "")


def _locate(error: json.JSONDecodeError) -> str:
    return f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
