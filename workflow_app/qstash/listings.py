"""Reads QStash's listings. Any field may be missing."""

from typing import Any

from ..execution.listings import FailedAttempt, FailedRun, FlowKey, Json, RunLog, StepLog, moment, run_error
from ..protocol import headers as h
from ..protocol import values
from ..protocol.answers import Answer
from ..protocol.history import CALL, StepEntry, from_base64, read_step
from ..protocol.reports import RunState, StepState
from ..protocol.wire import joined_headers, listed_headers, read_answer

RUN_STATES = {
    "RUN_STARTED": RunState.RUNNING,
    "RUN_SUCCESS": RunState.SUCCEEDED,
    "RUN_FAILED": RunState.FAILED,
    "RUN_CANCELED": RunState.CANCELED,
}
STATE_NAMES = {state: name for name, state in RUN_STATES.items()} | {RunState.CONTINUED: "RUN_SUCCESS"}
STEP_STATES = {
    "STEP_SUCCESS": StepState.SUCCEEDED,
    "STEP_PROGRESS": StepState.RUNNING,
    "STEP_RETRY": StepState.RETRYING,
    "STEP_FAILED": StepState.FAILED,
    "STEP_CANCELED": StepState.CANCELED,
}


def read_log(item: Json) -> RunLog:
    start: Json = {}
    steps, attempts, groups = [], [], item.get("steps") or []
    for group in groups:
        for step in group.get("steps") or []:
            if group.get("type") == "next":
                attempts += read_attempts(step.get("errors") or [], step.get("state") == "STEP_FAILED")
            elif step.get("stepType") == "Initial":
                start = start or step
            else:
                steps.append(_read_step(step))
    state = RUN_STATES.get(item.get("workflowState", ""), RunState.RUNNING)
    failure, payload = item.get("failureFunction") or {}, start.get("out")
    last = _answer(failure.get("failStatus"), None, failure.get("failResponse"))
    return RunLog(
        run_id=item.get("workflowRunId", ""),
        url=item.get("workflowUrl", ""),
        created_at=moment(item.get("workflowRunCreatedAt")),
        labels=_labels(item),
        payload=values.decode(payload) if isinstance(payload, str) else payload,
        stored_payload=_stored(payload),
        stored_result=_stored(item.get("workflowRunResponse")),
        state=state,
        ended_at=moment(item.get("workflowRunCompletedAt")),
        result=values.decode(item.get("workflowRunResponse")),
        error=run_error(last, attempts) if state is RunState.FAILED else None,
        steps=steps,
        failed_attempts=attempts,
        parent_id=(item.get("invoker") or {}).get("workflowRunId"),
        first_message_id=str(start.get("messageId") or "") or None,
        awaits_delivery=any(group.get("type") == "next" for group in groups),
    )


def read_attempts(errors: list[Json], gave_up: bool) -> list[FailedAttempt]:
    """The engine stores a message's errors in this shape too."""
    attempts = []
    for error in errors:
        answer = _answer(error.get("status"), error.get("headers"), error.get("body") or error.get("error"))
        is_last = gave_up and error is errors[-1]
        at = moment(error.get("time"))
        attempts.append(FailedAttempt(answer.status, str(answer.error), answer.error.step, at, is_last))
    return attempts


def _read_step(item: Json) -> StepLog:
    entry = read_step({"stepName": "", "stepType": "", **item})
    entry = entry or StepEntry(0, item.get("stepName", ""), item.get("stepType", ""), 1)
    if entry.kind == CALL and item.get("callResponseStatus"):
        entry = entry._replace(out=_call_result(item))
    deadline = item.get("waitTimeoutDeadline")
    return StepLog.of(
        entry,
        STEP_STATES.get(item.get("state", ""), StepState.RUNNING),
        item.get("createdAt"),
        str(item.get("waitEventId") or ""),
        deadline if isinstance(deadline, int | float) else None,
    )


def _call_result(step: Json) -> str:
    """QStash logs a call's response in fields of its own. In a history it is the step's ``out``."""
    body = step.get("callResponseBody")
    text = "" if body is None else body if isinstance(body, str) else values.dumps(body)
    out = {
        "status": step["callResponseStatus"],
        "body": text.encode(errors="replace").decode("latin-1"),
        "header": listed_headers(step.get("callResponseHeaders")),
    }
    return values.dumps(out)


def read_failed(item: Json) -> FailedRun:
    # A body that is not UTF-8 comes in base64.
    body = from_base64(item.get("responseBodyBase64") or "") or item.get("responseBody")
    answer = _answer(item.get("responseStatus"), item.get("responseHeader"), body)
    return FailedRun(
        run_id=item.get("workflowRunId", ""),
        url=item.get("workflowUrl", ""),
        created_at=moment(item.get("workflowCreatedAt")),
        labels=_labels(item),
        payload=values.decode(item.get("body") or from_base64(item.get("bodyBase64") or "")),
        stored_payload=_stored(item.get("body")),
        dlq_id=item.get("dlqId", ""),
        status=answer.status,
        message=answer.error.message,
        step=answer.error.step,
    )


def read_flow_key(item: Json) -> FlowKey:
    return FlowKey(
        key=item.get("flowControlKey", ""),
        parallelism=item.get("parallelismMax") or 0,
        rate=item.get("rateMax") or 0,
        period=item.get("ratePeriod") or 1,
        running=item.get("parallelismCount") or 0,
        started_in_period=item.get("rateCount") or 0,
        backlog=item.get("waitListSize") or item.get("waitlistSize") or 0,
        period_start=item.get("ratePeriodStart") or 0,
        is_paused=bool(item.get("isPaused")),
        pinned=tuple(name for name in ("parallelism", "rate") if item.get(f"isPinned{name.title()}")),
    )


def _stored(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else values.dumps(value)


def _labels(item: Json) -> list[str]:
    return list(item.get("labels") or h.read_list(item.get("label")))


def _answer(status: int | None, headers: Any, body: str | bytes | None) -> Answer:
    data = body.encode(errors="replace") if isinstance(body, str) else body or b""
    return read_answer(status or 0, h.lowered(joined_headers(headers)), data)
