"""Callers that race for a debounce key, a unique id or an event's key, beside a real worker."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import transaction

from tests.support.processes import Deployment, default_database, eventually
from workflow_app import Client, Debounce, Exclusive

from . import racing
from .project.workflows import Quick
from .runs import on_postgresql, query, sessions_waiting_for_a_lock

pytestmark = on_postgresql


@pytest.fixture(scope="module", autouse=True)
def worker(deploy, database):
    with deploy(), Deployment(database, racing.__name__) as deployment:
        yield deployment.worker()


@pytest.fixture
def race(database):
    """The second function is called, in another connection, while the first one's transaction is open."""

    def race(first, second, commits=True):
        def rival():
            with default_database(database):
                return second()

        with ThreadPoolExecutor(1) as thread:
            with transaction.atomic():
                query("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                one = first()
                other = thread.submit(rival)
                eventually(sessions_waiting_for_a_lock)
                transaction.set_rollback(not commits)
            return one, other.result()

    return race


@pytest.mark.parametrize("commits", [True, False])
def test_two_first_triggers_of_a_debounce_key_make_one_run(race, commits):
    debounce = Debounce(f"key-{commits}", "1h")
    first, second = race(*(lambda n=n: Quick.trigger(n, debounce=debounce) for n in (1, 2)), commits)

    assert (first == second, second.created) == (commits, not commits)
    assert next(Client().logs(second)).payload == 2


@pytest.mark.parametrize("commits", [True, False])
def test_two_triggers_of_a_unique_id_make_one_run(race, commits):
    def trigger():
        return Quick.trigger({}, run_id=f"unique-{commits}", unique_for="1h")

    assert race(trigger, trigger, commits)[1].created is not commits
    assert len(list(Client().logs(f"unique-{commits}"))) == 1


@pytest.mark.parametrize("kind", ["debounce", "queue", "skip", "replace"])
def test_two_transactions_that_take_two_keys_in_either_order_both_commit(database, kind):
    both_have_one = threading.Barrier(2)

    def trigger(key):
        key = f"{kind}-{key}"
        if kind == "debounce":
            return Quick.trigger({}, debounce=Debounce(key, "2s"))
        return Quick.trigger({}, exclusive=Exclusive(key, kind), delay="2s")

    def request(keys):
        with default_database(database), transaction.atomic():
            first = trigger(keys[0])
            both_have_one.wait(30)
            second = trigger(keys[1])
            both_have_one.wait(30)
        return first, second

    with ThreadPoolExecutor(2) as threads:
        (a, late_b), (b, late_a) = threads.map(request, ["ab", "ba"])

    eventually(lambda: all(Client().status(each).state == "succeeded" for each in (late_a, late_b)))
    is_taken_in = [Client().status(late).run_id == first for late, first in ((late_a, a), (late_b, b))]
    assert is_taken_in == [kind in ("debounce", "skip")] * 2


def test_a_run_that_queues_in_an_open_transaction_gets_the_key_of_one_that_ends_meanwhile():
    holder = racing.Waits.trigger(exclusive=Exclusive("handed on"), run_timeout="1s")
    with transaction.atomic():
        query("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        waiter = Quick.trigger({}, exclusive=Exclusive("handed on"))
        eventually(lambda: Client().status(holder).has_ended)

    eventually(lambda: Client().status(waiter).state == "succeeded")


def test_two_events_with_one_key_count_once_before_their_run_exists(race):
    def notify():
        return Client().notify("news", run_id="to-come", idempotency_key="once").outcome

    assert race(notify, notify) == ("kept", "duplicate")


def test_a_caller_whose_snapshot_misses_a_whole_run_cannot_take_its_unique_id(database, worker):
    def trigger():
        return Quick.trigger({}, run_id="snapshot", unique_for="1h")

    def whole_run():
        with default_database(database):
            return Client().result(trigger(), timeout=60)

    def late_caller():
        query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        query("SELECT 1")
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(whole_run).result() == worker.pid
        return trigger()

    assert transaction.atomic(late_caller)().created is False


def test_a_debounced_run_waits_for_the_commit_of_its_last_payload(database, worker):
    debounce = Debounce("edited", 1)

    def others_run():
        with default_database(database):
            return Client().result(Quick.trigger({}, delay=1.1), timeout=60)

    with ThreadPoolExecutor(1) as thread:
        first = Quick.trigger({"edit": 1}, debounce=debounce)
        with transaction.atomic():
            query("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            last = Quick.trigger({"edit": 2}, debounce=debounce)
            assert thread.submit(others_run).result() == worker.pid
            assert Client().status(last).state == "queued"

    assert Client().result(last, timeout=60) == Client().result(first, timeout=60) == worker.pid
    assert next(Client().logs(last)).payload == {"edit": 2}
