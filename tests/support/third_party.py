"""A real HTTP server on the loopback interface, for workflows to call."""

import json
import threading
from contextlib import contextmanager, suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Received(NamedTuple):
    method: str
    path: str
    headers: Message
    body: bytes


class Reply(NamedTuple):
    """``body`` is bytes, a value to send as JSON, or a function that yields chunks."""

    status: int = 200
    body: object = b""
    headers: dict = {}


class ThirdParty(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.received = []
        self.closing = threading.Event()
        self._replies = {}

    def url(self, path, *replies):
        """The address of ``path``, which gives these replies in turn and then repeats the last.

        A reply may be a function that returns one.
        """
        if replies:
            self._replies[path.partition("?")[0]] = list(replies)
        return f"http://127.0.0.1:{self.server_port}{path}"

    def next_reply(self, path):
        replies = self._replies.get(path.partition("?")[0], [Reply()])
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        return reply() if callable(reply) else reply


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        sent = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.received.append(Received(self.command, self.path, self.headers, sent))
        status, body, headers = self.server.next_reply(self.path)
        if not (isinstance(body, bytes) or callable(body)):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json", **headers}
        with suppress(ConnectionError):  # the caller may have given up
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in body() if callable(body) else [body]:
                self.wfile.write(chunk)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    with ThirdParty() as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.005])
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()
