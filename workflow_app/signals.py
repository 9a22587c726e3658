"""Signals, and the two ways in which reports reach their listeners.

A receiver's exception is logged and never changes a run. See docs/reference.md for the arguments.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from django.dispatch import Signal

from .protocol.history import RUN
from .protocol.requests import Kind
from .protocol.results import is_failure
from .protocol.values import decode, printable
from .reports import DeliveryReport, Report, RunEnded, StepState

logger = logging.getLogger("workflow_app")

run_started = Signal()
run_ended = Signal()
step_ended = Signal()
run_warning = Signal()

# Internal. On the engine it is sent inside the transaction that makes the reports true.
reported = Signal()


def record(reports: Sequence[Report]) -> None:
    if reports:
        reported.send_robust(None, reports=reports)


def announce(reports: Sequence[Report]) -> None:
    """Log the reports and send the public signals. Call it once they are committed."""
    for report in reports:
        if isinstance(report, DeliveryReport):
            _log(report)
    if has_receivers():
        for report in reports:
            for signal, arguments in _signals(report):
                signal.send_robust(None, **arguments)


def has_receivers() -> bool:
    return any(signal.receivers for signal in (run_started, run_ended, step_ended, run_warning))


def _log(report: DeliveryReport) -> None:
    request = report.request
    for warning in report.warnings:
        logger.warning("Run %s: %s", request.run.run_id, printable(warning))
    if not report.answer.ok:
        error = report.answer.error
        place = "on_failure" if request.kind is Kind.FAILURE_CALLBACK else "its delivery"
        logger.error(
            "Run %s: attempt %d of %s failed with status %d: %s",
            printable(request.run.run_id or request.url),
            request.retried + 1,
            printable(f"step {error.step!r}") if error.step else place,
            report.answer.status,
            printable(error)[:1000],
            extra={"run_id": request.run.run_id, "step": error.step, "exception": report.exception},
        )


def _signals(report: Report) -> Iterator[tuple[Signal, dict[str, Any]]]:
    if isinstance(report, RunEnded):
        ending = {"state": report.state.value, "result": decode(report.result), "error": report.error}
        yield run_ended, {"run_id": report.run.run_id, "url": report.run.url, **ending}
    elif isinstance(report, DeliveryReport):
        request = report.request
        run = {"run_id": request.run.run_id, "url": request.url}
        is_first_attempt = request.kind is Kind.DELIVERY and not request.retried
        if is_first_attempt and request.history and request.history.length == 1:
            yield run_started, run
        own = request.history.own_step if request.history and not request.history.is_repeat else None
        # A step has ended once its result is delivered, but a function's end is known a delivery sooner.
        if is_first_attempt and own and not own.is_plan and own.kind != RUN:
            yield step_ended, {**run, "step": own.name, "kind": own.kind, "state": "succeeded"}
        step = report.step
        if step and step.kind == RUN and step.state in (StepState.SUCCEEDED, StepState.FAILED):
            state = StepState.FAILED if is_failure(step.out) else step.state
            yield step_ended, {**run, "step": step.name, "kind": step.kind, "state": state.value}
        for warning in report.warnings:
            name = step.name if step else None
            yield run_warning, {**run, "step": name, "message": warning, "decision": report.decision}
