"""The hot queries of messages. None does work that grows with a backlog."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from ...host.sql import SQL
from ...models import EngineMessage
from ...models.base import read_settings

MESSAGES = EngineMessage._meta.db_table
# The most rows that one statement takes out of a backlog
BATCH_LENGTH = 1000

# The ids of the runs that a worker serves, with their children. ``None`` is all.
Scope = Collection[str] | None

# A leased message outlives its run: its step keeps the slot until it returns.
_IDLE = "run IN %s AND state <> 'leased' AND kind NOT IN ('failure_callback', 'chore')"
_FORWARD = list(EngineMessage.Kind.FORWARD)
# Past its deadline a waiter belongs to the timeout, even if no worker has noticed yet.
_WAITING = "event_id = %s AND state <> 'leased' AND due > %s"


def read(sql: SQL, ids: list[str]) -> list[EngineMessage]:
    return sql.select(EngineMessage, "WHERE id IN %s", ids)


def delete(sql: SQL, ids: list[str]) -> None:
    sql.execute(f"DELETE FROM {MESSAGES} WHERE id IN %s", ids)


def park_idle(sql: SQL, run_pks: list[str]) -> None:
    sql.execute(f"UPDATE {MESSAGES} SET state = 'parked' WHERE {_IDLE}", run_pks)


def hold(sql: SQL, run_pks: list[str]) -> None:
    sql.execute(f"UPDATE {MESSAGES} SET state = 'parked' WHERE {_IDLE} AND kind IN %s", run_pks, _FORWARD)


def let_go(sql: SQL, run_pks: list[str]) -> None:
    sql.execute(f"UPDATE {MESSAGES} SET state = 'ready' WHERE run IN %s AND state = 'parked'", run_pks)


def of_runs(sql: SQL, run_pks: Collection[str]) -> list[EngineMessage]:
    return sql.select(EngineMessage, "WHERE run IN %s ORDER BY id", set(run_pks))


def delete_idle(sql: SQL, run_pks: list[str]) -> None:
    sql.execute(f"DELETE FROM {MESSAGES} WHERE {_IDLE}", run_pks)


def waits_of(sql: SQL, run_pk: str) -> list[EngineMessage]:
    return sql.select(EngineMessage, "WHERE run = %s AND kind = 'wait'", run_pk)


def waiters_after(sql: SQL, event_id: str, now: float, after: str) -> list[EngineMessage]:
    clauses = f"WHERE {_WAITING} AND id > %s ORDER BY id LIMIT {BATCH_LENGTH}"
    return sql.select(EngineMessage, clauses, event_id, now, after, only=("id", "run"))


def lock_waiters(sql: SQL, event_id: str, now: float, run_pks: list[str]) -> list[EngineMessage]:
    # By run alone, or the planner might go through all of the event's waiters.
    waits = sql.select(EngineMessage, "WHERE run IN %s AND kind = 'wait' ORDER BY id FOR UPDATE", run_pks)
    return [each for each in waits if each.event_id == event_id and each.due > now and not each.lease]


def lock_due(sql: SQL, lane: str, now: float, scope: Scope) -> list[EngineMessage]:
    """Those whose time has come, and that are in no line yet."""
    return _lock(sql, "state = 'ready' AND lane = %s AND due <= %s", [lane, now], scope, BATCH_LENGTH)


def lock_newest_due(sql: SQL, lane: str, now: float, scope: Scope, count: int) -> list[EngineMessage]:
    where = "state = 'ready' AND lane = %s AND due <= %s"
    return _lock(sql, where, [lane, now], scope, count, order="due DESC, id DESC")


def lock_front(
    sql: SQL, line: str, after: EngineMessage | None, scope: Scope, count: int
) -> list[EngineMessage]:
    place = [after.due, after.id] if after else [-1.0, ""]
    return _lock(sql, "state = 'queued' AND line = %s AND (due, id) > (%s, %s)", [line, *place], scope, count)


def count_leased(sql: SQL) -> Counter[str]:
    """By flow-control key. There are no more leases than the workers have threads."""
    leased = f"SELECT settings, COUNT(*) FROM {MESSAGES} WHERE state = 'leased' AND flow_key IS NOT NULL"
    counts: Counter[str] = Counter()
    for text, count in sql.read(f"{leased} GROUP BY settings"):
        counts.update(dict.fromkeys(read_settings(text).flow_keys, count))
    return counts


def within(scope: Scope) -> tuple[str, list[Any]]:
    return ("", []) if scope is None else (" AND root IN %s", [list(scope)])


def _lock(
    sql: SQL, where: str, values: list[Any], scope: Scope, count: int, order: str = "due, id"
) -> list[EngineMessage]:
    """The list is filled once the statement has been sent."""
    in_scope, roots = within(scope)
    clauses = f"WHERE {where}{in_scope} ORDER BY {order} LIMIT %s FOR UPDATE SKIP LOCKED"
    return sql.select(EngineMessage, clauses, *values, *roots, count, later=True)
