"""What the project's scripts share."""

import json
import time
from io import StringIO

from django.conf import settings
from django.core.management import call_command
from django.test import override_settings

from workflow_app.host import clock

HOUR = 3600
# Every release makes its runs at this time, 2026-01-05 09:00 UTC, so that they never grow old.
START = 1767603600


def hours_later(hours):
    """Let the app's clock run on from that long after the start."""
    offset = START + hours * HOUR - time.time()
    return clock.replaced(lambda: time.time() + offset)


def manage(*arguments):
    output = StringIO()
    call_command(*map(str, arguments), stdout=output, stderr=StringIO())
    return output.getvalue()


def json_lines(*arguments):
    return [json.loads(line) for line in manage(*arguments, "--json").splitlines()]


def listed_runs():
    """Of a run with several generations, the newest."""
    runs = reversed(json_lines("workflow_runs", "--limit", 1000))
    return {run["run_id"].removeprefix("wfr_"): run for run in runs}


def work_until_idle(queues="default"):
    manage("workflow_worker", "--burst", "--concurrency", 2, "--queues", queues)


def configure(**values):
    override_settings(WORKFLOW={**settings.WORKFLOW, **values}).enable()
