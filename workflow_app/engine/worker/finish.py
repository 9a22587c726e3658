"""Ends a batch of runs whose last steps went well.

Such a run needs nothing read back and nothing reconciled, so on PostgreSQL its end and all its records are
made from the batch, in one statement. If any run turns out to be otherwise, that changes nothing, and the
dispatcher settles the batch in a transaction.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

from ...conf import conf
from ...host.sql import SQL, given_rows, to_json
from ...models import (
    Delivery,
    EngineEntry,
    EngineEvent,
    EngineMessage,
    EngineRun,
    RunStep,
    StepConfigDecision,
    WorkflowRun,
)
from ...protocol import headers as h
from ...protocol import values
from ...protocol.commands import Care, EndRun, SaveStep
from ...protocol.decision import Decision, describe
from ...protocol.history import RUN, STEP, Entry, to_base64
from ...protocol.reports import DeliveryReport, Report, RunEnded, RunState, StepState
from ...protocol.results import is_failure
from ...protocol.settings import StepSettings
from ...protocol.wire import kept_headers
from ..runs import intake
from ..store import lines as queries
from ..store.formats import new_id
from .delivery import Delivered

RUNS, ENTRIES, MESSAGES, EVENTS, RECORDS, STEPS, DELIVERIES, DECISIONS = (
    model._meta.db_table
    for model in (
        *(EngineRun, EngineEntry, EngineMessage, EngineEvent),
        *(WorkflowRun, RunStep, Delivery, StepConfigDecision),
    )
)

_RUNS = given_rows(
    "postgresql",
    **dict.fromkeys(
        ("pk", "who", "message", "held", "entry_id", "body", "ending", "tries", "name", "own"), "text"
    ),
    **dict.fromkeys(("place", "bytes", "steps", "first_length", "first_step"), "integer"),
    created="bigint",
    began="float8",
)
_REPORTS = given_rows(
    "postgresql",
    **dict.fromkeys(("pk", "message", "name", "headers", "out", "key"), "text"),
    **dict.fromkeys(("length", "number", "decision"), "integer"),
    **dict.fromkeys(("queued", "asked", "began", "ended"), "float8"),
)
_DECISIONS = given_rows(
    "postgresql",
    **dict.fromkeys(("wanted", "effective", "differing", "action", "route"), "text"),
    decision="integer",
    marker="boolean",
)

# The run is as its thread saw it, the lease holds, and the run has nothing else that its end must clear away.
_IS_READY = f"""
    (SELECT state = 'running' AND care < {Care.STOPPING:d} AND entry_count = place
        FROM {RUNS} WHERE id = pk FOR UPDATE SKIP LOCKED)
    AND (SELECT lease = held FROM {MESSAGES} WHERE id = message FOR UPDATE SKIP LOCKED)
    AND (SELECT 1 FROM {MESSAGES} WHERE run = pk AND id <> message LIMIT 1) IS NULL
    AND (SELECT 1 FROM {EVENTS} WHERE owner = who LIMIT 1) IS NULL"""
# Its record has all that came before these reports.
_RECORD = f"""
    SELECT id FROM {RECORDS} WHERE run_id = name AND created_ms = created
    AND entry_count >= first_length - 1 AND open_step_count <= 1
    AND step_count - open_step_count = first_step - 1 AND ended_at IS NULL FOR UPDATE SKIP LOCKED"""
_END_RUNS = f"""
    WITH batch AS ({_RUNS}), moment AS (SELECT %s::float8 AS at),
    checked AS MATERIALIZED (
        SELECT *, CASE WHEN {_IS_READY} THEN CASE WHEN %s THEN ({_RECORD}) ELSE 0 END END AS record FROM batch
    ),
    ready AS (
        SELECT * FROM checked WHERE NOT EXISTS (SELECT 1 FROM checked WHERE record IS NULL)
        AND (SELECT 1 FROM {queries.BACKLOGS} WHERE key IN %s LIMIT 1) IS NULL
    ),
    entries AS (
        INSERT INTO {ENTRIES} (run, position, message_id, call_type, body, created_at)
        SELECT pk, place, entry_id, '{STEP}', body, at FROM ready, moment
    ),
    runs AS (
        UPDATE {RUNS} SET (state, ended_at, result, attempts, entry_count, size) = (
            SELECT 'succeeded', at, ending, COALESCE(tries, attempts), place + 1, size + bytes
            FROM ready, moment WHERE pk = id
        ) WHERE id = ANY(ARRAY(SELECT pk FROM ready))
    ),
    messages AS (DELETE FROM {MESSAGES} WHERE id = ANY(ARRAY(SELECT message FROM ready)))"""
_WRITE_RECORDS = f"""
    reports AS (
        SELECT report.*, record FROM ({_REPORTS}) AS report JOIN ready USING (pk) ORDER BY record, length
    ),
    records AS (
        UPDATE {RECORDS} SET (state, result_json, headers, started_at, ended_at, entry_count, step_count) = (
            SELECT 'succeeded', ending, own, LEAST(started_at, to_timestamp(began)), to_timestamp(at), place,
            steps FROM ready, moment WHERE record = id
        ), (due_at, flow_key, current_step, error, stall, open_step_count) = (NULL, '', '', '', '', 0)
        WHERE id = ANY(ARRAY(SELECT record FROM ready))
    ),
    steps AS (
        INSERT INTO {STEPS} (run_id, number, name, kind, group_size, in_race, state, subject, flow_key,
            output_json, attempts, queued_at, due_at, started_at, ended_at)
        SELECT record, number, name, '{RUN}', 1, FALSE, 'succeeded', '', key, out, 1,
            COALESCE(
                to_timestamp(queued),
                LEAST((SELECT due_at FROM {RECORDS} WHERE id = record), to_timestamp(began))
            ),
            to_timestamp(asked), to_timestamp(began), to_timestamp(ended)
        FROM reports WHERE out IS NOT NULL
        ON CONFLICT (run_id, number)
        DO UPDATE SET (name, state, output_json, attempts, started_at, ended_at) = (
            excluded.name, 'succeeded', excluded.output_json, 1,
            LEAST({STEPS}.started_at, excluded.started_at), excluded.ended_at
        )
    ),
    deliveries AS (
        INSERT INTO {DELIVERIES} (run_id, kind, message_id, retried, history_length, headers, body,
            step_number, step_name, status, outcome, error, stack, warnings, started_at, ended_at)
        SELECT record, 'delivery', message, 0, length, headers, '', number, name, 200,
            CASE WHEN out IS NULL THEN 'settings-requested' ELSE 'step-published' END, '', '', '',
            to_timestamp(began), to_timestamp(ended)
        FROM reports RETURNING id, message_id AS message
    ),
    decisions AS (
        INSERT INTO {DECISIONS} (run_id, delivery_id, step_number, step_name, wanted, effective, marker,
            differing, action, route)
        SELECT record, id, number, name, wanted, effective, marker, differing, action, route
        FROM reports JOIN ({_DECISIONS}) AS decided USING (decision) JOIN deliveries USING (message)
        ORDER BY id
    )"""
_ANSWER = "SELECT EXISTS (SELECT 1 FROM ready)"


def can_finish(attempt: Delivered, limit: intake.GrowthLimit) -> bool:
    claim, commands = attempt.claim, attempt.commands
    if not (commands and len(commands) == 2 and attempt.report and attempt.answer.ok):
        return False
    run, (result, ending) = claim.run, commands
    if not (isinstance(result, SaveStep) and isinstance(ending, EndRun)):
        return False
    if run.parent or run.deadline or run.expires or run.exclusive_key:
        return False
    reports = _reports(attempt)
    # Any other kind of step is closed in the records by the delivery of its result.
    before = (history := reports[0].request.history) and history.own_step
    return (
        (not before or (before.kind, before.group_size) == (RUN, 1))
        and all(map(_is_plain, reports))
        and not limit.outgrown(claim.history.length + 1, run.size + len(result.body) * 4 // 3)
    )


def _reports(attempt: Delivered) -> list[DeliveryReport]:
    return [each for each in (*attempt.claim.unrecorded, attempt.report) if isinstance(each, DeliveryReport)]


def _is_plain(report: DeliveryReport) -> bool:
    """A single step succeeded at its first attempt, or asked for its settings."""
    if report.warnings or report.request.attempt > 1:
        return False
    step = report.step
    return step is not None and step.kind == RUN and not step.subject and not is_failure(step.out)


def finish(sql: SQL, attempts: Sequence[Delivered], now: float, key: str) -> tuple[list[Any], list[Report]]:
    """Add the statement. Once it is sent, the first list says whether the reports have become true.

    It locks ``key``, whose backlog the caller sees to. The runs' other keys must have none.
    """
    runs, rows, reports, keys = [], list[dict[str, Any]](), list[Report](), set[str]()
    decisions: dict[Decision, int] = {}
    for attempt in attempts:
        claim, run = attempt.claim, attempt.claim.run
        result, ending = cast(tuple[SaveStep, EndRun], attempt.commands)
        own = _reports(attempt)
        last, first_length = own[-1], claim.history.length - len(own) + 1
        entry, text = (
            Entry(new_id("msg_"), to_base64(result.body), STEP),
            values.storable(ending.result.decode()),
        )
        runs.append(
            {
                "pk": run.id,
                "who": run.identity,
                "message": claim.message.id,
                "held": claim.message.lease,
                "entry_id": entry.message_id,
                "body": entry.body,
                "ending": text,
                "tries": json.dumps(tries) if (tries := own[0].request.attempts) else None,
                "name": run.run_id,
                "own": json.dumps(h.redact_headers(h.users_own(last.request.headers))),
                "place": claim.history.length,
                "bytes": entry.size,
                "steps": last.step.number if last.step else 0,
                "first_length": first_length,
                "first_step": own[0].step.number if own[0].step else 0,
                "created": run.created_ms,
                "began": own[0].started_at,
            }
        )
        keys.update(claim.message.settings.flow_keys)
        rows += _describe(run.id, own, first_length, decisions) if conf.RECORD else ()
        reports += [*own, RunEnded(run.address, now, RunState.SUCCEEDED, text, "", last.request)]
    if key or keys:
        # Under their locks, the next statement sees any line that they hold back.
        queries.lock_keys(sql, sorted({key, *keys}))
    given = (to_json(runs), now, conf.RECORD, keys - {key})
    if not conf.RECORD:
        return sql.read(f"{_END_RUNS} {_ANSWER}", *given, later=True), reports
    decided = to_json(
        [{**_describe_decision(each), "decision": number} for each, number in decisions.items()]
    )
    return sql.read(_WITH_RECORDS, *given, to_json(rows), decided, later=True), reports


_WITH_RECORDS = f"{_END_RUNS}, {_WRITE_RECORDS} {_ANSWER}"


def _describe(
    run_pk: str, reports: list[DeliveryReport], first_length: int, decisions: dict[Decision, int]
) -> list[dict[str, Any]]:
    rows, queued, asked = [], None, None
    for length, report in enumerate(reports, first_length):
        request, step = report.request, report.step
        assert step
        row = {
            "pk": run_pk,
            "message": request.message_id,
            "name": values.storable(step.name),
            "headers": _headers(request.configuration, request.marker, request.run.invoke_count),
            "key": step.flow_key,
            "length": length,
            "number": step.number,
            "queued": queued,
            "asked": asked,
            "began": report.started_at,
            "ended": report.ended_at,
        }
        if step.state is StepState.SUCCEEDED:
            row["out"], queued, asked = step.out or "", report.ended_at, None
        else:
            asked = report.ended_at
        if report.decision:
            row["decision"] = decisions.setdefault(report.decision, len(decisions))
        rows.append(row)
    return rows


@lru_cache(maxsize=1024)
def _headers(settings: StepSettings, marker: bool, depth: int) -> str:
    return json.dumps(kept_headers(settings, marker, depth, None))


def _describe_decision(decision: Decision) -> dict[str, Any]:
    described = describe(decision)
    return {**described, **{name: json.dumps(described[name]) for name in ("wanted", "effective")}}
