"""What the engine makes of a third party that misbehaves."""

import gzip
import socket
from itertools import repeat

import jwt
import pytest

from tests.support.third_party import Reply, serving
from workflow_app.conf import conf

ENDLESS = 2000  # chunks: far more than any limit below, yet a test ends if the limit fails


@pytest.fixture
def server():
    with serving() as server:
        yield server


def call(site, url, **options):
    @site.serve
    def flow(context):
        result = context.call("call", url=url, **options)
        return [result.status, result.body]

    return site.run(flow).result


def test_a_call_is_signed_for_its_own_url(site, server):
    call(site, server.url("/a?b=1"))

    claims = jwt.decode(server.received[0].headers["upstash-signature"], conf.signing_keys[0], ["HS256"])
    assert claims["sub"] == server.url("/a?b=1")


@pytest.mark.parametrize(
    ("limits", "options"), [({}, {"timeout": 0.05}), ({"DELIVERY_TIMEOUT": 0.05}, {"timeout": "1h"})]
)
def test_silence_becomes_a_504_result(site, server, limits, options):
    site.configure(**limits)
    url = server.url("/slow?key=secret", lambda: server.closing.wait(10) and Reply())

    assert call(site, url, **options) == [504, f"{server.url('/slow')} did not answer within 0.05 seconds."]


def test_a_dripping_response_cannot_outlast_the_timeout(site, server):
    def drip():
        for _ in range(ENDLESS):
            if not server.closing.wait(0.005):
                yield b"."

    assert call(site, server.url("/", Reply(200, drip)), timeout=0.1)[0] == 504


def test_an_unreachable_third_party_is_retried_and_then_a_502_result_without_the_query(site):
    started = site.now
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/"

        result = call(site, f"{url}?key=secret", retries=2, retry_delay="1000")

    assert (result, site.now) == ([502, f"{url} cannot be reached (ConnectionError)."], started + 2)


@pytest.mark.parametrize(
    "reply",
    [
        Reply(200, lambda: repeat(b"x" * 10_000, ENDLESS)),
        Reply(200, gzip.compress(b"x" * 5_000_000), {"Content-Encoding": "gzip"}),
    ],
    ids=["long", "compressed"],
)
def test_a_response_past_the_cap_is_cut_off_and_not_retried(site, server, reply):
    site.configure(MAX_MESSAGE_SIZE=100_000)

    status, body = call(site, server.url("/", reply), retries=3)

    assert (status, len(server.received)) == (502, 1)
    assert "above 50,000 bytes" in body


def test_a_compressed_response_is_unpacked(site, server):
    url = server.url("/", Reply(200, gzip.compress(b"[1]"), {"Content-Encoding": "gzip"}))

    assert call(site, url) == [200, [1]]


def test_a_truncated_response_is_no_success(site, server):
    assert call(site, server.url("/", Reply(200, b"half", {"Content-Length": "8"})))[0] == 502


@pytest.mark.parametrize(
    ("status", "method", "body"),
    [(301, "GET", ""), (302, "GET", ""), (303, "GET", ""), (307, "POST", "data"), (308, "PUT", "data")],
)
def test_a_redirect_within_the_origin_repeats_the_request(site, server, status, method, body):
    url = server.url("/", Reply(status, headers={"Location": server.url("/new", Reply(201))}))

    assert call(site, url, method=method, body=body or None, headers={"X-Api-Key": "key"})[0] == 201
    sent = [(each.method, each.body, each.headers["x-api-key"]) for each in server.received]
    assert sent == [(method, body.encode(), "key")] * 2


@pytest.mark.parametrize("status", [301, 302, 303])
@pytest.mark.parametrize(("method", "body"), [("POST", {"amount": 5}), ("PUT", "data"), ("DELETE", None)])
def test_a_redirect_that_would_change_the_request_is_the_result(site, server, status, method, body):
    url = server.url("/", Reply(status, b"Moved", {"Location": "/new"}))

    assert call(site, url, method=method, body=body, retries=2) == [status, "Moved"]
    assert len(server.received) == 1


@pytest.mark.parametrize("status", [301, 307, 308])
def test_a_body_goes_to_no_other_origin(site, server, status):
    with serving() as other:
        url = server.url("/", Reply(status, headers={"Location": other.url("/")}))

        assert call(site, url, method="POST", body={"amount": 5})[0] == status

    assert other.received == []


def test_a_download_from_another_origin_gets_none_of_our_headers(site, server):
    with serving() as other:
        url = server.url("/", Reply(302, headers={"Location": other.url("/", Reply(200, b"file"))}))

        assert call(site, url, headers={"X-Api-Key": "key"}) == [200, "file"]

    assert set(map(str.lower, other.received[0].headers)) == {"host", "accept-encoding", "user-agent"}


def test_a_redirect_to_an_app_is_the_result(site, server):
    assert call(site, server.url("/", Reply(302, headers={"Location": "shop://paid"})))[0] == 302


def test_a_redirects_body_is_not_waited_for(site, server):
    def never_ending():
        server.closing.wait(10)
        yield b""

    url = server.url("/", Reply(302, never_ending, {"Location": server.url("/new", Reply(201))}))

    assert call(site, url, timeout=2)[0] == 201


def test_a_redirect_loop_ends(site, server):
    status, body = call(site, server.url("/", Reply(302, headers={"Location": "/"})))

    assert (status, len(server.received)) == (502, 11)
    assert "TooManyRedirects" in body
