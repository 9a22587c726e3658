import pytest

from workflow_app import BrokerError, NonRetryableError, StepSettings, steps

from .helpers import ALWAYS, GATED, Failures, Work, configuration, one_step


def broken_once(result=None):
    return Work(result, failures=1, error=NonRetryableError("broken"))


@pytest.mark.parametrize(("retry", "first_calls"), [("resume", 1), ("restart", 2)])
def test_resume_keeps_finished_steps_and_restart_only_the_payload(site, retry, first_calls):
    first, second = Work(1), broken_once(2)

    @site.serve
    def flow(context):
        results = [context.run("first", first), context.run("second", second)]
        return [
            *results,
            context.request_payload,
            context.headers["x-tenant"],
            context.labels,
            context.retries,
        ]

    failed = site.run(flow, "Zoë", headers={"X-Tenant": "acme"}, label="eu", retries=7)
    log = site.finish(getattr(site.client, retry)(failed.run_id))

    assert log.run_id != failed.run_id
    assert log.result == [1, 2, "Zoë", "acme", ["eu"], 7]
    assert (first.calls, second.calls) == (first_calls, 2)
    assert (site.log(failed.run_id).state, list(site.client.failed())) == ("failed", [])


@pytest.mark.parametrize("retry", ["resume", "restart"])
def test_a_retried_run_takes_new_settings_and_can_fail_again(site, retry):
    work, failures = Work(failures=ALWAYS), Failures()
    failed = site.run(site.serve(lambda c: c.run("work", work), "flow", on_failure=failures), retries=0)

    again = site.finish(getattr(site.client, retry)(failed.run_id, retries=2, retry_delay="3000"))

    assert work.pauses == [0, 3, 3]
    assert (len(failures), failures.context.workflow_run_id) == (2, again.run_id)
    assert [run.run_id for run in site.client.failed()] == [again.run_id]


@pytest.mark.parametrize("before", [0, 1], ids=["asked", "rode"])
def test_a_resumed_step_runs_under_the_settings_that_it_has_now(site, before):
    seen, work = [], broken_once()

    def deploy(settings):
        def flow(context):
            for _ in range(before):
                context.run("before", Work())
            context.run("work", lambda: [seen.append(configuration(context)), work()], settings)

        return site.serve(flow)

    failed = site.run(deploy(StepSettings(None, 1, "1")))
    deploy(GATED)

    assert site.finish(site.client.resume(failed.run_id)).state == "succeeded"
    assert seen == [StepSettings(None, 1, "1"), GATED]


def test_a_resumed_group_repeats_only_what_had_not_ended(site):
    started, good, bad, after = site.now, Work("good"), Work("mended", failures=2), Work()
    child = site.serve(lambda c: [c.sleep("nap", 100), "child"][1], "child")

    @site.serve
    def flow(context):
        *ran, _, event, invoked = context.parallel(
            steps.Run("good", good),
            steps.Run("bad", bad, retries=1),
            steps.Sleep("nap", 500),
            steps.WaitForEvent("wait", "paid"),
            steps.Invoke("child", child),
        )
        context.run("after", after)
        return [*ran, event.event_data, invoked.body]

    failed = site.start(flow)
    site.advance(50)
    resumed = site.client.resume(failed)
    site.client.notify("paid", "event")

    assert site.finish(resumed).result == ["good", "mended", "event", "child"]
    assert (good.calls, bad.calls, after.times) == (1, 3, [started + 500])
    assert len(list(site.client.logs(workflow=child))) == 1


def test_a_child_that_ends_while_its_parent_is_failed_is_heard_after_the_resume(site):
    child, bad = site.serve(lambda c: [c.sleep("nap", 100), "child"][1], "child"), Work(failures=2)
    flow = site.serve(
        lambda c: c.parallel(steps.Invoke("child", child), steps.Run("bad", bad))[0].body, "flow"
    )

    failed = site.run(flow, retries=1)

    assert site.finish(site.client.resume(failed.run_id)).result == "child"


def test_a_resumed_run_inherits_the_events_sent_to_its_old_id(site):
    work = broken_once()

    @site.serve
    def flow(context):
        context.run("work", work)
        return [context.wait_for_event("wait", "paid").event_data for _ in range(2)]

    failed = site.run(flow).run_id
    site.client.notify("paid", "before", run_id=failed)
    resumed = site.client.resume(failed)
    site.client.notify("paid", "after", run_id=failed)

    assert site.finish(resumed).result == ["before", "after"]


def test_a_failed_run_is_listed_with_its_cause(site):
    log = site.run(one_step(site, broken_once()), {"order": 7}, label="eu")

    [failed] = site.client.failed()

    assert (failed.run_id, failed.url, failed.created_at) == (log.run_id, log.url, log.created_at)
    assert (failed.payload, failed.labels) == ({"order": 7}, ["eu"])
    assert (failed.status, failed.message, failed.step) == (489, "broken", "work")


@pytest.mark.parametrize("first", ["resume", "restart", "discard"])
@pytest.mark.parametrize("second", ["resume", "restart"])
def test_a_failed_run_is_dealt_with_only_once(site, first, second):
    run_id = site.run(one_step(site, broken_once())).run_id
    getattr(site.client, first)(run_id)

    with pytest.raises(BrokerError, match=f"{run_id} is not among the failed runs") as raised:
        getattr(site.client, second)(run_id)
    assert raised.value.status == 404


def test_a_run_that_has_not_failed_cannot_be_resumed(site):
    run_id = site.run(one_step(site, Work())).run_id

    with pytest.raises(BrokerError, match="it has not failed"):
        site.client.resume(run_id)


def test_of_two_failed_runs_with_one_id_the_newer_is_resumed(site):
    work = Work(failures=2, error=NonRetryableError("broken"))
    flow = site.serve(lambda c: [c.run("work", work), c.request_payload][1], "flow")
    for payload in ("older", "newer"):
        site.run(flow, payload, run_id="twin")

    assert site.finish(site.client.resume("twin")).result == "newer"


@pytest.mark.parametrize("retry", ["resume", "restart"])
def test_an_on_failure_that_is_still_to_come_is_dropped(site, retry):
    work, compensate = broken_once("paid"), Work(failures=1)
    flow = site.serve(lambda context: context.run("work", work), "flow", on_failure=lambda *_: compensate())
    failed = site.start(flow)

    assert site.finish(getattr(site.client, retry)(failed)).result == "paid"
    assert compensate.calls == 1
