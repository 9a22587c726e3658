"""One line of the log for each warning, and for each attempt that fails."""

import logging
from contextlib import suppress
from types import TracebackType

from ..codecs.texts import reveal
from ..exceptions import DivergenceError, WorkflowError
from ..host.database import NotAttempted
from ..middleware import installed
from ..protocol import answers, errors
from ..protocol.requests import Kind, Request
from ..protocol.values import printable
from .reports import DeliveryReport

logger = logging.getLogger("workflow_app")

MAX_ERROR_LENGTH = 1000


def _escape_stack(record: logging.LogRecord) -> bool:
    """Indent the traceback that formatters print, so that an error's message cannot forge a log line."""
    if record.exc_info and (error := record.exc_info[1]) is not None:
        record.exc_text = "\n  ".join(map(printable, errors.stack_of(error).rstrip("\n").split("\n")))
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
    if error is not None and issubclass(type(error), NotAttempted if report.step else DivergenceError):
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
    place = "on_failure" if request.kind is Kind.FAILURE_CALLBACK else "its delivery"
    place = f"step {error.step!r}" if error.step else place
    kind = f"{error.type:.200}: " if error.type else ""
    # Error trackers group by the template, so it holds the cause and nothing that differs between runs.
    logger.error(
        f"Run %s: attempt %d of {_literal(place)} failed with status %d: {_literal(kind)}%s",
        printable(request.run.run_id or request.url),
        request.retried + 1,
        report.answer.status,
        printable(reveal(error.message))[:MAX_ERROR_LENGTH],
        exc_info=None if report.exception is None else exc_info_of(report.exception, reveal(str(error))),
        extra={"run_id": request.run.run_id, "step": error.step, "exception": report.exception},
    )


def log_spent(request: Request, step: str, error: BaseException) -> None:
    """Log a step's last attempt when the workflow catches its failure, since the history keeps no stack."""
    _log_failure(DeliveryReport(request, 0, answer=answers.failed(error, step), exception=error))


def _literal(text: str) -> str:
    return printable(text).replace("%", "%%")


def exc_info_of(
    error: BaseException, text: str
) -> tuple[type[BaseException], BaseException, TracebackType | None]:
    frames = errors.frames_of(error)
    if errors.formatted(error) is None:  # an error that cannot be formatted would break log handlers
        error = WorkflowError(text).with_traceback(frames)
    return type(error), error, frames
