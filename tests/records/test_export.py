import json
from base64 import b64decode
from pathlib import Path

import pytest
import responses
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.replaying import fail, steps_named
from workflow_app import FlowControl, steps
from workflow_app.management.commands.replay_delivery import narrate
from workflow_app.protocol.history import History
from workflow_app.records.recordings import BadExport, NotRecorded, load_run, read_export, write_export
from workflow_app.records.replay import Verdict, judge, replay

# Written by version 1, and never to be written again: files in users' hands must keep opening.
VERSION_1 = (Path(__file__).parent / "fixtures" / "export_version_1.json").read_text()


def archived(context):
    """The workflow of the version 1 file."""
    total = context.run("price", lambda: 42, flow_control=FlowControl("prices", parallelism=2))
    rate = context.call("rate", url="https://rates.test/eur").body["rate"]
    context.parallel(steps.Run("réserver 😀", lambda: total * rate), steps.Sleep("nap", "1m"))
    context.wait_for_event("approval", "approved", timeout="1h")
    context.run("charge", fail)


def edited(change):
    document = json.loads(VERSION_1)
    change(document)
    return json.dumps(document)


def test_a_file_of_version_1_replays_without_a_database(routes):
    routes.serve(archived)
    recording = read_export(VERSION_1, "run.json")

    replays = list(replay(recording))

    assert {each.delivery.kind for each in replays} == {"delivery", "call_result", "failure_callback"}
    assert not any(each.diverges for each in replays)
    assert [step.name for step in replays[-2].replayed] == ["price", "rate", "réserver 😀", "nap", "approval"]
    assert judge(recording, {}).verdict is Verdict.SAFE


def test_a_run_comes_back_from_its_file_unchanged(site):
    workflow = site.serve(steps_named("naïve \ud800 😀", "wait"), "flow")
    recording = load_run(site.start(workflow, {"text": "\x00 \ud800"}, label="x", headers={"X-Who": "é"}))

    text = write_export(recording)

    assert text.isascii()
    assert read_export(text, "run.json") == recording


def test_a_file_grows_in_step_with_its_run(site):
    def size(count):
        @site.serve
        def long(context):
            for _ in range(count):
                context.run("step", lambda: "x" * 500)

        return len(write_export(load_run(site.run(long).run_id)))

    assert size(30) < 3.1 * size(10)


@responses.activate
def test_a_file_holds_no_credentials(site, client):
    responses.post("https://api.test/subscribe", headers={"Set-Cookie": "id=SECRET-1"})
    hooks = []

    @site.serve
    def secretive(context):
        hooks.append(hook := context.create_webhook("hook"))
        context.run("remember", lambda: hook.url)
        url, headers = "https://api.test/subscribe?key=SECRET-2", {"Authorization": "SECRET-3"}
        context.call("subscribe", url=url, method="POST", headers=headers, body="SECRET-4")
        context.wait_for_webhook("first", hook)
        context.wait_for_webhook("second", hook)

    run_id = site.start("/flows/secretive/?token=SECRET-5", headers={"X-Api-Key": "SECRET-6"})
    client.post(hooks[0].url, headers={"X-Signature": "SECRET-7", "X-Original-Uri": hooks[0].url})
    site.settle()

    text = write_export(load_run(run_id))
    recording = read_export(text, "run.json")
    request = b64decode(History(recording.entries).result(4).out).decode()
    everything = "".join([text, request, *(entry.data.decode() for entry in recording.entries)])

    assert "X-Signature" in everything
    assert "SECRET" not in everything
    assert hooks[0].event_id not in everything
    assert not any(each.diverges for each in replay(recording))
    assert judge(recording, {}).verdict is Verdict.SAFE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "damaged or cut short"),
        (VERSION_1[:900], "damaged or cut short"),
        ("[" * 100_000, "damaged or cut short"),
        ('{"order": 7}', "not an exported run"),
        (edited(lambda d: d.update(version=2)), "format version 2, but this app reads up to 1. Upgrade"),
        (edited(lambda d: d.update(version=True)), "version must be a whole number"),
        (edited(lambda d: d.pop("path")), "path must be text"),
        (edited(lambda d: d.update(run_id="a b")), "not a valid run id"),
        (edited(lambda d: d.update(entries=[])), "entries must be a list that begins with the payload"),
        (edited(lambda d: d["entries"][0].update(body="a*b=")), r"entries\[0\].body must be base64"),
        (edited(lambda d: d["entries"][2].update(body="e30=")), "Entry 2 of the history is not a valid step"),
        (edited(lambda d: d["entries"].pop()), "history_length must be at most the number of entries"),
        (edited(lambda d: d["steps"][1].update(number="2")), r"steps\[1\].number must be a whole number"),
        (edited(lambda d: d["deliveries"][0].update(kind="x")), r"deliveries\[0\].kind must be one of"),
        (edited(lambda d: d["deliveries"][-1].update(body="[]")), "body must be a callback's JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_its_name_and_its_fault(text, message):
    with pytest.raises(BadExport, match=f"^run.json .*{message}"):
        read_export(text, "run.json")


def test_fields_that_a_later_release_adds_are_ignored():
    text = edited(lambda document: document["deliveries"][0].update(region="eu"))

    assert read_export(text, "run.json") == read_export(VERSION_1, "run.json")


def places(value, place=()):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (*place, key)
        yield from places(value[key], (*place, key))


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


@st.composite
def damaged_files(draw):
    if draw(st.integers(0, 3)) == 0:
        start = draw(st.integers(0, len(VERSION_1)))
        return VERSION_1[:start] + draw(st.text(max_size=3)) + VERSION_1[start + draw(st.integers(0, 40)) :]
    document = holder = json.loads(VERSION_1)
    *path, last = draw(st.sampled_from(PLACES))
    for key in path:
        holder = holder[key]
    if draw(st.integers(0, 4)) == 0:
        del holder[last]
    else:
        holder[last] = draw(st.text() | st.integers() | ANY_JSON)
    return json.dumps(document)


PLACES = list(places(json.loads(VERSION_1)))


def test_any_damage_gives_a_run_that_replays_or_the_apps_own_error(routes):
    routes.serve(archived)
    outcomes = set()

    @settings(max_examples=200)
    @given(damaged_files())
    def use(text):
        try:
            recording = read_export(text, "run.json")
            judge(recording, {})
            for each in replay(recording):
                list(narrate(each))
        except (BadExport, NotRecorded):
            outcomes.add("refused")
        else:
            outcomes.add("replayed")

    use()

    assert outcomes == {"refused", "replayed"}
