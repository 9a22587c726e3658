"""Two workers and a client on a PostgreSQL that its owner has tuned."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from uuid import uuid4

import pytest
from django.db import connection, transaction

from tests.support.processes import Deployment, default_database, eventually
from workflow_app import Client
from workflow_app.models import OutboxItem

from . import racing
from .project.models import Write
from .project.workflows import OneStep
from .runs import on_postgresql, query

pytestmark = on_postgresql

# The level that each gives, with Django's options and the server's default. 3 and 4 are psycopg's numbers.
TUNINGS = {
    "repeatable read by Django": ("repeatable read", {"isolation_level": 3}, "read committed"),
    "serializable by Django": ("serializable", {"isolation_level": 4}, "read committed"),
    "repeatable read by the server": ("repeatable read", {}, "repeatable read"),
    "serializable by the server": ("serializable", {}, "serializable"),
    "prepared statements": (
        "read committed",
        {"server_side_binding": True, "prepare_threshold": 0},
        "read committed",
    ),
}


@pytest.fixture(scope="module", params=TUNINGS)
def tuning(request):
    return TUNINGS[request.param]


@pytest.fixture(scope="module")
def tuned(tuning, deploy, database):
    _, options, default = tuning
    with deploy():
        query(f"ALTER DATABASE {database['NAME']} SET default_transaction_isolation = '{default}'")
        try:
            with Deployment({**database, "OPTIONS": options}, racing.__name__) as deployment:
                deployment.workers(2)
                yield deployment
        finally:
            query(f"ALTER DATABASE {database['NAME']} RESET default_transaction_isolation")


@pytest.fixture
def no_complaints(tuned):
    before = {worker: worker.output for worker in tuned.processes}
    yield
    lines = [line for worker, old in before.items() for line in worker.output.removeprefix(old).splitlines()]
    assert [
        line for line in lines if not re.search("succeeded after|(Queues|Workflows|the code): ", line)
    ] == []


@contextmanager
def in_a_transaction(level=None):
    with transaction.atomic():
        with connection.cursor() as cursor:
            if level:
                cursor.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
            cursor.execute(
                "SELECT pg_sleep(0.005)"
            )  # takes the snapshot, and lets the workers get ahead of it
        yield


def at_a_level_set_by_statement():
    return in_a_transaction("REPEATABLE READ")


@pytest.mark.parametrize("around", [nullcontext, in_a_transaction, at_a_level_set_by_statement])
def test_each_run_gets_the_event_that_races_its_wait(around, tuned, no_complaints, runs):
    run_ids = Client().trigger_many(racing.Waits, [None] * 80)

    def notify(some):
        with default_database(tuned.settings["DATABASES"]["default"]):
            for run_id in some:
                with around():
                    Client().notify("news", run_id, run_id=run_id)

    with ThreadPoolExecutor() as threads:
        list(threads.map(notify, [run_ids[start::4] for start in range(4)]))

    assert runs.results(*run_ids) == run_ids


def test_a_worker_applies_what_a_caller_that_died_at_its_commit_has_left(tuned, no_complaints, runs):
    with at_a_level_set_by_statement():
        run_id = Client().trigger(racing.Waits)
        Client().notify("news", "paid", run_id=run_id)
        connection.run_on_commit.clear()
        assert OutboxItem.objects.update(due=0) == 2

    eventually(lambda: not OutboxItem.objects.exists())
    assert runs.results(run_id) == ["paid"]


def test_a_limit_holds_and_its_backlog_drains(no_complaints, runs, desk):
    key = uuid4().hex
    run_ids = runs.start(OneStep, 12, key=key, limits={"parallelism": 3})

    for backlog in (9, 6, 3, 0):
        eventually(lambda backlog=backlog: len(desk.present()) >= 3 and runs.held_back(key) <= backlog)
        present = desk.present()
        assert len(present) == 3
        for visitor in present:
            visitor.release()

    runs.results(*run_ids)
    assert sorted(each.run_id for each in desk.visits()) == sorted(run_ids)


def test_atomic_steps_commit_once_at_the_projects_level(tuning, tuned, runs):
    level, _, _ = tuning
    # Steps that share no row must not conflict over their receipts.
    run_ids = Client().trigger_many(racing.Inserts, [None] * 20, retries=0)

    assert runs.results(*run_ids) == [[level, level]] * 20
    assert Counter(Write.objects.values_list("run_id", flat=True)) == dict.fromkeys(run_ids, 2)
