"""The admin's pages, timed from the request to the rendered page, among the runs of three busy days."""

import logging
import re
import time
from types import ModuleType

from . import measuring, ours  # noqa: F401  (first, since it sets Django up)

# isort: split
from django.conf import settings
from django.contrib import admin
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, transaction
from django.test import Client as Browser
from django.urls import path

from workflow_app import Client, FlowControl, NonRetryableError, Schedule, WorkflowView, models
from workflow_app.engine.worker.dispatcher import InlineWorker
from workflow_app.views import deliver

RUNS = "/admin/workflow_app/workflowrun/"
SPAN = 3 * 86400
# Of each hundred runs, those below this number are of that kind.
MIX = {"failed": 5, "held": 7, "waiting": 9, "succeeded": 100}
# Added to the number of a copy, to make its record's id
OFFSET = 100_000


class Order(WorkflowView):
    def workflow(self, context):
        kind = context.request_payload["kind"]

        def charge():
            if kind == "failed":
                raise NonRetryableError("The provider answered 503 for order")

        limit = FlowControl("supplier", rate=1, period="1d") if kind == "held" else None
        context.run("charge", charge, flow_control=limit)
        if kind == "waiting":
            context.wait_for_event("review", "reviewed", timeout="7d")
        if kind == "long":
            for number in range(300):
                context.run(f"item-{number}", dict)
        if kind == "parent":
            context.map("all", Order, [{"kind": "waiting"}] * 200)


settings.ROOT_URLCONF = urls = ModuleType("urls")
urls.urlpatterns = [path("admin/", admin.site.urls), path("order", Order.as_view(), name="order")]


def fill(count):
    """A real run of each kind, which SQL then copies."""
    logging.disable(logging.ERROR)
    Order.trigger({"kind": "held"})  # uses the key's one start up
    for kind in (*MIX, "long", "parent"):
        list(InlineWorker(deliver).deliver_due())
        Order.trigger({"kind": kind, "note": "Leave it at the door. " * 8}, run_id=kind, label="shop")
    list(InlineWorker(deliver).deliver_due())
    for number in range(60):
        Client().schedule(f"customer-{number}", Order, Schedule("30 2 * * *"))
    with transaction.atomic():
        _copy_all(count)
    if connection.vendor == "postgresql":  # as autovacuum would have
        connection.cursor().execute("VACUUM ANALYZE")


def _copy_all(count):
    def by_kind(model):
        pks = dict(model.objects.filter(run_id__in=[f"wfr_{k}" for k in MIX]).values_list("run_id", "pk"))
        cases = [f"WHEN n % 100 < {below} THEN {pks['wfr_' + kind]!r}" for kind, below in MIX.items()]
        return f"CASE {' '.join(cases)} END"

    def copy(model, column, source, only="TRUE", **changed):
        fields = [f for f in model._meta.concrete_fields if f != model._meta.auto_field or "id" in changed]
        names = [f.column for f in fields]
        connection.cursor().execute(
            f"WITH RECURSIVE numbers (n) AS "
            f"(SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count - 1}) "
            f"INSERT INTO {model._meta.db_table} ({', '.join(names)}) "
            f"SELECT {', '.join(changed.get(name, f'original.{name}') for name in names)} FROM numbers "
            f"CROSS JOIN {model._meta.db_table} original "
            f"WHERE original.{column} = {source} AND {only} ORDER BY n"
        )

    def at(later):
        seconds = f"{time.time() - SPAN - 60} + n * {SPAN / count} + {later}"
        return (
            f"datetime({seconds}, 'unixepoch')"
            if connection.vendor == "sqlite"
            else f"to_timestamp({seconds})"
        )

    record, run = by_kind(models.WorkflowRun), by_kind(models.EngineRun)
    pk, row, run_id, label = f"n + {OFFSET}", "'r' || n", "'wfr_copy-' || n", "'order-' || n"
    copy(
        *(models.WorkflowRun, "id", record),
        id=pk,
        run_id=run_id,
        labels=label,
        created_at=at(0),
        workflow="'workflow-' || (n % 7)",
        error="CASE WHEN error <> '' THEN error || ' ' || n ELSE '' END",
        ended_at=f"CASE WHEN ended_at IS NOT NULL THEN {at('n % 50')} END",
    )
    copy(models.RunLabel, "run_id", record, run_id=pk, name=label)
    copy(models.RunStep, "run_id", record, run_id=pk)
    copy(models.Delivery, "run_id", record, run_id=pk)
    copy(models.EngineRun, "id", run, id=row, run_id=run_id, root=run_id, dlq_id="dlq_id || n")
    copy(models.EngineMessage, "run", run, id="'m' || n", run=row, root=run_id)
    copy(models.EngineEntry, "run", run, f"n % 100 < {MIX['waiting']}", run=row)
    if connection.vendor == "postgresql":
        table = models.WorkflowRun._meta.db_table
        connection.cursor().execute(
            f"SELECT setval(pg_get_serial_sequence('{table}', 'id'), {OFFSET + count})"
        )


def _browser(runs):
    if not models.WorkflowRun.objects.exists():
        fill(runs)
    browser = Browser()
    browser.force_login(User.objects.get_or_create(username="admin", is_staff=True, is_superuser=True)[0])
    return browser


def _select_all(browser, query, action):
    return browser.post(
        RUNS + query, {"action": action, "index": 0, "select_across": 1, "_selected_action": 0}
    )


def pages(runs):
    browser = _browser(runs)
    long, parent, failed = (
        models.WorkflowRun.objects.get(run_id=f"wfr_{kind}").pk for kind in ("long", "parent", "failed")
    )
    cause = re.search(r"\?failure=\w+", browser.get(f"{RUNS}failures/").text)[0]
    # Each with words that show that it has found what it should
    wanted = {
        "The list of runs": ("", f"wfr_copy-{runs - 1}"),
        "Its last page": ("?p=200", "wfr_copy-"),
        "By state and workflow": ("?state=failed&workflow=workflow-3", "answered 503"),
        "By date": ("?created=day", "wfr_copy-"),
        "By label": ("?label=order-77", "wfr_copy-77"),
        "Overdue": ("?attention=overdue", "runs"),
        "Held back by a key": ("?key=supplier", f"{runs // 50 + 1:,} runs"),
        "With one cause of failure": (cause, "answered 503"),
        "Ended in the last day": ("?workflow=workflow-3&state=succeeded&ended=day", "wfr_copy-"),
        "The slowest of that day": ("?workflow=workflow-3&state=succeeded&ended=slowest", "wfr_copy-"),
        "A search for an id": ("?q=copy-77", "wfr_copy-77"),
        "A search that finds nothing": ("?q=nowhere", "0 runs"),
        "A search that finds all": ("?q=door", "10,000+ runs"),
        "A failed run": (f"{failed}/change/", "answered 503"),
        "A held run": (f"{OFFSET + 5}/change/", "wfr_copy-5"),
        "A run of 300 steps": (f"{long}/change/?page=1", "item-50"),
        "Rerun from a step": (f"{long}/rerun/", "From the step"),
        "Cancel, with 200 children": (f"{parent}/cancel/", "200 runs below"),
        "The overview": ("overview/", "workflow-6"),
        "Failures": ("failures/", "answered 503"),
        "Flow control": ("flow-control/", f"{runs // 50 + 1} held back"),
        "Schedules": ("../workflowschedule/", "1 to 50 of 60"),
    }

    def timed(request, words):
        def check(_):
            response = request()
            assert (response.status_code, words in response.text) == (200, True), words

        return measuring.median_call(check, lambda: None, 5)

    figures = {
        title: timed(lambda url=url: browser.get((RUNS + url).replace("workflowrun/../", "")), words)
        for title, (url, words) in wanted.items()
    }
    figures["The confirmation to resume all"] = timed(
        lambda: _select_all(browser, "", "resume"), "be resumed"
    )
    return figures


def bulk(runs):
    """Resumes all failed runs, request by request as a browser would."""
    browser, times = _browser(runs), []
    page = _select_all(browser, "", "resume").text
    while token := re.search(r'name="job" value="([^"]+)"', page):
        began = time.perf_counter()
        page = browser.post(f"{RUNS}bulk/", {"job": token[1]}).text
        times.append(time.perf_counter() - began)
    assert f"{runs // 20 + 1:,} resumed, 0 skipped, 0 failed" in page
    return {"s": max(times), "s in all": sum(times)}


if __name__ == "__main__":
    call_command("migrate", verbosity=0)
    measuring.serve(pages, bulk)
