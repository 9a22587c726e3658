"""Waits for a run's end. It only says how long to pause, so that blocking and async callers share it."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from ..brokers.base import Broker
from ..brokers.features import Feature
from ..conf import conf
from ..exceptions import RunCanceled, RunFailed, RunNotFound, UsageError
from ..host.chunks import chunks
from ..host.database import connection, in_callers_transaction
from ..host.delivering import is_delivering
from ..host.uncommitted import is_uncommitted
from ..models import EngineRun
from ..protocol.durations import Duration, to_seconds
from ..protocol.names import Key, full_run_id
from ..reporting.reports import RunState
from .reading import read_result, status

# Seconds between two looks
ENGINE_PAUSE = 0.025
QSTASH_PAUSES = (0.1, 2.0)
# Seconds for which a run that has just ended may be missing from QStash's logs
QSTASH_LAG = 5.0


class Wait:
    """Call ``next_pause`` and pause, until it gives ``None``. Then there is a ``result``."""

    # The test kit's: it makes the deliveries until that run has ended, or so many seconds have passed.
    drive: Callable[[str, float], None] | None = None

    def __init__(self, broker: Broker, run_id: Key, timeout: Duration | None) -> None:
        self.run_id = full_run_id(run_id)
        self.timeout = math.inf if timeout is None else to_seconds(timeout)
        self.result: Any = None
        self._broker = broker
        # Whether it has seen the run live on the engine
        self._was_live = False
        self._began = time.monotonic()

    def next_pause(self) -> float | None:
        waited = time.monotonic() - self._began
        if self in _live_runs and waited < self.timeout:
            pause = _live_runs.look()
            if self in _live_runs:
                return min(pause, self.timeout - waited)
        if self._was_live and self._has_succeeded():
            return None
        self._check_caller()
        if Wait.drive:
            Wait.drive(self.run_id, self.timeout)
            waited = self.timeout
        if self._has_ended(waited):
            return None
        if Feature.LOCAL_RUNS.is_active and _sees_no_commits():
            raise UsageError(
                f"result() would never see the end of run {self.run_id} from inside this transaction. "
                "Call it outside transaction.atomic(), or use status()."
            )
        return self._pause(waited)

    def _pause(self, waited: float) -> float:
        if waited >= self.timeout:
            raise TimeoutError(f"Run {self.run_id} has not ended yet. It goes on.")
        pause = min(max(waited / 4, QSTASH_PAUSES[0]), QSTASH_PAUSES[1])
        if Feature.LOCAL_RUNS.is_active:
            _live_runs.add(self)
            pause, self._was_live = ENGINE_PAUSE, True
        return min(pause, self.timeout - waited)

    def _has_succeeded(self) -> bool:
        """The usual end, from one row: a status would read the run's whole history."""
        newest = EngineRun.objects.filter(run_id=self.run_id).order_by("-created_ms")
        state, result, url = newest.values_list("state", "result", "url").first() or ("", "", "")
        if state == RunState.SUCCEEDED:
            self.result = read_result(self.run_id, url, result)
        return state == RunState.SUCCEEDED

    def _has_ended(self, waited: float) -> bool:
        try:
            found = status(self._broker, self.run_id)
        except RunNotFound:
            if Feature.LOCAL_RUNS.is_active or conf.RECORD or waited >= min(QSTASH_LAG, self.timeout):
                raise
            return False
        self.run_id, self.result = found.run_id, found.result
        if found.state is RunState.FAILED:
            raise RunFailed(found.run_id, found.error or "", found.step)
        if found.state is RunState.CANCELED:
            raise RunCanceled(found.run_id)
        return found.has_ended

    def _check_caller(self) -> None:
        if is_delivering.get():
            raise UsageError(
                "result() cannot be used inside a workflow, where it would hold up a worker. "
                "Use context.invoke() to wait for another run."
            )
        if is_uncommitted(self.run_id):
            raise UsageError(
                f"Run {self.run_id} starts only when the transaction that triggered it commits. "
                "Call result() after that: under ATOMIC_REQUESTS, in a view with @non_atomic_requests."
            )


class _LiveRuns:
    """The waits whose run was live at the last look. One query looks for all the waits of a process."""

    def __init__(self) -> None:
        self._waits: WeakSet[Wait] = WeakSet()
        self._lock = threading.Lock()
        self._next_look = 0.0

    def __contains__(self, wait: Wait) -> bool:
        return wait in self._waits

    def add(self, wait: Wait) -> None:
        with self._lock:
            self._waits.add(wait)

    def look(self) -> float:
        """Drop the waits whose run has ended, if a look is due. Returns the seconds until the next."""
        with self._lock:
            if time.monotonic() >= self._next_look:
                self._next_look = time.monotonic() + ENGINE_PAUSE
                for waits in chunks(list(self._waits), 500):
                    runs = EngineRun.objects.filter(run_id__in=[wait.run_id for wait in waits], ended_at=None)
                    live = set(runs.values_list("run_id", flat=True))
                    self._waits.difference_update(wait for wait in waits if wait.run_id not in live)
            return max(self._next_look - time.monotonic(), 0)


_live_runs = _LiveRuns()


def _sees_no_commits() -> bool:
    """On SQLite an open transaction keeps workers from writing, or does not see what they write."""
    database = connection()
    if not in_callers_transaction(database) or database.vendor != "postgresql":
        return in_callers_transaction(database)
    with database.cursor() as cursor:
        cursor.execute("SHOW transaction_isolation")
        return bool(cursor.fetchone()[0] != "read committed")
