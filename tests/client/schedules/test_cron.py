from datetime import datetime
from uuid import uuid4

import pytest

from tests.management.commandline import manage
from workflow_app import Client, Schedule, UnsupportedFeature

PLAIN_FORMS = [
    ("0 9 * * Mon-Sun", "0 9 * * 0,1,2,3,4,5,6"),
    ("0 9 * * FRI-MON", "0 9 * * 0,1,5,6"),
    ("0 9 * * WED,sat-sun", "0 9 * * WED,0,6"),
    ("0 9 * * FRI-TUE/2", "0 9 * * 0,2,5"),
    ("0 9 * * 7-2", "0 9 * * 0,1,2"),
    ("0 22-02 * * *", "0 0,1,2,22,23 * * *"),
    ("50-10/7 * * * *", "4,50,57 * * * *"),
    ("0 0 30-2 NOV-FEB *", "0 0 1,2,30,31 1,2,11,12 *"),
    ("@daily", "0 0 * * *"),
    (" @Weekly ", "0 0 * * 0"),
    ("*/5 9-17 * JUL MON-FRI", "*/5 9-17 * JUL MON-FRI"),
]
BY_POSITION = ["0 9 L * *", "0 9 lw * *", "0 9 * * 5L", "0 9 * * MON#2"]


@pytest.mark.parametrize(
    ("cron", "ticks"),
    [
        ("0 9 * * Mon-Sun", "Tue09 Wed09 Thu09 Fri09 Sat09 Sun09 Mon09"),
        ("0 9 * * FRI-MON", "Fri09 Sat09 Sun09 Mon09"),
        ("0 22-2 * * FRI", "Fri00 Fri01 Fri02 Fri22 Fri23"),
        ("@weekly", "Sun00"),
        ("0 9 * * THU#2", "Thu09"),
    ],
)
def test_the_ticks_of_a_week(workflows, job, cron, ticks):
    job(Schedule(cron, timezone="UTC"))
    workflows.advance("7d")
    assert [f"{datetime.fromisoformat(run.result[:19]):%a%H}" for run in workflows.runs] == ticks.split()


@pytest.mark.parametrize(("cron", "plain"), [*PLAIN_FORMS, ("0 9 * * 5-7", "0 9 * * 0,5,6")])
def test_qstash_gets_the_plain_form(qstash, job, cron, plain):
    Client().schedule("mine", job(), Schedule(cron, timezone="UTC"))
    assert qstash.requests[-1].headers["upstash-cron"] == f"CRON_TZ=UTC {plain}"


@pytest.mark.parametrize(
    "cron", ["0 24-2 * * *", "0 22-2/0 * * *", "0 0 5-0 * *", "0 0 * * 8-1", "0 FRI-MON * * *", "@reboot"]
)
def test_what_only_looks_like_it_is_refused(job, cron):
    with pytest.raises(ValueError, match="is not a cron expression"):
        Client().schedule("mine", job(), Schedule(cron))


@pytest.mark.parametrize("cron", BY_POSITION)
def test_days_by_position_are_refused_on_qstash(qstash, job, cron):
    with pytest.raises(UnsupportedFeature, match="Schedule 'mine': QStash does not support L and #"):
        Client().schedule("mine", job(), Schedule(cron))
    assert qstash.requests == []


@pytest.mark.parametrize("schedule", [Schedule("0 9 L * *"), Schedule(every="1h")])
def test_a_sync_refuses_what_was_made_under_the_engine(qstash, job, settings, schedule):
    hosted = settings.WORKFLOW
    settings.WORKFLOW = {**hosted, "BROKER": "embedded"}
    Client().schedule("mine", job(), schedule)
    settings.WORKFLOW = hosted
    qstash.reply("GET schedules", [])

    assert "Schedule 'mine': QStash does not support" in manage("workflow_schedules", "--sync").err
    assert qstash.calls == ["GET schedules"]


@pytest.mark.parametrize("name", [7, uuid4()], ids=["integer", "uuid"])
def test_a_name_may_be_an_integer_or_a_uuid(db, job, name):
    client = Client()
    client.schedule(name, job(Schedule("@daily", name=8)), Schedule("@daily"))
    client.pause(schedule=name)
    assert {each.name: each.paused for each in client.schedules()} == {str(name): True, "8": False}
    assert client.unschedule(name)
