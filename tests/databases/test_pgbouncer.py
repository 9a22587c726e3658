"""Behind a real PgBouncer, a worker leaves nothing on the server connections that it shares."""

from contextlib import ExitStack

import pytest
from django.db import transaction

from tests.support.pgbouncer import pgbouncer
from tests.support.processes import default_database, eventually
from tests.workers.project.untidy import Queries, Untidy
from tests.workers.project.workflows import Writes
from tests.workers.runs import query

from .conftest import connect

REUSE = {
    "CONN_MAX_AGE": {"CONN_MAX_AGE": None},
    "pool": {"OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}},
}
SESSION = """
    SELECT json_build_object(
        'settings', (SELECT json_object_agg(name, setting) FROM pg_settings),
        'channels', (SELECT count(*) FROM pg_listening_channels()),
        'cursors', (SELECT count(*) FROM pg_cursors),
        'statements', (SELECT count(*) FROM pg_prepared_statements),
        'locks', (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
        'backend', pg_backend_pid()
    )
"""


@pytest.fixture
def pooler(server, deployment):
    """Puts the deployment's processes behind a pooler."""
    with ExitStack() as stack:

        def start(mode, size, **database):
            query = "SET statement_timeout = 41000"
            port = stack.enter_context(pgbouncer(server.port, mode=mode, size=size, connect_query=query))
            connect(deployment, PORT=port, **database)

        yield start


def shared_session(deployment):
    """What a web process finds, through a pooler that has a single server connection."""
    with default_database({**deployment.settings["DATABASES"]["default"], "OPTIONS": {}}):
        return query(SESSION)


@pytest.mark.parametrize("reuse", REUSE)
@pytest.mark.parametrize("poolers", [None, {"default": "transaction"}], ids=["recognised", "declared"])
def test_the_web_app_keeps_its_session_in_transaction_mode(poolers, reuse, pooler, deployment, runs, desk):
    pooler("transaction", 1, **REUSE[reuse])
    deployment.configure(LEASE=30, **({"POOLERS": poolers} if poolers else {}))
    before = shared_session(deployment)
    assert before["settings"]["statement_timeout"] == "41000"
    for place in ("step", "before", "inside", "committed"):
        desk.open(place)
    worker = deployment.worker("--concurrency", 1)

    runs.results(*runs.start(Queries, 3, {"retries": 0}), *runs.start(Writes, 2, {"retries": 0}))

    assert shared_session(deployment) == before
    assert worker.lines("discarding") == worker.lines("Traceback") == []


@pytest.mark.parametrize("reuse", REUSE)
@pytest.mark.parametrize("poolers", [None, {"default": "session"}], ids=["recognised", "declared"])
def test_no_step_inherits_a_session_in_session_mode(poolers, reuse, pooler, deployment, runs):
    pooler("session", 5, **REUSE[reuse])
    deployment.configure(POOLERS=poolers)
    run_ids = runs.start(Untidy, 3, {"retries": 0})

    deployment.manage("workflow_worker", "--burst", "--concurrency", 1)

    states = [result["state"] for result in runs.results(*run_ids)]
    assert [(state["work_mem"], state["temporary"]) for state in states] == [("4MB", None)] * 3


def test_a_worker_listens_behind_a_pooler_that_is_declared_to_keep_sessions(pooler, deployment):
    pooler("session", 5)
    deployment.configure(POOLERS={"default": "session"}, LEASE=300)

    deployment.worker()

    listeners = "FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN %'"
    assert eventually(lambda: query(f"SELECT count(*) {listeners}")) == 1


def test_a_declared_pooler_needs_no_recognising_and_its_connections_are_kept(deployment, runs, desk):
    connect(deployment, CONN_MAX_AGE=None)
    deployment.configure(POOLERS={"default": "transaction"})
    deployment.startup_code = (
        "from django.db.backends.signals import connection_created\n"
        "def count(connection, **_):\n"
        "    print('Uses:', connection.connection.execute(\n"
        "        \"SELECT set_config('my.uses', concat(current_setting('my.uses', true), 'x'), false)\"\n"
        "    ).fetchone()[0])\n"
        "connection_created.connect(count)\n"
    )
    runs.start(Queries, 3, {"retries": 0})
    desk.open("step")

    assert "Uses: xxx" in deployment.manage("workflow_worker", "--burst", "--concurrency", 1)


def test_the_deploy_check_needs_no_cursor_that_outlives_its_transaction(pooler, deployment):
    pooler("transaction", 2)
    database = deployment.settings["DATABASES"]["default"]
    # Opens both server connections, which then take turns
    with default_database(database), transaction.atomic():
        query("SELECT 1")
        shared_session(deployment)

    deployment.manage("check_workflows")

    assert [shared_session(deployment)["cursors"] for _ in range(2)] == [0, 0]
