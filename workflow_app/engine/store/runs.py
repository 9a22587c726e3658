"""The hot queries of runs, their histories and their kept events."""

from ...host.sql import SQL
from ...models import EngineEntry, EngineEvent, EngineRun

EVENTS = EngineEvent._meta.db_table


def lock(sql: SQL, pks: set[str], *, waits: bool, later: bool = False) -> list[EngineRun]:
    """Newest first, and so children before their parents."""
    clauses = "WHERE id IN %s ORDER BY id DESC FOR UPDATE" + ("" if waits else " SKIP LOCKED")
    return sql.select(EngineRun, clauses, pks, later=later)


def read_later(sql: SQL, pks: set[str]) -> list[EngineRun]:
    return sql.select(EngineRun, "WHERE id IN %s", pks, later=True) if pks else []


def read_routes(sql: SQL, pks: set[str]) -> list[EngineRun]:
    """Only what decides the lines of their messages."""
    only = ("id", "url", "path", "settings", "fairness_key")
    return sql.select(EngineRun, "WHERE id IN %s", pks, only=only, later=True) if pks else []


def lock_live(sql: SQL, run_id: str) -> EngineRun | None:
    found = sql.select(EngineRun, "WHERE run_id = %s AND ended_at IS NULL FOR UPDATE", run_id)
    return found[0] if found else None


def latest(sql: SQL, run_ids: list[str]) -> dict[str, EngineRun]:
    """The newest run of each id."""
    # The limit keeps an id that is used again and again from getting slower each time.
    clauses = "WHERE run_id IN %s ORDER BY created_ms DESC" + (" LIMIT 1" if len(run_ids) == 1 else "")
    return {run.run_id: run for run in reversed(sql.select(EngineRun, clauses, run_ids))}


def last_resumed(run: EngineRun | None) -> EngineRun | None:
    """The run or, if it was resumed, the one that continues it. It takes no lock."""
    while run and run.resumed_as:
        run = EngineRun.objects.filter(id=run.resumed_as).first()
    return run


def entries(sql: SQL, run_pks: set[str], start: int = 0) -> list[EngineEntry]:
    return sql.select(
        EngineEntry, "WHERE run IN %s AND position >= %s ORDER BY run, position", run_pks, start
    )


def entries_of_type(sql: SQL, run_pk: str, call_type: str, start: int = 0) -> list[EngineEntry]:
    clauses = "WHERE run = %s AND position >= %s AND call_type = %s ORDER BY position"
    return sql.select(EngineEntry, clauses, run_pk, start, call_type)


def early_events_later(sql: SQL, run_ids: list[str]) -> list[EngineEvent]:
    """Those that were sent to these ids before they had a run."""
    return sql.select(EngineEvent, "WHERE owner IN %s", run_ids, only=("id", "owner"), later=True)


def take_event(sql: SQL, owners: list[str], event_id: str | None) -> EngineEvent | None:
    """Consume the oldest kept event."""
    clauses = "WHERE owner IN %s AND event_id = %s ORDER BY id LIMIT 1"
    for event in sql.select(EngineEvent, clauses, owners, event_id):
        sql.execute(f"DELETE FROM {EVENTS} WHERE id = %s", event.id)
        return event
    return None


def delete_events(sql: SQL, run_pks: list[str]) -> None:
    sql.execute(f"DELETE FROM {EVENTS} WHERE owner IN %s", run_pks)
