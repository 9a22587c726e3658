"""How a step in flight learns that it should stop."""

import math
import time
from contextvars import ContextVar

from ..exceptions import StepTimeout
from ..protocol.durations import format_duration
from . import clock

is_delivering = ContextVar("is_delivering", default=False)


class Stop:
    """An attempt's own. Its worker sets the flags, from another thread."""

    def __init__(self, lease: str = "") -> None:
        self.lease = lease
        # The worker has settled it as timed out, and has ended its transactions.
        self.was_interrupted = False
        # Its outcome will be dropped: its lease is lost, or its run has ended.
        self.is_dropped = False
        # Its run is canceled, and waits for the outcome so as to undo it too.
        self.is_canceled = False
        self.heeds_cancel = True
        self.timeout: float | None = None
        self._deadline = self._real_deadline = math.inf

    def start(self, timeout: float | None) -> None:
        if timeout:
            self.timeout = timeout
            # A virtual clock stands still while a step hangs.
            self._deadline, self._real_deadline = clock.now() + timeout, time.monotonic() + timeout

    def finish(self) -> None:
        """A step's timeout does not cover the workflow's code after it."""
        self.timeout = None

    @property
    def has_timed_out(self) -> bool:
        if self.timeout is None:
            return False
        return time.monotonic() >= self._real_deadline or clock.now() >= self._deadline

    @property
    def is_set(self) -> bool:
        is_unwanted = self.is_dropped or (self.is_canceled and self.heeds_cancel)
        return is_unwanted or self.was_interrupted or self.has_timed_out

    def check_time(self) -> None:
        if self.timeout and self.has_timed_out:
            raise timed_out(self.timeout)


def timed_out(timeout: float) -> StepTimeout:
    return StepTimeout(f"The attempt took longer than its timeout of {format_duration(timeout)}.")


# Of the attempt that a worker's thread is making
current_stop: ContextVar[Stop | None] = ContextVar("stop", default=None)
