"""Long work that someone watches: a backfill with a bar, and an answer that streams."""

import time

from django.contrib.admin.views.decorators import staff_member_required
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from workflow_app import Client, RunEventsView, RunNotFound, WorkflowContext, WorkflowView

from .models import Customer

CUSTOMERS = 20_000
ANSWER = (
    "Warm the pot first, and use one spoon of leaves for each cup.\n"
    "Pour water that has just boiled, and wait for <b>four</b> minutes.\n"
    "Then take the leaves out, or the second cup will be bitter. Add milk if you like, and enjoy it."
)


class Backfill(WorkflowView):
    workflow_name = "backfill"

    def workflow(self, context: WorkflowContext) -> int:
        context.run("make customers", make_customers, atomic=True)
        return context.batches("fill", Customer.objects.filter(country=""), fill, size=200, atomic=True)


def make_customers() -> None:
    Customer.objects.update(country="")
    Customer.objects.bulk_create(Customer() for _ in range(CUSTOMERS - Customer.objects.count()))


def fill(customers: list[Customer]) -> None:
    time.sleep(0.05)  # as a look-up would take
    Customer.objects.filter(pk__in=[each.pk for each in customers]).update(country="GB")


class Answer(WorkflowView):
    workflow_name = "answer"

    def workflow(self, context: WorkflowContext) -> None:
        def ask_scripted_model() -> None:
            for word in ANSWER.split(" "):
                time.sleep(0.1)
                context.emit(f"{word} ")

        context.run("think", ask_scripted_model)


class Events(RunEventsView):
    def has_permission(self, request: HttpRequest, run_id: str) -> bool:
        return request.user.is_staff


@staff_member_required
def watch(request: HttpRequest, name: str, run_id: str | None = None) -> HttpResponse:
    client, action = Client(), request.POST.get("action")
    if action == "start":
        return redirect(f"{name}-run", client.trigger(name))
    try:
        status = client.status(run_id) if run_id else None
    except (RunNotFound, ValueError):
        raise Http404 from None
    if action and status:
        if action == "cancel":
            client.cancel(status.run_id)
        elif not status.has_ended:
            (client.pause if action == "pause" else client.unpause)(run_id=status.run_id)
        return redirect(request.path)
    return render(request, "shop/watch.html", {"title": name.title(), "name": name, "status": status})
