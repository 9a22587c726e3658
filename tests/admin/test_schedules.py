from datetime import datetime, timezone

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission

from tests.records.scenes import serve_fragile, with_a_worker
from workflow_app import Client, Schedule
from workflow_app.models import EngineWorker

from .conftest import Page

URL = "/admin/workflow_app/workflowschedule/"


def press(operator, action, name="nightly-report"):
    return Page(operator.client.post(URL, {"action": action, "name": name}, follow=True))


def test_it_says_when_each_ticks_and_how_its_last_run_went(operator, workflows):
    workflows.now = datetime(2020, 1, 7, 12, tzinfo=timezone.utc)
    workflows.advance("1d")
    page = Page(operator.client.get(URL))
    for words in (
        "At 02:30 every day",
        "in 13 h 30 min",
        "Thu, Jan 9, 2020, 02:30 CET",
        "10 h 30 min ago succeeded",
    ):
        assert words in page.text("tbody")
    assert operator.url("change", workflows.runs[0].id) in page.links


def test_it_says_why_no_schedule_ticks(site, operator):
    def text():
        return Page(operator.client.get(URL)).text()

    assert "No worker is alive, so no schedule ticks." in text()
    with_a_worker(site)
    assert "no schedule ticks" not in text()
    EngineWorker.objects.update(queues="")
    assert "Every worker is shutting down, so no schedule ticks." in text()


def test_its_buttons_pause_unpause_and_run(operator, workflows):
    assert "paused" in press(operator, "pause").text("tbody")
    assert "Unpause" not in press(operator, "unpause").text("tbody")
    assert press(operator, "run").text("#changes").startswith(f"Started run {workflows.runs[0].id} of")
    assert "No schedule has the name 'gone'" in press(operator, "run", "gone").text("#container")
    assert "is not a valid name" in press(operator, "pause", "<b>").text("#container")
    assert LogEntry.objects.count() == 3
    found = operator.client.get(LogEntry.objects.first().get_admin_url(), follow=True)
    assert "nightly-report" in Page(found).text("tbody")


@pytest.mark.parametrize(
    ("names", "statuses"),
    [
        ([], (403, 403, 403)),
        (["view"], (200, 403, 403)),
        (["view", "pause"], (200, 302, 403)),
        (["view", "run"], (200, 403, 302)),
    ],
)
def test_seeing_and_steering_have_permissions_of_their_own(staff, names, statuses):
    operator = staff("view", "cancel")
    operator.user.user_permissions.add(
        *(Permission.objects.get(codename=f"{n}_workflowschedule") for n in names)
    )
    page = operator.client.get(URL)
    pressed = [
        operator.client.post(URL, {"action": each, "name": "nightly-report"}) for each in ("pause", "run")
    ]
    assert tuple(each.status_code for each in (page, *pressed)) == statuses
    [schedule] = Client().schedules()
    assert ('value="pause"' in page.text) == schedule.paused == ("pause" in names)
    assert ("Run now" in page.text) == bool(schedule.last_run_id) == ("run" in names)


def test_many_schedules_are_paged_and_searched(operator, django_assert_max_num_queries):
    for number in range(60):
        Client().schedule(f"customer-{number:02}", "restock", Schedule(every="1h"))
    with django_assert_max_num_queries(10):
        assert "1 to 50 of 61" in Page(operator.client.get(URL)).text()
    assert "51 to 60 of 60" in Page(operator.client.get(URL, {"q": "CUST", "page": 2})).text()
    assert "No schedule has that" in Page(operator.client.get(URL, {"q": "\0"})).text()


def test_run_now_starts_one_run_for_each_look_at_the_page(operator, workflows):
    page = operator.follow(URL)
    data = {"action": "run", "name": "nightly-report"}

    first, again = (operator.send(page, **data) for _ in range(2))

    assert (len(list(Client().logs())), "did nothing more" in again.text()) == (1, True)
    operator.send(first, **data)
    assert len(list(Client().logs())) == 2


def test_a_last_run_that_was_resumed_shows_as_it_has_gone_on(site, operator):
    site.client.schedule("fragile", serve_fragile(site)[0], Schedule("0 3 * * *"))
    press(operator, "run", "fragile")
    site.settle()
    assert "ago failed" in operator.follow(f"{URL}?q=fragile").text("tbody")

    site.client.resume(next(site.client.failed()).run_id)
    site.settle()

    assert "ago succeeded" in operator.follow(f"{URL}?q=fragile").text("tbody")
