"""Publishing, batches and triggers."""

from base64 import b64decode

import pytest
import responses

from workflow_app import FlowControl
from workflow_app.protocol import headers as h

from .support import error, flow

THIRD_PARTY = "http://third.test"


def test_a_plain_message_starts_a_run(api, site):
    response = api.post(f"publish/{flow('echo')}", {"text": "Привет"})
    site.settle()

    assert (response.status_code, list(response.json())) == (200, ["messageId"])
    assert next(site.client.logs()).result == {"text": "Привет"}


@responses.activate
def test_a_message_arrives_with_its_bytes_and_forwarded_headers_only(api, site):
    responses.put(f"{THIRD_PARTY}/in")
    headers = {"Upstash-Method": "PUT", "Upstash-Forward-X-Key": "k", "X-Other": "no", "Cookie": "a=b"}

    api.post(f"publish/{THIRD_PARTY}/in", b"\xff\x00", headers)
    site.settle()

    [call] = responses.calls
    assert (call.request.body, call.request.headers["X-Key"]) == (b"\xff\x00", "k")
    assert not {"authorization", "x-other", "cookie"} & set(h.lowered(call.request.headers))


@pytest.mark.parametrize(
    ("sent", "environ", "destination"),
    [
        ("http://a.test/x?b=1&c=%26+d", {}, "http://a.test/x?b=1&c=%26+d"),
        ("http://a.test/%D1%8F%20;v=1", {}, "http://a.test/%D1%8F%20;v=1"),
        ("https:/a.test/x", {}, "https://a.test/x"),
        (
            "http://a.test/x%2Fy",
            {"RAW_URI": "/workflow/v2/trigger/http://a.test/x%2Fy"},
            "http://a.test/x%2Fy",
        ),
    ],
)
def test_the_destination_keeps_its_spelling(api, site, sent, environ, destination):
    run_id = api.post(f"trigger/{sent}", **environ).json()["workflowRunId"]

    assert site.log(run_id).url == destination


def test_a_duplicate_gets_202_and_the_first_id(api):
    first, second = (api.post(f"publish/{flow('echo')}", 1, {h.DEDUPLICATION_ID: "once"}) for _ in range(2))

    assert (second.status_code, second.json()) == (202, {**first.json(), "deduplicated": True})


def test_a_batch_answers_for_each_message_in_order(api):
    start = {h.INIT.title(): "true", h.RUN_ID: "wfr_a"}
    step = {"destination": flow("echo"), "headers": {h.RUN_ID: "wfr_a"}, "body": "я", "queue": None}

    first = {"destination": flow("echo"), "headers": start}
    replies = api.post("batch", [first, step, first]).json()

    history = api.get("workflows/runs/wfr_a").json()
    assert [entry["messageId"] for entry in history] == [reply["messageId"] for reply in replies[:2]]
    assert [b64decode(entry["body"]) for entry in history] == [b"", "я".encode()]
    assert replies[2] == {**replies[0], "deduplicated": True}


@pytest.mark.parametrize(
    ("item", "status", "message"),
    [
        (7, 400, "Message 2"),
        ({"body": {"not": "text"}}, 400, "Message 2"),
        ({"headers": []}, 400, "Message 2"),
        ({"queue": "orders"}, 400, "Queues are unsupported"),
        ({"destination": "file:///etc/hosts"}, 400, "not a full URL"),
        ({"headers": {"Upstash-Retries": 3}}, 400, "must be text"),
        ({"headers": {"Upstash-Forward-X": "a\r\nb: c"}}, 400, "one line"),
        ({"headers": {"Upstash-Delay": "soon"}}, 400, "not a duration"),
        ({"headers": {h.RUN_ID: "wfr_unknown"}}, 400, "not live"),
        ({"body": "x" * 101}, 412, "MAX_MESSAGE_SIZE"),
    ],
)
def test_one_bad_message_keeps_its_whole_batch_out(api, site, item, status, message):
    site.configure(MAX_MESSAGE_SIZE=100)
    good = {"destination": flow("echo"), "headers": {h.INIT: "true", h.RUN_ID: "wfr_good"}}
    bad = {"destination": flow("echo"), **item} if isinstance(item, dict) else item

    assert message in error(api.post("batch", [good, bad]), status)
    assert not list(site.client.logs())


@pytest.mark.parametrize("body", [b"", b"[", b"\xff", b"[" * 100_000, {}, [], [{}] * 1001], ids=range(7))
def test_a_batch_must_be_a_list_of_limited_length(api, body):
    assert "batch" in error(api.post("batch", body), 400)


def test_a_trigger_starts_a_run_with_its_options(api, site):
    @site.serve
    def options(context):
        seen = [context.headers["x-tenant"], context.labels, context.retries, context.flow_control.key]
        return context.run("look", lambda: [context.request_payload, *seen])

    headers = {
        h.RUN_ID: "order-7",
        h.LABEL: "eu",
        h.RETRIES: "1",
        h.DELAY: "30s",
        f"{h.FORWARD}x-tenant": "acme",
        h.FLOW_CONTROL_KEY: "orders",
        h.FLOW_CONTROL_VALUE: FlowControl("orders", rate=5).value,
    }
    reply = api.post(f"trigger/{flow('options')}", {"n": 1}, headers).json()

    assert (reply["workflowRunId"], reply["workflowCreatedAt"]) == ("wfr_order-7", site.now * 1000)
    site.advance(29)
    assert site.requests("wfr_order-7") == 0
    assert site.finish("order-7").result == [{"n": 1}, "acme", ["eu"], 1, "orders"]
    assert site.requests("wfr_order-7") == 2 + 1


def test_a_triggered_run_gets_its_failure_callback(api, site, broken):
    failures = []
    broken.on_failure = lambda self, context, failure: failures.append(failure.message)

    site.finish(api.post(f"trigger/{flow('broken')}").json()["workflowRunId"])

    assert failures == ["declined"]


def test_a_batch_of_triggers_skips_a_live_runs_id(api, site):
    site.start("waiting", run_id="taken")
    items = [
        {"destination": flow("echo"), "body": "1"},
        {"destination": flow("echo"), "body": "2", "headers": {h.RUN_ID: "wfr_taken"}},
    ]

    response = api.post("batch/trigger", items)
    site.settle()

    new, taken = response.json()
    assert (response.status_code, "deduplicated" in new, taken["deduplicated"]) == (201, False, True)
    assert (site.log(new["workflowRunId"]).result, site.log("taken").url) == (1, flow("waiting"))
