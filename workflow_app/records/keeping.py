"""Prunes what is older than ``WORKFLOW["KEEP"]``, in a thread of one worker at a time."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connections, reset_queries

from ..conf import conf
from ..engine.worker.safeguards import own_connection
from ..models import Duty
from ..protocol.values import printable
from .pruning import prune, prune_oldest

logger = logging.getLogger("workflow_app")

# Seconds between two passes, at most
INTERVAL = 10.0
# A whole pass reads every table, so it is followed by a pause of so many times its length.
REST = 50


class _Ended(Exception):
    """The worker is stopping, or another has taken the duty over."""


@contextmanager
def keeping(*, is_wanted: bool = True) -> Iterator[None]:
    stopped = threading.Event()
    if is_wanted and conf.KEEP:
        threading.Thread(target=_Keeper(conf.KEEP, stopped).run, name="workflow-pruning", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


class _Keeper:
    def __init__(self, keep: float, stopped: threading.Event) -> None:
        self._keep, self._stopped, self._name = keep, stopped, secrets.token_hex(8)
        self._next_renewal = self._next_whole_pass = 0.0

    def run(self) -> None:
        while not self._stopped.wait(min(self._keep / 4, INTERVAL)):
            try:
                with own_connection():
                    self._prune()
            except _Ended:
                pass
            except Exception as error:
                logger.warning("Old runs could not be pruned, and will be tried again: %s", printable(error))
            connections.close_all()

    def _prune(self) -> None:
        self._go_on()
        for count in prune_oldest(self._keep):
            self._go_on(count)
        if (began := time.monotonic()) >= self._next_whole_pass:
            prune(self._keep, progress=self._go_on)
            self._next_whole_pass = time.monotonic() + REST * (time.monotonic() - began)

    def _go_on(self, count: int = 0) -> None:
        reset_queries()
        if self._stopped.is_set():
            raise _Ended
        if time.monotonic() >= self._next_renewal:
            if not Duty.take("prune", self._name, conf.LEASE + INTERVAL):
                raise _Ended
            self._next_renewal = time.monotonic() + conf.LEASE / 2
