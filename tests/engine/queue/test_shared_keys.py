"""Workers that share a key: each gets at its slots, and none can deadlock another."""

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from workflow_app import FlowControl
from workflow_app.engine.queue.limits import KEEP_EVERY, KEEP_FOR
from workflow_app.engine.worker.delivery import carry
from workflow_app.views import deliver

ONE_AT_A_TIME = FlowControl("shared", parallelism=1)


@pytest.mark.parametrize("limit", [ONE_AT_A_TIME, FlowControl("shared", rate=1, period=1)], ids=str)
def test_a_backlog_in_one_queue_does_not_keep_a_key_from_the_others(site, note, order, worker, limit):
    queues = ["a", "b", "c"]
    workers = [worker(queues=[queue], announces=True) for queue in queues]
    for queue, each in zip(queues, workers, strict=True):
        site.client.trigger_many(note, [queue] * 20, queue=queue, flow_control=limit)
        each.claim()

    for _ in range(12):
        site.now += 1
        for each in workers:
            each.claim(each.claims)
        assert sum(len(each.claims) for each in workers) <= 1

    assert set(order) == set(queues)


def test_a_slot_is_kept_only_briefly_for_a_worker_that_does_not_come(site, note, order, worker):
    busy = worker()
    worker(queues=["gpu"], announces=True).claim()
    site.client.trigger_many(note, ["usual"] * 3, flow_control=ONE_AT_A_TIME)
    busy.claim()
    site.client.trigger(note, "rendered", queue="gpu", flow_control=ONE_AT_A_TIME)
    busy.claim()

    assert busy.claim(busy.claims) == []
    site.now += KEEP_FOR / 2  # its records are written by now
    busy.claim()
    assert busy.dispatcher.next_due({"steps": 1}) == pytest.approx(site.now + KEEP_FOR / 2, abs=0.01)

    site.now += KEEP_EVERY / 2
    busy.work()
    assert order == ["usual"] * 3


def test_a_worker_that_gives_a_lease_back_locks_its_keys_in_order(site, note, worker):
    for key in "az":
        site.client.trigger(note, key, flow_control=FlowControl(key, parallelism=1))
    dispatcher = worker().dispatcher
    done, unknown = dispatcher.dispatch([], {"steps": 2}).claims
    dispatcher.claims.remove(unknown)  # as if the reply to the commit had been lost
    dispatcher.leases.renew_at_once()
    delivered = carry(done, deliver)

    with CaptureQueriesContext(connection) as queries:
        dispatcher.dispatch([delivered], {})

    locks = re.findall(
        r"WHERE key (?:IN |= ANY)[^']*'([^']*)'\)+ ORDER BY key", ";".join(each["sql"] for each in queries)
    )
    assert [re.findall(r"\w+", keys) for keys in locks] == [["a", "z"]]
