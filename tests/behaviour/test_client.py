from datetime import datetime, timezone

import pytest
from django.db import transaction

from workflow_app import NonRetryableError

from .helpers import Work, one_step


@pytest.fixture
def echo(site):
    """Returns its payload, unless that is "fail"."""

    @site.serve
    def echo(context):
        if context.run("echo", lambda: context.request_payload) == "fail":
            raise NonRetryableError("as asked")
        return context.request_payload

    return echo


def ids(runs):
    return [run.run_id for run in runs]


@pytest.mark.parametrize("given", ["order-7", "wfr_order-7"])
def test_a_run_id_gets_its_prefix_once_and_is_read_with_or_without_it(site, echo, given):
    assert echo.trigger(run_id=given) == "wfr_order-7"
    assert site.log("order-7") == site.log("wfr_order-7")


def test_a_live_runs_id_starts_no_second_run_and_an_ended_ones_does(site, echo):
    for payload in ("first", "ignored"):
        site.client.trigger(echo, payload, run_id="order-7")
    site.settle()
    site.advance(601)
    site.run(echo, "second", run_id="order-7")

    newer, older = site.client.logs("order-7")

    assert (newer.result, older.result) == ("second", "first")
    assert newer.created_at > older.created_at


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"run_id": "order:7"}, "not a valid run id"),
        ({"run_id": ""}, "not a valid run id"),
        ({"label": "two words"}, "not a valid label"),
        ({"label": "a,b"}, "not a valid label"),
        ({"headers": {"X-Note": "a\nb"}}, "one line"),
        ({"headers": {"Upstash-Workflow-Is-Failure": "true"}}, "belongs to the protocol"),
        ({"retries": -1}, "retries must be"),
        ({"retry_delay": "5 seconds"}, "not a valid retry delay"),
        ({"flow_control": {"key": "k"}}, "must be a FlowControl"),
        ({"delay": "soon"}, "not a duration"),
        ({"not_before": datetime(2030, 1, 1)}, "no time zone"),
        ({"payload": {1, 2}}, "The payload is not JSON"),
    ],
)
def test_a_bad_trigger_is_refused_at_the_call(site, echo, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        echo.trigger(**options)
    assert list(site.client.logs()) == []


def test_trigger_many_returns_ids_in_the_payloads_order(site, echo):
    run_ids = site.client.trigger_many(echo, (n for n in range(3)), label="bulk")

    assert [(site.finish(each).result, site.log(each).labels) for each in run_ids] == [
        (n, ["bulk"]) for n in range(3)
    ]
    assert site.client.trigger_many(echo, []) == []


def test_trigger_many_reports_its_progress(site, echo):
    batches = []

    site.client.trigger_many(echo, range(205), progress=batches.append)

    assert batches == [100, 100, 5]


@pytest.mark.parametrize(
    ("payloads", "options", "complaint"),
    [
        ([*range(150), object()], {}, "not JSON"),
        ([1, 2], {"run_ids": ["a"]}, "2 payloads, but 1 run ids"),
        ({"order": 7}, {}, "a list of payloads, not dict"),
        ("order", {}, "a list of payloads, not str"),
    ],
)
def test_one_fault_in_trigger_many_starts_no_run(site, echo, payloads, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        site.client.trigger_many(echo, payloads, **options)
    assert list(site.client.logs()) == []


@pytest.mark.parametrize("page_size", [None, 1, 4, 12])
@pytest.mark.parametrize("listing", ["logs", "failed"])
def test_listings_page_by_themselves_newest_first(site, echo, listing, page_size):
    run_ids = site.client.trigger_many(echo, ["fail"] * 12)
    site.settle()

    assert ids(getattr(site.client, listing)(page_size=page_size)) == run_ids[::-1]


def test_listings_filter(site, echo):
    other = one_step(site, Work(), name="other")
    old = site.start(echo, "fail", label=["eu", "big"])
    site.advance(60)
    between = datetime.fromtimestamp(site.now - 30, timezone.utc)
    new, foreign = site.start(echo, label="eu-west"), site.start(other, label="us")
    logs, failed = site.client.logs, site.client.failed

    assert ids(logs(workflow=echo)) == [new, old]
    assert ids(logs(state="succeeded")) == [foreign, new]
    assert ids(logs(label="eu")) == ids(failed(label="big")) == [old]
    assert ids(logs(label=["eu", "us"])) == ids(logs([old, foreign])) == [foreign, old]
    assert ids(logs(since=between, workflow="echo")) == [new]
    assert ids(logs(until=between)) == [old]
    assert ids(failed(since=between)) == ids(failed(workflow=other)) == ids(failed(new)) == []


def test_an_empty_filter_matches_nothing(site, echo):
    site.start(echo, "fail")

    assert ids(site.client.logs([])) == ids(site.client.failed(label=[])) == []


def test_a_state_that_no_broker_knows_is_refused_with_the_choices(site):
    with pytest.raises(ValueError, match="running, succeeded, failed, canceled, not 'sleeping'"):
        site.client.logs(state="sleeping")


def test_a_log_has_the_runs_times(site):
    started = site.now

    log = site.run(site.serve(lambda context: context.sleep("nap", 60), "flow"))

    assert (log.created_at.timestamp(), log.ended_at.timestamp()) == (started, started + 60)


@pytest.mark.parametrize("commits", [True, False])
def test_trigger_and_notify_take_effect_only_if_the_transaction_commits(
    transactional_db, site, echo, commits
):
    waiter = site.start(site.serve(lambda c: c.wait_for_event("wait", "paid").event_data, "waits"))

    with transaction.atomic():
        run_id = echo.trigger("kept")
        site.client.notify("paid", "kept")
        with transaction.atomic():
            echo.trigger("undone")
            transaction.set_rollback(True)
        transaction.set_rollback(not commits)

    assert site.finish(waiter).result == ("kept" if commits else None)
    assert ids(site.client.logs(workflow=echo)) == [run_id] * commits
