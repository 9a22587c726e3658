"""Takes over a release's database, finishes its runs, and reports what it saw."""

import json
import re
from pathlib import Path

import responses
from django.contrib.auth.models import User
from django.core.management import CommandError
from django.test import Client as Browser

from workflow_app import Client, Debounce, WorkflowError
from workflow_app.models import WorkflowRun

from . import rows, tasks, workflows
from .tools import hours_later, listed_runs, manage, work_until_idle

ADMIN = "/admin/workflow_app/workflowrun/"


def main(folder):
    saved = rows.restore(folder)
    seen = {"saved": {key: saved.get(key, {}) for key in ("states", "executed", "ids", "tasks")}}
    with hours_later(0.25):
        manage("prune_workflows", "--older-than", "30d")
        seen["tasks_before"] = _task_results(saved)
        seen["pages_before"] = _open_pages()
        seen["before"] = listed_runs()
        seen["keys_before"] = {key.key: key.backlog for key in Client().flow_keys()}
        seen["check"] = _attempt("check_workflows")
        seen["replays"] = {name: _attempt("replay_delivery", "--run", name) for name in saved["states"]}
        seen["new_export_replays"] = {name: _export_and_replay(name) for name in saved["states"]}
    exports = sorted((folder / "exports").iterdir())
    seen["export_replays"] = {file.stem: _attempt("replay_delivery", "--file", file) for file in exports}
    seen["export_check"] = _attempt("check_workflows", folder / "exports")
    seen |= finish_runs(saved)
    with hours_later(300):
        seen["pages_after"] = _open_pages()
        seen["records"] = dict(WorkflowRun.objects.order_by("id").values_list("run_id", "state"))
        seen["after"] = listed_runs()
        seen["endings"] = {name: _ending(name) for name in seen["after"]}
        seen["tasks_after"] = _task_results(saved)
        seen["replays_after"] = {name: _attempt("replay_delivery", "--run", name) for name in saved["states"]}
        seen["keys_after"] = {key.key: key.backlog + key.running for key in Client().flow_keys()}
        manage("prune_workflows", "--older-than", "1h", "--include-resumable")
        seen["after_pruning"] = listed_runs()
    return {**seen, "executed": workflows.executed, "failures": workflows.failures}


def finish_runs(saved):
    client, seen = Client(), {}
    is_since_0_2 = "ids" in saved
    with responses.RequestsMock() as carrier:
        carrier.add_callback("PUT", re.compile(workflows.CARRIER), _ship)
        with hours_later(0.5):
            client.notify("for-waiting", "broadcast")
            client.notify("for-group", "for one run", run_id="group")
            client.notify("for-child", "for the child", run_id="child")
            Browser().post(saved["webhook_url"], "paid", "text/plain")
            client.trigger("waiting", "unborn", run_id="unborn")
            resumed = client.resume("receipt")
            if is_since_0_2:
                seen |= _steer_runs_of_0_2(saved["ids"])
        # The lost attempts are retried after a delay, which the second round sees pass.
        for hours in (2, 4):
            with hours_later(hours):
                work_until_idle()
                live = [log.run_id for log in client.logs(state="running")]
        with hours_later(5):
            if is_since_0_2:
                seen |= _unpause()
        for hours in (100, 241):
            with hours_later(hours):
                work_until_idle("default,reports,stopped")
    return {**seen, "resumed_as": resumed.removeprefix("wfr_"), "live_after_four_hours": sorted(live)}


def _steer_runs_of_0_2(ids):
    client = Client()
    client.notify("paid", True, run_id="saga")
    client.notify("paid", False, run_id="saga-to-fail")
    client.cancel("saga-to-cancel")
    client.notify("go", "late", run_id="racing")
    client.notify("go", "to the first id", run_id="resumed-twice")
    for message in ("two", "three"):
        client.notify("message", message, run_id="generation")
    client.resume(ids["task-to-resume"])
    try:
        refusal = client.resume("undone")
    except WorkflowError as error:
        refusal = str(error)
    clicks = [
        client.notify("approved", f"{key} again", run_id="keyed", idempotency_key=key).outcome
        for key in ("click-1", "click-2")
    ]
    return {
        "resuming_undone": refusal,
        "clicks": clicks,
        "map_progress": client.status("map").progress,
        "unique_created": client.trigger("plain", "again", run_id="unique", unique_for="1d").created,
        "debounced_as": client.trigger("plain", "debounced", debounce=Debounce("document", "1h")),
    }


def _unpause():
    client = Client()
    paused = {
        "keys": {key.key: key.parallelism for key in client.flow_keys() if key.is_paused},
        "queues": [queue.name for queue in client.queues() if queue.is_paused],
        "workflows": client.paused_workflows(),
        "schedules": {each.name: [each.paused, each.last_run_id] for each in client.schedules()},
    }
    client.unpause(key="stopped")
    client.unpause(queue="stopped")
    client.unpause(workflow="shelved")
    return {"paused": paused}


def _task_results(saved):
    return {name: tasks.describe(result["id"]) for name, result in saved.get("tasks", {}).items()}


def _ending(run_id):
    """Unlike the list of runs, the status follows a resume."""
    status = Client().status(run_id)
    return [status.state, status.result if status.state == "succeeded" else status.error]


def _export_and_replay(run_id):
    Path("export.json").write_text(manage("export_workflow_run", run_id))
    return _attempt("replay_delivery", "--file", "export.json")


def _ship(request):
    return 201, {}, json.dumps([json.loads(request.body), request.headers["X-Api-Key"]])


def _attempt(*arguments):
    try:
        return manage(*arguments)
    except CommandError as error:
        return f"CommandError: {error}"


def _open_pages():
    """Each run's page, and one of every other kind that a link leads to."""
    browser = Browser(raise_request_exception=False)
    browser.force_login(User.objects.get_or_create(username="operator", is_staff=True, is_superuser=True)[0])
    pages, links = {}, set()

    def visit(name, path):
        response = browser.get(path)
        pages[name] = [response.status_code, response.content.decode()]
        links.update(re.findall(rf'href="({ADMIN}[\w/-]*)', pages[name][1]))

    visit("list", ADMIN)
    visit("rest of the list", f"{ADMIN}?p=2" if WorkflowRun.objects.count() > 50 else ADMIN)
    runs = dict(WorkflowRun.objects.values_list("run_id", "pk"))
    for run_id, pk in runs.items():
        visit(run_id, f"{ADMIN}{pk}/change/")
    for value in ("payload", "result", "1"):
        visit(f"value {value}", f"{ADMIN}{runs['wfr_succeeded']}/value/{value}/")
    for kind, path in {path.split("/")[-2]: path for path in sorted(links)}.items():
        visit(kind, path)
    return pages
