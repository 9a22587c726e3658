"""Several workers' tickers on one database: deploys, and what they cost."""

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.engine.store.test_queries import explain
from workflow_app import Client, Schedule
from workflow_app.client.definitions import declared
from workflow_app.engine.worker.ticker import Ticker
from workflow_app.models import EngineRun, WorkflowSchedule

from .conftest import START

HOURLY = Schedule("0 * * * *", overlap="allow")


class Fleet:
    def __init__(self, site, job):
        self._site, self._job, self.workers = site, job, []
        site.now = START.timestamp()

    def start(self, *schedules):
        self._job(*schedules)
        self.workers.append(Ticker(declared()))
        self.wait(0)
        return self.workers[-1]

    def wait(self, minutes):
        """Returns the times of the runs that have started in the meantime."""
        before, end = EngineRun.objects.count(), self._site.now + 60 * minutes
        while self.workers and (due := min(each.next_due() for each in self.workers)) <= end:
            self._site.now = max(self._site.now, due)
            for worker in self.workers:
                worker.turn()
        self._site.now = end
        return [run.run_id[-7:-3] for run in EngineRun.objects.order_by("id")[before:]]


@pytest.fixture
def fleet(site, job):
    return Fleet(site, job)


def test_three_workers_start_each_tick_once(fleet):
    for _ in range(3):
        fleet.start(HOURLY)
    Client().schedule("made", "job", Schedule("30 * * * *", overlap="allow"))
    assert fleet.wait(120) == ["1230", "1300", "1330", "1400"]


def test_a_restarted_worker_catches_up_but_repeats_nothing(fleet):
    fleet.workers.remove(fleet.start(HOURLY))
    fleet.wait(70)
    fleet.workers.remove(fleet.start(HOURLY))
    fleet.start(HOURLY)
    assert EngineRun.objects.get().run_id == "wfr_job-20300107T130000Z"


def test_an_old_worker_that_restarts_does_not_remove_a_new_schedule(fleet):
    fleet.start(HOURLY)
    fleet.start()
    assert fleet.wait(120) == ["1300", "1400"]


def test_a_removed_schedule_ends_with_the_last_old_worker(fleet):
    fleet.start()
    old = fleet.start(HOURLY)
    assert fleet.wait(60) == ["1300"]
    fleet.workers.remove(old)
    assert fleet.wait(180) == []


def test_a_changed_schedule_keeps_its_new_form_after_an_old_worker_restarts(fleet):
    fleet.start(Schedule("0,20 * * * *", overlap="allow"))
    old = fleet.start(Schedule("0,40 * * * *", overlap="allow"))
    assert fleet.wait(60) == ["1220", "1240", "1300"]
    fleet.workers.remove(old)
    assert fleet.wait(60) == ["1320", "1400"]


def test_a_schedule_that_comes_back_keeps_its_pause_and_owes_nothing(fleet):
    paused = Schedule("0 * * * *", name="paused")
    fleet.start(HOURLY, paused)
    Client().pause(schedule="paused")
    fleet.workers.clear()
    fleet.start()
    fleet.wait(70)
    assert Client().schedules() == []
    fleet.start(HOURLY, paused)
    assert (fleet.wait(60), EngineRun.objects.count()) == (["1400"], 1)


def test_a_worker_that_lacks_the_workflow_leaves_the_tick_and_starts_the_others(fleet, routes, caplog):
    fleet.start()
    for name, target in (("new", routes.serve(lambda _: None, "new")), ("old", "job")):
        Client().schedule(name, target, HOURLY)
    routes.remove("new")
    assert fleet.wait(60) == ["1300"]
    assert "Schedule new cannot start its run here" in caplog.text
    routes.serve(lambda _: None, "new")
    assert fleet.wait(5) == ["1300"]


def test_a_row_that_is_gone_is_made_again(fleet):
    fleet.start(HOURLY)
    WorkflowSchedule.objects.all().delete()
    assert fleet.wait(120) == ["1400"]


def statements(worker):
    with CaptureQueriesContext(connection) as captured:
        started = worker.turn().started
    return started, [sql for query in captured for sql in query["sql"].split(";") if "SAVEPOINT" not in sql]


def test_ten_thousand_schedules_cost_one_look_and_start_in_batches(fleet, site):
    worker = fleet.start()
    Client().schedule("first", "job", HOURLY)
    site.now += 3600
    _, for_one = statements(worker)
    row = {key: value for key, value in vars(WorkflowSchedule.objects.get()).items() if key[0] != "_"}
    WorkflowSchedule.objects.bulk_create(WorkflowSchedule(**{**row, "name": f"s{n}"}) for n in range(10_000))
    with connection.cursor() as cursor:
        cursor.execute(f"ANALYZE {WorkflowSchedule._meta.db_table}")

    started, idle = statements(worker)
    assert (started, len(idle), worker.next_turn) == (0, 1, site.now + 1)
    site.now += 3600
    started, batch = statements(worker)
    assert started == 100
    assert len(batch) <= len(for_one) + 1  # the last runs are read
    plans = [explain(sql) for sql in idle + batch if "workflowschedule" in sql]
    assert len(plans) == 5
    assert [plan for plan in plans if re.search(r"(SCAN|Seq Scan on) \w+schedule|TEMP B-TREE", plan)] == []
