"""The two ways in which reports reach their listeners: with their transaction, and after it."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.dispatch import Signal

from ..codecs import chain, texts
from ..host.targets import is_task
from ..protocol.callbacks import Callback
from ..protocol.history import CONTINUED, RUN
from ..protocol.requests import Kind
from ..protocol.results import is_failure
from ..signals import run_ended, run_started, run_warning, step_ended
from .log import log_delivery
from .reports import DeliveryReport, Report, RunEnded, RunQueued, RunState, StepState

# On the engine it is sent inside the transaction that makes the reports true.
reported = Signal()
# Sent in its place for runs with new ids, whose rows join the statements that ``sql`` is gathering
queued = Signal()
# The task backend's own. A receiver of the public signals would cost every step of every workflow.
task_ended = Signal()


def record(reports: Sequence[Report]) -> None:
    if reports:
        reported.send_robust(None, reports=reports)


def announce(reports: Sequence[Report]) -> None:
    """Log the reports and send the public signals. Call it once they are committed."""
    send(log(reports))


def log(reports: Sequence[Report]) -> Sequence[Report]:
    """Returns those that have receivers."""
    for report in reports:
        if isinstance(report, DeliveryReport) and (report.warnings or not report.answer.ok):
            log_delivery(report)
    if has_receivers():
        return reports
    return [report for report in reports if isinstance(report, RunEnded) and is_task(report.run.url)]


def send(reports: Sequence[Report]) -> None:
    for report in reports:
        if isinstance(report, RunEnded) and is_task(report.run.url):
            task_ended.send_robust(None, ending=report)
    for report in reports if has_receivers() else ():
        for signal, arguments in _signals(report):
            signal.send_robust(None, **arguments)


def has_receivers() -> bool:
    return bool(run_started.receivers or run_ended.receivers or step_ended.receivers or run_warning.receivers)


def _step(
    name: str, kind: str, state: StepState, attempt: int | None = None, duration: float | None = None
) -> dict[str, Any]:
    return {"step": name, "kind": kind, "state": state.value, "attempt": attempt, "duration": duration}


def _signals(report: Report) -> Iterator[tuple[Signal, dict[str, Any]]]:
    if isinstance(report, RunEnded) and report.state is not RunState.CONTINUED:
        result = chain.show(report.result, "result")
        ending = {"state": report.state.value, "result": result, "error": texts.reveal(report.error)}
        yield run_ended, {"run_id": report.run.run_id, "url": report.run.url, **ending}
    elif isinstance(report, RunQueued) and report.is_under_way:
        yield run_started, {"run_id": report.run.run_id, "url": report.run.url}
    elif isinstance(report, DeliveryReport):
        request = report.request
        run = {"run_id": request.run.run_id, "url": request.url}
        is_first_attempt = request.kind is Kind.DELIVERY and not request.retried
        history = request.history
        if is_first_attempt and history and history.length == 1 and history.first.call_type != CONTINUED:
            yield run_started, run
        own = history.own_step if history and not history.is_repeat else None
        # A step has ended once its result is delivered, but a function's end is known a delivery sooner.
        if is_first_attempt and own and not own.is_plan and own.kind != RUN:
            yield step_ended, {**run, **_step(own.name, own.kind, StepState.SUCCEEDED)}
        step = report.step
        if step and step.kind == RUN and step.state in (StepState.SUCCEEDED, StepState.FAILED):
            state = StepState.FAILED if is_failure(step.out) else step.state
            yield step_ended, {**run, **_step(step.name, RUN, state, request.retried + 1, step.duration)}
        if report.exhausted:
            retried = Callback.parse(request.body).retried  # a broker may leave it out
            attempt = retried + 1 if retried else None
            yield step_ended, {**run, **_step(report.exhausted, RUN, StepState.FAILED, attempt)}
        for warning in report.warnings:
            name = step.name if step else None
            yield run_warning, {**run, "step": name, "message": warning, "decision": report.decision}
