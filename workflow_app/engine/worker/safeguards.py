"""Guards a worker's database connections against processes that steps fork, and against silent servers.

A forked process gets neither the connections nor the worker's signal handlers.

On a connection to PostgreSQL that has gone silent, a driver would wait for many minutes. So a statement of
the worker's own has a deadline. A step's query may take as long as it likes, so once another connection has
been silent, the server is asked whether it is really working on that query.
"""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from django.db import connections

from ...conf import conf
from ...execution.progress import Watcher
from ...host.database import connection, pooler_mode
from ...middleware import untraced

logger = logging.getLogger("workflow_app")

# libpq's transaction status while a reply is awaited
_ACTIVE = 1
_SIGNALS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}

_lock = threading.RLock()
_databases: WeakSet[Any] = WeakSet()
_sockets: WeakSet[Any] = WeakSet()
# A child must never finalize these: SQLite would roll the parent's transaction back.
_inherited: list[object] = []
_forking = threading.local()

# The connections that were open when another went silent, each with the server's last word on its state
_doubted: WeakKeyDictionary[Any, object] = WeakKeyDictionary()


@cache
def install() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)


def protect(database: Any) -> None:
    with _lock:
        _databases.add(database)


def protect_socket(raw: Any) -> None:
    """For a connection to PostgreSQL that outlives Django's object."""
    with _lock:
        _sockets.add(raw)


def sockets(alias: str | None = None) -> list[Any]:
    """Every open connection to PostgreSQL that is known or, with an alias, those in use for it."""
    with _lock:
        postgresql = [each for each in _databases if each.vendor == "postgresql"]
        in_use = [raw for each in postgresql if alias in (None, each.alias) and (raw := each.connection)]
        return in_use if alias else [*_sockets, *in_use]


def _before_fork() -> None:
    # Python drops a signal that reaches a child before it is ready.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    with _lock:
        _forking.databases = [(database, database.connection) for database in _databases]


def _in_parent() -> None:
    del _forking.databases
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    with open(os.devnull) as nothing:
        for raw in sockets():
            # A copy of the socket would keep a dead worker's transaction open.
            with suppress(Exception):  # each driver has its own for one that is closed
                os.dup2(nothing.fileno(), raw.fileno(), inheritable=False)
    _inherited.append(_forking.databases)
    for database, _ in _forking.databases:
        database.connection = None
        if database.vendor == "postgresql":
            _inherited.append(database._connection_pools.pop(database.alias, None))
    for database in connections.all(initialized_only=True):
        del connections[database.alias]
    for number, handler in _SIGNALS.items():
        signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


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
    waiting = [raw for raw in sockets(conf.DATABASE) if is_doubted(raw) and _is_waiting(raw)]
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
        for other in sockets():
            _doubted.setdefault(other, None)
        cut(raw)


_deadlines = Watcher(_give_up)
