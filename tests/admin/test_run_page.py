import pytest
from django.contrib import admin
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.records.scenes import (
    PAYMENTS,
    approval,
    quick,
    rationed,
    record,
    serve_checkout,
    serve_fragile,
    with_a_worker,
)
from tests.support import qstash as mock_qstash
from workflow_app import FlowControl, steps
from workflow_app.admin import run_page
from workflow_app.models import Delivery, WorkflowRun

MARKUP = "<img src=x onerror=\"alert('1')\">"


def test_the_page_says_what_a_run_is_waiting_for_and_until_when(either_site, operator):
    site = either_site
    run_id = site.start(serve_checkout(site), {"cart": 1})

    def status():
        return operator.run(run_id).text("#status")

    assert "charge: attempt 1 of 6 failed. The next is due in 1 s" in status()
    site.advance(12)
    assert "pack: sleeping. It wakes in 20 s" in status()
    site.advance(80)
    assert "delivered: waiting for the event parcel. It times out in 10 min" in status()
    site.finish(run_id)

    page = operator.run(run_id)
    assert page.text("#status") == ""
    assert '"cart": 1' in page.text("#payload")
    assert '"status": "done"' in page.text("#result")
    assert '"order": 7' in page.text("#step-1")
    assert [f"provider down {n}" in page.text("#step-2") for n in (1, 2, 3)] == [True, True, False]
    assert ["parallel" in page.text(f"#step-{n}") for n in (2, 3, 5, 6)] == [False, True, True, False]
    bars = [attributes["aria-label"] for _, attributes in page.tags if attributes.get("class") == "wf-track"]
    assert bars[1] == "failed attempt: 0 ms. waiting to retry: 1 s. " * 2 + "running: 0 ms. "
    assert bars[3] == "sleeping: 30 s. running: 0 ms. "
    assert bars[5:] == ["running: 0 ms. sleeping: 1 min. ", "running: 0 ms. waiting: 10 min. "]


def test_a_failure_shows_its_step_stack_and_replay_command(site, operator):
    run_id = site.start(serve_fragile(site)[0])

    status = operator.run(run_id).text("#status")

    assert "Step “charge” failed." in status
    assert 'raise NonRetryableError("card reader on fire")' in status
    assert f"python manage.py replay_delivery {Delivery.objects.get(status=489).pk}Copy" in status


def test_relatives_link_to_each_other(site, operator):
    child = site.serve(approval)
    parent = site.start(site.serve(lambda context: context.invoke("ask", child, run_id="child"), "parent"))
    failed = site.start(serve_fragile(site)[0])
    resumed = site.client.resume(failed)
    site.settle()

    for one, other in [(parent, "wfr_child"), ("wfr_child", parent), (failed, resumed), (resumed, failed)]:
        assert operator.url("change", other) in operator.run(one).links
    assert "waiting for its child approval wfr_child" in operator.run(parent).text("#status")
    assert "carried over" in operator.run(resumed).text("#step-1")
    assert operator.list(parent=record(parent).pk).run_ids == ["wfr_child"]


def test_the_limit_that_holds_a_run_up_is_named_before_and_after_it_is_overdue(site, operator):
    site.serve(rationed)
    _, held = site.start("rationed"), site.start("rationed")
    with_a_worker(site)

    assert "rationed: next in line" in operator.run(held).text("#status")
    assert "“supplier” is busy" in operator.run(held).text("#status")
    site.advance(120)
    assert "Overdue by 2 min. The flow-control key “supplier” is busy" in operator.run(held).text("#overdue")


def test_each_decision_is_a_sentence_with_the_differing_field_marked(site, operator):
    @site.serve
    def routes(context):
        context.run("asked", list, flow_control=FlowControl("payments", 3), retries=3)
        context.run("carried", list, retries=1)
        context.parallel(steps.Run("planned", list, retries=2), steps.Run("plain", list))
        context.run("matched", list, retries=3)

    page = operator.run(site.start(routes))

    for sentence in (
        "They cost one extra request.",
        "asked Its delivery differed in flow control, so it sent a step-config request",
        "asked Ran with its settings, which came by a step-config request.",
        "carried Ran with its settings, which came on the previous step's result.",
        "planned Ran with its settings, which came on its plan step.",
        "matched Ran with its settings, which match the run's.",
    ):
        assert sentence in page.text("#settings")
    assert page.text("mark") == "flow control: wanted payments (3 at once), had none"


@pytest.mark.parametrize(("strict", "sentence"), [(False, "Ran with a warning"), (True, "kept from running")])
def test_settings_that_the_broker_ignored_are_explained(routes, settings, operator, strict, sentence):
    routes.serve(lambda context: context.run("charge", list, PAYMENTS), "flow")
    with mock_qstash.mocked(settings) as qstash:
        settings.WORKFLOW["STRICT_STEP_SETTINGS"] = strict
        qstash.deliver(mock_qstash.step_config(1))
        page = operator.run(mock_qstash.RUN_ID)

    assert sentence in page.text("#settings")
    assert "The broker did not apply the step's settings" in page.text("#settings")
    assert bool(page.text("#warnings")) is not strict


def test_markup_in_any_name_or_value_stays_text(site, operator):
    def explode():
        raise ValueError(MARKUP)

    @site.serve
    def marked(context):
        context.run(MARKUP, lambda: {MARKUP: [MARKUP]}, retries=1)
        context.parallel(steps.WaitForEvent(MARKUP, MARKUP), steps.Run(MARKUP, explode))

    run_id = site.start(marked, MARKUP, headers={"x-note": MARKUP})
    pages = [
        operator.run(run_id),
        operator.list(label=MARKUP),
        operator.list(),
        operator.open("notify", run_id),
    ]
    pages.append(operator.confirm("notify", run_id, event=MARKUP))
    site.finish(run_id)

    for page in [*pages, operator.run(run_id), operator.open("history", run_id)]:
        assert MARKUP in page.text()
        assert not [tag for tag, attributes in page.tags if "onerror" in attributes]


def test_no_credential_is_shown(site, operator):
    hooks = []

    @site.serve
    def hooked(context):
        hooks.append(context.create_webhook("hook"))
        context.wait_for_webhook("wait", hooks[0])

    page = operator.run(site.start(hooked, headers={"Authorization": "hunter2"}))

    assert '"authorization": "[redacted]"' in page.text("#headers")
    assert "waiting for a request to its webhook" in page.text("#status")
    assert "hunter2" not in page.html
    assert hooks[0].event_id not in page.html


def test_a_large_value_is_cut_on_the_page_and_whole_behind_a_link(site, operator):
    run_id = site.start(site.serve(quick), "é" * 100_000)

    page = operator.run(run_id)

    assert len(page.html) < 40_000
    for name in ("payload", "result", "1"):
        url = operator.url("value", run_id, name)
        assert url in page.links
        assert operator.client.get(url).json() == "é" * 100_000
    assert operator.client.get(operator.url("value", run_id, "2")).status_code == 404


def test_queries_do_not_grow_with_the_steps_and_long_runs_have_pages(site, operator, monkeypatch):
    child = site.serve(quick)

    @site.serve
    def long(context):
        for number in range(context.request_payload):
            context.run(f"step-{number}", list, retries=1)
            context.invoke("child", child)

    def queries(run_id):
        with CaptureQueriesContext(connection) as captured:
            operator.run(run_id)
        return len(captured)

    short_run, long_run = site.start(long, 1), site.start(long, 6)
    assert queries(short_run) == queries(long_run)

    monkeypatch.setattr(run_page, "STEPS_A_PAGE", 5)
    assert "Steps 11 to 12 of 12" in operator.run(long_run).text("#timeline")
    first = operator.run(long_run, page=1)
    assert (bool(first.text("#step-5")), bool(first.text("#step-6"))) == (True, False)


def test_a_subclass_can_give_the_page_its_own_title(site, admin_user, rf):
    request, pk = rf.get("/"), record(site.start(site.serve(quick))).pk
    request.user = admin_user

    page = admin.site.get_model_admin(WorkflowRun).change_view(request, str(pk), "", {"title": "Order 7"})

    assert page.context_data["title"] == "Order 7"


@pytest.mark.parametrize("pk", ["0", "x", "9" * 30])
def test_a_run_without_a_record_is_not_found(operator, pk):
    assert operator.client.get(f"{operator.url('changelist')}{pk}/change/").status_code == 404
