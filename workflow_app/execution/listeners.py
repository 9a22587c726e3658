"""The two ways in which reports reach their listeners: with their transaction, and after it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any

from django.dispatch import Signal

from ..codecs import chain, encryption
from ..codecs.encryption import reveal
from ..exceptions import DivergenceError, WorkflowError
from ..host import clock
from ..host.database import NotAttempted
from ..host.targets import is_task, workflow_name
from ..middleware import installed
from ..protocol import answers, errors
from ..protocol.durations import spell
from ..protocol.history import CONTINUED, RUN
from ..protocol.messages import RunAddress
from ..protocol.reports import DeliveryReport, Report, RunEnded, RunQueued, RunState, StepState
from ..protocol.requests import Kind, Request
from ..protocol.results import is_failure
from ..protocol.retries import retry_delay
from ..protocol.values import printable
from ..protocol.wire import Callback
from ..signals import run_ended, run_started, run_warning, step_ended

# On the engine it is sent inside the transaction that makes the reports true.
reported = Signal()
# Sent in its place for runs with new ids, whose rows join the statements that ``sql`` is gathering
queued = Signal()
# The task backend's own. A receiver of the public signals would cost every step of every workflow.
task_ended = Signal()


logger = logging.getLogger("workflow_app")

MAX_ERROR_LENGTH = 1000


def record(reports: Sequence[Report]) -> None:
    if reports:
        reported.send_robust(None, reports=reports)


def announce(reports: Sequence[Report]) -> None:
    """Log the reports and send the public signals. Call it once they are committed."""
    send(log(reports))


def log(reports: Sequence[Report]) -> Sequence[Report]:
    """Returns those that have receivers."""
    tells_success = logger.isEnabledFor(logging.INFO)
    for report in reports:
        if isinstance(report, DeliveryReport) and (report.warnings or not report.answer.ok):
            log_delivery(report)
        if tells_success:
            _log_success(report)
    if has_receivers():
        return reports
    return [report for report in reports if isinstance(report, RunEnded) and _ends_task(report)]


def send(reports: Sequence[Report]) -> None:
    for report in reports:
        if isinstance(report, RunEnded) and _ends_task(report):
            task_ended.send_robust(None, ending=report)
    for report in reports if has_receivers() else ():
        for signal, arguments in _signals(report):
            signal.send_robust(None, **arguments)


def _ends_task(ending: RunEnded) -> bool:
    return (not ending.request or ending.request.is_end_heard) and is_task(ending.run.url)


def has_receivers() -> bool:
    return bool(run_started.receivers or run_ended.receivers or step_ended.receivers or run_warning.receivers)


def _step(
    name: str, kind: str, state: StepState, attempt: int | None = None, duration: float | None = None
) -> dict[str, Any]:
    return {"step": name, "kind": kind, "state": state.value, "attempt": attempt, "duration": duration}


def _signals(report: Report) -> Iterator[tuple[Signal, dict[str, Any]]]:
    if isinstance(report, RunEnded) and report.state is not RunState.CONTINUED:
        result = chain.show(report.result, "result")
        ending = {"state": report.state.value, "result": result, "error": encryption.reveal(report.error)}
        yield run_ended, {"run_id": report.run.run_id, "url": report.run.url, **ending}
    elif isinstance(report, RunQueued) and report.is_under_way:
        yield run_started, {"run_id": report.run.run_id, "url": report.run.url}
    elif isinstance(report, DeliveryReport):
        request = report.request
        run = {"run_id": request.run.run_id, "url": request.url}
        is_first_attempt = request.kind is Kind.DELIVERY and request.attempt == 1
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
            yield step_ended, {**run, **_step(step.name, RUN, state, request.attempt, step.duration)}
        if report.exhausted:
            retried = Callback.parse(request.body).retried  # a broker may leave it out
            attempt = retried + 1 if retried else None
            yield step_ended, {**run, **_step(report.exhausted, RUN, StepState.FAILED, attempt)}
        for warning in report.warnings:
            name = step.name if step else None
            yield run_warning, {**run, "step": name, "message": warning, "decision": report.decision}


def _escape_stack(record: logging.LogRecord) -> bool:
    """Indent the traceback that formatters print, so that an error's message cannot forge a log line."""
    if record.exc_info and (error := record.exc_info[1]) is not None:
        record.exc_text = "\n  ".join(
            map(printable, errors.stack_of(error, from_users_code=True).rstrip("\n").split("\n"))
        )
    return True


logger.addFilter(_escape_stack)


def log_delivery(report: DeliveryReport) -> None:
    for warning in report.warnings:
        logger.warning("Run %s: %s", report.request.run.run_id, printable(warning))
    if not (report.answer.ok or report.is_logged):
        _log_failure(report)


def log_and_release(report: DeliveryReport) -> None:
    """Log a failure with its traceback, then free the frames, since the report may wait long in a queue."""
    error = report.exception
    if error is not None and issubclass(
        type(error), (NotAttempted,) if report.step else (NotAttempted, DivergenceError)
    ):
        # The worker may not count this attempt. If it does, log_delivery() logs the failure.
        errors.drop_frames(error)
        return
    if not report.answer.ok:
        _log_failure(report)
        report.is_logged = True
    if report.exception is not None:
        errors.drop_frames(report.exception)
        report.exception = None


def _log_failure(report: DeliveryReport) -> None:
    with suppress(Exception):  # the failure may be that the middleware cannot be loaded
        for middleware in installed():
            middleware._attempt_failed(report)
    request, error = report.request, report.answer.error
    place = "a delivery" if error.type == "WorkerLost" else "the workflow"
    place = "on_failure" if request.kind is Kind.FAILURE_CALLBACK else place
    place = f"step {error.step}" if error.step else place
    kind = f"{error.type:.200}: " if error.type else ""
    # Error trackers group by the template, so it holds the cause and nothing that differs between runs.
    logger.error(
        f"%s: {_literal(place)} failed, %s. {_literal(kind)}%s",
        _name(request.run),
        _prospect(report),
        printable(reveal(error.message))[:MAX_ERROR_LENGTH],
        exc_info=None if report.exception is None else exc_info_of(report.exception, reveal(str(error))),
        extra={"run_id": request.run.run_id, "step": error.step, "exception": report.exception},
    )


def _prospect(report: DeliveryReport) -> str:
    """Which attempt it was, and when the next is due."""
    request, answer, settings = report.request, report.answer, report.request.configuration
    if answer.error.type == "WorkerLost":
        return f"attempt {request.attempt}"
    if answer.is_final or request.is_last_attempt or (request.is_once and answer.retry_after is None):
        return f"attempt {request.attempt}, the last"
    is_known = settings.retries is not None and (request.reports_limit or request.marker)
    total = f" of {(settings.retries or 0) + request.lost + 1}" if is_known else ""
    delay = next_delay(report)
    return f"attempt {request.attempt}{total}, next in {spell(round(delay) if delay > 10 else delay)}"


def next_delay(report: DeliveryReport) -> float:
    """Seconds from a failed attempt to the next, as its broker reckons them."""
    request, now = report.request, report.ended_at or report.started_at
    run_id = request.run.run_id * (request.reports_limit and clock.is_real())
    return retry_delay(report.answer, request.retried, request.configuration.delay_expression, now, run_id)


def _name(run: RunAddress) -> str:
    return printable(f"{workflow_name(run.url)} {run.run_id}".strip() if run.url else run.run_id)


def _log_success(report: Report) -> None:
    if isinstance(report, RunEnded) and report.state is not RunState.CONTINUED:
        took = f" after {spell(report.at - ms / 1000)}" if (ms := report.run.created_ms) else ""
        logger.info("%s: %s%s", _name(report.run), report.state, took, extra={"run_id": report.run.run_id})
    elif isinstance(report, DeliveryReport) and logger.isEnabledFor(logging.DEBUG) and report.answer.ok:
        step = report.step
        if step and step.state is not StepState.QUEUED and not is_failure(step.out):
            took = f" in {spell(step.duration)}" if step.kind == RUN and step.duration is not None else ""
            name = _name(report.request.run)
            logger.debug("%s: step %s %s%s", name, printable(step.name), step.state, took)


def log_spent(request: Request, step: str, error: BaseException) -> None:
    """Log a step's last attempt when the workflow catches its failure, since the history keeps no stack."""
    _log_failure(DeliveryReport(request, 0, answer=answers.failed(error, step, final=True), exception=error))


def _literal(text: str) -> str:
    return printable(text).replace("%", "%%")


def exc_info_of(
    error: BaseException, text: str
) -> tuple[type[BaseException], BaseException, TracebackType | None]:
    frames = errors.frames_of(error)
    if errors.formatted(error) is None:  # an error that cannot be formatted would break log handlers
        error = WorkflowError(text).with_traceback(frames)
    return type(error), error, frames
