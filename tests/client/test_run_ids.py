"""Which run an id means once it was retried or used again, and what a cancel leaves in the records."""

import pytest

from tests.records.scenes import approval, record
from tests.support.qstash import BASE_URL
from workflow_app import BrokerError, Client, NonRetryableError
from workflow_app.models import WorkflowRun


def serve_moody(site):
    """It does what is first in the list that is returned: fail, wait or succeed."""
    moods = []

    def work():
        if moods[0] == "fail":
            raise NonRetryableError("broken")
        return moods[0]

    site.serve(lambda context: context.run("work", work) == "wait" and approval(context), "moody")
    return moods


def start(site, moods, mood, run_id="order"):
    moods[:] = [mood]
    site.now += 1
    return site.start("moody", run_id=run_id)


@pytest.mark.parametrize("retry", ["resume", "restart"])
def test_a_failed_run_is_not_retried_once_a_newer_run_has_its_id(either_site, retry):
    site = either_site
    site.configure(RECORD=False)
    moods = serve_moody(site)
    for mood in ("succeed", "wait"):
        start(site, moods, "fail", mood)
        start(site, moods, mood, mood)

        with pytest.raises(BrokerError, match="a newer run has its id"):
            getattr(site.client, retry)(mood)

        site.client.discard(mood)
    assert len(list(site.client.logs())) == 4


def test_the_records_know_of_a_newer_run_before_qstashs_logs_do(qstash, routes):
    routes.serve(approval, "flow")
    qstash.deliver()
    WorkflowRun.objects.update(state="failed", ended_at=record("wfr_main").created_at)
    Client().trigger("flow", run_id="main")
    failed = {"workflowRunId": "wfr_main", "dlqId": "1-0", "workflowCreatedAt": 1_800_000_000_000}
    qstash.reply("GET dlq", {"messages": [failed]})

    with pytest.raises(BrokerError, match="a newer run has its id"):
        Client().resume("main")


@pytest.mark.parametrize("retry", ["resume", "restart"])
def test_a_cancel_by_the_first_id_reaches_the_last_retry(either_site, retry):
    site = either_site
    moods = serve_moody(site)
    second = getattr(site.client, retry)(start(site, moods, "fail"))
    site.settle()
    moods[:] = ["wait"]
    third = getattr(site.client, retry)(second)
    site.settle()

    assert [site.client.cancel("order", second), site.client.cancel("order")] == [1, 0]
    assert (site.log(third).state, record(third).state) == ("canceled", "canceled")
    assert record("wfr_order").state == "failed"


def test_the_engine_follows_a_resume_without_records(site):
    site.configure(RECORD=False)
    resumed = site.client.resume(start(site, serve_moody(site), "fail"))

    assert (site.client.cancel("order"), site.log(resumed).state) == (1, "canceled")


@pytest.mark.parametrize("retry", ["resume", "restart"])
def test_an_id_stays_taken_while_its_run_goes_on_under_another(either_site, retry):
    site = either_site
    moods = serve_moody(site)
    newest = getattr(site.client, retry)(start(site, moods, "fail"))

    assert start(site, moods, "wait").created is False
    assert [log.run_id for log in site.client.logs(state="running")] == [newest]
    assert [site.client.cancel("order") for _ in range(2)] == [1, 0]
    assert start(site, moods, "wait").created is True


@pytest.mark.parametrize("by_id", [False, True])
def test_the_records_show_exactly_the_runs_that_a_cancel_ended(either_site, by_id):
    site = either_site
    site.serve(approval, "other")
    site.serve(approval)
    other, stale, live = site.start("other"), site.start("approval"), site.start("approval")
    site.client.notify("reviewed", run_id=stale)
    site.settle()
    WorkflowRun.objects.filter(run_id=stale).update(state="waiting", ended_at=None)
    queued = site.client.trigger("approval", delay=60)

    count = site.client.cancel(stale, live, queued) if by_id else site.client.cancel(workflow="approval")

    assert count == 2
    assert [record(each).state for each in (other, stale, live, queued)] == [
        *["waiting"] * 2,
        *["canceled"] * 2,
    ]


@pytest.mark.parametrize(
    ("count", "logged", "states"),
    [
        (2, [], ["canceled", "canceled"]),
        (1, ["RUN_STARTED", "RUN_SUCCESS"], ["canceled", "queued"]),
        (1, ["RUN_STARTED", "RUN_STARTED"], ["queued", "queued"]),
    ],
)
def test_logs_that_lag_are_made_up_for_only_if_the_count_proves_it(qstash, count, logged, states):
    run_ids = Client().trigger_many(f"{BASE_URL}/a/", [1, 2])
    qstash.reply("DELETE", {"cancelled": count})
    for run_id, state in zip(run_ids, logged, strict=False):
        query = f"GET workflows/events?groupBy=workflowRunId&workflowRunId={run_id}"
        qstash.reply(query, {"runs": [{"workflowRunId": run_id, "workflowState": state}]})

    Client().cancel(workflow=f"{BASE_URL}/a/")

    assert [record(run_id).state for run_id in run_ids] == states


def test_a_cancel_that_breaks_off_says_how_far_it_got(qstash):
    Client().trigger_many("checkout", [1, 2])
    qstash.reply("DELETE", {"cancelled": 2})
    qstash.reply("DELETE", {"error": "bad token"}, 401)

    with pytest.raises(BrokerError, match=r"2 runs were canceled, but others may still be live.*bad token"):
        Client().cancel(workflow="checkout")
    assert not WorkflowRun.objects.filter(state="canceled").exists()
