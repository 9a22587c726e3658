import logging

import django
import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from tests.behaviour.helpers import Work, one_step
from tests.tasks.declared import misbehave
from workflow_app.contrib.sentry import Sentry

SENTRY = "workflow_app.contrib.sentry.Sentry"
TASKS = "django_tasks" if django.VERSION < (6,) else "django.tasks"


class InMemory(Transport):
    def __init__(self):
        super().__init__()
        self.events, self.spans = [], []

    def capture_envelope(self, envelope):
        self.events.extend(filter(None, [envelope.get_event()]))
        for item in envelope.items:
            if item.type == "span":
                self.spans.extend(item.payload.json["items"])


@pytest.fixture
def sentry(monkeypatch):
    # Sentry's integration for Django ignores this logger too.
    monkeypatch.setattr(logging.getLogger("django.request"), "disabled", True)

    def set_up(**options):
        # Without the integration that drops repeated events, which would hide a second one
        sentry_sdk.init(dsn="", transport=(sent := InMemory()), default_integrations=False, **options)
        return sent

    yield set_up
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


@pytest.fixture
def events(sentry):
    return sentry(integrations=[LoggingIntegration(event_level=logging.ERROR)]).events


def error_of(event):
    error = event["exception"]["values"][-1]
    return error["value"], error["stacktrace"]["frames"][-1]["function"]


def test_each_failed_attempt_arrives_once_with_its_stack_tags_and_breadcrumbs(either_site, events):
    site = either_site
    site.configure(MIDDLEWARE=[SENTRY])

    @site.serve
    def flow(context):
        def charge():
            sentry_sdk.add_breadcrumb(message=f"{context.request_payload} {context.retried}")
            raise RuntimeError("declined")

        context.run("reserve", lambda: sentry_sdk.set_tag("stock", "low"))
        context.run("charge", charge, retries=1)

    sentry_sdk.add_breadcrumb(message="outside")
    run_ids = [site.run(flow, name).run_id for name in ("first", "second")]

    assert [error_of(event) for event in events] == [("declined", "charge")] * 4
    assert [event["tags"] for event in events] == [
        {"workflow": "flow", "run_id": run_id, "step": "charge", "attempt": attempt}
        for run_id in run_ids
        for attempt in "12"
    ]
    crumbs = [[crumb["message"] for crumb in event["breadcrumbs"]["values"]] for event in events]
    assert crumbs == [["first 0"], ["first 1"], ["second 0"], ["second 1"]]


def test_failures_outside_steps_arrive_too(site, events):
    site.configure(MIDDLEWARE=[SENTRY])

    def flow(context):
        raise RuntimeError("before")

    def on_failure(self, context, failure):
        raise RuntimeError("after")

    site.run(site.serve(flow, on_failure=on_failure), retries=0)

    assert [error_of(event) for event in events] == [("before", "flow"), ("after", "on_failure")]
    assert not any("step" in event["tags"] for event in events)


@pytest.mark.parametrize(
    ("options", "count"), [({"catch": ArithmeticError}, 0), ({"catch_exhausted": True}, 2)]
)
def test_an_expected_exception_is_no_event_but_spent_retries_are(site, events, options, count):
    site.configure(MIDDLEWARE=[SENTRY])

    site.run(one_step(site, lambda: 1 / 0, retries=1, **options))

    assert [event["exception"]["values"][-1]["type"] for event in events].count("ZeroDivisionError") == count


def test_a_steps_own_event_is_tagged(site, events):
    site.configure(MIDDLEWARE=[SENTRY])

    log = site.run(one_step(site, lambda: logging.getLogger("shop").error("Stock is low.")))

    assert [event["tags"] for event in events] == [{"workflow": "flow", "run_id": log.run_id, "step": "work"}]


class Subclass(Sentry):
    pass


@pytest.mark.parametrize("listed", [[], [SENTRY], [f"{__name__}.Subclass"]])
@pytest.mark.parametrize("logs", [[], [LoggingIntegration(event_level=logging.ERROR)]], ids=["plain", "logs"])
def test_a_failure_is_one_event_however_sentry_is_set_up(site, sentry, listed, logs):
    site.configure(MIDDLEWARE=listed)
    events = sentry(integrations=logs).events

    site.run(one_step(site, lambda: 1 / 0, retries=0))

    assert [event["tags"]["step"] for event in events] == ["work"]


@pytest.mark.parametrize(
    "backend", ["workflow_app.tasks.WorkflowBackend", f"{TASKS}.backends.immediate.ImmediateBackend"]
)
def test_a_failed_task_is_one_event_on_any_backend(site, events, settings, backend):
    site.configure(MIDDLEWARE=[SENTRY])
    settings.TASKS = {"default": {"BACKEND": backend}}

    misbehave.enqueue("refuse")
    site.settle()

    assert [error_of(event) for event in events] == [("no", "misbehave")]


@pytest.mark.skipif(sentry_sdk.VERSION.startswith("2."), reason="Version 2 gets no spans.")
def test_each_attempt_is_a_span_that_holds_the_steps_own(site, sentry):
    sent, charge = sentry(traces_sample_rate=1), Work(failures=1)

    @site.serve
    def flow(context):
        context.run("charge", charge)
        context.run("ship", lambda: sentry_sdk.start_span(name="query").end())

    run_id = site.run(flow).run_id
    sentry_sdk.flush()

    assert [(span["name"], span["status"]) for span in sent.spans] == [
        ("charge", "error"),
        ("charge", "ok"),
        ("query", "ok"),
        ("ship", "ok"),
    ]
    failed, _, query, ship = sent.spans
    assert query["parent_span_id"] == ship["span_id"]
    assert ship["attributes"]["workflow.run_id"]["value"] == run_id
    assert [event["contexts"]["trace"]["trace_id"] for event in sent.events] == [failed["trace_id"]]
