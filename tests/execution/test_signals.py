import pytest

from tests.records.scenes import PAYMENTS, approval, quick, record, serve_fragile
from tests.support.over_http import SiteWithoutStepSettings
from workflow_app import NonRetryableError, signals

NAMES = ("run_started", "step_ended", "run_warning", "run_ended")


@pytest.fixture
def heard():
    heard, names = [], {getattr(signals, name): name for name in NAMES}

    def listen(signal, sender, **arguments):
        heard.append((names[signal], arguments))

    for signal in names:
        signal.connect(listen)
    yield heard
    for signal in names:
        signal.disconnect(listen)


def story(heard, run_id):
    return [(name, each.get("step"), each.get("state")) for name, each in heard if each["run_id"] == run_id]


def test_a_start_each_steps_end_and_each_kind_of_ending_are_announced_once(either_site, heard):
    site = either_site
    site.serve(approval)
    answered, canceled = site.start("approval"), site.start("approval")
    site.client.notify("reviewed", "yes", run_id=answered)
    site.client.cancel(canceled)
    failed = site.start(serve_fragile(site)[0])

    started = ("run_started", None, None)
    assert story(heard, answered) == [
        started,
        ("step_ended", "review", "succeeded"),
        ("run_ended", None, "succeeded"),
    ]
    assert story(heard, canceled) == [started, ("run_ended", None, "canceled")]
    assert story(heard, failed) == [
        started,
        ("step_ended", "reserve", "succeeded"),
        ("step_ended", "charge", "failed"),
        ("run_ended", None, "failed"),
    ]
    endings = {each["run_id"]: each for name, each in heard if name == "run_ended"}
    assert endings[answered]["result"] == "yes"
    assert "card reader on fire" in endings[failed]["error"]


@pytest.mark.parametrize("retry", ["resume", "restart"])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_retried_run_starts_once(either_site, heard, retry, steps_before):
    site, errors = either_site, [NonRetryableError("broken")]

    def work():
        if errors:
            raise errors.pop()

    @site.serve
    def flow(context):
        for _ in range(steps_before):
            context.run("before", int)
        context.run("work", work)

    run_id = getattr(site.client, retry)(site.start(flow))
    site.settle()

    names = [name for name, _, _ in story(heard, run_id) if name != "step_ended"]
    assert names == ["run_started", "run_ended"]


def test_settings_that_a_broker_ignores_are_announced_and_recorded(transactional_db, settings, heard):
    with SiteWithoutStepSettings.running(settings) as site:
        run_id = site.start(site.serve(lambda context: context.run("charge", list, PAYMENTS), "pay"))

    [warning] = [each for name, each in heard if name == "run_warning"]
    assert (warning["step"], warning["decision"].action) == ("charge", "warn")
    assert record(run_id).warning_count == 1
    assert record(run_id).deliveries.exclude(warnings="").get().warnings == warning["message"]


def test_a_steps_end_tells_its_last_attempt_and_how_long_that_took(site, heard):
    @site.serve
    def flow(context):
        def work():
            site.now += 10 + context.retried
            if context.retried < 2:
                raise RuntimeError

        context.run("work", work)
        context.sleep("rest", 5)

    site.run(flow)

    ends = [(each["step"], each["attempt"], each["duration"]) for name, each in heard if name == "step_ended"]
    assert ends == [("work", 3, 12), ("rest", None, None)]


def test_a_step_that_fails_for_good_tells_its_last_attempt(site, heard):
    site.run(site.serve(lambda context: context.run("work", lambda: 1 / 0), "flow"), retries=2)

    assert [each["attempt"] for name, each in heard if name == "step_ended"] == [3]


def test_a_receiver_that_raises_changes_no_run(site):
    def explode(**_):
        raise RuntimeError("receiver")

    signals.step_ended.connect(explode)
    try:
        assert site.run(site.serve(quick), 1).result == 1
    finally:
        signals.step_ended.disconnect(explode)
