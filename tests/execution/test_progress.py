import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.behaviour.helpers import GATED, Work
from tests.management.commandline import manage
from tests.records.scenes import record
from tests.support.processes import eventually
from workflow_app import Client, steps
from workflow_app.execution import progress
from workflow_app.models import RunProgress
from workflow_app.records.pruning import prune


def importing(context):
    def rows():
        for done in range(1, context.request_payload + 1):
            context.progress({"done": done, "note": "<b>ü</b>"})

    context.run("import", rows, atomic=True)
    context.sleep("rest", 60)


@pytest.mark.parametrize("records", [True, False])
def test_the_last_progress_is_in_the_status(either_site, records):
    site = either_site
    site.configure(RECORD=records)
    run_id = site.start(site.serve(importing), 3, run_id="import")
    assert site.client.status(run_id).progress == {"done": 3, "note": "<b>ü</b>"}

    site.finish(run_id)
    site.now += 1
    assert site.client.status(site.start("importing", 0, run_id="import")).progress is None


def test_the_admin_and_the_command_show_it_as_text(site, admin_client):
    run_id = site.start(site.serve(importing), 1)
    page = admin_client.get(f"/admin/workflow_app/workflowrun/{record(run_id).pk}/change/").text
    assert "&lt;b&gt;ü" in page
    assert '"done":1' in manage("workflow_runs", run_id).out


def test_a_tight_loop_writes_its_first_and_its_last_value(site, monkeypatch):
    monkeypatch.setattr(progress, "INTERVAL", 3600)

    @site.serve
    def flow(context):
        def work():
            for done in range(5000):
                context.progress(done)
            status = Client().status(context.workflow_run_id)
            return [status.step, status.progress]

        return context.run("work", work)

    with CaptureQueriesContext(connection) as queries:
        log = site.run(flow)
    assert (log.result, site.client.status(log.run_id).progress) == (["work", 0], 4999)
    assert sum(f'INTO "{RunProgress._meta.db_table}"' in each["sql"] for each in queries) == 2


@pytest.mark.parametrize(
    ("workflow", "message"),
    [
        (lambda context: context.emit(1), "inside the step's function"),
        (lambda context: context.run("work", lambda: context.progress("x" * 20_000)), "The progress"),
    ],
)
def test_misuse_fails_the_run_at_once(site, workflow, message):
    log = site.run(site.serve(workflow, "flow"))
    assert (message in log.error, len(log.failed_attempts)) == (True, 1)


def test_it_is_pruned_with_its_run(site):
    site.run(site.serve(importing), 1)
    live = site.start("importing", 1)
    site.now += 7200
    prune("1h")
    assert [row.run_id for row in RunProgress.objects.all()] == [live]


def test_the_logger_says_each_line_once_and_names_its_place(either_site, caplog):
    caplog.set_level(logging.INFO, "workflow_app.run")

    @either_site.serve
    def flow(context):
        log = context.logger
        log.info("begin")
        context.run("100%", lambda: log.info("%d rows", 3), GATED)
        log.info("50% done")
        context.parallel(steps.Run("a", Work()), steps.Run("b", Work()))
        log.info("joined")
        context.sleep("nap", 5)
        context.wait_for_event("wait", "never", timeout=5)
        context.run("last", Work())
        log.info("end")

    either_site.run(flow, run_id="1")

    lines = [each for each in caplog.records if each.name == "workflow_app.run"]
    assert [each.getMessage() for each in lines] == [
        "Run wfr_1: begin",
        "Run wfr_1, step '100%': 3 rows",
        "Run wfr_1: 50% done",
        "Run wfr_1: joined",
        "Run wfr_1: end",
    ]
    assert (lines[1].run_id, lines[1].step, lines[1].pathname) == ("wfr_1", "100%", __file__)


@pytest.mark.skipif(connection.vendor != "postgresql", reason="SQLite has one writer at a time")
def test_progress_shows_before_an_atomic_step_commits(transactional_db, site):
    def look(run_id):
        try:
            return eventually(lambda: Client().status(run_id).progress)
        finally:
            connection.close()

    @site.serve
    def flow(context):
        def work():
            context.progress("halfway")
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(look, context.workflow_run_id).result()

        return context.run("work", work, atomic=True, retries=0)

    assert site.run(flow).result == "halfway"
