"""What the app gives to programs, seen on a release's own runs: JSON, the client's values and signals."""

import json
from collections import defaultdict
from contextlib import suppress
from enum import Enum
from functools import partial
from io import StringIO

from django.conf import settings
from django.core.management import CommandError, call_command
from django.test import Client as Browser

from workflow_app import BrokerError, Client, signals

from . import rows
from .names import ELSEWHERE
from .tools import hours_later, manage
from .upgrade import finish_runs

# Their content is the user's, or is keyed by the names of headers.
OPAQUE = {"payload", "result", "output", "header", "headers", "failHeaders", "responseHeader"}
OPAQUE |= {"timeoutHeaders", "progress", "wanted", "effective"}
# Their values are words that programs compare.
WORDS = {"state", "workflowState", "kind", "type", "stepType", "callType", "call_type", "cause", "format"}
INTERNAL = {"raw", "dlq_id", "is_last", "is_refusal", "args", "marker", "action", "route", "signal", "sender"}


def describe(folder):
    saved, facts = rows.restore(folder), defaultdict(list)

    def note(name, value):
        facts[name] += _shape(value)

    def hear(name, **arguments):
        note(f"signal {name}", arguments)

    with hours_later(0.25):
        _read_runs(note, saved)
    for name in ELSEWHERE["signals"]:
        getattr(signals, name).connect(partial(hear, name), weak=False)
    finish_runs(saved)
    with hours_later(300):
        _steer_runs(note)
    return {name: list(each) for name, each in facts.items()}


def _shape(value, path="", name=""):
    """Each field's path, and its type wherever it has a value."""
    if path:
        yield path
    if name in OPAQUE or value is None:
        return
    if isinstance(value, str):
        yield f"{path} may be {getattr(value, 'value', value)}" if name in WORDS else f"{path}: text"
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield f"{path} = {value}" if name in ("version", "status code") else f"{path}: number"
    elif isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        for item in value:
            yield from _shape(item, f"{path}[]")
    elif isinstance(value, dict):
        for key in value.keys() - INTERNAL:
            yield from _shape(value[key], f"{path}.{key}".lstrip("."), key)
    elif type(value).__module__.startswith("workflow_app") and not isinstance(value, Enum):
        members = {key: getattr(value, key) for key in dir(value) if not key.startswith("_")}
        yield from _shape({key: each for key, each in members.items() if not callable(each)}, path)
    else:
        yield f"{path}: {type(value).__name__}"


def _command(note, *arguments, shown=None):
    output = StringIO()
    with suppress(CommandError):
        call_command(*arguments, "--json", stdout=output, stderr=StringIO())
    for line in output.getvalue().splitlines():
        note(f"output of {shown or ' '.join(arguments)} --json", json.loads(line))


def _request(note, method, route, body=None, headers=None, **parts):
    headers = {"Authorization": f"Bearer {settings.WORKFLOW['API_TOKEN']}", **(headers or {})}
    path, data = f"/engine/v2/{route.format(**parts)}", "" if body is None else json.dumps(body)
    response = Browser().generic(method, path, data, "application/json", headers=headers)
    reply = {"status code": response.status_code, "body": response.json()}
    note(f"HTTP {method} {route}", reply)
    return reply["body"]


def _read_runs(note, saved):
    client, get = Client(), partial(_request, note, "GET")
    _command(note, "workflow_runs")
    for name in saved["states"]:
        _command(note, "workflow_runs", name, shown="workflow_runs RUN_ID")
        note("value of Client.status()", client.status(name))
        note("export file", json.loads(manage("export_workflow_run", name)))
    note("value of BrokerError()", BrokerError("Refused.", 400))
    note("value of Client.logs()", list(client.logs()))
    note("value of Client.failed()", list(client.failed()))
    note("value of Client.waiters()", client.waiters("for-waiting"))
    note("value of Client.flow_keys()", client.flow_keys())
    note("value of Client.queues()", client.queues())
    note("value of Client.schedules()", client.schedules())
    _command(note, "workflow_flow")
    _command(note, "workflow_schedules")
    for route in (
        "workflows/logs?count=100",
        "workflows/events?workflowRunId=wfr_succeeded",
        "dlq",
        "flowControl",
    ):
        get(route)
    get("workflows/dlq/{id}", id=get("workflows/dlq")["messages"][0]["dlqId"])
    get("workflows/runs/{run}", run="wfr_group")
    get("waiters/{event}", event="for-waiting")
    get("flowControl/{key}", key="slots")
    get("workflows/runs/wfr_unknown")
    get("workflows/logs?unknown=filter")
    get("workflows/logs?qstash_token=wrong", headers={"Authorization": ""})


def _steer_runs(note):
    post, delete = (partial(_request, note, method) for method in ("POST", "DELETE"))
    url = f"{settings.WORKFLOW['BASE_URL']}/flows/plain/"

    def start(name, target):
        return Client().trigger(target, name, run_id=name)

    def failed_id():
        _command(note, "trigger_workflow", "refusing", "--wait", shown="trigger_workflow --wait")
        return _request(note, "GET", "workflows/dlq")["messages"][0]["dlqId"]

    _command(note, "trigger_workflow", "plain", "--wait", shown="trigger_workflow --wait")
    for action in ("resume", "restart"):
        post(f"workflows/dlq/{action}/{{id}}", id=failed_id())
        post(f"workflows/dlq/{action}?dlqIds={{id}}", id=failed_id())
    delete("workflows/dlq/{id}", id=failed_id())
    delete("workflows/dlq?dlqIds={id}", id=failed_id())

    for name in ("one", "two", "three"):
        start(name, "waiting")
    manage("workflow_worker", "--burst")
    note("value of Client.notify()", Client().notify("for-one"))
    post("notify/{event}", "data", event="for-two")
    post("notify/{run}/{event}", "data", run="wfr_three", event="for-three")

    # No worker runs from here on, so none of these is delivered.
    _command(note, "trigger_workflow", "plain", shown="trigger_workflow")
    for _ in range(2):
        post("trigger/{url}", "payload", {"Upstash-Workflow-RunId": "twice"}, url=url)
    post("batch/trigger", [{"destination": url}])
    post("publish/{url}", "payload", url=url)
    post("batch", [{"destination": url}])
    run = {"Upstash-Workflow-RunId": start("four", "plain"), "Upstash-Workflow-Url": url}
    step = {"stepId": 1, "stepName": "wait", "stepType": "Wait", "concurrent": 1}
    wait = {"url": url, "timeout": "60s", "timeoutUrl": url, "timeoutHeaders": {}, "step": step}
    post("wait/{event}", wait, run, event="for-four")
    delete("workflows/runs/{run}", run=start("five", "plain"))
    delete("workflows/runs/{run}?cancel=false", "result", run=start("six", "plain"))
    delete("workflows/runs?workflowRunIds={run}", run=start("seven", "plain"))
