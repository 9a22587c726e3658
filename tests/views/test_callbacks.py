import json
from base64 import b64encode

import pytest

from tests.behaviour.helpers import Failures, Work
from tests.support.qstash import RUN_ID, entry, history, result, upstash

FAILURE = upstash(workflow_is_failure="true")
CALL = upstash(
    workflow_callback="true",
    workflow_stepid="3",
    workflow_stepname="%E9%80%81%20a",
    workflow_steptype="Call",
    workflow_concurrent="2",
)


def callback(status=500, body=b"", **fields):
    return {"status": status, "body": b64encode(body).decode(), "workflowRunId": RUN_ID, **fields}


@pytest.fixture
def failures(routes):
    failures = Failures()
    routes.serve(lambda context: context.run("work", Work()), "flow", on_failure=failures)
    return failures


@pytest.mark.parametrize("headers", [FAILURE, upstash(workflow_failure_callback="true"), {**FAILURE, **CALL}])
def test_a_failure_callback_is_recognised_before_any_other_kind(qstash, failures, headers):
    response = qstash.post("/flows/flow/", callback(sourceBody=b64encode(b"[7]").decode()), headers)

    assert (response.status_code, response.json(), qstash.requests) == (200, {"result": None}, [])
    assert "upstash-workflow-failure-callback-notfound" not in response
    assert (failures.context.workflow_run_id, failures.context.request_payload) == (RUN_ID, [7])


@pytest.mark.parametrize(
    ("body", "message"),
    [(b"<h1>Bad Gateway</h1>", "<h1>Bad Gateway</h1>"), (b"", "The endpoint answered 502.")],
)
def test_on_failure_is_told_what_a_proxy_answered_in_the_apps_place(qstash, failures, body, message):
    qstash.post("/flows/flow/", callback(502, body, header={"Server": ["nginx"]}), FAILURE)

    [failure] = failures
    assert (failure.status, failure.message, failure.step, failure.stack) == (502, message, None, "")
    assert failure.headers["server"] == "nginx"


def test_a_workflow_without_on_failure_says_so(qstash, work):
    response = qstash.post("/flows/flow/", callback(), FAILURE)

    assert (response.status_code, response["upstash-workflow-failure-callback-notfound"]) == (200, "true")


def test_a_workflow_can_reject_a_failure_callback(qstash, routes):
    failures = Failures()
    routes.serve(lambda context: None, "flow", on_failure=failures)

    assert (qstash.post("/flows/flow/", callback(), FAILURE).status_code, failures) == (400, [])


def test_an_on_failure_that_raises_answers_500(qstash, routes):
    routes.serve(lambda context: context.sleep("nap", 1), "flow", on_failure=lambda *_: 1 / 0)

    response = qstash.post("/flows/flow/", callback(), FAILURE)

    assert (response.status_code, response.json()["error"]) == (500, "ZeroDivisionError")


def test_a_call_result_is_published_as_its_step_and_the_workflow_does_not_run(qstash, routes):
    passes = []
    routes.serve(passes.append, "flow")

    qstash.deliver(body=callback(200, b"\xff", header={"A": ["b"]}), headers=CALL)

    step = qstash.messages[0].json
    assert json.loads(step.pop("out")) == {"status": 200, "header": {"A": ["b"]}, "body": "ÿ"}
    assert step == {"stepId": 3, "stepName": "送 a", "stepType": "Call", "concurrent": 2}
    assert passes == []


@pytest.mark.parametrize(
    ("status", "counts", "published"),
    [
        (503, {"maxRetries": 2}, 0),
        (503, {"retried": 1, "maxRetries": 2}, 0),
        (503, {"retried": 2, "maxRetries": 2}, 1),
        (503, {}, 1),
        (204, {"maxRetries": 2}, 1),
    ],
)
def test_an_error_that_the_broker_will_retry_is_not_published(qstash, work, status, counts, published):
    assert qstash.deliver(body=callback(status, **counts), headers=CALL).status_code == 200
    assert len(qstash.messages) == published


def test_an_empty_call_result_is_fetched_from_its_entry(qstash, work):
    own = entry(callback(201), "fromCallback")
    qstash.reply("GET workflows/runs/", history(entry(b"", "toCallback"), own, result(4, "later")))

    qstash.deliver(body=b"", headers={**CALL, **upstash(message_id="msg_2")})

    assert json.loads(qstash.messages[0].json["out"])["status"] == 201


@pytest.mark.parametrize(
    ("body", "headers", "complaint"),
    [
        (b"[]", FAILURE, "cannot be read"),
        (b"<html>", CALL, "cannot be read"),
        (callback(), {**CALL, **upstash(workflow_stepid="x")}, "which run and step"),
    ],
)
def test_a_malformed_callback_is_an_error_that_publishes_nothing(qstash, failures, body, headers, complaint):
    response = qstash.deliver(body=body, headers=headers)

    assert (response.status_code, qstash.requests, failures) == (500, [], [])
    assert complaint in response.json()["message"]
