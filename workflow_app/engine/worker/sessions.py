"""The database connections of users' code, on which nothing passes from one step to the next.

Each step gets new Django connection objects. Under ``CONN_MAX_AGE`` or a pool, PostgreSQL's connection
beneath them is reset and used again, and Django sets it up as if it were new. Behind a pooler, the server's
session may be shared with other clients, and is left alone.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

from django.db import Error, OperationalError, connections

from ...host.database import pooler_mode
from ...host.sql import forget_prepared
from . import safeguards

T = TypeVar("T")

# What the drivers keep on their side of a connection
_DRIVER_OPTIONS = ("isolation_level", "read_only", "readonly", "deferrable", "row_factory", "cursor_factory")

_current: ContextVar["Session | None"] = ContextVar("session", default=None)


def install() -> None:
    """Django has no signal for a connection object that has not connected yet."""
    safeguards.install()
    connections.create_connection = _create_connection  # type: ignore[method-assign]


def _create_connection(alias: str) -> Any:
    database = type(connections).create_connection(connections, alias)
    safeguards.protect(database)
    session = _current.get()
    if session and session.owner == (os.getpid(), threading.get_ident()):
        session.adopt(database)
    return database


class Spare(NamedTuple):
    raw: Any
    close_at: float
    isolation_level: Any


class Spares:
    """The connections that wait for their next use, by alias."""

    def __init__(self) -> None:
        self._waiting: dict[str, deque[Spare]] = {alias: deque() for alias in connections}

    def put(self, alias: str, spare: Spare) -> None:
        self._waiting[alias].append(spare)

    def take(self, alias: str) -> Spare | None:
        with suppress(IndexError):
            while (spare := self._waiting[alias].popleft()).close_at <= time.monotonic():
                spare.raw.close()
            return spare
        return None

    def close(self) -> None:
        for alias in self._waiting:
            while spare := self.take(alias):
                spare.raw.close()


class Session:
    """The connections of one delivery, or of the receivers of one run's signals."""

    def __init__(self, spares: Spares) -> None:
        self._spares = spares
        self.databases: list[Any] = []
        # Held while a connection is taken from the session's thread, or passes to another session
        self._lock = threading.Lock()
        self._driver_options: dict[str, dict[str, Any]] = {}

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call it in a context of its own."""
        # A thread or process that the function starts may inherit the context.
        self.owner = (os.getpid(), threading.get_ident())
        _current.set(self)
        try:
            return function(*arguments)
        finally:
            self.release()

    def release(self) -> None:
        """Whatever uses a database next gets a new connection object, on a session that has been reset."""
        for database in self.databases:
            with suppress(AttributeError):  # the code has put another in its place, or deleted it
                del connections[database.alias]
            with suppress(Error):
                self._release(database)
        self.databases = []

    def adopt(self, database: Any) -> None:
        self.databases.append(database)
        if database.vendor == "postgresql":
            database.get_new_connection = partial(self._connect, database, database.get_new_connection)
            if database.pool:
                database._close = partial(self._return_to_pool, database, database._close)

    def abandon(self, *, spares_idle: bool = False) -> None:
        """From another thread: end the transactions and locks of a function that has timed out."""
        with self._lock:
            for database in list(self.databases):
                if (raw := database.connection) and spares_idle and _is_idle(database, raw):
                    continue
                if raw and database.vendor == "postgresql":
                    safeguards.cut(raw)
                elif raw and database.vendor == "sqlite":
                    _roll_back_sqlite(database, raw)

    def _connect(self, database: Any, connect: Callable[[Any], Any], parameters: Any) -> Any:
        parameters = {"connect_timeout": safeguards.connect_timeout(), **parameters}
        # Checked whatever CONN_HEALTH_CHECKS says: one that the server dropped would cost a step an attempt.
        while spare := self._spares.take(database.alias):
            if _works(database, spare.raw):
                raw, database.close_at, database.isolation_level = spare
                break
        else:
            raw = connect(parameters)
            while database.pool and not _works(database, raw):
                database.pool.putconn(raw)
                raw = connect(parameters)
        safeguards.protect_socket(raw)
        options = {name: getattr(raw, name) for name in _DRIVER_OPTIONS if hasattr(raw, name)}
        self._driver_options[database.alias] = options
        return raw

    def _release(self, database: Any) -> None:
        close_at = math.inf if database.close_at is None else database.close_at
        lasts = database.alias in self._driver_options and close_at > time.monotonic()
        if lasts and database.connection and self._reset(database):
            with self._lock:
                spare, database.connection = (
                    Spare(database.connection, close_at, database.isolation_level),
                    None,
                )
            self._spares.put(database.alias, spare)
        elif database.vendor == "sqlite":
            with self._lock:
                database.close()
        else:
            database.close()

    def _return_to_pool(self, database: Any, close: Callable[[], None]) -> None:
        if database.connection and not self._reset(database):
            # The pool replaces an expired connection quietly, whereas it warns of a closed one.
            database.connection._expire_at = 0
        with self._lock:
            close()

    def _reset(self, database: Any) -> bool:
        """Return whether the connection can be used again."""
        raw = database.connection
        try:
            with safeguards.deadline(raw):
                raw.rollback()
                raw.autocommit = True
                for name, value in self._driver_options[database.alias].items():
                    setattr(raw, name, value)
                with raw.cursor() as cursor:
                    mode = pooler_mode(database.alias, cursor)
                    if mode in (None, "session"):
                        cursor.execute("DISCARD ALL")
                        forget_prepared(raw)
                        if database.pool:  # which sets the time zone and the role only once
                            database._configure_connection(raw)
        except database.Database.Error:
            raw.close()
            return False
        # Closing is right in either mode: a pooler in session mode then resets the session itself.
        return mode != "unknown"


def _is_idle(database: Any, raw: Any) -> bool:
    if database.vendor == "postgresql":
        return bool(raw.closed or not raw.info.transaction_status)
    return not (database.in_atomic_block or getattr(raw, "in_transaction", False))


def _works(database: Any, raw: Any) -> bool:
    database.connection = raw
    try:
        with safeguards.deadline(raw):
            if safeguards.is_doubted(raw) or not database.is_usable():
                raw.close()
        return not raw.closed
    finally:
        database.connection = None


def _roll_back_sqlite(database: Any, raw: Any) -> None:
    """To close it under its thread could crash the process, so it is made useless instead."""

    def refuse(*_: object) -> NoReturn:
        raise OperationalError("This attempt has timed out, and has lost its connection.")

    database.commit = database.create_cursor = refuse
    # For a query that never ends, behind which the statements below would wait
    interruption = threading.Timer(1, raw.interrupt)
    interruption.start()
    with suppress(database.Database.Error):
        if raw.in_transaction:
            raw.execute("PRAGMA query_only = ON")
            raw.rollback()
    interruption.cancel()
