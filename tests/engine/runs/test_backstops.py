"""A client that loops on purpose, or repeats itself, against the engine's own guards."""

import pytest

from tests.behaviour.helpers import GATED, Failures, Work, names, one_step
from tests.support.third_party import serving
from workflow_app import BrokerError, NonRetryableError, steps
from workflow_app.engine.worker.dispatcher import InlineWorker
from workflow_app.execution.broker import get_broker
from workflow_app.protocol import answers
from workflow_app.protocol.commands import RequestSettings, SaveStep
from workflow_app.protocol.messages import RunAddress
from workflow_app.protocol.reports import DeliveryReport
from workflow_app.views import deliver

STEP = b'{"stepId":1,"stepName":"again","stepType":"Run","concurrent":1}'


def answer_with(site, message):
    """Replace the executor by one that publishes ``message(run, deliveries so far)`` on every delivery."""
    count = 0

    def loop(path, request, broker, on_start):
        nonlocal count
        if request.history is None:
            return deliver(path, request, broker, on_start)
        count += 1
        broker.publish([message(request.run, count)])
        return DeliveryReport(request, site.now, site.now, answers.handled(request.run.run_id, "looped"))

    site.worker = InlineWorker(loop)


def test_a_client_that_asks_for_the_same_settings_for_ever_is_deduplicated(site):
    answer_with(site, lambda run, _: RequestSettings.of(run, 1, GATED))

    log = site.run(one_step(site, Work()))

    assert (log.state, site.requests(log.run_id)) == ("running", 2)


def test_a_client_that_varies_its_requests_is_refused(site):
    answer_with(site, lambda run, count: RequestSettings.of(run, count, GATED))

    log = site.run(one_step(site, Work()))

    assert "last entry is a step-config request already" in log.error
    assert len(log.failed_attempts) == 1 + GATED.retries


def test_a_client_that_evades_both_is_stopped_by_the_limit_on_entries(site):
    site.configure(MAX_STEPS=4)
    failures = Failures()
    answer_with(site, lambda run, n: SaveStep(run, STEP) if n % 2 else RequestSettings.of(run, n, GATED))

    log = site.run(site.serve(lambda context: context.sleep("nap", 1), "flow", on_failure=failures))

    assert "may be looping" in log.error
    assert (len(failures), site.requests(log.run_id)) == (1, 22)


def test_the_broker_tells_a_publisher_which_backstop_stopped_it(site):
    broker, flow = get_broker(), one_step(site, Work())
    run, other = (RunAddress(flow.trigger(), "https://app.example/") for _ in range(2))

    first, copy, others = (
        broker.publish([RequestSettings.of(each, 1, GATED)])[0] for each in (run, run, other)
    )

    assert (first.deduplicated, others.deduplicated) == (False, False)
    assert (copy.message_id, copy.deduplicated) == (first.message_id, True)
    with pytest.raises(BrokerError) as raised:
        broker.publish([RequestSettings.of(run, 2, GATED)])
    assert raised.value.status == 400


def test_a_message_that_comes_after_the_end_is_refused(site):
    log = site.run(one_step(site, Work()))

    with pytest.raises(BrokerError, match="is not live") as raised:
        get_broker().publish([SaveStep(RunAddress(log.run_id, log.url), STEP)])

    assert (raised.value.status, site.finish(log.run_id)) == (400, log)


def test_with_every_message_delivered_twice_each_step_has_one_result_and_one_continuation(site):
    def twice(path, request, broker, on_start):
        assert deliver(path, request, broker, on_start).answer.ok
        return deliver(path, request, broker, on_start)

    site.worker, last = InlineWorker(twice), Work("last")
    child = one_step(site, Work("child"), name="child")

    @site.serve
    def flow(context):
        context.run("asks", Work(), GATED)
        context.sleep("nap", 1)
        context.parallel(steps.Run("a", Work(), GATED), steps.Sleep("b", 1))
        context.call("call", url=server.url("/"))
        context.wait_for_event("wait", "never", timeout=1)
        return [context.invoke("child", child).body, context.run("last", last, GATED)]

    with serving() as server:
        log = site.run(flow)

    assert log.result == ["child", "last"]
    assert names(log) == ["asks", "nap", "a", "b", "call", "wait", "child", "last"]
    assert last.calls == 2  # one delivery, made twice
    assert len(list(site.client.logs(workflow=child))) == 1
    assert all(report.answer.ok for report in site.reports)


def test_a_resumed_step_gets_its_settings_although_a_repeat_followed_its_request(site):
    seen, work = [], Work(failures=1, error=NonRetryableError("broken"))

    @site.serve
    def flow(context):
        context.wait_for_event("again", "go")
        context.run("gated", lambda: [seen.append(context.flow_control), work()], GATED)

    def with_a_late_repeat(path, request, broker, on_start):
        report = deliver(path, request, broker, on_start)
        if report.decision and not seen:
            broker.publish([SaveStep(request.run, STEP.replace(b"Run", b"Wait"))])
        return report

    site.worker = InlineWorker(with_a_late_repeat)
    failed = site.run(flow)

    assert site.finish(site.client.resume(failed.run_id)).state == "succeeded"
    assert seen == [GATED.flow_control] * 2
