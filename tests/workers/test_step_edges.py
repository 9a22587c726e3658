"""The code after a step sees nothing of it but its result, however quickly the worker goes on."""

import pytest

from tests.support.processes import eventually
from workflow_app.models import RunStep

from .project.edges import SlowAfterStep, UntidyThenCurious
from .project.models import Write
from .project.timed import TimesOut


def test_a_steps_timeout_ends_with_its_function(deployment, runs, desk):
    deployment.worker()
    [run_id] = runs.start(SlowAfterStep, timeout="0.3s")
    runs.visitors()
    # A longer timeout that began later has passed once this run has ended.
    assert runs.results(*runs.start(TimesOut, timeout="0.6s", retries=0)) == ["StepTimeout"]

    desk.open("step")

    assert runs.results(run_id) == ["shipped"]
    assert Write.objects.filter(run_id=run_id).count() == 1


def test_a_step_is_not_repeated_when_the_code_after_it_hangs(deployment, runs, desk):
    deployment.configure(DELIVERY_TIMEOUT=1)
    deployment.worker()
    [run_id] = runs.start(SlowAfterStep)
    eventually(RunStep.objects.filter(run__run_id=run_id, name="charge", state="succeeded").exists)

    desk.open("step")

    assert runs.results(run_id) == ["shipped"]
    assert Write.objects.filter(run_id=run_id).count() == 1


@pytest.mark.parametrize("sets_up", [False, True])
def test_the_next_step_finds_its_thread_and_connection_as_a_replay_would(deployment, database, runs, sets_up):
    deployment.settings["DATABASES"] = {"default": {**database, "CONN_MAX_AGE": None}}
    run_ids = runs.start(UntidyThenCurious, 1, {"retries": 0}, sets_up=sets_up)

    deployment.manage("workflow_worker", "--burst")

    [[before, _, after]] = runs.results(*run_ids)
    assert (after, after["tenant"]) == (before, "bob" if sets_up else None)
