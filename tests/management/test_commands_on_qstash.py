"""The client-side commands against replies in the shapes that QStash documents."""

import json

import pytest
import responses
from responses.matchers import query_param_matcher

from workflow_app.management import watching

from .commandline import manage

API = "https://qstash.test/v2"


@pytest.fixture(autouse=True)
def qstash(db, settings, monkeypatch):
    settings.WORKFLOW = {
        "QSTASH_URL": "https://qstash.test",
        "QSTASH_TOKEN": "secret",
        "BASE_URL": "https://shop.test",
    }
    monkeypatch.setattr(watching, "QSTASH_PAUSE", 0)
    with responses.RequestsMock() as qstash:
        yield qstash


def list_run(qstash, state, *steps, created=2000, **fields):
    run = {"workflowRunId": "wfr_a", "workflowState": state, "workflowRunCreatedAt": created, **fields}
    run["steps"] = [{"type": "sequential", "steps": [step]} for step in steps]
    qstash.get(f"{API}/workflows/events", json={"runs": [run] if state else []})


def test_a_trigger_is_one_batch_and_needs_no_worker(qstash):
    batch = qstash.post(f"{API}/batch", json=[{"messageId": "msg_1"}])

    status, out, err = manage("trigger_workflow", "checkout", '{"quantity": 2}', "--retries", "1")

    [message] = json.loads(batch.calls[0].request.body)
    assert (message["destination"], message["body"]) == (
        "https://shop.test/workflows/checkout/",
        '{"quantity":2}',
    )
    assert (status, out.strip(), err) == (0, message["headers"]["upstash-workflow-runid"], "")
    assert message["headers"]["upstash-retries"] == "1"


def test_a_refusal_is_one_line_with_the_brokers_words(qstash):
    qstash.post(f"{API}/batch", status=401, json={"error": "bad token\x1b[0m"})

    status, out, err = manage("trigger_workflow", "checkout")

    assert (status, out) == (1, "")
    assert err.endswith("QStash answered 401: bad token\\x1b[0m\n")


def test_a_missing_base_url_is_named(settings):
    del settings.WORKFLOW["BASE_URL"]
    assert "UPSTASH_WORKFLOW_URL" in manage("trigger_workflow", "checkout").err


def test_wait_follows_the_logs_while_they_catch_up(qstash):
    call = {
        "stepId": 1,
        "stepName": "label",
        "stepType": "Call",
        "state": "STEP_SUCCESS",
        "out": '{"status":201}',
    }
    qstash.post(f"{API}/batch", json=[{"messageId": "msg_1"}])
    list_run(qstash, None)
    list_run(qstash, None)
    list_run(qstash, "RUN_STARTED", call)
    list_run(qstash, "RUN_SUCCESS", call, workflowRunResponse="7")

    finished = manage("trigger_workflow", "checkout", "--run-id", "a", "--wait")

    assert finished == (0, "Following wfr_a\n  done      label: status 201\nwfr_a succeeded: 7\n", "")


def test_wait_does_not_take_an_earlier_runs_success_for_its_own(qstash):
    qstash.post(f"{API}/batch", json=[{"messageId": "msg_1"}])
    list_run(qstash, "RUN_SUCCESS", created=1000)
    list_run(qstash, "RUN_SUCCESS", created=1000)
    list_run(qstash, "RUN_CANCELED")

    status, out, _ = manage("trigger_workflow", "checkout", "--run-id", "a", "--wait", "--json")

    assert (status, json.loads(out)["state"]) == (1, "canceled")


def test_notify_sends_the_data_to_the_run(qstash):
    list_run(qstash, "RUN_STARTED")
    woken = {"waiter": {"url": "https://shop.test/"}, "workflowRunId": "wfr_a"}
    notify = qstash.post(f"{API}/notify/wfr_a/order%2F7", status=201, json=woken)

    assert manage("notify_workflow", "order/7", '"yes"', "--run-id", "a") == (0, "Woke wfr_a\n", "")
    assert notify.calls[0].request.body == b'"yes"'


def test_cancel_tells_live_runs_from_others(qstash):
    for run_id, count in (("wfr_a", 1), ("wfr_b", 0)):
        only = query_param_matcher({"workflowRunIds": run_id})
        qstash.delete(f"{API}/workflows/runs", match=[only], json={"cancelled": count})

    status, out, err = manage("cancel_workflow", "a", "b")

    assert (status, out, err.endswith(": wfr_b\n")) == (1, "Canceled wfr_a\n", True)


@pytest.mark.parametrize(("options", "action"), [([], "resume"), (["--restart"], "restart")])
def test_retry_finds_the_run_in_the_dead_letters(qstash, options, action):
    qstash.get(f"{API}/dlq", json={"messages": [{"dlqId": "dlq_1", "workflowRunId": "wfr_a"}]})
    qstash.post(
        f"{API}/workflows/dlq/{action}",
        match=[query_param_matcher({"dlqIds": "dlq_1"})],
        json={"workflowRuns": [{"workflowRunId": "wfr_b", "workflowCreatedAt": 3000}]},
    )

    assert manage("retry_workflow", "a", *options) == (0, "wfr_b\n", "")
