"""The progress that a step in flight reports, and the thread that acts on whatever takes long."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections

from ..codecs import chain
from ..host.database import connection, in_callers_transaction, is_test_block
from ..protocol import values
from ..protocol.messages import RunAddress
from ..protocol.reports import SLOW_STEP, StepReport

T = TypeVar("T")

logger = logging.getLogger("workflow_app")

# Seconds between two writes
INTERVAL = 0.25
MAX_SIZE = 16 * 1024


class Watcher(Generic[T]):
    """Calls ``react``, in a thread of its own, with the values that were not removed in time."""

    def __init__(self, react: Callable[[list[T]], object]) -> None:
        self._react = react
        self._lock = threading.Lock()
        self._watched: dict[object, tuple[float, T]] = {}
        self._thread: threading.Thread | None = None

    def add(self, key: object, value: T, seconds: float = SLOW_STEP) -> None:
        with self._lock:
            self._watched[key] = (time.monotonic() + seconds, value)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._watch, name="workflow-watcher", daemon=True)
                self._thread.start()

    def remove(self, key: object) -> None:
        with self._lock:
            self._watched.pop(key, None)

    def _watch(self) -> None:
        while True:
            time.sleep(SLOW_STEP / 2)
            with self._lock:
                if not self._watched:
                    self._thread = None
                    return
                keys = [key for key, (at, _) in self._watched.items() if at <= time.monotonic()]
                late = [self._watched.pop(key)[1] for key in keys]
            if late:
                self._react(late)
                connections.close_all()


class Progressed(NamedTuple):
    run: RunAddress
    step: StepReport
    value_json: str


class Progress:
    """Another thread writes it, so no step waits and no transaction hides it."""

    def __init__(self, run: RunAddress, keep: Callable[[Progressed], None]) -> None:
        self._run, self._keep = run, keep
        self._latest = self._written = ""
        self._next_write = 0.0
        self._is_watched = False
        self._writing = threading.Lock()
        # Another thread could not join a test's transaction, and would commit outside it.
        self._is_in_test = any(map(is_test_block, connection().atomic_blocks))

    def set(self, value: object, step: StepReport) -> None:
        self._step = step
        self._latest = values.encode(value, "The progress", MAX_SIZE, setting="context.progress")
        if self._is_in_test:
            if time.monotonic() >= self._next_write and not in_callers_transaction(connection()):
                self.write()
        elif not self._is_watched:
            self._is_watched = True
            _watcher.add(self, self, self._next_write - time.monotonic())

    def close(self) -> None:
        _watcher.remove(self)
        self.write()

    def write(self) -> None:
        with self._writing:
            self._next_write, self._is_watched = time.monotonic() + INTERVAL, False
            if (latest := self._latest) == self._written:
                return
            try:
                self._keep(Progressed(self._run, self._step, chain.wrap(latest.encode(), None).decode()))
                self._written = latest
            except SynchronousOnlyOperation:  # an async step under test, whose value waits for its end
                return
            except Exception:
                logger.exception("A step's progress could not be recorded. The run is not affected.")


def _write(due: list[Progress]) -> None:
    for progress in due:
        progress.write()


_watcher = Watcher(_write)
