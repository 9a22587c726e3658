import json

import pytest

from tests.support.third_party import Reply
from workflow_app import FlowControl, steps

IMAGE = b"\x89PNG\r\n" + bytes(range(256))


@pytest.fixture
def call(site):
    """Run a workflow of one call, and return the call's result."""

    def call(url, name="call", **options):
        results = []
        flow = site.serve(lambda context: results.append(context.call(name, url=url, **options)), "flow")
        call.log = site.run(flow, headers={"X-Tenant": "acme"}, label="eu")
        assert call.log.state == "succeeded", call.log.error
        return results[0]

    return call


def test_a_call_sends_json_reads_json_and_costs_two_requests(site, third_party, call):
    url = third_party.url("/labels?size=a4", Reply(201, {"city": "Zürich 你好"}, {"X-Trace": "t1"}))

    result = call(url, method="post", body={"to": "Zoë 🎉"}, headers={"X-Api-Key": "k1"})

    [request] = third_party.received
    assert (request.method, request.path) == ("POST", "/labels?size=a4")
    assert json.loads(request.body) == {"to": "Zoë 🎉"}
    assert (request.headers["content-type"], request.headers["x-api-key"]) == ("application/json", "k1")
    assert (result.status, result.body, result.header["x-trace"]) == (201, {"city": "Zürich 你好"}, ["t1"])
    assert site.requests(call.log.run_id) == 3


@pytest.mark.parametrize(
    ("body", "content_type", "sent"),
    [
        ("a=1&b=Zo%C3%AB", "application/x-www-form-urlencoded", b"a=1&b=Zo%C3%AB"),
        ("Привет\r\n", "text/plain; charset=utf-8", "Привет\r\n".encode()),
        (IMAGE, "image/png", IMAGE),
    ],
    ids=["form", "text", "image"],
)
def test_text_and_bytes_are_sent_as_they_are(third_party, call, body, content_type, sent):
    call(third_party.url("/"), method="PUT", body=body, headers={"Content-Type": content_type})

    [request] = third_party.received
    assert (request.body, request.headers.get_all("content-type")) == (sent, [content_type])


@pytest.mark.parametrize(
    ("answered", "read"),
    [(IMAGE, IMAGE), ("Zoë 🎉".encode(), "Zoë 🎉"), (b"[1, null]", [1, None]), (b"", ""), (b"NaN", "NaN")],
    ids=["image", "text", "json", "empty", "not-json"],
)
def test_a_response_is_json_else_text_else_bytes(third_party, call, answered, read):
    result = call(third_party.url("/", Reply(200, answered, {"Content-Type": "some/type"})))

    assert (result.body, result.header["Content-Type"]) == (read, ["some/type"])


def test_the_third_party_sees_none_of_the_runs_headers(third_party, call):
    call(third_party.url("/"))

    [request] = third_party.received
    assert (request.method, request.body) == ("GET", b"")
    leaked = ("x-tenant", "upstash-workflow", "upstash-label", "authorization")
    assert [name for name in request.headers if name.lower().startswith(leaked)] == []


def test_an_error_status_is_a_result_and_is_not_retried_by_default(third_party, call):
    result = call(third_party.url("/", Reply(503, b"try later")))

    assert (result.status, result.body, len(third_party.received)) == (503, "try later", 1)


@pytest.mark.parametrize(("retries", "status"), [(1, 502), (2, 200), (5, 200)])
def test_a_call_is_retried_by_its_own_settings(site, third_party, call, retries, status):
    started, attempts = site.now, min(retries, 2) + 1
    url = third_party.url("/", Reply(500), Reply(502), Reply(200))

    assert call(url, retries=retries, retry_delay="4000").status == status
    assert len(third_party.received) == attempts
    assert site.now == started + 4 * (attempts - 1)
    assert site.requests(call.log.run_id) == 3


def test_a_call_waits_as_long_as_the_third_party_asks(site, third_party, call):
    started = site.now

    call(third_party.url("/", Reply(429, headers={"Retry-After": "42"}), Reply()), retries=1)

    assert site.now == started + 42


def test_a_calls_flow_control_limits_the_requests_to_the_third_party(site, third_party):
    limit, url = FlowControl("carrier", rate=2, period="1m"), third_party.url("/")
    calls = [steps.Call("call", url=url, flow_control=limit)] * 5

    site.start(site.serve(lambda context: context.parallel(*calls), "flow"))
    counts = [len(third_party.received)]
    for _ in range(2):
        site.advance(60)
        counts.append(len(third_party.received))

    assert counts == [2, 4, 5]


@pytest.mark.parametrize("name", ["送货 🚚", "two\r\nlines: <b>", "100%25"])
def test_a_calls_name_survives_its_trip_in_a_header(third_party, call, name):
    call(third_party.url("/"), name)

    assert [step.name for step in call.log.steps] == [name]


def test_a_url_may_hold_any_text(third_party, call):
    call(third_party.url("/städte/a b?q=你好"))

    assert third_party.received[0].path == "/st%C3%A4dte/a%20b?q=%E4%BD%A0%E5%A5%BD"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"url": "/relative"}, "not a full URL"),
        ({"method": "FETCH"}, "not a method"),
        ({"headers": {"X-Note": "a\r\nX-Admin: 1"}}, "one line"),
        ({"body": {1, 2}}, "The body of step 'call' is not JSON"),
        ({"body": "half a pair \ud83d"}, "The body of step 'call' is not valid text"),
        ({"retries": -1}, "retries must be"),
    ],
)
def test_a_bad_call_is_never_sent(site, third_party, options, complaint):
    flow = site.serve(lambda c: c.call("call", **{"url": third_party.url("/"), **options}), "flow")

    assert complaint in site.run(flow, retries=0).error
    assert third_party.received == []
