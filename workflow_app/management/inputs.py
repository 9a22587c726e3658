"""JSON that people type or save: payloads, and exported runs."""

import json
import re
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..codecs import chain
from ..conf import conf
from ..protocol import values
from ..records.recordings import BadExport, Recording, read_export

# Files that were joined together may each have begun with a byte-order mark.
_NEXT_VALUE = re.compile(r"[^\s\ufeff]")
# Beside its history an export holds its deliveries, and a shell may save it with two bytes a character.
SIZE_FACTOR = 8


def parse_json(text: str, what: str) -> Any:
    try:
        return values.loads(text.lstrip("\ufeff").strip())
    except json.JSONDecodeError as error:
        hint = _hint(error) or (
            """ Text needs double quotes, inside the shell's single ones: '"yes"' or '{"order": "A7"}'."""
        )
        raise ValueError(f"{what} is not valid JSON: {_locate(error)}.{hint}") from None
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
    refusal = "%s is not valid JSON: %s No run was started."
    payloads: list[Any] = []
    start, end, line = 0, 0, 1
    while found := _NEXT_VALUE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            if payloads and "\n" not in text[end:start]:
                raise json.JSONDecodeError("Expecting one value a line, with no comma after it,", text, start)
            payload, end = values.load_first(text, start)
        except json.JSONDecodeError as error:
            # A value that lacks its end is noticed only on a later line.
            beginning = f", in the value that begins at line {line}" if error.lineno != line else ""
            raise ValueError(refusal % (name, f"{_locate(error)}{beginning}.{_hint(error)}")) from None
        except ValueError as error:
            raise ValueError(refusal % (name, f"{error}, in the value at line {line}.")) from None
        # The client checks this too, but cannot name the line.
        chain.to_json(payload, f"The payload at line {line} of {name}")
        payloads.append(payload)
    if not payloads:
        raise ValueError(f"{name} is empty. It must hold one JSON value, or one a line.")
    return payloads


def _hint(error: json.JSONDecodeError) -> str:
    """The cause, where the parser only says what it expected."""
    before, character = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 1]
    if before.endswith(",") and character in ("]", "}"):
        return " JSON allows no comma before a closing bracket."
    if character in ("#", "/", "`"):
        return " JSON has no comments or code fences."
    if not (character.isascii() or character.isalnum()):
        name = unicodedata.name(character, "")
        return f" It has U+{ord(character):04X} {name} there: retype it in plain ASCII."
    return ""


def _locate(error: json.JSONDecodeError) -> str:
    return f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"


def open_export(name: str) -> Recording:
    path, limit = Path(name).expanduser(), SIZE_FACTOR * conf.MAX_HISTORY_SIZE
    if path.is_file() and path.stat().st_size > limit:
        raise BadExport(
            f"{name} is above {limit:,} bytes, too large for an exported run ({SIZE_FACTOR} times "
            "MAX_HISTORY_SIZE). Check that it is the right file."
        )
    try:
        text = read_text(name)
    except ValueError as error:
        raise BadExport(str(error)) from None
    return read_export(text, "Standard input" if name == "-" else name)


def find_exports(names: Iterable[str]) -> list[str]:
    """The named files, and the JSON files at any depth of the named folders."""
    found = []
    for name in names:
        folder = Path(name).expanduser()
        paths = folder.rglob("[!.]*")  # macOS leaves "._name" beside each file that it copies
        if not folder.is_dir():
            found.append(name)
        elif inside := [path for path in paths if path.suffix.lower() == ".json" and path.is_file()]:
            found += sorted(map(str, inside))
        else:
            raise BadExport(f"{name} holds no .json file. Save runs there with export_workflow_run.")
    return found
