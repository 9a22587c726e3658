"""A URLconf with an hourly schedule, whose workers share a clock that the test can put forward."""

import os
import signal
import time
from pathlib import Path

from django.conf import settings
from django.db import transaction
from django.urls import path

from workflow_app import Schedule, WorkflowView
from workflow_app.execution import listeners
from workflow_app.host import clock
from workflow_app.protocol.reports import RunQueued

from .project.models import Write

HOURLY = Schedule(every="1h", timezone="UTC", overlap="allow")


class Hourly(WorkflowView):
    schedules = [HOURLY]

    def workflow(self, context):
        context.run("write", lambda: Write.objects.create(run_id=context.workflow_run_id).pk, atomic=True)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_a_tick(reports, **_):
    """Reports are recorded inside the tick's transaction."""
    if any(isinstance(report, RunQueued) for report in reports):
        die() if settings.DIES == "before the commit" else transaction.on_commit(die)


if hasattr(settings, "CLOCK_FILE"):
    clock._source = lambda: time.time() + float(Path(settings.CLOCK_FILE).read_text())
    if settings.DIES:
        listeners.reported.connect(die_at_a_tick)

urlpatterns = [path("hourly/", Hourly.as_view(), name="hourly")]
