"""Workers beside a database that is locked, drops them, or refuses what they write."""

import json
import sqlite3
import time
from contextlib import closing, contextmanager

import pytest
from django.db import connection, transaction

from tests.support.processes import Deployment, eventually
from workflow_app import Client, FlowControl
from workflow_app.host.database import writing
from workflow_app.models import EngineEntry, EngineKey, EngineMessage, EngineRun

from .project.models import Write
from .project.workflows import Counts, OneStep, Quick, Writes
from .runs import LEASE, on_postgresql, on_sqlite, outlast_lease, sessions_waiting_for_a_lock


def execute(*statements):
    with connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)


@contextmanager
def refusing_results_of(run_id):
    table, run = EngineEntry._meta.db_table, EngineRun.objects.get(run_id=run_id).pk
    trigger = f"CREATE TRIGGER refuse BEFORE INSERT ON {table} FOR EACH ROW WHEN (NEW.run = '{run}')"
    if connection.vendor == "sqlite":
        execute(f"{trigger} BEGIN SELECT RAISE(ABORT, 'Not this one'); END")
        undo = "DROP TRIGGER refuse"
    else:
        function = "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql"
        execute(f"{function} AS $$BEGIN RAISE 'Not this one'; END$$", f"{trigger} EXECUTE FUNCTION refuse()")
        undo = "DROP FUNCTION refuse CASCADE"
    try:
        yield
    finally:
        execute(undo)


def test_a_batch_that_fails_is_settled_singly_with_nothing_executed_again(deployment, runs, desk):
    worker = deployment.worker()
    runs.start(OneStep, 7, {"retries": 0})
    others = [each.run_id for each in runs.visitors(7)]
    refused = others.pop(3)

    with refusing_results_of(refused):
        with writing():
            if connection.vendor == "postgresql":
                execute(f"LOCK TABLE {EngineMessage._meta.db_table}")
            desk.open("step")
            time.sleep(0.2)  # the outcomes gather into a batch while the dispatcher is locked out
        assert runs.results(*others) == [worker.pid] * 6
        [log] = runs.ended(refused)

    assert log.state == "failed"
    assert "Not this one" in log.error
    assert len(desk.visits()) == 7
    worker.says(f"Run {refused}: an outcome cannot be stored")


@on_sqlite
def test_on_sqlite_without_wal_or_immediate_everyone_waits_out_a_long_transaction(
    deployment, database, tmp_path, runs, desk
):
    name = str(tmp_path / "plain.sqlite3")
    with closing(sqlite3.connect(name)) as copy:
        connection.connection.backup(copy)
        copy.execute("PRAGMA journal_mode=DELETE")
    # The transaction outlasts both the lease and SQLite's timeout, which are scaled down alike.
    with Deployment({**database, "NAME": name, "OPTIONS": {"timeout": 60}}) as plain:
        plain.settings["DATABASES"]["default"]["OPTIONS"] = {"timeout": 1}
        plain.configure(LEASE=LEASE)
        workers = plain.workers(2, "--concurrency", 2)
        desk.open("before", "committed")
        run_ids = runs.start(OneStep, 3)
        runs.visitors(3)
        run_ids += runs.start(Writes)
        runs.visitors(1, "inside")

        web = plain.start("trigger_workflow", "quick", "{}", "--json")
        outlast_lease()
        desk.open("inside")

        assert web.exit_status() == 0, web.output
        desk.open("step")
        runs.results(*run_ids, json.loads(web.output)["run_id"])
        assert (len(desk.visits()), len(desk.visits("inside"))) == (3, 1)

        counts = runs.results(*runs.start(Counts, 6, {"retries": 0}))
        assert sorted(count for each in counts for count in each) == list(range(1, 19))
        assert [each.lines("Run ") for each in workers] == [[], []]


@on_postgresql
@pytest.mark.parametrize("operation", ["notify", "cancel"])
def test_a_callers_long_transaction_holds_up_only_the_run_that_it_touches(operation, deployment, runs, desk):
    deployment.configure(LEASE=LEASE)
    deployment.workers(2)
    runs.start(OneStep, 2)
    held, free = runs.visitors(2)

    with transaction.atomic():
        if operation == "notify":
            Client().notify("news", run_id=held.run_id)
        else:
            Client().cancel(held.run_id)
        time.sleep(0.5)  # its step is now reported as running
        held.release()
        outlast_lease()
        free.release()
        runs.results(free.run_id)
        transaction.set_rollback(True)

    assert runs.results(held.run_id) == [held.pid]
    assert len(desk.visits()) == 2


@on_postgresql
def test_a_worker_that_freezes_holding_a_key_does_not_keep_it(deployment, runs, desk):
    deployment.configure(LEASE=LEASE)
    frozen = deployment.worker()
    limited = {"flow_control": FlowControl("slot", parallelism=1)}
    runs.results(*runs.start(Quick, 1, limited))
    # With a deadline, the run ends in a transaction of several round trips.
    run_ids = runs.start(OneStep, 1, {**limited, "run_timeout": "1h"})
    runs.visitors(1)
    with transaction.atomic():
        EngineKey.objects.select_for_update().get()
        desk.open("step")
        eventually(sessions_waiting_for_a_lock)
        frozen.freeze()

    other = deployment.worker()

    assert runs.results(*run_ids) == [other.pid]
    frozen.thaw()
    other.destroy()
    assert runs.results(*runs.start(Quick, 1, limited)) == [frozen.pid]


@on_postgresql
def test_dropped_connections_cost_no_step_an_attempt(deployment, database, runs, desk):
    deployment.settings["DATABASES"] = {"default": {**database, "CONN_MAX_AGE": None}}
    worker = deployment.worker("--concurrency", 1)
    runs.results(*runs.start(Counts))
    in_flight = runs.start(OneStep, 1, {"retries": 0})
    runs.visitors(1)

    execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    desk.open("step")

    runs.results(*in_flight, *runs.start(Counts, 1, {"retries": 0}))
    assert Write.objects.count() == 6
    assert len(desk.visits()) == 1
    assert worker.lines("Run ") == []
