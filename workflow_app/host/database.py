"""Transactions and queries on the app's database that behave alike on every backend and configuration."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from django.db import Error, OperationalError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model
from django.db.models.fields.related_lookups import RelatedIn
from django.db.models.lookups import In
from django.db.models.signals import class_prepared
from django.dispatch import receiver

from ..conf import conf
from . import clock

T = TypeVar("T")

SQLITE_PATIENCE_MS = 15 * 60 * 1000
POSTGRESQL_MAX_MS = 2**31 - 1
# A list up to this length keeps a variable for each value, so that the planner sees the values.
SHORT_LIST = 100
# SQLSTATEs
DEADLOCK, LOCK_TIMEOUT, NOT_PREPARED = "40P01", "55P03", "26000"

# Whether each of the driver's connections to PostgreSQL goes through a pooler
_is_pooled: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


class NotAttempted(BaseException):
    """No connection could be made before a step's code ran. ``catch=Exception`` must not take it."""


class StepStillRunning(NotAttempted):
    """An undo must wait, since the code of a step that has timed out may still do what it is to undo."""


def connection() -> BaseDatabaseWrapper:
    return connections[conf.DATABASE]


def ensure_connection() -> None:
    try:
        connection().ensure_connection()
    except Error as error:
        raise NotAttempted(f"The database refused a connection: {error}") from error


def pooler_mode(alias: str, cursor: Any) -> str | None:
    """The mode that POOLERS declares, "unknown" for any other pooler, or ``None`` for a direct connection."""
    if declared := conf.POOLERS.get(alias):
        return declared
    raw = cursor.connection
    if raw not in _is_pooled:
        # A pooler makes up the process id that it gives a client.
        cursor.execute("SELECT 1 WHERE pg_backend_pid() = %s::bigint", [raw.info.backend_pid])
        _is_pooled[raw] = cursor.fetchone() is None
    return "unknown" if _is_pooled[raw] else None


def agree_on_time() -> None:
    """Go by PostgreSQL's clock, as all its workers do. SQLite's workers share a host."""
    if connection().vendor == "postgresql" and clock.is_real():
        with connection().cursor() as cursor:

            def ask() -> float:
                cursor.execute("SELECT extract(epoch FROM clock_timestamp())")
                return float(cursor.fetchone()[0])

            clock.follow(ask)


def sqlstate(error: Error) -> str | None:
    """The driver's code for the error, which unlike its message is the same in every language."""
    return getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None)


@contextmanager
def writing(*, idle_limit: float | None = None, keeps_isolation: bool = False) -> Iterator[None]:
    """``atomic``, in which each statement sees all that was committed before it.

    On SQLite it takes the write lock first, and waits for it as long as it takes. On PostgreSQL it is READ
    COMMITTED, unless it ``keeps_isolation`` for users' code, or is part of a caller's transaction.
    """
    database: Any = connection()
    setup: AbstractContextManager[None] = nullcontext()
    if database.vendor == "sqlite" and not database.in_atomic_block:
        setup = _patient(database)
    elif database.vendor == "postgresql" and not keeps_isolation and database.get_autocommit():
        setup = _read_committed(database)
    limits_idleness = database.vendor == "postgresql" and not database.in_atomic_block
    with setup, transaction.atomic(database.alias):
        if idle_limit and limits_idleness:
            with database.cursor() as cursor:
                cursor.execute(idle_limit_statement(idle_limit))
        yield
        # If the block has caught the loss of its connection, Django would roll it back without a word.
        if database.needs_rollback:
            raise OperationalError("The transaction broke before its commit, and none of it is saved.")


@contextmanager
def unless_locked(seconds: float) -> Iterator[None]:
    """If the block waits so long for a lock of PostgreSQL's, it is rolled back, and the caller goes on."""
    if connection().vendor != "postgresql":
        yield
        return
    change = "SELECT current_setting('lock_timeout'), set_config('lock_timeout', %s, true)"
    try:
        with writing(), connection().cursor() as cursor:
            cursor.execute(change, [f"{seconds * 1000:.0f}"])
            before, _ = cursor.fetchone()
            yield
            cursor.execute(change, [before])
    except OperationalError as error:
        if sqlstate(error) != LOCK_TIMEOUT:
            raise


def idle_limit_statement(seconds: float) -> str:
    """Has PostgreSQL roll back a transaction whose process hangs or is cut off. A stricter setting stays."""
    name, limit = "idle_in_transaction_session_timeout", min(math.ceil(seconds * 1000), POSTGRESQL_MAX_MS)
    return (
        f"SELECT set_config('{name}', '{limit:d}', true) "
        f"WHERE current_setting('{name}')::interval NOT BETWEEN '1ms' AND '{limit:d}ms'"
    )


@contextmanager
def _read_committed(database: Any) -> Iterator[None]:
    from django.db.backends.postgresql.psycopg_any import IsolationLevel  # type: ignore[import-untyped]

    postgresql = database.connection
    with database.wrap_database_errors:  # the connection may have broken
        level, postgresql.isolation_level = postgresql.isolation_level, IsolationLevel.READ_COMMITTED
    try:
        yield
    finally:
        with suppress(database.Database.Error):  # it may have broken meanwhile
            postgresql.isolation_level = level


@contextmanager
def _patient(database: Any) -> Iterator[None]:
    database.ensure_connection()
    sqlite, mode = database.connection, database.transaction_mode
    [timeout] = sqlite.execute("PRAGMA busy_timeout").fetchone()
    sqlite.execute(f"PRAGMA busy_timeout = {SQLITE_PATIENCE_MS}")
    database.transaction_mode = "IMMEDIATE"
    try:
        yield
    finally:
        database.transaction_mode = mode
        if database.connection is sqlite:
            sqlite.execute(f"PRAGMA busy_timeout = {timeout}")


def is_test_block(block: transaction.Atomic) -> bool:
    """A test case's own transaction never commits, and stands for none."""
    return getattr(block, "_from_testcase", False)


def in_callers_transaction(database: BaseDatabaseWrapper) -> bool:
    return not all(map(is_test_block, database.atomic_blocks))


def has_snapshot(database: BaseDatabaseWrapper) -> bool:
    """Whether the open transaction misses what others commit. Only the server knows who has set its level."""
    if database.vendor != "postgresql" or is_test_block(database.atomic_blocks[0]):
        return False
    with database.cursor() as cursor:
        cursor.execute("SHOW transaction_isolation")
        return cursor.fetchone()[0] in ("repeatable read", "serializable")


def after_commit(operation: Callable[[], T]) -> T | None:
    """Call ``operation`` now, or once the caller's transactions, on any database, have committed."""
    if not (databases := callers_transactions()):
        return operation()
    transaction.on_commit(partial(after_commit, operation), databases[0].alias)
    return None


class AnyLengthIn(In):  # type: ignore[type-arg]
    """Sends a long list as one variable. SQLite allows a statement 32,766, and some builds only 999."""

    def process_rhs(self, compiler: Any, connection: Any) -> Any:
        sql, values = super().process_rhs(compiler, connection)
        is_long = connection.vendor == "sqlite" and len(values) > SHORT_LIST
        if is_long and sql == f"({', '.join(['%s'] * len(values))})":  # and so not a subquery
            return "(SELECT value FROM json_each(%s))", (json.dumps(values),)
        return sql, values


class AnyLengthRelatedIn(AnyLengthIn, RelatedIn):
    pass


@receiver(class_prepared)
def _allow_long_lists(sender: type[Model], **_: object) -> None:
    """Replace ``__in`` on the fields of this app's models, which import this module, and on no others."""
    if sender._meta.app_label == "workflow_app":
        for field in sender._meta.local_fields:
            field.register_lookup(AnyLengthRelatedIn if field.is_relation else AnyLengthIn)


@dataclass
class _Triggered:
    """Kept as a commit callback, which Django forgets when its transaction or savepoint ends."""

    run_ids: Sequence[str]
    # Inside a test case's transaction a callback stays, so this tells whether the caller's has ended.
    outermost: Any

    def __call__(self) -> None:
        return None


def note_uncommitted(run_ids: Sequence[str]) -> None:
    for database in callers_transactions():
        blocks = [block for block in database.atomic_blocks if not is_test_block(block)]
        transaction.on_commit(_Triggered(run_ids, blocks[0]), database.alias)


def is_uncommitted(run_id: str) -> bool:
    return any(
        isinstance(each, _Triggered) and each.outermost in database.atomic_blocks and run_id in each.run_ids
        for database in callers_transactions()
        for _, each, _ in database.run_on_commit
    )


def callers_transactions() -> list[Any]:
    """The connections on which the caller has a transaction open."""
    return list(filter(in_callers_transaction, connections.all(initialized_only=True)))


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk
