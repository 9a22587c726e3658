import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from configparser import ConfigParser
from contextlib import suppress
from pathlib import Path

import pytest
import requests
from packaging.requirements import Requirement

from tests.support.third_party import Reply, serving
from workflow_app import BrokerError, Client
from workflow_app.engine.worker import outbound
from workflow_app.host import http
from workflow_app.qstash import transport as qstash


@pytest.fixture
def server():
    with serving() as server:
        yield server


def get(url):
    return http.send("GET", url, {}, b"", timeout=5)


def test_each_thread_keeps_one_session(server, monkeypatch):
    sessions, send = [], requests.Session.send
    monkeypatch.setattr(requests.Session, "send", lambda s, *a, **k: sessions.append(s) or send(s, *a, **k))

    with ThreadPoolExecutor(1) as other_thread:
        for _ in range(2):
            get(server.url("/"))
            other_thread.submit(get, server.url("/")).result()

    assert sessions[:2] == sessions[2:]
    assert sessions[0] is not sessions[1]


def test_a_cookie_of_one_answer_does_not_join_the_next_request(server):
    get(server.url("/first", Reply(headers={"Set-Cookie": "session=1; Path=/"})))
    get(server.url("/second", Reply(302, headers={"Location": "/third"})))

    assert [request.headers["cookie"] for request in server.received] == [None] * 3


def test_a_netrc_login_joins_no_request_even_after_a_redirect(server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login made password up")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))

    get(server.url("/", Reply(302, headers={"Location": "/next"})))

    assert [request.headers["authorization"] for request in server.received] == [None] * 2


def test_a_callers_credentials_follow_a_redirect_only_to_the_same_server(server):
    with serving() as other:
        onward = server.url("/next", Reply(302, headers={"Location": other.url("/")}))
        url = server.url("/", Reply(302, headers={"Location": onward}))

        http.send("GET", url, {"authorization": "Bearer t"}, b"", timeout=5)

    sent = [request.headers["authorization"] for request in server.received + other.received]
    assert sent == ["Bearer t", "Bearer t", None]


def test_a_qstash_that_never_answers_times_out(server, settings, monkeypatch):
    settings.WORKFLOW = {"QSTASH_URL": server.url(""), "QSTASH_TOKEN": "token"}
    server.url("/v2/waiters/paid", lambda: server.closing.wait() and Reply())
    monkeypatch.setattr(qstash, "TIMEOUT", (5, 0.02))
    monkeypatch.setattr(qstash, "RETRY_PAUSES", (0,))

    with pytest.raises(BrokerError, match="timed out"):
        Client().waiters("paid")


@pytest.mark.parametrize(
    ("start", "drop"),
    [
        (b"HTTP/1.1 200 OK\r\nX-Slow: ", b"x"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", b"0"),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n\x1f\x8b\x08\x08\0\0\0\0\0\0", b"x"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
    ],
    ids=["headers", "chunk size", "name in gzip", "interim answers"],
)
def test_no_part_of_an_answer_can_drip_past_the_deadline(start, drop):
    answered, outlasted = threading.Event(), threading.Event()

    def drip(listener):
        with listener.accept()[0] as peer, suppress(ConnectionError):
            peer.recv(65536)
            peer.sendall(start)
            for _ in range(400):
                if answered.wait(0.005):
                    return
                peer.sendall(drop)
            outlasted.set()

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        thread.submit(drip, listener)
        answer = outbound.send("GET", f"http://127.0.0.1:{listener.getsockname()[1]}/", {}, b"", timeout=0.1)
        answered.set()

    assert (answer.status, outlasted.is_set()) == (504, False)


def test_no_urllib3_is_allowed_that_unpacks_an_answer_without_bound():
    setup = ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    needs = map(Requirement, setup["options"]["install_requires"].strip().splitlines())

    assert [need.specifier.contains("2.5.0") for need in needs if need.name == "urllib3"] == [False]


def test_an_event_is_sent_again_while_qstash_takes_no_connection(settings, monkeypatch):
    monkeypatch.setattr(qstash, "sleep", (pauses := []).append)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        settings.WORKFLOW = {
            "QSTASH_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "QSTASH_TOKEN": "token",
        }

        with pytest.raises(BrokerError, match="'paid' was not sent"):
            Client().notify("paid")

    assert len(pauses) == 3
