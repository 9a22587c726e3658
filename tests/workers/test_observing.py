"""Tracing and Sentry in real workers."""

import sentry_sdk
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from tests.contrib.test_opentelemetry import TRACING
from tests.contrib.test_sentry import SENTRY

from .project.observed import STARTUP_CODE, Observations, Traced
from .project.workflows import OneStep


def test_a_trace_crosses_processes_and_a_hung_attempt_is_one_event(deployment, runs, desk, settings):
    settings.WORKFLOW = {"MIDDLEWARE": [TRACING]}
    deployment.configure(MIDDLEWARE=[SENTRY, TRACING], DELIVERY_TIMEOUT=2)
    deployment.startup_code = STARTUP_CODE
    deployment.start("workflow_worker", "--queues", "other")
    deployment.worker()

    with trace.use_span(request := TracerProvider().get_tracer(__name__).start_span("request")):
        runs.results(*runs.start(Traced, has_child=True))
    [hung] = runs.start(OneStep, 1, {"retries": 0})
    runs.ended(hung)
    desk.open("step")

    here, there = (
        runs.results(*runs.start(Observations, 1, {"queue": each}))[0] for each in ("default", "other")
    )
    assert here["traces"] == there["traces"] == [request.context.trace_id]
    [[tags, message]] = here["events"]
    assert tags == {"workflow": "onestep", "run_id": hung, "step": "step", "attempt": "1"}
    assert "DELIVERY_TIMEOUT" in message


def test_a_worker_traces_its_steps_and_not_its_own_queries(deployment, runs):
    deployment.configure(MIDDLEWARE=[TRACING])
    deployment.startup_code = STARTUP_CODE
    deployment.worker()

    runs.results(*runs.start(Traced, 2))

    [seen] = runs.results(*runs.start(Observations))
    assert seen["queries"] == [True, True]  # each has a parent
    expected = [] if sentry_sdk.VERSION.startswith("2.") else ["here", "here"]
    assert [name for name, _ in seen["sentry_roots"]] == expected
    assert len({trace_id for _, trace_id in seen["sentry_roots"]}) == len(expected)
