"""What keeps the engine fast: how many statements a batch takes, and that each uses an index."""

import re
from contextlib import nullcontext

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from tests.support.crowds import add_ended_runs
from tests.support.going_on import Turn
from tests.tasks.declared import echo
from workflow_app import FlowControl
from workflow_app.engine.worker.delivery import carry
from workflow_app.engine.worker.dispatcher import Dispatcher
from workflow_app.host.sql import MANY_TRIGGERS
from workflow_app.models import (
    Delivery,
    EngineBacklog,
    EngineLine,
    EngineRun,
    RunStep,
    StepConfigDecision,
    WorkflowRun,
)
from workflow_app.views import deliver


@pytest.fixture
def count(site):
    def count(context):
        steps, key = context.request_payload
        limit = key and FlowControl(key, parallelism=100)
        return [context.run("step", lambda: 1, flow_control=limit) for _ in range(steps)]

    return site.serve(count)


class Batches:
    """A worker with ``threads`` threads, one batch at a time."""

    def __init__(self, threads, turn=None):
        self.turn = turn
        self._dispatcher, self._capacity = (
            Dispatcher(queues=["default"]),
            {"steps": threads, "calls": threads},
        )
        self.claims = []

    def next(self):
        outcomes = [carry(claim, deliver, turn=self.turn) for claim in self.claims]
        with CaptureQueriesContext(connection) as captured:
            self.claims = self._dispatcher.dispatch(outcomes, self._capacity).claims
        return statements(captured)

    def go_on(self):
        """The statements with which all claims go on to their next step."""
        offers = []
        for claim in self.claims:
            carry(claim, deliver, turn=Turn(offers.append))
        with CaptureQueriesContext(connection) as captured:
            following = self._dispatcher.go_on(offers, self._capacity)
        self.claims = [following.get(offer.claim, offer.claim) for offer in offers]
        return statements(captured)

    def finish(self):
        self.next()
        while self.claims:
            self.next()


def statements(captured):
    """Without those that open and close transactions."""
    sent = [query["sql"] for query in captured]
    return [sql for sql in sent if not sql.startswith(("SAVEPOINT", "RELEASE", "BEGIN", "COMMIT"))]


def statements_of_a_step(site, count, runs, key):
    site.client.trigger_many(count, [[5, key]] * runs)
    batches = Batches(runs)
    batches.next()
    batches.go_on()
    sent = batches.go_on()
    assert [claim.message.position for claim in batches.claims] == [2] * runs
    batches.finish()
    return sent


def statements_of_a_batch(site, count, runs):
    run_ids = site.client.trigger_many(count, [[5, None]] * runs)
    batches = Batches(runs)
    for _ in range(3):
        sent = batches.next()
    assert len(batches.claims) == runs
    site.client.cancel(*run_ids)
    batches.next()
    return sent


def test_a_batch_takes_as_many_statements_for_twenty_runs_as_for_one(site, count):
    one, twenty = (len(statements_of_a_batch(site, count, runs)) for runs in (1, 20))
    assert one == twenty == {"sqlite": 13, "postgresql": 6}[connection.vendor]


@pytest.mark.parametrize("key", [None, "has-room"])
def test_a_step_takes_as_many_statements_for_twenty_runs_as_for_one(site, count, key):
    one, twenty = (len(statements_of_a_step(site, count, runs, key)) for runs in (1, 20))
    assert one == twenty == {"sqlite": 4, "postgresql": 1}[connection.vendor]


@pytest.mark.django_db(transaction=True)
def test_the_statements_of_a_trigger_and_of_a_task(site, count, settings):
    settings.TASKS = {"default": {"BACKEND": "workflow_app.tasks.WorkflowBackend"}}
    for start in (lambda: site.client.trigger(count, [1, None], delay="1d"), echo.enqueue):
        start()
        with CaptureQueriesContext(connection) as captured:
            start()
        sent = [sql for sql in statements(captured) if "NOTIFY" not in sql.upper()]
        assert len(sent) == {"sqlite": 4, "postgresql": 1}[connection.vendor]
    for _ in range(58):
        echo.enqueue()
    batches = Batches(20, Turn(lambda delivered: None))
    batches.next()
    assert len(batches.next()) == {"sqlite": 18, "postgresql": 2}[connection.vendor]
    assert len(batches.claims) == EngineRun.objects.filter(state="succeeded").count() == 20


def test_quick_steps_are_all_recorded_in_the_end(site, count):
    site.client.trigger(count, [5, None])
    Batches(1).finish()
    assert list(RunStep.objects.values_list("state", "attempts")) == [("succeeded", 1)] * 5
    assert Delivery.objects.count() == 6


def test_rows_that_are_inserted_together_keep_to_their_own_runs(site, count):
    site.client.trigger_many(count, [[1, "key"]] * 6)
    Batches(6).finish()
    decisions = StepConfigDecision.objects.all()
    assert [each.delivery.run_id for each in decisions] == [each.run_id for each in decisions]
    assert len(decisions) == 12


def test_a_history_is_not_read_again_for_each_delivery(site, count):
    sent = statements_of_a_batch(site, count, runs=1)
    assert not [sql for sql in sent if re.search(r'FROM "\w+_engineentry"', sql)]


def test_held_messages_leave_the_claim_query_in_one_batch(site, count):
    site.client.trigger_many(count, [[1, None]] * 300, flow_control=FlowControl("busy", rate=1, period="1d"))
    site.now += 1
    other = site.client.trigger(count, [1, None])
    batches = Batches(4)
    batches.next()
    assert site.client.flow_keys("busy")[0].backlog == 299
    site.now += 1
    batches.next()
    assert other in [claim.run.run_id for claim in batches.claims]


@pytest.mark.slow
def test_no_statement_of_a_batch_scans_a_large_table(site, count):
    site.client.trigger_many(count, [[1, None]] * 3000, flow_control=FlowControl("busy", rate=1, period="1d"))
    site.settle()
    add_paused_lines(3000)
    add_ended_runs(3000)
    site.client.trigger_many(count, [[2, "limited"]] * 3, flow_control=FlowControl("few", parallelism=1))
    batches = Batches(2)
    sent = batches.next() + batches.go_on()
    while batches.claims:
        sent += batches.next()

    plans = [(sql, explain(sql)) for batch in sent for sql in batch.split(";") if " WHERE " in sql]
    assert len(plans) > 50
    large = r"workflow_app_(engine(message|line|backlog|run|entry)|workflowrun|runstep|delivery)\b"
    assert [(sql, plan) for sql, plan in plans if re.search(f"(SCAN|Seq Scan on) {large}", plan)] == []
    claims = [plan for sql, plan in plans if re.search("ORDER BY (due|priority|wake_at|turn)", sql)]
    assert {"message_due", "message_line", "line_order"} <= set(
        re.findall(r"workflow_(\w+)", " ".join(claims))
    )
    assert [plan for plan in claims if re.search("TEMP B-TREE|Sort", plan)] == []


def add_paused_lines(count):
    alike = {"lane": "steps", "queue": "default"}
    names = [f"tenant-{number}" for number in range(count)]
    EngineBacklog.objects.bulk_create(EngineBacklog(id=name, key=name, **alike) for name in names)
    EngineLine.objects.bulk_create(
        EngineLine(id=name, name=name, held_by=name, fairness_key=name, priority=0, **alike) for name in names
    )


def explain(sql):
    # Django logs an executemany as "3 times: " and the statement with its placeholders.
    sql = re.sub(r"^\d+ times: ", "", sql).replace("%s", "1") if connection.vendor == "sqlite" else sql
    with connection.cursor() as cursor:
        cursor.execute(f"{connection.ops.explain_query_prefix()} {sql}")
        return "\n".join(str(row[-1]) for row in cursor.fetchall())


@pytest.mark.skipif(connection.vendor != "postgresql", reason="only PostgreSQL prepares statements")
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("block", [nullcontext, transaction.atomic])
def test_a_connection_that_triggers_often_prepares_its_inserts_and_survives_their_loss(site, count, block):
    def trigger():
        with block(), CaptureQueriesContext(connection) as captured:
            site.client.trigger(count, [1, None], delay="1d")
        return [query["sql"] for query in captured]

    connection.close()
    sent = [trigger() for _ in range(MANY_TRIGGERS + 1)]
    assert ["EXECUTE" in each[-1] for each in sent[-2:]] == [False, True]
    assert len(sent[-1]) == len(sent[-2])
    with connection.cursor() as cursor:
        cursor.execute("SHOW enable_seqscan")
        assert cursor.fetchone() == ("on",)
        cursor.execute("DEALLOCATE ALL")
    trigger()
    assert EngineRun.objects.count() == WorkflowRun.objects.count() == MANY_TRIGGERS + 2
