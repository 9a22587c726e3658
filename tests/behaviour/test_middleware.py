from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

import pytest
from cryptography.fernet import Fernet

from workflow_app import Debounce, Middleware, NonRetryableError, Schedule, steps
from workflow_app.testing import WorkflowTester

from .helpers import Work, one_step

tenant = ContextVar("tenant", default=None)
seen = []


@contextmanager
def as_tenant(name):
    token = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(token)


class Tenant(Middleware):
    def carry(self):
        return tenant.get() and {"name": tenant.get()}

    def around_delivery(self, context, carried):
        return as_tenant(carried.get("name", "nobody"))


class Watch(Middleware):
    def around_delivery(self, context, carried):
        return self.watching("delivery")

    def around_step(self, context, name):
        return self.watching(name)

    @contextmanager
    def watching(self, what):
        try:
            yield
        except BaseException as error:
            seen.append((what, type(error).__name__))
            raise
        seen.append((what, tenant.get()))


class Swallows(Middleware):
    def around_delivery(self, *_):
        return suppress(BaseException)

    around_step = around_delivery


class Translates(Middleware):
    @contextmanager
    def around_delivery(self, context, carried):
        try:
            yield
        except RuntimeError as error:
            raise NonRetryableError("hopeless") from error


class Undecorated(Middleware):
    def around_delivery(self, context, carried):
        yield


def use(site, *kinds):
    seen.clear()
    site.configure(MIDDLEWARE=[f"{__name__}.{kind.__name__}" for kind in kinds])


def trigger_as(site, name, workflow, payload=None, **options):
    with as_tenant(name):
        return site.client.trigger(workflow, payload, **options)


@pytest.mark.parametrize("keys", [None, [Fernet.generate_key().decode()]], ids=["plain", "encrypted"])
def test_what_is_carried_reaches_the_workflow_its_steps_and_all_its_children(either_site, keys):
    site = either_site
    site.configure(ENCRYPTION_KEYS=keys)
    use(site, Tenant)
    leaf = one_step(site, tenant.get, name="leaf")
    child = site.serve(lambda context: context.invoke("leaf", leaf).body, "child")

    async def awaited():
        return tenant.get()

    def flow(context):
        return [
            context.request_payload,
            tenant.get(),
            context.run("async", awaited),
            context.parallel(steps.Run("left", tenant.get), steps.Sleep("right", 1))[0],
            context.invoke("child", child, headers=context.headers).body,
            *(each.body for each in context.map("map", leaf, [1, 2])),
        ]

    view = site.serve(flow, parse_payload=lambda self, data: tenant.get())
    run_ids = {name: trigger_as(site, name, view) for name in ("Zoë\n東京", None)}

    assert site.finish(run_ids["Zoë\n東京"]).result == ["Zoë\n東京"] * 7
    assert site.finish(run_ids[None]).result == ["nobody"] * 7


@pytest.mark.parametrize("retry", ["resume", "restart"])
def test_it_reaches_on_failure_and_the_run_that_retries(either_site, retry):
    site, work = either_site, Work(failures=1)
    use(site, Tenant)
    flow = site.serve(
        lambda context: context.run("work", lambda: work() or tenant.get()),
        "flow",
        on_failure=lambda *_: seen.append(tenant.get()),
    )
    failed = site.finish(trigger_as(site, "acme", flow, retries=0))

    assert seen == ["acme"]
    with as_tenant("operator"):
        run_id = getattr(site.client, retry)(failed.run_id)
    assert site.finish(run_id).result == "acme"


@pytest.mark.embedded_only
def test_it_reaches_a_continuation_a_rerun_and_a_racing_child(site):
    use(site, Tenant)
    leaf = one_step(site, tenant.get, name="leaf")

    @site.serve
    def flow(context):
        if not context.request_payload:
            context.continue_as_new(1)
        context.run("first", int)
        return context.race(steps.Invoke("child", leaf), steps.Sleep("late", 60)).result.body

    log = site.finish(trigger_as(site, "acme", flow))

    assert log.result == "acme"
    assert site.finish(site.client.rerun(log.run_id, from_step="first")).result == "acme"


@pytest.mark.replays
def test_it_sees_failures_but_no_pause_and_no_replayed_step(site):
    use(site, Tenant, Watch)
    work = Work(failures=1)

    @site.serve
    def flow(context):
        context.run("work", work)
        context.sleep("rest", 1)
        context.run("stop", context.cancel)

    assert site.finish(trigger_as(site, "acme", flow)).state == "canceled"
    assert seen == [
        *[("work", "RuntimeError"), ("delivery", "RuntimeError")],
        *[("work", "acme"), ("delivery", "acme")],
        *[("delivery", "acme"), ("stop", "acme"), ("delivery", "acme")],
    ]


@pytest.mark.parametrize("method", ["around_delivery", "around_step"])
@pytest.mark.parametrize(("is_after", "calls"), [(False, 1), (True, 2)])
@pytest.mark.replays
def test_its_exception_fails_the_attempt(site, monkeypatch, method, is_after, calls):
    fail, work = Work(failures=1), Work("done")

    @contextmanager
    def hook(*_):
        is_after or fail()
        yield
        is_after and fail()

    monkeypatch.setattr(Watch, method, hook)
    use(site, Watch)

    assert (site.run(one_step(site, work)).result, work.calls) == ("done", calls)
    assert "out of order" in site.reports[0].answer.error.message


def test_it_can_replace_a_failure_but_not_swallow_one(site):
    use(site, Swallows, Translates, Swallows)
    work = Work(failures=1)

    log = site.run(one_step(site, work))

    assert (log.state, work.calls) == ("failed", 1)
    assert [(each.message, each.step) for each in site.client.failed()] == [("hopeless", "work")]


def test_an_immutable_exception_stays_itself(site):
    @dataclass(frozen=True)
    class Declined(Exception):
        pass

    use(site, Watch, Tenant)

    assert "Declined" in site.run(one_step(site, Work(failures=1, error=Declined())), retries=0).error
    assert seen == [("work", "Declined"), ("delivery", "Declined")]


def test_a_refused_payload_is_seen_as_its_own_error_and_is_final(site):
    use(site, Watch)

    log = site.run(site.serve(lambda context: None, "flow", parse_payload=lambda self, data: int(data)), "x")

    assert (log.state, seen) == ("failed", [("delivery", "ValueError")])


def test_a_method_without_its_decorator_is_named(site):
    use(site, Undecorated)

    assert "Undecorated.around_delivery must return a context manager" in site.run(one_step(site, int)).error


@pytest.mark.parametrize(
    ("carried", "message"),
    [("text", "must be a dict"), ({"a": object()}, r"Tenant.carry\(\)"), ({"a": "x" * 5000}, "4,096")],
)
def test_what_cannot_be_carried_starts_no_run(site, monkeypatch, carried, message):
    monkeypatch.setattr(Tenant, "carry", lambda self: carried)
    use(site, Tenant)

    with pytest.raises(ValueError, match=message):
        site.start(one_step(site, int))
    assert list(site.client.logs()) == []


def test_a_callers_headers_cannot_choose_what_is_carried(site):
    with pytest.raises(ValueError, match="belongs to the protocol"):
        site.start(one_step(site, int), headers={"Workflow-App-Carried": '{"Tenant":{"name":"other"}}'})


@pytest.mark.embedded_only
def test_a_debounced_run_has_the_tenant_and_the_headers_of_its_payload(site):
    site.configure(MIDDLEWARE=[f"{__name__}.Tenant"])
    flow = site.serve(
        lambda c: c.run("see", lambda: [c.request_payload, tenant.get(), c.headers["x-for"]]), "flow"
    )
    for name in ("acme", "globex"):
        with as_tenant(name):
            run_id = flow.trigger(name, headers={"X-For": name}, debounce=Debounce("shared", "1m"))

    assert site.finish(run_id).result == ["globex"] * 3


@pytest.mark.embedded_only
def test_a_schedule_carries_the_tenant_that_made_it(site, without_the_demos_schedule):
    site.configure(MIDDLEWARE=[f"{__name__}.Tenant"])
    flow = one_step(site, tenant.get)
    with WorkflowTester() as workflows:
        with as_tenant("acme"):
            site.client.schedule("hourly", flow, Schedule(every="1h"))
        workflows.advance("2h")

        assert [run.result for run in workflows.runs] == ["acme"] * 2
