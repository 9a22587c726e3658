"""The QStash broker, over HTTP, against a server that lacks step settings."""

import pytest

from workflow_app import FlowControl, StepSettings, steps

from ...support.over_http import SiteOverHttp, SiteWithoutStepSettings

GATED = StepSettings(FlowControl("payments", parallelism=1), retry_delay="1000")


@pytest.fixture
def site(transactional_db, settings):
    with SiteWithoutStepSettings.running(settings) as site:
        yield site


def serve(site, executed):
    """Workflows whose step 'pay' gets its settings in each of the three ways."""

    def pay():
        executed.append("pay")

    def first(context):
        context.run("pay", pay, GATED)

    def later(context):
        context.run("reserve", lambda: 1)
        context.run("pay", pay, GATED)

    def member(context):
        context.parallel(steps.Run("pay", pay, GATED), steps.Run("other", lambda: 1))

    return [site.serve(workflow) for workflow in (first, later, member)]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_runs_finish_with_a_warning_that_says_what_was_not_applied(site, caplog):
    executed = []

    runs = [site.run(workflow) for workflow in serve(site, executed)]

    assert ([run.state for run in runs], executed) == (["succeeded"] * 3, ["pay"] * 3)
    # Outside a group, the step asks once in vain.
    assert [site.requests(run.run_id) for run in runs] == [1 + 1 + 1, 1 + 2 + 1, 1 + 2 * 2]
    for run, warning in zip(runs, warnings(caplog), strict=True):
        assert warning.startswith(f"Run {run.run_id}: Step 'pay' wants flow_control=payments (parallelism=1)")
        assert "Not applied: flow_control, retry_delay. The broker did not apply" in warning


def test_in_strict_mode_runs_fail_before_the_step_executes_and_can_be_resumed(site):
    executed = []
    site.configure(STRICT_STEP_SETTINGS=True)

    runs = [site.run(workflow) for workflow in serve(site, executed)]

    assert ([run.state for run in runs], executed) == (["failed"] * 3, [])
    assert all("Not applied: flow_control, retry_delay" in run.error for run in runs)
    site.configure(STRICT_STEP_SETTINGS=False)
    assert [site.finish(site.client.resume(run.run_id)).state for run in runs] == ["succeeded"] * 3
    assert executed == ["pay"] * 3


@pytest.mark.parametrize(("retries", "attempts"), [(0, 1), (1, 2), (9, 4)])
def test_a_steps_retries_can_lower_the_runs_but_not_raise_them(site, retries, attempts):
    executed = []

    @site.serve
    def failing(context):
        context.run("pay", lambda: executed.append("pay") or 1 / 0, retries=retries)

    assert (site.run(failing, retries=3).state, len(executed)) == ("failed", attempts)


def test_call_and_invoke_keep_their_flow_control(site):
    limit = FlowControl("partner", rate=1, period=60)
    child = site.serve(lambda context: context.run("work", lambda: 1), "child")

    @site.serve
    def parent(context):
        for _ in range(2):
            context.call("call", url=f"{site.url}/admin/login/", flow_control=limit)
        called_at = context.run("time", lambda: site.now)
        context.invoke("child", child, flow_control=limit)
        return called_at

    started = site.now
    run = site.run(parent)

    # The key admits one a minute: two calls, then the child's two deliveries.
    assert (run.result - started, run.ended_at.timestamp() - started) == (60, 180)


@pytest.mark.parametrize(("server", "result"), [(SiteWithoutStepSettings, False), (SiteOverHttp, True)])
def test_a_step_can_tell_whether_the_server_applied_its_settings(transactional_db, settings, server, result):
    def probe(context):
        return context.run("probe", lambda: context.flow_control == GATED.flow_control, GATED)

    with server.running(settings) as site:
        assert site.run(site.serve(probe)).result is result


@pytest.mark.parametrize(("retries", "attempts"), [(0, 1), (2, 0)])
def test_in_strict_mode_no_step_gets_more_attempts_than_its_retries_allow(site, retries, attempts):
    executed = []
    site.configure(STRICT_STEP_SETTINGS=True)

    @site.serve
    def failing(context):
        context.run("pay", lambda: executed.append("pay") or 1 / 0, retries=retries)

    # The count so far is 0, which looks like a match for retries=0 and like none for any other.
    assert (site.run(failing).state, len(executed)) == ("failed", attempts)


def test_a_server_with_step_settings_gives_no_warning(transactional_db, settings, caplog):
    with SiteOverHttp.running(settings) as site:
        site.configure(STRICT_STEP_SETTINGS=True)
        states = [site.run(workflow).state for workflow in serve(site, [])]

    assert (states, warnings(caplog)) == (["succeeded"] * 3, [])
    assert site.fetches > 0
