"""One trace from a trigger through every step and child of its run, and a new one for each generation."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.context import _SUPPRESS_INSTRUMENTATION_KEY, Context, attach, detach, set_value

from .. import __version__
from ..execution.context import WorkflowContext
from ..middleware import Middleware
from . import step_attributes

# Baggage may come from a visitor's request, and must not make the trigger fail by its size.
MAX_FIELD_LENGTH = 1000


class Tracing(Middleware):
    # Or all the ticks would be one endless trace
    _carries_to_schedules = False

    def __init__(self) -> None:
        self.tracer = trace.get_tracer("workflow_app", __version__)

    def carry(self) -> dict[str, str]:
        if trace.get_current_span().get_span_context().is_valid:
            return _fields()
        # Without a span to descend from, each step would begin a trace of its own.
        with self.tracer.start_as_current_span("trigger", kind=trace.SpanKind.PRODUCER):
            return _fields()

    def around_delivery(
        self, context: WorkflowContext, carried: Mapping[str, Any]
    ) -> AbstractContextManager[object]:
        if carried:
            return _attached(propagate.extract(carried))
        return _attached(set_value(_SUPPRESS_INSTRUMENTATION_KEY, False))

    def around_step(self, context: WorkflowContext, name: str) -> AbstractContextManager[object]:
        attributes = step_attributes(context, name)
        return self.tracer.start_as_current_span(name, kind=trace.SpanKind.CONSUMER, attributes=attributes)

    def _carry_on(self, carried: Mapping[str, Any]) -> dict[str, str]:
        previous = propagate.extract(carried)
        links = [trace.Link(trace.get_current_span(previous).get_span_context())]
        only_baggage = trace.set_span_in_context(trace.INVALID_SPAN, previous)
        with (
            _attached(only_baggage),
            self.tracer.start_as_current_span("continue_as_new", kind=trace.SpanKind.PRODUCER, links=links),
        ):
            return _fields()

    def _around_worker(self) -> AbstractContextManager[object]:
        return _attached(set_value(_SUPPRESS_INSTRUMENTATION_KEY, True))


def _fields() -> dict[str, str]:
    fields: dict[str, str] = {}
    propagate.inject(fields)
    return {name: value for name, value in fields.items() if len(value) <= MAX_FIELD_LENGTH}


@contextmanager
def _attached(context: Context) -> Iterator[None]:
    token = attach(context)
    try:
        yield
    finally:
        detach(token)
