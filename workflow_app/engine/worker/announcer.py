"""Sends a worker's signals from other threads, so that a slow receiver cannot cost it its leases."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from ...conf import conf
from ...execution import listeners
from ...protocol.reports import Report, address_of
from .sessions import Session, Spares
from .threads import Threads, in_new_context

logger = logging.getLogger("workflow_app")

# With so many reports waiting, the worker takes on no more work.
MAX_WAITING = 500
# Seconds that a report may wait before more threads send
PATIENCE = 0.02


class Announcer:
    """A run's reports go out in order, and as far apart from other runs' as deliveries are."""

    def __init__(self, spares: Spares, wake: Callable[[], None]) -> None:
        self._spares, self._wake = spares, wake
        self._threads = Threads("workflow-signals")
        self._lock = threading.Lock()
        # By run id, and how many reports that is
        self._waiting: dict[str, list[Report]] = {}
        self._count = 0
        # The runs whose reports can go next, and since when
        self._next: deque[tuple[str, float]] = deque()
        # The runs whose receivers are at work, and since when
        self._sending: dict[str, float] = {}
        self.senders = 0

    @property
    def is_full(self) -> bool:
        return self._count >= MAX_WAITING

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._sending)

    def announce(self, reports: Sequence[Report]) -> None:
        """Log the reports, and queue those that have receivers."""
        if not (heard := listeners.log(reports)):
            return
        with self._lock:
            now = time.monotonic()
            for report in heard:
                run_id = address_of(report).run_id
                if run_id not in self._waiting and run_id not in self._sending:
                    self._next.append((run_id, now))
                self._waiting.setdefault(run_id, []).append(report)
            self._count += len(heard)
        self.keep_up(0)

    def keep_up(self, spare_threads: int) -> None:
        """One thread is its own. It takes more, out of the steps' share, while reports wait for long."""
        if self.is_idle:
            return
        with self._lock:
            now = time.monotonic()
            for run_id in [
                key for key, since in self._sending.items() if now - since > conf.DELIVERY_TIMEOUT
            ]:
                logger.error("Run %s: a receiver of its signals hangs, and is given up.", run_id)
                self._sent(run_id)
                self.senders -= 1
            is_behind = bool(self._next) and now - self._next[0][1] > PATIENCE
            for _ in range(min(len(self._next), 1 + spare_threads * is_behind - self.senders)):
                self.senders += 1
                self._threads.submit(self._send_all, self._done)

    def close(self) -> None:
        self._threads.close()

    def _send_all(self) -> None:
        session = Session(self._spares)
        while True:
            with self._lock:
                # What a receiver has left in a thread-local must not reach another run's.
                if not self._next or self._threads.has_used_locals():
                    self.senders -= 1
                    return
                run_id, _ = self._next.popleft()
                reports, since = self._waiting.pop(run_id), time.monotonic()
                self._sending[run_id] = since
                self._count -= len(reports)
                has_room_again = self._count < MAX_WAITING <= self._count + len(reports)
            if has_room_again:
                self._wake()
            try:
                in_new_context(session.run, listeners.send, reports)
            except BaseException:  # such as a receiver's sys.exit(), which Django lets through
                logger.exception("A receiver of the workflow signals failed.")
            with self._lock:
                if self._sending.get(run_id) != since:  # it was given up
                    return
                self._sent(run_id)

    def _sent(self, run_id: str) -> None:
        del self._sending[run_id]
        if run_id in self._waiting:
            self._next.append((run_id, time.monotonic()))

    def _done(self, _: None) -> None:
        self.keep_up(0)
