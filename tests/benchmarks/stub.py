"""A loopback stand-in for QStash, and the signed delivery that both endpoints get."""

import json
import socket
import time
import urllib.request
from base64 import b64encode, urlsafe_b64encode
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt

KEY = "a-signing-key-that-is-only-for-benchmarks"
BASE_URL = "https://app.example"
URL = f"{BASE_URL}/count"


def delivery(recorded, run_id, total):
    """The headers and body of a delivery that has ``recorded`` of its ``total`` steps behind it."""
    steps = [
        {"stepId": number + 1, "stepName": "step", "stepType": "Run", "out": str(number), "concurrent": 1}
        for number in range(recorded)
    ]
    body = json.dumps(
        [
            {
                "messageId": f"msg_{index}",
                "body": b64encode(json.dumps(item).encode()).decode(),
                "callType": "step",
            }
            for index, item in enumerate([total, *steps])
        ]
    )
    now = int(time.time())
    digest = urlsafe_b64encode(sha256(body.encode()).digest()).decode()
    claims = {
        "iss": "Upstash",
        "sub": URL,
        "iat": now,
        "nbf": now,
        "exp": now + 300,
        "jti": "j",
        "body": digest,
    }
    headers = {
        "upstash-signature": jwt.encode(claims, KEY),
        "upstash-message-id": f"msg_{recorded}",
        "upstash-retried": "0",
        "upstash-workflow-runid": run_id,
        "upstash-workflow-createdat": "1800000000000",
        "upstash-workflow-sdk-version": "1",
    }
    return headers, body


def check_published(stub_url, recorded):
    with urllib.request.urlopen(stub_url) as response:
        step = json.loads(json.load(response)[0]["body"])
    assert (step["stepId"], step["out"]) == (recorded + 1, str(recorded)), step


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    last = b""

    def do_POST(self):
        Handler.last = self.rfile.read(int(self.headers["content-length"]))
        self._answer(b'[{"messageId":"msg_stub"}]')

    def do_GET(self):
        last, Handler.last = Handler.last, b""
        self._answer(last)

    def _answer(self, body):
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        head = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        self.wfile.write(head.encode() + body)


def server():
    return ThreadingHTTPServer(("127.0.0.1", 0), Handler)
