import pytest
import responses
from django.contrib.auth.models import Group

from tests.support.over_http import SiteOverHttp
from tests.support.replaying import all_rows, fail, line_of, steps_named
from workflow_app import FlowControl, signals, steps
from workflow_app.execution import listeners
from workflow_app.models import Delivery, EngineEntry, Receipt
from workflow_app.protocol.decision import Action
from workflow_app.records.recordings import NotRecorded, load_delivery, load_run
from workflow_app.records.replay import Treatment, replay


def replayed(run_id, **options):
    return list(replay(load_run(run_id), **options))


def divergences(run_id):
    errors = (each.report.exception for each in replayed(run_id) if each.diverges)
    return {(error.position, error.expected, error.found) for error in errors}


def serve_every_kind(site, url, calls):
    site.serve(steps_named("only"), "child")

    @site.serve
    def every_kind(context):
        context.run("first", lambda: calls.append("first") or 7, atomic=True, retries=1)
        context.sleep("nap", "1h")
        context.call("fetch", url=url)
        context.notify("tell", "told")
        context.parallel(steps.Run("left", lambda: calls.append("left")), steps.SleepUntil("right", 2e9))
        context.wait_for_webhook("hooked", context.create_webhook("hook"), timeout="1m")
        context.invoke("delegate", "child")
        return "done"

    return every_kind


@responses.activate
def test_a_replay_says_what_would_be_published_and_changes_nothing(site):
    responses.get("https://api.test/rates?key=hush", json={})
    calls, heard = [], []
    run_id = site.run(serve_every_kind(site, "https://api.test/rates?key=hush", calls)).run_id
    before = all_rows()
    calls.clear()

    def listen(**arguments):
        heard.append(arguments)

    listeners.reported.connect(listen)
    signals.step_ended.connect(listen)
    replays = replayed(run_id)

    published = [text for each in replays for text in each.would_publish]
    assert published.pop(-3).startswith("a wait for event 'evt_")
    assert published == [
        "a step-config request for step 1, with retries=1",
        "the result of step 1, 'first'",
        "the result of step 2, 'nap', delayed by 1h",
        "a call: GET https://api.test/rates, with retries=0",
        "the result of step 3, 'fetch'",
        "event 'told'",
        "the result of step 4, 'tell'",
        "the plan of step 5, 'left'",
        "the plan of step 6, 'right', not before 2033-05-18 03:33:20+00:00",
        "the result of step 5, 'left'",
        "the result of step 6, 'right'",
        "the result of step 7, 'hook'",
        "the start of a run of child",
        'the run\'s end, with the result "done"',
    ]
    assert not any(each.diverges for each in replays)
    assert (calls, heard, len(responses.calls)) == ([], [], 1)
    assert all_rows() == before


def test_deliveries_from_qstash_replay_as_they_went(transactional_db, settings):
    with SiteOverHttp.running(settings) as site:
        run_id = site.run(serve_every_kind(site, f"{site.url}/admin/login/", [])).run_id
    # QStash is gone by now, and is not needed.
    replays = replayed(run_id)

    assert len(replays) == site.requests(run_id)
    assert not any(each.diverges for each in replays)
    for each in replays:
        assert each.delivery.outcome == each.report.answer.outcome


def test_the_workflow_sees_the_request_that_it_saw_at_the_time(site):
    seen = []

    @site.serve
    def observer(context):
        request = (context.request_payload, dict(context.headers), context.labels, context.url)
        delivery = (context.workflow_run_id, context.retried, context.retries, context.flow_control)
        seen.append((*request, *delivery))
        context.run("charge", lambda: seen.append(context.idempotency_key) or context.retried or fail())

    options = {"headers": {"X-Tenant": "acme"}, "label": ["a", "b"], "flow_control": FlowControl("k", 2)}
    run_id = site.run(observer, {"naïve": "😀"}, retries=4, **options).run_id
    at_the_time = seen[:]
    seen.clear()

    replayed(run_id, execute=True)

    assert seen == at_the_time


def test_a_recorded_result_stands_in_so_that_the_next_steps_settings_show(site):
    @site.serve
    def pair(context):
        limit = context.run("first", lambda: 2)
        context.run("second", lambda: None, retries=limit)

    first, second, _ = replayed(site.run(pair).run_id)

    assert first.treatment is Treatment.RECORDED
    assert first.would_publish == ["the result of step 1, 'first', with retries=2"]
    assert (second.report.decision.action, second.delivery.decision) == (Action.EXECUTE, "execute")
    assert [step.name for step in second.replayed] == ["first"]


def test_changed_settings_change_the_decision_without_diverging(site):
    run_id = site.run(site.serve(steps_named("charge"), "flow")).run_id
    site.serve(lambda context: context.run("charge", fail, retries=9), "flow")

    first, _ = replayed(run_id)

    assert (first.report.decision.action, first.diverges) == (Action.ASK, False)


def test_a_workflow_that_swallows_the_pause_still_calls_no_function(site):
    calls = []

    @site.serve
    def careless(context):
        try:
            context.run("charge", lambda: calls.append("charge") or fail())
        except BaseException:
            context.run("refund", lambda: calls.append("refund"))

    run_id = site.start(careless)
    [only] = replayed(run_id)

    assert (only.treatment, only.would_publish, calls) == (Treatment.SKIPPED, [], ["charge"])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (("a", "B"), {(2, "Run 'b'", "Run 'B'")}),
        (("b", "a"), {(1, "Run 'a'", "Run 'b'")}),
        (("a",), {(2, "Run 'b'", "the end of the workflow")}),
        (("a", "b", "appended"), set()),
    ],
)
def test_a_changed_step_diverges(site, names, expected):
    run_id = site.run(site.serve(steps_named("a", "b"), "flow")).run_id
    site.serve(steps_named(*names), "flow")

    assert divergences(run_id) == expected


def test_one_delivery_diverges_if_it_now_reaches_another_step(site):
    site.start(site.serve(steps_named("wait"), "flow"))

    def renamed(context):
        context.wait_for_event("await", "go")

    site.serve(renamed, "flow")
    [only] = replay(load_delivery(str(Delivery.objects.get().pk)))

    assert only.diverges
    assert only.report.exception.location == line_of(renamed, "await")


def test_a_failed_attempt_at_a_step_that_the_run_went_without_is_no_divergence(site):
    run_id = site.start(site.serve(lambda context: context.run("old", fail), "flow"))
    site.serve(steps_named("new"), "flow")
    site.finish(run_id)

    assert divergences(run_id) == set()


def test_an_exception_between_steps_diverges_only_if_it_is_new(site):
    def broken(context):
        context.run("a", lambda: None)
        fail()

    worked = site.run(site.serve(steps_named("a"), "flow")).run_id
    failed = site.run(site.serve(broken, "flow"), retries=0).run_id

    assert [each.diverges for each in replayed(worked)] == [False, True]
    assert [each.diverges for each in replayed(failed)] == [False, False, False]


def test_a_workflow_that_is_gone_diverges(site):
    run_id = site.run(site.serve(steps_named("a"), "flow")).run_id
    site.remove("flow")

    assert all(each.diverges for each in replayed(run_id))


def test_execute_calls_the_function_and_a_step_that_raises_has_not_diverged(site):
    run_id = site.run(site.serve(steps_named("a"), "flow")).run_id
    site.serve(lambda context: context.run("a", fail), "flow")
    before = all_rows()

    first, _ = replayed(run_id, execute=True)

    assert isinstance(first.report.exception, RuntimeError)
    assert not first.diverges
    assert all_rows() == before


def test_execute_rolls_an_atomic_step_back_so_that_the_run_still_commits_it_once(site):
    def create():
        return Group.objects.create(name=f"group {Group.objects.count()}").name

    run_id = site.client.trigger(site.serve(lambda context: context.run("add", create, atomic=True), "flow"))

    [queued] = replayed(run_id, execute=True)
    assert (queued.report.step.out, Group.objects.count(), Receipt.objects.count()) == ('"group 0"', 0, 0)

    assert site.finish(run_id).result == "group 0"
    # The receipt does not answer for the function, which is what there is to debug.
    assert replayed(run_id, execute=True)[0].report.step.out == '"group 1"'
    assert Group.objects.count() == 1


def test_on_failure_is_called_only_with_execute(site):
    failures = []

    def on_failure(self, context, failure):
        failures.append((context.request_payload, failure.step, failure.message))

    workflow = site.serve(lambda context: context.run("a", fail), "flow", on_failure=on_failure)
    run_id = site.run(workflow, {"order": 7}, retries=0).run_id

    assert replayed(run_id)[-1].treatment is Treatment.SKIPPED
    assert len(failures) == 1
    replayed(run_id, execute=True)
    assert failures == [({"order": 7}, "a", "The provider is down.")] * 2


def test_a_redacted_header_is_named_and_can_be_supplied(site):
    @site.serve
    def guarded(context):
        if context.headers["Authorization"] == "open sesame":
            context.run("a", lambda: None)

    run_id = site.run(guarded, headers={"Authorization": "open sesame"}).run_id

    assert all(each.diverges and "authorization" in each.remark for each in replayed(run_id))
    assert not any(each.diverges for each in replayed(run_id, headers={"authorization": "open sesame"}))


def test_a_resumed_run_replays_with_the_history_that_it_inherited(site):
    def broken(context):
        context.run("a", lambda: None)
        context.run("b", fail)

    failed = site.run(site.serve(broken, "flow"), retries=0).run_id
    site.serve(steps_named("a", "b"), "flow")
    resumed = site.finish(site.client.resume(failed)).run_id

    assert [[step.name for step in each.replayed] for each in replayed(resumed)] == [["a"], ["a", "b"]]


def test_records_that_lack_entries_are_refused(site):
    run_id = site.run(site.serve(steps_named("a", "b"), "flow")).run_id
    EngineEntry.objects.filter(position=1).delete()

    with pytest.raises(NotRecorded, match="has been deleted from the records"):
        load_run(run_id)


def test_another_projects_run_is_refused(site):
    run_id = site.client.trigger("https://other.test/flow")

    with pytest.raises(NotRecorded, match="not one of this project's workflows"):
        replayed(run_id)
