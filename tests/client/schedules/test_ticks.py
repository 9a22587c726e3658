"""When runs start, as the test kit shows it."""

from datetime import datetime, timedelta, timezone

import pytest
from django.db import transaction

from tests.management.commandline import manage
from workflow_app import Client, FlowControl, NonRetryableError, Schedule, WorkflowError
from workflow_app.protocol.schedules import Ticks

from .conftest import START


def ticks(workflows):
    return [run.result for run in workflows.runs]


def times(workflows):
    return [run.id[-7:-3] for run in workflows.runs]


def test_a_week_has_a_run_for_each_tick(workflows, job):
    job(Schedule("30 2 * * *", timezone="Europe/Berlin", payload={"dry": False}))
    workflows.advance("7d")
    assert ticks(workflows) == [f"2030-01-{day:02}T02:30:00+01:00" for day in range(8, 15)]
    assert (workflows.runs[0].id, workflows.runs[0].payload) == ("wfr_job-20300108T013000Z", {"dry": False})
    assert workflows.now == START + timedelta(days=7)


def test_the_zone_is_the_projects_by_default(workflows, job, settings):
    settings.TIME_ZONE = "Asia/Kolkata"
    job(Schedule("0 9 * * *"))
    workflows.advance("1d")
    assert ticks(workflows) == ["2030-01-08T09:00:00+05:30"]


@pytest.mark.parametrize(
    ("day", "expected"),
    [
        ((3, 30), ["03-31T03:00:00+02:00", "04-01T02:30:00+02:00"]),
        ((10, 26), ["10-27T02:30:00+02:00", "10-28T02:30:00+01:00"]),
    ],
)
def test_a_nightly_job_runs_once_when_the_clocks_change(workflows, job, day, expected):
    job(Schedule("30 2 * * *", timezone="Europe/Berlin"))
    workflows.now = datetime(2030, *day, 12, tzinfo=timezone.utc)
    workflows.advance("2d")
    assert [tick[5:] for tick in ticks(workflows)] == expected


@pytest.mark.parametrize("cron", ["30 2 * * *", "0,30 2,3 * * *", "*/30 * * * *", "15 * * * *"])
@pytest.mark.parametrize("day", [(3, 31), (10, 27)])
def test_any_moment_around_a_clock_change_lies_between_the_same_two_ticks(cron, day):
    rule, midnight = Ticks(cron, None, "Europe/Berlin"), datetime(2030, *day, tzinfo=timezone.utc).timestamp()
    moments = [rule.after(midnight - 2 * 86400)]
    while moments[-1] < midnight + 86400:
        moments.append(rule.after(moments[-1]))
    for moment in range(int(midnight) - 3600, int(midnight) + 4 * 3600, 300):
        assert rule.latest(moment) == max(tick for tick in moments if tick <= moment)
        assert rule.after(moment) == min(tick for tick in moments if tick > moment)


def test_an_interval_ticks_at_its_multiples_up_to_the_end(workflows, job):
    job(Schedule(every="20m"))
    workflows.advance("59m30s")
    assert times(workflows) == ["1220", "1240", "1300"]


def test_fractions_of_a_second_lose_no_tick(workflows, job):
    job(Schedule(every=0.3))
    workflows.advance(3)
    assert len({run.id for run in workflows.runs}) == 10


def test_only_advance_ticks(workflows, job):
    view = job(Schedule(every="1h"))
    assert workflows.run(view, {"sleep": "3h"}).result is None
    workflows.advance("3h", ticks=False)
    assert len(workflows.runs) == 1


def test_a_run_has_the_schedules_options_over_the_workflows(workflows, routes):
    def job(context):
        seen = [context.labels, context.headers["x-a"], context.retries, context.retry_delay]
        return [*context.run("look", lambda: seen), context.flow_control.key, sorted(context.headers)]

    routes.serve(job, retries=7, retry_delay="5")
    options = {"label": "n", "headers": {"X-A": "b"}, "retries": 0, "flow_control": FlowControl("k", 1)}
    Client().schedule("one", "job", Schedule(every="1h", delay=timedelta(minutes=5), **options))
    workflows.advance("1h")
    assert workflows.runs[0].state == "queued"
    workflows.advance("5m")
    assert workflows.runs[0].result == [["n"], "b", 0, "5", "k", ["content-type", "x-a"]]


def test_a_run_timeout_frees_the_schedule_from_a_run_that_hangs(workflows, job):
    Client().schedule("job", job(), Schedule(every="1h", payload={"sleep": "9d"}, run_timeout="30m"))
    with pytest.raises(WorkflowError, match="run_timeout"):
        workflows.advance("2h")
    workflows.advance("30m")
    assert [run.state for run in workflows.runs] == ["failed", "sleeping"]


@pytest.fixture(params=["declared", "made"])
def hourly(request, job):
    def hourly(**arguments):
        schedule = Schedule("0 * * * *", **arguments)
        job(schedule) if request.param == "declared" else Client().schedule("job", job(), schedule)

    return hourly


@pytest.mark.parametrize(
    ("overlap", "expected"), [("skip", ["1300", "1600"]), ("allow", ["1300", "1400", "1500", "1600"])]
)
def test_a_tick_during_the_last_run(workflows, hourly, overlap, expected):
    hourly(overlap=overlap, payload={"sleep": "150m"})
    workflows.advance("4h")
    assert times(workflows) == expected


def test_queued_ticks_start_in_order_as_each_run_ends(workflows, hourly, routes):
    hourly(overlap="queue", payload={"sleep": "150m"})
    workflows.advance("3h29m")
    assert (times(workflows), Client().schedules()[0].waiting) == (["1300"], 2)
    workflows.advance("30s")
    assert times(workflows) == ["1300", "1400"]
    Client().cancel(workflows.runs[1].id)
    workflows.advance()
    assert [run.state for run in workflows.runs] == ["succeeded", "canceled", "sleeping"]


def test_a_resumed_run_keeps_its_tick_and_counts_as_the_last(workflows, routes):
    def job(context):
        context.run("try", lambda: None)
        context.sleep("pause", "90m")
        return context.scheduled_for

    routes.serve(job, schedules=[Schedule("0 * * * *")])
    workflows.stub("try", raises=NonRetryableError("no"), times=1)
    with pytest.raises(NonRetryableError):
        workflows.advance("1h")
    resumed = workflows.get(Client().resume(workflows.runs[0].id))
    workflows.advance("100m")
    assert (len(workflows.runs), resumed.result) == (2, "2030-01-07T13:00:00Z")


def test_a_scheduled_run_can_be_replayed_and_exported(workflows, routes, tmp_path):
    routes.serve(
        lambda context: context.run(f"bill {context.scheduled_for:%H}", list),
        "job",
        schedules=[Schedule(every="1h")],
    )
    workflows.advance("1h")
    (tmp_path / "run.json").write_text(manage("export_workflow_run", workflows.runs[0].id).out)
    done = manage("replay_delivery", "--file", tmp_path / "run.json")
    assert (done.status, "bill 13" in done.out) == (0, True), done


@pytest.mark.parametrize(("catch_up", "expected"), [("1h", ["1700"]), ("10m", []), (0, [])])
def test_after_an_outage_only_the_newest_tick_runs_if_it_is_young(workflows, hourly, catch_up, expected):
    hourly(catch_up=catch_up)
    workflows.advance()
    workflows.now += timedelta(hours=5, minutes=20)
    workflows.advance("1h")
    assert times(workflows) == [*expected, "1800"]


def test_the_newest_missed_tick_runs_however_late(workflows, job):
    job(Schedule("0 0 1 * *", timezone="UTC"))
    workflows.advance()
    workflows.now += timedelta(days=40)
    workflows.advance()
    assert ticks(workflows) == ["2030-02-01T00:00:00Z"]
    assert Client().schedules()[0].dropped_at is None


@pytest.mark.parametrize(
    ("options", "outage", "pauses", "hour", "cause"),
    [
        ({}, 3.5, False, 14, "a later tick was due"),
        ({"catch_up": "10m"}, 3.5, False, 15, "older than catch_up"),
        ({"payload": {"sleep": "1d"}}, 0, False, 14, "last run was still live"),
        ({}, 0, True, 14, "was paused"),
    ],
)
def test_a_dropped_tick_is_logged_and_shown(
    workflows, hourly, caplog, admin_client, options, outage, pauses, hour, cause
):
    hourly(**options)
    workflows.advance()
    if pauses:
        Client().pause(schedule="job")
    workflows.now += timedelta(hours=outage)
    workflows.advance(0 if outage else "2h")
    if pauses:
        Client().unpause(schedule="job")

    [status] = Client().schedules()
    assert (status.dropped_at.hour, cause in status.dropped_because) == (hour, True)
    assert any(f"{hour}:00:00" in line and cause in line for line in caplog.messages)
    assert (
        f"{hour}:00:00 UTC was dropped, since {status.dropped_because}." in manage("workflow_schedules").out
    )
    assert cause in admin_client.get("/admin/workflow_app/workflowschedule/").content.decode()


def test_paused_ticks_are_dropped(workflows, hourly):
    hourly()
    Client().pause(schedule="job")
    workflows.advance("150m")
    assert [(each.paused, each.next_at) for each in Client().schedules()] == [(True, None)]
    Client().unpause(schedule="job")
    workflows.advance("1h")
    assert times(workflows) == ["1500"]


def test_a_changed_schedule_does_not_run_for_the_past_and_an_unchanged_one_catches_up(workflows, hourly):
    hourly()
    workflows.advance()
    workflows.now += timedelta(minutes=70)
    hourly()
    workflows.advance()
    workflows.now += timedelta(minutes=60)
    hourly(payload={"new": True})
    workflows.advance("1h")
    assert times(workflows) == ["1300", "1500"]


def test_a_schedule_is_listed_replaced_and_removed(workflows, job):
    client, view = Client(), job()
    client.schedule("customer-7", view, Schedule(every="1d"))
    client.schedule("customer-7", view, Schedule("0 * * * *", payload={"name": "Zoë \0"}))
    workflows.advance("1h")
    [listed] = client.schedules()
    one = START.replace(hour=13, second=0)
    assert (listed.name, listed.workflow, listed.payload) == ("customer-7", "job", {"name": "Zoë \0"})
    assert (listed.last_at, listed.next_at) == (one, one + timedelta(hours=1))
    assert (listed.last_run_id, listed.paused) == (workflows.runs[0].id, False)
    assert [client.unschedule("customer-7"), client.unschedule("customer-7")] == [True, False]
    workflows.advance("1d")
    assert (len(workflows.runs), client.schedules()) == (1, [])


def test_a_schedule_is_made_in_the_callers_transaction(workflows, job):
    with transaction.atomic():
        Client().schedule("undone", job(), Schedule(every="1h"))
        transaction.set_rollback(True)
    assert Client().schedules() == []


def test_a_schedule_that_a_step_makes_ticks_in_the_same_advance(workflows, job, routes):
    def subscribe(context):
        context.sleep("trial", "90m")
        context.run("bill", lambda: Client().schedule("bills", "job", Schedule(every="1h")))

    job()
    workflows.start(routes.serve(subscribe))
    workflows.advance("3h")
    assert times(workflows)[1:] == ["1400", "1500"]
