"""Runs that end in one statement leave what a transaction would, and pass nobody in the queue."""

import re
from contextlib import nullcontext

import pytest
from django.apps import apps
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from tests.support.going_on import SiteThatGoesOn
from tests.tasks.declared import echo
from workflow_app import FlowControl
from workflow_app.engine.worker.dispatcher import Dispatcher
from workflow_app.host import clock
from workflow_app.models import Delivery, EngineMessage, EngineRun, WorkflowRun

pytestmark = [
    pytest.mark.skipif(connection.vendor != "postgresql", reason="only PostgreSQL has such statements"),
    pytest.mark.django_db(transaction=True),
]
ROOM = {"steps": 2, "calls": 2}


@pytest.fixture
def site(settings):
    settings.TASKS = {"default": {"BACKEND": "workflow_app.tasks.WorkflowBackend"}}
    site = SiteThatGoesOn(settings)
    site.worker.dispatcher = Dispatcher(queues=["default", "mail"])
    with clock.replaced(lambda: site.now):
        yield site


@pytest.fixture
def flow(site):
    def work(value):
        site.now += 1 / 64
        return value

    @site.serve
    def flow(context):
        return [
            context.run(
                name, lambda name=name: work({name: "\x00é"}), flow_control=key and FlowControl(key, 5)
            )
            for name, key in context.request_payload
        ]

    return flow


def take_rows():
    """Every row, with generated ids numbered in the order in which they appear. The tables are emptied."""
    ids, tables = {}, {}
    for model in apps.get_app_config("workflow_app").get_models():
        rows = [
            {name: value for name, value in row.items() if not (name.endswith("id") and type(value) is int)}
            for row in model.objects.order_by("pk").values()
        ]
        generated = r"[0-9a-f]{24,}|wfr_[\w-]+|task_[\w-]+"
        tables[model.__name__] = re.sub(generated, lambda x: str(ids.setdefault(x[0], len(ids))), repr(rows))
    for model in reversed(list(apps.get_app_config("workflow_app").get_models())):
        model.objects.all().delete()
    return tables


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize(
    "steps",
    [None, [("a", None)], [("a", None), ("b's", "key"), ("c", "key"), ("d", None)], [("a", "key")]],
    ids=["task", "one step", "several", "limited"],
)
def test_the_rows_are_those_that_a_transaction_leaves(site, flow, steps, records):
    site.configure(RECORD=records)
    began, rows, sent = site.now, [], []
    for block in (nullcontext, transaction.atomic):
        site.now = began
        if steps:
            site.client.trigger(flow, steps, headers={"X-Shop": "7", "X-Token": "secret"}, label="nightly")
        else:
            site.client.trigger(echo, {"args": [1], "kwargs": {"two": "é"}})
        site.now += 1 / 8
        with CaptureQueriesContext(connection) as captured, block():
            site.settle()
        sent.append(any("checked AS" in query["sql"] for query in captured))
        assert EngineRun.objects.get().state == "succeeded"
        rows.append(take_rows())
    assert sent == [True, False]
    for table in rows[0]:
        assert rows[0][table].split(",") == rows[1][table].split(",")


@pytest.mark.parametrize("recorded", ["its settings request", "its start", "an earlier step"])
def test_the_rows_are_the_same_when_some_were_recorded_before(site, recorded):
    @site.serve
    def slow(context):
        def work():
            site.now += 1 / 2
            [claim] = site.worker.dispatcher.claims
            if recorded == "its start":
                claim.unrecorded.append(site.worker.started)
            site.worker.dispatcher.dispatch([], {})

        if recorded == "an earlier step":
            context.run("first", lambda: 1)
        context.run("slow", work, flow_control=FlowControl("key", 1) if "request" in recorded else None)

    began, rows, sent = site.now, [], []
    for block in (nullcontext, transaction.atomic):
        site.now = began
        site.client.trigger(slow)
        with CaptureQueriesContext(connection) as captured, block():
            site.settle()
        sent.append(sum("workflow_app_delivery" in query["sql"] for query in captured))
        assert ("checked AS" in captured[-2]["sql"]) == (block is nullcontext)
        rows.append(take_rows())
    assert sent[0] == sent[1]
    for table in rows[0]:
        assert rows[0][table].split(",") == rows[1][table].split(",")


@pytest.fixture
def held(site, flow):
    """Two attempts that have ended, with four more runs held back by their key."""
    site.client.trigger_many(flow, [[("a", None)]] * 6, flow_control=FlowControl("two", parallelism=2))
    return [site.worker.carry(claim) for claim in site.worker.dispatcher.dispatch([], {"steps": 9}).claims]


def test_a_freed_slot_is_handed_on_with_the_end(site, held):
    with CaptureQueriesContext(connection) as captured:
        [claim] = site.worker.dispatcher.dispatch(held[:1], {"steps": 9}).claims
    assert len(captured) == 2
    assert claim.run.id == EngineRun.objects.order_by("id")[2].id


def test_a_slot_is_not_handed_on_past_a_lowered_limit(site, held):
    site.client.set_limit("two", parallelism=1)
    dispatch = site.worker.dispatcher.dispatch
    assert dispatch(held[:1], {"steps": 9}).claims == dispatch([], {"steps": 9}).claims == []
    assert len(dispatch(held[1:], {"steps": 9}).claims) == 1


def test_a_freed_slot_that_is_not_handed_on_wakes_its_backlog(site, held):
    assert site.worker.dispatcher.dispatch(held, {}).claims == []
    assert len(site.worker.dispatcher.dispatch([], {"steps": 9}).claims) == 2


@pytest.fixture
def batch(site, flow):
    """Two attempts that have ended, with four more runs waiting in their line."""
    site.client.trigger_many(flow, [[("a", None)]] * 6)
    return [site.worker.carry(claim) for claim in site.worker.dispatcher.dispatch([], ROOM).claims]


def test_the_next_runs_are_claimed_with_the_end_in_their_order(site, batch):
    claims = site.worker.dispatcher.dispatch(batch, ROOM).claims
    runs = list(EngineRun.objects.order_by("id"))
    assert [run.state for run in runs] == ["succeeded"] * 2 + ["running"] * 4
    assert [claim.run.id for claim in claims] == [run.id for run in runs[2:4]]
    assert len({claim.message.lease for claim in claims}) == 2


def test_a_more_urgent_run_is_not_passed(site, flow, batch):
    urgent = site.client.trigger(flow, [("a", None)], priority=9)
    dispatcher = site.worker.dispatcher
    claims = dispatcher.dispatch(batch, ROOM).claims or dispatcher.dispatch([], ROOM).claims
    assert claims[0].run.run_id == urgent


def put_in_line():
    """Another worker sorts what has come due, and leaves it waiting."""
    assert Dispatcher(queues=["idle"]).dispatch([], ROOM).claims == []


@pytest.mark.parametrize(("queue", "claimed"), [("default", 0), ("mail", 0), ("gpu", 2)])
def test_another_line_takes_a_transaction_only_if_this_worker_serves_it(site, flow, batch, queue, claimed):
    site.client.trigger(flow, [("a", None)], priority=9, queue=queue)
    put_in_line()
    with CaptureQueriesContext(connection) as captured:
        claims = site.worker.dispatcher.dispatch(batch, ROOM).claims
    assert (len(claims), len(captured)) == (claimed, 2 if claimed else 1)


def test_a_freed_slot_is_not_handed_on_past_another_queue_that_waits_for_its_key(site, flow, held):
    site.client.trigger(flow, [("a", None)], queue="gpu", flow_control=FlowControl("two", parallelism=2))
    assert Dispatcher(queues=["gpu"]).dispatch([], ROOM).claims == []
    assert site.worker.dispatcher.dispatch(held[:1], {"steps": 9}).claims == []


@pytest.mark.parametrize("what", ["queue", "workflow"])
def test_nothing_is_claimed_after_a_pause(site, flow, batch, what):
    site.client.pause(**{what: "default" if what == "queue" else flow})
    assert site.worker.dispatcher.dispatch(batch, ROOM).claims == []
    assert EngineRun.objects.filter(state="succeeded").count() == 2


def test_a_run_that_was_canceled_meanwhile_stays_so(site, batch):
    site.client.cancel(batch[1].claim.run.run_id)
    claims = site.worker.dispatcher.dispatch(batch, ROOM).claims
    for model in (EngineRun, WorkflowRun):
        assert [model.objects.get(run_id=x.claim.run.run_id).state for x in batch] == [
            "succeeded",
            "canceled",
        ]
    assert EngineMessage.objects.filter(state="leased").count() == len(claims) == 2


def test_an_attempt_whose_lease_is_lost_ends_nothing(site, batch):
    EngineMessage.objects.filter(id=batch[0].claim.message.id).update(lease="another worker's")
    site.worker.dispatcher.dispatch(batch, {})
    assert [EngineRun.objects.get(id=each.claim.run.id).state for each in batch] == ["running", "succeeded"]


@pytest.mark.breaks_records
def test_a_record_that_cannot_be_written_does_not_fail_its_run(site, batch):
    table = Delivery._meta.db_table
    with connection.cursor() as cursor:
        cursor.execute(f"ALTER TABLE {table} ADD CONSTRAINT refuses CHECK (FALSE)")
        try:
            site.worker.dispatcher.dispatch(batch, ROOM)
        finally:
            cursor.execute(f"ALTER TABLE {table} DROP CONSTRAINT refuses")
    assert EngineRun.objects.filter(state="succeeded").count() == 2
