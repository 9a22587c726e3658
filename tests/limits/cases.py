"""Each limit at its default, passed by a little and by a lot. ``tests/test_limits.py`` runs these."""

import gzip
import io
from functools import reduce

import pytest
import responses

from workflow_app import BrokerError, StepSettings, steps
from workflow_app.conf import MEGABYTE, conf
from workflow_app.engine.broker import Engine
from workflow_app.engine.queue.claims import Claim
from workflow_app.engine.runs import events
from workflow_app.engine.worker.delivery import Buffer
from workflow_app.models import EngineMessage, EngineRun
from workflow_app.protocol import headers as h
from workflow_app.protocol import values
from workflow_app.protocol.commands import Notify, SaveStep
from workflow_app.protocol.durations import to_seconds
from workflow_app.protocol.history import STEP, Entry, History, to_base64
from workflow_app.protocol.messages import RunAddress, step_fields
from workflow_app.protocol.names import check_event_id, check_labels, check_step_name, check_url, full_run_id
from workflow_app.protocol.requests import Kind, Request
from workflow_app.protocol.retries import evaluate
from workflow_app.protocol.settings import parse_flow_control
from workflow_app.protocol.signatures import sign
from workflow_app.views import deliver

from .conftest import MEMORY


class Flood(io.RawIOBase):
    """A body without end, which counts how much of it was asked for."""

    taken = 0

    def readinto(self, buffer):
        self.taken += len(buffer)
        return len(buffer)


def flood(client, path, length, content_type="application/json", **headers):
    body = Flood()
    environ = {"wsgi.input": body, "CONTENT_LENGTH": str(length), "CONTENT_TYPE": content_type}
    return client.generic("POST", path, headers=headers, **environ), body.taken


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 0)


def one_step(site, function):
    return site.serve(lambda context: context.run("export", function), "flow")


def test_the_cap_on_memory_is_in_force():
    with pytest.raises(MemoryError):
        bytearray(2 * MEMORY)


def test_a_payload_or_event_above_the_message_size_is_refused_at_the_call(site):
    flow, data = one_step(site, int), "x" * conf.MAX_MESSAGE_SIZE
    for send in (lambda: flow.trigger(data), lambda: site.client.notify("paid", data)):
        with pytest.raises(ValueError, match=r"10,485,762 bytes, above the limit .*MAX_MESSAGE_SIZE"):
            send()
    assert list(site.client.logs()) == []


@pytest.mark.parametrize("size", [10 * MEGABYTE - 10, 40 * MEGABYTE])
def test_a_result_above_the_message_size_fails_its_run_without_a_retry(site, size):
    run = site.run(one_step(site, lambda: "x" * size))
    assert "The result of step 'export' is" in run.error
    assert "MAX_MESSAGE_SIZE" in run.error
    assert len(run.failed_attempts) == 1


@responses.activate
def test_a_response_that_unpacks_to_gigabytes_is_cut_off(site):
    bomb = gzip.compress(bytes(MEGABYTE)) * 4000
    responses.get("https://carrier.test/", body=bomb, headers={"Content-Encoding": "gzip"})
    flow = site.serve(
        lambda context: context.call("label", url="https://carrier.test/", retries=5).body, "flow"
    )
    assert "above 5,242,880 bytes, half of MAX_MESSAGE_SIZE" in site.run(flow).result
    assert len(responses.calls) == 1


def test_a_history_that_outgrows_its_size_fails_its_run(site):
    site.configure(RECORD=False)
    executed = []

    @site.serve
    def hoarder(context):
        while True:
            context.run("export", lambda: executed.append(1) or "x" * 8 * MEGABYTE)

    run_id = site.start(hoarder)
    assert "67,108,864 bytes (MAX_HISTORY_SIZE)" in next(site.client.failed(run_id)).message
    assert len(executed) == 6


def test_events_count_towards_the_historys_size_although_the_run_publishes_nothing(site):
    site.configure(MAX_HISTORY_SIZE=MEGABYTE)
    waits = [steps.WaitForEvent("wait", f"part-{number}") for number in range(10)]
    run_id = site.start(site.serve(lambda context: context.parallel(*waits), "flow"))
    site.client.notify("part-0", "x" * MEGABYTE)
    site.settle()
    assert "MAX_HISTORY_SIZE" in site.log(run_id).error


def test_an_endless_loop_stops_at_the_limit_on_steps(site):
    executed = []

    @site.serve
    def endless(context):
        while True:
            context.run("poll", lambda: executed.append(1))

    results = (values.dumps(step_fields(number, "poll", "Run", 1)) for number in range(1, 10_001))
    history = History([Entry("msg", to_base64(body.encode()), STEP) for body in ("null", *results)])
    run = RunAddress("wfr_1", "https://shop.test/")
    claim = Claim(EngineMessage(), EngineRun(), history, 0, 0, ("", ""))
    last, beyond = (
        deliver("/flows/endless/", Request(Kind.DELIVERY, run, history=seen), Buffer(claim)).answer
        for seen in (history.until(10_000), history)
    )
    assert (last.ok, beyond.is_final, executed) == (True, True, [1])
    assert "Step 'poll' is past the limit of 10,000 steps in a run (MAX_STEPS)" in beyond.error.message


def test_the_engine_stops_a_looping_endpoint_that_knows_no_limit(site):
    site.configure(MAX_STEPS=4)
    run_id = one_step(site, int).trigger()
    message = SaveStep(RunAddress(run_id, "https://shop.test/"), b"{}")
    Engine().publish([message] * 20)
    with pytest.raises(BrokerError, match="may be looping"):
        Engine().publish([message])
    assert site.log(run_id).state == "failed"


@pytest.mark.parametrize("width", [1001, 50_000])
def test_a_group_above_the_width_fails_before_any_member_starts(site, width):
    members = [steps.Run("member", pytest.fail)] * width
    run = site.run(site.serve(lambda context: context.parallel(*members), "flow"))
    assert f"A group may have 1,000 steps, not {width:,}" in run.error
    assert (run.steps, len(run.failed_attempts)) == ([], 1)


def test_a_workflow_that_invokes_itself_stops_at_the_depth_and_every_parent_hears(site):
    site.configure(RECORD=False)

    @site.serve
    def recursive(context):
        child = context.invoke("again", "recursive", context.request_payload + 1)
        return context.request_payload + 1 if child.is_failed else child.body

    assert site.run(recursive, 0).result == 100
    [deepest] = site.client.failed()
    assert "Step 'again' would nest runs more than 100 levels deep" in deepest.message


def test_a_value_at_the_limit_of_nesting_travels(site):
    assert site.run(one_step(site, lambda: nested(200))).result == nested(200)


@pytest.mark.parametrize("depth", [201, 100_000])
def test_a_value_nested_deeper_is_refused(site, depth):
    flow = one_step(site, lambda: nested(depth))
    with pytest.raises(ValueError, match="The payload is nested more than 200 levels deep"):
        flow.trigger(nested(depth))
    assert "The result of step 'export' is nested more than 200 levels deep" in site.run(flow).error


def test_an_event_of_nothing_but_brackets_arrives_as_text(site):
    run_id = site.start(
        site.serve(lambda context: len(context.wait_for_event("wait", "paid").event_data), "flow")
    )
    Engine().notify(Notify("paid", b"[" * MEGABYTE))
    assert site.finish(run_id).result == MEGABYTE


@pytest.mark.parametrize("length", [257, 10 * MEGABYTE])
def test_a_retry_delay_above_its_length_is_refused(length):
    with pytest.raises(ValueError, match=f"may have 256 characters, not {length:,}"):
        StepSettings(retry_delay="1" * length)


@pytest.mark.parametrize(
    "expression",
    [
        "pow(9," * 36 + "9" + ")" * 36,
        "*".join(["floor(exp(709))"] * 16),
        f"pow({'9' * 120},{'9' * 120})",
        "-" * 254 + "1",
        "(" * 90 + "1" + ")" * 90,
        "+".join("1" * 128),
    ],
    ids=["tower", "product", "power", "signs", "brackets", "sum"],
)
def test_the_costliest_retry_delays_have_a_value(expression):
    assert evaluate(StepSettings(retry_delay=expression).retry_delay, retried=2**31) >= 1


@pytest.mark.parametrize(
    ("read", "complaint"),
    [
        (full_run_id, "1 to 200"),
        (check_labels, "1 to 200"),
        (check_event_id, "1 to 200"),
        (check_step_name, "1 to 200"),
        (to_seconds, "is not a duration"),
        (lambda text: to_seconds("1s" + " " * len(text) + "x"), "is not a duration"),
        (lambda text: check_url(f"https://shop.test/{text}"), "may have 8,000 characters"),
        (lambda text: h.check_headers({"name": text}), "up to 16,000 characters"),
        (lambda text: parse_flow_control("key", f"rate={text}"), "is not a flow-control value"),
        (lambda text: check_labels(map(str, range(21))), "at most 20 labels"),
    ],
)
def test_a_megabyte_in_place_of_a_name_is_refused_in_a_line(read, complaint):
    with pytest.raises(ValueError, match=complaint) as refusal:
        read("1" * MEGABYTE)
    assert len(str(refusal.value)) < 300


def test_a_run_keeps_only_so_many_events_that_it_has_not_waited_for(site, monkeypatch):
    monkeypatch.setattr(events, "MAX_KEPT_EVENTS", 3)
    for _ in range(3):
        site.client.notify("paid", run_id="order")
    with pytest.raises(BrokerError, match="has 3 events that it has not waited for"):
        site.client.notify("paid", run_id="order")


@pytest.mark.parametrize(
    "content_type",
    ["application/json", "application/x-www-form-urlencoded", "multipart/form-data; boundary=a"],
)
@pytest.mark.parametrize("length", [2 * MEGABYTE, 100_000 * MEGABYTE])
def test_no_byte_of_an_unauthenticated_body_is_read(site, client, length, content_type):
    site.configure(API_TOKEN="a-token-that-the-sender-does-not-have")
    client.handler.enforce_csrf_checks = True
    one_step(site, pytest.fail)
    forged = sign("a key that this project never had", f"{conf.base_url}/flows/flow/", b"")
    elsewhere = sign(conf.signing_keys[0], "https://carrier.test/", b"")
    for path, signature, status in [
        ("/flows/flow/", "", 401),
        ("/flows/flow/", forged, 401),
        ("/flows/flow/", elsewhere, 401),
        ("/workflow/v2/batch", "", 401),
        ("/workflow/v2/workflows/hooks/embedded/wfr_1/evt_1", "", 404),
    ]:
        response, taken = flood(client, path, length, content_type, upstash_signature=signature)
        assert (response.status_code, taken) == (status, 0), path


def test_a_signed_request_above_the_historys_size_is_refused_unread(site, client):
    one_step(site, pytest.fail)
    signature = sign(conf.signing_keys[0], f"{conf.base_url}/flows/flow/", b"")
    response, taken = flood(client, "/flows/flow/", conf.MAX_HISTORY_SIZE + 1, upstash_signature=signature)
    assert (response.status_code, taken) == (489, 0)
    assert "MAX_HISTORY_SIZE" in response.json()["message"]
    # A body within the limit is read, so the count above can be other than 0.
    response, taken = flood(client, "/flows/flow/", MEGABYTE, upstash_signature=signature)
    assert (response.status_code, taken) == (401, MEGABYTE)
