"""Runs the workflows and functions that the pages define, and holds them to what the pages say."""

import json
import re
import shlex
import sys
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pytest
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
    streams = page("following-runs")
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

    def test_a_view_waits_for_the_quote(self, page, rf):
        assert json.loads(page("following-runs")["quote"](rf.get("/")).content) == {"price": 48}


def test_everyone_is_billed(page, workflows):
    User.objects.bulk_create(User(username=name) for name in "abc")
    run = workflows.run(page("control-flow")["BillEveryone"])
    assert (run.result, len(run.children)) == ({"failed": 0}, 3)


def test_an_expense_is_approved_or_lapses(page, workflows):
    review = page("control-flow")["ReviewExpense"]
    assert workflows.start(review).notify("approve", "yes").finish().result == "yes"
    assert workflows.run(review).result is None


def test_a_conversation_counts_its_turns(page, workflows):
    run = workflows.start(page("control-flow")["Conversation"], 200)
    assert run.notify("message", "Hello").finish().result == 201


def test_an_invoice_keeps_its_types(page, workflows):
    code = page("values")
    run = workflows.run(code["Bill"], code["Invoice"](customer=1, net=Decimal(100)))
    assert run.result == code["Receipt"](Decimal(119))


def test_a_customer_gets_a_schedule_and_loses_it(page, workflows):
    code = page("schedules")
    workflows.now = datetime(2030, 1, 7, 7, tzinfo=timezone.utc)  # a Monday
    code["subscribe"](7, "Europe/Berlin")
    workflows.advance("2h")
    assert [run.result for run in workflows.runs] == ["Billed 2030-01-07"]
    Client().unschedule("digest-7")
    assert "digest-7" not in [each.name for each in Client().schedules()]


def test_a_new_run_takes_the_patched_branch(page, workflows):
    workflows.stub("book carrier")
    workflows.stub("print label")

    run = workflows.start(page("changing-workflows")["Dispatch"], {"order": 7})

    assert run.notify("picked-up-7", None).finish().state == "succeeded"


def test_the_probe_passes(page, workflows):
    assert workflows.run(page("qstash")["Probe"]).result is True


def test_the_task_is_declared_and_enqueued(page, settings, workflows, monkeypatch):
    Product.objects.update_or_create(name="teapot", defaults={"price": 3, "stock": 4})
    code = page("jobs")
    settings.TASKS = code["TASKS"]

    # The page's own declaration, as if it stood in the shop's module, and on Django 5.2 too
    [declaration] = [text for language, text in blocks(DOCS / "jobs.md") if language == "py"]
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


@pytest.mark.parametrize("name", ["http-api", "monitoring", "production", "values"])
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
