"""The hot queries of lines, keys and their backlogs. A list is filled once its statement has been sent."""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from ...host.sql import SQL, given_rows, to_json
from ...models import EngineBacklog, EngineKey, EngineLine, EngineMessage
from .messages import MESSAGES, Scope, within

LINES, BACKLOGS, KEYS = (model._meta.db_table for model in (EngineLine, EngineBacklog, EngineKey))
# Among how many of the backlogs that can move a claim looks for the highest priority
COMPARED_BACKLOGS = 200

# Of the lines of the backlog `b`
_TOP_PRIORITY = (
    f"SELECT priority FROM {LINES} WHERE held_by = b.key AND lane = b.lane AND queue = b.queue"
    " ORDER BY priority DESC LIMIT 1"
)
_LANES = "lane IN ('steps', 'calls', 'suspects')"
# Of a key without a rate or a pin. It counts each lease whose settings hold its name, so it may give too few.
_FREE_SLOTS = f"""GREATEST(0, (
    SELECT parallelism - (
        SELECT COUNT(*) FROM {MESSAGES} WHERE state = 'leased' AND strpos(settings, key) > 0
    ) FROM {KEYS} WHERE key = %s AND rate = 0 AND COALESCE(pinned_parallelism, pinned_rate) IS NULL
    AND NOT is_paused AND reserved IS NULL
))"""
_LEASE_FRONT = f"""
    UPDATE {MESSAGES} SET state = 'leased', due = %s, lease = %s || right(id, 8), worker = %s, claimed_at = %s
    WHERE id = ANY(ARRAY(
        SELECT id FROM {MESSAGES} WHERE state = 'queued' AND line = %s AND COALESCE(
            (SELECT 1 FROM {MESSAGES} WHERE id = %s),
            (SELECT 1 FROM {MESSAGES} WHERE state = 'ready' AND {_LANES} AND due <= %s LIMIT 1),
            (SELECT 1 FROM {LINES} WHERE held_by = NULLIF(%s, '') AND name <> %s LIMIT 1),
            (SELECT 1 FROM {LINES} WHERE held_by = '' AND {_LANES} AND queue IN %s AND name <> %s LIMIT 1),
            (SELECT 1 FROM {BACKLOGS} WHERE {_LANES} AND wake_at <= %s LIMIT 1),
            (SELECT 1 FROM {KEYS} WHERE is_paused AND key IN %s LIMIT 1)
        ) IS NULL ORDER BY due, id LIMIT LEAST(%s, CASE WHEN %s <> '' THEN {_FREE_SLOTS} END)
        FOR UPDATE SKIP LOCKED
    ))"""
# It counts only the leases whose first key this is, so it may wake a backlog in vain, but never misses one.
_WAKE = f"""
    UPDATE {BACKLOGS} b SET wake_at = %s WHERE key = %s AND wake_at > %s
    AND (SELECT COUNT(*) FROM {MESSAGES} WHERE flow_key = b.key AND state = 'leased')
        < (SELECT COALESCE(pinned_parallelism, parallelism) FROM {KEYS} WHERE key = b.key)"""


class Place(NamedTuple):
    """Where lines wait: for a worker of a lane and queue, or before that for a key."""

    lane: str
    # None is every queue
    queue: str | None
    held_by: str = ""


class Outlook(NamedTuple):
    # By lane: when the next message that is in no line is due
    due: dict[str, float]
    # The places at which lines wait for a worker
    waiting: list[Place]
    # When the next backlog can move
    wake_at: dict[Place, float]


def outlook(sql: SQL, lanes: Sequence[str], places: Sequence[Place], scope: Scope) -> Outlook:
    in_scope, roots = within(scope)
    due = f"due FROM {MESSAGES} WHERE state = 'ready' AND lane = %s{in_scope} ORDER BY due"
    parts = [(due, [lane, *roots]) for lane in lanes]
    for place in places:
        where, values = _lines_at(place, scope)
        parts.append((f"turn FROM {LINES} WHERE {where} ORDER BY priority DESC, turn", values))
        where, values = _backlogs_at(place, scope)
        parts.append(
            (f"wake_at FROM {BACKLOGS} WHERE {where} AND wake_at IS NOT NULL ORDER BY wake_at", values)
        )
    statement = "SELECT " + ", ".join(f"(SELECT {part} LIMIT 1)" for part, _ in parts)
    [row] = sql.read(statement, *(value for _, values in parts for value in values))
    dues, turns, wakes = row[: len(lanes)], row[len(lanes) :: 2], row[len(lanes) + 1 :: 2]
    return Outlook(
        {lane: at for lane, at in zip(lanes, dues, strict=True) if at is not None},
        [place for place, turn in zip(places, turns, strict=True) if turn is not None],
        {place: at for place, at in zip(places, wakes, strict=True) if at is not None},
    )


def first(sql: SQL, place: Place, scope: Scope, count: int) -> list[EngineLine]:
    where, values = _lines_at(place, scope)
    clauses = f"WHERE {where} ORDER BY priority DESC, turn, since LIMIT %s"
    return sql.select(EngineLine, clauses, *values, count, later=True)


def lease_front(
    sql: SQL,
    line: EngineLine,
    count: int,
    lease: tuple[float, str, str, float],
    now: float,
    keys: list[str],
    queues: list[str],
    after: str,
) -> list[EngineMessage]:
    """``lease`` is the expiry, the token's start, the worker and the time. ``keys`` must not be paused, and
    no other line may wait in ``queues``."""
    name, key = line.name, line.keys
    given = (*lease, name, after, now, key, name, queues, name, now, keys, count, key, key)
    leased = sql.returning(EngineMessage, _LEASE_FRONT, *given)
    if key:
        sql.execute(_WAKE, now, key, now, later=True)
    sql.send()
    return sorted(leased, key=attrgetter("id"))


def named(sql: SQL, names: list[str]) -> list[EngineLine]:
    return sql.select(EngineLine, "WHERE name IN %s", names, later=True) if names else []


def delete(sql: SQL, names: list[str]) -> None:
    """A row that is locked is being replaced by another worker, who will see to what it stood for."""
    rows = f"SELECT id FROM {LINES} WHERE name IN %s FOR UPDATE SKIP LOCKED"
    sql.execute(f"DELETE FROM {LINES} WHERE id IN ({rows})", names)


def standings(sql: SQL, lines: Sequence[EngineLine]) -> list[tuple[bool, int | None, int | None]]:
    """For each line: whether it has messages, the first turn at its place, and its fairness key's last."""
    rivals = f"FROM {LINES} WHERE (held_by, lane, queue, priority) = (g.held_by, g.lane, g.queue, g.priority)"
    texts = dict.fromkeys(("name", "held_by", "lane", "queue", "fairness_key"), "text")
    statement = (
        "SELECT name,"
        f" (SELECT 1 FROM {MESSAGES} WHERE state = 'queued' AND line = g.name ORDER BY due LIMIT 1),"
        f" (SELECT turn {rivals} ORDER BY turn LIMIT 1),"
        f" (SELECT turn {rivals} AND fairness_key = g.fairness_key ORDER BY turn DESC LIMIT 1)"
        f" FROM ({given_rows(sql.vendor, **texts, priority='integer')}) AS g"
    )
    given = to_json([{name: getattr(line, name) for name in (*texts, "priority")} for line in lines])
    found = {name: (bool(has), low, high) for name, has, low, high in sql.read(statement, given)}
    return [found[line.name] for line in lines]


def paused(sql: SQL) -> list[EngineKey]:
    """The keys that stand for paused queues and workflows."""
    return sql.select(EngineKey, "WHERE is_paused AND key LIKE %s", "%:%", only=("key",), later=True)


def lock_keys(sql: SQL, keys: list[str]) -> list[EngineKey]:
    return sql.select(EngineKey, "WHERE key IN %s ORDER BY key FOR UPDATE", keys, later=True)


def backlogs_of(sql: SQL, keys: Collection[str]) -> list[EngineBacklog]:
    return sql.select(EngineBacklog, "WHERE key IN %s", list(keys), later=True) if keys else []


def woken(sql: SQL, place: Place, now: float, scope: Scope, count: int) -> list[EngineBacklog]:
    """Backlogs that can move, by the priority of their first line. Empty ones go first, to be deleted."""
    where, values = _backlogs_at(place, scope)
    oldest = (
        f"SELECT id, key, lane, queue, wake_at FROM {BACKLOGS} WHERE {where} AND wake_at <= %s"
        f" ORDER BY wake_at LIMIT {COMPARED_BACKLOGS}"
    )
    order = f"({_TOP_PRIORITY}) DESC NULLS FIRST, wake_at"
    clauses = f"WHERE id IN (SELECT id FROM ({oldest}) b ORDER BY {order} LIMIT %s)"
    return sql.select(EngineBacklog, clauses, *values, now, count, later=True)


def emptied(sql: SQL, ids: list[str]) -> set[str]:
    """Those of the backlogs that have no line left."""
    statement = f"SELECT id FROM {BACKLOGS} b WHERE id IN %s AND ({_TOP_PRIORITY}) IS NULL"
    return {pk for (pk,) in sql.read(statement, ids)} if ids else set()


def delete_backlogs(sql: SQL, ids: set[str]) -> None:
    if ids:
        sql.execute(f"DELETE FROM {BACKLOGS} WHERE id IN %s", ids)


def _at(place: Place) -> tuple[str, list[Any]]:
    return ("lane = %s", [place.lane]) if place.queue is None else ("lane = %s AND queue = %s", [*place[:2]])


def _lines_at(place: Place, scope: Scope) -> tuple[str, list[Any]]:
    where, values = _at(place)
    in_scope, roots = _in_scope(scope)
    return f"held_by = %s AND {where}{in_scope and ' AND '}{in_scope}", [place.held_by, *values, *roots]


def _backlogs_at(place: Place, scope: Scope) -> tuple[str, list[Any]]:
    where, values = _at(place)
    in_scope, roots = _in_scope(scope)
    return where + (
        in_scope and f" AND key IN (SELECT held_by FROM {LINES} WHERE {in_scope})"
    ), values + roots


def _in_scope(scope: Scope) -> tuple[str, list[Any]]:
    in_scope, roots = within(scope)
    return in_scope and f"name IN (SELECT line FROM {MESSAGES} WHERE state = 'queued'{in_scope})", roots
