"""What a worker prints in a project that has no LOGGING."""

import re

import pytest

from workflow_app import Backoff
from workflow_app.models import EngineMessage

from .project.workflows import Fails, Greets


@pytest.mark.parametrize("verbosity", [0, 1, 2])
def test_it_says_what_it_does(deployment, runs, verbosity):
    [run_id] = runs.start(Greets)

    output = deployment.manage("workflow_worker", "--burst", "-v", verbosity)

    assert runs.log(run_id).state == "succeeded"
    lines = [
        "Queues: default",
        "Workflows found in apps and URLs: .*greets",
        "Schedules",
        "Hello",
        f"greets {run_id}: succeeded after .*s",
    ]
    assert [bool(re.search(line, output)) for line in lines] == [verbosity > 0] * 5, output
    assert (f"greets {run_id}: step greet succeeded in" in output) == (verbosity == 2)
    assert verbosity or not output


def test_a_failure_has_one_stack_that_begins_at_the_users_code(deployment, runs):
    [run_id] = runs.start(Fails, options={"retry_delay": "12000"})

    output = deployment.manage("workflow_worker", "--burst")

    assert f"fails {run_id}: step charge failed, attempt 1 of 4, next in 12 s. ConnectionError: The" in output
    assert re.findall(r'File ".*/(\w+)\.py", line \d+, in (\w+)', output) == [("workflows", "fail")]
    assert "status 500" not in output


def test_the_projects_own_logging_is_left_alone(deployment, runs):
    deployment.startup_code = "import logging; logging.basicConfig(level='WARNING')"
    runs.start(Greets)
    assert "succeeded" not in deployment.manage("workflow_worker", "--burst")


def test_jitter_shortens_delays_by_up_to_half_and_the_log_is_true(deployment, runs):
    runs.start(Fails, 8, {"retry_delay": Backoff("40s")})

    output = deployment.manage("workflow_worker", "--burst")

    logged = sorted(map(int, re.findall(r"next in (\d+) s", output)))
    waits = sorted(each.due - each.errors[0]["time"] / 1000 for each in EngineMessage.objects.all())
    assert logged == pytest.approx(waits, abs=0.6)
    assert 20 <= logged[0] < logged[-1] <= 40


def test_each_process_signals_its_start_and_its_stop(deployment):
    deployment.startup_code = (
        "import os; from workflow_app import signals\n"
        "signals.worker_started.connect(lambda **_: os.write(1, b'started %d ' % os.getpid()), weak=False)\n"
        "signals.worker_stopped.connect(lambda **_: os.write(1, b'stopped %d ' % os.getpid()), weak=False)"
    )
    output = deployment.manage("workflow_worker", "--burst", "--processes", 2)

    pids = sorted(re.findall(r"Worker (\d+) is running", output))
    assert [sorted(re.findall(rf"{what} (\d+)", output)) for what in ("started", "stopped")] == [pids] * 2
    assert len(pids) == 2
