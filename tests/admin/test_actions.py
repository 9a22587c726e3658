import pytest
import requests
from django.contrib.admin.models import LogEntry
from django.db import connection
from django.test import Client as Browser

from tests.records.scenes import approval, record, serve_fragile
from tests.support import qstash as mock_qstash
from workflow_app.models import WorkflowRun

ACTIONS = ["cancel", "resume", "restart", "discard", "notify", "refresh"]


def logged():
    return list(LogEntry.objects.order_by("id").values_list("object_repr", "change_message"))


def test_every_action_reaches_the_broker_and_the_admins_log(either_site, operator, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    site = either_site
    site.serve(approval)
    answered, canceled = site.start("approval"), site.start("approval")
    fragile, executed = serve_fragile(site)

    operator.confirm("notify", answered, event="reviewed", data_text='\ufeff{"approved":\r\n true}')
    assert site.start(fragile, run_id="a")
    assert (site.log(answered).result, site.log(canceled).state) == ({"approved": True}, "running")
    assert operator.confirm("cancel", canceled).text("#run-state") == site.log(canceled).state == "canceled"

    resumed = operator.confirm("resume", "wfr_a").response.context["run"].run_id
    site.settle()
    assert executed == ["reserve", "charge", "charge"]
    executed.clear()
    site.start(fragile, run_id="b")
    restarted = operator.confirm("restart", "wfr_b").response.context["run"].run_id
    site.settle()
    assert executed == ["reserve", "charge", "reserve", "charge"]

    WorkflowRun.objects.filter(run_id=answered).update(state="running", ended_at=None)
    assert operator.confirm("refresh", answered).text("#run-state") == "succeeded"
    assert logged() == [
        (answered, "Sent the event “reviewed” to step 1, “review”."),
        (canceled, "Canceled the run."),
        ("wfr_a", f"Resumed as {resumed}."),
        ("wfr_b", f"Restarted as {restarted}."),
        (answered, "Refreshed the record from the broker."),
    ]


@pytest.mark.parametrize("action", ACTIONS)
def test_an_action_needs_its_own_permission_and_a_confirmed_post(site, staff, action):
    workflow = serve_fragile(site)[0] if action in ("resume", "restart", "discard") else site.serve(approval)
    run_id = site.start(workflow)
    allowed, other = staff("view", action), staff("view", *(each for each in ACTIONS if each != action))
    url = allowed.url(action, run_id)
    forger = Browser(enforce_csrf_checks=True)
    forger.force_login(allowed.user)

    assert url in allowed.run(run_id).links
    assert url not in other.run(run_id).links
    assert [each.post(url).status_code for each in (other.client, forger, Browser())] == [403, 403, 302]
    allowed.open(action, run_id)
    assert logged() == []
    allowed.confirm(action, run_id, event="reviewed")
    assert LogEntry.objects.get().user == allowed.user


def test_every_page_needs_the_permission_to_view(site, staff):
    run_id = site.start(site.serve(approval))
    blind = staff("cancel")
    urls = [blind.url("changelist"), blind.url("flow_control"), blind.url("value", run_id, "payload")]
    urls += [blind.url(page, run_id) for page in ("change", "cancel", "history")]

    assert {blind.client.get(url).status_code for url in urls} == {403}


def test_records_are_read_only_even_for_a_superuser(site, operator):
    run_id = site.start(site.serve(approval))
    urls = [operator.url("add"), operator.url("change", run_id), operator.url("delete", run_id)]

    assert {operator.client.post(url, {"post": "yes"}).status_code for url in urls} == {403}


def test_the_page_after_a_discard_marks_the_run_and_offers_no_retry(either_site, operator):
    run_id = either_site.start(serve_fragile(either_site)[0])

    page = operator.confirm("discard", run_id)

    assert "failed discarded" in page.text()
    assert not {operator.url(action, run_id) for action in ("resume", "restart", "discard")} & set(page.links)
    assert logged() == [(run_id, "Discarded the run.")]


def test_a_second_click_resumes_nothing(site, operator):
    run_id = site.start(serve_fragile(site)[0])
    operator.confirm("resume", run_id)

    page = operator.confirm("resume", run_id)

    assert "“Resume” no longer applies" in page.text()
    assert operator.url("resume", run_id) not in page.links
    assert WorkflowRun.objects.count() == 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"event": "reviewed", "data_text": "{'a': 1}"}, "not valid JSON"),
        ({"event": "other"}, "waits for another event"),
    ],
)
def test_a_bad_event_is_explained_and_not_sent(site, operator, data, message):
    run_id = site.start(site.serve(approval))

    assert message in operator.confirm("notify", run_id, **data).text()
    assert len(site.client.waiters("reviewed")) == 1


def test_canceling_a_run_that_ended_unrecorded_repairs_its_record(site, operator):
    run_id = site.start(site.serve(approval))
    site.configure(RECORD=False)
    site.finish(run_id)
    site.configure(RECORD=True)

    assert "had ended already" in operator.confirm("cancel", run_id).text()
    assert record(run_id).state == "succeeded"


def test_a_stale_record_cannot_cancel_its_namesake(site, operator):
    site.start(site.serve(approval), run_id="same")
    url = operator.url("cancel", "wfr_same")
    site.configure(RECORD=False)
    site.finish("same")
    site.configure(RECORD=True)
    site.start("approval", run_id="same")

    operator.client.post(url)

    assert site.log("same").state == "running"


def test_pages_open_and_actions_explain_themselves_while_the_broker_is_down(routes, settings, operator):
    routes.serve(approval, "flow")
    run_id = mock_qstash.RUN_ID
    with mock_qstash.mocked(settings) as qstash:
        qstash.deliver()
        qstash.reply("", requests.ConnectionError("down"), times=99)

        assert operator.list().run_ids == [run_id]
        assert operator.run(run_id).text("#run-state") == "waiting"
        assert "QStash cannot be reached" in operator.open("flow_control").text()
        for action in ("cancel", "notify", "refresh"):
            assert "QStash cannot be reached" in operator.confirm(action, run_id, event="reviewed").text()

    assert (logged(), record(run_id).state) == ([], "waiting")
