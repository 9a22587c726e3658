import pytest

from project.shop.models import Product
from workflow_app import FlowControl, NonRetryableError, RetryAfterError, StepSettings

from .helpers import ALWAYS, Failures, Work, configuration


def failing(site, error=None, **attributes):
    return site.serve(lambda c: c.run("charge 💳", Work(failures=ALWAYS, error=error)), "flow", **attributes)


@pytest.mark.parametrize(
    ("error", "status", "attempts"),
    [
        (RuntimeError("отказ"), 500, 2),
        (NonRetryableError("отказ"), 489, 1),
        (RetryAfterError("отказ", 1), 429, 2),
    ],
)
def test_on_failure_is_told_once_and_costs_one_request(site, error, status, attempts):
    failures = Failures()

    log = site.run(failing(site, error, on_failure=failures), retries=1)

    [failure] = failures
    assert (failure.status, failure.message, failure.step) == (status, "отказ", "charge 💳")
    assert "raise self.error" in failure.stack
    assert failure.headers["content-type"] == "application/json"
    assert site.requests(log.run_id) == attempts + 1


def test_on_failure_has_the_runs_context(site):
    failures, settings = Failures(), StepSettings(FlowControl("runs", rate=5, period=60), 0, "10")
    flow = failing(site, on_failure=failures, parse_payload=lambda self, data: tuple(data))

    log = site.run(flow, ["Zoë"], headers={"X-Tenant": "acme"}, label="eu", **vars(settings))

    context = failures.context
    assert (context.workflow_run_id, context.url, context.request_payload) == (log.run_id, log.url, ("Zoë",))
    assert (context.headers["x-tenant"], context.labels) == ("acme", ["eu"])
    assert configuration(context) == settings


def test_on_failure_is_not_called_for_a_run_that_recovers(site):
    failures, work = Failures(), Work(failures=3)

    log = site.run(site.serve(lambda context: context.run("work", work), "flow", on_failure=failures))

    assert (log.state, failures) == ("succeeded", [])


def test_a_row_deleted_during_a_sleep_gives_the_real_error_and_on_failure_runs(site):
    failures, product = Failures(), Product.objects.create(name="kettle", price=1, stock=1)

    def flow(context):
        Product.objects.get(pk=context.request_payload)
        context.sleep("nap", 60)

    run_id = site.start(site.serve(flow, on_failure=failures), product.pk, retries=0)
    product.delete()

    assert site.finish(run_id).error == "DoesNotExist: Product matching query does not exist."
    assert [(f.message, f.step) for f in failures] == [("Product matching query does not exist.", None)]


def test_on_failure_gets_the_plain_payload_if_parse_payload_raises(site):
    failures = Failures()
    flow = failing(site, on_failure=failures, parse_payload=lambda self, data: data["order"])

    assert site.run(flow, {"odrer": 7}, retries=0).error == "KeyError: 'order'"
    assert failures.context.request_payload == {"odrer": 7}


def test_an_on_failure_that_raises_is_retried_and_does_not_hide_the_runs_error(site):
    handler = Work(failures=ALWAYS, error=ValueError("mail is down"))

    log = site.run(failing(site, on_failure=lambda *_: handler()), retries=2)

    assert (log.error, handler.calls) == ("RuntimeError: out of order", 3)
    assert len(list(site.client.failed())) == 1


def test_on_failure_cannot_execute_steps(site, caplog):
    work = Work()

    site.run(failing(site, on_failure=lambda self, context, failure: context.run("late", work)), retries=0)

    assert work.calls == 0
    assert "on_failure cannot use steps" in caplog.text


def test_on_failure_can_start_another_run(site):
    site.serve(lambda context: context.run("refund", Work("refunded")), "refund")
    flow = failing(site, on_failure=lambda *_: site.client.trigger("refund", run_id="refund"))

    site.run(flow, retries=0)

    assert site.log("refund").result == "refunded"
