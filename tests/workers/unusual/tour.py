"""Uses the app from inside the project, and prints what it sees as JSON."""

import json
from datetime import datetime

from django.core.management import call_command
from django.db import connections, transaction
from django.test import Client as Browser

from workflow_app import Client
from workflow_app.models import WorkflowRun

from .models import Member
from .urls import Greet


def tour():
    for alias in ("default", "workflows"):
        call_command("migrate", run_syncdb=True, database=alias, verbosity=0)
    for alias in ("default", "workflows"):
        with transaction.atomic(alias):
            Greet.trigger(run_id=f"rolled-back-on-{alias}")
            transaction.set_rollback(True, alias)
    with transaction.atomic():
        Client().notify("name", "world", run_id=Greet.trigger(run_id="greeted"))
        Greet.trigger(run_id="waiting")
    call_command("workflow_worker", burst=True, verbosity=0, skip_checks=False)

    browser = Browser()
    browser.force_login(Member.objects.create(email="staff@example.com", is_superuser=True))
    run = WorkflowRun.objects.get(run_id="wfr_greeted")
    runs = "/admin/workflow_app/workflowrun/"
    seen = {
        "states": dict(WorkflowRun.objects.values_list("run_id", "state")),
        "result": run.result,
        "steps": [step.name for step in run.steps.all()],
        "age": (datetime.now() - run.created_at).total_seconds(),
        "pages": [
            browser.get(url, follow=True).content.decode() for url in (runs, f"{runs}{run.pk}/change/")
        ],
        "tables": connections["default"].introspection.table_names(),
    }
    print(json.dumps(seen))
