"""Keeps a large value in one of Django's storages, and gives a reference to stand in its place.

A reference needs no signature: nobody can write one who does not know a file's random name and its hash. The
file's first line repeats that name, so a reference opens no other file, whatever path the storage has chosen.
"""

import hashlib
import re
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple
from urllib.parse import quote, unquote

from django.core.files.base import ContentFile
from django.core.files.storage import Storage, storages

from ..conf import MEGABYTE, conf
from ..exceptions import UnreadableValue, ValueUnavailable
from ..protocol import values

Origin = Literal["payload", "step", "event", "result"]

FOLDER = "workflow_app"
NAME = re.compile("(?:payload|step|event|result)-[0-9a-f]{32}")
# How much of the values that it has fetched a process keeps, beside the latest
CACHE_BYTES = 128 * MEGABYTE

# Release 0.2 wrote a signature in place of the path, and no first line.
_REFERENCE = re.compile(
    rf'\{{"\$stored":"({NAME.pattern})","size":(\d{{1,18}}),"sha256":"([0-9a-f]{{64}})",'
    r'(?:"path":"([\w%/.~-]+)"|"signature":"[\w-]+")\}'.encode()
)

_kept: dict[object, bytes] = {}
_keeping = threading.Lock()
# So that the members of a group, which begin together, fetch a file once between them
_fetching = [threading.Lock() for _ in range(64)]


class Reference(NamedTuple):
    name: str
    size: int
    sha256: str
    path: str
    first_line: bytes


def storage() -> Storage:
    return storages[conf.LARGE_VALUE_STORAGE]


def save(data: bytes, origin: Origin) -> bytes:
    # Never named by its content: pruning could then delete a file that was just needed again.
    name = f"{origin}-{secrets.token_hex(16)}"
    content = f"{name}\n".encode() + data
    try:
        path = storage().save(f"{FOLDER}/{name}", ContentFile(content))
    except Exception as error:
        raise ValueUnavailable(f"A large value cannot be saved in {_where()}: {error}") from error
    digest = hashlib.sha256(content).hexdigest()
    return values.dumps({"$stored": name, "size": len(data), "sha256": digest, "path": quote(path)}).encode()


def read_reference(data: bytes, origin: Origin | None) -> Reference | None:
    """With an ``origin``, only a reference that was made for that purpose is one."""
    if not (match := _REFERENCE.fullmatch(data)):
        return None
    name, size, digest, path = (part.decode() for part in match.groups(b""))
    if origin and not name.startswith(origin):
        return None
    if not path:
        return Reference(name, int(size), digest, f"{FOLDER}/{name}", b"")
    return Reference(name, int(size), digest, unquote(path), f"{name}\n".encode())


def listing(folder: str = FOLDER) -> Iterator[tuple[str, str]]:
    """The name and the path of each file of a value."""
    try:
        folders, entries = storage().listdir(folder)
    except FileNotFoundError:
        return
    for each in folders:
        yield from listing(f"{folder}/{each}")
    for entry in entries:
        # Azure lists whole paths.
        path = f"{folder}/{entry.rpartition(f'{folder}/')[2]}"
        if name := NAME.search(path) or NAME.fullmatch(_first_line(path)):
            yield name[0], path


def is_missing(path: str, error: Exception) -> bool:
    """Whether the file's absence caused the error. Each cloud's library has its own exception for that."""
    with suppress(Exception):
        return isinstance(error, FileNotFoundError) or not storage().exists(path)
    return False


def load(reference: Reference, what: str, decrypt: Callable[[bytes, str], bytes]) -> bytes:
    key = (reference, conf.LARGE_VALUE_STORAGE, conf.ENCRYPTION_KEYS)
    with _fetching[hash(reference) % len(_fetching)]:
        data = _kept.get(key) or decrypt(_fetch(reference, what), what)
        with _keeping:
            _kept.pop(key, None)
            while _kept and len(data) + sum(map(len, _kept.values())) > max(CACHE_BYTES, len(data)):
                del _kept[next(iter(_kept))]
            _kept[key] = data
    return data


def _fetch(reference: Reference, what: str) -> bytes:
    path, first_line = reference.path, reference.first_line
    if not conf.LARGE_VALUE_STORAGE:
        raise UnreadableValue(
            f"{what} is in the file {path}, but WORKFLOW['LARGE_VALUE_STORAGE'] is not set. "
            "Set it, and resume the run."
        ) from None
    place = f"{what} is in the file {path} of {_where()}"
    try:
        with storage().open(path) as file:
            content: bytes = file.read(len(first_line) + reference.size + 1)
    except Exception as error:
        if is_missing(path, error):
            raise UnreadableValue(f"{place}, which is missing. Restore it, and resume the run.") from None
        raise ValueUnavailable(f"{place}, which cannot be read: {error}") from error
    if not content.startswith(first_line) or hashlib.sha256(content).hexdigest() != reference.sha256:
        raise UnreadableValue(f"{place}, which has been altered. Restore it, and resume the run.") from None
    return content[len(first_line) :]


def _first_line(path: str) -> str:
    try:
        with storage().open(path) as file:
            start: bytes = file.read(64)
    except Exception as error:
        if is_missing(path, error):
            return ""
        raise
    return start.partition(b"\n")[0].decode(errors="replace")


def _where() -> str:
    return f"the storage {conf.LARGE_VALUE_STORAGE!r}"
