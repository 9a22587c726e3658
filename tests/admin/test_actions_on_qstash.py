"""The actions when QStash refuses or is down, and when the records have missed something."""

import pytest
import requests
from django.contrib.admin.models import LogEntry

from tests.management.test_qstash_failures import FAULTS
from tests.records.scenes import approval, record
from tests.support.qstash import RUN_ID, history, mocked
from workflow_app.models import WorkflowRun

CREATED = 1_800_000_000_000


@pytest.fixture
def qstash(db, settings, routes):
    routes.serve(approval, "flow")
    with mocked(settings) as qstash:
        qstash.deliver()
        yield qstash


def fail(qstash, created=CREATED):
    WorkflowRun.objects.update(state="failed", ended_at=record(RUN_ID).created_at)
    entry = {"workflowRunId": RUN_ID, "dlqId": "1-0", "workflowCreatedAt": created}
    qstash.reply("GET dlq", {"messages": [entry]}, times=9)


@pytest.mark.parametrize("cause", FAULTS)
def test_an_action_that_fails_shows_the_cause_and_leaves_no_trace(qstash, operator, cause):
    for method in ("POST", "DELETE", "GET workflows"):
        qstash.reply(method, **FAULTS[cause], times=99)

    for action in ("cancel", "notify", "refresh"):
        assert cause in operator.confirm(action, RUN_ID, event="reviewed").text()
    assert record(RUN_ID).state == "waiting"
    fail(qstash)
    for action in ("resume", "restart"):
        assert cause in operator.confirm(action, RUN_ID).text()

    assert (WorkflowRun.objects.count(), LogEntry.objects.count()) == (1, 0)


def test_a_run_that_could_not_be_woken_is_not_said_to_keep_the_event(qstash, operator):
    qstash.reply("GET workflows/runs", history())
    qstash.reply("POST notify", {"workflowRunId": RUN_ID, "error": "too large"})

    page = operator.confirm("notify", RUN_ID, event="reviewed")

    assert (f"could not wake {RUN_ID} (too large)" in page.text(), LogEntry.objects.count()) == (True, 0)


@pytest.mark.parametrize("action", ["resume", "restart"])
def test_a_record_cannot_retry_a_newer_failed_run_of_its_id(qstash, operator, action):
    fail(qstash, CREATED + 1)

    assert "a newer run has its id" in operator.confirm(action, RUN_ID).text()
    assert not any(call.startswith("POST workflows/dlq") for call in qstash.calls)


def test_a_form_that_qstash_left_unanswered_can_be_sent_again(qstash, operator):
    fail(qstash)
    form = operator.open("resume", RUN_ID)
    qstash.reply("POST workflows/dlq", requests.ReadTimeout())
    qstash.reply("POST workflows/dlq", {"workflowRuns": [{"workflowRunId": "wfr_new"}]})

    unanswered = operator.send(form)

    assert ("may have" in unanswered.text(), LogEntry.objects.count()) == (True, 0)
    assert "Resumed as wfr_new." in operator.send(unanswered).text()
    assert sum(call.startswith("POST workflows/dlq") for call in qstash.calls) == 2
