import pytest
import requests

from tests.support import qstash as mock_qstash
from workflow_app.host import clock
from workflow_app.models import EngineMessage, WorkflowRun
from workflow_app.records.listing import GRACE, Watchdog

from .scenes import PAYMENTS, approval, nap, quick, rationed, with_a_worker


def overdue():
    """By run id. The list's filter and a run's own page must agree."""
    watchdog = Watchdog()
    found = watchdog.examine(WorkflowRun.objects.all())
    assert set(found) == {run.run_id for run in watchdog.overdue(WorkflowRun.objects.all())}
    return found


def causes():
    return {run_id: each.cause for run_id, each in overdue().items()}


def test_a_run_is_overdue_only_once_its_delivery_is_well_past_due(site):
    sleeping = site.start(site.serve(nap))
    site.start(site.serve(approval))
    site.start(site.serve(quick))
    site.client.trigger("quick", delay="2h")

    site.now += 3600 + GRACE
    assert causes() == {}
    site.now += 1
    assert causes() == {sleeping: "no_worker"}
    assert overdue()[sleeping].lateness.total_seconds() == GRACE + 1
    site.settle()
    assert causes() == {}


def test_with_a_worker_alive_it_is_not_blamed(site):
    run_id = site.client.trigger(site.serve(quick))
    with_a_worker(site)
    site.now += 100

    assert causes() == {run_id: "undelivered"}


def test_a_busy_key_is_named_with_its_limit_and_backlog(either_site):
    site = either_site
    site.serve(rationed)
    _, held = site.start("rationed"), site.start("rationed")
    with_a_worker(site)
    site.advance(100)

    assert causes() == {held: "busy_key"}
    assert "“supplier” is busy: it allows 1 per 1h, with 0 running and 1 held back" in overdue()[held].reason


def test_an_event_that_no_worker_delivers_makes_its_run_overdue(site):
    run_id = site.start(site.serve(approval))
    site.client.notify("reviewed")
    site.now += 100

    assert causes() == {run_id: "no_worker"}


def test_a_parent_is_overdue_once_its_child_has_long_ended(site):
    child = site.serve(approval)
    parent = site.start(site.serve(lambda context: context.invoke("ask", child, run_id="child"), "parent"))
    site.advance(1000)
    assert causes() == {}

    site.client.cancel("child")
    EngineMessage.objects.all().delete()  # as on QStash, only the records can tell
    site.now += 100
    assert causes() == {parent: "no_worker"}


@pytest.fixture
def qstash(qstash, routes):
    routes.serve(lambda context: context.run("charge", list, PAYMENTS), "flow")
    return qstash


def causes_later():
    later = clock.now() + 100
    with clock.replaced(lambda: later):
        return list(causes().values())


def test_a_deduplicated_step_config_request_is_the_reason(qstash):
    qstash.reply("POST batch", [{"messageId": "msg_1", "deduplicated": True}])

    assert qstash.deliver().status_code == 200
    assert causes_later() == ["deduplicated"]


def test_a_refused_step_config_request_is_the_reason(qstash):
    qstash.reply("POST batch", {"error": "consecutive"}, 400)
    qstash.reply("GET workflows/runs", mock_qstash.history(mock_qstash.step_config(1)))

    assert qstash.deliver().status_code == 200
    assert causes_later() == ["refused"]


def test_a_run_is_overdue_although_the_broker_cannot_be_asked_why(qstash):
    qstash.deliver()
    qstash.reply("GET flowControl", requests.ConnectionError("down"), times=9)

    assert causes_later() == ["undelivered"]
