"""The app's workflows and the JavaScript SDK's, in one system."""

import json

import pytest

from workflow_app import FlowControl

from ..support.over_http import ServedSite, SiteOverHttp

TEXT = "Привет, 世界 🎉"
REPLY = "مرحبا ñ 🚀"


@pytest.fixture(params=[ServedSite, SiteOverHttp], ids=["embedded", "qstash"])
def site(request, transactional_db, settings):
    with request.param.running(settings) as site:
        yield site


def test_a_workflow_of_ours_invokes_a_javascript_one(js, site):
    @site.serve
    def parent(context):
        child = context.invoke("ребёнок", js.flow("sequence"), {"name": TEXT}, headers={"X-Tenant": "acme"})
        return child.body

    run = site.run(parent)

    assert run.result == {"greeting": f"hello {TEXT}", "tenant": "acme"}
    assert js.requests() == 1 + 3


def test_a_workflow_of_ours_hears_that_its_javascript_child_failed(js, site):
    @site.serve
    def parent(context):
        return context.invoke("child", js.flow("flaky"), {"failures": 1}, retries=0).is_failed

    assert site.run(parent).result is True
    assert next(site.client.failed()).message == "карта отклонена"
    assert js.notes[-1]["failResponse"] == "карта отклонена"


def test_the_javascript_client_triggers_and_notifies_a_workflow_of_ours(js, site):
    @site.serve
    def approval(context):
        asked = context.run("спросить", lambda: context.request_payload["text"], retries=0)
        return [asked, context.wait_for_event("ждать", "ответ/7").event_data]

    trigger = {"url": f"{site.url}/flows/approval/", "body": {"text": TEXT}, "disableTelemetry": True}
    run_id = js.client("trigger", trigger)["workflowRunId"]
    site.settle()
    woken = js.client("notify", {"eventId": "ответ/7", "eventData": {"text": REPLY}})
    site.settle()

    [run] = js.client("logs", {"workflowRunId": run_id})["runs"]
    assert [each["workflowRunId"] for each in woken] == [run_id]
    assert json.loads(run["workflowRunResponse"]) == [TEXT, {"text": REPLY}]
    # The first step asked for its settings, which costs a request and is no step.
    assert site.requests(run_id) == 1 + 1 + 2
    assert [step["stepName"] for group in run["steps"] for step in group["steps"]] == [
        "init",
        "спросить",
        "ждать",
    ]


def test_our_client_triggers_and_notifies_a_javascript_workflow(js, site):
    run_id = site.start(js.flow("wait"), "ответ", flow_control=FlowControl("js", rate=5), label="eu")

    [woken] = site.client.notify("ответ", {"text": REPLY})

    assert woken.run_id == run_id
    assert site.finish(run_id).result == {"eventData": {"text": REPLY}, "timeout": False}


def test_a_javascript_workflow_notifies_one_of_ours(js, site):
    @site.serve
    def waiting(context):
        return context.wait_for_event("wait", "go").event_data

    run_id = site.start(waiting)
    site.start(js.flow("notify"), {"eventId": "go", "eventData": TEXT})

    assert site.log(run_id).result == TEXT
