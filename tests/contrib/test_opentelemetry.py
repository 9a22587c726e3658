import pytest
from opentelemetry import baggage, trace
from opentelemetry.context import attach, detach
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.behaviour.helpers import Work, one_step

TRACING = "workflow_app.contrib.opentelemetry.Tracing"
tracer = trace.get_tracer(__name__)


@pytest.fixture(scope="session")
def exporter():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


@pytest.fixture
def spans(exporter):
    exporter.clear()
    return exporter.get_finished_spans


def test_one_trace_has_a_span_for_each_attempt_of_a_run_and_its_child(either_site, spans):
    site, charge = either_site, Work(failures=1)
    site.configure(MIDDLEWARE=[TRACING])
    child = one_step(site, lambda: tracer.start_span("query").end(), name="child")

    @site.serve
    def flow(context):
        context.run("charge", charge)
        context.sleep("rest", 5)
        context.invoke("child", child)
        context.run("ship", int)

    with tracer.start_as_current_span("request") as request:
        run_id = flow.trigger()
    site.finish(run_id)

    assert [span.name for span in spans()] == ["request", "charge", "charge", "query", "work", "ship"]
    assert {span.context.trace_id for span in spans()} == {request.context.trace_id}
    _, failed, charged, query, work, shipped = spans()
    assert [span.status.is_ok for span in (failed, charged, work, shipped)] == [False, True, True, True]
    assert failed.events[0].attributes["exception.message"] == "out of order"
    assert (charged.parent.span_id, query.parent.span_id) == (request.context.span_id, work.context.span_id)
    assert charged.attributes == {
        "workflow.name": "flow",
        "workflow.run_id": run_id,
        "workflow.step": "charge",
        "workflow.attempt": 2,
    }


def test_a_run_that_is_triggered_outside_a_trace_gets_one_of_its_own(site, spans):
    site.configure(MIDDLEWARE=[TRACING])
    flow = site.serve(lambda context: [context.run(name, int) for name in "ab"], "flow")

    site.run(flow), site.run(flow)

    traces = {}
    for span in spans():
        traces.setdefault(span.context.trace_id, []).append(span.name)
    assert list(traces.values()) == [["trigger", "a", "b"]] * 2


@pytest.mark.parametrize(("value", "arrives"), [("gold", "gold"), ("x" * 4000, None)], ids=["short", "long"])
def test_baggage_travels_unless_it_is_too_long(site, spans, value, arrives):
    site.configure(MIDDLEWARE=[TRACING])
    flow = one_step(site, lambda: baggage.get_baggage("plan"))

    token = attach(baggage.set_baggage("plan", value))
    run_id = flow.trigger()
    detach(token)

    assert site.finish(run_id).result == arrives


@pytest.mark.parametrize("keys", [[], ["A" * 43 + "="]], ids=["plain", "encrypted"])
def test_each_generation_has_a_trace_of_its_own_that_links_to_the_last(site, spans, keys):
    site.configure(MIDDLEWARE=[TRACING], ENCRYPTION_KEYS=keys)
    child = one_step(site, int, name="child")

    @site.serve
    def flow(context):
        plan = context.run("read", lambda: baggage.get_baggage("plan"))
        context.invoke("child", child)
        if context.request_payload:
            context.continue_as_new(context.request_payload - 1)
        return plan

    token = attach(baggage.set_baggage("plan", "gold"))
    run_id = flow.trigger(2)
    detach(token)

    assert site.finish(run_id).result == "gold"
    traces = {}
    for span in spans():
        traces.setdefault(span.context.trace_id, []).append(span)
    assert [[span.name for span in each] for each in traces.values()] == [
        [root, "read", "work"] for root in ("trigger", "continue_as_new", "continue_as_new")
    ]
    roots = [each[0] for each in traces.values()]
    assert [root.parent for root in roots] == [None] * 3
    assert [[link.context.span_id for link in root.links] for root in roots[1:]] == [
        [root.context.span_id] for root in roots[:2]
    ]


def test_the_next_generation_of_a_run_that_carried_nothing_has_a_trace(site, spans):
    @site.serve
    def flow(context):
        if context.request_payload:
            context.continue_as_new(False)
        context.run("read", int)

    run_id = flow.trigger(True)
    site.configure(MIDDLEWARE=[TRACING])
    site.finish(run_id)

    root, read = spans()
    assert (root.name, root.links, read.parent.span_id) == ("continue_as_new", (), root.context.span_id)
