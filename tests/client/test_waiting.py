import asyncio

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from tests.behaviour.helpers import ALWAYS, Work, one_step
from tests.records.scenes import approval, nap, quick
from workflow_app import Client, NonRetryableError, RunFailed, RunNotFound
from workflow_app.client import status


def test_result_is_refused_in_the_transaction_that_triggered_the_run(either_site):
    site = either_site
    site.serve(quick)
    with transaction.atomic():
        run_id = site.client.trigger("quick", 7)
        with pytest.raises(NonRetryableError, match="starts only when the transaction"):
            site.client.result(run_id)
    site.settle()
    with transaction.atomic():
        assert site.client.result(run_id) == 7


@pytest.mark.skipif(connection.vendor != "sqlite", reason="PostgreSQL lets a worker commit meanwhile")
def test_result_is_refused_in_a_transaction_that_could_never_see_the_end(site):
    run_id = site.start(site.serve(nap))
    with transaction.atomic(), pytest.raises(NonRetryableError, match="would never see the end"):
        site.client.result(run_id)


def test_async_callers_trigger_notify_and_wait_without_holding_each_other_up(site):
    view, client = site.serve(approval), Client()

    async def scene():
        run_ids = [await view.atrigger(), await client.atrigger("approval")]
        results = asyncio.gather(*(client.aresult(run_id, timeout=30) for run_id in run_ids))
        await sync_to_async(site.settle)()
        assert (await client.astatus(run_ids[0])).state == "waiting"
        assert len(await client.anotify("reviewed", "yes")) == 2
        await sync_to_async(site.settle)()
        return await results

    assert async_to_sync(scene)() == ["yes", "yes"]


def test_one_query_looks_for_all_the_waits_of_a_process(site, monkeypatch):
    monkeypatch.setattr(status, "ENGINE_PAUSE", 60)
    monkeypatch.setattr(status, "_live_runs", status._LiveRuns())
    site.serve(nap)
    waits = [status.Wait(site.start("nap"), None) for _ in range(5)]
    assert all(wait.next_pause() for wait in waits)

    with CaptureQueriesContext(connection) as queries:
        assert all(wait.next_pause() for wait in waits)
    assert len(queries) == 1


class TestUnderTheTestKit:
    def test_result_lets_virtual_time_pass(self, routes, workflows):
        run_id, began = routes.serve(approval).trigger(), workflows.now
        with pytest.raises(TimeoutError):
            Client().result(run_id, timeout="1h")
        assert (workflows.now - began).total_seconds() == 3600
        assert Client().result(run_id) is None
        assert (workflows.now - began).days == 1

    def test_a_failure_is_raised_as_in_production(self, routes, workflows):
        with pytest.raises(RunFailed, match="out of order"):
            Client().result(one_step(routes, Work(failures=ALWAYS)).trigger())
        with pytest.raises(RunNotFound):
            Client().result("nobody")


class TestWhileQStashsLogsLag:
    def test_a_run_that_was_just_triggered_is_queued(self, qstash, routes):
        assert Client().status(routes.serve(quick).trigger()).state == "queued"

    def test_an_earlier_run_of_the_id_does_not_answer_for_it(self, qstash, routes):
        earlier = {
            "workflowRunId": "wfr_daily",
            "workflowState": "RUN_SUCCESS",
            "workflowRunCreatedAt": 1_700_000_000_000,
            "workflowRunCompletedAt": 1_700_000_001_000,
        }
        qstash.reply("GET workflows/events", {"runs": [earlier]}, times=9)
        assert Client().status("daily").state == "succeeded"
        assert Client().status(routes.serve(quick).trigger(run_id="daily")).state == "queued"

    def test_a_run_that_is_still_in_the_outbox_is_queued(self, qstash, routes):
        with transaction.atomic():
            run_id = routes.serve(quick).trigger()
        qstash.reply("GET workflows/runs", {"error": "not found"}, 404)
        status = Client().status(run_id)
        assert (status.state, "outbox" in status.reason) == ("queued", True)
