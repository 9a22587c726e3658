"""What becomes of a step whose worker dies, freezes, hangs or is told to stop."""

import signal

import pytest

from tests.support.processes import eventually
from workflow_app import Client
from workflow_app.models import Delivery

from .project.workflows import Kills, OneStep, Quick
from .runs import LEASE, freeze, outlast_lease


@pytest.fixture(autouse=True)
def _short_lease(deployment):
    deployment.configure(LEASE=LEASE)


def test_another_worker_takes_over_the_step_and_the_slot_of_one_that_is_killed(deployment, runs, desk):
    workers = {each.pid: each for each in deployment.workers(2)}
    run_ids = runs.start(OneStep, 2, key="slot")
    [cut_off] = runs.visitors(1)

    workers.pop(cut_off.pid).destroy()
    desk.open("step")

    [survivor] = workers.values()
    assert runs.results(*run_ids) == [survivor.pid] * 2
    assert [each.retried for each in desk.visits() if each.run_id == cut_off.run_id] == [0, 1]
    survivor.says(f"{cut_off.run_id}: a delivery failed, attempt 1. WorkerLost")


def test_a_step_that_always_kills_its_worker_ends_as_failed(deployment, runs):
    deployment.configure(LEASE=LEASE / 2)
    workers = deployment.workers(6)
    [run_id] = runs.start(Kills, options={"retries": 1})

    [log] = runs.ended(run_id)

    assert log.state == "failed"
    assert "WorkerLost" in log.error
    eventually(lambda: sum(each.poll() == -signal.SIGKILL for each in workers) == 5)


def test_a_lease_is_renewed_while_the_step_runs_also_during_a_drain(deployment, runs, desk):
    workers = {each.pid: each for each in deployment.workers(2)}
    run_ids = runs.start(OneStep, 1)
    [step] = runs.visitors(1)
    draining = workers.pop(step.pid)
    outlast_lease()

    draining.terminate()
    draining.says("Finishing the steps in flight")
    outlast_lease()

    assert runs.results(*runs.start(Quick, 4)) == list(workers) * 4
    assert draining.poll() is None
    step.release()
    assert draining.exit_status() == 0
    assert runs.results(*run_ids) == [draining.pid]
    assert desk.visits() == [step]


def test_a_run_that_only_a_draining_worker_could_take_says_so(deployment, runs):
    worker = deployment.worker()
    runs.start(OneStep, 1)
    [step] = runs.visitors(1)
    worker.terminate()
    worker.says("Finishing the steps in flight")

    [run_id] = runs.start(Quick, 1)

    eventually(lambda: "shutting down" in Client().status(run_id).reason)
    step.release()
    assert worker.exit_status() == 0


def test_a_second_signal_exits_at_once(deployment, runs):
    worker = deployment.worker()
    runs.start(OneStep)
    runs.visitors(1)
    worker.press_ctrl_c()
    worker.says("Signal again to exit at once.")

    worker.terminate()

    assert worker.exit_status() == 128 + signal.SIGTERM


def test_a_result_that_comes_after_its_lease_was_lost_changes_nothing(deployment, runs, desk):
    workers = {each.pid: each for each in deployment.workers(2)}
    [run_id] = runs.start(OneStep)
    [late] = runs.visitors(1)
    frozen = workers[late.pid]
    freeze(frozen)
    _, current = runs.visitors(2)

    frozen.thaw()
    late.release()

    frozen.says(f"Run {run_id}: an outcome came after its lease was lost")
    assert runs.log(run_id).state == "running"
    current.release()
    assert runs.results(run_id) == [current.pid]
    assert [step.output for step in runs.log(run_id).steps] == [current.pid]


def test_a_step_that_hangs_times_out_and_frees_its_slot_and_its_thread(deployment, runs, desk):
    deployment.configure(LEASE=30, DELIVERY_TIMEOUT=1)
    worker = deployment.worker("--concurrency", 1)
    [hanging] = runs.start(OneStep, options={"retries": 0}, key="slot")
    [hung] = runs.visitors(1)
    [waiting] = runs.start(OneStep, key="slot")

    runs.visitors(2)[1].release()

    assert runs.results(waiting) == [worker.pid]
    assert runs.log(hanging).error == "DeliveryTimeout: The attempt took longer than 1s (DELIVERY_TIMEOUT)."
    assert Delivery.objects.filter(run__run_id=hanging, status=504).exists()
    worker.says(f"{hanging}: step step failed, attempt 1, the last. DeliveryTimeout")
    worker.terminate()
    assert worker.exit_status() == 0
    assert desk.present() == [hung]
