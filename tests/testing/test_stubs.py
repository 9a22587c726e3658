import pytest
import responses

from workflow_app import StepFailed, steps
from workflow_app.steps import CallResult, EventResult, InvokeResult, Webhook, WebhookRequest, WebhookResult
from workflow_app.testing import WorkflowTester, WorkflowTestError

URL = "https://carrier.test/labels"
HOOK = Webhook("https://hooks.test/1", "evt_1")

STEPS = {
    "run": lambda: steps.Run("it", lambda: pytest.fail("The real step executed.")),
    "call": lambda: steps.Call("it", url=URL),
    "invoke": lambda: steps.Invoke("it", "https://elsewhere.test/flow"),
    "event": lambda: steps.WaitForEvent("it", "event"),
    "webhook": lambda: steps.WaitForWebhook("it", HOOK),
    "create": lambda: steps.CreateWebhook("it"),
    "notify": lambda: steps.Notify("it", "event"),
    "sleep": lambda: steps.Sleep("it", "1d"),
}
SAME = object()


@pytest.mark.parametrize(
    ("kind", "returns", "expected"),
    [
        ("run", (1, "é"), [1, "é"]),
        ("call", {"a": "я"}, CallResult(200, {}, {"a": "я"})),
        ("call", CallResult(503, {"Retry-After": ["1"]}, b"\xff"), SAME),
        ("invoke", "7", InvokeResult("7", False, False)),
        ("invoke", InvokeResult(None, True, False), SAME),
        ("event", "7", EventResult("7", False)),
        ("event", EventResult(None, True), SAME),
        ("webhook", {"a": 1}, WebhookResult(False, WebhookRequest("POST", {}, b'{"a":1}'))),
        ("webhook", WebhookResult(False, WebhookRequest("PUT", {"A": "b"}, b"\0")), SAME),
        ("webhook", WebhookResult(True, None), SAME),
        ("create", HOOK, SAME),
        ("notify", None, []),
        ("sleep", None, None),
    ],
)
def test_every_kind_of_step_takes_a_stub(workflows, routes, kind, returns, expected):
    seen = []
    workflows.stub("it", returns=returns)

    run = workflows.start(routes.serve(lambda context: seen.extend(context.parallel(STEPS[kind]())), "flow"))

    assert run.state == "succeeded"
    assert seen[-1] == run.step("it").result == (returns if expected is SAME else expected)


def test_members_of_a_group_take_stubs(workflows, routes):
    @routes.serve
    def flow(context):
        call, event = context.parallel(steps.Call("call", url=URL), steps.WaitForEvent("event", "e"))
        return [call.body, event.event_data]

    workflows.stub("call", returns=1)
    workflows.stub("event", returns=2)
    assert workflows.start(flow).result == [1, 2]


def test_counted_stubs_come_first_and_then_the_latest_lasting_one(workflows, routes):
    flow = routes.serve(lambda context: [context.run("poll", lambda: "real") for _ in range(4)], "flow")
    workflows.stub("poll", returns="a", times=2)
    workflows.stub("poll", returns="b", times=1)
    assert workflows.run(flow).result == ["a", "a", "b", "real"]

    workflows.stub("poll", returns="overruled")
    workflows.stub("poll", returns="lasting")
    workflows.stub("poll", returns="c", times=1)
    assert workflows.run(flow).result == ["c", *["lasting"] * 3]


def test_a_stub_can_be_for_one_workflow(workflows, routes):
    child = routes.serve(lambda context: context.run("work", lambda: "real"), "child")

    @routes.serve
    def parent(context):
        return [context.run("work", lambda: "real"), context.invoke("child", child).body]

    workflows.stub("work", returns="stub", workflow=child)
    assert workflows.run(parent).result == ["real", "stub"]


def test_a_stubs_error_meets_the_steps_own_catch(workflows, routes):
    @routes.serve
    def flow(context):
        try:
            context.run("charge", lambda: 1, catch=LookupError, atomic=True)
        except StepFailed as failure:
            return failure.message

    workflows.stub("charge", raises=IndexError("declined"))
    run = workflows.run(flow)

    assert run.result == "declined"
    assert (run.step("charge").state, run.step("charge").error.type) == ("failed", "IndexError")


def test_a_stub_that_no_step_used_fails_the_test(db, routes):
    def misspell():
        with WorkflowTester() as workflows:
            workflows.stub("chrage")
            workflows.stub("refund", optional=True)
            workflows.run(routes.serve(lambda context: context.run("charge", lambda: 1), "flow"))

    with pytest.raises(WorkflowTestError, match=r"stub for 'chrage'\. .* executed: 'charge'"):
        misspell()


@pytest.mark.parametrize(
    ("kind", "stub", "message"),
    [
        ("call", {"raises": OSError}, r"only a Run can raise. Stub it with returns=steps.CallResult"),
        ("sleep", {"returns": 1}, "Leave out returns="),
        ("create", {}, "returns=steps.Webhook"),
    ],
)
def test_a_stub_that_does_not_fit_its_step_says_what_would(workflows, routes, kind, stub, message):
    workflows.stub("it", **stub)
    with pytest.raises(WorkflowTestError, match=message):
        workflows.start(routes.serve(lambda context: context.parallel(STEPS[kind]()), "flow"))


@pytest.mark.parametrize(
    ("stub", "message"),
    [({"returns": 1, "raises": OSError}, "not both"), ({"raises": "x"}, "raises="), ({"times": 0}, "times=")],
)
def test_a_malformed_stub_is_refused(workflows, stub, message):
    with pytest.raises(ValueError, match=message):
        workflows.stub("it", **stub)


@responses.activate
def test_responses_answers_calls_and_each_request_is_an_attempt(workflows, routes):
    responses.post(URL, status=503)
    responses.post(URL, json={"label": 7})

    @routes.serve
    def flow(context):
        return context.call("label", url=URL, method="POST", body={"order": 1}, retries=2).body

    run = workflows.run(flow)

    assert run.result == {"label": 7}
    assert [call.request.body for call in responses.calls] == [b'{"order":1}'] * 2
    assert (len(run.step("label").attempts), run.step("label").settings.retries) == (2, 2)
    assert run.requests == 3
