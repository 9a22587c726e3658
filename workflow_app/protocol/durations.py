"""Lengths of time and moments, as users write them and as headers spell them."""

import re
from datetime import datetime, timedelta

from .errors import BadArgument

Duration = float | timedelta | str
Moment = datetime | float

MAX_SECONDS = 100 * 365 * 86400
LAST_MOMENT = 32_503_680_000  # the year 3000; anything later is milliseconds by mistake

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,20})?"
_PART = re.compile(rf"({_NUMBER})\s*(ms|us|µs|ns|[dhms])\s*")
_TEXT = re.compile(rf"({_NUMBER})|(?:{_PART.pattern}){{1,8}}")


def to_seconds(duration: Duration) -> float:
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, int | float) and not isinstance(duration, bool):
        seconds = duration
    elif isinstance(duration, str) and (match := _TEXT.fullmatch(text := duration.strip().lower())):
        parts = [(text, "s")] if match[1] else _PART.findall(text)
        seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    else:
        raise BadArgument(
            f"{duration!r:.80} is not a duration. Give seconds, a timedelta, or text like '90s' or '1d12h'."
        )
    if not 0 <= seconds <= MAX_SECONDS:
        raise BadArgument(f"A duration must be between 0 and 100 years, not {duration!r:.80}.")
    return float(seconds)


def to_timestamp(moment: Moment) -> float:
    if isinstance(moment, datetime):
        if moment.utcoffset() is None:
            raise BadArgument(f"{moment} has no time zone. Give an aware datetime, or Unix seconds.")
        moment = moment.timestamp()
    if isinstance(moment, bool) or not isinstance(moment, int | float) or not 0 <= moment <= LAST_MOMENT:
        raise BadArgument(f"{moment!r:.80} is not a moment. Give an aware datetime, or Unix seconds.")
    return float(moment)


def plain_number(seconds: float) -> float:
    """Seconds to the millisecond, as an integer if they are whole."""
    rounded = round(float(seconds), 3)
    return int(rounded) if rounded.is_integer() else rounded


def format_duration(seconds: float) -> str:
    """Spell a duration in the largest unit that divides it."""
    for unit in "dhm":
        if seconds and seconds % _UNITS[unit] == 0:
            return f"{int(seconds // _UNITS[unit])}{unit}"
    return f"{plain_number(seconds)}s"


def spell(seconds: float) -> str:
    """To about three digits: ``40 ms``, ``2.5 s``, ``3 h 20 min``."""
    seconds = max(seconds, 0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{round(seconds, 1):g} s"
    rest = round(seconds)
    parts: list[str] = []
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count} {unit}" if count else "")
    return " ".join(parts[:2]).strip()
