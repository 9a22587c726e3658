"""Workers outlive a restart of PostgreSQL, and lose nothing."""

import re

import pytest
from django.db import connection

from tests.support.postgres import Postgres
from tests.support.processes import Deployment, database_settings
from tests.workers.project.models import Write
from tests.workers.project.workflows import OneStep, Quick, Writes
from tests.workers.runs import LEASE, Runs, outlast_lease


@pytest.fixture(scope="module")
def server():
    with Postgres() as server:
        with Deployment(database_settings(server.url())) as deployment:
            deployment.migrate()
        yield server


@pytest.fixture
def deployment(server):
    with Deployment(database_settings(server.url())) as deployment:
        deployment.configure(LEASE=LEASE)
        yield deployment


def start_again(server):
    server.start()
    connection.close()


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_an_outage_longer_than_the_lease_repeats_no_step(mode, server, deployment, desk):
    runs = Runs(desk)
    workers = deployment.workers(2, "--concurrency", 2)
    run_ids = runs.start(OneStep, 4, {"retries": 0})
    ends_meanwhile, *_ = runs.visitors(4)

    server.stop(mode)
    ends_meanwhile.release()
    outlast_lease()
    start_again(server)
    outlast_lease()
    desk.open("step")

    runs.results(*run_ids, *runs.start(Quick))
    assert len(desk.visits()) == 4
    for worker in workers:
        pauses = re.findall(r"The database failed; trying again in ([\d.]+) s", worker.output)
        assert pauses[:3] == ["0.05", "0.10", "0.20"]
        assert "Traceback" not in worker.output


def test_an_atomic_step_whose_transaction_a_crash_ends_writes_once(server, deployment, desk):
    runs = Runs(desk)
    deployment.worker()
    desk.open("before", "committed")
    [run_id] = runs.start(Writes)
    runs.visitors(1, "inside")

    server.stop("immediate")
    start_again(server)
    desk.open("inside")

    runs.results(run_id)
    assert [each.retried for each in desk.visits("inside")] == [0, 1]
    assert Write.objects.filter(run_id=run_id).count() == 1


def test_a_draining_worker_keeps_its_outcome_until_the_database_is_back(server, deployment, desk):
    runs = Runs(desk)
    worker = deployment.worker()
    [run_id] = runs.start(OneStep)
    runs.visitors(1)

    server.stop()
    worker.terminate()
    desk.open("step")
    worker.says("The database failed", times=3)
    start_again(server)

    assert worker.exit_status() == 0
    assert [step.output for step in runs.log(run_id).steps] == [worker.pid]
    deployment.manage("workflow_worker", "--burst")
    assert runs.results(run_id) == [worker.pid]


def test_a_worker_that_starts_before_its_database_waits_for_it(server, deployment, desk):
    runs = Runs(desk)
    server.stop()
    patient, stopped = deployment.start("workflow_worker"), deployment.start("workflow_worker")
    try:
        for worker in (patient, stopped):
            worker.says("The database failed", times=2)
        stopped.terminate()
        assert stopped.exit_status() == 0
    finally:
        start_again(server)

    assert runs.results(*runs.start(Quick)) == patient.worker_pids(1)
