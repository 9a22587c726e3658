"""QStash as a mock: it signs requests to the app, and notes what the app sends back.

It spells the protocol out by itself, so that a fault in the app's own encoding cannot cancel out.
"""

import hashlib
import json
import re
import time
from base64 import b64encode, urlsafe_b64encode
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qs, urlsplit

import jwt
import responses
from django.test import Client as Browser

BASE_URL = "https://app.example"
QSTASH_URL = "https://qstash.example"
CURRENT_KEY, NEXT_KEY = "sig_current_" + "c" * 32, "sig_next_" + "n" * 32
TOKEN = b64encode(b'{"UserID":"user1","Password":"secret"}').decode()
RUN_ID = "wfr_main"

SETTINGS = {
    "QSTASH_URL": QSTASH_URL,
    "QSTASH_TOKEN": TOKEN,
    "CURRENT_SIGNING_KEY": CURRENT_KEY,
    "NEXT_SIGNING_KEY": NEXT_KEY,
    "BASE_URL": BASE_URL,
}


def sign(url, data, key=CURRENT_KEY, **claims):
    """A signature with QStash's claims. One given as ``None`` is left out."""
    now = int(time.time())
    claims = {
        "iss": "Upstash",
        "sub": url,
        "aud": "",
        "iat": now,
        "exp": now + 300,
        "nbf": -62135596800,
        "jti": "jwt_1",
        "body": urlsafe_b64encode(hashlib.sha256(data).digest()).decode(),
        **claims,
    }
    return jwt.encode({name: value for name, value in claims.items() if value is not None}, key, "HS256")


def to_bytes(value):
    return value if isinstance(value, bytes) else json.dumps(value).encode()


def entry(body, call_type="step"):
    return {"body": b64encode(to_bytes(body)).decode(), "callType": call_type}


def result(number, name, value=None, kind="Run", concurrent=1):
    step = {"stepId": number, "stepName": name, "stepType": kind, "concurrent": concurrent}
    return entry(step if value is None else {**step, "out": json.dumps(value)})


def plan(number, name, concurrent, kind="Run"):
    return entry(
        {"stepId": 0, "stepName": name, "stepType": kind, "concurrent": concurrent, "targetStep": number}
    )


def step_config(number):
    return entry({"targetStep": number, "invokeCount": 0}, "stepConfig")


def history(*entries, payload=b""):
    return [{"messageId": f"msg_{n}", **each} for n, each in enumerate([entry(payload), *entries])]


def upstash(**headers):
    """``retry_delay="1"`` as ``{"upstash-retry-delay": "1"}``."""
    return {f"upstash-{name.replace('_', '-')}": value for name, value in headers.items()}


class Sent(NamedTuple):
    """A request to QStash's API, with its path after ``/v2/``, or a message, with its destination."""

    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def query(self):
        return parse_qs(urlsplit(self.target).query)


class MockQStash:
    def __init__(self, url=QSTASH_URL, token=TOKEN):
        self.requests = []
        self.browser = Browser()
        # Seconds that the app would have slept between attempts
        self.pauses = []
        self._replies = []
        self.url, self._token = url, token

    def reply(self, start, body=b"", status=200, times=1, headers=None):
        """Answer the next requests that begin like "POST batch". An exception as ``body`` is raised."""
        self._replies += [(start, status, body, headers or {})] * times

    @property
    def calls(self):
        return [f"{request.method} {request.target}" for request in self.requests]

    @property
    def messages(self):
        """What was published, whether alone or in a batch."""
        return [message for request in self.requests for message in messages_in(request)]

    def post(self, path, body, headers=None):
        """Send the app a signed request. A header given as ``None`` is left out."""
        data = to_bytes(body)
        headers = {"upstash-signature": sign(BASE_URL + path, data), **(headers or {})}
        headers = {name: value for name, value in headers.items() if value is not None}
        content_type = headers.pop("content-type", "application/json")
        return self.browser.generic("POST", path, data, content_type, headers=headers)

    def deliver(self, *entries, payload=b"", headers=None, path="/flows/flow/", body=None):
        """Deliver the last entry of a history, or ``body`` in the history's place."""
        usual = upstash(
            message_id=f"msg_{len(entries)}",
            retried="0",
            workflow_runid=RUN_ID,
            workflow_createdat="1800000000000",
            workflow_sdk_version="1",
        )
        body = history(*entries, payload=payload) if body is None else body
        return self.post(path, body, {**usual, **(headers or {})})

    def answer(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        assert headers.pop("authorization") == f"Bearer {self._token}"
        headers.pop("content-length", None)
        sent = Sent(request.method, request.url.removeprefix(f"{self.url}/v2/"), headers, request.body or b"")
        self.requests.append(sent)
        for reply in self._replies:
            start, status, body, reply_headers = reply
            if self.calls[-1].startswith(start):
                self._replies.remove(reply)
                if isinstance(body, Exception):
                    raise body
                return status, reply_headers, to_bytes(body)
        return 200, {}, to_bytes(_usual_reply(sent))


def messages_in(request):
    if request.target == "batch":
        return [
            Sent("POST", item["destination"], item["headers"], item.get("body", "").encode())
            for item in request.json
        ]
    if request.target.startswith("publish/"):
        return [request._replace(target=request.target.removeprefix("publish/"))]
    return []


def _usual_reply(sent):
    if sent.target == "batch":
        return [{"messageId": f"msg_new{n}"} for n in range(len(sent.json))]
    if sent.target.startswith("publish/"):
        return {"messageId": "msg_new"}
    return [] if sent.target.startswith(("notify/", "waiters/")) else {}


@contextmanager
def mocked(settings):
    """Make QStash the broker, and stand in for it."""
    settings.WORKFLOW = dict(SETTINGS)
    qstash = MockQStash()
    with standing_in(qstash):
        yield qstash


@contextmanager
def standing_in(*mocks):
    with (
        responses.RequestsMock(assert_all_requests_are_fired=False) as server,
        mock.patch("workflow_app.qstash.transport.sleep", mocks[0].pauses.append),
    ):
        for qstash in mocks:
            for method in ("GET", "POST", "PATCH", "DELETE"):
                server.add_callback(method, re.compile(re.escape(qstash.url) + "/v2/"), qstash.answer)
        yield
