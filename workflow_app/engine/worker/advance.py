"""Commits a step's result, and leases the run's next delivery to the thread that has it.

That is all that settling the attempt and claiming the next message come to, as long as the run goes straight
on and nothing waits for what it holds. The message's row is used again. Any other attempt is left unchanged,
and is settled once its workflow has unwound.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...conf import conf
from ...host.sql import SQL, build, given_rows, to_json
from ...models import EngineBacklog, EngineEntry, EngineKey, EngineMessage, EngineRun
from ...models.base import write_settings
from ...protocol.commands import Care, RequestSettings, SaveStep
from ...protocol.history import STEP, STEP_CONFIG, Entry, to_base64
from ..queue import limits
from ..queue.claims import Claim, note_margins
from ..runs import intake
from ..store.formats import new_id
from ..store.transaction import Transaction, begin
from .delivery import Delivered

# Seconds for which a run keeps its thread: while every thread is busy, and while some are free
TURN, LONG_TURN = 0.25, 5.0

RUNS, ENTRIES, MESSAGES, KEYS, BACKLOGS = (
    model._meta.db_table for model in (EngineRun, EngineEntry, EngineMessage, EngineKey, EngineBacklog)
)

_BATCH = {
    **dict.fromkeys(("message", "last_lease", "run", "queue_key", "workflow_key"), "text"),
    **dict.fromkeys(("entry_id", "call_type", "body", "next_lease", "next_settings", "first_key"), "text"),
    "place": "integer",
    "bytes": "integer",
    "has_marker": "boolean",
    "keeps_slots": "boolean",
}
# A key whose slots cannot be kept without its lock: others wait for it, or its limits are not the step's.
_CONTESTED = f"""
    SELECT 1 FROM kept WHERE (
        SELECT parallelism = slots AND rate = 0 AND pinned_parallelism IS NULL AND pinned_rate IS NULL
        AND NOT is_paused FROM {KEYS} WHERE key = name
    ) IS NOT TRUE OR (SELECT 1 FROM {BACKLOGS} WHERE key = name LIMIT 1) IS NOT NULL"""
# The run may go on and has not grown meanwhile, the lease holds, and nothing is paused.
_READY = f"""
    SELECT * FROM batch WHERE NOT (keeps_slots AND EXISTS ({_CONTESTED})) AND (
        SELECT state = 'running' AND care < {Care.STOPPING:d} AND COALESCE(deadline > %s, TRUE)
        AND is_paused IS NOT TRUE AND entry_count = place FROM {RUNS} WHERE id = run FOR UPDATE SKIP LOCKED
    ) AND (SELECT lease = last_lease AND due > %s FROM {MESSAGES} WHERE id = message FOR UPDATE SKIP LOCKED)
    AND (SELECT 1 FROM {KEYS} WHERE is_paused AND key IN (queue_key, workflow_key) LIMIT 1) IS NULL"""
_ADD_ENTRIES = f"""
    INSERT INTO {ENTRIES} (run, position, message_id, call_type, body, created_at)
    SELECT run, place, entry_id, call_type, body, %s FROM ready"""
_GROW_RUNS = f"""
    UPDATE {RUNS} SET (entry_count, size) = (SELECT place + 1, size + bytes FROM ready WHERE run = id)"""
_RENEW_MESSAGES = f"""
    UPDATE {MESSAGES} SET (position, lease, settings, marker, flow_key) = (
        SELECT place, next_lease, next_settings, has_marker, first_key FROM ready WHERE message = id
    ), created_at = %s, retried = 0, errors = '[]', handed_back_at = NULL"""


def _given(vendor: str) -> str:
    kept = given_rows(vendor, name="text", slots="integer")
    return f"WITH batch AS ({given_rows(vendor, **_BATCH)}), kept AS ({kept})"


_ON_POSTGRESQL = f"""{_given("postgresql")}, ready AS ({_READY}), entries AS ({_ADD_ENTRIES}),
    runs AS ({_GROW_RUNS} WHERE id = ANY(ARRAY(SELECT run FROM ready))),
    messages AS ({_RENEW_MESSAGES} WHERE id = ANY(ARRAY(SELECT message FROM ready)))
    SELECT next_lease FROM ready"""
_READY_ON_SQLITE = f"{_given('sqlite')} SELECT next_lease FROM ({_READY})"
_WITH_READY = f"WITH ready AS ({given_rows('sqlite', **_BATCH)})"


class Advancer:
    def __init__(self, worker_id: str) -> None:
        self._worker_id = worker_id
        # The keys that held others back when they were last seen, and when that was
        self._crowded: set[str] = set()
        self._crowded_at = -math.inf

    def advance(self, attempts: Sequence[Delivered], now: float, turn: float) -> dict[Claim, Claim]:
        """For the claim of each attempt that may go on, the next."""
        if now - self._crowded_at > TURN:
            self._crowded = set()
        follow: dict[Claim, Claim] = {}
        limit = intake.GrowthLimit()
        for attempt in attempts:
            if attempt.claim.turn_began >= now - turn and (claim := self._following(attempt, limit, now)):
                follow[attempt.claim] = claim
        done: dict[Claim, Claim] = {}
        if follow and all(map(_needs_no_lock, follow.items())):
            # PostgreSQL then needs one round trip, and no transaction around it.
            if (sql := SQL()).alone():
                done = _write(sql, follow, now, is_locked=False)
            else:
                with begin(waits=False) as transaction:
                    done = _write(transaction.sql, follow, now, is_locked=False)
            follow = {old: new for old, new in follow.items() if old not in done and new.message.flow_key}
        if follow:
            with begin(waits=False) as transaction, transaction.sql.together():
                follow = self._admit(transaction, follow)
                done |= _write(transaction.sql, follow, transaction.now, is_locked=True) if follow else {}
        return done

    def _following(self, attempt: Delivered, limit: intake.GrowthLimit, now: float) -> Claim | None:
        """The claim that its one command leads to, unless that has to go through the queue."""
        claim, commands = attempt.claim, attempt.commands or []
        if len(commands) != 1 or not isinstance(command := commands[0], SaveStep | RequestSettings):
            return None
        last, run, is_result = claim.message, claim.run, isinstance(command, SaveStep)
        settings = command.settings.over(run.settings)
        if (
            last.lane == EngineMessage.Lane.SUSPECTS
            or command.timing
            # A later request for settings may repeat an earlier one.
            or not (is_result or last.position == 0)
            or (last.settings.queue, last.settings.priority) != (settings.queue, settings.priority)
            or (self._crowded and self._crowded.intersection([*last.settings.flow_keys, *settings.flow_keys]))
            or limit.outgrown(last.position + 2, run.size + len(command.body) * 4 // 3)
        ):
            return None
        entry = Entry(new_id("msg_"), to_base64(command.body), STEP if is_result else STEP_CONFIG)
        renewed = {
            "position": last.position + 1,
            "settings": settings,
            "marker": bool(command.settings),
            "flow_key": settings.flow_key or None,
            "created_at": now,
            # A new lease, so that the old attempt counts for nothing if the commit's answer is lost
            "lease": new_id(self._worker_id),
            "retried": 0,
            "errors": [],
            "handed_back_at": None,
        }
        message = build(EngineMessage, **{**vars(last), **renewed})
        return Claim(message, run, claim.history.plus([entry]), now, claim.turn_began, claim.pause_keys)

    def _admit(self, transaction: Transaction, follow: Mapping[Claim, Claim]) -> dict[Claim, Claim]:
        """Those whose next step has room under its keys, and passes nobody that waits for one."""
        keys = {
            old: (old.message.settings.flow_keys, new.message.settings.flow_keys)
            for old, new in follow.items()
        }
        names = {key for held, wanted in keys.values() for key in (*held, *wanted)}
        gates = limits.open_gates(transaction, names)
        # A key without a gate was pruned this instant.
        if crowded := {name for name in names if name not in gates or gates[name].backlogs}:
            self._crowded, self._crowded_at = crowded, transaction.now
        admitted = {}
        for old, (held, wanted) in keys.items():
            if crowded.isdisjoint([*held, *wanted]):
                limits.configure(gates, follow[old].message)
                if limits.exchange([gates[key] for key in held], [gates[key] for key in wanted]):
                    admitted[old] = follow[old]
                    follow[old].claimed_at = transaction.now
        limits.close_gates(transaction, gates)
        note_margins(transaction, admitted.values())
        return admitted


def _needs_no_lock(claims: tuple[Claim, Claim]) -> bool:
    """A step that keeps its keys keeps its slots. A rate has to count each start."""
    held, wanted = claims[0].message.settings, claims[1].message.settings
    if not (held.flow_control or wanted.flow_control):
        return True
    is_same = held is wanted or held.flow_control == wanted.flow_control
    return is_same and not any(each.rate for each in wanted.flow_controls)


def _write(sql: SQL, follow: Mapping[Claim, Claim], now: float, *, is_locked: bool) -> dict[Claim, Claim]:
    """Move on those that are ready, and return them. On PostgreSQL it is a single statement."""
    rows: list[dict[str, Any]] = []
    kept = {}
    for old, new in follow.items():
        message, entry = new.message, new.history.own
        keeps_slots = message.flow_key is not None and not is_locked
        for each in message.settings.flow_controls if keeps_slots else ():
            kept[each.key, each.parallelism] = {"name": each.key, "slots": each.parallelism}
        rows.append(
            {
                "message": message.id,
                "last_lease": old.message.lease,
                "run": message.run,
                "queue_key": new.pause_keys[0],
                "workflow_key": new.pause_keys[1],
                "entry_id": entry.message_id,
                "call_type": entry.call_type,
                "body": entry.body,
                "next_lease": message.lease,
                "next_settings": write_settings(message.settings),
                "first_key": message.flow_key,
                "place": message.position,
                "bytes": entry.size,
                "has_marker": message.marker,
                "keeps_slots": keeps_slots,
            }
        )
    # A step must not begin on a lease that another worker is about to take over.
    given = (to_json(rows), to_json(list(kept.values())) if kept else "[]", now, now + conf.LEASE / 2)
    if sql.vendor == "postgresql":
        leases = {lease for (lease,) in sql.read(_ON_POSTGRESQL, *given, now, now)}
    elif leases := {lease for (lease,) in sql.read(_READY_ON_SQLITE, *given)}:
        ready = (
            given[0] if len(leases) == len(rows) else to_json([x for x in rows if x["next_lease"] in leases])
        )
        sql.execute(_WITH_READY + _ADD_ENTRIES, ready, now)
        sql.execute(f"{_WITH_READY}{_GROW_RUNS} WHERE id IN (SELECT run FROM ready)", ready)
        sql.execute(f"{_WITH_READY}{_RENEW_MESSAGES} WHERE id IN (SELECT message FROM ready)", ready, now)
    done = {}
    for (old, new), row in zip(follow.items(), rows, strict=True):
        if row["next_lease"] in leases:
            new.run.entry_count, new.run.size = row["place"] + 1, new.run.size + row["bytes"]
            done[old] = new
    return done
