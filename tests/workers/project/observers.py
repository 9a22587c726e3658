"""Importing this sets up OpenTelemetry and Sentry, both in memory."""

import sentry_sdk
from django.db.backends.signals import connection_created
from django.dispatch import receiver
from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sentry_sdk.integrations.django import DjangoIntegration
from sentry_sdk.transport import Transport

_events, _roots, _spans, _provider = [], [], InMemorySpanExporter(), TracerProvider()


class _InMemory(Transport):
    def capture_envelope(self, envelope):
        _events.extend(filter(None, [envelope.get_event()]))
        for item in envelope.items:
            if item.type == "span":
                _roots.extend(span for span in item.payload.json["items"] if span["is_segment"])


def _trace_query(execute, *arguments):
    """As OpenTelemetry's instrumentations of database drivers do."""
    if not context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY):
        trace.get_tracer(__name__).start_span("query").end()
    return execute(*arguments)


@receiver(connection_created)
def _instrument(connection, **_):
    connection.execute_wrappers.insert(0, _trace_query)


_provider.add_span_processor(SimpleSpanProcessor(_spans))
trace.set_tracer_provider(_provider)
sentry_sdk.init(
    dsn="",
    transport=_InMemory(),
    traces_sample_rate=1,
    auto_enabling_integrations=False,
    integrations=[DjangoIntegration()],
)


def read():
    sentry_sdk.flush()
    return {
        "sentry_roots": [[span["name"], span["trace_id"]] for span in _roots],
        "queries": [bool(span.parent) for span in _spans.get_finished_spans() if span.name == "query"],
        "traces": [span.context.trace_id for span in _spans.get_finished_spans() if span.name == "here"],
        "events": [[event.get("tags"), event.get("message")] for event in _events],
    }
