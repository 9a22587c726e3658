"""The decision, for every effective configuration that a broker may report."""

import pytest

from tests.behaviour.helpers import ALWAYS, GATED, Work, one_step
from tests.support.qstash import SETTINGS, history, plan, result, step_config, upstash
from workflow_app import FlowControl, StepSettings, signals, steps
from workflow_app.protocol.wire import answer_fields, read_answer
from workflow_app.signals import step_ended

MARKER = upstash(workflow_step_config="true")
MATCHING = upstash(
    flow_control_key="gate", flow_control_value="parallelism=1,period=1", retries="5", retry_delay="1000"
)
DIFFERING = {**MATCHING, **upstash(flow_control_key="runs")}
PUBLISHED = upstash(
    flow_control_key="gate", flow_control_value="parallelism=1", retries="5", retry_delay="1000"
)


@pytest.fixture
def gated(routes):
    work = Work()
    one_step(routes, work, GATED)
    return work


@pytest.fixture
def warnings():
    messages = []

    def receiver(message, **_):
        messages.append(message)

    signals.run_warning.connect(receiver)
    yield messages
    signals.run_warning.disconnect(receiver)


def carried(message):
    """The step settings that a message has, which count only together with their feature."""
    found = {n: v for n, v in message.headers.items() if "flow-control" in n or "retr" in n}
    assert message.headers["upstash-feature-set"].endswith(",WF_StepConfig") == bool(found)
    return found


def is_request(message):
    return message.headers.get("upstash-workflow-calltype") == "stepConfig"


@pytest.mark.parametrize(
    ("effective", "entries", "action", "strict_action"),
    [
        (MATCHING, [], "execute", "execute"),
        ({**MATCHING, **MARKER}, [step_config(1)], "execute", "execute"),
        (DIFFERING, [], "ask", "ask"),
        ({**DIFFERING, **MARKER}, [], "warn", "ask"),
        (DIFFERING, [step_config(1)], "warn", "fail"),
        ({**DIFFERING, **MARKER}, [step_config(1)], "warn", "fail"),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_the_decision(qstash, gated, warnings, settings, effective, entries, action, strict_action, strict):
    settings.WORKFLOW = {**SETTINGS, "STRICT_STEP_SETTINGS": strict}

    response = qstash.deliver(*entries, headers=effective)

    assert (response.status_code, gated.calls, [is_request(m) for m in qstash.messages], len(warnings)) == {
        "execute": (200, 1, [False], 0),
        "ask": (200, 0, [True], 0),
        "warn": (200, 1, [False], 1),
        "fail": (489, 0, [], 0),
    }[strict_action if strict else action]


def test_a_step_config_request_has_the_settings_and_asks_to_be_deduplicated(qstash, gated):
    qstash.deliver()

    [request] = qstash.messages
    assert (carried(request), request.json) == (PUBLISHED, {"targetStep": 1, "invokeCount": 0})
    assert request.headers["upstash-content-based-deduplication"] == "true"


@pytest.mark.parametrize(
    ("wanted", "effective", "matches"),
    [
        (StepSettings(FlowControl("k", 2, 10, "1m")), {"value": "parallelism=2,rate=10,period=60"}, True),
        (StepSettings(FlowControl("k", 2, 10, "1m")), {"value": "period=1m, rate=10, parallelism=2"}, True),
        (StepSettings(FlowControl("k", rate=10)), {"value": "rate=10,period=1", "retries": "9"}, True),
        (StepSettings(FlowControl("k", rate=10)), {"value": "parallelism=0,rate=10"}, True),
        (StepSettings(FlowControl("k", rate=10)), {"value": "rate=10,period=60"}, False),
        (StepSettings(FlowControl("k", rate=10)), {"value": "parallelism=1,rate=10"}, False),
        (StepSettings(FlowControl("k", rate=10)), {"value": "nonsense"}, False),
        (StepSettings(FlowControl("k", rate=10)), {}, False),
        (StepSettings(retries=0), {"retries": "0", "value": "rate=1"}, True),
        (StepSettings(retries=0), {"retries": "3"}, False),
        (StepSettings(retries=2), {}, True),
        (StepSettings(retry_delay=" 1000 "), {"retry_delay": "1000"}, True),
        (StepSettings(retry_delay="1000"), {}, False),
    ],
)
def test_only_the_steps_own_fields_are_compared_and_as_values(qstash, routes, wanted, effective, matches):
    work, headers = Work(), upstash(**effective)
    if value := headers.pop("upstash-value", None):
        headers |= upstash(flow_control_key="k", flow_control_value=value)
    one_step(routes, work, wanted)

    qstash.deliver(headers=headers)

    assert (work.calls, is_request(qstash.messages[0])) == (matches, not matches)


@pytest.mark.parametrize("marker", [MARKER, {}])
def test_the_warning_has_both_configurations_and_blames_a_broker_without_the_marker(
    qstash, gated, warnings, caplog, marker
):
    qstash.deliver(step_config(1), headers={**DIFFERING, **marker})

    [warning] = warnings
    assert "wants flow_control=gate" in warning
    assert "has flow_control=runs" in warning
    assert ("The broker did not apply" in warning) == (not marker)
    assert [(r.name, r.levelname) for r in caplog.records if warning in r.message] == [
        ("workflow_app", "WARNING")
    ]


def test_a_recorded_step_is_not_compared(qstash, gated, warnings):
    qstash.deliver(result(1, "work"), headers=DIFFERING)

    assert (qstash.messages, warnings, qstash.requests[0].method) == ([], [], "DELETE")


def test_an_earlier_steps_request_does_not_count_as_asked(qstash, routes):
    routes.serve(lambda context: [context.run(name, Work(), GATED) for name in "ab"], "flow")

    qstash.deliver(step_config(1), result(1, "a"), headers=DIFFERING)

    assert qstash.messages[0].json["targetStep"] == 2


@pytest.mark.parametrize(("strict", "status", "executed"), [(False, 200, 1), (True, 489, 0)])
def test_a_member_never_asks(qstash, routes, warnings, settings, strict, status, executed):
    settings.WORKFLOW = {**SETTINGS, "STRICT_STEP_SETTINGS": strict}
    work = Work()
    routes.serve(lambda context: context.parallel(*[steps.Run("a", work, GATED)] * 2), "flow")

    assert qstash.deliver(plan(1, "a", 2), headers=DIFFERING).status_code == status
    assert (work.calls, len(warnings)) == (executed, executed)
    assert [carried(message) for message in qstash.messages] == [{}] * executed


@pytest.mark.parametrize(
    ("retried", "marker", "status"), [("1", {}, 500), ("2", {}, 489), ("3", {}, 489), ("2", MARKER, 500)]
)
def test_a_step_ends_its_own_retries_on_a_broker_that_would_not(qstash, routes, retried, marker, status):
    one_step(routes, Work(failures=ALWAYS), retries=2)

    response = qstash.deliver(step_config(1), headers={**upstash(retried=retried, retries=retried), **marker})

    assert (response.status_code, response.json()["message"]) == (status, "out of order")


def test_in_strict_mode_no_retries_means_none_although_the_count_seems_to_match(qstash, routes, settings):
    settings.WORKFLOW = {**SETTINGS, "STRICT_STEP_SETTINGS": True}
    one_step(routes, Work(failures=ALWAYS), retries=0)

    assert qstash.deliver(headers=upstash(retried="0", retries="0")).status_code == 489


REFUSED = {"body": {"error": "the broker's words"}, "status": 400}


@pytest.mark.parametrize(
    ("reply", "fetched", "status", "warned"),
    [
        ({"body": [{"messageId": "msg_1", "deduplicated": True}]}, {}, 200, "deduplicated"),
        (REFUSED, {"body": history(step_config(1))}, 200, "refused"),
        ({"body": [REFUSED["body"]]}, {"body": history(step_config(1))}, 200, "refused"),
        (REFUSED, {"status": 404}, 200, ""),
        (REFUSED, {"body": history()}, 500, ""),
        (REFUSED, {"body": history(step_config(2))}, 500, ""),
        ({**REFUSED, "status": 412}, {}, 489, ""),
        ({**REFUSED, "status": 503, "times": 9}, {}, 500, ""),
    ],
)
def test_a_request_that_is_not_taken_fails_the_delivery_unless_a_copy_is_on_its_way(
    qstash, gated, warnings, reply, fetched, status, warned
):
    qstash.reply("POST batch", **reply)
    qstash.reply("GET workflows/runs/", **fetched)

    response = qstash.deliver()

    assert (response.status_code, gated.calls) == (status, 0)
    assert [f"was {warned}" in warning for warning in warnings] == [True] * bool(warned)
    assert ("the broker's words" in response.text) == (status != 200)


NEXT = {
    "step with settings": (lambda c: c.run("b", Work(), GATED), PUBLISHED),
    "group of one": (lambda c: c.parallel(steps.Run("b", Work(), GATED)), PUBLISHED),
    "step with one setting": (lambda c: c.run("b", Work(), retries=0), upstash(retries="0")),
    "step without": (lambda c: c.run("b", Work(), StepSettings()), {}),
    "call": (lambda c: c.call("b", url="https://third.example/", **vars(GATED)), {}),
    "invoke": (lambda c: c.invoke("b", "shipping", **vars(GATED)), {}),
    "group": (lambda c: c.parallel(*[steps.Run("b", Work(), GATED)] * 2), {}),
    "end": (lambda c: None, {}),
    "cancel": (lambda c: c.cancel(), {}),
    "exception": (lambda c: 1 / 0, {}),
}


@pytest.mark.parametrize("reached", NEXT)
def test_a_pending_result_is_published_once_with_the_settings_of_what_comes_next(qstash, routes, reached):
    declare, expected = NEXT[reached]
    routes.serve(lambda context: [context.run("a", Work(), GATED), declare(context)], "flow")

    response = qstash.deliver(headers=MATCHING)

    [message] = qstash.messages
    assert (response.status_code, qstash.calls) == (200, ["POST batch"])
    assert (message.json["stepName"], carried(message)) == ("a", expected)


@pytest.mark.parametrize("status", [400, 412])
def test_a_pending_sleep_that_is_refused_with_settings_is_published_without_and_keeps_its_delay(
    qstash, routes, status
):
    routes.serve(lambda context: [context.sleep("nap", 90), context.run("b", Work(), GATED)], "flow")
    qstash.reply("POST batch", {"error": "quota maxRetries exceeded"}, status)
    qstash.reply("GET workflows/runs/", history())

    assert qstash.deliver().status_code == 200
    assert [(carried(m), m.headers["upstash-delay"]) for m in qstash.messages] == [
        (PUBLISHED, "90s"),
        ({}, "90s"),
    ]


def test_each_plan_step_carries_its_members_settings(qstash, routes):
    routes.serve(lambda c: c.parallel(steps.Run("a", Work(), GATED), steps.Run("b", Work())), "flow")

    qstash.deliver()

    assert [carried(message) for message in qstash.messages] == [PUBLISHED, {}]


@pytest.mark.parametrize(
    ("marker", "states"),
    [({}, []), (upstash(workflow_step_config="true"), ["failed"])],
    ids=["count", "limit"],
)
def test_retries_that_may_be_the_count_so_far_do_not_end_a_step(qstash, routes, marker, states):
    seen = []
    routes.serve(lambda context: context.run("work", lambda: 1 / 0), "flow")

    def receiver(state, **arguments):
        seen.append(state)

    step_ended.connect(receiver)
    try:
        for count in "01":
            response = qstash.deliver(
                headers={**upstash(retried=count, retries="1" if marker else count), **marker}
            )
        assert seen == states
        answer = read_answer(response.status_code, dict(response.headers), response.content)
        qstash.post("/flows/flow/", answer_fields(answer), upstash(workflow_is_failure="true"))
    finally:
        step_ended.disconnect(receiver)

    assert seen == ["failed"]
