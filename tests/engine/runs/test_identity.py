"""An id leads to its run through resumes, restarts and generations, and a rerun is a run of its own."""

import logging
import re

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from tests.behaviour.helpers import Work, one_step
from workflow_app import BrokerError, RunIdTaken, Schedule
from workflow_app.models import EngineEntry, WorkflowRun
from workflow_app.records.pruning import prune
from workflow_app.testing import WorkflowTester

DAY = 86400


def chat(site, first):
    def flow(context):
        context.run("first", first, retries=0)
        message = context.wait_for_event("hear", "message", timeout="300d").event_data
        return message if message == "bye" else context.continue_as_new()

    return site.serve(flow)


@pytest.mark.parametrize("retry", ["resume", "restart"])
def test_an_id_outlives_a_retry_generations_and_a_prune(site, retry):
    site.run(chat(site, Work(failures=1)), run_id="chat-42")
    getattr(site.client, retry)("chat-42")
    for _ in range(2):
        site.client.notify("message", "hello", run_id="chat-42")
        site.settle()
    site.advance(2 * DAY)

    assert prune("1d")["engine runs"] == 2

    assert site.client.status("chat-42").state == "waiting"
    assert site.client.notify("message", "bye", run_id="chat-42").outcome == "woke"
    site.settle()
    assert site.client.result("chat-42") == "bye"


def test_the_first_id_resumes_a_run_that_has_failed_again(site):
    site.run(one_step(site, Work("done", failures=2), retries=0), run_id="twice")
    site.finish(site.client.resume("twice"))

    assert site.finish(site.client.resume("twice")).result == "done"


def test_a_run_is_not_resumed_once_a_newer_run_has_an_earlier_id_of_it(site):
    flow = one_step(site, Work(failures=2), retries=0)
    site.run(flow, run_id="order")
    resumed = site.finish(site.client.resume("order")).run_id
    site.now += 1
    site.client.trigger(flow, run_id="order")

    with pytest.raises(BrokerError, match="its earlier id wfr_order"):
        site.client.resume(resumed)


def test_a_rerun_leaves_the_first_runs_result_alone(site):
    results = iter(["first"])
    run_id = site.run(one_step(site, lambda: next(results))).run_id
    rerun = site.client.rerun(run_id, from_step="work")
    site.settle()

    assert (site.client.cancel(run_id), site.client.status(rerun).has_ended) == (0, False)
    assert (site.finish(rerun).state, site.client.result(run_id)) == ("failed", "first")


@pytest.mark.parametrize("retry", ["resume", "restart", "rerun"])
def test_a_schedules_tick_is_skipped_while_a_retry_of_its_run_is_live(
    site, retry, without_the_demos_schedule
):
    flow = chat(site, Work(failures=1))
    with WorkflowTester() as workflows:
        site.client.schedule("hourly", flow, Schedule(every="1h"))
        with pytest.raises(RuntimeError):
            workflows.advance("1h")
        options = {"from_step": "first"} if retry == "rerun" else {}
        live = getattr(site.client, retry)(workflows.runs[0].id, **options)
        workflows.advance("3h")

        assert [log.run_id for log in site.client.logs(state="running")] == [live]


def test_a_cancel_finds_the_children_of_earlier_generations(site):
    child = chat(site, Work(failures=1))

    def parent(context):
        if context.request_payload:
            return context.wait_for_event("stay", "never")
        context.invoke("child", child, run_id="child")
        return context.continue_as_new(True)

    run_id = site.start(site.serve(parent))
    site.client.resume("child")
    site.settle()
    site.advance(2 * DAY)
    prune("1d")

    assert site.client.cancel(run_id, children=True) == 2
    assert not any(site.client.logs(state="running"))


def test_the_admin_reaches_the_children_of_a_map_that_was_resumed_twice(site, admin_client):
    child, last = site.serve(lambda c: c.run("work", lambda: 1 / 0, retries=0), "child"), Work(failures=2)

    def parent(context):
        context.map("all", child, [1, 2])
        context.run("last", last, retries=0)

    run_id = site.run(site.serve(parent)).run_id
    for _ in range(2):
        run_id = site.finish(site.client.resume(run_id)).run_id

    runs = "/admin/workflow_app/workflowrun/"
    page = admin_client.get(f"{runs}{WorkflowRun.objects.get(run_id=run_id).pk}/change/").text
    links = set(re.findall(rf'href="({runs}\?[^"]*run_id__startswith[^"]*)"', page))
    assert {admin_client.get(link.replace("&amp;", "&")).context["cl"].result_count for link in links} == {2}


def test_an_id_of_another_workflow_is_refused(either_site):
    site = either_site
    reindex, email = chat(site, Work()), one_step(site, sent := Work(), name="email")
    site.start(reindex, run_id=42)

    with pytest.raises(RunIdTaken, match="No run of email starts, since a run of flow has the id wfr_42"):
        email.trigger(run_id=42)
    with pytest.raises(ValueError, match="The others have started"):
        site.client.trigger_many(email, [1, 2], run_ids=[42, 43])

    site.settle()
    assert (sent.calls, reindex.trigger(run_id=42).created) == (1, False)


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("either_site", ["qstash"], indirect=True)
def test_a_trigger_that_was_put_off_logs_that_its_id_is_taken(either_site, caplog):
    email = one_step(either_site, Work(), name="email")
    either_site.start(chat(either_site, Work()), run_id=42)

    with transaction.atomic():
        run_id = email.trigger(run_id=42)

    [error] = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert (run_id.created, error) == (
        False,
        "No run of email starts, since a run of flow has the id wfr_42.",
    )


def test_an_endless_run_does_not_write_its_idempotency_keys_again(site):
    run_id = site.start(chat(site, Work()))
    site.client.notify("message", "hello", run_id=run_id, idempotency_key="first")

    with CaptureQueriesContext(connection) as captured:
        site.settle()

    assert not [each for each in captured if re.search(r'(UPDATE|INTO) "?\w+engineevent', each["sql"])]
    assert site.client.notify("message", run_id=run_id, idempotency_key="first").outcome == "duplicate"


def test_a_listing_leaves_out_a_run_that_is_pruned_while_it_is_read(site):
    site.run(one_step(site, Work()))
    EngineEntry.objects.all().delete()
    assert list(site.client.logs()) == []
