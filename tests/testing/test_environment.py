"""The kit in projects that are set up in other ways than the demo."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import pytest
from django.db import DatabaseError, IntegrityError, connection, transaction
from django.urls import path

from project.shop.models import Product
from workflow_app import Client, WorkflowView
from workflow_app.models import WorkflowRun
from workflow_app.testing import WorkflowTester, WorkflowTestError

QSTASH = {
    "BROKER": "qstash",
    "QSTASH_URL": "http://127.0.0.1:9",
    "QSTASH_TOKEN": "token",
    "BASE_URL": "https://shop.test/behind/a/proxy",
}


@pytest.fixture(autouse=True)
def _no_socket_or_thread(db, monkeypatch):
    connection.ensure_connection()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It looked up a host."))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It opened a socket."))
    monkeypatch.setattr(threading.Thread, "start", lambda *_: pytest.fail("It started a thread."))


def add_product(name):
    return Product.objects.create(name=name, price=1, stock=1).name


class Hooked(WorkflowView):
    def workflow(self, context):
        return context.wait_for_webhook("wait", context.create_webhook("hook")).request.body.decode()


def test_it_needs_no_records(workflows, routes, settings):
    settings.WORKFLOW = {"RECORD": False}
    run = workflows.run(routes.serve(lambda context: context.run("work", lambda: 1), "flow"))
    assert [(step.name, step.result) for step in run.steps] == [("work", 1)]
    assert not WorkflowRun.objects.exists()


def test_a_project_on_qstash_needs_neither_it_nor_the_engines_urls(workflows, settings):
    settings.WORKFLOW = QSTASH
    settings.ROOT_URLCONF = urlconf = ModuleType("urls")
    urlconf.urlpatterns = [path("hooked/", Hooked.as_view())]

    assert workflows.start(Hooked).send_webhook("hook", "paid").result == "paid"


def test_a_client_made_before_the_test_uses_the_engine_too(routes, settings):
    settings.WORKFLOW = QSTASH
    client = Client()
    flow = routes.serve(lambda context: context.run("work", lambda: 1), "flow")
    with WorkflowTester() as workflows:
        assert workflows.get(client.trigger(flow)).finish().result == 1


def test_a_call_that_nothing_answers_fails_the_test(workflows, routes):
    flow = routes.serve(lambda context: context.call("label", url="http://127.0.0.1:9/a?key=secret"), "flow")
    with pytest.raises(WorkflowTestError, match=r"'label' would send GET http://127.0.0.1:9/a over the net"):
        workflows.run(flow)


def test_a_child_in_another_service_fails_the_test(workflows, routes):
    flow = routes.serve(lambda context: context.invoke("ask", "http://127.0.0.1:9/flow"), "flow")
    with pytest.raises(WorkflowTestError, match="stub the step that invokes it"):
        workflows.run(flow)


class TestTransactions:
    @pytest.mark.parametrize("atomic", [False, True])
    def test_a_steps_commit_callbacks_run_once_and_before_the_next_step(
        self, workflows, routes, atomic, django_capture_on_commit_callbacks
    ):
        seen = []

        @routes.serve
        def flow(context):
            context.run("save", lambda: transaction.on_commit(lambda: seen.append("mail")), atomic=atomic)
            return context.run("look", lambda: seen)

        with django_capture_on_commit_callbacks(execute=True):
            transaction.on_commit(lambda: seen.append("the test's own"))
            assert workflows.run(flow).result == ["mail"]
        assert seen == ["mail", "the test's own"]

    def test_the_callbacks_of_an_attempt_that_rolled_back_do_not_run(self, workflows, routes):
        seen = []

        @routes.serve
        def flow(context):
            def save():
                transaction.on_commit(lambda: seen.append(context.retried))
                return 1 / context.retried

            context.run("save", save, atomic=True)

        workflows.run(flow)
        assert seen == [1]

    def test_a_callbacks_error_is_raised_unless_it_is_robust(self, workflows, routes):
        @routes.serve
        def flow(context):
            context.run("save", lambda: transaction.on_commit(lambda: 1 / 0, robust=context.request_payload))

        assert workflows.run(flow, True).state == "succeeded"
        with pytest.raises(ZeroDivisionError):
            workflows.run(flow, False)

    def test_a_step_is_retried_after_a_failed_query(self, workflows, routes):
        @routes.serve
        def flow(context):
            def save():
                if context.retried == 1:
                    connection.cursor().execute("SELECT * FROM no_such_table")
                with transaction.atomic(durable=True):
                    add_product(f"cup {context.retried}")
                return add_product("jug" if context.retried else "cup 0")

            return context.run("save", save)

        errors = [attempt.error for attempt in workflows.run(flow).step("save").attempts]

        assert isinstance(errors[0], IntegrityError)
        assert isinstance(errors[1], DatabaseError)
        assert errors[2] is None

    def test_writes_do_not_vanish_unnoticed_behind_a_swallowed_error(self, workflows, routes):
        def save():
            add_product("jug")
            with suppress(IntegrityError):
                add_product("jug")

        with pytest.raises(WorkflowTestError, match="'save' went on after a failed query"):
            workflows.run(routes.serve(lambda context: context.run("save", save), "flow"))


def run_djangos_runner(*arguments):
    command = "import sys; sys.modules['pytest'] = None; from django.core import management as m; "
    command += f"m.execute_from_command_line(['manage.py', 'test', *{arguments}])"
    return subprocess.run(
        [sys.executable, "-W", "error", "-c", command],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "DJANGO_SETTINGS_MODULE": "tests.testing.second_database_settings"},
        capture_output=True,
        text=True,
        timeout=120,
    )


@pytest.mark.slow
def test_djangos_runner_needs_no_pytest_with_the_engine_on_a_second_database():
    finished = run_djangos_runner("tests.testing.second_database")
    assert finished.returncode == 0, finished.stderr
    assert "Ran 3 tests" in finished.stderr
    assert "attempt 1" not in finished.stderr


@pytest.mark.slow
def test_djangos_parallel_runner_reports_subtests_that_fail():
    pytest.importorskip("tblib")  # without it, Django cannot report any failure in parallel
    report = run_djangos_runner("tests.testing.failing_subtests", "--parallel", "2").stderr
    assert "FAILED (failures=2)" in report
    assert "(run=<Run wfr_kept of checkout>)" in report
