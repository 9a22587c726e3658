"""When QStash, and so the engine, tries a failed delivery again: by a hint, an expression or a backoff."""

import ast
import math
import random
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial

from simpleeval import SimpleEval

from . import headers as h
from .answers import Answer
from .durations import Duration, to_seconds
from .errors import BadArgument

DEFAULT_RETRIES = 3
MAX_DELAY = 86400.0
# Characters in a retry delay's expression
MAX_LENGTH = 256

_HINTS = (h.RETRY_AFTER, "x-ratelimit-reset", "x-ratelimit-reset-requests", "x-ratelimit-reset-tokens")


# It changes no value, so QStash goes without jitter, and the engine knows it for a backoff that wants some.
_JITTER = ") * 1.000"
_HAS_UNIT = re.compile(r"(?:[\d.]+ *[a-z]{1,2} *)+", re.IGNORECASE)


@dataclass(frozen=True)
class Backoff:
    """Delays that grow from ``first`` to ``max``. Jitter shortens each by up to half."""

    first: Duration
    _: KW_ONLY
    max: Duration = "1h"
    factor: float = 2
    jitter: bool = True

    def __post_init__(self) -> None:
        if not 0.001 <= to_seconds(self.first) <= to_seconds(self.max) <= MAX_DELAY:
            raise BadArgument(
                f"A Backoff must grow, from 1 ms to a day at most, not from {self.first} to {self.max}."
            )
        if isinstance(self.factor, bool) or not (
            isinstance(self.factor, int | float) and 1 <= self.factor <= 1000
        ):
            raise BadArgument(f"A Backoff's factor must be from 1 to 1,000, not {self.factor!r:.80}.")


RetryDelay = str | timedelta | Backoff


def as_expression(delay: object) -> str | None:
    """Text that is only a number is an expression already, and so stays milliseconds."""
    if isinstance(delay, Backoff):
        grown = f"{_milliseconds(delay.first)} * pow({delay.factor:g}, retried)"
        return f"min({grown}, {_milliseconds(delay.max)}{_JITTER if delay.jitter else ')'}"
    if isinstance(delay, timedelta) or (isinstance(delay, str) and _HAS_UNIT.fullmatch(delay.strip())):
        return str(_milliseconds(delay))
    if not isinstance(delay, str):
        raise BadArgument(
            f"retry_delay takes a duration with its unit, like '30s', or a Backoff, not {delay!r:.80}."
        )
    if expression := delay.strip():
        parse_expression(expression)
    return expression or None


def _milliseconds(duration: Duration) -> int:
    if (seconds := to_seconds(duration)) > MAX_DELAY:
        raise BadArgument(f"A retry delay may be a day at most, not {duration}.")
    return round(seconds * 1000)


def retry_delay(answer: Answer, retried: int, expression: str | None, now: float, run_id: str = "") -> float:
    """Seconds until the next attempt. ``retried`` counts the retries before the one that failed.

    Jitter needs the ``run_id``. It is the same whoever asks, so that the log and the records tell the truth.
    """
    headers = answer.response.headers if answer.response else {}
    for hint in (answer.retry_after, *(_read_hint(headers[name], now) for name in _HINTS if name in headers)):
        if hint is not None and hint <= MAX_DELAY:
            return hint
    milliseconds = evaluate(expression, retried) if expression else None
    if milliseconds is not None:
        if run_id and expression and expression.endswith(_JITTER):
            milliseconds *= random.Random(f"{run_id} {answer.error.step} {retried}").uniform(0.5, 1)
        return min(max(milliseconds / 1000, 0), MAX_DELAY)
    return min(math.exp(2.5 * min(retried + 1, 5)), MAX_DELAY)


def _read_hint(text: str, now: float) -> float | None:
    with suppress(ValueError):
        return to_seconds(text)
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(text).timestamp() - now, 0)
    return None


def _power(base: float, exponent: float) -> float:
    """Infinity rather than an error, so that ``min(pow(2, retried), 60000)`` holds for any ``retried``."""
    try:
        return math.pow(base, exponent)
    except OverflowError:
        return -math.inf if base < 0 and exponent % 2 else math.inf


def _whole(rounding: Callable[[float], int]) -> Callable[[float], float]:
    return lambda number: float(rounding(number)) if math.isfinite(number) else number


# Each with its number of arguments. They work on floats, so no expression can build a huge integer.
_FUNCTIONS: dict[str, tuple[Callable[..., float], int]] = {
    "pow": (_power, 2),
    "min": (min, 2),
    "max": (max, 2),
    "sqrt": (math.sqrt, 1),
    "abs": (abs, 1),
    "exp": (partial(_power, math.e), 1),
    "floor": (_whole(math.floor), 1),
    "ceil": (_whole(math.ceil), 1),
    "round": (_whole(lambda number: math.floor(number + 0.5)), 1),
}
_ALPHABET = re.compile(r"(?:[0-9]+(?:\.[0-9]+)?(?![\w.])|[a-z]+(?![\w.])|,(?! *\))|[-+*/() ])+", re.ASCII)


@lru_cache(maxsize=256)
def parse_expression(expression: str) -> ast.expr:
    """Refuse whatever QStash's grammar lacks, although Python would take it."""
    if len(expression) > MAX_LENGTH:
        raise BadArgument(f"A retry delay may have {MAX_LENGTH} characters, not {len(expression):,}.")
    try:
        if _ALPHABET.fullmatch(expression) and _is_allowed(tree := ast.parse(expression, mode="eval").body):
            return tree
    except (SyntaxError, MemoryError):  # Python's parser reports deep brackets as MemoryError
        pass
    raise BadArgument(
        f"{expression!r} is not a valid retry delay. Give a duration like '30s', a Backoff, or "
        "milliseconds like '1000 * pow(2, retried)', using numbers, + - * /, brackets, 'retried' "
        f"and {', '.join(_FUNCTIONS)}."
    )


def evaluate(expression: str, retried: int) -> float | None:
    """The delay in milliseconds, or ``None`` where the expression has no value."""
    functions = {name: function for name, (function, _) in _FUNCTIONS.items()}
    evaluator = SimpleEval(functions=functions, names={"retried": float(retried)})
    try:
        value = float(evaluator.eval(expression, previously_parsed=parse_expression(expression)))
    except (ArithmeticError, ValueError):
        return None
    return None if math.isnan(value) else value


def _is_allowed(node: ast.expr) -> bool:
    match node:
        case ast.Constant() | ast.Name("retried"):
            return True
        case ast.UnaryOp(ast.USub(), operand):
            return _is_allowed(operand)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right):
            return _is_allowed(left) and _is_allowed(right)
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return len(arguments) == _FUNCTIONS[name][1] and all(map(_is_allowed, arguments))
    return False
