"""This app's side of the group on waiting for a result."""

import random
import statistics
import time

from . import measuring, ours  # first, since it sets Django up

# isort: split
from django.core.management import call_command

from workflow_app import Client
from workflow_app.models import WorkflowRun


def lateness(runs):
    """From a run's stored end to the return of ``result``. The delays are uneven, to miss its beat."""
    client, delays, returned = Client(), random.Random(0), {}
    with ours.workers():
        for _ in range(runs):
            run_id = client.trigger("count", 3, delay=delays.uniform(0.1, 0.15))
            assert client.result(run_id, timeout=60) == measuring.total(3)
            returned[run_id] = time.time()
    times = [1000 * (returned[run.run_id] - run.ended_at.timestamp()) for run in WorkflowRun.objects.all()]
    return {"median ms": statistics.median(times), "slowest ms": max(times)}


if __name__ == "__main__":
    call_command("migrate", "workflow_app", verbosity=0)
    measuring.serve(lateness)
