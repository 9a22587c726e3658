"""What a worker prints in a project that has no LOGGING."""

import re

import pytest

from .project.workflows import Fails, Greets


@pytest.mark.parametrize("verbosity", [0, 1, 2])
def test_it_says_what_it_does(deployment, runs, verbosity):
    [run_id] = runs.start(Greets)

    output = deployment.manage("workflow_worker", "--burst", "-v", verbosity)

    assert runs.log(run_id).state == "succeeded"
    lines = [
        "Queues: default",
        "Workflows: .*greets",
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
