import pytest
from django.contrib.admin.models import LogEntry

from tests.records.scenes import approval, record, serve_fragile
from workflow_app import NonRetryableError, steps
from workflow_app.admin import actions
from workflow_app.conf import conf
from workflow_app.models import WorkflowRun


def live():
    return sorted(WorkflowRun.objects.filter(ended_at=None).values_list("workflow", flat=True))


@pytest.mark.parametrize("children", [{}, {"children": "on"}])
def test_cancel_names_the_live_runs_below_and_offers_to_cancel_them(either_site, operator, children):
    site = either_site
    site.serve(approval)
    site.serve(lambda context: context.invoke("ask", "approval"), "middle")
    site.serve(lambda context: context.invoke("delegate", "middle"), "top")
    top = site.start("top")

    page = operator.open("cancel", top)
    assert "2 runs below it are live" in page.text("#children")
    assert all(run.run_id in page.text("#children") for run in WorkflowRun.objects.exclude(run_id=top))
    operator.confirm("cancel", top, **children)

    assert live() == ([] if children else ["approval", "middle"])
    assert ("below it" in LogEntry.objects.get(object_repr=top).change_message) == bool(children)
    for run in WorkflowRun.objects.exclude(run_id=top):
        history = operator.open("history", run.run_id).text()
        assert ("admin Canceled together with a run above it." in history) == bool(children)


def test_a_cancel_that_misses_the_children_says_both_and_is_in_the_history(
    site, operator, outage_at_the_children
):
    site.serve(approval)
    top = site.start(site.serve(lambda context: context.invoke("ask", "approval"), "top"))

    page = operator.confirm("cancel", top, children="on")

    message = "Canceled the run. Some children may still be live. The broker is down."
    assert (page.text("#run-state"), live(), message in page.text()) == ("canceled", ["approval"], True)
    assert LogEntry.objects.get().change_message == message


@pytest.mark.parametrize(("retry", "waits"), [("resume", True), ("restart", False)])
def test_a_retried_run_keeps_its_children_but_only_a_resumed_one_waits_for_them(site, operator, retry, waits):
    def crash():
        raise NonRetryableError("no")

    site.serve(approval)
    site.serve(
        lambda context: context.parallel(steps.Invoke("ask", "approval"), steps.Run("x", crash)), "top"
    )
    successor = getattr(site.client, retry)(site.start("top"))
    child = WorkflowRun.objects.get(workflow="approval").run_id

    assert child in operator.open("cancel", successor).text()
    assert (successor in operator.open("cancel", child).text()) == waits


@pytest.mark.parametrize(
    ("wait", "when"),
    [
        (lambda c: c.invoke("ask", "approval"), "as soon as this run has ended."),
        (
            lambda c: c.parallel(steps.Invoke("a", "approval"), steps.Sleep("b", 60)),
            "other steps of its group",
        ),
        (lambda c: c.race(steps.Invoke("a", "approval"), steps.Sleep("b", 60)), "decides its race"),
        (lambda c: c.map("all", "approval", [1, 2]), "other children of its map"),
    ],
)
def test_cancel_says_when_the_parent_will_wake(site, operator, wait, when):
    site.serve(approval)
    site.serve(wait, "top")
    top = site.start("top")

    page = operator.open("cancel", record(top).children.first().run_id)

    assert top in page.text("#parent")
    assert when in page.text("#parent")
    assert "below it" not in page.text()


def test_a_large_family_is_counted_and_only_its_first_are_named(site, operator):
    site.serve(approval)
    site.serve(lambda context: context.map("all", "approval", list(range(12))), "top")

    text = operator.open("cancel", site.start("top")).text("#children")

    assert "12 runs below it are live. The children of its map are canceled with it." in text
    assert text.endswith("And 2 more.")


def test_an_ended_run_is_rerun_from_the_chosen_step_once(site, staff):
    fragile, executed = serve_fragile(site)
    site.start(fragile)
    run_id = site.start(fragile)
    allowed, other = staff("view", "rerun"), staff("view", "resume", "restart")
    executed[:] = ["charge"]

    assert other.client.post(other.url("rerun", run_id), {"step": "charge"}).status_code == 403
    assert allowed.url("rerun", run_id) in allowed.run(run_id).links
    assert allowed.open("rerun", run_id).text("select") == "reserve charge"
    form, other_tab = allowed.open("rerun", run_id), allowed.open("rerun", run_id)
    new, again = (allowed.send(form, step="charge").response.context["run"].run_id for _ in range(2))
    assert again == new
    assert "just made from this one" in allowed.send(other_tab, step="charge").text()
    assert (f"Rerun asfragile {new}" in allowed.run(run_id).text(), allowed.run(new).text("#story")) == (
        True,
        "",
    )

    assert (site.finish(new).state, executed) == ("succeeded", ["charge", "charge"])
    assert LogEntry.objects.get().change_message == f"Rerun from the step “charge” as {new}."


def test_of_many_steps_the_name_is_typed_and_a_wrong_one_is_explained(site, operator, monkeypatch):
    monkeypatch.setattr(actions, "MAX_CHOICES", 1)
    run_id = site.start(serve_fragile(site)[0])

    assert "has no step named 'pay'" in operator.confirm("rerun", run_id, step="pay").text()


def test_rerun_is_offered_only_for_an_ended_run_on_the_engine(either_site, operator):
    ended, waiting = (
        either_site.start(w) for w in (serve_fragile(either_site)[0], either_site.serve(approval))
    )

    offered = [operator.url("rerun", each) in operator.run(each).links for each in (ended, waiting)]

    assert offered == [conf.broker == "embedded", False]


def test_a_rerun_offers_the_steps_that_it_accepts_and_no_others(site, operator):
    @site.serve
    def flow(context):
        context.run("first", list)
        context.run("twice", list)
        context.run("twice", list)
        with context.saga() as saga:
            context.run("reserve", list)
            saga.undo("release", list)
            context.run("charge", lambda: 1 / 0, retries=0)

    run_id = site.start(flow)

    assert operator.open("rerun", run_id).text("select") == "first reserve"
    restarted = site.client.restart(run_id)
    site.settle()
    assert operator.url("rerun", run_id) not in operator.run(run_id).links
    assert "Rerun from the step" in operator.confirm("rerun", restarted, step="reserve").text()
