"""Stored runs are replayed over these workflows, so add new ones and leave their steps as they are."""

import threading
from contextlib import contextmanager
from datetime import date
from decimal import Decimal

from django.contrib import admin
from django.db import transaction
from django.urls import include, path
from django.utils import translation

from workflow_app import FlowControl, Middleware, NonRetryableError, StepFailed, WorkflowView, steps

CARRIER = "https://carrier.invalid/parcels"
AN_HOUR = "3600000"
LARGE = "чай " * 2000

# Set while a release makes its runs: steps then fail or hang, and so leave the runs unfinished.
outage = threading.Event()
hanging = threading.Semaphore(0)
# The payload, the step's name and the idempotency key, for each call of a step's function
executed = []
failures = []
webhook_urls = []


def hang():
    if outage.is_set():
        hanging.release()
        threading.Event().wait()


def fail():
    if outage.is_set():
        raise ConnectionError("The provider is down.")


def refuse():
    raise NonRetryableError("The card was declined.")


def work(context, name, effect=lambda: None):
    def function():
        executed.append([context.request_payload, name, context.idempotency_key])
        effect()
        return f"{name} done"

    return function


class Base(WorkflowView):
    """One step before the part that each subclass adds, and one after it."""

    def workflow(self, context):
        first = context.run("first", work(context, "first"))
        middle = self.middle(context)
        return [first, middle, context.run("last", work(context, "last"))]

    def on_failure(self, context, failure):
        failures.append([context.request_payload, failure.step])


class Plain(Base):
    def middle(self, context):
        return [context.headers.get("x-tenant"), context.labels, context.retries]


class Limited(Base):
    def middle(self, context):
        return context.run("limited", work(context, "limited", hang), flow_control=FlowControl("slots", 1))


class Rated(Base):
    def middle(self, context):
        limit = FlowControl("hourly", rate=1, period="1h")
        return context.run("rated", work(context, "rated"), flow_control=limit)


class Retrying(Base):
    def middle(self, context):
        return context.run("flaky", work(context, "flaky", fail), retries=2, retry_delay=AN_HOUR)


class Retuned(Base):
    def middle(self, context):
        retries = 1 if outage.is_set() else 2
        return context.run("flaky", work(context, "flaky", fail), retries=retries, retry_delay=AN_HOUR)


class Sleeping(Base):
    def middle(self, context):
        values = context.run("values", lambda: [date(2026, 1, 5), Decimal("1.50"), "чай 🫖\0"])
        try:
            context.run("caught", lambda: {}["card"], catch=KeyError)
        except StepFailed as error:
            values += [error.step, error.type, error.message]
        is_patched = context.patched("longer-nap")
        context.sleep("nap", "10d")
        return [*values, is_patched]


class Waiting(Base):
    def middle(self, context):
        event = context.wait_for_event("wait", f"for-{context.request_payload}", timeout="5d")
        return [event.event_data, event.timeout]


class WaitingLater(Waiting):
    def middle(self, context):
        context.sleep("nap", "1h")
        return super().middle(context)


class Hooked(Base):
    def middle(self, context):
        webhook = context.create_webhook("hook")
        context.run("register", lambda: webhook_urls.append(webhook.url))
        request = context.wait_for_webhook("wait", webhook).request
        return [request.method, request.body.decode()]


class Group(Base):
    def middle(self, context):
        quick, flaky, _, event = context.parallel(
            steps.Run("quick", work(context, "quick")),
            steps.Run("flaky", work(context, "flaky", fail), retry_delay=AN_HOUR),
            steps.Sleep("nap", "1h"),
            steps.WaitForEvent("wait", "for-group"),
        )
        return [quick, flaky, event.event_data]


class Calling(Base):
    def middle(self, context):
        request = {"method": "PUT", "body": {"to": "Köln"}, "headers": {"X-Api-Key": "key"}}
        url = f"{CARRIER}/{context.request_payload}"
        reply = context.call("ship", url=url, retries=1, retry_delay=AN_HOUR, **request)
        return [reply.status, reply.body]


class Parent(Base):
    def middle(self, context):
        return context.invoke("child", Waiting, "child", run_id="child").body


class Charging(Base):
    """The step commits with its receipt and then raises, so the history lacks its result."""

    def middle(self, context):
        charge = work(context, "charge", lambda: transaction.on_commit(fail))
        return context.run("charge", charge, atomic=True, retries=0)


class Crashing(Base):
    """The worker dies between the step's commit and the publication of its result."""

    def middle(self, context):
        result = context.run("charge", work(context, "charge"), atomic=True)
        hang()
        return result


class Refusing(Base):
    def middle(self, context):
        return context.run("refuse", refuse)


# Release 0.2.0 was the first to store runs of the workflows below.


class Language(Middleware):
    def carry(self):
        return {"code": "de"} if translation.get_language() == "de" else None

    @contextmanager
    def around_delivery(self, context, carried):
        with translation.override(carried.get("code", "en")):
            yield


class Configured(Base):
    def middle(self, context):
        context.sleep("nap", "1h")

        def read_options():
            limit = context.flow_control
            settings = [context.retries, context.retry_delay, limit.key, limit.parallelism]
            return [context.headers["x-tenant"], context.labels, translation.get_language(), *settings]

        return context.run("options", read_options)


class Doomed(Base):
    def middle(self, context):
        context.sleep("nap", "1h")
        return context.run("broken", work(context, "broken", lambda: {}["card"]))

    def on_failure(self, context, failure):
        failures.append([context.request_payload, failure.step, context.headers["x-tenant"]])


class Unreported(Base):
    """The run has failed, and its failure callback waits for a retry."""

    def middle(self, context):
        return context.run("refuse", refuse)

    def on_failure(self, context, failure):
        fail()
        failures.append([context.request_payload, failure.step, failure.message])


class Booking(Base):
    """The second undo fails during the outage."""

    def middle(self, context):
        with context.saga() as saga:
            context.run("flight", work(context, "flight"))
            saga.undo("undo flight", work(context, "undo flight", fail), retry_delay=AN_HOUR)
            context.run("hotel", work(context, "hotel"))
            saga.undo("undo hotel", work(context, "undo hotel"))
            is_paid = context.wait_for_event("wait", "paid").event_data
            return "booked" if is_paid else context.run("refuse", refuse)


class Undone(Base):
    def middle(self, context):
        with context.saga() as saga:
            saga.undo("undo", work(context, "undo"))
            context.run("refuse", refuse)


class Racing(Base):
    def middle(self, context):
        child = f"{context.request_payload}-child"
        first = context.race(
            steps.WaitForEvent("event", "go"),
            steps.Sleep("deadline", "3d"),
            steps.Invoke("child", Waiting, child, run_id=child),
        )
        context.sleep("nap", "1h")
        return [first.name, first.index, first.result and first.result.event_data]


class Mapping(Base):
    def middle(self, context):
        items = ["quick-item", "bad-item", "item-3", "item-4", "item-5"]
        results = context.map("all", Item, items, parallelism=2)
        return ["failed" if each.is_failed else each.body for each in results]


class Item(WorkflowView):
    def workflow(self, context):
        name = context.request_payload
        context.run("begin", work(context, "begin", refuse if name == "bad-item" else lambda: None))
        if name != "quick-item":
            context.sleep("nap", "1h")
        return name


class Endless(WorkflowView):
    def workflow(self, context):
        heard = [*context.request_payload, context.wait_for_event("listen", "message").event_data]
        return [heard, context.headers["x-tenant"]] if len(heard) == 3 else context.continue_as_new(heard)


class Stumbling(Base):
    """Each of two steps fails the run once, so that it is resumed twice."""

    def middle(self, context):
        for name in ("one", "two"):
            is_new = [context.request_payload, name] not in [each[:2] for each in executed]
            context.run(name, work(context, name, fail if is_new else lambda: None), retries=0)
        return context.wait_for_event("wait", "go").event_data


class Approving(Base):
    def middle(self, context):
        return [context.wait_for_event("wait", "approved").event_data for _ in range(2)]


class Scheduled(WorkflowView):
    def workflow(self, context):
        context.sleep("nap", "90m")
        return [context.request_payload, context.scheduled_for.isoformat(), context.labels]


class Shelved(Base):
    """This workflow is paused."""

    def middle(self, context):
        return None


class Carrying(Base):
    """A large payload, result and event."""

    def parse_payload(self, data):
        name, text = data
        assert text == LARGE
        return name

    def middle(self, context):
        text = context.run("load", lambda: f"{LARGE}result")
        context.sleep("nap", "1h")
        return [text, context.wait_for_event("wait", "go").event_data, context.headers["x-tenant"]]


urlpatterns = [
    path("admin/", admin.site.urls),
    path("engine/", include("workflow_app.urls")),
    *(
        path(f"flows/{view.__name__.lower()}/", view.as_view(), name=view.__name__.lower())
        for view in [*Base.__subclasses__(), WaitingLater, Item, Endless, Scheduled]
    ),
]
