import pytest

from workflow_app import steps

from .helpers import ALWAYS, Work, names, one_step, send_to


def test_results_come_in_declared_order_and_each_member_costs_one_more_request(site):
    slow, quick, after = Work("slow", failures=1), Work("quick"), Work()

    @site.serve
    def flow(context):
        results = context.parallel(steps.Run("slow", slow), steps.Run("quick", quick))
        context.run("after", after)
        return results

    log = site.run(flow)

    assert log.result == ["slow", "quick"]
    assert names(log) == ["slow", "quick", "after"]
    assert (slow.calls, quick.calls, after.calls) == (2, 1, 1)
    assert quick.times[0] < slow.times[-1] == after.times[0]
    start, members, retry, step = 1, 2 * 2, 1, 1
    assert site.requests(log.run_id) == start + members + retry + step


def test_a_group_of_one_is_an_ordinary_step(site):
    log = site.run(site.serve(lambda context: context.parallel(steps.Run("only", Work(1))), "flow"))

    assert (log.result, site.requests(log.run_id)) == ([1], 2)


def test_an_empty_group_is_no_step(site):
    log = site.run(site.serve(lambda context: [context.parallel(), context.run("work", Work(1))], "flow"))

    assert (log.result, site.requests(log.run_id)) == ([[], 1], 2)


def test_members_sleep_side_by_side_and_only_once(site):
    started, beside, after = site.now, Work(), Work()

    @site.serve
    def flow(context):
        context.parallel(
            steps.Sleep("a", 30), steps.SleepUntil("b", started + 20), steps.Run("beside", beside)
        )
        context.run("after", after)

    log = site.run(flow)

    assert (beside.times, after.times) == ([started], [started + 30])
    assert site.requests(log.run_id) == 8


def test_groups_in_a_row_keep_their_results_apart(site):
    @site.serve
    def flow(context):
        return [context.parallel(*(steps.Run("item", Work(f"{row}{n}")) for n in range(3))) for row in "ab"]

    log = site.run(flow)

    assert log.result == [["a0", "a1", "a2"], ["b0", "b1", "b2"]]
    assert site.requests(log.run_id) == 13


def test_every_kind_of_step_mixes_in_one_group(site, third_party):
    child, hooks = one_step(site, Work("child"), name="child"), []

    @site.serve
    def flow(context):
        hook = context.create_webhook("hook")
        hooks.append(hook.url)
        ran, slept, until, call, event, woken, invoked, created, request = context.parallel(
            steps.Run("run", Work("ran")),
            steps.Sleep("sleep", 5),
            steps.SleepUntil("until", 1),
            steps.Call("call", url=third_party.url("/")),
            steps.WaitForEvent("wait", "go"),
            steps.Notify("notify", "nobody"),
            steps.Invoke("invoke", child),
            steps.CreateWebhook("another"),
            steps.WaitForWebhook("request", hook),
        )
        return {
            "local": [ran, slept, until, woken, created.url != hook.url],
            "remote": [call.status, event.event_data, invoked.body, request.request.body.decode()],
        }

    run_id = site.start(flow)
    site.client.notify("go", "went")
    send_to(hooks[0], body=b"paid")
    log = site.finish(run_id)

    assert log.result == {"local": ["ran", None, None, [], True], "remote": [200, "went", "child", "paid"]}
    start, hook, members, call_result = 1, 1, 9 * 2, 1
    assert site.requests(run_id) == start + hook + members + call_result


def test_a_member_that_fails_for_good_fails_the_run(site):
    after = Work()

    @site.serve
    def flow(context):
        context.parallel(steps.Run("good", Work()), steps.Run("bad", Work(failures=ALWAYS)))
        context.run("after", after)

    log = site.run(flow, retries=1)

    assert (log.state, after.calls) == ("failed", 0)
    assert next(site.client.failed(log.run_id)).step == "bad"


@pytest.mark.parametrize(
    ("size", "limits", "complaint"), [(1001, {}, "Split it up"), (5, {"MAX_STEPS": 4}, "MAX_STEPS")]
)
def test_a_group_past_a_limit_executes_nothing(site, size, limits, complaint):
    site.configure(**limits)
    work = Work()

    log = site.run(site.serve(lambda c: c.parallel(*[steps.Run("work", work)] * size), "flow"))

    assert complaint in log.error
    assert work.calls == 0


def test_a_fan_out_over_nothing_does_not_reject_the_run(site):
    log = site.run(site.serve(lambda context: context.parallel(*[]), "flow"))
    assert (log.state, log.result) == ("succeeded", [])
