"""The work under which the faults land. This module is the URLconf too."""

import os
import time
from contextlib import suppress
from functools import partial

from django.conf import settings
from django.urls import path

from tests.workers.project.models import Write
from workflow_app import FlowControl, NonRetryableError, Schedule, StepFailed, WorkflowView, steps
from workflow_app.host import clock
from workflow_app.tasks.api import task

from .journal import noted

LIMITS = {"bank-0": 1, "bank-1": 2, "mail": 3, "network": 4}
# Starts, and in how many seconds
RATES = {"mail": (32, 4)}
ATOMIC_STEPS = ("reserve", "book", "ship")
POISON_STATUS = 77
# Seconds between two ticks
PERIOD = 5
# The steps of a saga that fails, and their undos
UNDOS = {"hold": "release", "pack": "unpack"}


class Soaked(WorkflowView):
    retry_delay = "100"


class Order(Soaked):
    def workflow(self, context):
        number = context.request_payload["number"]
        if number % 10 == 6 and "again" not in context.request_payload:
            context.continue_as_new({**context.request_payload, "again": True})
        context.run("reserve", partial(write, context, "reserve"), atomic=True)
        patches = 0
        for release in range(2, getattr(settings, "RELEASE", 1) + 1):
            if context.patched(f"release-{release}"):
                context.run(f"added-{release}", int)
                patches += 1
        [charge] = context.parallel(limited(context, "charge", f"bank-{min(number % 4, 1)}", patches))
        _, mail = context.parallel(
            steps.Run("book", partial(write, context, "book"), atomic=True),
            limited(context, "mail", "mail", patches),
        )
        if number % 10 == 0:
            context.sleep("pause", 1)
        if number % 10 == 1:
            number = context.invoke("echo", Echo, number).body
        if number % 10 == 2:
            context.notify("tell", "number", number, run_id=context.workflow_run_id)
            number = context.wait_for_event("hear", "number").event_data
        if has_saga(number):
            with suppress(StepFailed), context.saga() as saga:
                for step, undo in UNDOS.items():
                    context.run(step, partial(write, context, step), atomic=True)
                    saga.undo(undo, partial(write, context, undo), atomic=True)
                context.run("decline", decline, timeout="1m")
        if number % 10 == 4:
            number = sum(each.body for each in context.map("all", Echo, [number, 1, -1], parallelism=2))
        if number % 10 == 5:
            number = context.race(steps.Invoke("echo", Echo, number), steps.Sleep("late", "1h")).result.body
        context.run("ship", partial(write, context, "ship"), atomic=True)
        return {"number": number, "attempts": {"charge": charge, "mail": mail}}


class Echo(Soaked):
    def workflow(self, context):
        return context.run("echo", lambda: context.request_payload)


class Tick(Soaked):
    schedules = [Schedule(every=PERIOD, timezone="UTC", overlap="allow")]

    def workflow(self, context):
        moment = str(round(context.scheduled_for.timestamp()))
        context.run("tick", lambda: Write.objects.create(run_id=moment, step="tick").pk, atomic=True)


class Poison(WorkflowView):
    def workflow(self, context):
        def crash():
            with noted(context.request_payload["journal"], context.workflow_run_id, "crash", context.retried):
                os._exit(POISON_STATUS)

        context.run("crash", crash)


@task(takes_context=True)
def double(context, journal, number):
    with noted(journal, context.task_result.id, "task", context.attempt):
        time.sleep(0.02)
    return 2 * number


def has_saga(number):
    return number % 10 == 3


def decline():
    raise NonRetryableError("declined")


def write(context, step):
    with noted(context.request_payload["journal"], context.workflow_run_id, step, context.retried):
        Write.objects.create(run_id=context.workflow_run_id, step=step)
        time.sleep(0.002)


def limited(context, step, key, patches):
    keys = [key, "network"]

    def work():
        # A deploy can put a new step in front of one that was cut off, whose retries then count from 0 again.
        attempt = [patches, context.retried]
        offset = time.monotonic() - clock.now()
        timing = {
            "claimed": context._runner._broker.claim.claimed_at + offset,
            "clock_error": time.time() - clock.now(),
        }
        with noted(
            context.request_payload["journal"], context.workflow_run_id, step, attempt, keys, **timing
        ):
            time.sleep(0.01 + context.request_payload["number"] % 7 / 100)
        return attempt

    rates = {each: dict(zip(("rate", "period"), RATES.get(each, ()), strict=False)) for each in keys}
    limits = [FlowControl(each, parallelism=LIMITS[each], **rates[each]) for each in keys]
    return steps.Run(step, work, flow_control=limits)


urlpatterns = [
    path("order/", Order.as_view()),
    path("echo/", Echo.as_view()),
    path("tick/", Tick.as_view()),
    path("poison/", Poison.as_view()),
]
