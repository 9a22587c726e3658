"""Reports a step as running while its delivery over HTTP is still in flight."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.db import connections

from . import signals
from .conf import conf
from .database import connection
from .reports import SLOW_STEP, StepStarted


@contextmanager
def reporting_slow_steps() -> Iterator[Callable[[StepStarted], None]]:
    """A quick step is over before anyone could look, so only a slow one costs a second transaction."""
    timers = []

    def on_start(started: StepStarted) -> None:
        # Another thread could not see the rows of a transaction around the request, such as a test's.
        if conf.RECORD and not connection().in_atomic_block:
            timers.append(timer := threading.Timer(SLOW_STEP, _record, [started]))
            timer.start()

    try:
        yield on_start
    finally:
        for timer in timers:
            timer.cancel()


def _record(started: StepStarted) -> None:
    try:
        signals.record([started])
    finally:
        connections.close_all()
