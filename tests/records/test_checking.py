import pytest
import responses

from tests.support.over_http import SiteOverHttp
from tests.support.replaying import all_rows, fail, line_of, steps_named
from workflow_app import FlowControl, steps
from workflow_app.models import WorkflowRun
from workflow_app.records import recordings, replay
from workflow_app.records.recordings import load_run, read_export, write_export
from workflow_app.records.replay import Check, Verdict, judge

SAFE, BREAKS, UNEXAMINED = Verdict.SAFE, Verdict.BREAKS, Verdict.UNEXAMINED

# Each leaves its run at a step of the given name, with no result delivered.
PENDING = {
    "wait": lambda context, name: context.wait_for_event(name, "go"),
    "sleep": lambda context, name: context.sleep(name, "1d"),
    "invoke": lambda context, name: context.invoke(name, "child"),
    "call": lambda context, name: context.call(name, url="https://api.test/", retries=1),
    "failing step": lambda context, name: context.run(name, fail),
    "group": lambda context, name: context.parallel(steps.WaitForEvent(name, "go"), steps.Sleep("z", "1d")),
}


def checked(**headers):
    check = Check(headers)
    check.examine_live_runs()
    return check


def counts(workflow="flow", **headers):
    findings = checked(**headers).workflows.get(workflow)
    return dict(findings.counts) if findings else {}


def only_problem():
    [problem] = checked().workflows["flow"].problems.values()
    return problem


def judge_export(run_id):
    return judge(read_export(write_export(load_run(run_id)), "run.json"), {})


@pytest.fixture(params=PENDING)
def pending(request, site):
    """Starts a run that stands at its second step, and gives the function that declares that."""
    declare = PENDING[request.param]
    site.serve(steps_named("wait"), "child")
    site.serve(lambda context: [context.run("a", lambda: 1), declare(context, "pending")], "flow")
    with responses.RequestsMock(assert_all_requests_are_fired=False) as third_party:
        third_party.get("https://api.test/", status=503)
        site.start("flow", run_id="it")
    return declare


def test_unchanged_code_is_safe_and_nothing_is_executed_or_written(site, pending):
    calls, before = [], all_rows()
    site.serve(lambda c: [c.run("a", calls.clear), pending(c, "pending"), c.run("z", fail)], "flow")
    calls.append("untouched")

    assert counts() == {SAFE: 1}
    assert (calls, all_rows()) == (["untouched"], before)


def test_a_pending_step_that_is_renamed_removed_or_displaced_would_break(site, pending):
    changes = {
        "'renamed'": lambda c: [c.run("a", fail), pending(c, "renamed")],
        "the end of the workflow": lambda c: c.run("a", fail),
        "Run 'new'": lambda c: [c.run("a", fail), c.run("new", fail), pending(c, "pending")],
    }
    for found, workflow in changes.items():
        site.serve(workflow, "flow")

        for finding in (only_problem().finding, judge_export("it")):
            expected, _, rest = finding.message.partition(", found ")
            assert (finding.verdict, expected[:7]) == (BREAKS, "Step 2:")
            assert "'pending'" in expected
            assert found in rest


def test_a_patch_just_before_a_pending_step_is_safe(site, pending):
    def patched(context):
        context.run("a", fail)
        if context.patched("new"):
            context.run("new", fail)
        pending(context, "pending")

    site.serve(patched, "flow")

    assert counts() == {SAFE: 1}
    assert judge_export("it").verdict is SAFE


def test_a_renamed_step_is_reported_with_its_line_and_its_runs(site):
    run_ids = [site.start(site.serve(steps_named("a", "wait"), "flow")) for _ in range(4)]

    def renamed(context):
        context.run("b", fail)

    site.serve(renamed, "flow")
    problem = only_problem()

    assert problem.finding.message == f"Step 1: expected Run 'a', found Run 'b' ({line_of(renamed, 'fail')})."
    assert (problem.count, problem.examples) == (4, run_ids[:3])


def test_a_group_that_gains_a_member_would_break(site):
    def group(*names):
        return lambda context: context.parallel(*(steps.WaitForEvent(name, name) for name in names))

    site.start(site.serve(group("a", "b"), "flow"))
    site.serve(group("a", "b", "c"), "flow")

    assert "in a group of 2, found Wait 'a' in a group of 3" in only_problem().finding.message


@pytest.mark.parametrize("others", [0, 2])
def test_a_pending_wait_for_another_event_would_break(site, others):
    def waiting(event_id, timeout):
        return lambda context: context.parallel(
            *(steps.WaitForEvent("other", "other") for _ in range(others)),
            steps.WaitForEvent("approval", f"{event_id}-{context.workflow_run_id}", timeout=timeout),
        )

    site.serve(waiting("approved", "1d"), "flow")
    site.start("flow", run_id="1")
    site.start("flow", run_id="2")
    site.serve(waiting("approved", "2d"), "flow")
    assert counts() == {SAFE: 2}

    site.serve(waiting("reviewed", "1d"), "flow")
    assert (
        "event 'approved-wfr_1', but the workflow now names 'reviewed-wfr_1'"
        in only_problem().finding.message
    )


def test_a_result_that_flow_control_holds_back_counts_as_recorded(site):
    def gated(first, second):
        limit = FlowControl("gate", rate=1, period="1d")
        return lambda context: [context.run(first, lambda: 1), context.run(second, int, flow_control=limit)]

    site.start(site.serve(gated("a", "b"), "flow"))
    held = site.start("flow")

    site.serve(gated("a", "not begun"), "flow")
    assert (counts(), judge_export(held).verdict) == ({SAFE: 1}, SAFE)
    for breaking in (gated("renamed", "b"), lambda context: context.run("a", dict)["total"]):
        site.serve(breaking, "flow")
        assert (counts(), judge_export(held).verdict) == ({BREAKS: 1}, BREAKS)


def test_a_step_that_has_only_asked_for_its_settings_may_change(site):
    limit = FlowControl("gate", rate=1, period="1d")
    site.start(site.serve(lambda context: context.run("a", int, flow_control=limit), "flow"))
    site.start("flow")
    site.serve(steps_named("b"), "flow")

    assert counts() == {SAFE: 1}


def test_a_workflow_that_is_gone_would_break(site):
    site.start(site.serve(steps_named("wait"), "flow"))
    site.remove("flow")

    assert "No workflow is at /flows/flow/" in only_problem().finding.message


def test_code_that_cannot_read_an_old_result_would_break(site):
    site.start(site.serve(steps_named("a", "wait"), "flow"))

    def changed(context):
        return context.run("a", dict)["total"]

    site.serve(changed, "flow")
    message = only_problem().finding.message

    assert message.startswith("The workflow raises TypeError")
    assert line_of(changed, "total") in message


def test_a_queued_run_is_checked_with_its_payload_and_headers(site):
    def reading(key):
        return lambda context: context.run(context.request_payload[key] + context.headers["X-Tenant"], int)

    site.client.trigger(
        site.serve(reading("old"), "flow"), {"old": "a"}, headers={"X-Tenant": "b"}, delay="1d"
    )
    assert counts() == {SAFE: 1}

    site.serve(reading("new"), "flow")
    assert counts() == {BREAKS: 1}


def test_a_resumed_run_is_checked_before_its_first_delivery(site):
    site.serve(lambda context: [context.run("a", int), context.run("b", fail)], "flow")
    site.client.resume(site.run("flow", retries=0).run_id)
    site.serve(steps_named("renamed", "b"), "flow")

    assert counts() == {BREAKS: 1}


@pytest.mark.parametrize(
    "turn_down", [lambda context: None, lambda context: context.cancel(), lambda _: fail()]
)
def test_a_workflow_that_needs_a_redacted_header_is_not_examined_without_it(site, turn_down):
    def guarded(context):
        if context.headers["Authorization"] != "open sesame":
            return turn_down(context)
        return steps_named("a", "wait")(context)

    site.start(site.serve(guarded, "flow"), headers={"Authorization": "open sesame"})

    assert counts() == {UNEXAMINED: 1}
    assert counts(authorization="open sesame") == {SAFE: 1}


def test_a_redacted_header_does_not_excuse_a_divergence(site):
    site.start(site.serve(steps_named("a", "wait"), "flow"), headers={"Authorization": "open sesame"})
    site.serve(steps_named("a"), "flow")

    assert counts() == {BREAKS: 1}


def test_a_workflow_that_has_lost_all_its_steps_would_break(site):
    site.start(site.serve(steps_named("wait"), "flow"))
    site.serve(steps_named(), "flow")

    assert only_problem().finding[:2] == (BREAKS, "The workflow returns before its first step.")


def test_the_broker_says_which_runs_are_live(site):
    site.serve(steps_named("wait"), "flow")
    stale, unrecorded = site.start("flow"), site.start("flow")
    site.client.trigger("https://other.test/flow", delay="1d")
    site.client.cancel(stale)
    WorkflowRun.objects.filter(run_id=stale).update(state="waiting", ended_at=None)
    WorkflowRun.objects.filter(run_id=unrecorded).delete()

    assert list(checked().workflows) == ["flow"]
    assert (only_problem().finding.verdict, only_problem().examples) == (UNEXAMINED, [unrecorded])


def test_runs_on_qstash_are_judged_alike(transactional_db, settings):
    with SiteOverHttp.running(settings) as site:
        site.serve(steps_named("a", "wait"), "flow")
        waiting, stale, unrecorded = (site.start("flow") for _ in range(3))
        site.client.trigger("flow", delay="1d")
        site.client.cancel(stale)
        WorkflowRun.objects.filter(run_id=stale).update(state="waiting", ended_at=None)
        WorkflowRun.objects.filter(run_id=unrecorded).delete()
        assert counts() == {SAFE: 2, UNEXAMINED: 1}

        site.serve(steps_named("a", "sleep"), "flow")
        problems = checked().workflows["flow"].problems.values()

    assert {p.finding.verdict: p.examples for p in problems} == {BREAKS: [waiting], UNEXAMINED: [unrecorded]}


def test_every_batch_is_examined_and_the_findings_stay_few(site, monkeypatch):
    monkeypatch.setattr(recordings, "BATCH_LENGTH", 2)
    monkeypatch.setattr(replay, "KEPT_PROBLEMS", 2)
    site.serve(lambda context: context.wait_for_event(context.workflow_run_id, "go"), "flow")
    for _ in range(5):
        site.start("flow")
    site.serve(steps_named("wait"), "flow")
    check, progress = Check(), []

    check.examine_live_runs(progress.append)

    assert (check.count(BREAKS), sum(progress)) == (5, 5)
    assert [problem.count for problem in check.workflows["flow"].problems.values()] == [1, 1, 3]
