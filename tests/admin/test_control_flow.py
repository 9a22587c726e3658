import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.replaying import steps_named
from workflow_app import steps
from workflow_app.models import WorkflowRun

from .conftest import Page


def test_a_map_is_one_row_with_a_link_to_its_own_children(site, operator):
    site.serve(steps_named("a"), "quick")
    site.serve(steps_named("sleep"), "slow")
    run_id = site.start(
        site.serve(lambda c: [c.map("one", "quick", [1]), c.map("two", "slow", range(3))], "flow")
    )

    page = operator.run(run_id)

    assert "two: waiting for 3 children" in page.text("#status")
    assert "map ×3" in page.text("#step-2")
    links = dict.fromkeys(link for link in page.links if "run_id__startswith" in link)
    assert [len(Page(operator.client.get(link)).run_ids) for link in links] == [3, 1]


@pytest.mark.slow
def test_a_map_of_ten_thousand_takes_no_more_queries_or_rows_than_one_of_fifty(site, operator):
    site.serve(steps_named("a"), "child")
    site.serve(lambda c: c.map("all", "child", range(c.request_payload)), "flow")
    site.client.pause(workflow="child")
    costs = []
    for count in (50, 10_000):
        run_id = site.start("flow", count)
        with CaptureQueriesContext(connection) as queries:
            page = operator.run(run_id)
        costs.append((len(queries), len(page.tags)))

    assert "map ×10,000" in page.text("#step-1")
    assert costs[0] == costs[1]


def test_a_race_shows_its_winner_and_its_losers(site, operator):
    run_id = site.run(site.serve(lambda c: c.race(steps.Sleep("a", 1), steps.Sleep("b", 2)), "flow")).run_id

    page = operator.run(run_id)

    assert all(word in page.text("#step-1") for word in ("won the race", "succeeded"))
    assert all(word in page.text("#step-2") for word in ("lost the race", "canceled"))


def test_a_finished_generation_leads_to_the_next(site, operator):
    site.run(site.serve(lambda c: c.request_payload or c.continue_as_new(1), "flow"))
    first, second = (
        f"{operator.url('changelist')}{run.pk}/change/" for run in WorkflowRun.objects.order_by("id")
    )

    page = Page(operator.client.get(first))

    assert "Part 1 of 2 Go to the newest" in page.text("#story")
    assert second in page.links
    assert "Part 2 of 2 started" in Page(operator.client.get(second)).text("#story")


def test_a_map_counts_its_children_by_how_they_ended(site, operator):
    site.serve(lambda context: context.run("divide", lambda: 1 / context.request_payload), "child")
    site.serve(lambda c: len(c.map("all", "child", [0, 0, *range(1, 6)], retries=0)), "flow")

    page = operator.run(site.run("flow").run_id)

    assert page.dots == ["failed"]
    assert "all map ×7 · 2 failed" in page.text("#step-1")
    assert "7 children 5 succeeded 2 failed" in page.text("#step-1")
    assert "ChildrenAll 7" in page.text("dl").replace("Children ", "Children")
    [failed] = [link for link in page.links if "state=failed" in link]
    assert len(Page(operator.client.get(failed)).run_ids) == 2


def test_a_saga_shows_what_failed_and_what_was_undone(site, operator):
    @site.serve
    def flow(context):
        with context.saga() as saga:
            context.run("reserve", list)
            saga.undo("release", list)
            context.run("charge", lambda: 1 / 0, retries=0)

    page = operator.run(site.run(flow).run_id)

    assert page.text("#status").startswith("Step “charge” failed. ZeroDivisionError")
    assert page.dots == ["succeeded", "failed", "succeeded"]
    assert "an undo, since step 'charge' failed" in page.text("#step-3")
