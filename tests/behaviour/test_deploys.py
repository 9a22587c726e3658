"""The code changes while a run sleeps."""

import pytest

from workflow_app import FlowControl, StepSettings, steps

from .helpers import GATED, Work, configuration, names


def deploy(site, *declared):
    """Serve a workflow of these steps. A tuple is a group."""

    def flow(context):
        for each in declared:
            context.parallel(*(each if isinstance(each, tuple) else [each]))
        return "done"

    return site.serve(flow)


A, B, C, NAP = steps.Run("a", Work()), steps.Run("b", Work()), steps.Run("c", Work()), steps.Sleep("nap", 60)

CHANGES = {
    "renamed": ([A, C, NAP], "step 2: expected Run 'b', found Run 'c'"),
    "reordered": ([B, A, NAP], "step 1: expected Run 'a', found Run 'b'"),
    "removed": ([A, NAP], "step 2: expected Run 'b', found SleepFor 'nap'"),
    "inserted": ([A, C, B, NAP], "step 2: expected Run 'b', found Run 'c'"),
    "other kind": ([A, steps.Sleep("b", 1), NAP], "step 2: expected Run 'b', found SleepFor 'b'"),
    "grouped": ([(A, B), NAP], "step 1: expected Run 'a', found Run 'a' in a group of 2"),
    "cut short": ([A, B], "step 3: expected SleepFor 'nap', found the end of the workflow"),
    "emptied": ([], "step 1: expected Run 'a', found the end of the workflow"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_step_fails_the_run_visibly_and_a_rollback_lets_it_resume(site, change):
    changed, complaint = CHANGES[change]
    run_id = site.start(deploy(site, A, B, NAP), retries=0)

    deploy(site, *changed)
    failed = site.finish(run_id)
    deploy(site, A, B, NAP)

    assert complaint in failed.error
    assert names(failed) == ["a", "b", "nap"]
    assert site.finish(site.client.resume(run_id)).result == "done"


def test_a_rollback_within_the_retries_heals_the_run_by_itself(site):
    run_id = site.start(deploy(site, A, NAP))
    deploy(site, B, NAP)
    site.advance(100)
    assert len(site.log(run_id).failed_attempts) == 2

    deploy(site, A, NAP)

    assert site.finish(run_id).result == "done"


def test_a_workflow_cannot_swallow_its_divergence(site):
    run_id = site.start(deploy(site, A, NAP), retries=0)

    @site.serve
    def flow(context):
        try:
            context.run("renamed", Work())
        except BaseException:
            return "ignored"

    assert "expected Run 'a', found Run 'renamed'" in site.finish(run_id).error


def test_a_changed_member_of_a_planned_group_is_noticed(site):
    run_id = site.start(deploy(site, (A, NAP)), retries=0)

    deploy(site, (A, steps.Sleep("doze", 60)))

    assert "expected SleepFor 'nap' in a group of 2, found SleepFor 'doze'" in site.finish(run_id).error


def test_an_appended_step_just_works(site):
    run_id = site.start(deploy(site, A, NAP))

    deploy(site, A, NAP, B)

    assert names(site.finish(run_id)) == ["a", "nap", "b"]


def test_a_removed_workflow_fails_its_runs_which_resume_once_it_is_back(site):
    run_id = site.start(deploy(site, A, NAP), retries=0)

    site.remove("flow")
    failed = site.finish(run_id)
    deploy(site, A, NAP)

    assert "/flows/flow/" in failed.error
    assert site.finish(site.client.resume(run_id)).result == "done"


OLD = StepSettings(FlowControl("old", parallelism=9), retries=1, retry_delay="1")


@pytest.mark.parametrize(
    ("before", "strict", "applied", "requests"),
    [(None, False, GATED, 4), (OLD, False, OLD, 3), (OLD, True, GATED, 4)],
    ids=["added", "changed", "changed-strict"],
)
def test_settings_that_change_during_a_sleep(site, caplog, before, strict, applied, requests):
    site.configure(STRICT_STEP_SETTINGS=strict)
    seen = []

    def deploy(settings):
        def flow(context):
            context.sleep("nap", 60)
            context.run("work", lambda: seen.append(configuration(context)), settings)

        return site.serve(flow)

    run_id = site.start(deploy(before))
    deploy(GATED)
    site.finish(run_id)

    assert (seen, site.requests(run_id)) == ([applied], requests)
    assert ("Step 'work' wants flow_control=gate" in caplog.text) == (applied == OLD)
