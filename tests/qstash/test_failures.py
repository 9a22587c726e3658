"""What is sent again when QStash fails, and what the caller is told."""

import time

import jwt
import pytest
import requests

from tests.support.qstash import BASE_URL, CURRENT_KEY, RUN_ID, history, result, sign, to_bytes
from workflow_app import BrokerError, Client
from workflow_app.host import clock
from workflow_app.models import WorkflowRun
from workflow_app.protocol import signatures

NOW = 1_800_000_000
QUOTA = {"RateLimit-Limit": "1000", "RateLimit-Remaining": "0", "RateLimit-Reset": str(NOW + 7200)}
FAILED = {"messages": [{"workflowRunId": "wfr_a", "dlqId": "1-0"}]}

ACTS_EACH_TIME = {
    "notify": lambda: Client().notify("paid"),
    "notify a run": lambda: Client().notify("paid", run_id="a"),
    "resume": lambda: Client().resume("a"),
    "restart": lambda: Client().restart("a"),
}
DOUBTS = [{"status": 502}, {"body": requests.ReadTimeout()}, {"body": requests.ConnectionError("reset")}]


def posts(qstash):
    return sum(request.method == "POST" for request in qstash.requests)


@pytest.mark.parametrize("doubt", DOUBTS)
@pytest.mark.parametrize("operation", ACTS_EACH_TIME)
def test_a_request_that_may_have_acted_is_not_sent_again(qstash, operation, doubt):
    qstash.reply("GET dlq", FAILED)
    qstash.reply("POST", **doubt)

    with pytest.raises(BrokerError, match="The outcome is unknown") as raised:
        ACTS_EACH_TIME[operation]()

    assert (posts(qstash), "was not sent" in str(raised.value)) == (1, False)


@pytest.mark.parametrize("hiccup", [{"status": 429}, {"body": requests.ConnectTimeout()}])
def test_one_that_cannot_have_acted_is(qstash, hiccup):
    qstash.reply("POST", **hiccup)

    assert (Client().notify("paid"), posts(qstash)) == ([], 2)


@pytest.mark.parametrize("body", ["text", b"\xff"])
def test_a_call_is_published_once_in_a_delivery(qstash, routes, body):
    routes.serve(lambda context: context.call("pay", url="https://third.example/", body=body), "flow")
    qstash.reply("POST", status=502)

    response = qstash.deliver()

    assert (response.status_code, posts(qstash)) == (500, 1)
    assert "The outcome is unknown" in response.json()["message"]


def test_a_run_whose_end_was_taken_but_not_confirmed_is_recorded_as_ended(qstash, routes):
    routes.serve(lambda context: context.run("work", list), "flow")
    qstash.reply("DELETE", requests.ReadTimeout())
    qstash.reply("DELETE", status=404)

    qstash.deliver(result(1, "work", []))

    assert WorkflowRun.objects.get(run_id=RUN_ID).state == "succeeded"


def test_a_waiter_that_could_not_be_woken_is_told_apart_with_its_cause(qstash, caplog):
    waiter = {"url": "https://app.example/a/"}
    qstash.reply(
        "POST notify/",
        [
            {"waiter": waiter, "workflowRunId": "wfr_a"},
            {"waiter": waiter, "workflowRunId": "wfr_b", "error": "no"},
        ],
    )

    woken = Client().notify("paid")

    assert ([each.run_id for each in woken], woken.errors) == (["wfr_a"], {"wfr_b": "no"})
    assert "could not wake wfr_b: no" in caplog.text


@pytest.mark.parametrize(
    ("error", "status", "answer"),
    [
        ("quota maxDelay exceeded, current limit: 604800", 412, 489),
        ("daily ratelimit 1000 exceeded", 429, 500),
        ("internal server error", 500, 500),
        ("invalid destination url", 400, 500),
    ],
)
def test_an_item_that_fails_alone_has_the_status_of_its_cause(qstash, routes, error, status, answer):
    routes.serve(lambda context: context.sleep("nap", 1), "flow")
    qstash.reply("POST batch", [{"error": error}], times=2)
    qstash.reply("GET workflows/runs/", history())

    with pytest.raises(BrokerError, match=error) as raised:
        Client().trigger("flow")

    assert (raised.value.status, qstash.deliver().status_code) == (status, answer)


@pytest.mark.parametrize(
    ("reset", "when"),
    [
        (NOW + 7200, "at 2027-01-15 10:00:00 UTC"),
        (7200, "at 2027-01-15 10:00:00 UTC"),
        ("soon", "within a day"),
    ],
)
def test_the_daily_quota_is_named_with_its_reset_and_not_waited_for(qstash, reset, when):
    qstash.reply("POST", status=429, headers={**QUOTA, "RateLimit-Reset": str(reset)})

    with clock.replaced(lambda: NOW), pytest.raises(BrokerError) as raised:
        Client().trigger("checkout")

    assert f"daily quota of 1,000 messages is used up. It resets {when}." in str(raised.value)
    assert (raised.value.status, qstash.pauses) == (429, [])


def test_a_delivery_that_meets_the_quota_asks_to_be_retried_when_it_resets(qstash, routes):
    routes.serve(lambda context: context.run("work", list), "flow")
    qstash.reply("POST", status=429, headers=QUOTA)

    with clock.replaced(lambda: NOW):
        response = qstash.deliver()

    assert (response.status_code, response.headers["retry-after"]) == (429, "7200")


def test_the_limit_for_each_second_is_waited_out(qstash):
    qstash.reply("GET", status=429, headers={"Burst-RateLimit-Limit": "100"})

    assert (Client().waiters("paid"), len(qstash.pauses)) == ([], 1)


def test_a_slow_clock_refuses_no_delivery(qstash, routes):
    routes.serve(lambda context: context.run("work", list), "flow")
    ahead = int(time.time()) + 600
    signature = sign(f"{BASE_URL}/flows/flow/", to_bytes(history()), iat=ahead, exp=ahead + 300)

    assert qstash.deliver(headers={"upstash-signature": signature}).status_code == 200


def test_a_receiver_with_a_slow_clock_takes_the_engines_signature():
    claims = jwt.decode(signatures.sign(CURRENT_KEY, BASE_URL, b""), CURRENT_KEY, ["HS256"])

    assert claims["nbf"] < time.time() - 3600


def test_a_failed_run_that_qstash_no_longer_lists_may_have_expired(qstash):
    with pytest.raises(BrokerError, match=r"not among the failed runs.*QStash also deletes failed runs"):
        Client().resume("order-7")
