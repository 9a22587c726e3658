"""What one attempt gives to ``context.emit``, on its way to the run's stream."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Protocol

from django.db import close_old_connections

from ..conf import conf
from ..exceptions import InvalidValue
from ..host import clock
from ..host.stopping import Stop
from ..protocol import values
from ..protocol.messages import RunAddress

logger = logging.getLogger("workflow_app")

# Seconds between two writes
INTERVAL = 0.1
MAX_SIZE = 256 * 1024

# No step waits for these, and no step's transaction hides what they write.
_writers = ThreadPoolExecutor(4, "workflow-stream")


class Source(NamedTuple):
    run: RunAddress
    step: str
    # The same for all attempts at the step
    step_key: str
    # A later attempt's is greater.
    attempt: str
    lease: str


class Store(Protocol):
    def has_data(self, step_key: str) -> bool: ...

    def add(self, source: Source, texts: Sequence[str], *, is_last: bool) -> None:
        """It first takes back what earlier attempts at the step have added."""

    def take_back(self, source: Source) -> None:
        """What this attempt has added, and any earlier one."""


class Emitter:
    """If it ``is_inline``, no other thread could write, so all is written at the attempt's end."""

    def __init__(
        self, store: Store, run: RunAddress, step: str, key: str, stop: Stop, *, is_inline: bool
    ) -> None:
        self._store, self._stop, self._is_inline = store, stop, is_inline
        self._source = Source(
            run, step, key, f"{int(clock.real() * 1e6):014x}{secrets.token_hex(3)}", stop.lease
        )
        self._texts: list[str] = []
        self._size, self._next_write = 0, 0.0
        self._is_due = self._has_ended = False
        self._error: Exception | None = None
        self._adding, self._writing = threading.Lock(), threading.Lock()

    def emit(self, value: object) -> None:
        text = values.encode(value, "The value", MAX_SIZE, setting="context.emit")
        if self._error:
            raise self._error
        with self._adding:
            if self._has_ended or self._stop.is_dropped or self._stop.was_interrupted:
                return
            self._size = check_size(self._size + len(text))
            self._texts.append(text)
            was_due, self._is_due = self._is_due, True
        if not (was_due or self._is_inline):
            timer = threading.Timer(
                self._next_write - time.monotonic(), _writers.submit, [_connected, self._write]
            )
            timer.daemon = True
            timer.start()

    def take_back_earlier(self) -> None:
        if self._store.has_data(self._source.step_key):
            self._wait_for(partial(self._store.take_back, self._source))

    def finish(self) -> None:
        """The step's function has returned. All is stored before its result is."""
        if self._stop.is_dropped:
            self.fail()
        elif self._size:
            self._wait_for(partial(self._write, is_last=True))
        if self._error:
            raise self._error
        self._has_ended = True

    def fail(self) -> None:
        """If that is not possible, it is left to the next attempt, or to a reader at the run's end."""
        with self._adding:
            is_open, self._has_ended, self._texts = self._size and not self._has_ended, True, []
        if is_open:
            try:
                self._wait_for(self._take_back)
            except Exception as error:
                logger.warning(
                    "What a failed attempt has emitted is taken back later: %s", values.printable(error)
                )

    def _take_back(self) -> None:
        with self._writing:
            self._store.take_back(self._source)

    def _write(self, *, is_last: bool = False) -> None:
        with self._writing:
            with self._adding:
                texts, self._texts, self._is_due = self._texts, [], False
                self._next_write = time.monotonic() + INTERVAL
            try:
                if (texts or is_last) and not self._error:
                    self._store.add(self._source, texts, is_last=is_last)
            except Exception as error:  # it may have committed, so only another attempt can mend this
                self._error = error

    def _wait_for(self, write: Callable[[], None]) -> None:
        write() if self._is_inline else _writers.submit(_connected, write).result()


def check_size(size: int) -> int:
    if size > conf.MAX_HISTORY_SIZE:
        raise InvalidValue(
            f"The run's stream is above the limit of {conf.MAX_HISTORY_SIZE:,} characters "
            "(MAX_HISTORY_SIZE). Emit less, or move part of the work to child runs."
        )
    return size


def _connected(write: Callable[[], None]) -> None:
    """As a request is."""
    close_old_connections()
    try:
        write()
    finally:
        close_old_connections()
