"""Runs the workflows and functions that the pages define, and holds them to what the pages say."""

import json
import re
import shlex
import sys
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pytest
import responses
from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core import checks
from django.http import Http404

from project.shop import tasks
from project.shop.models import Product
from workflow_app import Client, WorkflowError, WorkflowView
from workflow_app.signals import run_ended
from workflow_app.tasks import api

from .pages import DOCS, blocks
from .test_pages import examples


@pytest.fixture
def page(routes, workflows):
    """Loads a page's examples, and gives each of its workflows a URL."""

    def load(name):
        namespace = examples(name)
        for each in list(namespace.values()):
            if (
                isinstance(each, type)
                and issubclass(each, WorkflowView)
                and each.__module__ == f"docs.{name}"
            ):
                routes.serve(each)
        return namespace

    return load


def test_a_stream_is_printed(page, workflows, capsys):
    streams = page("streams")
    streams["print_answer"](streams["Answer"].trigger())
    assert capsys.readouterr().out == "Four minutes."


class TestStartingRuns:
    def test_an_event_is_accepted_once(self, page, workflows):
        receive = page("starting-runs")["receive"]
        assert receive({"id": "evt-1"}) == "accepted"
        workflows.advance("2d", ticks=False)
        assert receive({"id": "evt-1"}) == "seen before"

    def test_a_burst_of_saves_is_indexed_once(self, page, workflows, capsys):
        saved = page("starting-runs")["document_saved"]
        [run_id] = {saved(7) for _ in range(10)}
        workflows.get(run_id).finish()
        assert capsys.readouterr().out.count("indexed") == 1

    def test_a_report_misses_its_deadline(self, page, workflows):
        run, began = workflows.start(page("starting-runs")["Report"]), workflows.now
        with pytest.raises(WorkflowError):
            run.finish()
        assert workflows.now - began == timedelta(hours=2)

    def test_a_second_click_is_dropped(self, page, workflows):
        code = page("starting-runs")
        run = workflows.start(code["Report"])
        assert [code["approve"](run.id, "token") for _ in range(2)] == ["kept", "duplicate"]


class TestFollowingRuns:
    def test_a_view_shows_the_progress(self, page, workflows, rf):
        code = page("following-runs")
        run = workflows.run(code["Import"], {"rows": ["a", "b"]})
        status = json.loads(code["export_status"](rf.get("/"), run.id).content)
        assert (status["state"], status["progress"]) == ("succeeded", {"done": 2, "of": 2})
        with pytest.raises(Http404):
            code["export_status"](rf.get("/"), "unknown")

    def test_both_views_wait_for_the_quote(self, page, rf):
        code = page("following-runs")
        for view in (code["quote"], async_to_sync(code["async_quote"])):
            assert json.loads(view(rf.get("/")).content) == {"price": 48}


def test_only_the_rendering_goes_to_the_gpu_and_a_push_has_two_limits(page, workflows):
    code = page("queues")
    run = workflows.run(code["Thumbnail"])
    assert [step.name for step in run.steps if step.settings.queue == "gpu"] == ["render"]
    assert workflows.run(code["Sync"], 7).step("push").result == "pushed"
    assert {"provider", "tenant-7"} <= {each.key for each in Client().flow_keys()}


def test_everyone_is_billed(page, workflows):
    User.objects.bulk_create(User(username=name) for name in "abc")
    run = workflows.run(page("maps")["BillEveryone"])
    assert (run.result, len(run.children)) == ({"failed": 0}, 3)


def test_an_expense_is_approved_or_lapses(page, workflows):
    review = page("races")["ReviewExpense"]
    assert workflows.start(review).notify("approve", "yes").finish().result == "yes"
    assert workflows.run(review).result is None


def test_a_conversation_counts_its_turns(page, workflows):
    run = workflows.start(page("endless-runs")["Conversation"], 200)
    assert run.notify("message", "Hello").finish().result == 201


def test_an_invoice_keeps_its_types(page, workflows):
    code = page("typed-values")
    run = workflows.run(code["Bill"], code["Invoice"](customer=1, net=Decimal(100)))
    assert run.result == code["Receipt"](Decimal(119))


def test_a_customer_gets_a_schedule_and_loses_it(page, workflows):
    code = page("schedules")
    workflows.now = datetime(2030, 1, 7, 7, tzinfo=timezone.utc)  # a Monday
    code["subscribe"](7, "Europe/Berlin")
    workflows.advance("2h")
    assert [run.result for run in workflows.runs] == ["Billed 2030-01-07"]
    code["unsubscribe"](7)
    assert "digest-7" not in [each.name for each in Client().schedules()]


def test_a_run_is_shipped_again_and_another_is_called_off(page, routes, workflows):
    code, shipped = page("retrying-runs"), []
    order = routes.serve(lambda context: context.run("ship", lambda: shipped.append(1)), "order")
    workflows.get(code["ship_again"](workflows.run(order).id)).finish()
    assert shipped == [1, 1]
    assert code["call_off"](order.trigger()) == 1


def test_a_run_of_the_patched_code_survives_the_retiring_of_the_patch(routes, workflows):
    versions, namespace = [], {}
    for language, text in blocks(DOCS / "changing-workflows.md"):
        if language == "python":
            exec(text, namespace)
            versions.append(namespace["Dispatch"])
    patched, retired = versions
    workflows.stub("book carrier")
    workflows.stub("print label")

    run = workflows.start(routes.serve(patched), {"order": 7})
    routes.serve(retired)

    assert run.notify("picked-up-7", None).finish().state == "succeeded"


@responses.activate
def test_the_probe_passes_and_an_order_is_limited_without_step_settings(page, routes, workflows):
    code = page("qstash")
    routes.serve(lambda context: context.run("charge", lambda: "paid"), "charge")
    responses.get("https://pay.example.com/quote")
    assert workflows.run(code["Probe"]).result is True
    assert workflows.run(code["Order"]).result == "paid"


def test_a_ported_workflow_gets_its_confirmation(page, workflows):
    run = workflows.start(page("moving-from-the-sdks")["Onboarding"], {"name": "zoë"})
    assert run.notify("confirmed-Zoë", None).finish().result == {"confirmed": True}


def test_the_task_is_declared_put_off_and_scheduled(page, settings, workflows, monkeypatch):
    Product.objects.update_or_create(name="teapot", defaults={"price": 3, "stock": 4})
    code = page("tasks")
    settings.TASKS = code["TASKS"]
    workflows.now = datetime(2030, 1, 7, 5, tzinfo=timezone.utc)

    later = code["value_later"](workflows.now + timedelta(minutes=30))
    code["value_the_stock_each_morning"]()
    workflows.advance("12h")

    later.refresh()
    assert (later.return_value, len(workflows.runs)) == ("12.00", 2)

    # The page's own declaration, as if it stood in the shop's module, and on Django 5.2 too
    [declaration] = [text for language, text in blocks(DOCS / "tasks.md") if language == "py"]
    namespace = {"__name__": tasks.__name__}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "django.tasks", sys.modules.get("django.tasks", api))
        exec(declaration, namespace)
    assert namespace["stock_value"].call("teapot") == "12.00"
    assert namespace["result"].status == "READY"


def test_the_receiver_alerts(site, caplog):
    alert = examples("reference")["alert"]
    try:
        site.run(site.serve(lambda context: context.run("divide", lambda: 1 / 0), "flow", retries=0))
    finally:
        run_ended.disconnect(alert)
    assert [record.levelname for record in caplog.records if record.name == "alerts"] == ["ERROR"]


@pytest.mark.parametrize("name", ["encryption", "http-api", "large-values", "production", "tracing"])
def test_the_settings_pass_the_system_checks(settings, name):
    for setting, value in examples(name).items():
        if setting in ("STORAGES", "WORKFLOW"):
            setattr(settings, setting, value)
    assert settings.WORKFLOW
    assert [message.id for message in checks.run_checks() if message.is_serious()] == []


def test_the_requests_of_the_http_api_start_and_answer_a_run(site, client):
    code = examples("http-api")
    site.configure(BASE_URL=code["WORKFLOW"]["BASE_URL"], API_TOKEN=code["token"])
    [text] = [text for language, text in blocks(DOCS / "http-api.md") if language == "console"]

    for command in text.replace("\\\n", "").replace("$TOKEN", code["token"]).splitlines():
        *_, body, url = shlex.split(command)
        headers = dict(re.findall(r'-H "(.*?): (.*?)"', command))
        path = url.removeprefix(code["WORKFLOW"]["BASE_URL"])
        assert client.post(path, body, "application/json", headers=headers).status_code < 300
        site.settle()

    assert site.finish("wfr_order-7").result["status"] == "shipped"
