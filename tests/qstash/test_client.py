"""The client on QStash: transactions, errors, and replies in the shapes that the service documents."""

from datetime import datetime, timezone

import pytest
import requests
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

from tests.support.qstash import QSTASH_URL, SETTINGS, TOKEN
from workflow_app import BrokerError, Client
from workflow_app.execution.broker import get_broker

MOMENT = datetime.fromtimestamp(1_800_000_000, timezone.utc)
WAITER = {
    "url": "https://app.example/a/",
    "headers": {"Upstash-Workflow-Runid": ["wfr_a"]},
    "deadline": 1_800_000_000,
}


def test_trigger_and_notify_are_sent_on_commit(transactional_db, qstash):
    with transaction.atomic():
        run_id = Client().trigger("checkout")
        assert Client().notify("paid") is None
        assert qstash.requests == []

    assert qstash.calls == ["POST batch", "POST notify/paid"]
    assert qstash.messages[0].headers["upstash-workflow-runid"] == run_id


def test_the_payload_is_what_it_was_at_the_call(transactional_db, qstash):
    payload = ["at the call"]

    with transaction.atomic():
        Client().trigger("checkout", payload)
        payload.append("later")

    assert qstash.messages[0].json == ["at the call"]


def test_nothing_is_sent_after_a_rollback(transactional_db, qstash):
    with transaction.atomic():
        Client().trigger("checkout")
        Client().notify("paid")
        transaction.set_rollback(True)

    assert qstash.requests == []


@pytest.mark.parametrize(
    "send",
    [
        lambda: Client().trigger("checkout", run_id="order-7"),
        lambda: Client().notify("paid", run_id="order-7"),
    ],
    ids=["trigger", "notify"],
)
def test_a_send_that_fails_on_commit_raises_and_names_the_run(transactional_db, qstash, send):
    qstash.reply("POST", requests.ConnectionError("refused"), times=9)

    with (
        pytest.raises(BrokerError, match=r"wfr_order-7.*QStash cannot be reached") as raised,
        transaction.atomic(),
    ):
        send()

    assert raised.value.status is None
    assert TOKEN not in str(raised.value)


def test_many_runs_go_in_batches_bounded_in_length_and_bytes(qstash):
    Client().trigger_many("checkout", range(250))
    Client().trigger_many("checkout", ["x" * 400_000] * 3)

    assert [len(request.json) for request in qstash.requests] == [100, 100, 50, 2, 1]


def test_a_failed_batch_names_the_first_run_in_doubt(qstash):
    qstash.reply("POST batch", [{"messageId": "msg"}] * 100)
    qstash.reply("POST batch", {"error": "quota exceeded"}, 412)

    with pytest.raises(
        BrokerError, match=r"wfr_100 and the 149 after it may not have started.*quota exceeded"
    ):
        Client().trigger_many("checkout", range(250), run_ids=[str(n) for n in range(250)])
    assert len(qstash.requests) == 2


@pytest.mark.parametrize(
    ("status", "body", "message", "attempts"),
    [
        (401, {"error": "invalid token"}, "QStash answered 401: invalid token", 1),
        (302, b"", "QStash answered 302: (no message)", 1),
        (502, b"<h1>Bad Gateway</h1>", "QStash answered 502: <h1>Bad Gateway</h1>", 4),
    ],
)
def test_an_error_carries_the_brokers_status_and_message(qstash, status, body, message, attempts):
    qstash.reply("GET", body, status, times=9)

    with pytest.raises(BrokerError) as raised:
        Client().waiters("paid")

    assert (raised.value.status, str(raised.value), len(qstash.requests)) == (status, message, attempts)


@pytest.mark.parametrize(
    "operation",
    [
        lambda client: client.trigger("checkout"),
        lambda client: client.notify("paid"),
        lambda client: client.waiters("paid"),
        lambda client: client.cancel("a"),
        lambda client: list(client.logs()),
        lambda client: client.flow_keys(),
    ],
)
def test_a_page_that_is_not_qstashs_is_no_reply(qstash, operation):
    qstash.reply("", b"<html>Welcome</html>")

    with pytest.raises(BrokerError, match="Check QSTASH_URL"):
        operation(Client())


def test_an_event_id_is_one_segment_of_the_path(qstash):
    Client().notify("a/b?c é", run_id="r")

    assert qstash.calls == ["POST notify/wfr_r/a%2Fb%3Fc%20%C3%A9"]


@pytest.mark.parametrize(
    ("reply", "woken"),
    [
        ([{"waiter": WAITER, "messageId": "msg"}], ["wfr_a"]),
        ({"waiter": WAITER, "workflowRunId": "wfr_b"}, ["wfr_b"]),
        ([{"waiter": WAITER, "error": "gone"}], []),
        ({"waiter": {"url": ""}, "workflowRunId": "wfr_b"}, []),
        (None, []),
    ],
)
def test_notify_returns_only_who_was_woken(qstash, reply, woken):
    qstash.reply("POST notify/", reply, 201)

    assert [(w.run_id, w.deadline) for w in Client().notify("paid")] == [(each, MOMENT) for each in woken]


def test_pages_are_fetched_as_they_are_needed_and_keep_their_filters(qstash):
    qstash.reply("GET", {"runs": [{"workflowRunId": "wfr_a"}], "cursor": "c1"})
    qstash.reply("GET", {"runs": None, "cursor": "c2"})
    qstash.reply("GET", {"runs": [{"workflowRunId": "wfr_b"}]})

    logs = Client().logs(state="failed", label=["eu", "us"], since=MOMENT)

    assert (next(logs).run_id, len(qstash.requests)) == ("wfr_a", 1)
    assert [log.run_id for log in logs] == ["wfr_b"]
    assert qstash.requests[-1].query == {
        "groupBy": ["workflowRunId"],
        "state": ["RUN_FAILED"],
        "label": ["eu", "us"],
        "fromDate": ["1800000000000"],
        "cursor": ["c2"],
    }


def test_a_log_is_read_into_typed_values(qstash):
    error = {"status": 500, "body": '{"error":"KeyError","message":"7"}', "time": 1_800_000_000_000}
    run = {
        "workflowRunId": "wfr_a",
        "workflowState": "RUN_FAILED",
        "workflowRunCreatedAt": 1_800_000_000_000,
        "label": "eu",
        "invoker": {"workflowRunId": "wfr_parent"},
        "steps": [
            {"type": "sequential", "steps": [{"stepName": "init", "stepType": "Initial", "out": "[7]"}]},
            {
                "type": "parallel",
                "steps": [{"stepId": 1, "stepName": "a", "state": "STEP_SUCCESS", "out": "1"}],
            },
            {"type": "next", "steps": [{"state": "STEP_FAILED", "errors": [error]}]},
        ],
    }
    qstash.reply("GET", {"runs": [run]})

    [log] = Client().logs()

    assert (log.state, log.created_at, log.ended_at, log.labels) == ("failed", MOMENT, None, ["eu"])
    assert (log.payload, log.error, log.parent_id) == ([7], "KeyError: 7", "wfr_parent")
    assert [(step.name, step.state, step.output) for step in log.steps] == [("a", "succeeded", 1)]
    assert [attempt.at for attempt in log.failed_attempts] == [MOMENT]


def test_a_failed_runs_payload_may_be_bytes(qstash):
    qstash.reply("GET dlq", {"messages": [{"workflowRunId": "wfr_a", "bodyBase64": "//4="}]})

    assert [run.payload for run in Client().failed()] == [b"\xff\xfe"]


def test_cancel_by_workflow_repeats_until_none_is_left(qstash):
    for count in (100, 7, 0):
        qstash.reply("DELETE", {"cancelled": count})

    assert (Client().cancel(workflow="checkout"), len(qstash.requests)) == (107, 3)


def test_a_resume_that_starts_nothing_is_an_error(qstash):
    qstash.reply("GET dlq", {"messages": [{"workflowRunId": "wfr_a", "dlqId": "1-0"}]})

    with pytest.raises(BrokerError, match="started no run for wfr_a"):
        Client().resume("a")


def test_a_webhooks_url_has_the_user_id_from_the_token(qstash, settings):
    assert get_broker().webhook_url("wfr_a", "evt_1") == f"{QSTASH_URL}/v2/workflows/hooks/user1/wfr_a/evt_1"

    settings.WORKFLOW = {**SETTINGS, "QSTASH_TOKEN": "opaque"}
    with pytest.raises(ImproperlyConfigured, match="user id"):
        get_broker().webhook_url("wfr_a", "evt_1")
