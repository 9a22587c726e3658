"""The queries of schedules that a worker repeats. None reads a schedule that has nothing to do."""

from ...host.sql import SQL
from ...models import EngineRun, WorkflowSchedule

SCHEDULES, RUNS = WorkflowSchedule._meta.db_table, EngineRun._meta.db_table
BATCH_LENGTH = 100

_BATCH = f"LIMIT {BATCH_LENGTH} FOR UPDATE SKIP LOCKED"
# A waiting tick can start. Of declared schedules, only those that the worker's own code has count.
_UNBLOCKED = (
    "first_waiting IS NOT NULL AND NOT paused AND (name IN %s OR NOT is_declared) "
    f"AND NOT EXISTS (SELECT 1 FROM {RUNS} WHERE run_id = last_run_id AND ended_at IS NULL) "
    "ORDER BY first_waiting"
)


def next_due(sql: SQL, queueing: list[str]) -> tuple[float | None, bool]:
    """When the next schedule that was made at run time is due, and whether a waiting tick can start."""
    due = f"SELECT due FROM {SCHEDULES} WHERE due IS NOT NULL ORDER BY due LIMIT 1"
    waiting = f"SELECT 1 FROM {SCHEDULES} WHERE {_UNBLOCKED} LIMIT 1"
    [(at, unblocked)] = sql.read(f"SELECT ({due}), ({waiting})", queueing)
    return at, bool(unblocked)


def lock_due(sql: SQL, now: float) -> list[WorkflowSchedule]:
    return sql.select(WorkflowSchedule, f"WHERE due <= %s ORDER BY due {_BATCH}", now)


def lock_unblocked(sql: SQL, queueing: list[str]) -> list[WorkflowSchedule]:
    return sql.select(WorkflowSchedule, f"WHERE {_UNBLOCKED} {_BATCH}", queueing)


def lock_named(sql: SQL, names: list[str]) -> list[WorkflowSchedule]:
    return sql.select(WorkflowSchedule, f"WHERE name IN %s {_BATCH}", names)
