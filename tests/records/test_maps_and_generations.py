import pytest

from tests.support.over_http import SiteOverHttp
from tests.support.replaying import steps_named
from workflow_app.models import Delivery
from workflow_app.records.recordings import load_delivery, load_run
from workflow_app.records.replay import Verdict, judge, replay

from .test_checking import counts, judge_export


def deploy(site, name="all", patch=False):
    def flow(context):
        if patch and context.patched("first"):
            context.run("new", list)
        context.map(name, "child", [1, 2])
        return context.request_payload or context.continue_as_new("again")

    site.serve(steps_named("sleep"), "child")
    return site.serve(flow)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [({}, Verdict.SAFE), ({"patch": True}, Verdict.SAFE), ({"name": "x"}, Verdict.BREAKS)],
)
def test_an_open_map_is_checked_live_and_exported(site, change, verdict):
    run_id = site.start(deploy(site))

    deploy(site, **change)

    assert counts() == {verdict: 1}
    assert judge_export(run_id).verdict is verdict


def test_a_patch_takes_effect_in_the_next_generation(site):
    run_id = site.start(deploy(site))
    deploy(site, patch=True)

    site.finish(run_id)

    names = [[step.name for step in log.steps] for log in site.client.logs(run_id)]
    assert names == [["patch:first", "new", "all"], ["all"]]


def test_each_generation_is_replayed(site):
    run_id = site.run(deploy(site)).run_id
    last = Delivery.objects.get(step_name="continue_as_new")

    replays = [*replay(load_delivery(str(last.pk))), *replay(load_run(run_id))]

    assert [each.would_publish for each in replays] == [
        ['the run\'s continuation, with the payload "again"'],
        ["the start of 2 runs of child"],
        ['the run\'s end, with the result "again"'],
    ]
    assert judge_export(run_id).verdict is Verdict.SAFE


@pytest.mark.django_db(transaction=True)
def test_a_map_from_qstash_is_checked_on_the_engine(settings):
    with SiteOverHttp.running(settings) as site:
        recording = load_run(site.start(deploy(site)))
    settings.WORKFLOW = {"BROKER": "embedded"}

    assert [step.kind for step in recording.steps] == ["Invoke", "Invoke"]
    assert judge(recording, {}).verdict is Verdict.SAFE
