import signal
import time

from django.db import connection, transaction
from django.test import override_settings

from tests.support.processes import eventually
from workflow_app import Client, Schedule
from workflow_app.host import clock
from workflow_app.models import EngineRun

from .project.models import Write
from .project.workflows import Quick
from .ticking import HOURLY

URLCONF = "tests.workers.ticking"
# 2030-01-07, 00:00 UTC
MIDNIGHT = 1893974400


def test_each_tick_has_one_run_although_workers_are_killed_around_it(deployment):
    file = deployment.folder / "clock"

    def set_clock(hours):
        file.with_suffix(".new").write_text(str(MIDNIGHT + 3600 * hours - time.time()))
        file.with_suffix(".new").replace(file)

    def start(count, dies=None):
        deployment.settings.update(ROOT_URLCONF=URLCONF, CLOCK_FILE=str(file), DIES=dies)
        return [deployment.start("workflow_worker", "--skip-checks", "--processes", 0) for _ in range(count)]

    set_clock(0.5)
    with override_settings(ROOT_URLCONF=URLCONF):
        with clock.replaced(lambda: MIDNIGHT + 1800):
            Client().schedule("made", "hourly", HOURLY)
        [worker] = start(1, "before the commit")
        eventually(lambda: not Client().schedules()[0].pending)
    set_clock(1)
    assert (worker.exit_status(), EngineRun.objects.count()) == (-signal.SIGKILL, 0)
    [worker] = start(1, "after the commit")
    assert (worker.exit_status(), EngineRun.objects.count()) == (-signal.SIGKILL, 2)

    for worker in start(2):
        worker.says("is running")
    for hour in (1, 2, 3):
        eventually(lambda: EngineRun.objects.filter(state="succeeded").count() >= 2 * hour)  # noqa: B023
        if hour == 3:
            worker.kill()
        set_clock(hour + 1)
    eventually(lambda: Write.objects.count() >= 8)
    expected = [f"wfr_{name}-20300107T0{hour}0000Z" for name in ("hourly", "made") for hour in (1, 2, 3, 4)]
    assert sorted(EngineRun.objects.values_list("run_id", flat=True)) == expected
    assert sorted(Write.objects.values_list("run_id", flat=True)) == expected


def test_a_burst_starts_every_tick_that_is_due_before_it_exits(deployment):
    (file := deployment.folder / "clock").write_text(str(MIDNIGHT + 3600 - time.time()))
    deployment.settings.update(ROOT_URLCONF=URLCONF, CLOCK_FILE=str(file), DIES=None)
    missed = Schedule("30 * * * *", timezone="UTC", catch_up=0)
    with override_settings(ROOT_URLCONF=URLCONF), clock.replaced(lambda: MIDNIGHT), transaction.atomic():
        # A whole batch that starts no run comes first.
        for number in range(100):
            Client().schedule(f"missed-{number}", "hourly", missed)
        Client().schedule("made", "hourly", HOURLY)
    deployment.manage("workflow_worker", "--burst", "--skip-checks")
    assert [write.run_id for write in Write.objects.all()] == ["wfr_made-20300107T010000Z"]


def test_a_clock_that_was_an_hour_ahead_does_not_silence_a_schedule(deployment):
    error = deployment.folder / "error"
    deployment.startup_code = (
        "import os, time; true_time = time.time\n"
        f"time.time = lambda: true_time() + 3600 * os.path.exists({str(error)!r})"
    )
    Client().schedule("often", Quick, Schedule(every=1, overlap="allow", payload={}))
    worker = deployment.worker()
    eventually(EngineRun.objects.exists)

    error.touch()
    if connection.vendor == "postgresql":
        worker.says("ahead of the database's")
    else:
        eventually(EngineRun.objects.filter(ended_at__gt=time.time() + 1800).exists)
    error.unlink()

    since = time.time()
    soon = EngineRun.objects.filter(state="succeeded", ended_at__range=(since + 1, since + 1800))
    eventually(lambda: soon.count() >= 2)
    if connection.vendor == "postgresql":
        assert not EngineRun.objects.filter(ended_at__gt=since + 1800).exists()
    else:
        worker.says("a clock was 3")
