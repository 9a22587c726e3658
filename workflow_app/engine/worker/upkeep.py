"""Clears up after steps that hang or were cut off, and after callers that left something unsent."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from django.db import Error, ProgrammingError, connections

from ...client import sending
from ...conf import conf
from ...host.database import connection, writing
from ...host.sql import SQL
from ...models import EngineMessage, EngineWorker, Receipt
from ...models.common import lease_number
from . import safeguards
from .pool import Pool

logger = logging.getLogger("workflow_app")

# The process and lease number of each transaction that ``Receipt.once`` has marked
_MARKS = f"""
    SELECT pid, objid::bigint FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2
    AND classid = '{Receipt._meta.db_table}'::regclass
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""


class Upkeep:
    def __init__(self, worker_id: str, pool: Pool, should_stop: Callable[[], bool]) -> None:
        self._worker_id, self._pool, self._should_stop = worker_id, pool, should_stop
        self._next_turn = 0.0
        self._problem = ""
        self._sender = threading.Thread()

    @property
    def is_sending(self) -> bool:
        return self._sender.is_alive()

    def turn(self, *, burst: bool) -> None:
        """Acts six times in a lease, however often it is called."""
        if time.monotonic() < self._next_turn:
            return
        self._next_turn = time.monotonic() + conf.LEASE / 6
        if connection().vendor == "postgresql":
            safeguards.cut_unanswered()
            end_orphaned_transactions()
        if not self.is_sending and sending.left(also_early=burst).exists():
            # In a thread of its own, since it may have to wait for a run's lock
            self._sender = threading.Thread(target=self._send_outbox, args=(burst,), daemon=True)
            self._sender.start()
        self._report_hung_steps()

    def _send_outbox(self, also_early: bool) -> None:
        try:
            with suppress(Error), safeguards.own_connection():  # the loop reports a database that has failed
                sending.send_left(also_early=also_early, should_stop=self._should_stop)
        finally:
            connections.close_all()
            self._pool.wake()

    def _report_hung_steps(self) -> None:
        hung = self._pool.hung
        problem = f"{hung} of its steps timed out and still hang" if hung >= self._pool.concurrency else ""
        if problem == self._problem:
            return
        with writing(idle_limit=conf.LEASE / 2):
            EngineWorker.objects.filter(id=self._worker_id).update(problem=problem)
        self._problem = problem
        if problem:
            logger.error(
                "This worker needs a restart, which its supervisor gives it, if it has one: %s.", problem
            )


def end_orphaned_transactions() -> None:
    """End those of ``atomic=True`` steps whose worker has lost its lease and cannot end them.

    PostgreSQL would keep such a transaction, with its receipt and its locks, until ``DELIVERY_TIMEOUT``.
    """
    if not (marks := SQL().read(_MARKS)):
        return
    # Read second, so that it has the lease of every transaction that was seen
    leases = EngineMessage.objects.filter(state=EngineMessage.State.LEASED).values_list("lease", flat=True)
    live = set(map(lease_number, leases))
    if not (orphans := [pid for pid, number in marks if number not in live]):
        return
    try:
        with writing(idle_limit=conf.LEASE / 2), connection().cursor() as cursor:
            cursor.execute("SET LOCAL ROLE NONE")  # a role that was assumed may not end the login's sessions
            # The age spares a later transaction of the same session.
            cursor.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE pid = ANY(%s) AND xact_start < now() - %s * interval '1s'",
                [orphans, conf.LEASE],
            )
            for _ in cursor.fetchall():
                logger.warning("Ended the transaction of an atomic step that has lost its lease.")
    except ProgrammingError as error:
        logger.warning("The transaction of a step that has lost its lease cannot be ended: %s", error)
