import pickle

from django.db import transaction

from .helpers import Work, one_step


def test_a_trigger_says_whether_it_made_a_run(site):
    flow = one_step(site, Work())
    first, second = flow.trigger(run_id="42"), flow.trigger(run_id="42")
    assert (first, first.created, second, second.created) == ("wfr_42", True, "wfr_42", False)
    assert pickle.loads(pickle.dumps(second)) == "wfr_42"

    site.finish(first)
    many = site.client.trigger_many(flow, [1, 2, 3], run_ids=["42", "43", "43"])
    assert [each.created for each in many] == [True, True, False]


def test_it_is_known_after_the_commit(site):
    with transaction.atomic():
        run_id = one_step(site, Work()).trigger()
    assert run_id.created is True


def test_an_event_says_what_became_of_it(site):
    flow = site.serve(lambda context: context.wait_for_event("wait", "go").event_data, "flow")
    run_id = site.start(flow)

    assert site.client.notify("other").outcome == "lost"
    assert site.client.notify("other", run_id=run_id).outcome == "kept"
    assert site.client.notify("go", run_id=run_id).outcome == "woke"
    site.finish(run_id)
    assert site.client.notify("go", run_id=run_id).outcome == "ended"
