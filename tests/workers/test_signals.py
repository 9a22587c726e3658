"""A slow receiver slows its worker down, and loses no signal."""

import signal

from tests.support.processes import eventually
from workflow_app.engine.worker.announcer import MAX_WAITING
from workflow_app.models import EngineMessage, EngineRun

from .project.edges import ManySteps
from .project.workflows import Quick

RECEIVER = """
import os, time
from workflow_app import signals

def wait_for_file(run_id, **_):
    os.write(1, f"began {run_id}\\n".encode())
    while not os.path.exists("go"):
        time.sleep(0.01)
    os.write(1, f"sent {run_id}\\n".encode())
"""


def test_signals_go_in_parallel_hold_work_back_and_are_all_sent_before_a_stop(deployment, runs):
    deployment.startup_code = RECEIVER + "signals.run_ended.connect(wait_for_file)"
    runs.start(Quick, 600)
    worker = deployment.worker("--concurrency", 4)
    worker.says("began", 5)

    worker.send_signal(signal.SIGTERM)
    worker.says("Finishing")
    (deployment.folder / "go").touch()

    assert worker.exit_status() == 0
    ended = EngineRun.objects.filter(state="succeeded").values_list("run_id", flat=True)
    assert 5 <= len(ended) < 600
    assert sorted(worker.lines("sent ")) == sorted(f"sent {run_id}" for run_id in ended)


def test_a_run_whose_signals_pile_up_waits_for_them(deployment, runs):
    deployment.startup_code = RECEIVER + "signals.step_ended.connect(wait_for_file)"
    [run_id] = runs.start(ManySteps, count=1, steps=3000)
    worker = deployment.worker()

    eventually(EngineMessage.objects.filter(position__gte=MAX_WAITING).exclude(state="leased").exists)
    (deployment.folder / "go").touch()

    runs.results(run_id)
    worker.says("sent ", 3000)
