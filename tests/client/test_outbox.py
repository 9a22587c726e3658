"""On QStash, a trigger or an event that has committed is not lost."""

from contextlib import contextmanager

import pytest
import requests
from django.db import connection, transaction

from tests.management.commandline import manage
from workflow_app import BrokerError, Client, FlowControl
from workflow_app.client import sending
from workflow_app.host import clock
from workflow_app.models import OutboxItem

pytestmark = pytest.mark.django_db(transaction=True)

URL = "https://other.example/checkout/"


@contextmanager
def dying_at_the_commit():
    with transaction.atomic():
        yield
        connection.run_on_commit.clear()


def later(seconds):
    moment = clock.now() + seconds
    return clock.replaced(lambda: moment)


def send_both():
    limits = FlowControl("shop", rate=2, period="1m")
    options = {"headers": {"x-tenant": "1"}, "label": "a", "delay": 0, "retries": 0, "flow_control": limits}
    Client().trigger(URL, {"name": "Zoë"}, run_id="order-7", **options)
    Client().notify("paid", [1], run_id="order-7")


@pytest.mark.parametrize("commits", [True, False])
def test_nothing_is_left_after_a_send_or_a_rollback(qstash, commits):
    with transaction.atomic():
        send_both()
        transaction.set_rollback(not commits)

    assert (len(qstash.requests), OutboxItem.objects.count()) == (2 * commits, 0)


def test_a_worker_sends_once_exactly_what_a_process_that_died_would_have(qstash):
    send_both()
    direct = qstash.requests[:]
    with dying_at_the_commit():
        send_both()
    assert qstash.requests == direct

    assert [manage("workflow_worker", "--burst").status for _ in range(2)] == [0, 0]

    assert qstash.requests == direct * 2


def test_a_failed_send_says_that_it_will_be_tried_again_and_is_with_all_after_it(qstash):
    qstash.reply("POST", requests.ConnectionError("refused"), times=4)
    with pytest.raises(BrokerError, match=r"wfr_order-7.*will be tried again"), transaction.atomic():
        send_both()
    qstash.requests.clear()

    assert manage("workflow_worker", "--burst").status == 0

    assert qstash.calls == ["POST batch", "POST notify/wfr_order-7/paid"]


def started(qstash):
    return [message.headers["upstash-workflow-runid"] for message in qstash.messages]


def test_of_a_batch_only_what_qstash_refused_is_sent_again(qstash):
    replies = [{"messageId": "a"}, {"error": "ratelimit"}, {"messageId": "c", "deduplicated": True}]
    qstash.reply("POST batch", replies)
    with pytest.raises(BrokerError) as raised, transaction.atomic():
        Client().trigger_many(URL, range(3), run_ids=["a", "b", "c"])

    assert manage("workflow_worker", "--burst").status == 0

    assert started(qstash) == ["wfr_a", "wfr_b", "wfr_c", "wfr_b"]
    assert "may not have started: wfr_b. The others have." in str(raised.value)
    assert raised.value.status == 429


def test_an_error_in_the_callers_progress_function_sends_nothing_again(qstash):
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        Client().trigger_many(URL, range(2), run_ids=["a", "b"], progress=lambda count: count / 0)

    assert manage("workflow_worker", "--burst").status == 0

    assert started(qstash) == ["wfr_a", "wfr_b"]


def test_a_worker_leaves_alone_what_its_caller_is_sending(qstash, monkeypatch):
    def answer(messages):
        assert sending.send_left(also_early=True)
        return [{"messageId": "msg"}]

    monkeypatch.setattr("tests.support.qstash._usual_reply", answer)
    with transaction.atomic():
        Client().trigger(URL)

    assert qstash.calls == ["POST batch"]


def test_a_refused_item_holds_up_no_other_backs_off_and_is_kept_until_it_is_pruned(qstash):
    with dying_at_the_commit():
        send_both()
    qstash.reply("POST batch", {"error": "invalid destination"}, 400, times=9)

    with later(100):
        assert manage("workflow_worker", "--burst").status == 1
    with later(150):
        assert sending.send_left()
    assert qstash.calls == ["POST batch", "POST notify/wfr_order-7/paid"]

    with later(8 * 86400):
        assert not sending.send_left()
        assert manage("prune_workflows", "--older-than", "7d").status == 0
        assert manage("prune_workflows", "--older-than", "9d", "--include-resumable").status == 0
        assert OutboxItem.objects.exists()
        assert manage("prune_workflows", "--older-than", "7d", "--include-resumable").status == 0
    assert not OutboxItem.objects.exists()


def test_overdue_names_what_is_stuck_and_why(qstash):
    qstash.reply("POST batch", {"error": "invalid token"}, 401)
    with pytest.raises(BrokerError), transaction.atomic():
        send_both()
    assert manage("workflow_runs", "--overdue").status == 0

    with later(61):
        status, _, err = manage("workflow_runs", "--overdue")

    assert status == 1
    assert "The start of run wfr_order-7 is in the outbox" in err
    assert "invalid token" in err
    assert "Event 'paid' for run wfr_order-7 is in the outbox" in err


def test_a_worker_on_qstash_refuses_the_engines_flags(qstash):
    status, _, err = manage("workflow_worker", "--probe")
    assert (status, "only sends the outbox" in err) == (1, True)
