"""The worker's supervisor. The lease is long: nothing here waits for one."""

import os
import re
import signal
import subprocess
import sys

import pytest
from django.core.management import CommandError, call_command

from tests.support.processes import eventually, is_gone

from .project.models import Write
from .project.timed import Charges, Obeys, TimesOut
from .project.workflows import Converts, Grows, HoldsTheGil, LeavesHelpers, OneStep, Quick, Writes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def _long_lease(deployment):
    deployment.configure(LEASE=3600)


def test_a_dead_workers_step_is_handed_on_at_once_and_ctrl_c_drains_all(deployment, runs, desk):
    supervisor = deployment.worker("--processes", 2, "--concurrency", 1)
    first = supervisor.worker_pids(2)
    run_ids = runs.start(OneStep, 2)
    killed, spared = runs.visitors(2)

    os.kill(killed.pid, signal.SIGKILL)

    _, _, again = runs.visitors(3)
    assert (again.run_id, again.retried) == (killed.run_id, 1)
    assert again.pid not in first
    supervisor.says(f"Worker {killed.pid} died with signal 9")

    supervisor.press_ctrl_c()
    supervisor.says("Finishing the steps in flight")
    desk.open("step")
    assert supervisor.exit_status() == 0
    assert {runs.log(each).steps[0].output for each in run_ids} == {spared.pid, again.pid}
    assert len(desk.visits()) == 3


def test_sigterm_drains_the_workers_and_a_second_ends_them(deployment, runs):
    supervisor = deployment.worker("--processes", 2)
    pids = supervisor.worker_pids(2)
    runs.start(OneStep)
    [step] = runs.visitors(1)
    pids.remove(step.pid)

    supervisor.terminate()
    eventually(lambda: is_gone(pids[0]))
    assert not is_gone(step.pid)
    supervisor.terminate()

    assert supervisor.exit_status() == 128 + signal.SIGTERM
    eventually(lambda: is_gone(step.pid))


def test_not_even_a_frozen_worker_outlives_a_killed_supervisor(deployment):
    supervisor = deployment.worker("--processes", 1)
    [pid] = supervisor.worker_pids(1)
    os.kill(pid, signal.SIGSTOP)

    supervisor.kill()

    eventually(lambda: is_gone(pid))
    supervisor.wait()


def test_a_worker_that_grows_too_large_is_replaced_and_finishes_its_other_steps(deployment, runs, desk):
    supervisor = deployment.worker("--max-memory", 200)
    other = runs.start(OneStep, 1, {"retries": 0})
    [step] = runs.visitors(1)

    runs.start(Grows, megabytes=200)

    supervisor.says("above --max-memory")
    _, replacement = supervisor.worker_pids(2)
    eventually(lambda: runs.results(*runs.start(Quick)) == [replacement])
    step.release()
    assert runs.results(*other) == [step.pid]
    eventually(lambda: is_gone(step.pid))


def test_a_step_that_hangs_in_a_transaction_or_with_the_gil_is_ended(deployment, runs, desk):
    deployment.configure(DELIVERY_TIMEOUT=1)
    supervisor = deployment.worker("--processes", 1)
    desk.open("before", "committed", "gil")
    [writes] = runs.start(Writes, 1, {"retries": 0})
    [hung] = runs.visitors(1, "inside")

    eventually(lambda: is_gone(hung.pid))
    assert runs.ended(writes)[0].error.startswith("DeliveryTimeout")
    assert not Write.objects.exists()

    [log] = runs.ended(*runs.start(HoldsTheGil, 1, {"retries": 0}, seconds=600))
    assert log.error.startswith("WorkerLost")
    supervisor.says(f"Worker {desk.visits('gil')[0].pid} has not answered")


def test_a_timed_out_step_gives_its_slot_up_with_its_process(deployment, runs, desk):
    deployment.worker("--processes", 1)
    runs.start(TimesOut, timeout=0.3, key="narrow", retries=0)
    [hung] = runs.visitors()
    eventually(lambda: is_gone(hung.pid))
    desk.open("step")

    assert runs.results(*runs.start(TimesOut, key="narrow")) == [0]


def test_it_supervises_by_default(deployment, runs):
    supervisor = deployment.start("workflow_worker")
    [pid] = runs.results(*runs.start(Quick))
    assert pid != supervisor.pid

    os.kill(pid, signal.SIGKILL)

    assert runs.results(*runs.start(Quick)) == supervisor.worker_pids(2)[1:]


def test_a_worker_serves_while_others_with_hung_steps_finish_their_long_ones(deployment, runs, desk):
    supervisor = deployment.worker("--processes", 1)

    def visitor_of(workflow, **payload):
        [run_id] = runs.start(workflow, **payload)
        return eventually(lambda: [each.pid for each in desk.present() if each.run_id == run_id])[0]

    for count in (1, 2):
        # The worker before it goes on serving until the supervisor has seen this one at work.
        pid = supervisor.worker_pids(count)[-1]
        eventually(lambda pid=pid: visitor_of(OneStep) == pid)
        eventually(lambda pid=pid: visitor_of(TimesOut, timeout=1, retries=0) == pid)
        supervisor.says(f"Worker {pid} has given up on a step that hangs")

    assert runs.results(*runs.start(Quick))[0] in supervisor.worker_pids(2)[1:]
    assert not any(map(is_gone, supervisor.worker_pids(2)))


def test_a_step_that_stops_when_it_should_costs_no_worker(deployment, runs):
    supervisor = deployment.worker("--processes", 1)
    for _ in range(4):
        assert runs.ended(*runs.start(Obeys))[0].error.startswith("StepTimeout")
    assert runs.results(*runs.start(Quick)) == supervisor.worker_pids(1)
    assert "replaced" not in supervisor.output


@pytest.mark.parametrize("end", ["timeout", "worker", "supervisor"])
def test_a_steps_programs_end_with_its_worker(deployment, runs, desk, end):
    supervisor = deployment.worker("--processes", 1)
    desk.open("program")
    runs.start(Converts, 1, {"retries": 0}, timeout=0.5 if end == "timeout" else None)
    [visit] = eventually(lambda: desk.visits("program"))

    if end != "timeout":
        os.kill(visit.pid if end == "worker" else supervisor.pid, signal.SIGKILL)

    eventually(lambda: is_gone(int(visit.run_id)))


def test_as_a_containers_first_process_it_leaves_no_zombies(deployment, runs):
    deployment.prefix = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*deployment.prefix, "true"], check=False).returncode:
        pytest.skip("needs process namespaces")
    deployment.start("workflow_worker")

    assert runs.results(*runs.start(LeavesHelpers)) == [None]


def test_an_undo_goes_on_once_the_process_of_a_timed_out_step_is_dead(deployment, runs):
    deployment.worker("--processes", 1)
    [run_id] = runs.start(Charges)
    [charge] = runs.visitors()

    eventually(Write.objects.exists)

    assert is_gone(charge.pid)
    assert (runs.ended(run_id)[0].state, Write.objects.get().step) == ("failed", "refund")


def test_workers_that_cannot_start_are_tried_again_with_backoff(deployment, runs):
    source = deployment.folder / "edited.py"
    source.write_text("raise RuntimeError('A bad deploy')")
    deployment.settings["ROOT_URLCONF"] = "edited"
    supervisor = deployment.start("workflow_worker", "--processes", 1)
    assert "A bad deploy" in deployment.manage("workflow_worker", "--processes", 1, "--burst", status=1)
    assert "A bad deploy" in deployment.manage("workflow_worker", status=1)

    supervisor.says("could not run", 2)
    source.write_text("from tests.workers.project.urls import urlpatterns")

    assert runs.results(*runs.start(Quick)) == supervisor.worker_pids(1)
    assert re.findall(r"status 1; trying again in ([\d.]+) s", supervisor.output)[:2] == ["0.5", "1.0"]
    assert "A bad deploy" in supervisor.output


def test_a_burst_ends_although_every_worker_is_above_the_memory_limit(deployment, runs):
    run_ids = runs.start(Quick, 2)
    command = (
        "from django.core.management import call_command as c; c('workflow_worker', burst=True, max_memory=1)"
    )

    deployment.manage("shell", "--command", command)

    assert [runs.log(each).state for each in run_ids] == ["succeeded"] * 2


def test_it_does_not_reload():
    with pytest.raises(CommandError, match="--reload works without --processes"):
        call_command("workflow_worker", "--processes", 2, "--reload")
