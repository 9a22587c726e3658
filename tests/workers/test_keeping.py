from tests.support.processes import eventually
from workflow_app import Client
from workflow_app.models import Duty, EngineEntry, EngineRun, RunStep, WorkflowRun

from .project.workflows import Quick, Waits


def test_one_of_the_workers_prunes_what_is_older_than_keep(deployment, runs):
    deployment.configure(KEEP=1)
    [live] = runs.start(Waits, event="never")
    runs.start(Quick, 30)

    deployment.workers(2)

    eventually(lambda: [each.run_id for each in Client().logs()] == [live])
    eventually(lambda: WorkflowRun.objects.count() == 1)
    assert (EngineRun.objects.count(), RunStep.objects.count()) == (1, 1)
    assert EngineEntry.objects.values("run").distinct().count() <= 1
    assert not Duty.take("prune", "a third worker", 40)
