"""One bad step, connection or old worker hurts only itself. With real workers, on PostgreSQL."""

import pytest
from django.core.management import CommandError, call_command
from django.db import transaction

from tests.support.processes import eventually
from tests.support.relay import Relay
from tests.workers.project.models import Write
from tests.workers.project.untidy import Queries, QueriesTwice
from tests.workers.project.workflows import HoldsTheGil, KillsLater, OneStep, Patched, Quick, Writes
from tests.workers.runs import query, sessions, sessions_waiting_for_a_lock
from workflow_app import Client, FlowControl
from workflow_app.models import EngineMessage, EngineWorker

from .conftest import LEASE, connect


@pytest.fixture
def relay(server):
    with Relay(server.port) as relay:
        yield relay


def grant_all(role):
    for kind in ("TABLES", "SEQUENCES"):
        query(f"GRANT ALL ON ALL {kind} IN SCHEMA public TO {role}")


def test_a_step_that_kills_its_worker_fails_no_other_run(deployment, runs, desk):
    [bad] = runs.start(KillsLater)
    good = runs.start(OneStep, 10)
    supervisor = deployment.start("workflow_worker", "--processes", 1)

    # Twice they are all in flight at the crash.
    for crashes in (1, 2):
        runs.visitors(10 * crashes)
        runs.visitors(1, "kill")[0].release()
        supervisor.says("died with signal 9", crashes)

    # A good step ends only if it is alone.
    def go_on():
        if desk.present("kill"):
            desk.present("kill")[0].release()
        elif (steps := desk.present()[20:]) and EngineMessage.objects.filter(state="leased").count() == 1:
            steps[0].release()
        return runs.log(bad).state == "failed"

    eventually(go_on)
    desk.open("step")
    assert runs.log(bad).error.startswith("WorkerLost")
    runs.results(*good)


@pytest.mark.parametrize("supervised", [True, False])
def test_a_step_that_holds_the_gil_past_the_lease_fails_no_other_run(supervised, deployment, runs, desk):
    if supervised:
        deployment.worker("--processes", 2).worker_pids(2)
    else:
        deployment.workers(2)
    good = runs.start(OneStep, 10)
    runs.visitors(10)
    desk.open("gil")

    [bad] = runs.start(HoldsTheGil, key="one", seconds=2 * LEASE)

    eventually(lambda: desk.visits("gil"))
    if supervised:
        runs.results(bad)
        assert (len(desk.visits("gil")), len(desk.visits())) == (1, 10)
    else:
        eventually(lambda: len(desk.visits("gil")) >= 2)
    desk.open("step")
    runs.results(*good)


@pytest.mark.parametrize("reuse", [{"CONN_MAX_AGE": None}, {"OPTIONS": {"pool": True}}], ids=["kept", "pool"])
def test_silent_connections_are_given_up(reuse, deployment, relay, runs, desk):
    connect(deployment, PORT=relay.port, **reuse)
    worker = deployment.worker()
    ended = runs.start(Queries, 2)
    leaves_spare, ends_meanwhile = runs.visitors(2)
    [queries_meanwhile] = runs.start(QueriesTwice)
    runs.visitors(3)
    leaves_spare.release()
    runs.results(leaves_spare.run_id)

    relay.silence()
    desk.open("step")

    runs.results(*ended, queries_meanwhile, *runs.start(Queries, 3, {"retries": 0}))
    assert [each.retried for each in desk.visits() if each.run_id == ends_meanwhile.run_id] == [0]
    worker.says("has been silent for 1 s, and is given up")
    worker.says("A step's connection to the database is silent")

    relay.silence()
    worker.terminate()
    assert worker.exit_status() == 0


def test_a_slow_query_is_not_taken_for_a_silent_one(deployment, runs, desk):
    worker = deployment.worker()
    [run_id] = runs.start(QueriesTwice, 1, {"retries": 0})
    runs.visitors(1)

    with transaction.atomic():
        query(f"LOCK TABLE {Write._meta.db_table}, {EngineMessage._meta.db_table}")
        desk.open("step")
        worker.says("is given up", 2)
        # No statement that was given up is left waiting on the server.
        eventually(lambda: sessions_waiting_for_a_lock() == 2)

    assert runs.results(run_id) == [worker.pid]


def test_steps_that_hang_lose_their_connections_and_are_bounded_and_the_probe_tells(deployment, runs, desk):
    deployment.configure(DELIVERY_TIMEOUT=0.5)
    worker = deployment.worker("--concurrency", 3)
    run_ids = runs.start(Queries, 20, {"retries": 0})

    eventually(lambda: EngineWorker.objects.filter(problem__regex="^1[2-4] ").exists())

    eventually(lambda: sessions() == 2 and not EngineMessage.objects.filter(state="leased").exists())
    hung = len(desk.visits())
    assert 12 <= hung < 15
    with pytest.raises(CommandError, match=r"needs a restart: 1\d of its steps timed out and still hang"):
        call_command("workflow_worker", "--probe")
    worker.says("This worker needs a restart")

    desk.open("step")
    assert sum(log.state == "succeeded" for log in runs.ended(*run_ids)) == 20 - hung
    eventually(lambda: EngineWorker.objects.filter(problem="").exists())


def test_a_worker_that_is_cut_off_in_an_atomic_step_keeps_no_receipt_or_slot(
    deployment, server, relay, runs, desk
):
    query("CREATE ROLE owner; CREATE ROLE app LOGIN NOINHERIT IN ROLE owner")
    grant_all("owner")
    connect(deployment, PORT=relay.port, USER="app", OPTIONS={"assume_role": "owner"})
    deployment.worker()
    desk.open("before", "committed")
    run_ids = runs.start(Writes, 2, {"flow_control": FlowControl("slot", parallelism=1)})
    runs.visitors(1, "inside")
    connect(deployment, PORT=server.port)
    other = deployment.worker()

    relay.silence(new_ones_too=True)
    desk.open("inside")

    assert runs.results(*run_ids) == [other.pid] * 2
    assert Write.objects.count() == 2
    other.says("Ended the transaction of an atomic step that has lost its lease.")


def test_a_stricter_limit_on_idle_transactions_holds_in_an_atomic_step(deployment, runs, desk):
    connect(deployment, OPTIONS={"options": "-c idle_in_transaction_session_timeout=500ms"})
    deployment.configure(LEASE=30)
    deployment.worker()
    desk.open("before")
    runs.start(Writes)
    runs.visitors(1, "inside")

    eventually(
        lambda: not query("SELECT count(*) FROM pg_locks WHERE relation = %s::regclass", Write._meta.db_table)
    )


def test_old_workers_cost_the_runs_of_a_new_release_no_attempt(deployment, runs, desk):
    deployment.configure(LEASE=6)
    desk.open("step")
    deployment.settings.update(RELEASE=2)
    new = deployment.worker("--concurrency", 2)
    deployment.settings.update(RELEASE=1, UNKNOWN_WORKFLOWS=["Quick"])
    old = deployment.worker()

    patched, added = runs.start(Patched, 12, {"retries": 0}), runs.start(Quick, 12, {"retries": 0})

    assert runs.results(*added) == [new.pid] * 12
    runs.results(*patched)
    old.says("hands it back")
    assert old.lines(" failed, attempt") == []


def test_a_run_that_no_worker_has_the_code_for_fails_and_can_be_resumed(deployment, runs):
    deployment.configure(LEASE=0.3)
    deployment.settings.update(UNKNOWN_WORKFLOWS=["Quick"])
    old = deployment.worker()

    [log] = runs.ended(*runs.start(Quick, 1, {"retries": 0}))

    assert log.error.startswith("UnknownWorkflow")
    old.destroy()
    deployment.configure(LEASE=LEASE)
    deployment.settings.update(UNKNOWN_WORKFLOWS=[])
    new = deployment.worker()
    assert runs.results(Client().resume(log.run_id)) == [new.pid]


def test_a_connection_that_is_refused_costs_an_atomic_step_no_attempt(deployment, runs, desk):
    query("CREATE ROLE limited LOGIN CONNECTION LIMIT 10")
    grant_all("limited")
    connect(deployment, USER="limited")
    worker = deployment.worker()
    desk.open("before", "committed")
    run_ids = runs.start(Writes, 40, {"retries": 0})

    worker.says("too many connections")
    desk.open("inside")

    runs.results(*run_ids)
    assert Write.objects.count() == 40
    assert worker.lines(" failed, attempt") == []
