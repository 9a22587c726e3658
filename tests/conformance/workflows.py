"""The recorded runs' workflows, and the URLconf that serves them."""

from django.urls import path

from workflow_app import FlowControl, NonRetryableError, RetryAfterError, WorkflowView, steps

urlpatterns = []


def served(workflow):
    class View(WorkflowView):
        def workflow(self, context):
            return workflow(context)

        def on_failure(self, context, failure):
            return f"{failure.status} {failure.message}"

    urlpatterns.append(path(f"flows/{workflow.__name__}", View.as_view(), name=workflow.__name__))


def throw(error):
    raise error


@served
def sequence(context):
    greeting = context.run("greet", lambda: "hello " + context.request_payload["name"])
    context.run("nothing", lambda: None)
    return context.run("wrap", lambda: {"text": greeting, "n": [1, 2.5, None]})


@served
def sleeps(context):
    context.sleep("short", 5)
    context.sleep("long", "2h")
    context.sleep_until("until", 1_900_000_000)
    return context.run("done", lambda: "awake")


@served
def fanout(context):
    context.run("before", lambda: 1)
    a, _, b = context.parallel(
        steps.Run("a", lambda: "A"), steps.Sleep("nap", 3), steps.Run("b", lambda: "B")
    )
    return context.run("after", lambda: a + b)


@served
def calls(context):
    created = context.call(
        "create",
        url="https://third.example/json",
        method="POST",
        body='{"n":1}',
        headers={"X-Api-Key": "k1"},
        retries=2,
        retry_delay="1000",
        timeout=30,
        flow_control=FlowControl("third", rate=5, period="1m"),
    )
    probed = context.call("probe", url="https://third.example/down")
    return [created.status, created.body, probed.status, probed.body]


@served
def events(context):
    approval = context.wait_for_event("approval", "order-1", timeout="1h")
    silence = context.wait_for_event("silence", "order-2", timeout=10)
    context.notify("tell", "order-3", {"done": True})
    return [approval.event_data, approval.timeout, silence.timeout]


@served
def webhook(context):
    hook = context.create_webhook("hook")
    first = context.wait_for_webhook("first", hook, timeout="1h")
    second = context.wait_for_webhook("second", hook, timeout="5s")
    return [first.request.method, first.request.body.decode(), second.timeout]


@served
def parent(context):
    good = context.invoke("good", "double", 21, run_id="good")
    bad = context.invoke("bad", "broken", {}, run_id="bad", retries=0)
    return [good.body, good.is_failed, bad.is_failed]


@served
def double(context):
    return context.run("double", lambda: context.request_payload * 2)


@served
def broken(context):
    context.run("explode", lambda: throw(RuntimeError("card declined")))


@served
def fatal(context):
    context.run("refuse", lambda: throw(NonRetryableError("no such order")))


@served
def busy(context):
    return context.run("poll", lambda: "ready" if context.retried else throw(RetryAfterError("busy", 7)))


@served
def cancels(context):
    context.run("one", lambda: 1)
    context.cancel()
