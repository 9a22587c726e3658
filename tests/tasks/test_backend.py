from datetime import datetime, timedelta
from unittest import mock

import django
import pytest
from asgiref.sync import async_to_sync
from django.core import checks
from django.db import transaction
from django.utils import timezone, translation

from tests.management.commandline import manage
from workflow_app import (
    Client,
    Middleware,
    NonRetryableError,
    RetryAfterError,
    RunCanceled,
    Schedule,
    UnsupportedFeature,
    current_context,
)
from workflow_app.models import EngineRun, WorkflowRun
from workflow_app.tasks import WorkflowBackend
from workflow_app.tasks.api import InvalidTask, TaskResultDoesNotExist, signals, task, task_backends

from . import declared
from .declared import calls, double, echo, flaky, language, misbehave, plain

BACKEND = "workflow_app.tasks.WorkflowBackend"


@pytest.fixture(autouse=True)
def _backends(settings):
    calls.clear()
    settings.TASKS = {
        "default": {"BACKEND": BACKEND, "QUEUES": ["default", "mail"]},
        "patient": {"BACKEND": BACKEND, "QUEUES": [], "OPTIONS": {"retries": 2, "retry_delay": "1000"}},
    }


@pytest.fixture
def heard():
    heard = []

    def listen(signal, sender, task_result, **_):
        assert sender is WorkflowBackend
        heard.append((names[signal], task_result.status, task_result.attempts))

    names = {getattr(signals, f"task_{name}"): name for name in ("enqueued", "started", "finished")}
    for signal in names:
        signal.connect(listen)
    yield heard
    for signal in names:
        signal.disconnect(listen)


def finish(site, result):
    site.finish(result.id)
    result.refresh()
    return result


class Language(Middleware):
    def carry(self):
        return {"code": translation.get_language()}

    def around_delivery(self, context, carried):
        return translation.override(carried["code"])


def test_what_middleware_carries_reaches_a_task(site):
    site.configure(MIDDLEWARE=[f"{__name__}.Language"])
    with translation.override("de"):
        result = language.enqueue()

    assert finish(site, result).return_value == "de"


@pytest.mark.parametrize("records", [True, False])
def test_a_task_goes_from_ready_to_successful(site, heard, records):
    site.configure(RECORD=records)
    result = echo.enqueue(1, ("Zoë", b"x"), a={"b": None})
    stored = echo.get_result(result.id)
    for each in (result, stored):
        assert (each.task, each.backend, each.status, each.attempts) == (echo, "default", "READY", 0)
        assert (each.args, each.kwargs) == ([1, ["Zoë", "x"]], {"a": {"b": None}})
        assert (each.started_at, each.last_attempted_at, each.finished_at) == (None, None, None)
    site.now += 5
    finish(site, result)
    assert (result.status, result.return_value) == ("SUCCESSFUL", [stored.args, stored.kwargs])
    assert result.started_at == result.finished_at == result.enqueued_at + timedelta(seconds=5)
    assert (result.errors, len(result.worker_ids)) == ([], 1)
    assert heard == [("enqueued", "READY", 0), ("started", "RUNNING", 1), ("finished", "SUCCESSFUL", 1)]


def test_it_is_a_run_of_one_step_under_its_functions_name_and_needs_no_urls(site, settings):
    del settings.ROOT_URLCONF
    [step] = site.finish(echo.enqueue().id).steps
    assert (WorkflowRun.objects.get().workflow, step.name) == ("tests.tasks.declared.echo", "echo")
    assert "succeeded" in manage("workflow_runs", "--workflow", "tests.tasks.declared.echo").out


def test_async_functions_and_methods(site):
    result = async_to_sync(double.aenqueue)(21)
    site.settle()
    assert async_to_sync(double.aget_result)(result.id).return_value == 42


def test_a_failure_is_not_retried_by_default(site, heard, caplog):
    result = finish(site, flaky.enqueue(1))
    [error] = result.errors
    assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, KeyError)
    assert error.traceback.endswith("KeyError: 'attempt 1 \\x00'\n")
    assert heard[-1] == ("finished", "FAILED", 1)
    [logged] = [each for each in caplog.records if "state=FAILED" in each.getMessage()]
    assert "KeyError: 'attempt 1" in logged.exc_text


def test_an_alias_has_its_own_retries_and_each_attempt_is_kept(site, heard):
    result = flaky.using(backend="patient").enqueue(2)
    site.settle()
    result.refresh()
    assert (result.status, result.attempts, len(result.errors)) == ("READY", 1, 1)
    assert finish(site, result).return_value == result.id
    assert calls == [(1, 0, "RUNNING"), (2, 1, "RUNNING"), (3, 2, "RUNNING")]
    assert result.last_attempted_at - result.started_at == timedelta(seconds=2)
    assert (flaky.get_result(result.id).backend, len(result.errors)) == ("patient", 2)
    assert [name for name, _, _ in heard] == ["enqueued", *["started"] * 3, "finished"]


@pytest.mark.parametrize(
    ("how", "kind", "attempts"),
    [
        ("object", TypeError, 1),
        ("nan", ValueError, 1),
        ("refuse", NonRetryableError, 1),
        ("exit", SystemExit, 3),
    ],
)
def test_odd_endings(site, how, kind, attempts):
    result = finish(site, misbehave.using(backend="patient").enqueue(how))
    assert (result.status, len(calls), len(result.errors)) == ("FAILED", attempts, attempts)
    assert issubclass(result.errors[-1].exception_class, kind)


@pytest.mark.parametrize("retry", [Client.resume, Client.restart])
def test_a_result_follows_a_retried_run(site, retry):
    result = finish(site, flaky.enqueue(1))
    retry(Client(), result.id)
    assert (finish(site, result).return_value, result.attempts, len(result.errors)) == (result.id, 2, 1)


def test_a_canceled_task_has_failed(site, heard):
    result = echo.enqueue()
    Client().cancel(result.id)
    assert (finish(site, result).status, result.errors[0].exception_class) == ("FAILED", RunCanceled)
    assert (calls, heard[-1]) == ([], ("finished", "FAILED", 0))


def test_priority_queue_and_run_after(workflows):
    Client().pause(queue="mail")
    later = echo.using(run_after=timezone.now() + timedelta(hours=1), priority=100)
    for name, variant in [("low", echo.using(priority=-1)), ("high", echo.using(priority=9.0))]:
        variant.enqueue(name)
    echo.using(queue_name="mail").enqueue("mail")
    assert echo.get_result(later.enqueue("later").id).task == later
    workflows.advance("59m")
    assert calls == [("high",), ("low",)]
    workflows.advance("1m")
    Client().unpause(queue="mail")
    workflows.advance()
    assert calls[2:] == [("later",), ("mail",)]


def test_without_time_zones_moments_are_naive(site, settings):
    settings.USE_TZ = False
    when = datetime.fromtimestamp(site.now + 60)
    assert finish(site, echo.using(run_after=when).enqueue()).started_at == when


def test_a_task_is_enqueued_in_the_callers_transaction(site):
    with transaction.atomic():
        result = echo.enqueue()
        assert echo.get_result(result.id).status == "READY"
        transaction.set_rollback(True)
    with pytest.raises(TaskResultDoesNotExist):
        result.refresh()


def test_only_a_tasks_id_has_a_result(site):
    for result_id in ("123", "", "a b\0", 5, None, site.client.trigger("restock")):
        with pytest.raises(TaskResultDoesNotExist):
            task_backends["default"].get_result(result_id)


def test_what_no_worker_could_execute_is_refused_at_once(site):
    with pytest.raises(TypeError):
        echo.enqueue(timezone.now())
    with pytest.raises(InvalidTask, match="not a valid queue name"):
        echo.using(backend="patient", queue_name="a b")
    with pytest.raises(InvalidTask, match="not declared as a task"):
        task(plain).enqueue()
    assert not EngineRun.objects.exists()


@pytest.mark.parametrize("name", ["tests.tasks.declared.plain", "os.getpid", "this.s", "tests.tasks.gone.x"])
def test_a_row_cannot_name_what_is_no_task(site, name, capsys):
    result = echo.enqueue()
    EngineRun.objects.update(path=EngineRun.objects.get().path.replace(echo.module_path, name))
    log = site.finish(result.id)
    assert (log.state, name in log.error, calls, capsys.readouterr().out) == ("failed", True, [], "")
    with pytest.raises(TaskResultDoesNotExist, match=name):
        result.refresh()


def test_a_schedule_can_start_a_task(workflows):
    Client().schedule("often", echo.module_path, Schedule(every="1h", payload={"args": [7]}))
    workflows.advance("2h", ticks=True)
    [listed] = [each for each in Client().schedules() if each.name == "often"]
    assert (calls, echo.get_result(listed.last_run_id).status) == ([(7,), (7,)], "SUCCESSFUL")
    with pytest.raises(NonRetryableError, match="must look like"):
        workflows.run(echo.module_path, [7])


def test_pruning_takes_the_result_with_its_attempts(site):
    result = finish(site, echo.enqueue())
    site.now += 86400
    manage("prune_workflows", "--older-than", "1h")
    assert not EngineRun.objects.exists()
    with pytest.raises(TaskResultDoesNotExist):
        result.refresh()


def problems():
    return [each.msg for each in checks.run_checks() if each.id == "workflow_app.E031"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"OPTIONS": {"retry": 1}}, "not 'retry'"),
        ({"OPTIONS": {"retries": "2"}}, "retries must be"),
        ({"QUEUES": ["a:b"]}, "not a valid queue name"),
    ],
)
def test_bad_options_are_a_system_check(settings, given, words):
    assert problems() == []
    settings.TASKS = {"default": {"BACKEND": BACKEND, **given}}
    assert words in problems()[0]


def test_settings_that_are_no_dict_do_not_crash_the_checks(settings):
    settings.WORKFLOW = []
    assert "workflow_app.E001" in [each.id for each in checks.run_checks()]


def test_qstash_is_refused(qstash):
    with pytest.raises(UnsupportedFeature, match=r"does not support django\.tasks"):
        echo.enqueue()
    assert (len(problems()), qstash.requests) == (2, [])


@pytest.mark.skipif(django.VERSION[:2] == (6, 0), reason="its decorator passes no keywords on")
def test_the_decorator_takes_a_jobs_options(site, monkeypatch):
    def flaky(error):
        attempts.append(current_context().retried)
        raise {"os": OSError, "value": ValueError}[error]

    attempts, began, flaky.__qualname__ = [], site.now, "flaky"
    flaky = task(retry_on=OSError, retry_delay="1m", timeout="1m")(flaky)
    monkeypatch.setitem(globals(), "flaky", flaky)

    site.finish(flaky.enqueue("value").id)
    site.finish(flaky.using(priority=1).enqueue("os").id)

    assert (attempts, site.now - began) == ([0, 0, 1, 2, 3], 180)
    with pytest.raises(InvalidTask, match="with its unit"):
        task(retry_delay=30)(flaky.func)


@pytest.mark.parametrize(("error", "attempts"), [(RetryAfterError("Busy.", "30s"), 4), (OSError(), 1)])
def test_a_default_task_is_retried_only_if_it_asks(site, error, attempts):
    with mock.patch.object(declared, "calls", mock.Mock(**{"append.side_effect": error})):
        result = declared.misbehave.enqueue("exit")
        site.finish(result.id)
    result.refresh()
    assert result.attempts == attempts
