import pytest

from tests.behaviour.helpers import one_step
from tests.management.commandline import manage
from tests.records.scenes import quick, rationed, record, with_a_worker
from workflow_app import Client, FlowControl
from workflow_app.models import EngineWorker


def reason(run_id):
    return Client().status(run_id).reason


def test_a_run_that_is_due_blames_the_workers(site):
    run_id = site.client.trigger(site.serve(quick), delay="90s")
    assert reason(run_id) == "It starts in 1 min 30 s."
    site.now += 90
    assert reason(run_id).startswith("No worker is alive.")
    with_a_worker(site)
    assert "may all be busy" in reason(run_id)


def test_a_queue_that_no_worker_serves_is_named(site):
    with_a_worker(site)
    run_id = site.client.trigger(site.serve(quick), queue="gpu")
    assert reason(run_id).startswith("No worker serves the queue “gpu”.")
    EngineWorker.objects.update(queues="default,gpu")
    assert "may all be busy" in reason(run_id)


@pytest.mark.parametrize(
    ("pause", "sentence"),
    [
        ({"queue": "default"}, "The queue “default” is paused."),
        ({"workflow": "quick"}, "The workflow “quick” is paused."),
        ({"key": "mail"}, "The flow-control key “mail” is paused."),
    ],
)
def test_a_pause_is_named(site, pause, sentence):
    site.serve(quick)
    site.client.pause(**pause)
    assert reason(site.start("quick", flow_control=FlowControl("mail", parallelism=1))) == sentence


def test_the_client_the_command_and_the_admin_give_the_same_reason(either_site, admin_client):
    site = either_site
    site.serve(rationed)
    _, held = site.start("rationed"), site.start("rationed")
    with_a_worker(site)

    assert "“supplier” is busy" in reason(held)
    assert reason(held) in manage("workflow_runs", held).out
    assert reason(held) in admin_client.get(f"/admin/workflow_app/workflowrun/{record(held).pk}/change/").text


def test_a_step_in_flight_makes_its_run_running(site):
    def look():
        status = Client().status("self")
        return [status.state, status.reason]

    assert site.run(one_step(site, look), run_id="self").result == ["running", "A worker is executing it."]
