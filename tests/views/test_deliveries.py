import pytest

from tests.behaviour.helpers import ALWAYS, GATED, Work, one_step
from tests.support.qstash import RUN_ID, SETTINGS, entry, history, plan, result, step_config, upstash
from workflow_app import NonRetryableError, RetryAfterError, steps

FINISH = f"DELETE workflows/runs/{RUN_ID}?cancel=false"
FETCH = f"GET workflows/runs/{RUN_ID}"


@pytest.fixture
def two_steps(routes):
    second = Work("b")
    routes.serve(lambda context: [context.run("a", Work("a")), context.run("b", second)], "flow")
    return second


@pytest.fixture
def group(routes):
    works = Work("A"), Work("B")
    routes.serve(lambda c: c.parallel(steps.Run("a", works[0]), steps.Run("b", works[1])), "flow")
    return works


@pytest.mark.parametrize(
    ("error", "status", "headers"),
    [
        (ValueError("no"), 500, {}),
        (NonRetryableError("no"), 489, {"upstash-nonretryable-error": "true"}),
        (RetryAfterError("no", "2m"), 429, {"retry-after": "120"}),
    ],
)
def test_a_steps_exception_becomes_the_answer(qstash, routes, error, status, headers):
    routes.serve(lambda context: context.run("送\r\nX-A: 1", Work(failures=ALWAYS, error=error)), "flow")

    response = qstash.deliver()

    assert (response.status_code, qstash.requests) == (status, [])
    assert (response.json()["error"], response.json()["message"]) == (type(error).__name__, "no")
    assert "Traceback" in response.json()["stack"]
    assert response["upstash-error-step-name"] == "%E9%80%81%0D%0AX-A%3A%201"
    assert response["upstash-workflow-sdk-version"] == "1"
    assert response["upstash-workflow-sdk"]
    assert {n: response[n] for n in ("upstash-nonretryable-error", "retry-after") if n in response} == headers


def test_an_exception_outside_a_step_names_no_step(qstash, routes):
    routes.serve(lambda context: context.run("work", Work()) / 0, "flow")

    response = qstash.deliver(result(1, "work", 1))

    assert response.status_code == 500
    assert "upstash-error-step-name" not in response


def test_a_workflow_that_returns_before_any_step_rejects_the_delivery(qstash, routes):
    routes.serve(lambda context: "no", "flow")

    assert (qstash.deliver().status_code, qstash.requests) == (400, [])


def test_another_protocol_version_is_an_error_that_names_both(qstash, work):
    response = qstash.deliver(headers=upstash(workflow_sdk_version="2"))

    assert (response.status_code, work.calls) == (500, 0)
    assert "version '2', but this app speaks '1'" in response.json()["message"]


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b"{}", b"[1]", history(entry(b"no step")), history(entry({"stepId": 1}))]
)
def test_a_malformed_history_executes_nothing(qstash, work, body):
    response = qstash.deliver(body=body)

    assert (response.status_code, response.json()["error"], work.calls) == (500, "ProtocolError", 0)


def test_entries_that_are_no_steps_are_skipped(qstash, two_steps):
    others = [
        entry(b"\xff", call_type) for call_type in ("toCallback", "fromCallback", "stepConfig", "novel")
    ]

    qstash.deliver(*others, result(1, "a", "A"))

    assert qstash.messages[0].json["stepId"] == 2


def test_of_two_results_for_one_step_the_first_counts(qstash, two_steps):
    qstash.deliver(result(1, "a", "first"), result(1, "a", "second"), result(2, "b", "B"))

    assert (qstash.calls, qstash.requests[0].json) == ([FINISH], ["first", "B"])


def test_a_repeated_result_continues_nothing(qstash, two_steps):
    response = qstash.deliver(result(1, "a"), result(1, "a"))

    assert (response.status_code, response.json()["workflowRunId"]) == (200, RUN_ID)
    assert (two_steps.calls, qstash.requests) == (0, [])


def test_a_repeat_followed_by_a_step_config_request_goes_on(qstash, two_steps):
    qstash.deliver(result(1, "a"), result(1, "a"), step_config(2))

    assert two_steps.calls == 1


def test_a_step_config_request_for_a_finished_step_is_stale(qstash, two_steps):
    assert qstash.deliver(result(1, "a"), step_config(1)).status_code == 200
    assert (two_steps.calls, qstash.requests) == (0, [])


PLANS = [plan(1, "a", 2), plan(2, "b", 2)]
A, B = result(1, "a", "A", concurrent=2), result(2, "b", "B", concurrent=2)


@pytest.mark.parametrize(
    ("entries", "executed", "calls"),
    [
        ([], [0, 0], ["POST batch"]),
        (PLANS[:1], [1, 0], ["POST batch"]),
        (PLANS, [0, 1], ["POST batch"]),
        ([PLANS[0], A, PLANS[1]], [0, 1], ["POST batch"]),
        ([PLANS[0], A], [0, 0], []),
        ([*PLANS, B], [0, 0], []),
        ([*PLANS, PLANS[0]], [0, 0], []),
        ([*PLANS, B, B], [0, 0], []),
        ([*PLANS, B, A], [0, 0], [FINISH]),
        ([*PLANS, B, A, B], [0, 0], []),
        ([*PLANS, B, A, PLANS[1]], [0, 0], []),
    ],
)
def test_what_a_group_does_depends_on_how_the_history_ends(qstash, group, entries, executed, calls):
    assert qstash.deliver(*entries).status_code == 200
    assert ([work.calls for work in group], qstash.calls) == (executed, calls)


def test_a_repeated_invoke_names_the_same_child(qstash, routes):
    routes.serve(lambda context: context.invoke("child", "shipping"), "flow")

    qstash.deliver()
    qstash.deliver()

    assert qstash.messages[0] == qstash.messages[1]


@pytest.mark.parametrize(("count", "forwarded"), [("0", None), ("2", "2")])
def test_the_invoke_count_is_forwarded_when_above_zero(qstash, routes, count, forwarded):
    one_step(routes, Work(), GATED)

    qstash.deliver(headers=upstash(workflow_invoke_count=count))

    [request] = qstash.messages
    assert request.headers.get("upstash-forward-upstash-workflow-invoke-count") == forwarded
    assert request.json == {"targetStep": 1, "invokeCount": int(count)}


def test_an_empty_body_is_fetched_and_cut_after_the_delivered_message(qstash, two_steps):
    qstash.reply(FETCH, history(result(1, "a"), result(2, "b")))

    qstash.deliver(body=b"", headers=upstash(message_id="msg_1"))

    assert (qstash.calls, two_steps.calls) == ([FETCH, "POST batch"], 1)


def test_a_fetched_history_of_one_entry_is_used_as_it_is(qstash, work):
    qstash.reply(FETCH, history())

    qstash.deliver(body=b"", headers=upstash(message_id="msg_other"))

    assert work.calls == 1


@pytest.mark.parametrize(
    ("reply", "status"),
    [({"body": history(result(1, "a"))}, 500), ({"status": 404}, 200), ({"status": 503, "times": 9}, 500)],
    ids=["message is missing", "run is over", "broker is down"],
)
def test_nothing_executes_without_a_history_that_holds_the_message(qstash, two_steps, reply, status):
    qstash.reply(FETCH, **reply)

    assert qstash.deliver(body=b"", headers=upstash(message_id="msg_other")).status_code == status
    assert (two_steps.calls, set(qstash.calls)) == (0, {FETCH})


def test_a_history_above_djangos_upload_limit_is_read(qstash, two_steps):
    assert qstash.deliver(result(1, "a", "x" * 3_000_000)).status_code == 200
    assert two_steps.calls == 1


@pytest.mark.parametrize("fetched", [False, True])
def test_a_history_above_our_own_limit_fails_the_run(qstash, two_steps, settings, fetched):
    settings.WORKFLOW = {**SETTINGS, "MAX_HISTORY_SIZE": 1000}
    large = result(1, "a", "x" * 1000)
    qstash.reply(FETCH, history(large))

    response = qstash.deliver(large, body=b"" if fetched else None)

    assert (response.status_code, two_steps.calls) == (489, 0)
    assert "MAX_HISTORY_SIZE" in response.json()["message"]
