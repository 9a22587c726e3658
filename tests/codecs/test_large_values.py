import hashlib
import json
import os
import secrets

import pytest
from django.core.files.storage import FileSystemStorage
from django.db import transaction

from tests.behaviour.helpers import Work, one_step, send_to
from tests.support.third_party import Reply
from workflow_app import NonRetryableError, StepFailed, UnreadableValue
from workflow_app.checks import check_values
from workflow_app.codecs import chain, encryption, files
from workflow_app.models import WorkflowRun

from .helpers import LARGE, NEW, command


def prune(site, *options):
    site.now += 2
    return command("prune_workflows", "--older-than", "1", *options)


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))


def test_a_result_above_the_message_limit_is_written_once_and_fetched_once(either_site, folder, monkeypatch):
    site, opened, real = either_site, [], FileSystemStorage.open
    site.configure(MAX_MESSAGE_SIZE=20_000)
    monkeypatch.setattr(FileSystemStorage, "open", lambda *given: opened.append(given) or real(*given))

    def flow(context):
        data = context.run("large", lambda: LARGE * 20)
        return sum(context.run(f"step {n}", lambda: len(data)) for n in range(5))

    assert site.run(site.serve(flow)).result == 200_000
    assert (len(list(folder.iterdir())), len(opened)) == (1, 1)


def test_payloads_events_and_childrens_results_can_be_large(either_site, folder):
    site = either_site
    child = site.serve(lambda context: context.run("echo", lambda: context.request_payload), "child")

    def flow(context):
        event = context.wait_for_event("event", "go").event_data
        invoked = context.invoke("child", child, context.request_payload).body
        return [event, invoked, context.map("map", child, [LARGE])[0].body]

    run_id = site.start(site.serve(flow), LARGE)
    site.client.notify("go", LARGE, run_id=run_id)
    assert site.finish(run_id).result == site.client.result(run_id) == [LARGE] * 3
    assert len(list(folder.iterdir())) == 9


def test_a_value_above_the_limit_is_refused(site, folder):
    site.configure(MAX_VALUE_SIZE=1500)
    assert "(MAX_VALUE_SIZE)" in site.run(one_step(site, lambda: LARGE)).error


@pytest.mark.parametrize(
    ("harm", "words"), [(os.remove, "is missing"), (lambda p: p.write_text("1"), "altered")]
)
def test_a_missing_or_altered_file_fails_the_run_until_it_is_restored(site, folder, harm, words):
    flow = site.serve(lambda context: context.run("size", lambda: len(context.request_payload)), "flow")
    run_id = site.client.trigger(flow, LARGE)
    [path] = folder.iterdir()
    content = path.read_bytes()
    harm(path)
    error = site.finish(run_id).error
    assert words in error
    assert path.name in error
    path.write_bytes(content)
    assert site.finish(site.client.resume(run_id)).result == 2000


def test_a_storage_that_is_down_costs_only_an_attempt(site, folder, monkeypatch):
    real, outage = FileSystemStorage.open, Work(failures=1, error=ConnectionError("down"))
    monkeypatch.setattr(FileSystemStorage, "open", lambda *given: outage() or real(*given))
    flow = site.serve(lambda context: context.run("size", lambda: len(context.request_payload)), "flow")
    assert (site.run(flow, LARGE).result, outage.calls) == (2000, 2)


@pytest.mark.parametrize("keys", [[], [NEW]])
def test_a_value_that_looks_like_an_envelope_comes_back_as_itself(either_site, folder, keys):
    site, seen = either_site, []
    site.configure(ENCRYPTION_KEYS=[NEW])
    text = encryption.seal("other")
    values = [json.loads(chain.write("other", "It", None))]
    values += [json.loads(chain.write(LARGE, "It", origin)) for origin in ("payload", "event", "result")]
    site.configure(ENCRYPTION_KEYS=keys)
    child = site.serve(lambda context: context.run("echo", lambda: context.request_payload), "child")

    def flow(context):
        context.notify("tell", "go", values[2], run_id=context.workflow_run_id)
        found = [context.request_payload, context.headers["x-note"]]
        found += [context.wait_for_event("event", "go").event_data]
        found += [context.invoke("child", child, values[3]).body]
        try:
            context.run("fail", Work(failures=1, error=OSError(text)), catch=OSError)
        except StepFailed as failure:
            seen[:] = [*found, failure.message]
        return context.run("own", lambda: values[0])

    log = site.run(site.serve(flow), values[1], headers={"x-note": text})
    assert seen == [values[1], text, values[2], values[3], text]
    assert (log.payload, log.result, log.steps[-1].output) == (values[1], values[0], values[0])


def test_data_from_outside_is_never_taken_for_a_reference(site, folder, client, third_party):
    site.configure(API_TOKEN="token")
    reference, hooks = chain.write(LARGE, "It", "event"), []
    url = third_party.url("/", Reply(200, reference.encode()))

    def flow(context):
        hooks.append(context.create_webhook("hook"))
        body = context.wait_for_webhook("request", hooks[-1]).request.body
        event = context.wait_for_event("event", "go").event_data
        return [json.loads(body), event, context.call("call", url=url).body]

    run_id = site.start(site.serve(flow))
    send_to(hooks[-1].url, body=reference)
    headers = {"authorization": "Bearer token"}
    client.post(f"/workflow/v2/notify/{run_id}/go", reference, "application/json", headers=headers)
    assert site.finish(run_id).result == [json.loads(reference)] * 3


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("either_site", ["qstash"], indirect=True)
def test_on_qstash_only_a_reference_that_was_made_for_an_event_is_followed(either_site, folder, client):
    site = either_site
    copied = chain.write(LARGE, "It", "step")
    headers = {"authorization": f"Bearer {site._settings.WORKFLOW['API_TOKEN']}"}
    flow = site.serve(lambda context: context.wait_for_event("event", "go").event_data, "flow")

    def receive(data):
        run_id = site.start(flow)
        client.post(f"/workflow/v2/notify/{run_id}/go", data, "application/json", headers=headers)
        return site.finish(run_id)

    assert receive(copied).result == json.loads(copied)
    assert "altered" in receive(copied.replace("step-", "event-", 1)).error


def test_a_reference_opens_no_other_file_of_the_storage(folder):
    (folder.parent / "other.json").write_text("1")
    digest = hashlib.sha256(b"1").hexdigest()
    reference = {"$stored": f"event-{'0' * 32}", "size": 1, "sha256": digest, "path": "other.json"}
    with pytest.raises(UnreadableValue, match="altered"):
        chain.read(json.dumps(reference, separators=(",", ":")), "It", "event")


def test_references_survive_a_change_of_the_secret_key(site, folder, settings):
    def flow(context):
        return context.wait_for_event("event", "go").event_data + context.request_payload

    run_id = site.client.trigger(site.serve(flow), LARGE)
    site.client.notify("go", LARGE, run_id=run_id)
    settings.SECRET_KEY = "another"
    assert site.finish(run_id).state == "succeeded"
    settings.SECRET_KEY = "a third"
    assert site.client.result(run_id) == LARGE * 2


def test_a_reference_of_release_0_2_opens_under_any_secret_key(folder):
    name, content = f"payload-{'1' * 32}", json.dumps(LARGE).encode()
    (folder / name).write_bytes(content)
    digest = hashlib.sha256(content).hexdigest()
    reference = {"$stored": name, "size": len(content), "sha256": digest, "signature": "x" * 43}
    assert chain.read(json.dumps(reference, separators=(",", ":")), "It", "payload") == LARGE


class Suffixing(FileSystemStorage):
    def get_available_name(self, name, max_length=None):
        return f'{name} "é"'


class Renaming(FileSystemStorage):
    def get_available_name(self, name, max_length=None):
        return f"workflow_app/2030/{secrets.token_hex(4)}"


class Cloud(FileSystemStorage):
    """Lists whole paths, as Azure does, and has an error of its own for a missing file."""

    def listdir(self, path):
        return [], [f"location/{path}/{name}" for name in super().listdir(path)[1]]

    def _open(self, name, mode):
        return super()._open(self._found(name), mode)

    def get_modified_time(self, name):
        return super().get_modified_time(self._found(name))

    def _found(self, name):
        if not self.exists(name):
            raise LookupError("404")
        return name


def use_storage(settings, backend):
    large = {**settings.STORAGES["large"], "BACKEND": f"{__name__}.{backend.__name__}"}
    settings.STORAGES = {**settings.STORAGES, "large": large}


@pytest.mark.parametrize("backend", [Suffixing, Renaming, Cloud])
def test_a_storage_may_name_and_list_files_in_its_own_way(site, folder, settings, backend):
    use_storage(settings, backend)
    flow = site.serve(lambda context: context.run("size", lambda: len(context.request_payload)), "flow")
    run_id = site.client.trigger(flow, LARGE)
    age(folder)
    assert "stored files: 0" in prune(site)
    assert site.finish(run_id).result == 2000
    assert "stored files: 1" in prune(site)
    assert not any(path.is_file() for path in folder.rglob("*"))


def test_a_file_that_a_cloud_lacks_is_missing(site, folder, settings, monkeypatch):
    use_storage(settings, Cloud)
    run_id = site.client.trigger(one_step(site, lambda: 1), LARGE)
    [path] = folder.iterdir()
    path.unlink()
    assert "is missing" in site.finish(run_id).error
    # As if another prune had deleted it since the listing
    monkeypatch.setattr(Cloud, "listdir", lambda *_: ([], [f"step-{'0' * 32}"]))
    assert "stored files: 0" in prune(site)


def test_files_are_kept_for_a_run_that_can_be_resumed_and_pruned_with_it(either_site, folder):
    site, work = either_site, Work(failures=1, error=NonRetryableError("no"))
    child = one_step(site, lambda: LARGE, name="child")

    def flow(context):
        found = [context.invoke("child", child).body, context.wait_for_event("event", "go").event_data]
        context.run("work", work)
        return len("".join([*found, context.request_payload]))

    run_id = site.start(site.serve(flow), LARGE)
    site.client.notify("go", LARGE, run_id=run_id)
    assert site.finish(run_id).state == "failed"
    age(folder)
    prune(site)
    files._kept.clear()
    assert site.finish(site.client.resume(run_id)).result == 6000
    prune(site)
    assert list(folder.iterdir()) == []


def test_a_rerun_keeps_the_files_of_the_pruned_run_that_it_copied(site, folder):
    site.configure(RECORD=False)

    def flow(context):
        data = context.wait_for_event("event", "go").event_data
        context.sleep("pause", 100)
        return len(data)

    first = site.start(site.serve(flow))
    site.client.notify("go", LARGE, run_id=first)
    site.finish(first)
    second = site.client.rerun(first, from_step="pause")
    age(folder)
    assert "engine runs: 1" in prune(site)
    files._kept.clear()
    assert (site.finish(second).result, WorkflowRun.objects.count()) == (2000, 0)


def test_an_orphan_is_pruned_once_nothing_can_still_publish_it(site, folder):
    with transaction.atomic():
        site.client.trigger(one_step(site, lambda: 1), LARGE)
        transaction.set_rollback(True)
    (folder / "someone-elses.txt").touch()
    assert "stored files: 0" in prune(site)
    age(folder)
    assert "stored files: 1" in prune(site, "--dry-run")
    assert "stored files: 1" in prune(site)
    assert [path.name for path in folder.iterdir()] == ["someone-elses.txt"]


def test_checks_name_an_unknown_storage_and_too_high_a_size(site):
    site.configure(LARGE_VALUE_STORAGE="nowhere", LARGE_VALUE_SIZE=10**8)
    assert [problem.id for problem in check_values()] == ["workflow_app.E043", "workflow_app.E044"]


def test_on_failure_gets_no_reference_in_place_of_a_missing_payload(site, folder):
    seen = []
    on_failure = staticmethod(lambda context, failure: seen.append(context.request_payload))
    run_id = site.client.trigger(site.serve(lambda context: None, "flow", on_failure=on_failure), LARGE)
    [path] = folder.iterdir()
    path.unlink()
    assert (site.finish(run_id).state, seen) == ("failed", [None])
