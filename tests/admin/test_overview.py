import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.records.scenes import approval, quick, record
from workflow_app import FlowControl, NonRetryableError, Schedule, steps
from workflow_app.admin import summaries
from workflow_app.models import EngineWorker

from .test_bulk import select


def job(context):
    def work():
        if context.request_payload is None:
            raise NonRetryableError("no length")

    context.run("work", work)
    context.sleep("nap", context.request_payload)


@pytest.fixture
def day(site):
    site.serve(job)
    site.run(job.__name__, 1)
    site.start("job", 30 * 3600)  # begun before the day, and ended in it
    site.advance(26 * 3600)
    site.start("job")
    site.advance(5.5 * 3600)
    site.start("job", 60), site.start("job", 120), site.start("job", 9999), site.start("job")
    site.advance(600)


def test_each_workflow_has_its_runs_by_state_and_its_day_by_the_hour(day, operator):
    page = operator.open("overview")

    first = page.response.context["page"][0]
    assert "job 1 sleeping" in page.text("#overview")
    assert "3 succeeded 2 failed" in page.text("#overview")
    assert "mean 10 h 1 min, longest 1 d 6 h" in page.text("#overview")
    hours = {place: (hour.ended, hour.failed, round(hour.mean)) for place, hour in first.hours.items()}
    assert hours == {18: (1, 1, 0), 22: (1, 0, 30 * 3600), 23: (3, 1, 90)}
    assert ": 3 ended, 1 failed" in page.text("svg")
    assert "checkout none live none ended" in page.text("#overview")


def test_each_count_leads_to_its_runs(day, operator):
    links = [link for link in operator.open("overview").links if "state=" in link and "slowest" not in link]

    assert [operator.client.get(link).context["cl"].result_count for link in links] == [1, 3, 2]


def test_it_says_when_it_has_not_counted_all(day, operator, monkeypatch):
    monkeypatch.setattr(summaries, "OVERVIEW_DEPTH", 2)

    page = operator.open("overview")

    assert "Only the newest 2 runs" in page.text()
    assert "2+ succeeded 2 failed" in page.text("#overview")


@pytest.mark.slow
def test_no_page_takes_more_queries_as_things_grow(site, operator):
    site.serve(approval), site.serve(job)

    def grow(size):
        for name in [f"n{size}{'x' * each}" for each in range(size)]:
            limit = FlowControl(name, rate=1, period="1h")
            site.serve(lambda context: context.run("step", list), name)
            site.serve(job, f"{name}-job")
            (
                site.start(name, flow_control=limit),
                site.start(name, flow_control=limit),
                site.start(f"{name}-job"),
            )
            site.start(name, queue=name)
            site.client.schedule(name, name, Schedule(every="1d"))
            operator.client.post("/admin/workflow_app/workflowschedule/", {"action": "run", "name": name})
            operator.client.post(f"{operator.url('pause')}?workflow={name}")
            EngineWorker.objects.create(id=name, host=name, pid=1, alive_until=site.now + 999)

        @site.serve
        def tree(context):
            depth = context.request_payload
            if depth:
                context.parallel(steps.Invoke("a", "tree", depth - 1), steps.Invoke("b", "approval"))
            context.sleep("nap", 999)

        return record(site.start(tree, size + 1)).children.get(workflow="tree").run_id, site.log(
            site.start("job", 0)
        )

    def queries(parent, ended):
        cause = operator.open("failures").response.context["rows"][-1]["cause"].digest
        pages = [
            *(lambda name=name: operator.open(name) for name in ("overview", "failures", "flow_control")),
            *(lambda q=q: operator.list(**q) for q in ({"key": "n1"}, {"ended": "day"}, {"failure": cause})),
            lambda: operator.open("cancel", parent),
            lambda: operator.open("rerun", ended.run_id),
            lambda: operator.client.get("/admin/workflow_app/workflowschedule/"),
            lambda: select(operator, "resume"),
        ]
        counts = []
        for page in pages:
            with CaptureQueriesContext(connection) as captured:
                page()
            counts.append(len(captured))
        return counts

    assert queries(*grow(1)) == queries(*grow(4))


def test_the_new_pages_need_the_permission_to_view(site, staff):
    blind = staff("resume", "pause")

    assert {blind.client.get(blind.url(page)).status_code for page in ("overview", "failures", "bulk")} == {
        403
    }


def test_it_leads_to_the_overdue_runs_and_those_give_their_cause(site, operator):
    run_id = site.client.trigger(site.serve(quick))
    site.now += 120

    page = operator.open("overview")

    assert "1 queued 1 overdue" in page.text("#overview")
    overdue = operator.follow(page.link("attention=overdue"))
    assert (overdue.run_ids, "No worker is alive" in overdue.text("#result_list")) == ([run_id], True)


def test_a_run_is_timed_through_its_generations_and_the_slowest_come_first(site, operator):
    @site.serve
    def flow(context):
        context.sleep("nap", 60)
        return context.request_payload and context.continue_as_new(context.request_payload - 1)

    # The id is used again, and its first run is no part of its second.
    for generations, run_id in [(1, "again"), (4, "long"), (0, "again")]:
        site.run(flow, generations, run_id=run_id)

    page = operator.open("overview")

    assert "3 succeeded 5 continued" in page.text("#overview")
    assert "mean 2 min 40 s, longest 5 min" in page.text("#overview")
    assert operator.follow(page.link("slowest")).run_ids == ["wfr_long", "wfr_again", "wfr_again"]
