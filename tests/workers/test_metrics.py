"""``workflow_worker --metrics-port``, on loopback."""

import os
import re
import signal
import socket
import sys

import pytest
import requests
from django.core.management import CommandError, call_command
from django.db import connection
from prometheus_client.parser import text_string_to_metric_families

from tests.manual.pages import ROOT
from tests.support.processes import PATIENCE, eventually
from workflow_app import Client
from workflow_app.models import EngineMessage

from .project.workflows import OneStep, Quick
from .runs import LEASE


class Port:
    def __init__(self, process):
        process.says("Metrics and probes")
        self.number = re.search(r"at 127\.0\.0\.1, port (\d+)", process.output)[1]
        self._session = requests.Session()
        self._session.trust_env = False

    def get(self, path):
        return self._session.get(f"http://127.0.0.1:{self.number}{path}", timeout=PATIENCE)

    def probes(self):
        return self.get("/healthz").status_code, self.get("/readyz").status_code

    def read(self):
        """By the name without its prefix, and the labels' values in the order of their names."""
        return {
            " ".join([name.removeprefix("workflow_"), *(labels[each] for each in sorted(labels))]): value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for name, labels, value, *_ in family.samples
        }

    def shows(self, expected):
        eventually(lambda: expected.items() <= self.read().items())


def test_a_worker_tells_its_work_its_queues_and_its_health(deployment, runs, desk):
    worker = deployment.worker("--metrics-port", 0, "--concurrency", 3)
    port = Port(worker)
    eventually(lambda: port.probes() == (200, 200))
    assert port.read()["runs_total failed quick"] == 0
    assert port.get("/").status_code == 404

    runs.start(Quick, 2)
    Client().trigger(OneStep, {}, retries=1)  # without a desk, its step fails
    runs.start(OneStep, 3, key="one")
    runs.start(Quick, 4, {"queue": "gpu"})
    runs.visitors(1)

    port.shows(
        {
            "runs_total succeeded quick": 2,
            "runs_total failed onestep": 1,
            "attempts_total succeeded quick": 2,
            "attempts_total failed onestep": 2,
            "step_duration_seconds_count failed onestep": 2,
            "step_duration_seconds_bucket 3600.0 succeeded quick": 2,
            "threads": 3,
            "threads_busy": 1,
            "threads_hung": 0,
            "queue_backlog default": 2,
            "queue_held default": 2,
            "queue_workers default": 1,
            "queue_backlog gpu": 4,
            "queue_held gpu": 0,
            "queue_workers gpu": 0,
        }
    )
    assert 0 < port.read()["queue_oldest_due_age_seconds gpu"] < 10 * PATIENCE
    documented = set(
        re.findall(r"\bworkflow_(?!worker|app)\w+", (ROOT / "docs" / "monitoring.md").read_text())
    )
    assert documented == set(re.findall(r"# TYPE (\w+)", port.get("/metrics").text))

    table = EngineMessage._meta.db_table
    with connection.cursor() as cursor:
        cursor.execute(f"ALTER TABLE {table} RENAME TO away")
        try:
            eventually(lambda: port.probes() == (200, 503))
            port.shows({"database_up": 0, "runs_total succeeded quick": 2})
        finally:
            cursor.execute(f"ALTER TABLE away RENAME TO {table}")
    eventually(lambda: port.probes() == (200, 200))

    worker.terminate()
    worker.says("Finishing the steps in flight")
    assert port.probes() == (200, 503)
    desk.open("step")
    assert worker.exit_status() == 0


def test_a_worker_whose_threads_all_hang_is_stuck_until_one_returns(deployment, runs, desk):
    deployment.configure(DELIVERY_TIMEOUT=1)
    port = Port(deployment.worker("--metrics-port", 0, "--concurrency", 1))

    runs.start(OneStep, 1, {"retries": 0})

    eventually(lambda: port.probes() == (503, 503))
    port.shows({"threads_hung": 1, "attempts_total failed onestep": 1})
    desk.open("step")
    eventually(lambda: port.probes() == (200, 200))


@pytest.mark.skipif(os.name != "posix", reason="needs the supervisor")
def test_a_supervisor_answers_for_all_its_workers_and_keeps_a_dead_ones_counts(deployment, runs, desk):
    deployment.configure(LEASE=LEASE)
    supervisor = deployment.worker("--metrics-port", 0, "--processes", 2, "--concurrency", 1)
    port, pids = Port(supervisor), supervisor.worker_pids(2)
    runs.start(OneStep, 2)
    assert {each.pid for each in runs.visitors(2)} == set(pids)
    port.shows({"threads": 2, "threads_busy": 2})
    desk.open("step")
    port.shows({"runs_total succeeded onestep": 2, "attempts_total succeeded onestep": 2})

    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    eventually(lambda: port.probes() == (503, 503))
    os.kill(pids[0], signal.SIGCONT)
    os.kill(pids[1], signal.SIGKILL)
    supervisor.says(f"Worker {pids[1]} died")

    eventually(lambda: port.probes() == (200, 200))
    assert port.read()["attempts_total succeeded onestep"] == 2


def test_bad_options_are_named(monkeypatch):
    with pytest.raises(CommandError, match="is not a port"):
        call_command("workflow_worker", "--metrics-port", "70000")
    with pytest.raises(CommandError, match="needs --metrics-port"):
        call_command("workflow_worker", "--metrics-host", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(CommandError, match="Choose another"):
        call_command("workflow_worker", "--no-reload", "--metrics-port", taken.getsockname()[1])

    monkeypatch.delitem(sys.modules, "workflow_app.contrib.prometheus")
    monkeypatch.setitem(sys.modules, "prometheus_client.core", None)
    with pytest.raises(CommandError, match=r"(?s)E050.*prometheus-client.*\[prometheus\]"):
        call_command("workflow_worker", "--no-reload", "--metrics-port", 0)
