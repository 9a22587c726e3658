"""Makes a report's rows: the delivery, its decision, its entries and a step's output."""

import sys
from collections.abc import Callable
from typing import Any

from ..codecs import chain
from ..exceptions import InvalidValue
from ..host.sql import build
from ..models import Delivery, RecordedEntry, StepConfigDecision, WorkflowRun
from ..models.records import to_datetime
from ..protocol import values, wire
from ..protocol.decision import Decision, describe
from ..protocol.history import CALL, INVOKE, MAP, WAIT, WAIT_FOR_WEBHOOK, History, StepEntry, from_base64
from ..protocol.reports import DeliveryReport, StepReport
from ..protocol.requests import Kind
from ..protocol.results import count_children, read_request
from ..protocol.values import storable
from .redaction import redact_callback, redact_entry, redact_step


def delivery_row(run: WorkflowRun, report: DeliveryReport, step: StepReport | None) -> Delivery:
    request, answer, kind = report.request, report.answer, report.request.kind
    row = build(
        Delivery,
        run_id=run.id,
        kind=kind.value,
        message_id=storable(request.message_id)[:255],
        retried=min(request.attempt - 1, 2**31 - 1),
        history_length=request.history.length if request.history and kind is Kind.DELIVERY else 0,
        headers=wire.kept_headers(
            request.configuration, request.marker, request.run.invoke_count, request.step
        ),
        step_number=step.number if step else None,
        step_name=storable(step.name) if step else "",
        status=answer.status,
        warnings=storable("\n".join(map(values.printable, report.warnings))) if report.warnings else "",
        started_at=to_datetime(report.started_at),
        ended_at=to_datetime(report.ended_at),
    )
    if kind in (Kind.CALL_RESULT, Kind.FAILURE_CALLBACK):
        body = chain.opened(request.body.decode(errors="replace")).encode()
        row.body = chain.wrap(redact_callback(body).encode(), None).decode()
    if not answer.ok:
        row.error, row.stack = storable(str(answer.error)), storable(answer.error.stack)
    else:
        row.outcome, row.stack = storable(answer.outcome)[:32], step.stack if step else ""
    return row


def decision_row(delivery: Delivery, decision: Decision) -> StepConfigDecision:
    step = {"step_number": delivery.step_number or 0, "step_name": delivery.step_name}
    return build(
        StepConfigDecision, run_id=delivery.run_id, delivery_id=delivery.id, **step, **describe(decision)
    )


def entry_rows(run: WorkflowRun, history: History) -> list[RecordedEntry]:
    """The entries that the run's records lack."""
    steps = {step.position: step for step in history.steps(run.entry_count)}
    rows = []
    for position, entry in enumerate(history.entries(run.entry_count), run.entry_count):
        message_id, body, call_type = redact_entry(entry, steps.get(position))
        rows.append(
            build(
                RecordedEntry,
                run_id=run.id,
                position=position,
                message_id=message_id[:255],
                call_type=call_type[:32],
                body=body,
            )
        )
    return rows


def step_output(step: StepEntry) -> str:
    """A step's result as JSON that a person can read, without the wire's encodings."""
    if step.kind in (WAIT, WAIT_FOR_WEBHOOK) and step.timed_out:
        return values.dumps({"timeout": True})
    if step.kind == MAP:  # each child's record has its result
        return values.dumps(count_children(values.decode(step.out)))
    out = redact_step(step).out or ""
    if step.kind in (WAIT, WAIT_FOR_WEBHOOK) and chain.is_envelope(data := from_base64(out)):
        return data.decode()
    if step.kind == WAIT or (step.kind == WAIT_FOR_WEBHOOK and not read_request(from_base64(out))):
        return values.dumps({"event_data": _readable(from_base64(out))})
    fields = (
        values.decode(from_base64(out) if step.kind == WAIT_FOR_WEBHOOK else out)
        if step.kind in _WRAPPED
        else None
    )
    if not isinstance(fields, dict) or not isinstance(body := fields.get("body"), str):
        return storable(out)
    return values.dumps({**fields, "body": _readable(_WRAPPED[step.kind](body))})


def _readable(data: bytes) -> Any:
    value = values.decode(data)
    if isinstance(value, bytes):
        return f"({len(value):,} bytes)"
    try:
        values.encode(value, "It", sys.maxsize)
    except InvalidValue:  # it is nested too deeply
        return data.decode()
    return value


# How each kind of result that wraps a body spells its bytes
_WRAPPED: dict[str, Callable[[str], bytes]] = {
    CALL: lambda body: body.encode("latin-1", errors="replace"),
    INVOKE: lambda body: body.encode(errors="replace"),
    WAIT_FOR_WEBHOOK: from_base64,
}
