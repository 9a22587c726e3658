import signal

from django.test import override_settings

from tests.support.processes import eventually
from tests.tasks.declared import crash, hang
from workflow_app import Client

TASKS = {"default": {"BACKEND": "workflow_app.tasks.WorkflowBackend", "OPTIONS": {"retries": 1}}}


def test_a_task_outlives_its_worker_in_a_project_without_urls(deployment):
    del deployment.settings["ROOT_URLCONF"]
    deployment.settings["TASKS"] = TASKS
    deployment.startup_code = "import logging; logging.basicConfig(level=logging.INFO)"
    deployment.configure(LEASE=1)
    with override_settings(TASKS=TASKS):
        result = crash.enqueue()
        first = deployment.start("workflow_worker")
        assert first.exit_status() == -signal.SIGKILL
        second = deployment.worker()
        eventually(lambda: result.refresh() or result.is_finished)
    second.says("state=SUCCESSFUL")  # as Django logs task_finished
    assert result.return_value == 2
    assert [each.rpartition(":")[2] for each in result.worker_ids] == [str(first.pid), str(second.pid)]
    assert "its worker was lost" in result.errors[0].traceback


def test_a_cancel_stops_an_async_task(deployment):
    deployment.settings["TASKS"] = TASKS
    with override_settings(TASKS=TASKS):
        result = hang.enqueue()
    worker = deployment.worker()
    worker.says("hanging")

    assert Client().cancel(result.id) == 1

    worker.says("no longer waiting")
