import logging

import pytest
from django.db import connection

from workflow_app import FlowControl, StepFailed, steps
from workflow_app.conf import conf
from workflow_app.models import Delivery, RecordedEntry, RunStep, StepConfigDecision, WorkflowRun
from workflow_app.records.recordings import load_run

from .scenes import (
    PAYMENTS,
    approval,
    failing,
    quick,
    rationed,
    record,
    serve_checkout,
    serve_fragile,
    steps_of,
)


def test_a_record_follows_its_run_from_queued_to_succeeded(either_site):
    site = either_site
    began = site.now
    run_id = site.client.trigger(serve_checkout(site), {"cart": 1}, label=["a", "b"])

    def where():
        run = record(run_id)
        return run.state, run.current_step, run.due_at and run.due_at.timestamp() - began

    assert where() == ("queued", "", 0)
    site.settle()
    assert where() == ("running", "charge", 1)
    assert record(run_id).error == "ConnectionError: provider down 1"
    site.advance(2)
    assert where() == ("sleeping", "pack", 32)
    site.advance(30)
    assert where() == ("sleeping", "pickup", 92)
    site.advance(60)
    assert where() == ("waiting", "delivered", 692)
    site.client.notify("parcel", "signed")
    site.settle()

    run = record(run_id)
    assert where() == ("succeeded", "", None)
    assert (run.workflow, run.labels, run.error) == ("checkout", "a,b", "")
    assert (run.payload, run.result, run.duration.total_seconds()) == ({"cart": 1}, {"status": "done"}, 92)
    assert [(step.name, step.state, step.attempts, step.output) for step in run.steps.all()] == [
        ("reserve", "succeeded", 1, {"order": 7}),
        ("charge", "succeeded", 3, "paid"),
        ("label", "succeeded", 1, "L1"),
        ("pack", "succeeded", 1, None),
        ("mail", "succeeded", 1, []),
        ("pickup", "succeeded", 1, None),
        ("delivered", "succeeded", 1, {"event_data": "signed"}),
    ]
    assert run.deliveries.count() == site.requests(run_id)
    assert run.steps.get(name="pickup").queued_at.timestamp() - began == 32


def test_a_failure_its_resumed_run_a_child_and_a_cancellation_are_recorded(either_site):
    site = either_site
    fragile, _ = serve_fragile(site)
    child = site.serve(approval)
    parent = site.serve(lambda context: context.invoke("ask", child, run_id="child"), "parent")

    failed = site.start(fragile)
    resumed = site.client.resume(failed)
    waiting = site.start(parent)

    assert (record(failed).state, record(failed).error) == (
        "failed",
        "NonRetryableError: card reader on fire",
    )
    assert steps_of(failed) == [("reserve", "succeeded"), ("charge", "failed")]
    assert "in charge" in record(failed).deliveries.get(status=489).stack
    assert (record(resumed).state, record(resumed).origin) == ("succeeded", record(failed))
    assert steps_of(resumed) == [("reserve", "succeeded"), ("charge", "succeeded")]
    assert (record(waiting).state, record("wfr_child").parent) == ("waiting", record(waiting))

    site.client.cancel(waiting)
    assert (record(waiting).state, steps_of(waiting)) == ("canceled", [("ask", "canceled")])


def test_each_decision_says_how_the_settings_travelled(site):
    @site.serve
    def routes(context):
        context.run("asked", list, PAYMENTS)
        context.run("carried", list, retries=1)
        context.parallel(steps.Run("planned", list, retries=2), steps.Run("plain", list))
        context.run("matched", list, retries=3)

    run = record(site.start(routes))

    fields = ("step_name", "action", "route", "marker", "differing")
    assert list(run.decisions.order_by("id").values_list(*fields)) == [
        ("asked", "ask", "request", False, "flow_control,retries,retry_delay"),
        ("asked", "execute", "request", True, ""),
        ("carried", "execute", "result", True, ""),
        ("planned", "execute", "plan", True, ""),
        ("matched", "execute", "run", False, ""),
    ]
    asked = run.decisions.get(action="ask")
    assert asked.wanted["flow_control"] == {"key": "payments", "parallelism": 3, "rate": 0, "period": 1}
    assert asked.effective == {"retries": 3}


def test_a_caught_exception_is_a_failed_step_of_a_run_that_succeeds(site):
    @site.serve
    def refunding(context):
        try:
            context.run("charge", failing(1), catch=ConnectionError)
        except StepFailed:
            context.run("release", list)

    run_id = site.start(refunding)

    assert record(run_id).state == "succeeded"
    assert steps_of(run_id) == [("charge", "failed"), ("release", "succeeded")]


def test_a_record_names_the_key_that_its_next_delivery_needs(site):
    site.serve(rationed)
    site.start("rationed")
    by_step = site.start("rationed")
    by_run = site.start("rationed", flow_control=FlowControl("other", rate=9))

    @site.serve
    def plain(context):
        context.run("first", list)
        context.run("second", list)

    inherited = site.start(plain, flow_control=FlowControl("own", rate=1, period=60))

    assert [record(each).flow_key for each in (by_step, by_run, inherited)] == ["supplier", "supplier", "own"]


def test_an_id_used_again_gets_a_record_of_its_own(site):
    site.serve(quick)
    for payload in (1, 2):
        site.start("quick", payload, run_id="again")

    assert [run.result for run in WorkflowRun.objects.filter(run_id="wfr_again").order_by("id")] == [1, 2]


def test_each_entry_is_stored_once(either_site):
    site = either_site
    run_id = site.start(site.serve(lambda context: [context.run("step", list) for _ in range(10)], "ten"))

    # The engine's own entries serve a replay.
    copied = record(run_id).entries.order_by("position").values_list("position", flat=True)
    assert list(copied) == ([] if conf.broker == "embedded" else [*range(11)])
    assert len(load_run(run_id).entries) == 11


def test_text_that_a_database_refuses_is_stored_readably(site):
    def explode():
        raise ValueError("nul \x00 and \ud800")

    @site.serve
    def odd(context):
        context.run("a\x00b", lambda: "\x00\ud800")
        context.run("explode", explode)

    run = record(site.start(odd, "\x00", retries=0))

    assert (run.payload, run.error) == ("\x00", "ValueError: nul \\x00 and \\ud800")
    assert (run.steps.first().name, run.steps.first().output) == ("a\\x00b", "\x00\ud800")


def test_nothing_is_recorded_with_record_off(site):
    site.configure(RECORD=False)

    assert site.run(serve_checkout(site)).state == "succeeded"
    assert not any(
        m.objects.exists() for m in (WorkflowRun, RunStep, Delivery, RecordedEntry, StepConfigDecision)
    )


def test_records_that_are_deleted_midway_are_rebuilt_from_the_history(site):
    run_id = site.start(serve_checkout(site), "cart")
    site.advance(40)
    WorkflowRun.objects.all().delete()

    assert site.finish(run_id).state == "succeeded"
    assert (record(run_id).state, record(run_id).payload) == ("succeeded", "cart")
    assert [state for _, state in steps_of(run_id)] == ["succeeded"] * 7


@pytest.mark.breaks_records
def test_a_failure_to_record_is_logged_and_the_run_goes_on(either_site, caplog):
    def rename(old, new):
        with connection.cursor() as cursor:
            cursor.execute(f"ALTER TABLE {old} RENAME TO {new}")

    rename(WorkflowRun._meta.db_table, "gone")
    try:
        log = either_site.run(either_site.serve(quick), "fine")
    finally:
        rename("gone", WorkflowRun._meta.db_table)

    assert (log.state, log.result) == ("succeeded", "fine")
    assert not WorkflowRun.objects.exists()
    assert any(
        each.levelno == logging.ERROR and "could not be recorded" in each.msg for each in caplog.records
    )
