"""The one source of time for the engine and the records."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("workflow_app")

# Seconds by which two clocks may differ before one of them counts as wrong
TOLERANCE = 5.0

# What to add to the monotonic clock, once this process goes by another's time
_offset: float | None = None
_is_wrong = False


def real() -> float:
    """As ``now``, but never a test's."""
    return time.time() if _offset is None else time.monotonic() + _offset


_source: Callable[[], float] = real


def now() -> float:
    """Unix seconds."""
    return _source()


def is_real() -> bool:
    return _source is real


def follow(ask: Callable[[], float]) -> None:
    """From now on, go by the clock that ``ask`` reads, whatever happens to this host's."""
    global _offset, _is_wrong
    before, answer, after = time.monotonic(), ask(), time.monotonic()
    # The answer was true at some moment in between, so a slow one changes nothing that fits it.
    if _offset is None or not answer - after <= _offset <= answer - before:
        _offset = answer - (before + after) / 2
    was_wrong, _is_wrong = _is_wrong, abs(error := time.time() - real()) > TOLERANCE
    if _is_wrong and not was_wrong:
        side = "ahead of" if error > 0 else "behind"
        logger.warning(
            "This host's clock is %.0f s %s the database's, which workers go by.", abs(error), side
        )


@contextmanager
def replaced(source: Callable[[], float]) -> Iterator[None]:
    """Read the time from ``source`` inside the block, in every thread."""
    global _source
    previous, _source = _source, source
    try:
        yield
    finally:
        _source = previous
