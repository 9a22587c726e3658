"""Runs that this app's client did not start: by a plain message or a schedule, and by /v2/trigger."""

from contextlib import suppress

import pytest

from tests.behaviour.helpers import Work, configuration
from tests.support.qstash import BASE_URL, RUN_ID, upstash
from workflow_app import FlowControl, StepSettings

TRIGGER = upstash(workflow_unknown_sdk="true")

STARTS = {
    "plain": lambda qstash, payload, headers: qstash.post("/flows/flow/", payload, headers),
    "trigger": lambda qstash, payload, headers: qstash.deliver(
        payload=payload, headers={**TRIGGER, **headers}
    ),
}


@pytest.fixture(params=STARTS)
def start(request, qstash):
    return lambda payload=b"", headers=(): STARTS[request.param](qstash, payload, dict(headers))


def forwarded(message):
    prefix = "upstash-forward-"
    return {name.removeprefix(prefix): v for name, v in message.headers.items() if name.startswith(prefix)}


@pytest.mark.parametrize("payload", [b'{"order": 7}', b"plain text", b"", b"\xff\xfe"])
def test_a_start_is_published_with_the_exact_payload_and_no_step_executes(qstash, work, start, payload):
    response = start(payload)

    [message] = qstash.messages
    assert (message.target, message.body) == (f"{BASE_URL}/flows/flow/", payload)
    assert message.headers["upstash-workflow-init"] == "true"
    assert message.headers["upstash-failure-callback"] == message.target
    assert message.headers["upstash-workflow-runid"] == response.json()["workflowRunId"]
    assert (response.status_code, work.calls) == (200, 0)


def test_each_plain_message_gets_a_new_run_id_whatever_its_sender_says(qstash, work):
    for _ in range(2):
        qstash.post("/flows/flow/", b"", upstash(workflow_runid=RUN_ID))

    assert len({RUN_ID, *(message.headers["upstash-workflow-runid"] for message in qstash.messages)}) == 3


def test_a_plain_message_that_is_delivered_twice_names_one_run(qstash, work):
    for message_id in ("msg_a", "msg_b", "msg_a"):
        qstash.post("/flows/flow/", b"", upstash(message_id=message_id))

    first, other, again = (message.headers["upstash-workflow-runid"] for message in qstash.messages)
    assert first == again != other


def test_a_trigger_keeps_its_run_id_and_settings_but_not_a_count_of_retries(qstash, work):
    effective = upstash(flow_control_key="k", flow_control_value="rate=2,period=60", retries="0", label="eu")

    qstash.deliver(headers={**TRIGGER, **effective})

    [message] = qstash.messages
    expected = upstash(
        workflow_runid=RUN_ID,
        workflow_trigger_by_sdk="true",
        flow_control_value="rate=2, period=1m",
        label="eu",
    )
    assert message.headers.items() >= expected.items()
    assert "upstash-retries" not in message.headers


def test_settings_that_the_app_cannot_read_do_not_keep_a_trigger_from_starting(qstash, work):
    effective = upstash(flow_control_key="k", flow_control_value="burst=2", retry_delay="log(retried)")

    assert qstash.deliver(headers={**TRIGGER, **effective}).status_code == 200
    assert len(qstash.messages) == 1


def test_a_start_has_the_views_defaults(qstash, routes, start):
    routes.serve(
        lambda c: c.sleep("nap", 1), "flow", retries=7, retry_delay="5", flow_control=FlowControl("k", 2)
    )

    start()

    expected = upstash(retries="7", retry_delay="5", flow_control_key="k", flow_control_value="parallelism=2")
    assert qstash.messages[0].headers.items() >= expected.items()
    assert "WF_StepConfig" not in qstash.messages[0].headers["upstash-feature-set"]


def test_only_the_senders_own_headers_are_forwarded(qstash, work, start):
    hops = (
        "via",
        "forwarded",
        "x-forwarded-for",
        "cf-ray",
        "cdn-loop",
        "fastly-ff",
        "x-vercel-id",
        "render-proxy-ttl",
    )

    start(
        b"{}", {"x-tenant": "acme", "host": "testserver", **dict.fromkeys(hops, "1"), **upstash(region="EU")}
    )

    assert forwarded(qstash.messages[0]) == {"x-tenant": "acme", "upstash-workflow-sdk-version": "1"}


@pytest.mark.parametrize(("secret", "status", "published"), [("right", 200, 1), ("wrong", 400, 0)])
def test_the_dry_run_lets_a_workflow_check_its_own_headers(qstash, routes, start, secret, status, published):
    routes.serve(lambda c: c.headers["x-secret"] == "right" and c.run("work", Work()), "flow")

    assert (start(headers={"x-secret": secret}).status_code, len(qstash.messages)) == (status, published)


def test_the_dry_run_sees_the_payload_and_the_effective_configuration(routes, start):
    seen = []
    routes.serve(lambda c: [seen.append((c.request_payload, configuration(c))), c.sleep("nap", 1)], "flow")

    start([1], upstash(flow_control_key="k", flow_control_value="parallelism=2,period=1", retries="4"))

    assert seen == [([1], StepSettings(FlowControl("k", 2), 4))]


def test_a_dry_run_that_swallows_the_pause_still_starts_the_run(qstash, routes, start):
    work = Work()

    @routes.serve
    def flow(context):
        for _ in range(2):
            with suppress(BaseException):
                context.run("work", work)

    assert (start().status_code, len(qstash.messages), work.calls) == (200, 1, 0)


def test_an_exception_in_the_dry_run_starts_nothing(qstash, routes, start):
    routes.serve(lambda context: context.request_payload["order"], "flow")

    response = start({})

    assert (response.status_code, response.json()["error"], qstash.requests) == (500, "KeyError", [])


def test_with_allow_empty_a_start_is_published_without_a_dry_run(qstash, routes, start):
    mail = Work()
    routes.serve(lambda context: mail(), "flow", allow_empty=True)

    assert (start().status_code, len(qstash.messages), mail.calls) == (200, 1, 0)


def test_a_start_whose_payload_is_refused_is_not_retried(qstash, routes, start):
    routes.serve(lambda c: c.sleep("nap", 1), "flow", parse_payload=lambda self, data: int(data))

    response = start(b'"seven"')

    assert (response.status_code, response.json()["error"], qstash.requests) == (489, "ValueError", [])
