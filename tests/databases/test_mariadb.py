"""On MariaDB the app works with QStash, and refuses to be its own engine."""

import pytest
from django.db import connection

from tests.support import qstash as mock
from tests.support.mariadb import MariaDB
from tests.support.processes import Deployment, database_settings
from tests.support.qstash import RUN_ID, result, step_config, upstash
from tests.workers.project.models import Write
from workflow_app import Client
from workflow_app.models import Receipt, StepConfigDecision, WorkflowRun

APPS = ["tests.support.mariadb", "django.contrib.contenttypes", "django.contrib.auth", "workflow_app"]
TEXT = "Zoë 你好 🎉"


@pytest.fixture(scope="module")
def deployment():
    with MariaDB() as server:
        database = database_settings(server.create_database("shop"))
        apps = [*APPS, "tests.workers.project"]
        with Deployment(database, INSTALLED_APPS=apps, WORKFLOW=mock.SETTINGS) as deployment:
            deployment.migrate()
            yield deployment


@pytest.fixture
def qstash(deployment, settings):
    with mock.mocked(settings) as qstash:
        yield qstash
    for model in (WorkflowRun, Receipt, Write):
        model.objects.all().delete()


def test_the_migration_applies_both_ways_without_a_warning(deployment):
    assert "no issues" in deployment.manage("check", "--database", "default")
    deployment.manage("migrate", "workflow_app", "zero")
    assert [name for name in connection.introspection.table_names() if "workflow" in name] == []

    assert "workflow_app.0001_initial... OK" in deployment.manage("migrate")


def test_a_run_is_recorded_from_its_trigger_to_its_result(qstash, routes):
    @routes.serve
    def flow(context):
        return context.run(TEXT, lambda: context.request_payload, retries=7)

    qstash.reply("POST batch", [{"messageId": "msg_0"}])
    Client().trigger(flow, TEXT, run_id=RUN_ID, label="gift")
    assert WorkflowRun.objects.get().state == "queued"

    applied = upstash(retries="7", workflow_step_config="true")
    qstash.deliver(payload=TEXT, headers=upstash(retries="3"))
    qstash.deliver(step_config(1), payload=TEXT, headers=applied)
    qstash.deliver(step_config(1), result(1, TEXT, TEXT), payload=TEXT)

    run = WorkflowRun.objects.get(label_rows__name="gift")
    assert (run.run_id, run.state, run.payload, run.result) == (RUN_ID, "succeeded", TEXT, TEXT)
    assert [(step.name, step.state, step.output) for step in run.steps.all()] == [(TEXT, "succeeded", TEXT)]
    assert [each.status for each in run.deliveries.all()] == [200] * 3
    assert [each.action for each in StepConfigDecision.objects.order_by("id")] == ["ask", "execute"]


def test_a_failed_attempt_is_recorded(qstash, routes):
    def decline():
        raise ValueError(TEXT)

    routes.serve(lambda context: context.run("charge", decline), "flow")

    assert qstash.deliver().status_code == 500

    assert WorkflowRun.objects.get().deliveries.get().error == f"ValueError: {TEXT}"
    assert WorkflowRun.objects.get().steps.get().state == "retrying"


def test_ids_that_differ_only_in_case_have_records_of_their_own(qstash, routes):
    routes.serve(lambda context: context.run("step", int), "flow")

    for number, run_id in enumerate(["wfr_aB", "wfr_Ab"]):
        message_id, created = f"msg_first{number}", str(1_800_000_000_000 + number)
        headers = upstash(workflow_runid=run_id, workflow_createdat=created, message_id=message_id)
        qstash.deliver(headers=headers, body=[{"messageId": message_id, **mock.entry(b"")}])

    assert sorted(WorkflowRun.objects.values_list("run_id", flat=True)) == ["wfr_Ab", "wfr_aB"]


def test_an_atomic_step_writes_once_although_it_is_delivered_again(qstash, routes):
    routes.serve(lambda context: context.run("write", lambda: Write.objects.create().pk, atomic=True), "flow")

    qstash.deliver()
    qstash.deliver(headers=upstash(retried="1"))

    assert [message.json["out"] for message in qstash.messages] == [str(Write.objects.get().pk)] * 2


def test_a_check_refuses_the_embedded_engine(deployment, monkeypatch):
    monkeypatch.setitem(deployment.settings, "WORKFLOW", {})

    for command in ("check", "workflow_worker"):
        output = deployment.manage(command, status=1)
        assert "(workflow_app.E007) The embedded engine needs SQLite or PostgreSQL" in output
