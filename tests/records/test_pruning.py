import threading

import pytest
from django.contrib.auth.models import Group
from django.db import connection, connections, transaction

from tests.support.over_http import SiteOverHttp
from tests.support.replaying import DAY, all_rows, fail, steps_named
from workflow_app import Client, FlowControl, steps
from workflow_app.engine import listings
from workflow_app.engine import pruning as engine
from workflow_app.engine.broker import Engine
from workflow_app.engine.worker.loop import Worker
from workflow_app.execution.broker import get_broker
from workflow_app.models import EngineEvent, EngineKey, EngineRun, Receipt, WorkflowRun
from workflow_app.protocol.commands import HttpRequest, SendMessage
from workflow_app.records.pruning import prune
from workflow_app.views import deliver


def ids(model):
    return {run_id.removeprefix("wfr_") for run_id in model.objects.values_list("run_id", flat=True)}


def kept():
    assert ids(EngineRun) == ids(WorkflowRun)
    return ids(EngineRun)


def pruned(older_than="30d", **options):
    """Prunes, and sees that a dry run has foretold it."""
    before = all_rows()
    foretold = prune(older_than, dry_run=True, **options)
    assert all_rows() == before
    deleted = prune(older_than, **options)
    assert deleted == foretold
    return +deleted


def ordering(context):
    """Reserves, and then does as its payload says."""
    context.run("reserve", lambda: None, atomic=True)
    if context.request_payload == "fail":
        context.run("charge", fail, retries=0)
    elif context.request_payload == "wait":
        context.wait_for_event("wait", "go", timeout="300d")
    elif context.request_payload:
        context.invoke("child", "ordering", run_id=context.request_payload)
        context.wait_for_event("wait", "go", timeout="300d")


def mended(context):
    context.run("reserve", lambda: None, atomic=True)
    context.wait_for_event("wait", "go", timeout="300d")


def test_an_old_run_leaves_no_row_behind(site):
    empty = all_rows()
    site.serve(steps_named("a"), "child")

    @site.serve
    def parent(context):
        context.run("a", int, atomic=True, flow_control=FlowControl("key", rate=5))
        context.invoke("b", "child")

    site.run(parent, label="label")
    site.client.notify("early", run_id="never-started")
    site.advance(31 * DAY)

    assert pruned() == {"engine runs": 2, "unclaimed events": 1, "idle keys": 1, "receipts": 1, "records": 2}
    assert all_rows() == empty


def test_age_counts_from_a_runs_end_in_every_batch(site, monkeypatch):
    monkeypatch.setattr(listings, "BATCH_LENGTH", 2)
    site.serve(ordering)
    site.start("ordering", "wait", run_id="recent")
    site.start("ordering", "wait", run_id="live")
    for _ in range(4):
        site.start("ordering")
    site.client.cancel(site.start("ordering", "wait"))
    site.advance(31 * DAY)
    site.client.notify("go", run_id="recent")
    site.advance(29 * DAY)

    assert pruned() == {"engine runs": 5, "receipts": 5, "records": 5}
    assert kept() == ids(Receipt) == {"recent", "live"}


def test_a_live_run_keeps_its_descendants_and_its_events(site):
    site.serve(steps_named("a"), "leaf")
    site.serve(lambda context: context.invoke("down", "leaf", run_id="grandchild").body, "middle")

    @site.serve
    def top(context):
        context.invoke("down", "middle", run_id="child")
        context.sleep("sleep", "100d")
        return context.wait_for_event("wait", "early", timeout=1).event_data

    site.start(top, run_id="top")
    site.client.notify("early", "kept", run_id="top")
    site.advance(31 * DAY)

    assert pruned(0, include_resumable=True) == {}
    assert site.finish("top").result == "kept"


def test_a_resumable_run_and_its_children_are_kept_unless_told_otherwise(site):
    site.serve(ordering)
    site.serve(lambda context: [context.invoke("a", "ordering", run_id="child"), fail()], "parent")
    site.run("parent", run_id="parent", retries=0)
    site.run("ordering", "fail", run_id="failed")
    site.client.discard(site.run("ordering", "fail").run_id)
    site.advance(31 * DAY)

    pruned()
    assert kept() == {"parent", "child", "failed"}
    assert ids(Receipt) == {"child", "failed"}

    site.run("ordering", "fail", run_id="recent")
    pruned(include_resumable=True)
    assert kept() == ids(Receipt) == {"recent"}
    assert [run.run_id for run in site.client.failed()] == ["wfr_recent"]


def test_a_receipt_outlives_its_run_while_a_successor_can_use_it(site):
    def create():
        return Group.objects.create(name=f"group {Group.objects.count()}").name

    def workflow(context):
        return context.run("create", create, atomic=True)

    site.serve(workflow, "flow")
    # The step commits, but its result never reaches the broker.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("workflow_app.engine.worker.delivery.Buffer.publish", lambda *_: fail())
        first = site.run("flow", retries=0).run_id
        second = site.finish(site.client.resume(first)).run_id
    site.advance(31 * DAY)
    third = site.client.resume(second)

    assert pruned(include_resumable=True) == {}
    assert (site.finish(third).result, Group.objects.count()) == ("group 0", 1)

    assert (pruned(), site.client.result(first)) == ({}, "group 0")
    site.advance(31 * DAY)
    assert pruned() == {"engine runs": 3, "receipts": 1, "records": 3}


def test_a_resumed_runs_old_id_still_reaches_it(site):
    site.run(site.serve(ordering), "fail", run_id="old")
    site.serve(mended, "ordering")
    resumed = site.client.resume("old")
    site.advance(31 * DAY)

    pruned()

    assert [waiter.run_id for waiter in site.client.notify("go", run_id="old")] == [resumed]


def test_a_child_outlives_its_canceled_parent(site):
    site.serve(steps_named("wait"), "child")
    site.start(
        site.serve(lambda context: context.invoke("a", "child", run_id="child"), "flow"), run_id="parent"
    )
    site.client.cancel("parent")
    site.advance(31 * DAY)

    pruned()

    assert kept() == {"child"}
    assert WorkflowRun.objects.get().parent is None
    assert site.finish("child").state == "succeeded"


def test_a_run_whose_on_failure_is_still_to_succeed_is_kept(site):
    site.serve(ordering, on_failure=lambda *_: fail())
    site.start("ordering", "fail", run_id="failed", retry_delay="60000")
    site.advance(1)

    assert pruned(0, include_resumable=True) == {}
    site.finish("failed")
    site.advance(1)
    assert pruned(0, include_resumable=True) == {"engine runs": 1, "receipts": 1, "records": 1}


def test_an_id_that_is_in_use_again_does_not_keep_its_namesakes(site):
    site.run(site.serve(ordering), run_id="nightly")
    site.advance(31 * DAY)
    site.start("ordering", "wait", run_id="nightly")
    site.advance(31 * DAY)

    assert pruned() == {"engine runs": 1, "receipts": 1, "records": 1}
    assert WorkflowRun.objects.get().state == "waiting"


def test_without_records_the_engine_and_the_receipts_are_still_pruned(site):
    site.configure(RECORD=False)
    site.run(site.serve(ordering))
    site.start("ordering", "wait", run_id="live")
    site.advance(31 * DAY)

    assert pruned() == {"engine runs": 1, "receipts": 1}
    assert ids(Receipt) == {"live"}


def test_a_record_that_missed_its_runs_end_goes_with_the_run(site):
    site.start(site.serve(steps_named("wait"), "flow"), run_id="stale")
    site.configure(RECORD=False)
    site.finish("stale")
    site.advance(31 * DAY)

    assert pruned() == {"engine runs": 1, "records": 1}


def test_a_plain_message_is_kept_while_it_deduplicates(site):
    site.serve(steps_named("a"), "flow")
    message = SendMessage(
        HttpRequest("POST", "http://embedded.invalid/flows/flow/", {}, b"{}"), identity=b"once"
    )
    get_broker().publish([message])
    site.advance(60)

    assert pruned(0) == {"engine runs": 1, "records": 1}
    assert get_broker().publish([message])[0].deduplicated
    site.advance(600)
    assert pruned(0) == {"engine runs": 1}


def test_a_key_is_kept_while_its_rate_counts_or_a_message_needs_it(site):
    site.serve(steps_named("a"), "quick")
    site.serve(steps_named("sleep"), "slow")
    site.run("quick", flow_control=FlowControl("counting", rate=9, period="1d"))
    site.run("quick", flow_control=FlowControl("idle", parallelism=1))
    site.start("slow", flow_control=FlowControl("needed", parallelism=1))
    site.advance(60)

    pruned(0)

    assert set(EngineKey.objects.values_list("key", flat=True)) == {"counting", "needed"}
    assert site.run("quick", flow_control=FlowControl("idle", parallelism=1)).state == "succeeded"


def test_a_recent_event_still_awaits_its_run(site):
    site.client.notify("go", run_id="later")
    site.advance(DAY)

    assert (pruned(), EngineEvent.objects.count()) == ({}, 1)


def test_a_run_that_is_resumed_while_it_is_being_judged_is_left(site, monkeypatch):
    site.run(site.serve(ordering), "fail", run_id="failed")
    site.advance(31 * DAY)
    discard = Engine.discard
    monkeypatch.setattr(
        Engine, "discard", lambda *given, **_: site.client.resume("failed") and discard(*given)
    )

    assert +prune("30d", include_resumable=True) == {}


def test_a_run_that_another_transaction_holds_is_not_waited_for(transactional_db, site):
    if connection.vendor != "postgresql":
        pytest.skip("SQLite has no row locks")
    site.serve(ordering)
    site.run("ordering", run_id="locked")
    site.run("ordering")
    site.advance(31 * DAY)
    pruner = threading.Thread(target=lambda: (prune("30d"), connections.close_all()))

    with transaction.atomic():
        EngineRun.objects.select_for_update().get(run_id="wfr_locked")
        pruner.start()
        pruner.join(30)
        assert not pruner.is_alive()

    assert kept() == ids(Receipt) == {"locked"}


def test_pruning_all_the_time_beside_a_worker_harms_no_run(transactional_db, routes):
    results = []
    limit = FlowControl("gate", parallelism=2)
    routes.serve(lambda context: context.run("double", lambda: 2 * context.request_payload), "child")

    @routes.serve
    def parent(context):
        number = context.request_payload
        context.run("add", lambda: Group.objects.create(name=number).pk, atomic=True, flow_control=limit)
        children = context.parallel(*(steps.Invoke("child", "child", number) for _ in range(2)))
        context.run("tell", lambda: results.append([child.body for child in children]))

    Client().trigger_many(parent, range(12))
    worker = Worker(deliver)
    thread = threading.Thread(target=worker.run)
    worker.stop_when_idle()
    thread.start()
    while thread.is_alive():
        prune(0)
        thread.join(0.005)
    prune(0)

    assert sorted(results) == [[2 * number] * 2 for number in range(12)]
    assert (Group.objects.count(), kept(), ids(Receipt)) == (12, set(), set())


@pytest.fixture
def qstash(transactional_db, settings, monkeypatch):
    # The engine plays QStash here, so its tables are hidden, as they are missing on MariaDB.
    monkeypatch.setattr(engine, "has_tables", lambda: False)
    with SiteOverHttp.running(settings) as site:
        site.serve(ordering)
        yield site


def test_on_qstash_what_may_go_on_is_kept(qstash):
    qstash.start("ordering", run_id="succeeded")
    qstash.start("ordering", "child", run_id="parent")
    for run_id in ("resumable", "resumed", "resumed-in-console", "discarded"):
        qstash.start("ordering", "fail", run_id=run_id)
    qstash.client.cancel(qstash.start("ordering", "wait", run_id="stale"))
    WorkflowRun.objects.filter(run_id="wfr_stale").update(state="waiting", ended_at=None)
    qstash.client.discard("discarded")
    qstash.serve(lambda c: mended(c) if c.request_payload == "fail" else ordering(c), "ordering")
    qstash.client.resume("resumed")
    from_console = qstash.client.resume("resumed-in-console")
    WorkflowRun.objects.filter(run_id=from_console).update(origin=None)
    qstash.advance(31 * DAY)

    assert pruned() == {"receipts": 3, "records": 3}
    assert ids(Receipt) == {"parent", "child", "resumable", "resumed", "resumed-in-console"}

    assert pruned(include_resumable=True) == {"receipts": 1, "records": 1}
    assert list(qstash.client.failed()) == []


def test_on_qstash_without_records_a_failed_runs_receipt_waits_for_every_open_run(qstash):
    qstash.configure(RECORD=False)
    qstash.start("ordering", run_id="succeeded")
    qstash.start("ordering", "fail", run_id="resumed")
    qstash.serve(mended, "ordering")
    successor = qstash.client.resume("resumed")
    qstash.advance(31 * DAY)

    pruned()
    assert ids(Receipt) == {"resumed"}

    qstash.client.cancel(successor)
    pruned()
    assert ids(Receipt) == set()
