"""What ids, keys, labels and URLs may look like. The same rules hold on both brokers."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

from .errors import BadArgument

# An id, a label or a key, as a user may give it. It is kept, and comes back, as text.
Key = str | int | UUID

RUN_PREFIX = "wfr_"
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS")
MAX_NAME_LENGTH = 200
MAX_LABELS = 20
MAX_URL_LENGTH = 8000

_TOKEN = re.compile(rf"[A-Za-z0-9._-]{{1,{MAX_NAME_LENGTH}}}")
_ORIGIN = re.compile(r"https?://[^\s/?#]+(?:[/?#]|$)", re.IGNORECASE)
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


class RunId(str):
    """What a trigger returns."""

    # Whether that trigger made the run. ``None`` while the trigger waits for its transaction to commit.
    created: bool | None = None


def as_text(key: object) -> Any:
    """Anything but an integer or a UUID is left as it is, for the caller to check."""
    if isinstance(key, int) and not isinstance(key, bool):
        return str(int(key))  # an enum would spell its name
    return str(key) if isinstance(key, UUID) else key


def one_or_many(keys: object) -> Iterable[Any]:
    return keys if isinstance(keys, Iterable) and not isinstance(keys, str | bytes) else [keys]


def check_token(value: object, what: str) -> str:
    value = as_text(value)
    if isinstance(value, str) and _TOKEN.fullmatch(value):
        return value
    if isinstance(value, str):
        fix = f"Use 1 to {MAX_NAME_LENGTH} ASCII letters, digits, dots, hyphens and underscores."
    else:
        fix = f"It must be text of 1 to {MAX_NAME_LENGTH} characters, an integer or a UUID."
    raise BadArgument(f"{value!r:.80} is not a valid {what}. {fix}")


def new_run_id() -> str:
    return RUN_PREFIX + secrets.token_hex(12)


def run_id_of_message(message_id: str) -> str:
    """A message may be delivered twice, and must start one run."""
    return RUN_PREFIX + hashlib.sha256(message_id.encode()).hexdigest()[:24] if message_id else new_run_id()


def full_run_id(run_id: Key) -> str:
    """The id with its prefix, whether or not the caller wrote it."""
    bare = run_id.removeprefix(RUN_PREFIX) if isinstance(run_id, str) else run_id
    return RUN_PREFIX + check_token(bare, "run id")


def check_run_id(run_id: object) -> str:
    """An id as its sender spelled it, with or without the prefix."""
    check_token(run_id.removeprefix(RUN_PREFIX) if isinstance(run_id, str) else run_id, "run id")
    return str(run_id)


def check_labels(label: Key | Iterable[Key] | None) -> list[str]:
    """One label, several, or none, as a list without repeats."""
    if label is None:
        return []
    labels = list(dict.fromkeys(check_token(each, "label") for each in one_or_many(label)))
    if len(labels) > MAX_LABELS:
        raise BadArgument(f"A run takes at most {MAX_LABELS} labels, not {len(labels)}.")
    return labels


def check_event_id(event_id: object) -> str:
    text = check_text_key(event_id, "event id")
    # An event id is a segment of a URL's path, where dots alone would mean another path.
    if not text.strip(". "):
        raise BadArgument(
            f"{text!r:.80} is not a valid event id. "
            f"Use 1 to {MAX_NAME_LENGTH} characters that are not all dots and spaces."
        )
    return text


def check_text_key(key: object, what: str) -> str:
    key = as_text(key)
    if isinstance(key, str) and 0 < len(key) <= MAX_NAME_LENGTH and not _UNPRINTABLE.search(key):
        return key
    raise BadArgument(
        f"{key!r:.80} is not a valid {what}. "
        f"Use text of 1 to {MAX_NAME_LENGTH} characters without control characters, an integer or a UUID."
    )


def queue_key(queue: str) -> str:
    """The key under which a queue is paused. No flow-control key can have a colon."""
    return f"queue:{queue}"


def workflow_key(workflow: str) -> str:
    return f"workflow:{workflow[:MAX_NAME_LENGTH]}"


def schedule_key(schedule: str) -> str:
    """The exclusive key of a schedule's runs. No key of a user's has a control character."""
    return f"\tschedule {schedule}"


def check_step_name(name: object) -> str:
    if isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH:
        return name
    raise BadArgument(f"A step's name must be text of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.80}.")


def check_url(url: object) -> str:
    if isinstance(url, str) and len(url) > MAX_URL_LENGTH:
        raise BadArgument(f"A URL may have {MAX_URL_LENGTH:,} characters, not {len(url):,}.")
    if isinstance(url, str) and not _UNPRINTABLE.search(url):
        with suppress(ValueError):  # a malformed IPv6 address, or port
            parts = urlsplit(url)
            if _ORIGIN.match(url) and parts.hostname and parts.port != 0:
                return url
    raise BadArgument(f"{url!r:.200} is not a full URL. It must start with http:// or https:// and a host.")


def check_method(method: object) -> str:
    if isinstance(method, str) and method.upper() in METHODS:
        return method.upper()
    raise BadArgument(f"{method!r:.80} is not a method. Choose from {', '.join(METHODS)}.")
