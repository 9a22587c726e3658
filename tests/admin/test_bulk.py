"""Resuming, restarting, discarding and canceling many runs, and the page that groups the failed ones."""

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.db import connection

from tests.records.scenes import approval, quick, record
from tests.support.over_http import API_PATH, TOKEN
from workflow_app import NonRetryableError
from workflow_app.admin import WorkflowRunAdmin, bulk, summaries
from workflow_app.models import WorkflowRun

from .conftest import Page

NAMES = ["resume", "restart", "discard", "cancel"]


def serve_outage(site):
    """Its second step fails with the payload as its message, until the set is emptied."""
    down, executed = {"provider"}, []

    @site.serve
    def pay(context):
        def charge():
            if down:
                raise NonRetryableError(context.request_payload)

        context.run("reserve", lambda: executed.append("reserve"))
        context.run("charge", charge)

    return down, executed


def fail(site, count, message="provider down", **options):
    return [site.start("pay", message, **options) for _ in range(count)]


def select(operator, action, run_ids=None, query=""):
    """Chooses an action in the list, for these runs or for all that match."""
    pks = [record(run_id).pk for run_id in run_ids] if run_ids else [0]
    data = {"action": action, "index": 0, "_selected_action": pks, "select_across": int(not run_ids)}
    return Page(operator.client.post(f"{operator.url('changelist')}?{query}", data, follow=True))


def go_on(operator, page, **data):
    return Page(operator.client.post(operator.url("bulk"), {"job": page.response.context["token"], **data}))


@pytest.mark.parametrize(
    ("action", "done", "reserved"), [("resume", "resumed", 0), ("restart", "restarted", 2)]
)
def test_all_that_match_a_filter_are_retried_after_one_confirmation(
    either_site, operator, monkeypatch, action, done, reserved
):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    site = either_site
    down, executed = serve_outage(site)
    chosen, [other] = fail(site, 2, label="eu"), fail(site, 1)
    site.start(site.serve(quick), label="eu")

    question = select(operator, action, query="label=eu")
    assert f"2 runs will be {done}. The action does not apply to the other" in question.text("#count")
    assert "For each of them: A new run" in question.text()
    [later] = fail(site, 1, label="eu")
    assert not LogEntry.objects.exists()
    down.clear(), executed.clear()
    report = go_on(operator, question)
    site.settle()

    assert report.text("#tally") == f"Finished. 2 {done}, 0 skipped, 0 failed."
    assert [record(run_id).successors.get().state for run_id in chosen] == ["succeeded"] * 2
    assert len(executed) == reserved
    assert {run.run_id for run in site.client.failed()} == {other, later}
    assert sorted(LogEntry.objects.values_list("object_repr", flat=True)) == sorted(chosen)
    again = go_on(operator, question)
    assert (again.text("#tally"), "did nothing more" in again.text()) == (report.text("#tally"), True)


def test_the_selected_runs_are_discarded_and_no_longer_offered_a_retry(either_site, operator):
    serve_outage(either_site)
    first, second, third, kept = fail(either_site, 4)

    assert "2 discarded" in go_on(operator, select(operator, "discard", [first, second])).text("#tally")
    either_site.client.discard(third)

    assert [run.run_id for run in either_site.client.failed()] == [kept]
    assert operator.url("resume", first) not in operator.run(first).links
    assert "applies to none" in select(operator, "resume", [first, third]).text()


def test_a_run_that_another_service_discards_is_no_longer_a_failure(site, operator, client):
    site.configure(API_TOKEN=TOKEN)
    serve_outage(site)
    fail(site, 1)

    url = f"{API_PATH}/v2/workflows/dlq/{next(site.client.failed()).dlq_id}"
    assert client.delete(url, headers={"Authorization": f"Bearer {TOKEN}"}).json() == {"deleted": 1}

    assert "No failed run" in operator.open("failures").text()


def test_discarding_a_run_spares_a_newer_one_of_its_id(site, operator):
    serve_outage(site)
    url = operator.url("discard", *fail(site, 1, "old", run_id="same"))
    site.advance(1)
    fail(site, 1, "new", run_id="same")

    operator.client.post(url)

    assert [run.message for run in site.client.failed()] == ["new"]


@pytest.mark.parametrize("children", [{}, {"children": "on"}])
def test_runs_are_canceled_with_or_without_their_children(either_site, operator, children):
    site = either_site
    site.serve(approval)
    site.serve(lambda context: context.invoke("ask", "approval"), "parent")
    parents = [site.start("parent") for _ in range(2)]

    report = go_on(operator, select(operator, "cancel", query="workflow=parent"), **children)

    assert "2 canceled, 0 skipped, 0 failed" in report.text("#tally")
    assert [site.log(run_id).state for run_id in parents] == ["canceled"] * 2
    assert len(site.client.waiters("reviewed")) == (0 if children else 2)


def test_children_that_one_batch_missed_are_not_said_to_be_canceled_at_the_end(
    site, operator, monkeypatch, outage_at_the_children
):
    monkeypatch.setattr(bulk, "BATCH_SECONDS", 0)
    site.serve(approval)
    site.serve(lambda context: context.invoke("ask", "approval"), "parent")
    site.start("parent"), site.start("parent")

    first = go_on(operator, select(operator, "cancel", query="workflow=parent"), children="on")
    last = go_on(operator, first)

    assert len(site.client.waiters("reviewed")) == 1
    assert last.text("#tally") == "Finished. 2 canceled, 0 skipped, 0 failed."
    assert [page.text().count("Some children may still be live.") for page in (first, last)] == [1, 1]


def test_a_request_stops_at_its_time_and_the_next_goes_on_past_errors(site, operator, monkeypatch):
    monkeypatch.setattr(bulk, "BATCH_SECONDS", 0)
    serve_outage(site)
    _, lost, pruned, _ = fail(site, 4)
    page = select(operator, "resume")
    site.configure(RECORD=False)
    site.client.discard(lost)
    site.configure(RECORD=True)
    record(pruned).delete()

    pages = [page := go_on(operator, page) for _ in range(4)]

    assert pages[0].text("#tally") == "1 of 4 so far. 1 resumed, 0 skipped, 0 failed."
    assert ["data-goes-on" in each.html for each in pages] == [True, False, True, False]
    assert page.text("#tally") == "Finished. 2 resumed, 1 skipped, 1 failed."
    assert "One run was not resumed. Run … is not among the failed runs" in page.text("#errors")
    assert operator.url("change", lost) in page.links


@pytest.mark.parametrize(("count", "stops"), [(2, False), (3, True)])
def test_it_asks_before_it_goes_on_after_many_errors_in_a_row(site, operator, monkeypatch, count, stops):
    monkeypatch.setattr(bulk, "MAX_ERRORS_IN_A_ROW", 2)
    monkeypatch.setattr(WorkflowRunAdmin, "has_action_permission", lambda *_: False)
    serve_outage(site)
    fail(site, count)

    page = go_on(operator, select(operator, "resume"))

    assert "0 resumed, 0 skipped, 2 failed" in page.text("#tally")
    assert ("It has stopped" in page.text(), "Continue" in page.text()) == (stops, stops)
    assert "data-goes-on" not in page.html


def test_one_confirmation_covers_a_bounded_number_and_says_so(site, operator, monkeypatch):
    monkeypatch.setattr(bulk, "MAX_RUNS", 2)
    serve_outage(site)
    fail(site, 3)

    assert "2 runs will be resumed. These are the oldest" in select(operator, "resume").text("#count")


@pytest.mark.parametrize("action", NAMES)
def test_each_needs_its_own_permission_up_to_the_end(site, staff, action):
    serve_outage(site)
    fail(site, 1), site.start(site.serve(approval))
    allowed, other = staff("view", action), staff("view", *(each for each in NAMES if each != action))
    question = select(allowed, action)
    job = {"job": question.response.context["token"]}

    assert (f'value="{action}"' in allowed.open("failures").html) == (action != "cancel")
    assert f'value="{action}"' not in other.list().html + other.open("failures").html
    assert "token" not in select(other, action).response.context
    assert "no longer valid" in other.client.post(other.url("bulk"), job, follow=True).text
    allowed.user.user_permissions.remove(allowed.user.user_permissions.get(codename__startswith=action))
    assert allowed.client.post(allowed.url("bulk"), job).status_code == 403
    assert not LogEntry.objects.exists()


def test_a_projects_own_rule_for_a_run_holds_in_bulk(site, operator, monkeypatch):
    monkeypatch.setattr(WorkflowRunAdmin, "has_action_permission", lambda *args: "vip" not in args[3].labels)
    serve_outage(site)
    fail(site, 1), fail(site, 1, label="vip")

    report = go_on(operator, select(operator, "resume"))

    assert "1 resumed, 0 skipped, 1 failed" in report.text("#tally")
    assert "no permission" in report.text("#errors")


def test_a_projects_own_queryset_bounds_every_page(site, operator, monkeypatch):
    serve_outage(site)
    fail(site, 1), fail(site, 2, label="secret")
    monkeypatch.setattr(WorkflowRunAdmin, "get_queryset", lambda *_: WorkflowRun.objects.filter(labels=""))

    assert "1 failed" in operator.open("overview").text("#overview")
    assert "1 run pay" in operator.open("failures").text("#failures")
    assert select(operator, "resume").text("#count") == "1 run will be resumed."


def test_the_actions_of_the_whole_site_are_not_offered(operator, site, monkeypatch):
    monkeypatch.setitem(admin.site._actions, "export", lambda *_: None)
    site.start(site.serve(quick))

    assert [values["value"] for tag, values in operator.list().tags if tag == "option"] == ["", *NAMES]


def test_failures_are_grouped_by_cause_and_lead_to_their_runs(site, operator):
    serve_outage(site)
    timeouts = [
        run_id
        for order in ("7", "b3f9-0a1c", "488")
        for run_id in fail(site, 1, f"order {order}: status 503")
    ]
    fail(site, 1, "order 7: status 404")
    fail(site, 2, "<b>refused")
    resumed, discarded = fail(site, 2, "dealt with")
    site.client.resume(resumed), site.client.discard(discarded)

    page = operator.open("failures")

    rows = page.response.context["rows"]
    assert [row["count"] for row in rows] == [3, 2, 1]
    assert "3 runs pay › charge NonRetryableError: order 488: status 503" in page.text("#failures")
    assert "<b>refused" in page.text("#failures")
    query = next(link for link in page.links if "?failure=" in link).partition("?")[2]
    assert set(operator.list(failure=query.removeprefix("failure=")).run_ids) == set(timeouts)
    assert "3 discarded" in go_on(operator, select(operator, "discard", query=query)).text("#tally")
    assert operator.list(failure=query.removeprefix("failure=")).run_ids == []


def test_failures_whose_saga_was_undone_are_not_offered_a_resume(site, operator):
    @site.serve
    def undone(context):
        with context.saga() as saga:
            saga.undo("release", list)
            context.run("charge", lambda: 1 / 0, retries=0)

    site.run(undone)

    assert operator.open("failures").text("#failures").endswith(" RestartDiscard")
    assert "applies to none" in select(operator, "resume").text()


def test_the_page_of_failures_says_when_it_has_not_grouped_all(site, operator, monkeypatch):
    monkeypatch.setattr(summaries, "FAILURES_DEPTH", 2)
    serve_outage(site)
    assert "No failed run" in operator.open("failures").text()
    fail(site, 3)

    assert "Only the newest 2 are grouped" in operator.open("failures").text()


def test_encrypted_errors_go_by_their_type_and_are_read_only_with_the_permission(site, staff):
    site.configure(
        ENCRYPTION_KEYS=[pytest.importorskip("cryptography.fernet").Fernet.generate_key().decode()]
    )
    serve_outage(site)
    fail(site, 2, "card of Zoë" + " and more" * 40)
    assert "Zoë" not in WorkflowRun.objects.last().error

    plain, hidden = (staff("view", *more).open("failures") for more in (["decrypt"], []))

    assert "2 runs pay › charge NonRetryableError: card of Zoë" in plain.text("#failures")
    assert "2 runs pay › charge NonRetryableError: [encrypted]" in hidden.text("#failures")
    assert "gAAAA" not in hidden.html


def test_runs_that_someone_else_has_just_dealt_with_are_skipped_and_named(site, operator, monkeypatch):
    serve_outage(site)
    earlier, meanwhile, _ = fail(site, 3)
    question = select(operator, "resume")
    site.client.resume(earlier)
    perform = bulk.Resume.perform

    def overtaken(action, fields):
        if action.run.run_id == meanwhile:
            site.client.resume(meanwhile)
        return perform(action, fields)

    monkeypatch.setattr(bulk.Resume, "perform", overtaken)
    report = go_on(operator, question)

    assert report.text("#tally") == "Finished. 1 resumed, 2 skipped, 0 failed."
    assert report.text("#skipped").split() == [earlier, meanwhile]
