import pytest

from workflow_app import steps
from workflow_app.engine.runs import children, chores
from workflow_app.execution.steps import children as map_step
from workflow_app.models import EngineMap, EngineMapItem, EngineMessage, EngineRun, RunStep

from .helpers import Work, configuration

# What QStash can do too is tested on ``either_site``.
pytestmark = pytest.mark.embedded_only


def parent_of(site, child, payloads, **options):
    def parent(context):
        results = context.map("all", child, payloads, **options)
        return ["failed" if r.is_failed else "canceled" if r.is_canceled else r.body for r in results]

    return site.serve(parent)


def napper(site):
    def child(context):
        context.sleep("nap", context.request_payload)
        return context.request_payload

    return site.serve(child)


def states(run_id):
    return [log.state for log in EngineRun.objects.exclude(run_id=run_id).order_by("id")]


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(children, "BATCH_LENGTH", 2)
    monkeypatch.setattr(chores, "MAX_LOCKED", 3)


@pytest.mark.parametrize("payloads", [[], [None], ["123", {"name": "Zoë 🎉\x00"}, False]])
def test_payloads_reach_the_children_and_come_back_on_either_broker(either_site, payloads):
    child = either_site.serve(lambda c: c.run("echo", lambda: c.request_payload), "child")

    assert either_site.run(parent_of(either_site, child, payloads)).result == payloads


def test_results_are_in_order_and_the_map_is_one_step(site, small_batches):
    log = site.run(parent_of(site, napper(site), [5, 3, 4, 1, 2]))

    assert log.result == [5, 3, 4, 1, 2]
    assert (len(log.steps), site.requests(log.run_id)) == (1, 2)
    assert (log.ended_at - log.created_at).total_seconds() == 5
    assert EngineMap.objects.count() == EngineMapItem.objects.count() == 0


def test_a_child_that_fails_or_is_canceled_is_a_result(site):
    def child(context):
        result = context.run("divide", lambda: 6 // context.request_payload)
        return context.cancel() if result == 6 else result

    log = site.run(parent_of(site, site.serve(child), [0, 1, 2], retries=0))

    assert log.result == ["failed", "canceled", 3]
    assert RunStep.objects.get(name="all").output == {"succeeded": 1, "failed": 1, "canceled": 1}


def test_a_slot_is_refilled_as_soon_as_it_frees_and_status_counts(site):
    run_id = site.start(parent_of(site, napper(site), [9, 1, 1, 1], parallelism=2))

    for done in range(3):
        status = site.client.status(run_id)
        assert (status.state, status.step, status.progress) == ("waiting", "all", {"done": done, "total": 4})
        assert states(run_id).count("running") == 2
        site.advance(1)
    assert site.finish(run_id).result == [9, 1, 1, 1]
    assert site.client.status(run_id).progress == {"done": 4, "total": 4}


def test_status_counts_on_either_broker(either_site):
    run_id = either_site.start(parent_of(either_site, napper(either_site), [1, 9, 9]))
    either_site.advance(2)

    assert either_site.client.status(run_id).progress == {"done": 1, "total": 3}


def test_each_child_has_the_options(site):
    seen = []

    def child(context):
        context.run(
            "work",
            lambda: seen.append([configuration(context).retries, context.labels, context.headers["x-a"]]),
        )

    options = {"retries": 1, "label": "young", "headers": {"X-A": "b"}, "priority": 7, "queue": "gpu"}
    site.run(parent_of(site, site.serve(child), [1, 2], parallelism=1, **options))

    assert seen == [[1, ["young"], "b"]] * 2
    assert {(run.settings.priority, run.settings.queue) for run in EngineRun.objects.exclude(parent="")} == {
        (7, "gpu")
    }


def test_payloads_are_not_read_again_once_the_map_has_ended(site):
    child, reads = napper(site), []

    def parent(context):
        results = context.map("all", child, (reads.append(n) or n for n in (1, 2)))
        return context.run("count", lambda: len(results))

    assert (site.run(site.serve(parent)).result, reads) == (2, [1, 2])


def test_children_go_with_their_parent_and_the_rest_never_start(site):
    child = site.serve(lambda c: c.map("inner", "grandchild", [5, 5]), "middle")
    site.serve(napper(site), "grandchild")
    run_id = site.start(parent_of(site, child, [1, 2, 3], parallelism=2))

    assert site.client.cancel(run_id) == 1

    assert states(run_id) == ["canceled"] * 6
    assert not EngineMessage.objects.exists()


def test_a_cancel_inside_a_saga_reaches_the_children_and_then_undoes(site):
    child, undo = napper(site), Work()

    def parent(context):
        with context.saga() as saga:
            saga.undo("undo", undo)
            context.map("all", child, [5, 5, 5], parallelism=2)

    run_id = site.start(site.serve(parent))
    site.client.cancel(run_id)

    assert (states(run_id), undo.calls) == (["canceled"] * 2, 0)
    assert (site.finish(run_id).state, undo.calls) == ("canceled", 1)


def test_a_cancel_reaches_those_that_one_transaction_has_no_room_for(site, small_batches):
    run_id = site.start(parent_of(site, napper(site), [5] * 7))

    site.client.cancel(run_id)
    assert states(run_id) == ["canceled"] * 7
    site.settle()

    assert not EngineMessage.objects.exists()


def test_a_resumed_child_is_not_counted_twice(site):
    work = Work("mended", failures=1)
    child = site.serve(lambda c: [c.sleep("nap", c.request_payload), c.run("work", work)][1], "child")
    run_id = site.start(parent_of(site, child, [1, 9], retries=0))
    site.advance(2)

    site.client.resume(next(site.client.failed()).run_id)

    assert site.finish(run_id).result == ["failed", "mended"]


def test_a_resumed_parent_starts_no_child_again(site):
    child, work = napper(site), Work(failures=1)
    parent = site.serve(lambda c: [c.map("all", child, [1, 2])[1].body, c.run("work", work)], "parent")

    run_id = site.client.resume(site.run(parent, retries=0).run_id)

    assert site.finish(run_id).result == [2, None]
    assert EngineRun.objects.exclude(parent="").count() == 2


@pytest.mark.parametrize(("step", "children"), [("all", 4), ("work", 2)])
def test_a_rerun_starts_new_children_only_if_it_repeats_the_map(site, step, children):
    child = napper(site)
    parent = site.serve(lambda c: [c.map("all", child, [1, 2])[1].body, c.run("work", list)], "parent")

    run_id = site.client.rerun(site.run(parent).run_id, from_step=step)

    assert site.finish(run_id).result == [2, []]
    assert EngineRun.objects.exclude(parent="").count() == children


def test_a_map_pauses_while_its_run_has_failed(site):
    run_id = site.start(parent_of(site, napper(site), [9, 2, 3], parallelism=1), run_timeout=8)
    site.advance(60)
    assert states(run_id) == ["succeeded"]

    assert site.finish(site.client.resume(run_id)).result == [9, 2, 3]


def test_results_that_no_history_could_hold_fail_the_run(site):
    site.configure(MAX_HISTORY_SIZE=5000)
    child = site.serve(lambda context: "x" * 3000, "child", allow_empty=True)

    assert "Return less from its children" in site.run(parent_of(site, child, [1, 2])).error


@pytest.mark.parametrize(
    ("payloads", "options", "advice"),
    [
        ("abc", {}, "needs a list of payloads"),
        (7, {}, "needs a list of payloads"),
        ([1], {"parallelism": 0}, "a whole number above 0"),
        ([1, steps], {}, "Payload 1 of step 'all' is not JSON"),
        (range(10**9), {}, "Give each child several items"),
    ],
)
def test_misuse_fails_at_once_and_starts_no_child(site, monkeypatch, payloads, options, advice):
    monkeypatch.setattr(map_step, "MAX_CHILDREN", 10)

    log = site.run(parent_of(site, napper(site), payloads, **options))

    assert advice in log.error
    assert (len(log.failed_attempts), states(log.run_id)) == (1, [])
