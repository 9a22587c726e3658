"""Gives up connections to PostgreSQL that have gone silent, on which a driver would wait for many minutes.

A statement of the worker's own has a deadline. A step's query may take as long as it likes, so once another
connection has been silent, the server is asked whether it is really working on it.
"""

import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from ...conf import conf
from ...execution.progress import Watcher
from ...host.database import connection, pooler_mode
from ...middleware import untraced
from . import forks

logger = logging.getLogger("workflow_app")

# libpq's transaction status while a reply is awaited
_ACTIVE = 1

# The connections that were open when another went silent, each with the server's last word on its state
_doubted: WeakKeyDictionary[Any, object] = WeakKeyDictionary()


def patience() -> float:
    """How many seconds a statement may take. It leaves time to connect again before a lease runs out."""
    return max(conf.LEASE / 2, 1)


def connect_timeout() -> int:
    return max(round(patience()), 2)


@contextmanager
def own_connection(*, prepares: bool = False) -> Iterator[None]:
    """This thread's connection has deadlines, and is outside the pool, where steps could keep it waiting."""
    database: Any = connection()
    if database.vendor != "postgresql":
        with untraced():
            yield
        return

    def with_deadline(execute: Callable[..., Any], *arguments: Any) -> Any:
        # The deadline stays until the next statement, and so covers a commit too.
        _deadlines.add(database, database.connection, patience())
        return execute(*arguments)

    database.close()
    given = database.settings_dict
    options = {"connect_timeout": connect_timeout(), **given["OPTIONS"], "pool": False}
    database.prepares_statements = prepares
    database.settings_dict = {**given, "OPTIONS": options}
    try:
        with untraced(), database.execute_wrapper(with_deadline):
            yield
    finally:
        _deadlines.remove(database)
        database.close()
        database.settings_dict, database.prepares_statements = given, False


@contextmanager
def deadline(raw: Any) -> Iterator[None]:
    _deadlines.add(raw, raw, patience())
    try:
        yield
    finally:
        _deadlines.remove(raw)


def is_doubted(raw: Any) -> bool:
    return raw in _doubted


def cut(raw: Any) -> None:
    """End a connection that another thread may be using. That thread then gets an error."""
    # Each driver has its own error for a connection that is closed already.
    with suppress(Exception), socket.socket(fileno=os.dup(raw.fileno())) as copy:
        if _is_waiting(raw):
            # The server would not notice while it waits for a lock.
            canceling = threading.Thread(target=_cancel, args=(raw,), daemon=True)
            canceling.start()
            canceling.join(0.25)
        copy.shutdown(socket.SHUT_RDWR)


def cut_unanswered() -> None:
    """Cut the doubted connections that wait for a reply which, twice in a row, the server does not owe."""
    waiting = [raw for raw in forks.sockets(conf.DATABASE) if is_doubted(raw) and _is_waiting(raw)]
    if not (waiting and connection().connection):
        return
    with connection().cursor() as cursor:
        if pooler_mode(conf.DATABASE, cursor):  # the server does not know a pooler's process ids
            return
        cursor.execute("SELECT pid, state, state_change FROM pg_stat_activity")
        backends = {pid: (state, since) for pid, state, since in cursor.fetchall()}
    for raw in filter(_is_waiting, waiting):
        state, _ = backend = backends.get(raw.info.backend_pid, ("idle", None))
        if state and state.startswith("idle") and _doubted[raw] == backend:
            logger.warning("A step's connection to the database is silent, and is given up.")
            cut(raw)
        _doubted[raw] = backend


def _is_waiting(raw: Any) -> bool:
    return bool(not raw.closed and raw.info.transaction_status == _ACTIVE)


def _cancel(raw: Any) -> None:
    with suppress(Exception):
        # In psycopg 3, ``cancel`` would stop every thread for as long as the server is out of reach.
        getattr(raw, "cancel_safe", raw.cancel)()


def _give_up(late: list[Any]) -> None:
    for raw in filter(_is_waiting, late):
        logger.warning("A connection to the database has been silent for %g s, and is given up.", patience())
        for other in forks.sockets():
            _doubted.setdefault(other, None)
        cut(raw)


_deadlines = Watcher(_give_up)
