from workflow_app.engine.store.formats import new_id
from workflow_app.models import EngineEvent
from workflow_app.protocol.history import to_base64


def test_an_event_from_before_the_run_that_commits_after_its_wait_is_not_lost(site):
    flow = site.serve(lambda context: context.wait_for_event("wait", "paid", timeout="1h").event_data, "flow")
    run_id = site.start(flow, run_id="late")
    # What such a transaction leaves on PostgreSQL: it saw no run, and the wait saw no event.
    EngineEvent.objects.create(
        id=new_id(), owner=run_id, event_id="paid", data=to_base64(b"7"), created_at=site.now
    )

    assert site.finish(run_id).result == 7
    assert not EngineEvent.objects.exists()
