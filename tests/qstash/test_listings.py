"""The filters that QStash is sent, and the fields of its listings."""

import pytest

from workflow_app import Client
from workflow_app.execution.broker import get_broker
from workflow_app.models import RunStep
from workflow_app.records.refresh import reconcile

LISTINGS = [("logs", "runs", "workflowRunCreatedAt"), ("failed", "messages", "workflowCreatedAt")]


@pytest.mark.parametrize(("listing", "field", "created"), LISTINGS)
def test_each_run_id_has_its_own_request_and_the_newest_run_comes_first(qstash, listing, field, created):
    qstash.reply("GET", {field: [{"workflowRunId": "wfr_a", created: 2000}], "cursor": "c"})
    qstash.reply("GET", {field: [{"workflowRunId": "wfr_a", created: 1000}]})
    qstash.reply("GET", {field: [{"workflowRunId": "wfr_b", created: 1500}]})

    runs = list(getattr(Client(), listing)(["a", "b", "wfr_a"]))

    assert [run.run_id for run in runs] == ["wfr_a", "wfr_b", "wfr_a"]
    assert [each.query["workflowRunId"] for each in qstash.requests] == [["wfr_a"], ["wfr_a"], ["wfr_b"]]


@pytest.mark.parametrize(
    ("listing", "asked", "sent"), [("logs", 25, 10), ("logs", 3, 3), ("failed", 500, 100)]
)
def test_a_page_is_no_larger_than_qstash_allows(qstash, listing, asked, sent):
    list(getattr(Client(), listing)(page_size=asked))

    assert qstash.requests[0].query["count"] == [str(sent)]


def test_no_ids_never_become_all_runs(qstash):
    broker = get_broker()

    counts = [
        broker.discard([]),
        broker.discard([""]),
        broker.cancel([]),
        broker.cancel([""]),
    ]

    assert (counts, Client().cancel(), qstash.requests) == ([0] * 4, 0, [])


def test_a_url_that_qstash_would_split_cancels_nothing(qstash):
    with pytest.raises(ValueError, match="by id"):
        Client().cancel(workflow="https://app.example/flows/a,b")
    assert qstash.requests == []


@pytest.mark.parametrize("body", ['{"id":7}', {"id": 7}])
def test_a_calls_response_is_read_into_its_log_and_its_record(qstash, body):
    step = {
        "stepId": 1,
        "stepName": "label",
        "stepType": "Call",
        "state": "STEP_SUCCESS",
        "concurrent": 1,
        "callResponseStatus": 201,
        "callResponseBody": body,
        "callResponseHeaders": {"Etag": ["1"]},
    }
    run = {"workflowRunId": "wfr_a", "workflowUrl": "https://app.example/a/", "steps": [{"steps": [step]}]}
    qstash.reply("GET", {"runs": [run]})

    [log] = Client().logs()
    reconcile([log])

    assert log.steps[0].output == {"status": 201, "body": '{"id":7}', "header": {"Etag": ["1"]}}
    assert RunStep.objects.get().output == {"status": 201, "body": {"id": 7}, "header": {"Etag": ["1"]}}


def test_a_failed_runs_last_answer_may_be_bytes(qstash):
    entry = {"workflowRunId": "wfr_a", "responseStatus": 502, "responseBodyBase64": "R2F0ZXdheSD/"}
    qstash.reply("GET dlq", {"messages": [entry]})

    assert "Gateway" in next(Client().failed()).message
