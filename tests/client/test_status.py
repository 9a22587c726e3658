import pytest

from tests.behaviour.helpers import Work, one_step
from workflow_app import (
    Client,
    RunCanceled,
    RunFailed,
    RunNotFound,
    RunStatus,
)


@pytest.fixture(params=[True, False], ids=["records", "no records"])
def any_site(either_site, request):
    either_site.configure(RECORD=request.param)
    return either_site


def journey(context):
    context.run("pack", list)
    context.sleep("travel", "2h")
    return context.wait_for_event("sign", "signed", timeout="1d").event_data


def test_status_follows_a_run_from_its_trigger_to_its_result(any_site):
    site = any_site
    run_id = site.client.trigger(site.serve(journey), run_id="parcel")

    def standing():
        status = site.client.status("parcel")
        return status.state, status.step

    assert standing() == ("queued", None)
    site.settle()
    assert standing() == ("sleeping", "travel")
    assert site.client.status(run_id).reason.startswith("Step “travel” sleeps")
    site.advance(7200)
    assert standing() == ("waiting", "sign")
    assert (
        site.client.status(run_id).reason == "Step “sign” waits for the event “signed”, for up to 1 d more."
    )
    site.client.notify("signed", {"by": "Zoë"})
    site.settle()
    assert site.client.status(run_id) == RunStatus("wfr_parcel", "succeeded", result={"by": "Zoë"})
    assert site.client.result(run_id) == {"by": "Zoë"}


def test_a_failed_run_names_its_step_and_is_followed_once_resumed(either_site):
    site = either_site
    run_id = site.start(one_step(site, Work("paid", failures=2), retries=1, retry_delay="5000"))
    status = site.client.status(run_id)
    assert (status.state, status.step, status.error) == ("running", "work", None)
    assert status.reason == "Attempt 1 failed, and the next is due in 5 s."

    site.finish(run_id)
    with pytest.raises(RunFailed, match="out of order") as failure:
        site.client.result(run_id)
    assert (failure.value.run_id, failure.value.step) == (run_id, "work")
    assert site.client.status(run_id).error == failure.value.error

    resumed = site.client.resume(run_id)
    site.finish(resumed)
    assert site.client.status(run_id) == RunStatus(resumed, "succeeded", result="paid")


def test_result_raises_for_a_run_that_is_live_canceled_or_unknown(any_site):
    site = any_site
    run_id = site.start(site.serve(journey))
    with pytest.raises(TimeoutError, match=run_id):
        site.client.result(run_id, timeout=0.01)

    site.client.cancel(run_id)
    with pytest.raises(RunCanceled):
        site.client.result(run_id)
    with pytest.raises(RunNotFound, match="wfr_nobody"):
        site.client.result("nobody", timeout=0)
    with pytest.raises(RunNotFound):
        site.client.status("nobody")


def test_a_webhooks_secret_is_in_no_reason(either_site):
    @either_site.serve
    def hooked(context):
        context.wait_for_webhook("hear", context.create_webhook("hook"), timeout="1h")

    reason = either_site.client.status(either_site.start(hooked)).reason
    assert reason == "Step “hear” waits for a request to its webhook, for up to 1 h more."


def test_result_is_refused_inside_a_step(either_site):
    site = either_site
    other = site.start(site.serve(journey))
    log = site.run(one_step(site, lambda: Client().result(other)))
    assert "context.invoke()" in log.error
    assert len(log.failed_attempts) == 1
