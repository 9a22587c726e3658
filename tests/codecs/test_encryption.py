import json
import sys
from contextlib import nullcontext
from io import BytesIO

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError
from django.db import transaction

from tests.behaviour.helpers import Failures, one_step, send_to
from tests.support.over_http import SiteOverHttp
from tests.support.third_party import Reply
from workflow_app import (
    Debounce,
    Middleware,
    NonRetryableError,
    RunFailed,
    Schedule,
    StepFailed,
    UnreadableValue,
    steps,
)
from workflow_app.checks import check_values
from workflow_app.engine.broker import Engine
from workflow_app.models import WorkflowRun, WorkflowSchedule
from workflow_app.protocol.commands import Wait
from workflow_app.protocol.messages import StepAddress
from workflow_app.signals import run_ended

from .helpers import LARGE, NEW, OLD, SECRET, command, holds, tables_with


class Tenant(Middleware):
    seen = set()

    def carry(self):
        return {"tenant": SECRET}

    def around_delivery(self, context, carried):
        self.seen.add(carried["tenant"])
        return nullcontext()


def fail(kind=RuntimeError):
    raise kind(SECRET)


def serve_leaky(site, seen, failures):
    """It has the secret in every kind of value, and then fails with it."""
    child = site.serve(lambda c: c.run("echo", lambda: [c.request_payload, c.headers["x-note"]]), "child")

    def flow(context):
        found = {"payload": context.request_payload, "header": context.headers["x-note"]}
        found["result"] = context.run("atomic", lambda: SECRET, atomic=True)
        found["large"] = context.run("large", lambda: SECRET + LARGE)[:12]
        try:
            context.run("caught", fail, catch=RuntimeError, atomic=True)
        except StepFailed as failure:
            found["caught"] = failure.message
        headers = {"x-note": SECRET}
        found["child"], found["its header"] = context.invoke("child", child, SECRET, headers=headers).body
        found["map"] = context.map("map", child, [SECRET] * 2, headers=headers)[1].body[0]
        context.notify("tell", "own", SECRET, run_id=context.workflow_run_id)
        found["own event"] = context.wait_for_event("own", "own").event_data
        found["event"] = context.wait_for_event("event", "go").event_data
        seen.update(found)
        context.run("fail", lambda: context.progress(SECRET) or fail(), retries=1)

    return site.serve(flow, on_failure=staticmethod(lambda *given: failures(*given) or SECRET))


def run_leaky(site):
    seen, failures = {}, Failures()
    with transaction.atomic():
        run_id = site.client.trigger(serve_leaky(site, seen, failures), SECRET, headers={"x-note": SECRET})
        leaks = tables_with()
    site.settle()
    site.client.notify("go", SECRET, run_id=run_id)
    log = site.finish(run_id)
    assert (len(seen), set(seen.values())) == (10, {SECRET})
    assert (failures[0].message, failures.context.request_payload) == (SECRET, SECRET)
    return log, leaks | tables_with()


def test_without_keys_the_search_finds_the_secret(site):
    assert run_leaky(site)[1] >= {"EngineEntry", "EngineRun", "Receipt", "RunProgress", "Delivery"}


def test_a_secret_is_in_no_table_file_or_request(either_site, folder, monkeypatch):
    site, traffic = either_site, []
    site.configure(ENCRYPTION_KEYS=[NEW], MIDDLEWARE=[f"{__name__}.Tenant"])
    if isinstance(site, SiteOverHttp):
        application = site._django

        def listen(environ, start_response):
            body = environ["wsgi.input"].read()
            traffic.extend([body.decode(), *(v for name, v in environ.items() if name.startswith("HTTP_"))])
            response = application({**environ, "wsgi.input": BytesIO(body)}, start_response)
            traffic.append(response.content.decode())
            return response

        monkeypatch.setattr(site, "_django", listen)
    log, leaks = run_leaky(site)
    assert (leaks, Tenant.seen) == (set(), {SECRET})
    assert [holds(path.read_text()) for path in folder.iterdir()] == [False]
    assert not any(map(holds, traffic))

    assert (log.payload, log.steps[0].output, log.error) == (SECRET, SECRET, f"RuntimeError: {SECRET}")
    assert log.steps[2].output == {"type": "RuntimeError", "message": SECRET}
    assert next(site.client.failed(log.run_id)).message == SECRET
    assert site.client.status(log.run_id).progress == SECRET
    with pytest.raises(RunFailed, match=SECRET):
        site.client.result(log.run_id)

    WorkflowRun.objects.all().delete()
    assert SECRET in command("workflow_runs", log.run_id)  # which repairs the records
    command("workflow_runs")
    assert WorkflowRun.objects.get(run_id=log.run_id).payload == SECRET
    assert tables_with() == set()


def test_the_engine_also_hides_what_it_sends_receives_and_holds_back(site, third_party, client):
    site.configure(ENCRYPTION_KEYS=[NEW], API_TOKEN="token")
    url, hooks, leaks = (
        third_party.url("/", Reply(500, SECRET.encode()), Reply(200, SECRET.encode())),
        [],
        set(),
    )

    def flow(context):
        if context.request_payload == SECRET:
            context.continue_as_new([SECRET])
        hooks.append(context.create_webhook("hook"))
        request = context.wait_for_webhook("request", hooks[-1]).request
        call = context.call(
            "call", url=url, method="POST", body=SECRET, headers={"x-note": SECRET}, retries=1
        )
        event = context.race(steps.WaitForEvent("event", "go"), steps.Sleep("late", 10**6)).result
        return [request.body.decode(), call.body, event.event_data, *context.request_payload]

    site.serve(flow)
    site.client.schedule("s", "flow", Schedule("0 0 1 1 *", payload=SECRET, headers={"x-note": SECRET}))
    leaks |= tables_with()
    assert [each.payload for each in site.client.schedules() if each.name == "s"] == [SECRET]
    site.client.unschedule("s")
    run_id = site.start("flow", SECRET, debounce=Debounce("key", 5))
    api = {"content_type": "text/plain", "headers": {"authorization": "Bearer token"}}
    leaks |= tables_with()
    site.advance(5)
    client.post(f"/workflow/v2/notify/{run_id}/go", SECRET, **api)
    send_to(hooks[-1].url, body=SECRET)
    site.settle()
    leaks |= tables_with()
    assert site.finish(run_id).result == [SECRET] * 4
    assert {(sent.body.decode(), sent.headers["x-note"]) for sent in third_party.received} == {
        (SECRET, SECRET)
    }

    site.serve(lambda c: c.run("echo", lambda: [c.request_payload, c.headers["x-note"]]), "echo")
    api["headers"]["upstash-forward-x-note"] = SECRET
    reply = client.post("/workflow/v2/trigger/http://embedded.invalid/flows/echo/", SECRET, **api)
    assert site.finish(reply.json()["workflowRunId"]).result == [SECRET, SECRET]
    assert leaks | tables_with() == set()


def test_an_unchanged_schedule_is_not_taken_for_a_changed_one(site):
    site.configure(ENCRYPTION_KEYS=[OLD])
    flow, stored = one_step(site, lambda: 1), []
    for keys in ([OLD], [OLD], [NEW, OLD]):
        site.configure(ENCRYPTION_KEYS=keys)
        site.client.schedule("s", flow, Schedule("0 0 * * *", payload=SECRET))
        stored.append(WorkflowSchedule.objects.get(name="s").definition)
    assert stored[0] == stored[1] != stored[2]


def three_steps(site):
    def flow(context):
        found = []
        for name in "abc":
            try:
                found.append(context.run(name, lambda n=name: n))
            except Exception:
                found.append("swallowed")
            context.sleep(f"after {name}", 10)
        return found

    return site.serve(flow)


def test_keys_are_added_and_rotated_with_a_run_in_flight(either_site):
    site = either_site
    run_id = site.start(three_steps(site), "plain")
    for keys in ([OLD], [NEW, OLD]):
        site.configure(ENCRYPTION_KEYS=keys)
        site.advance(10)
    assert site.finish(run_id).result == ["a", "b", "c"]


@pytest.mark.parametrize("keys", [[], [NEW]])
def test_a_missing_key_fails_the_run_and_it_can_be_resumed(either_site, keys):
    site = either_site
    site.configure(ENCRYPTION_KEYS=[OLD])
    run_id = site.start(three_steps(site))
    site.configure(ENCRYPTION_KEYS=keys)
    assert "step 'a' is encrypted with a key that is not in" in site.finish(run_id).error
    assert "ENCRYPTION_KEYS" in WorkflowRun.objects.get(run_id=run_id).error
    site.configure(ENCRYPTION_KEYS=[*keys, OLD])
    assert site.finish(site.client.resume(run_id)).result == ["a", "b", "c"]


def test_a_result_without_its_key_is_an_error_to_ask_for_but_not_to_list(site):
    site.configure(ENCRYPTION_KEYS=[OLD])
    run_id = site.run(one_step(site, lambda: SECRET)).run_id
    site.configure(ENCRYPTION_KEYS=[NEW])
    with pytest.raises(UnreadableValue, match="ENCRYPTION_KEYS"):
        site.client.result(run_id)
    assert "succeeded" in command("workflow_runs", run_id)
    assert list(json.loads(command("workflow_runs", run_id, "--json"))["result"]) == ["$encrypted"]
    with pytest.raises(CommandError, match="ENCRYPTION_KEYS"):
        command("export_workflow_run", run_id, "--decrypt")


def test_another_services_run_takes_its_event_in_plain_text(site, client):
    site.configure(ENCRYPTION_KEYS=[NEW], API_TOKEN="token")
    run_id = site.client.trigger("http://127.0.0.1:9/other/", delay="1d")
    Engine().wait(Wait(site.log(run_id).address, StepAddress(1, "wait", "Wait", 1), "go", 60))
    client.post("/workflow/v2/notify/go", SECRET, "text/plain", headers={"authorization": "Bearer token"})
    assert site.log(run_id).steps[0].entry.out == SECRET


def test_an_undone_run_is_still_not_resumed(site):
    site.configure(ENCRYPTION_KEYS=[NEW])

    def flow(context):
        with context.saga() as saga:
            saga.undo("undo", lambda: None)
            context.run("fail", lambda: fail(NonRetryableError))

    with pytest.raises(Exception, match="saga was undone"):
        site.client.resume(site.run(site.serve(flow)).run_id)
    assert tables_with() == set()


def test_signals_and_the_view_see_plain_values(either_site):
    either_site.configure(ENCRYPTION_KEYS=[NEW])
    results = []

    def receiver(result, **_):
        results.append(result)

    def workflow(self, context):
        return context.run("header", lambda: self.request.headers["x-note"])

    run_ended.connect(receiver)
    view = either_site.serve(type("Flow", (one_step(either_site, None),), {"workflow": workflow}))
    either_site.run(view, headers={"x-note": SECRET})
    run_ended.disconnect(receiver)
    assert results == [SECRET]


def test_the_admin_shows_plain_text_only_with_the_permission(site, folder, staff):
    site.configure(ENCRYPTION_KEYS=[NEW])
    run_id = run_leaky(site)[0].run_id
    for user, may in ((staff("view"), False), (staff("view", "decrypt"), True)):
        page = user.client.get(user.url("change", run_id)).text
        assert (page.count(SECRET) >= 8, SECRET in page, "gAAAAA" in page) == (may, may, False)
        for name in ("payload", "1", "2"):
            assert (SECRET in user.client.get(user.url("value", run_id, name)).text) is may
        listed = user.client.get(user.url("changelist")).text
        assert "cannot be searched" in listed
        assert (SECRET in listed, "gAAAAA" in listed) == (False, False)


def test_an_export_stays_encrypted_unless_asked(site, folder, tmp_path):
    site.configure(ENCRYPTION_KEYS=[NEW])
    run_id, file = run_leaky(site)[0].run_id, tmp_path / "run.json"
    file.write_text(command("export_workflow_run", run_id))
    assert not holds(file.read_text())
    assert "Diverges" not in command("replay_delivery", "--file", file)
    file.write_text(command("export_workflow_run", run_id, "--decrypt"))
    assert json.loads(file.read_text())["headers"]["x-note"] == SECRET
    site.configure(ENCRYPTION_KEYS=[], LARGE_VALUE_STORAGE=None)
    assert "Diverges" not in command("replay_delivery", "--file", file)


def test_a_bad_key_and_a_missing_library_are_named(site, monkeypatch):
    site.configure(ENCRYPTION_KEYS=[NEW, SECRET])
    with pytest.raises(ImproperlyConfigured, match="Key 2 is no Fernet key") as raised:
        site.client.notify("event", 1)
    assert SECRET not in str(raised.value)
    site.configure(ENCRYPTION_KEYS=[NEW])
    monkeypatch.setitem(sys.modules, "cryptography", None)
    assert [problem.id for problem in check_values()] == ["workflow_app.E040"]
