"""A mistake in a step's arguments would recur on every attempt, so it fails the run at once."""

from datetime import datetime

import pytest

from workflow_app import FlowControl, StepFailed, StepSettings, steps

from .helpers import Work, one_step

URL = "https://carrier.test/"


def undo(context, **options):
    with context.saga() as saga:
        saga.undo("undo", int, **options)


MISTAKES = [
    (lambda c: c.run("a", int, retry_delay="soon"), "not a valid retry delay"),
    (lambda c: c.run("a", int, StepSettings(retry_delay=5)), "retry_delay takes"),
    (lambda c: c.run("a", int, retries=-1), "retries must be"),
    (lambda c: c.run("a", int, timeout="soon"), "not a duration"),
    (lambda c: c.run("a", int, flow_control=FlowControl("a b", 1)), "not a valid flow-control key"),
    (lambda c: c.run("a", int, flow_control=FlowControl("a", limit=1)), "'limit'"),
    (lambda c: c.run("a", int, retrys=1), "'retrys'"),
    (lambda c: c.run("", int), "A step's name"),
    (lambda c: c.run("a"), "'function'"),
    (lambda c: c.sleep("a", -1), "A duration must be"),
    (lambda c: c.sleep_until("a", datetime(2030, 1, 1)), "no time zone"),
    (lambda c: c.call("a", url="carrier.test"), "not a full URL"),
    (lambda c: c.call("a", url=URL, method="SEND"), "not a method"),
    (lambda c: c.call("a", url=URL, headers={"a": 1}), "must be text"),
    (lambda c: c.call("a", url=URL, json={}), "'json'"),
    (lambda c: c.wait_for_event("a", ""), "not a valid event id"),
    (lambda c: c.notify("a", "paid", run_id="a b"), "not a valid run id"),
    (lambda c: c.invoke("a", "flow", label="a b"), "not a valid label"),
    (lambda c: c.invoke("a", "nowhere"), "is not a workflow"),
    (lambda c: c.invoke("a", "https://a b/"), "not a full URL"),
    (lambda c: c.map("a", "nowhere", [1]), "is not a workflow"),
    (lambda c: c.map("a", "flow", [1], delay=1), "not an option here"),
    (lambda c: c.parallel(steps.Run("a", int, priority=101)), "priority must be"),
    (lambda c: undo(c, retries="1"), "retries must be"),
    *(
        (lambda c, kind=kind: c.parallel(kind()), "required positional")
        for kind in vars(steps).values()
        if isinstance(kind, type) and issubclass(kind, steps.Step) and kind is not steps.Step
    ),
]


@pytest.mark.parametrize(("mistake", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_it_is_not_retried(site, mistake, words):
    work = Work()

    log = site.run(site.serve(lambda context: [context.run("first", work), mistake(context)], "flow"))

    assert words in log.error
    assert (len(log.failed_attempts), work.calls) == (1, 1)


def test_the_run_is_resumed_once_the_code_is_mended(site):
    failed = site.run(one_step(site, Work(), retry_delay="soon"))
    one_step(site, Work("done"), retry_delay="5000")

    assert len(failed.failed_attempts) == 1
    assert site.finish(site.client.resume(failed.run_id)).result == "done"


def test_inside_a_steps_function_it_is_a_failure_like_any_other(site):
    attempts = Work()

    @site.serve
    def flow(context):
        try:
            context.run("work", lambda: [attempts(), site.client.status("a b")], catch_exhausted=True)
        except StepFailed as failed:
            return failed.message

    assert "not a valid run id" in site.run(flow).result
    assert attempts.calls == 4
