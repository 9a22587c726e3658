"""No statement's work grows with the backlog. PostgreSQL's plans say how many rows each went through."""

import re

from django.core.management import call_command
from django.db import connection

from tests.support.processes import eventually
from tests.workers.project.workflows import OneStep, Quick, Waits
from tests.workers.runs import query
from workflow_app import Client, FlowControl
from workflow_app.models import EngineEntry, EngineMessage, EngineRun, WorkflowRun

BACKLOG = 100_000
WAITERS = 2500
MAX_ROWS = 10_000

WATCHED = {
    "statement_timeout": "'1s'",
    "session_preload_libraries": "auto_explain",
    "auto_explain.log_min_duration": "1",
    "auto_explain.log_analyze": "on",
    "auto_explain.log_timing": "off",
}


def copy_run(run_id, count):
    """Without its record. To trigger so many would take minutes."""
    pk = EngineRun.objects.get(run_id=run_id).id
    suffixed = {
        EngineRun: ("id", "run_id", "root"),
        EngineEntry: ("run", "message_id"),
        EngineMessage: ("run", "id", "root"),
    }
    for model, names in suffixed.items():
        table = model._meta.db_table
        columns = [each.column for each in model._meta.concrete_fields]
        values = [f'"{name}" || n' if name in names else f'"{name}"' for name in columns]
        query(
            f'INSERT INTO {table} ("' + '", "'.join(columns) + f'") SELECT {", ".join(values)} '
            f"FROM {table}, generate_series(1, {count}) n WHERE {names[0]} = %s",
            pk,
        )


def long_plans(log):
    for plan in log.split(" plan:")[1:]:
        nodes = re.findall(r"actual rows=([\d.]+) loops=(\d+)\)((?:\n(?!.*->).*)*)", plan)
        for rows, loops, details in nodes:
            removed = sum(map(int, re.findall(r"Rows Removed by .*: (\d+)", details)))
            if (float(rows) + removed) * int(loops) > MAX_ROWS:
                yield re.sub(r"('[^']*',\s?){5,}|[\w,]{200,}", "...", plan)
                break


def test_claims_wakes_cancels_broadcasts_and_prunes_do_not_go_through_a_backlog(deployment, server, runs):
    deployment.configure(LEASE=30)
    [waiter] = runs.start(Waits, event="news")
    deployment.manage("workflow_worker", "--burst")
    copy_run(waiter, WAITERS - 1)
    [held] = runs.start(Quick, 1, {"flow_control": FlowControl("slow", rate=5, period=1)})
    copy_run(held, BACKLOG - 1)
    query("ANALYZE")
    for name, value in WATCHED.items():
        query(f"ALTER DATABASE {connection.settings_dict['NAME']} SET {name} = {value}")
    connection.close()
    client, start = Client(), len(server.log)

    [behind] = runs.start(Quick)
    worker = deployment.worker()
    assert runs.results(behind) == [worker.pid]
    eventually(lambda: WorkflowRun.objects.filter(state="succeeded").count() > 11)  # the key has woken twice
    worker.terminate()
    assert worker.exit_status() == 0
    assert client.cancel(*(f"{held}{number}" for number in range(90_000, 90_200))) == 200
    runs.start(OneStep, 3)
    assert client.cancel(workflow=OneStep) == 3
    assert len(client.notify("news")) == WAITERS
    call_command("prune_workflows", "--older-than", "0s")
    assert not list(client.logs(behind))

    plans = {re.sub(r"\d+", "", each)[:150]: each for each in long_plans(server.log[start:])}
    assert not plans, "\n".join(plans.values())
