"""The engine's runs and keys, in the JSON in which QStash lists them."""

from collections.abc import Sequence

from ...execution.listings import FlowKey, Json
from ...models import EngineEntry, EngineMessage, EngineRun
from ...protocol import headers as h
from ...protocol.history import StepEntry
from ...protocol.messages import step_fields
from ...protocol.reports import RunState
from ...protocol.retries import DEFAULT_RETRIES
from ...protocol.wire import titled_headers
from ...qstash.listings import STATE_NAMES
from ..listings import StoredRun, StoredStep, text

State = EngineMessage.State


def write_log(stored: StoredRun) -> Json:
    run, parent = stored.run, stored.parent
    item = {
        **_identify(run),
        "workflowState": STATE_NAMES[RunState(run.state)],
        "workflowRunCreatedAt": run.created_ms,
    }
    if run.ended_at is not None:
        item["workflowRunCompletedAt"] = int(run.ended_at * 1000)
    if run.result:
        item["workflowRunResponse"] = run.result
    if parent:
        item["invoker"] = {
            "workflowRunId": parent.run_id,
            "workflowUrl": parent.url,
            "workflowRunCreatedAt": parent.created_ms,
        }
    if failure := run.failure:
        item["failureFunction"] = {
            **failure.get("callback", {}),
            "url": run.failure_callback.get("url", ""),
            "failStatus": failure["status"],
            "failHeaders": failure["header"],
            "failResponse": text(failure["body"]),
        }
    return {**item, "steps": _step_groups(stored)}


def write_failed(run: EngineRun, first: EngineEntry) -> Json:
    retries = run.settings.retries
    return {
        **_identify(run),
        "messageId": first.message_id,
        "workflowCreatedAt": run.created_ms,
        "createdAt": run.created_ms,
        "url": run.url,
        "method": "POST",
        "header": titled_headers({h.SDK_VERSION: h.PROTOCOL_VERSION, **run.headers}),
        "body": text(first.body),
        "maxRetries": DEFAULT_RETRIES if retries is None else retries,
        "responseStatus": run.failure["status"],
        "responseHeader": run.failure["header"],
        "responseBody": text(run.failure["body"]),
        "failureCallback": run.failure_callback.get("url", ""),
        "failureCallbackInfo": run.failure.get("callback", {}),
    }


def write_flow_key(key: FlowKey) -> Json:
    return {
        "flowControlKey": key.key,
        "waitListSize": key.backlog,
        "parallelismMax": key.parallelism,
        "parallelismCount": key.running,
        "rateMax": key.rate,
        "rateCount": key.started_in_period,
        "ratePeriod": key.period,
        "ratePeriodStart": key.period_start,
        "isPaused": key.is_paused,
        "isPinnedParallelism": "parallelism" in key.pinned,
        "isPinnedRate": "rate" in key.pinned,
    }


def _identify(run: EngineRun) -> Json:
    labels = h.read_list(run.labels)
    limits = next(iter(run.settings.flow_controls), None)
    return {
        "workflowRunId": run.run_id,
        "workflowUrl": run.url,
        **({"labels": labels, "label": labels[0]} if labels else {}),
        **({"flowControlKey": limits.key} if limits else {}),
        **({"dlqId": run.dlq_id} if run.dlq_id else {}),
    }


def _step_groups(stored: StoredRun) -> list[Json]:
    first = stored.entries[0]
    start = StoredStep(StepEntry(0, "init", "Initial", 1, text(first.body)), True, first)
    groups: list[Json] = []
    group_end = -1
    for step in (start, *stored.steps()):
        number, size = step.entry.number, step.entry.group_size
        if number > group_end:
            groups.append({"type": "parallel" if size > 1 else "sequential", "steps": []})
            group_end = number + size - 1
        groups[-1]["steps"].append(_write_step(step))
    if deliveries := stored.deliveries():
        groups.append({"type": "next", "steps": [_write_next(each, stored.entries) for each in deliveries]})
    return groups


def _write_step(step: StoredStep) -> Json:
    entry, is_done, row = step
    if isinstance(row, EngineMessage):
        item = {
            **row.details,
            "waitEventId": row.event_id,
            "waitTimeoutDeadline": int(row.due),
            "messageId": row.id,
        }
    else:
        fields = step_fields(entry.number, entry.name, entry.kind, entry.group_size)
        item = {**fields, "callType": row.call_type, "messageId": row.message_id}
    item.update(state="STEP_SUCCESS" if is_done else "STEP_PROGRESS", createdAt=int(row.created_at * 1000))
    if entry.out is not None:
        item["out"] = entry.out
    if entry.timed_out:
        item["waitTimeout"] = True
    return item


def _write_next(message: EngineMessage, rows: Sequence[EngineEntry]) -> Json:
    if not message.errors:
        state = "STEP_PROGRESS"
    else:
        state = "STEP_FAILED" if message.state == State.PARKED else "STEP_RETRY"
    message_id = rows[min(message.position, len(rows) - 1)].message_id
    return {"messageId": message_id, "state": state, "retries": message.retried, "errors": message.errors}
