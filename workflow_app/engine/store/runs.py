"""The hot queries of runs, their histories and their kept events."""

from collections.abc import Collection
from contextlib import nullcontext

from django.db import transaction

from ...conf import conf
from ...host.sql import SQL, given_rows, to_json
from ...models import EngineEntry, EngineEvent, EngineRun

RUNS, EVENTS = EngineRun._meta.db_table, EngineEvent._meta.db_table
_DESCENDANTS = f"""
    WITH RECURSIVE below (id, who) AS (
        SELECT id, COALESCE(first_id, id) FROM {RUNS} WHERE parent_identity IN %s
        UNION SELECT run.id, COALESCE(run.first_id, run.id)
        FROM below JOIN {RUNS} run ON parent_identity = who
    ) SELECT id FROM below"""


def lock(sql: SQL, pks: set[str], *, waits: bool, later: bool = False) -> list[EngineRun]:
    """Newest first, and so children before their parents."""
    clauses = "WHERE id IN %s ORDER BY id DESC FOR UPDATE" + ("" if waits else " SKIP LOCKED")
    return sql.select(EngineRun, clauses, pks, later=later)


def read_later(sql: SQL, pks: set[str]) -> list[EngineRun]:
    return sql.select(EngineRun, "WHERE id IN %s", pks, later=True) if pks else []


def read_routes(sql: SQL, pks: set[str]) -> list[EngineRun]:
    """Only what decides the lines of their messages."""
    only = ("id", "url", "path", "view", "settings", "fairness_key")
    return sql.select(EngineRun, "WHERE id IN %s", pks, only=only, later=True) if pks else []


def lock_live(sql: SQL, run_id: str) -> EngineRun | None:
    found = sql.select(EngineRun, "WHERE run_id = %s AND ended_at IS NULL FOR UPDATE", run_id)
    return found[0] if found else None


def latest(sql: SQL, run_ids: list[str]) -> dict[str, EngineRun]:
    """The newest row with each id. Its run may have gone on under another."""
    # The limit keeps an id that is used again and again from getting slower each time.
    clauses = "WHERE run_id IN %s ORDER BY created_ms DESC" + (" LIMIT 1" if len(run_ids) == 1 else "")
    return {run.run_id: run for run in reversed(sql.select(EngineRun, clauses, run_ids))}


def newest(sql: SQL, identities: Collection[str]) -> dict[str, EngineRun]:
    """The row that each run now is, by identity. It takes no lock."""
    if not identities:
        return {}
    last = f"SELECT id FROM {RUNS} WHERE first_id = who AND NOT is_plain ORDER BY created_ms DESC, id DESC"
    pks = f"SELECT COALESCE(({last} LIMIT 1), who) FROM ({given_rows(sql.vendor, who='text')}) AS asked"
    given = to_json([{"who": each} for each in identities])
    among = f"= ANY(ARRAY({pks}))" if sql.vendor == "postgresql" else f"IN ({pks})"
    return {run.identity: run for run in sql.select(EngineRun, f"WHERE id {among}", given)}


def follow(sql: SQL, rows: dict[str, EngineRun]) -> dict[str, EngineRun]:
    """With each row replaced by the newest of its run."""
    found = newest(sql, {row.identity for row in rows.values() if row.state not in (row.LIVE, "succeeded")})
    return {name: found.get(row.identity, row) for name, row in rows.items()}


def named(sql: SQL, run_ids: Collection[str]) -> dict[str, EngineRun]:
    """The row that each id now stands for."""
    return follow(sql, latest(sql, list(run_ids)))


def first_message_id(run_pk: str) -> str:
    """It names a history, which a resume copies. A restart and a generation begin another."""
    first = EngineEntry.objects.filter(run=run_pk, position=0)
    return first.values_list("message_id", flat=True).first() or ""


def descendants(identities: Collection[str]) -> list[EngineRun]:
    """The rows below these runs, at any depth, and of any of their generations. Parents come first."""
    sql, rows = SQL(), EngineRun.objects.only("run_id", "first_id", "state", "care").order_by("id")
    with transaction.atomic(conf.DATABASE) if sql.vendor == "postgresql" else nullcontext():
        if sql.vendor == "postgresql":  # it expects huge families, and would take a second to compile this
            sql.execute("SET LOCAL jit = off", later=True)
        return list(rows.filter(id__in=[pk for (pk,) in sql.read(_DESCENDANTS, list(identities))]))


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
        consume(sql, event)
        return event
    return None


def consume(sql: SQL, event: EngineEvent) -> None:
    action = f"UPDATE {EVENTS} SET event_id = '', data = ''" if event.key else f"DELETE FROM {EVENTS}"
    sql.execute(f"{action} WHERE id = %s", event.id)


def delete_events(sql: SQL, identities: list[str]) -> None:
    sql.execute(f"DELETE FROM {EVENTS} WHERE owner IN %s", identities)
