import signal

import pytest
from django.test import override_settings

from tests.support.processes import eventually, is_gone
from tests.tasks.declared import crash, hang, kill, linger
from workflow_app import Client

TASKS = {"default": {"BACKEND": "workflow_app.tasks.WorkflowBackend", "OPTIONS": {"retries": 1}}}


def test_a_task_outlives_its_worker_in_a_project_without_urls(deployment):
    del deployment.settings["ROOT_URLCONF"]
    deployment.settings["TASKS"] = TASKS
    deployment.startup_code = "import logging; logging.basicConfig(level=logging.INFO)"
    deployment.configure(LEASE=1)
    with override_settings(TASKS=TASKS):
        result = crash.enqueue()
        first = deployment.start("workflow_worker", "--processes", 0)
        assert first.exit_status() == -signal.SIGKILL
        second = deployment.worker()
        eventually(lambda: result.refresh() or result.is_finished)
    second.says("state=SUCCESSFUL")  # as Django logs task_finished
    assert result.return_value == 2
    assert [each.rpartition(":")[2] for each in result.worker_ids] == [str(first.pid), str(second.pid)]
    assert "its worker was lost" in result.errors[0].traceback


@pytest.mark.parametrize(
    ("options", "attempts", "state"), [({}, 5, "SUCCESSFUL"), ({"retries": 0}, 1, "FAILED")]
)
def test_a_task_that_kills_its_worker_fails_alone(deployment, desk, options, attempts, state):
    deployment.settings["TASKS"] = tasks = {"default": {**TASKS["default"], "OPTIONS": options}}
    deployment.start("workflow_worker")
    with override_settings(TASKS=tasks):
        good = [linger.enqueue(desk.url) for _ in range(5)]
        eventually(lambda: len(desk.present()) == 5)
        bad = kill.enqueue()
        eventually(lambda: is_gone(desk.visits()[0].pid))
        desk.open("step")
        eventually(lambda: all(each.refresh() or each.is_finished for each in [*good, bad]))

    assert (bad.status, bad.attempts) == ("FAILED", attempts)
    assert [each.status for each in good] == [state] * 5


def test_a_cancel_stops_an_async_task(deployment):
    deployment.settings["TASKS"] = TASKS
    with override_settings(TASKS=TASKS):
        result = hang.enqueue()
    worker = deployment.worker()
    worker.says("hanging")

    assert Client().cancel(result.id) == 1

    worker.says("no longer waiting")
