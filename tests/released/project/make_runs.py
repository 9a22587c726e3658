"""Run by a release: leaves a run in each state, and saves the tables as a killed worker would leave them."""

import re
import threading
import traceback
from datetime import datetime, timezone
from unittest import mock

import responses
from django.db import connection
from django.utils import translation

from tests.support.processes import PATIENCE, eventually
from workflow_app import Client, Debounce, FlowControl, Schedule
from workflow_app.models import RunStep, WorkflowRun

from . import rows, tasks, workflows
from .tools import HOUR, START, configure, hours_later, listed_runs, manage, work_until_idle

EXPORTED = [
    "queued",
    "retrying",
    "sleeping",
    "webhook",
    "group",
    "call-retrying",
    "parent",
    "receipt",
    "succeeded",
    "half-undone",
    "half-canceled",
    "racing",
    "raced",
    "map",
    "generation",
    "encrypted",
]
KEY = "b25seS1mb3ItdGVzdHMtb25seS1mb3ItdGVzdHMtISE="
# The ids that the app chose, by the names that the tests use
ids = {}


def main(folder):
    manage("migrate")
    workflows.outage.set()
    responses.start()
    responses.put(f"{workflows.CARRIER}/call-retrying", status=503)
    responses.add_callback("PUT", f"{workflows.CARRIER}/call-in-flight", lambda request: workflows.hang())
    _hide_this_machine()
    configure(
        LARGE_VALUE_STORAGE="values", LARGE_VALUE_SIZE=8000, MIDDLEWARE=[f"{workflows.__name__}.Language"]
    )
    with hours_later(-0.5):
        _make_schedules()
    with hours_later(0):
        _make_resting_runs()
        _make_runs_with_options()
        _make_runs_with_control_flow()
        _make_tasks()
        _make_encrypted_runs()
        _make_paused_runs()
        _make_runs_in_flight()
        configure(ENCRYPTION_KEYS=[KEY])
        states = {name: run["state"] for name, run in listed_runs().items()}
        rows.save(
            folder,
            states=states,
            executed=workflows.executed,
            webhook_url=workflows.webhook_urls[0],
            ids=ids,
            tasks={name: tasks.describe(each) for name, each in ids.items() if name.startswith("task-")},
        )
        if connection.vendor == "sqlite":
            (folder / "exports").mkdir()
            for name in EXPORTED:
                (folder / "exports" / f"{name}.json").write_text(manage("export_workflow_run", name))


def _start(name, target, **options):
    Client().trigger(target, name, run_id=name, **options)


def _make_resting_runs():
    _start("succeeded", "plain", label="done")
    _start("delayed", "plain", delay="1h")
    _start("rate-spent", "rated")
    _start("retrying", "retrying")
    _start("retuned", "retuned")
    _start("sleeping", "sleeping")
    for name in ("waiting", "timing-out", "canceled"):
        _start(name, "waiting")
    _start("unconsumed", "waitinglater")
    _start("webhook", "hooked")
    _start("group", "group")
    _start("call-retrying", "calling")
    _start("parent", "parent")
    _start("receipt", "charging")
    _start("refused", "refusing")
    work_until_idle()
    Client().cancel("canceled")
    Client().notify("for-unconsumed", "kept", run_id="unconsumed")
    Client().notify("for-unborn", "kept", run_id="unborn")


def _make_schedules():
    """Each ticks at 09:00 and 10:00 UTC on the day of the start."""
    for name in ("daily", "paused"):
        options = {"timezone": "Europe/Berlin", "overlap": "queue", "catch_up": "1d", "label": "ticked"}
        Client().schedule(name, "scheduled", Schedule("0 10,11 5 1 *", payload=name, **options))
    Client().pause(schedule="paused")


def _make_runs_with_options():
    client, tenant = Client(), {"X-Tenant": "seven"}
    settings = {"retries": 5, "retry_delay": "7000", "flow_control": FlowControl("own", 4), "priority": 3}
    with translation.override("de"):
        _start("configured", "configured", headers=tenant, label=["a", "b"], queue="reports", **settings)
    _start("doomed", "doomed", headers=tenant, retries=1, retry_delay="0")
    _start("unreported", "unreported", retry_delay=workflows.AN_HOUR)
    _start("overdue", "waiting", run_timeout="3h")
    _start("unique", "plain", unique_for="1d")
    ids["debounced"] = client.trigger("plain", "replaced", debounce=Debounce("document", "1h"), label="first")
    _start("keyed", "approving")
    client.notify("approved", "first click", run_id="keyed", idempotency_key="click-1")
    _start_large("large")
    work_until_idle("default,reports")


def _start_large(name):
    Client().trigger("carrying", [name, workflows.LARGE], run_id=name, headers={"X-Tenant": "seven"})
    Client().notify("go", f"{workflows.LARGE}event", run_id=name)


def _make_runs_with_control_flow():
    client = Client()
    for name in ("saga", "saga-to-fail", "saga-to-cancel", "half-undone", "half-canceled"):
        _start(name, "booking")
    _start("undone", "undone")
    for name in ("racing", "race-to-time-out", "raced"):
        _start(name, "racing")
    _start("map", "mapping")
    client.trigger("endless", [], run_id="generation", headers={"X-Tenant": "seven"})
    _start("resumed-twice", "stumbling")
    work_until_idle()
    client.notify("paid", False, run_id="half-undone")
    client.cancel("half-canceled")
    client.notify("go", "early", run_id="raced")
    client.notify("message", "one", run_id="generation")
    resumed = client.resume("resumed-twice")
    work_until_idle()
    client.resume(resumed)
    work_until_idle()


def _enqueue(name, backend="default", using=None, **arguments):
    ids[name] = tasks.send.using(backend=backend, **using or {}).enqueue(name, **arguments).id


def _make_tasks():
    later = datetime.fromtimestamp(START + HOUR, timezone.utc)
    _enqueue("task-delayed", using={"run_after": later, "priority": 7})
    _enqueue("task-canceled", using={"run_after": later})
    _enqueue("task-succeeded")
    _enqueue("task-recovered", "patient", failures=1)
    _enqueue("task-retrying", "patient", failures=3)
    _enqueue("task-failed", "hasty", failures=2)
    _enqueue("task-to-resume", "hasty", failures=2)
    _enqueue("task-resumed", failures=1)
    work_until_idle()
    Client().cancel(ids["task-canceled"])
    Client().resume(ids["task-resumed"])
    work_until_idle()


def _make_encrypted_runs():
    configure(ENCRYPTION_KEYS=[KEY])
    _start("encrypted", "sleeping")
    _start("encrypted-refused", "refusing")
    _start_large("encrypted-large")
    _enqueue("task-encrypted", "patient", failures=2)
    work_until_idle()
    configure(ENCRYPTION_KEYS=[])


def _make_paused_runs():
    client = Client()
    client.pause(key="stopped")
    client.set_limit("stopped", parallelism=2)
    client.pause(queue="stopped")
    client.pause(workflow="shelved")
    _start("paused-key", "plain", flow_control=FlowControl("stopped", 9))
    _start("paused-queue", "plain", queue="stopped")
    _start("paused-workflow", "shelved")


def _make_runs_in_flight():
    def hang(name, target):
        _start(name, target)
        assert workflows.hanging.acquire(timeout=PATIENCE)

    threading.Thread(target=manage, args=["workflow_worker", "--concurrency", 4], daemon=True).start()
    hang("running", "limited")
    _start("held-by-slots", "limited")
    _start("held-by-rate", "rated")
    eventually(lambda: sum(key.backlog for key in Client().flow_keys()) == 3)
    hang("call-in-flight", "calling")
    hang("crashed", "crashing")
    eventually(RunStep.objects.filter(run__run_id="wfr_crashed", name="charge", state="running").exists)
    for name, backend in (("task-running", "patient"), ("task-lost", "default")):
        _enqueue(name, backend, hangs=True)
        assert workflows.hanging.acquire(timeout=PATIENCE)
        eventually(WorkflowRun.objects.filter(run_id=ids[name], state="running").exists)
    # All four threads hang, so nothing takes this one.
    _start("queued", "plain", headers={"X-Tenant": "seven"}, label=["a", "b"], retries=1)


def _hide_this_machine():
    """Keep its name and its folders out of the heartbeats and the stacks."""
    format_lines = traceback.TracebackException.format

    def without_folders(*arguments, **options):
        return [re.sub(r'File "[^"]*/', 'File "', line) for line in format_lines(*arguments, **options)]

    mock.patch("socket.gethostname", return_value="example").start()
    mock.patch.object(traceback.TracebackException, "format", without_folders).start()
