"""This app's side, with tracing, metrics and encryption."""

import os
import socket
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from . import measuring, ours  # first, since it sets Django up

# isort: split
from django.conf import settings
from django.core.management import call_command
from django.db.models import Max

from workflow_app import Client
from workflow_app.models import WorkflowRun

from ..support.crowds import add_ended_runs
from . import observed_settings


@contextmanager
def scraped_worker():
    """Gives the function that scrapes it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def read(_=None):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        assert "workflow_database_up 1.0" in text
        return text

    with ours.workers(1, "--metrics-port", str(port)) as [worker]:
        assert b"is running" in worker.stdout.readline()
        yield read


def throughput(runs, steps):
    os.environ["DJANGO_SETTINGS_MODULE"] = observed_settings.__name__
    settings.WORKFLOW = observed_settings.WORKFLOW
    with scraped_worker() as read:
        began = time.time() + 0.5 + runs / 1500
        Client().trigger_many("count", [steps] * runs, not_before=began)
        assert time.time() < began, "the runs fell due before all were queued"
        live = WorkflowRun.objects.filter(ended_at=None)
        ours.wait_until(lambda: not live.exists())
        ours.wait_until(
            lambda: f'attempts_total{{outcome="succeeded",workflow="count"}} {runs * steps}.0' in read()
        )
    assert [run.result for run in WorkflowRun.objects.all()] == [measuring.total(steps)] * runs
    seconds = WorkflowRun.objects.aggregate(last=Max("ended_at"))["last"].timestamp() - began
    return {"steps/s": runs * steps / seconds}


def scrape(ended):
    if not WorkflowRun.objects.exists():
        add_ended_runs(ended)
        Client().trigger_many("count", [1] * 1000, queue="unserved")
    with scraped_worker() as read:
        assert 'workflow_queue_backlog{queue="unserved"} 1000.0' in read()
        return {"ms": measuring.median_call(read, lambda: None, 30)}


if __name__ == "__main__":
    call_command("migrate", "workflow_app", verbosity=0)
    measuring.serve(throughput, scrape)
