"""``workflow_worker``, as an operator and a developer use it."""

import os
import time
from contextlib import suppress
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from tests.support.processes import Deployment, eventually
from workflow_app.host import clock

from .project.workflows import Fails, OneStep, Quick

URLCONF = """
from django.urls import path
from tests.workers.project.workflows import OneStep

class Edited(OneStep):
    def steps(self, context):
        return context.run("step", lambda: self.visit() and {version})

urlpatterns = [path("onestep/", Edited.as_view())]
"""


def probe():
    output = StringIO()
    call_command("workflow_worker", "--probe", stdout=output)
    return output.getvalue()


def test_a_burst_finishes_what_is_due_or_held_back_and_leaves_the_rest(deployment, runs, desk):
    desk.open("step")
    due = runs.start(OneStep, 2, key="rate", limits={"rate": 1, "period": 1})
    [later] = runs.start(Quick, 1, {"delay": "1h"})

    deployment.manage("workflow_worker", "--burst")

    assert [runs.log(each).state for each in [*due, later]] == ["succeeded", "succeeded", "running"]


def test_each_failure_is_one_line_that_names_the_run_the_step_and_the_cause(deployment, runs):
    [run_id] = runs.start(Fails, 1, {"retries": 1})
    runs.start(Quick)

    output = deployment.manage("workflow_worker", "--burst", "--verbosity", 0)

    cause = r"ConnectionError: The bank is closed.\nCome back \x1b[31mtomorrow."
    assert output.count("Traceback") == 2
    assert [line for line in output.splitlines() if not line.startswith(("Traceback", " "))] == [
        f"fails {run_id}: step charge failed, attempt {attempt}. {cause}"
        for attempt in ("1 of 2, next in 0 ms", "2, the last")
    ]


def test_the_probe_passes_only_while_a_worker_reaches_the_database(deployment):
    def is_alive():
        with suppress(CommandError):
            return probe()

    worker = deployment.worker()
    assert f":{worker.pid}" in eventually(is_alive)

    worker.freeze()
    with clock.replaced(lambda: time.time() + 31):
        assert not is_alive()
    worker.thaw()

    worker.terminate()
    assert worker.exit_status() == 0
    with pytest.raises(CommandError, match="No worker on this host"):
        probe()


def test_without_its_tables_the_worker_says_to_migrate(tmp_path, django_db_blocker):
    empty = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "empty.sqlite3")}
    with django_db_blocker.unblock(), Deployment(empty):
        for arguments in ([], ["--probe"]):
            with pytest.raises(CommandError, match=r"Run `manage\.py migrate`"):
                call_command("workflow_worker", *arguments)


def test_a_reload_finishes_steps_on_the_old_code_outlives_a_typo_and_drains_on_ctrl_c(deployment, runs, desk):
    source = deployment.folder / "edited.py"
    deployment.settings.update(ROOT_URLCONF="edited", DEBUG=True)

    def save(version):
        source.with_suffix(".new").write_text(URLCONF.format(version=version))
        source.with_suffix(".new").replace(source)

    def noticed(times):
        """The reloader may not have looked at the file yet, so it is touched until it has."""
        os.utime(source)
        return len(worker.lines("changed, reloading")) >= times

    save("'old'")
    worker = deployment.worker("--reload")
    old = runs.start(OneStep)
    [step] = runs.visitors(1)

    save("'a typo")
    eventually(lambda: noticed(1))
    step.release()
    worker.says("SyntaxError")

    save("'the new one'")
    eventually(lambda: noticed(2))
    new = runs.start(OneStep)
    [step] = runs.visitors(1)
    worker.press_ctrl_c()
    worker.says("Finishing the steps in flight")
    step.release()

    assert worker.exit_status() == 0
    assert [runs.log(each).steps[0].output for each in old + new] == ["old", "the new one"]
    assert len(desk.visits()) == 2
