"""Fills the tables quickly, to see whether their size slows anything down."""

from django.db import connection, transaction

from workflow_app.engine.store.formats import new_id
from workflow_app.host.sql import SQL
from workflow_app.models import Delivery, EngineEntry, EngineRun, RecordedEntry, RunStep, WorkflowRun
from workflow_app.models.records import to_datetime
from workflow_app.protocol.names import new_run_id
from workflow_app.protocol.settings import NO_SETTINGS

BATCH = 5000
LONG_AGO = 1_700_000_000


def add_ended_runs(count):
    """Rows such as runs of one step leave behind, in the engine and in the records."""
    for done in range(0, count, BATCH):
        with transaction.atomic():
            _add([new_run_id() for _ in range(min(BATCH, count - done))])
    if connection.vendor == "postgresql":  # as autovacuum would have, long before there were so many
        with connection.cursor() as cursor:
            cursor.execute("ANALYZE")


def _add(run_ids):
    sql, at = SQL(), to_datetime(LONG_AGO)
    ended = {"created_ms": LONG_AGO * 1000, "state": "succeeded", "url": "http://embedded.invalid/old"}
    runs = [
        EngineRun(new_id(), run_id, root=run_id, settings=NO_SETTINGS, ended_at=LONG_AGO, **ended)
        for run_id in run_ids
    ]
    records = [
        WorkflowRun(run_id=run_id, workflow="old", created_at=at, ended_at=at, **ended) for run_id in run_ids
    ]
    sql.insert(runs)
    sql.insert(records, with_ids=True)
    entry = {"message_id": new_id("msg_"), "call_type": "step", "body": "e30="}
    times = {"started_at": at, "ended_at": at}
    sql.insert(
        [EngineEntry(run=r.id, position=n, created_at=LONG_AGO, **entry) for r in runs for n in (0, 1)]
    )
    sql.insert([RecordedEntry(run_id=r.pk, position=n, **entry) for r in records for n in (0, 1)])
    sql.insert([Delivery(run_id=r.pk, kind="delivery", status=200, **times) for r in records for _ in (0, 1)])
    sql.insert(
        [
            RunStep(run_id=r.pk, number=1, name="old", state="succeeded", queued_at=at, **times)
            for r in records
        ]
    )
