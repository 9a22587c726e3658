import pytest
from django.core import checks

from workflow_app import Client, Schedule, UnsupportedFeature

MISTAKES = [
    (Schedule("61 * * * *"), "bad minute"),
    (Schedule("* * * * * *"), "five fields"),
    (Schedule("0 0 30 2 *"), "not a cron expression"),
    (Schedule(5), "not a cron expression"),
    (Schedule(), "either a cron expression or every="),
    (Schedule("* * * * *", every="1h"), "either a cron expression or every="),
    (Schedule(every=0), "at least"),
    (Schedule(every="hourly"), "not a duration"),
    (Schedule(every="1h", catch_up="soon"), "not a duration"),
    (Schedule(every="1h", timezone="Berlin"), "not a time zone"),
    (Schedule(every="1h", timezone="Europe"), "not a time zone"),
    (Schedule(every="1h", timezone=""), "not a time zone"),
    (Schedule(every="1h", payload=object()), "not JSON"),
    (Schedule(every="1h", overlap="replace"), "overlap must be"),
    (Schedule(every="1h", run_id="x"), "run_id= is about a single run"),
    (Schedule(every="1h", retrys=1), "retrys= is not an option here"),
    (Schedule(every="1h", retries=-1), "retries must be"),
    ("30 2 * * *", "is not a Schedule"),
]


def errors():
    return [each.msg for each in checks.run_checks(tags=["workflow_app"]) if each.id == "workflow_app.E030"]


@pytest.mark.parametrize(("schedule", "words"), MISTAKES)
def test_a_mistake_is_a_check_or_an_error_that_names_the_schedule(job, schedule, words):
    with pytest.raises(ValueError, match=f"^Schedule 'mine': .*{words}"):
        Client().schedule("mine", job(), schedule)
    job(Schedule(every="1h"), schedule)
    [error] = errors()
    assert error.startswith("Schedule 'job-2': ")
    assert words in error


def test_names_are_unique_and_schedules_are_a_list(job, routes):
    job(Schedule(every="1h", name="same"), Schedule(every="2h", name="same"))
    routes.serve(lambda _: None, "other", schedules=Schedule(every="1h"))
    assert errors() == [
        "Schedule 'same': Another has this name. Give each its own name=.",
        "schedules must be a list, not Schedule.",
    ]


def test_a_class_with_two_urls_has_its_schedules_once(db, job, routes):
    routes.serve(job(Schedule(every="1h")), "again")
    assert ([each.name for each in Client().schedules()], errors()) == (["job"], [])


def test_the_client_refuses_what_it_cannot_do(db, job):
    client, view, schedule = Client(), job(Schedule(every="1h")), Schedule(every="1h")
    for call, words in [
        (lambda: client.schedule("a b", view, schedule), "not a valid name"),
        (lambda: client.schedule("job", view, schedule), "declared in the code"),
        (lambda: client.schedule("a", "nowhere", schedule), "Schedule 'a': 'nowhere' is not a workflow"),
        (lambda: client.schedule("a", "https://other.example/x", schedule), "no workflow of this project"),
        (lambda: client.unschedule("job"), "declared in the code"),
        (lambda: client.pause(schedule="gone"), "No schedule has the name 'gone'"),
        (lambda: client.pause(schedule="job", key="k"), "Give one of"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.parametrize("schedule", [Schedule(every="1h"), Schedule("* * * * *", overlap="queue")])
def test_what_qstash_lacks_is_refused_everywhere(qstash, workflows, job, schedule):
    with pytest.raises(UnsupportedFeature, match="Schedule 'mine': QStash does not support"):
        Client().schedule("mine", job(), schedule)
    job(schedule)
    assert "QStash does not support" in errors()[0]
    with pytest.raises(UnsupportedFeature):
        workflows.advance("1h")
    assert qstash.requests == []
