"""A process that a step forks gets neither the worker's signal handlers nor its database connections."""

import os
import signal
import threading
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakSet

from django.db import connections

_SIGNALS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}

_lock = threading.RLock()
_databases: WeakSet[Any] = WeakSet()
_sockets: WeakSet[Any] = WeakSet()
# A child must never finalize these: SQLite would roll the parent's transaction back.
_inherited: list[object] = []
_forking = threading.local()


@cache
def install() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)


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


def _before() -> None:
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
