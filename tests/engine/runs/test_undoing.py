"""What only the engine does for sagas: it undoes a canceled run, and reports a last attempt that was lost."""

from contextlib import suppress
from functools import partial

import pytest
from django.contrib.auth.models import Group

from tests.behaviour.helpers import ALWAYS, GATED, Failures, Work, names
from tests.support.replaying import manage
from workflow_app import BrokerError, StepFailed, steps
from workflow_app.engine.runs.attempts import LOST
from workflow_app.engine.worker.delivery import Delivered
from workflow_app.models import EngineMessage, WorkflowRun
from workflow_app.records.pruning import prune

PAUSES = {
    "wait": lambda context: context.wait_for_event("pause", "go"),
    "sleep": lambda context: context.sleep("pause", "1d"),
    "child": lambda context: context.invoke("pause", "child"),
    "retry": lambda context: context.run("pause", Work(failures=1)),
    "atomic retry": lambda context: context.run("pause", Work(failures=1), GATED, atomic=True),
    "group": lambda context: context.parallel(steps.Run("quick", Work()), steps.Sleep("pause", "1d")),
}


def in_saga(site, middle, release, after=None):
    site.serve(lambda context: context.sleep("nap", 5), "child")

    @site.serve
    def flow(context):
        with context.saga() as saga:
            context.run("reserve", Work())
            saga.undo("release", release, GATED, retries=1)
            middle(context)
        context.run("after", after or Work())

    return flow


def lose_answers(site, step, times=1):
    """The attempts at a step are made, but their worker dies before it settles them."""
    carry, left = site.worker.carry, [None] * times

    def losing(claim):
        delivered = carry(claim)
        executed = delivered.answer.outcome != "settings-requested" and delivered.report.step
        if left and executed and executed.name == step:
            left.pop()
            return Delivered.from_outside(claim, LOST)
        return delivered

    site.worker.carry = losing


@pytest.mark.parametrize("pause", PAUSES)
def test_a_cancel_executes_the_undos_wherever_the_run_stands(site, pause):
    release, after = Work(failures=1), Work()
    run_id = site.start(in_saga(site, PAUSES[pause], release, after))

    assert site.client.cancel(run_id) == 1
    assert site.client.notify("go", run_id=run_id) == []
    site.settle()
    assert site.client.cancel(run_id) == 1

    assert site.finish(run_id).state == WorkflowRun.objects.get(run_id=run_id).state == "canceled"
    assert (release.calls, after.calls, EngineMessage.objects.count()) == (2, 0, 0)


@pytest.mark.parametrize("pause", ["wait", "sleep"])
def test_a_canceled_run_says_that_it_is_undoing_and_no_longer_waits(site, pause):
    run_id = site.start(in_saga(site, PAUSES[pause], Work(failures=1)))

    site.client.cancel(run_id)
    site.settle()

    status, record = site.client.status(run_id), WorkflowRun.objects.get()
    assert status.reason.startswith("It is canceled, and ends once its saga is undone. Attempt 1 failed")
    assert (status.state, status.step) == ("running", "release")
    assert [step.state for step in record.steps.all()] == ["succeeded", "canceled", "retrying"]


@pytest.mark.parametrize("pause", PAUSES)
def test_a_canceled_saga_can_be_checked_exported_and_replayed(site, pause, tmp_path):
    release = Work(failures=1)
    run_id = site.start(in_saga(site, PAUSES[pause], release))
    site.client.cancel(run_id)
    site.settle()

    assert manage("check_workflows").code == 0
    site.finish(run_id)
    (tmp_path / "run.json").write_text(manage("export_workflow_run", run_id).text)
    replayed = manage("replay_delivery", "--file", tmp_path / "run.json")

    assert (replayed.code, release.calls) == (0, 2)
    assert "Run 'release'" in replayed.text


def test_force_ends_the_run_at_once(site):
    release = Work()
    run_id = site.start(in_saga(site, PAUSES["wait"], release))

    site.client.cancel(run_id, force=True)

    assert (site.log(run_id).state, site.finish(run_id).state, release.calls) == ("canceled", "canceled", 0)


def test_all_runs_of_a_workflow_are_canceled_once(site):
    release = Work()
    flow = in_saga(site, PAUSES["wait"], release)
    run_ids = [site.start(flow), site.start(flow)]

    assert site.client.cancel(workflow=flow) == 2

    assert ([site.finish(each).state for each in run_ids], release.calls) == (["canceled"] * 2, 2)


def test_a_saga_that_has_ended_is_not_undone(site):
    release = Work()
    run_id = site.start(in_saga(site, lambda context: None, release, after=Work(failures=1)))

    site.client.cancel(run_id)

    assert (site.finish(run_id).state, release.calls) == ("canceled", 0)


@pytest.mark.parametrize("is_lost", [False, True])
def test_the_step_in_flight_is_undone_too(site, is_lost):
    def reserve(context):
        site.client.cancel(context.workflow_run_id)
        return Group.objects.create(name="reserved").pk

    @site.serve
    def flow(context):
        with context.saga() as saga:
            pk = context.run("reserve", lambda: reserve(context), atomic=True)
            saga.undo("release", Group.objects.filter(pk=pk).delete, atomic=True)

    lose_answers(site, "reserve", is_lost)
    log = site.run(flow)

    assert (log.state, names(log), Group.objects.count()) == ("canceled", ["reserve", "release"], 0)


def test_a_cancel_does_not_cut_short_the_undos_of_a_failure(site):
    release = Work(failures=1)
    run_id = site.start(in_saga(site, lambda c: c.run("charge", Work(failures=1), retries=0), release))

    site.client.cancel(run_id)

    assert (site.finish(run_id).state, release.calls) == ("canceled", 2)


def test_a_cancel_whose_undo_fails_is_completed_by_a_resume(site):
    release = Work(failures=2)
    run_id = site.start(in_saga(site, PAUSES["wait"], release))
    site.client.cancel(run_id)

    assert "The run was canceled" in site.finish(run_id).error
    assert (site.finish(site.client.resume(run_id)).state, release.calls) == ("canceled", 3)


@pytest.mark.parametrize(("atomic", "calls", "result"), [(False, 5, "WorkerLost"), (True, 1, "paid")])
def test_a_crash_on_the_last_attempt_is_caught_unless_the_step_has_committed(site, atomic, calls, result):
    charge = Work("paid")

    @site.serve
    def flow(context):
        try:
            return context.run("charge", charge, retries=1, atomic=atomic, catch_exhausted=True)
        except StepFailed as failed:
            return failed.type

    lose_answers(site, "charge", 5)

    assert (site.run(flow).result, charge.calls) == (result, calls)


@pytest.mark.parametrize(
    ("step", "times", "error"),
    [("charge", ALWAYS, "WorkerLost"), ("release", 5, "UndoFailed: Undo 'release' failed with WorkerLost")],
)
def test_crashes_that_no_step_catches_fail_the_run(site, step, times, error):
    flow = in_saga(site, lambda context: context.run("charge", Work(failures=9), retries=0), Work())
    lose_answers(site, step, min(times, 9))

    assert site.run(flow).error.startswith(error)


def test_a_crash_in_a_later_step_that_does_not_catch_fails_the_run(site):
    after = Work()
    lose_answers(site, "after", 5)

    log = site.run(in_saga(site, lambda context: None, Work(), after))

    assert (log.error.partition(":")[0], after.calls) == ("WorkerLost", 5)


def order(site, *, release=None, catches=False):
    ship = Work(failures=1)

    def saga(context):
        with context.saga() as saga:
            context.run("reserve", Work())
            saga.undo("release", release or Work(), retries=0)
            context.run("charge", Work())
            saga.undo("refund", Work())
            context.run("ship", ship, retries=0)

    def flow(context):
        context.run("check", Work())
        with suppress(*[StepFailed] * catches):
            saga(context)
        return context.run("tell", Work("told"))

    return site.serve(flow)


@pytest.mark.parametrize("step", ["charge", "ship", "refund"])
@pytest.mark.parametrize("catches", [False, True], ids=["half undone", "undone and caught"])
def test_nothing_goes_forward_from_an_undone_result(site, catches, step):
    run_id = site.run(order(site, release=Work(failures=not catches), catches=catches)).run_id

    with pytest.raises(BrokerError, match="has undone a saga"):
        site.client.rerun(run_id, from_step=step, force=True)

    assert site.finish(site.client.rerun(run_id, from_step="reserve", force=True)).result == "told"


def test_a_rerun_from_after_an_undone_saga_is_still_undone(site):
    rerun = site.client.rerun(site.run(order(site, catches=True)).run_id, from_step="tell")

    assert site.finish(rerun).result == "told"
    with pytest.raises(BrokerError, match="has undone a saga"):
        site.client.rerun(rerun, from_step="ship")


def test_a_timeout_undoes_and_then_fails_the_run(site):
    release = Work()
    flow = in_saga(site, PAUSES["wait"], release)
    flow.on_failure = failures = Failures()

    log = site.run(flow, run_timeout="1m")

    assert (log.state, release.calls, len(failures)) == ("failed", 1, 1)
    assert log.error.startswith(
        "RunTimeout: The run did not end within its run_timeout of 1m. Its saga was undone"
    )
    with pytest.raises(BrokerError, match="its saga was undone"):
        site.client.resume(log.run_id)
    assert site.client.restart(log.run_id)


def test_a_timeout_that_had_nothing_to_undo_can_be_resumed(site):
    @site.serve
    def flow(context):
        with context.saga():
            return context.wait_for_event("pause", "go").event_data

    log = site.run(flow, run_timeout="1m")
    assert log.error == "RunTimeout: The run did not end within its run_timeout of 1m."

    resumed = site.client.resume(log.run_id)
    site.client.notify("go", 7, run_id=resumed)
    assert site.finish(resumed).result == 7


def test_the_undos_of_a_paused_workflows_timeout_wait(site):
    release = Work()
    run_id = site.start(flow := in_saga(site, PAUSES["wait"], release), run_timeout="1m")
    site.client.pause(workflow=flow)
    site.advance(120)

    assert site.client.status(run_id).reason.startswith("It has run out of time")
    site.client.unpause(workflow=flow)
    assert (site.finish(run_id).state, release.calls) == ("failed", 1)


@pytest.fixture(params=["in an undo", "between steps", "between steps, until the undo", "by a broken rule"])
def owing(request, site):
    """A run that has failed with its undo still to do, and that undo."""
    release = Work(failures=request.param == "in an undo")

    def bug():
        if not (release.calls and "until" in request.param):
            raise KeyError("card")

    if request.param == "in an undo":
        flow = order(site, release=release)
    elif request.param == "by a broken rule":
        flow = in_saga(site, lambda context: context.run("odd", object), release)
    else:
        flow = in_saga(
            site, lambda context: [context.sleep("nap", 1), bug(), context.sleep("nap", 1)], release
        )
    log = site.run(flow)
    assert log.state == "failed"
    release.times = release.times[: release.failures]
    return log.run_id, release


def test_a_cancel_executes_the_undos_of_a_failed_run(site, owing):
    run_id, release = owing

    assert site.client.cancel(run_id) == 1
    site.finish(run_id)

    assert (site.client.status(run_id).state, release.calls) == ("canceled", release.failures + 1)


def test_nothing_passes_over_owed_undos_unless_it_is_forced(site, owing):
    run_id, _ = owing
    for act in (site.client.restart, site.client.discard, partial(site.client.rerun, from_step="reserve")):
        with pytest.raises(BrokerError, match="its undos are still to do"):
            act(run_id)
    site.advance(3600)

    assert prune("1m", include_resumable=True)["engine runs"] == 0
    prune_all = manage("prune_workflows", "--older-than", "1m", "--include-resumable", "--force")
    assert "engine runs: 1" in prune_all.text


def test_the_admin_asks_before_it_passes_over_owed_undos(site, admin_client):
    site.run(order(site, release=Work(failures=1)))
    page = f"/admin/workflow_app/workflowrun/{WorkflowRun.objects.get().pk}"

    assert f"{page}/cancel/" in admin_client.get(f"{page}/change/").text
    assert "Leave its undos undone" in admin_client.post(f"{page}/restart/").text
    assert "Restarted as" in admin_client.post(f"{page}/restart/", {"force": "on"}, follow=True).text


@pytest.mark.parametrize("has_step", [False, True])
def test_a_run_that_fails_after_its_saga_owes_nothing(site, has_step):
    @site.serve
    def flow(context):
        with context.saga() as saga:
            context.run("reserve", Work())
            saga.undo("release", Work())
        return context.run("after", Work(failures=ALWAYS)) if has_step else 1 / 0

    assert site.client.restart(site.run(flow).run_id)


def test_a_parents_undo_waits_for_the_steps_and_undos_of_its_maps_children(site):
    log, slow = [], Work(failures=2)

    def child(context):
        if context.request_payload == "plain":
            context.sleep("nap", 1)
            return context.run("work", lambda: log.append("step"))
        with context.saga() as saga:
            saga.undo("undo", lambda: slow() or log.append("child's undo"))
            return context.sleep("nap", "1d")

    site.serve(child, "member")
    flow = in_saga(
        site, lambda c: c.map("all", "member", ["plain", "saga"]), lambda: log.append("parent's undo")
    )
    run_id = site.start(flow)
    site.now += 1
    [claim] = site.worker.dispatcher.dispatch([], {"steps": 1}).claims
    site.client.cancel(run_id)
    for _ in range(60):
        site.advance(5)
        site.worker.dispatcher.dispatch([], {})
    assert log == ["child's undo"]

    site.worker.dispatcher.dispatch([site.worker.carry(claim)], {})

    assert (site.finish(run_id).state, log) == ("canceled", ["child's undo", "step", "parent's undo"])


@pytest.mark.parametrize(
    ("undos", "ending"),
    [
        (0, "out of order"),
        (1, "An undo of its saga failed too, and the run can be restarted, but not resumed."),
    ],
)
def test_an_error_does_not_claim_an_undoing_that_did_not_happen(either_site, undos, ending):
    @either_site.serve
    def flow(context):
        with context.saga() as saga:
            for _ in range(undos):
                saga.undo("undo", Work(failures=ALWAYS), retries=0, catch_exhausted=True)
            context.run("charge", Work(failures=ALWAYS), retries=0)

    assert either_site.run(flow).error.endswith(ending)


def test_what_one_rerun_has_undone_is_undone_for_all_that_share_it(site):
    fates, release = iter([1, 0]), Work()
    run_id = site.run(
        in_saga(site, lambda c: c.run("ship", lambda: 1 / next(fates), retries=0), release)
    ).run_id
    first = site.client.rerun(run_id, from_step="ship")
    second = site.client.rerun(run_id, from_step="ship")
    site.client.pause(run_id=second)
    site.finish(first)
    site.client.unpause(run_id=second)

    assert f"Run {first} has undone results" in site.finish(second).error
    with pytest.raises(BrokerError, match=f"Run {first} has undone a saga"):
        site.client.rerun(run_id, from_step="ship")
    assert release.calls == 1
