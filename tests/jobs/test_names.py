"""Workflows that have no URL, and what the checks say about names."""

import sys

import django
import pytest
from django.core.checks import run_checks

from tests.management.commandline import manage
from workflow_app import Client, Schedule, WorkflowView, job
from workflow_app.models import EngineRun

from . import declared
from .declared import Named, Unmounted, invoice


def problems():
    return {each.id.removeprefix("workflow_app."): str(each) for each in run_checks(tags=["workflow_app"])}


@pytest.fixture
def app(tmp_path, settings, monkeypatch):
    """Installs an app that has these modules."""

    def install(**modules):
        (tmp_path / "plugin").mkdir()
        for name, source in {"__init__": "", **modules}.items():
            (tmp_path / "plugin" / f"{name}.py").write_text(f"from workflow_app import *\n{source}")
        monkeypatch.syspath_prepend(tmp_path)
        settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "plugin"]

    yield install
    for name in [name for name in sys.modules if name.partition(".")[0] == "plugin"]:
        del sys.modules[name]


@pytest.mark.parametrize("target", [Unmounted, "tests.jobs.declared.Unmounted", Named, "named"])
def test_a_view_needs_no_url(either_site, target):
    assert either_site.run(target).result == "done"


@pytest.mark.parametrize("view", [Unmounted, Named])
@pytest.mark.parametrize("gains", [True, False])
def test_live_runs_survive_when_a_view_gains_or_loses_its_url(site, view, gains):
    if not gains:
        site.serve(view, "moving")
    survivor, canceled = site.start(view), site.start(view, delay="1h")
    site.serve(view, "moving") if gains else site.remove("moving")

    assert manage("check_workflows").status == 0
    site.advance(60)
    assert site.log(survivor).result == "done"
    assert (site.client.cancel(workflow=view), site.log(canceled).state) == (1, "canceled")


def test_live_runs_survive_a_move_under_a_name(site, monkeypatch):
    run_id = site.start(Unmounted)
    monkeypatch.delattr(declared, "Unmounted")
    type("Moved", (Unmounted,), {"workflow_name": "tests.jobs.declared.Unmounted"})
    assert site.finish(run_id).result == "done"


@pytest.mark.parametrize(
    "name",
    ["tests.jobs.declared.plain", "os.abort", "this.s", "workflow_app.jobs.JobWorkflow", "..", "nothing"],
)
def test_only_what_is_declared_is_executed_whatever_a_row_says(site, calls, name):
    run_id = invoice.enqueue(1)
    EngineRun.objects.update(path=f"/.workflows/{name}/")
    assert site.finish(run_id).error.startswith("UnknownWorkflow: No job or workflow is named")
    assert (calls, "this" in sys.modules) == ([], False)


def test_an_unsigned_request_learns_nothing_and_imports_nothing(qstash, client, app):
    app(secret="")
    answers = [client.post(f"/workflow/run/{name}/").status_code for name in ("named", "plugin.secret.job")]
    assert (answers, "plugin.secret" in sys.modules) == ([401, 401], False)


def test_qstash_needs_the_apps_urls(qstash, settings):
    settings.ROOT_URLCONF = "tests.workers.ticking"
    assert "workflow_app.urls" in problems()["W011"]
    with pytest.raises(ValueError, match="QStash cannot reach"):
        invoice.enqueue(1)


def test_an_apps_modules_are_found_and_only_a_named_view_ticks(db, app):
    app(
        workflows="class Old(WorkflowView):\n schedules = [Schedule('0 0 * * *')]\n"
        " workflow = lambda self, c: 0\n"
        "class New(Old):\n workflow_name = 'new'\n"
        "class Newer(New):\n schedules = []",
        tasks="@job(schedules=[Schedule(every='1h')])\ndef sweep(): pass",
    )
    names = {each.name for each in Client().schedules()}
    assert names == {"nightly-report", "new", "plugin.tasks.sweep"}
    assert list(problems()) == ["W009"]
    assert "plugin.workflows.Old" in problems()["W009"]
    assert "plugin.workflows.Newer" in manage("trigger_workflow", "newr").err


def test_a_module_that_cannot_be_imported_is_only_a_warning(app):
    app(jobs="import celery_is_gone")
    assert "plugin.jobs" in problems()["W008"]


@pytest.mark.parametrize("name", ["named", "checkout"])
def test_two_things_with_one_name_are_an_error(name):
    job(name=name)(declared.plain)
    assert "tests.jobs.declared.plain" in problems()["E013"]


@pytest.mark.parametrize("attribute", [{"schedule": Schedule(every="1h")}, {"retry": 5}, {"timeout": "5m"}])
def test_an_attribute_that_has_no_effect_is_named(routes, attribute):
    routes.serve(lambda context: None, "flow", **attribute)
    assert repr(*attribute) in problems()["W010"]


def test_a_method_of_such_a_name_is_the_views_own_business(routes):
    routes.serve(type("Flow", (WorkflowView,), {"workflow": print, "retry": lambda self: 0}))
    assert problems() == {}


def test_a_module_that_raises_fails_only_its_own_runs(site, app, caplog):
    app(mail="raise RuntimeError('A bad deploy')")
    bad = invoice.enqueue(1)
    EngineRun.objects.update(path="/.workflows/plugin.mail.send/")
    assert (site.run(invoice, 2).state, site.finish(bad).state) == ("succeeded", "failed")
    assert "A bad deploy" in caplog.text


@pytest.mark.skipif(django.VERSION[:2] == (6, 0), reason="its decorator passes no keywords on")
def test_a_task_ticks_its_schedules(app, workflows):
    app(
        tasks="from workflow_app.tasks.api import task\n"
        "@task(schedules=[Schedule(every='1h')])\ndef sweep(): return 7"
    )
    workflows.advance("1h")
    assert [run.result for run in workflows.runs if "sweep" in run.id] == [7]
