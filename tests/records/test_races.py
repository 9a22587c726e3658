import pytest

from tests.support.replaying import manage
from workflow_app import steps
from workflow_app.records.recordings import load_run
from workflow_app.records.replay import Verdict, replay

from .test_checking import counts, judge_export


def deploy(site, method="race", event_id="go", patch=False):
    def flow(context):
        hook = context.create_webhook("hook")
        if patch and context.patched("quicker"):
            return context.race(steps.Sleep("a", 1), steps.Sleep("b", 2)).name
        members = (
            steps.WaitForEvent("go", event_id),
            steps.WaitForWebhook("paid", hook),
            steps.Sleep("late", 9),
        )
        return getattr(context, method)(*members).name

    return site.serve(flow)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, Verdict.SAFE),
        ({"patch": True}, Verdict.SAFE),
        ({"method": "parallel"}, Verdict.BREAKS),
        ({"event_id": "other"}, Verdict.BREAKS),
    ],
)
def test_an_open_race_is_checked_live_and_exported(site, change, verdict):
    run_id = site.start(deploy(site))

    deploy(site, **change)

    assert counts() == {verdict: 1}
    assert judge_export(run_id).verdict is verdict


def test_a_patch_leaves_an_open_race_as_it_is(site):
    old = site.start(deploy(site))
    new = site.start(deploy(site, patch=True))

    assert (site.finish(old).result, site.finish(new).result) == ("late", "a")


def test_a_race_that_a_webhook_won_is_replayed(site, client):
    run_id = site.start(deploy(site))
    client.post(site.log(run_id).steps[0].output["webhookUrl"], headers={"Authorization": "secret"})
    site.settle()

    *_, begun, ended = replay(load_run(run_id))

    assert begun.would_publish == ["a race of 'go', 'paid', 'late'"]
    assert ended.would_publish == ['the run\'s end, with the result "paid"']
    assert manage("replay_delivery", "--run", run_id).code == 0
