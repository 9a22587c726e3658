"""Transactions on the app's database that behave alike on every backend and configuration."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from .conf import conf

T = TypeVar("T")

SQLITE_PATIENCE_MS = 15 * 60 * 1000


def connection() -> BaseDatabaseWrapper:
    return connections[conf.DATABASE]


@contextmanager
def writing() -> Iterator[None]:
    """``atomic``, which on SQLite takes the write lock first and waits for it as long as it takes."""
    database: Any = connection()
    if database.vendor != "sqlite" or database.in_atomic_block:
        with transaction.atomic(database.alias):
            yield
        return
    database.ensure_connection()
    sqlite, mode = database.connection, database.transaction_mode
    [timeout] = sqlite.execute("PRAGMA busy_timeout").fetchone()
    sqlite.execute(f"PRAGMA busy_timeout = {SQLITE_PATIENCE_MS}")
    database.transaction_mode = "IMMEDIATE"
    try:
        with transaction.atomic(database.alias):
            yield
    finally:
        database.transaction_mode = mode
        if database.connection is sqlite:
            sqlite.execute(f"PRAGMA busy_timeout = {timeout}")


def in_callers_transaction(database: BaseDatabaseWrapper) -> bool:
    # A test case's own transaction never commits, and stands for none.
    return any(not getattr(block, "_from_testcase", False) for block in database.atomic_blocks)


def after_commit(operation: Callable[[], T]) -> T | None:
    """Call ``operation`` now, or once the caller's transactions, on any database, have committed."""
    for database in connections.all(initialized_only=True):
        if in_callers_transaction(database):
            transaction.on_commit(partial(after_commit, operation), database.alias)
            return None
    return operation()
