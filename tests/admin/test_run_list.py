import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.records.scenes import approval, quick, rationed, serve_fragile, with_a_worker
from workflow_app.admin import run_list
from workflow_app.models import WorkflowRun


@pytest.fixture
def runs(site):
    site.start(site.serve(quick), {"order": 1042, "name": "Zoë"}, run_id="old", label="order-1042")
    site.advance(2 * 86400)
    site.start(serve_fragile(site)[0], run_id="failed", label=["vip", "eu"])
    site.start(site.serve(approval), run_id="waiting", label="vip")
    site.client.trigger("quick", run_id="late")
    site.now += 100
    WorkflowRun.objects.filter(run_id="wfr_waiting").update(warning_count=1)


def test_each_run_shows_its_state_workflow_step_labels_and_duration(operator, runs):
    page = operator.list()

    assert page.run_ids == ["wfr_late", "wfr_waiting", "wfr_failed", "wfr_old"]
    table = page.text("#result_list").replace(" ", "")
    assert "wfr_latequeuedoverduequick" in table
    assert "wfr_waitingwaitingwarningapprovalreviewvip" in table
    assert "wfr_failedfailedfragilechargeNonRetryableError:cardreaderonfirevipeu" in table
    assert "1min40s" in table
    assert "1 queued 0 running 0 sleeping 1 waiting 1 succeeded 1 failed 0 canceled 1 overdue" in page.text()


def test_filters_and_search_find_the_right_runs(operator, runs):
    expected = [
        ({"state": "failed"}, "failed"),
        ({"workflow": "quick"}, "late old"),
        ({"label": "vip"}, "waiting failed"),
        ({"label": "vip", "state": "waiting"}, "waiting"),
        ({"created": "day"}, "late waiting failed"),
        ({"created": "older"}, ""),
        ({"attention": "overdue"}, "late"),
        ({"attention": "warnings"}, "waiting"),
        ({"q": "failed"}, "failed"),
        ({"q": " wfr_late "}, "late"),
        ({"q": "EU"}, "failed"),
        ({"q": "order 1042"}, "old"),
        ({"q": "Zoë"}, "old"),
        ({"q": "%"}, ""),
        ({"label": "un\x00known", "workflow": "\x00"}, ""),
    ]
    found = [(query, " ".join(operator.list(**query).run_ids).replace("wfr_", "")) for query, _ in expected]

    assert found == expected


def test_a_whole_id_or_label_is_found_beyond_the_depth_of_a_search(operator, runs, monkeypatch):
    monkeypatch.setattr(run_list, "SEARCH_DEPTH", 2)

    assert operator.list(q="old").run_ids == operator.list(q="order-1042").run_ids == ["wfr_old"]
    assert operator.list(q="1042").run_ids == []
    assert operator.list(q="1042", workflow="quick").run_ids == ["wfr_old"]


def test_counting_stops_at_a_limit_and_says_so(operator, runs, monkeypatch):
    monkeypatch.setattr(run_list, "MAX_COUNT", 2)

    assert "2+ runs" in operator.list().text()


def test_the_list_says_when_no_worker_is_alive_or_nothing_is_recorded(site, operator):
    assert "No worker" not in operator.list().text()
    site.client.trigger(site.serve(quick))
    assert "No worker is alive" in operator.list().text()
    with_a_worker(site)
    assert "No worker" not in operator.list().text()
    site.configure(RECORD=False)
    assert "RECORD is off" in operator.list().text()


def test_queries_neither_grow_with_the_runs_nor_read_large_columns(site, operator, runs):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            operator.list()
        return [query["sql"] for query in captured]

    few = queries()
    site.client.trigger_many("quick", range(60), label="bulk")
    many = queries()

    assert len(many) <= len(few)
    assert not [sql for sql in many if "payload_json" in sql or "result_json" in sql]
    assert len(operator.list(p=2).run_ids) == 14


def test_the_flow_control_page_shows_limits_and_backlog_and_leads_to_the_runs(either_site, operator):
    either_site.serve(rationed)
    _, *held = (either_site.start("rationed") for _ in range(3))

    page = operator.open("flow_control")

    assert "supplier 0 (no limit) 1 of 1 per 1h 2 held back" in page.text("tbody")
    assert f"{operator.url('changelist')}?key=supplier" in page.links
    assert operator.list(key="supplier").run_ids == held[::-1]
    assert "No key has that" in operator.open("flow_control", q="other").text()


@pytest.mark.parametrize("text", ["C:\\temp", '"quoted"'])
def test_text_in_a_payload_is_found_as_it_is_typed(site, operator, text):
    run_id = site.start(site.serve(quick), {"path": f"at {text}"})

    assert operator.list(q=text).run_ids == [run_id]


@pytest.mark.parametrize("name", ["parent", "parent__in", "origin", "id__in", "step_count__in", "run_id"])
@pytest.mark.parametrize("value", ["9" * 23, "\x00"])
def test_a_value_that_no_column_can_hold_is_no_error_of_the_server(site, operator, name, value):
    site.start(site.serve(quick))

    response = operator.client.get(operator.url("changelist"), {name: value})

    assert response.status_code == 302 or not response.context["cl"].result_list
