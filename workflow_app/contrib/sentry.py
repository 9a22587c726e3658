"""One event for each failed attempt and, with sentry-sdk 3, one span for each attempt at a step."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import sentry_sdk
from sentry_sdk.scope import add_global_event_processor, use_isolation_scope

from ..codecs.encryption import reveal
from ..exceptions import WorkflowError
from ..execution.context import WorkflowContext
from ..execution.listeners import exc_info_of
from ..host.stopping import current_stop
from ..host.targets import workflow_name
from ..middleware import Middleware
from ..protocol.reports import DeliveryReport
from . import step_attributes

if TYPE_CHECKING:
    from sentry_sdk.types import Event, Hint

# From version 3, a query outside any span is sent as a root span. Version 2 drops it.
_SENDS_ROOT_SPANS = not sentry_sdk.VERSION.startswith("2.")

# The run id and scope of the last delivery. Its failure is reported only after its scope has been left.
_last: ContextVar[tuple[str, sentry_sdk.Scope | None]] = ContextVar("last", default=("", None))


class Sentry(Middleware):
    @contextmanager
    def around_delivery(self, context: WorkflowContext, carried: Mapping[str, Any]) -> Iterator[None]:
        with use_isolation_scope(scope := _new_scope(context.workflow_run_id, context.url)):
            _last.set((context.workflow_run_id, scope))
            yield

    @contextmanager
    def around_step(self, context: WorkflowContext, name: str) -> Iterator[None]:
        scope = sentry_sdk.get_isolation_scope()
        scope.set_tag("step", name)
        try:
            with _step_span(context, name) if _SENDS_ROOT_SPANS else nullcontext():
                yield
        finally:
            scope.remove_tag("step")

    @contextmanager
    def _around_worker(self) -> Iterator[None]:
        with sentry_sdk.new_scope() as scope:
            if _SENDS_ROOT_SPANS:
                scope.span = sentry_sdk.traces.NoOpSpan(sampled=None)
            yield

    def _attempt_failed(self, report: DeliveryReport) -> None:
        request, error = report.request, report.answer.error
        run_id, scope = _last.get()
        _last.set(("", None))
        if (stop := current_stop.get()) and stop.was_interrupted:
            return  # the worker has already reported this attempt as timed out
        if report.answer.response and error.stack:
            return  # another service raised the exception, and reports it itself
        is_own = run_id == request.run.run_id
        scope = scope.fork() if scope and is_own else _new_scope(request.run.run_id, request.url)
        scope.set_tag("attempt", str(request.attempt))
        if error.step:
            scope.set_tag("step", error.step)
        with use_isolation_scope(scope):
            if _SENDS_ROOT_SPANS:  # so that the event joins the trace of its attempt's span
                sentry_sdk.get_current_scope().span = _parent_span()
            if report.exception is None:
                sentry_sdk.capture_message(reveal(str(error)), "error")
            else:
                sentry_sdk.capture_exception(exc_info_of(report.exception, str(error)))


def _new_scope(run_id: str, url: str) -> sentry_sdk.Scope:
    scope = sentry_sdk.get_isolation_scope().fork()
    scope.clear_breadcrumbs()
    scope.set_tags({"workflow": workflow_name(url), "run_id": run_id})
    return scope


def _step_span(context: WorkflowContext, name: str) -> AbstractContextManager[object]:
    """A child of the web request's span under QStash, and a root span in a worker."""
    attributes: dict[str, Any] = {"sentry.op": "queue.process", **step_attributes(context, name)}
    return sentry_sdk.start_span(name=name, attributes=attributes, parent_span=_parent_span())


def _parent_span() -> "sentry_sdk.traces.Span | None":
    """The current span, unless it is that of ``_around_worker``, whose children are never sent."""
    span = sentry_sdk.get_current_span()
    return None if span is None or span.sampled is None else span


def _drop_logged_failure(event: "Event", hint: "Hint") -> "Event | None":
    """Sentry's logging integration would report a failure again, from this app's log and that of tasks."""
    if (record := hint.get("log_record")) is None:
        return event
    if record.name in ("django.tasks", "django_tasks"):
        return None if record.exc_info and record.exc_info[0] is WorkflowError else event
    return None if record.name == "workflow_app" and hasattr(record, "exception") else event


add_global_event_processor(_drop_logged_failure)
