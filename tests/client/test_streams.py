"""Streams where they meet the engine's features, the view, the admin and the test kit."""

import json

import pytest
from asgiref.sync import async_to_sync
from cryptography.fernet import Fernet
from django.contrib.auth.models import Group
from django.db import connection
from django.http import Http404
from django.test import AsyncRequestFactory
from django.test.utils import CaptureQueriesContext

from tests.engine.runs.test_undoing import lose_answers
from tests.management.commandline import manage
from tests.support.qstash import mocked
from workflow_app import Client, RunEventsView
from workflow_app.client import following
from workflow_app.models import Delivery, RunStep, Stream, StreamChunk, WorkflowRun
from workflow_app.records.pruning import prune

TEXT = "<b>one\n\nevent: end\r\u2028"


class Open(RunEventsView):
    keep_alive = 0.01

    def has_permission(self, request, run_id):
        return True


def values(run_id, **options):
    return [each.value for each in Client().stream(run_id, **options)]


@pytest.fixture
def flow(site):
    def flow(context):
        context.run("say", lambda: [context.emit(each) for each in context.request_payload["say"]] and None)
        if context.request_payload.get("fails"):
            context.run("fail", lambda: {}["a secret"], retries=0)
        context.sleep("pause", context.request_payload.get("sleep", 0))
        if "next" in context.request_payload:
            context.continue_as_new(context.request_payload["next"])

    return site.serve(flow)


@pytest.mark.parametrize(("atomic", "kinds"), [(False, ["data", "rollback", "data"]), (True, ["data"])])
def test_an_attempt_whose_result_is_lost_is_taken_back_unless_it_has_committed(site, atomic, kinds):
    def flow(context):
        context.run("say", lambda: context.emit(context.retried), atomic=atomic)

    lose_answers(site, "say")
    run_id = site.client.trigger(site.serve(flow))
    next(site.worker.deliver_due())
    first = next(reader := Client().stream(run_id))
    site.settle()

    *events, _ = [first, *reader]
    assert [each.kind for each in events] == kinds
    assert atomic or (events[1].attempt, events[2].value) == (first.attempt, 1)
    assert atomic or [each.kind for each in Client().stream(run_id, after=first.offset)][:2] == kinds[1:]


def test_it_outlives_pruned_generations_and_goes_with_its_run(site, flow):
    run_id = site.start(flow, {"say": [1], "next": {"say": [2], "sleep": "9d"}})
    site.advance(5 * 86400)
    prune("1d")
    site.finish(run_id)
    assert values(run_id) == [1, 2, "succeeded"]

    site.advance(2 * 86400)
    assert values(site.run(flow, {"say": [3]}, run_id=run_id).run_id) == [3, "succeeded"]
    prune("1d")
    assert (Stream.objects.count(), StreamChunk.objects.count(), values(run_id)) == (1, 1, [3, "succeeded"])


def test_it_is_encrypted_and_needs_no_records(site, flow):
    site.configure(ENCRYPTION_KEYS=[Fernet.generate_key().decode()], RECORD=False)
    assert values(site.run(flow, {"say": ["secret"]}).run_id) == ["secret", "succeeded"]
    assert "secret" not in StreamChunk.objects.get().values_json


def test_the_progress_of_an_earlier_run_of_its_id_is_not_shown(site, flow):
    site.run(site.serve(lambda context: context.run("a", lambda: context.progress(1)), "old"), run_id="same")
    assert values(site.run(flow, {"say": []}, run_id="same").run_id) == ["succeeded"]


def test_a_replay_adds_nothing(site, flow):
    run_id = site.run(flow, {"say": [1]}).run_id
    assert manage("replay_delivery", Delivery.objects.earliest("id").pk, "--execute").status == 0
    lines = manage("workflow_runs", run_id, "--stream").out.splitlines()
    assert [json.loads(line)["value"] for line in lines] == [1, "succeeded"]


def test_readers_share_their_queries(site, flow):
    run_ids = [site.start(flow, {"say": [1], "sleep": 60}) for _ in range(5)]
    readers = [following.Reader(run_id, None, None) for run_id in run_ids * 100]
    following.look(readers)
    assert [[each.value for each in reader.take()] for reader in readers] == [[1]] * 500
    with CaptureQueriesContext(connection) as queries:
        following.look(readers)
    assert len(queries) == 3


def test_the_test_kit_reads_it(workflows, routes):
    async def say(context):
        context.emit("a")

    flow = routes.serve(
        lambda context: [context.run("say", lambda: say(context)), context.sleep("nap", "1d")], "flow"
    )
    run = workflows.start(flow)
    assert (run.stream, values(run.id)) == (["a"], ["a", "succeeded"])


class TestView:
    def body(self, rf, run_id, timeout=60, **headers):
        response = Open.as_view(wsgi_timeout=timeout)(rf.get("/", headers=headers), run_id=run_id)
        assert (response["Content-Type"], response["X-Accel-Buffering"]) == ("text/event-stream", "no")
        return b"".join(response.streaming_content).decode()

    def test_text_stays_text_and_an_error_is_not_told(self, site, flow, rf):
        body = self.body(rf, site.run(flow, {"say": [TEXT], "fails": True}).run_id)
        _, data, end = (
            dict(line.split(": ", 1) for line in each.splitlines()) for each in body.strip().split("\n\n")
        )
        assert (data["id"], data["event"], json.loads(data["data"])["value"]) == ("1", "data", TEXT)
        assert (end["event"], json.loads(end["data"])["value"], "secret" in body) == ("end", "failed", False)

    def test_under_wsgi_it_ends_soon_and_goes_on_from_the_last_event(self, site, flow, rf):
        body = self.body(
            rf, site.start(flow, {"say": ["a", "b"], "sleep": 60}), 1.5, **{"Last-Event-ID": "1"}
        )
        assert ['"a"' in body, '"b"' in body, "\n\n:\n\n" in body, "event: end" in body] == [
            False,
            True,
            True,
            False,
        ]

    def test_under_asgi_it_is_not_buffered(self, site, flow):
        response = Open.as_view()(
            AsyncRequestFactory().get("/"), run_id=site.start(flow, {"say": ["a"], "sleep": 60})
        )

        async def second():
            await anext(parts := aiter(response))
            return await anext(parts)

        assert b'"a"' in async_to_sync(second)()

    def test_it_refuses_by_default(self, site, flow, rf):
        run_id = site.run(flow, {"say": [1]}).run_id
        for view, asked in [(RunEventsView, run_id), (Open, "nobody"), (Open, "no id")]:
            with pytest.raises(Http404):
                view.as_view()(rf.get("/"), run_id=asked)
        assert Open.as_view()(rf.get("/", headers={"Last-Event-ID": "x"}), run_id=run_id).status_code == 400


def test_the_admin_shows_a_stream_and_one_row_for_all_batches(site, admin_client):
    site.configure(ENCRYPTION_KEYS=[Fernet.generate_key().decode()])
    Group.objects.bulk_create(Group(name=n) for n in range(12))

    @site.serve
    def flow(context):
        context.batches("fill", Group.objects.all(), lambda rows: context.emit("<i>"), size=1)

    site.run(flow)
    page = admin_client.get(f"/admin/workflow_app/workflowrun/{WorkflowRun.objects.get().pk}/change/").text

    assert (RunStep.objects.count(), page.count('<details class="wf-step')) == (12, 1)
    assert [text in page for text in ("batch 12", "12 of 12", "&lt;i&gt;" * 12)] == [True] * 3


def test_qstash_is_not_asked_at_every_look_about_a_live_run_that_has_no_record(db, settings):
    with mocked(settings) as qstash:
        run = {"workflowRunId": "wfr_a", "workflowState": "RUN_STARTED", "workflowRunCreatedAt": 1000}
        qstash.reply("GET workflows/events", {"runs": [run]}, times=9)
        reader = following.Reader("wfr_a", None, None)
        for _ in range(5):
            following.look([reader])

        assert (reader.fed, len(qstash.calls)) == ([], 1)
