import pytest
from django.db import transaction

from tests.management.commandline import manage
from tests.support.qstash import BASE_URL, upstash
from workflow_app import BrokerError, Client, Schedule
from workflow_app.host import clock

from .conftest import START

HOURLY = Schedule("0 * * * *", timezone="Europe/Berlin", payload={"n": 1}, retries=7)
CREATE = f"POST schedules/{BASE_URL}/flows/job/"


@pytest.fixture
def tick(qstash):
    """Delivers the tick of the schedule that was sent last, so many minutes after 12:00."""

    def tick(message_id, minutes):
        sent = [request for request in qstash.requests if "upstash-cron" in request.headers][-1]
        prefix = "upstash-forward-"
        headers = {
            name.removeprefix(prefix): v for name, v in sent.headers.items() if name.startswith(prefix)
        }
        headers |= upstash(message_id=message_id, schedule_id=sent.headers["upstash-schedule-id"])
        with clock.replaced(lambda: START.timestamp() - 30 + 60 * minutes):
            return qstash.post("/flows/job/", sent.body, headers)

    return tick


def sync(qstash, *ids):
    qstash.requests.clear()
    qstash.reply("GET schedules", [{"scheduleId": each} for each in ids])
    done = manage("workflow_schedules", "--sync")
    assert done.status == 0, done
    return [request.headers["upstash-schedule-id"] for request in qstash.requests if request.method == "POST"]


def started(qstash):
    return [message.headers["upstash-workflow-runid"][-7:-3] for message in qstash.messages]


def test_sync_sends_the_declared_schedules(qstash, job):
    job(HOURLY)
    assert "workflow_schedules --sync”: job" in manage("workflow_schedules").err
    sync(qstash)
    assert qstash.calls == ["GET schedules", CREATE]
    sent = qstash.requests[1]
    assert (sent.headers["upstash-cron"], sent.json) == ("CRON_TZ=Europe/Berlin 0 * * * *", {"n": 1})
    assert manage("workflow_schedules").err == ""


def test_sync_removes_only_what_this_projects_code_has_dropped(qstash, job, settings):
    view, ours = job(HOURLY), settings.WORKFLOW
    settings.WORKFLOW = {**ours, "BASE_URL": "https://staging.example"}
    [theirs] = sync(qstash)
    settings.WORKFLOW = ours
    [dropped] = sync(qstash, theirs)
    Client().schedule("made", view, HOURLY)
    made = qstash.requests[-1].headers["upstash-schedule-id"]
    job()
    sync(qstash, "scd_by_hand", theirs, dropped, made)
    assert qstash.calls == ["GET schedules", f"DELETE schedules/{dropped}"]
    assert [each.name for each in Client().schedules()] == ["made"]
    assert sync(qstash) == [made]


def test_sync_changes_nothing_while_a_schedule_has_a_mistake(qstash, job):
    job(Schedule("nightly"))
    done = manage("workflow_schedules", "--sync")
    assert (done.status, "Schedule 'job'" in done.err, qstash.calls) == (1, True, [])


def test_a_tick_starts_a_run_with_its_options_and_its_moment(qstash, job, tick):
    job(HOURLY)
    sync(qstash)
    assert tick("msg_1", 59.9).status_code == 200  # this host's clock is a little behind
    [start] = qstash.messages
    assert (start.json, start.headers["upstash-retries"], started(qstash)) == ({"n": 1}, "7", ["1300"])
    assert Client().schedules()[0].last_run_id == start.headers["upstash-workflow-runid"]
    name = "workflow-app-scheduled-for"
    qstash.deliver(path="/flows/job/", headers={name: start.headers[f"upstash-forward-{name}"]})
    assert "2030-01-07T14:00:00+01:00" in qstash.messages[-1].json["out"]


def test_a_tick_that_comes_again_starts_no_second_run_however_late(qstash, job, tick):
    job(Schedule("0 * * * *", overlap="allow"))
    sync(qstash)
    for message_id, minutes in [("a", 60), ("a", 61), ("a", 125), ("b", 126), ("twin", 127), ("a", 200)]:
        assert tick(message_id, minutes).status_code == 200
    assert started(qstash) == ["1300", "1400"]


def test_a_tick_whose_start_fails_is_retried_as_the_same_tick(qstash, job, tick):
    job(HOURLY)
    sync(qstash)
    qstash.reply("POST batch", status=500, times=4)
    assert [tick("a", 60).status_code, tick("a", 130).status_code] == [500, 200]
    assert set(started(qstash)) == {"1300"}


def test_a_tick_is_skipped_while_the_last_run_is_live(qstash, job, tick):
    job(HOURLY)
    sync(qstash)
    qstash.reply(
        "GET workflows/runs/wfr_job-20300107T130000Z", [{"messageId": "m", "body": "", "callType": "step"}]
    )
    qstash.reply("GET workflows/runs/wfr_job-20300107T130000Z", status=404)
    for hour in (1, 2, 3):
        tick(f"msg_{hour}", 60 * hour)
    assert started(qstash) == ["1300", "1500"]


def test_a_schedule_is_made_paused_and_removed_at_qstash(qstash, job, tick):
    client = Client()
    client.schedule("mine", job(), HOURLY)
    path = f"schedules/{qstash.requests[0].headers['upstash-schedule-id']}"
    client.pause(schedule="mine")
    client.schedule("mine", "job", HOURLY)
    assert (client.schedules()[0].paused, tick("a", 60).status_code) == (True, 200)
    client.unpause(schedule="mine")
    client.unschedule("mine")
    assert tick("b", 120).status_code == 200
    pause = f"PATCH {path}/pause"
    assert qstash.calls == [CREATE, pause, CREATE, pause, f"PATCH {path}/resume", f"DELETE {path}"]


def test_a_refusal_or_a_rollback_leaves_no_schedule(qstash, job):
    qstash.reply("POST schedules", {"error": "quota maxSchedules exceeded"}, 412)
    with pytest.raises(BrokerError, match=r"Schedule 'mine': .*maxSchedules"):
        Client().schedule("mine", job(), HOURLY)
    with transaction.atomic():
        Client().schedule("mine", "job", HOURLY)
        transaction.set_rollback(True)
    assert (Client().schedules(), qstash.calls) == ([], [CREATE])
