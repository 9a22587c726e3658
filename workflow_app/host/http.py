"""Outgoing HTTP: one pooled session for each thread."""

import io
import os
import socket
import threading
import time
from functools import cache
from http.client import HTTPResponse
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
from requests.adapters import HTTPAdapter

from ..protocol.headers import Headers

MAX_REDIRECTS = 10
_MAX_ORIGINS = 256
_SCHEMES = ("http", "https")

# Has the thread's session, and the deadline of the request that it is sending, by time.monotonic()
_thread = threading.local()


class _Session(requests.Session):
    """No redirect changes the method, drops the body, or takes the body or headers to another origin."""

    def get_redirect_target(self, response: requests.Response) -> str | None:
        """``None`` makes the redirect itself the answer."""
        location: str | None = super().get_redirect_target(response)
        if location is None:
            return None
        request, url = response.request, urljoin(response.url, location)
        only_reads = request.method in ("GET", "HEAD") and not request.body
        repeats_here = response.status_code in (307, 308) and not self._leaves_origin(response.url, url)
        if urlsplit(url).scheme not in _SCHEMES or not (only_reads or repeats_here):
            return None
        # ``requests`` would read the redirect's body into memory, however long it goes on.
        response.raw.close()
        return location

    def rebuild_auth(self, request: requests.PreparedRequest, response: requests.Response) -> None:
        """Any header may hold a secret. Unlike the original, this adds no login from ``.netrc``."""
        if self._leaves_origin(response.url, request.url):
            for name in set(map(str.lower, request.headers)) - {"user-agent"}:
                del request.headers[name]

    def _leaves_origin(self, old_url: str, new_url: str | None) -> bool:
        """A move from HTTP to HTTPS on the same host and the standard ports does not count."""
        return bool(self.should_strip_auth(old_url, new_url))  # type: ignore[no-untyped-call]


def send(
    method: str, url: str, headers: Headers, body: bytes, *, within: float = 3600, **options: Any
) -> requests.Response:
    """Send exactly this request: no cookie of an earlier answer and no ``.netrc`` login joins it.

    Reading the answer, with its redirects, times out ``within`` seconds from now.
    """
    if getattr(_thread, "pid", None) != os.getpid():  # a forked server must not share its parent's sockets
        _thread.pid, _thread.session, _thread.environments = os.getpid(), _Session(), {}
        _thread.session.max_redirects = MAX_REDIRECTS
        for scheme in _SCHEMES:
            _thread.session.mount(f"{scheme}://", _DeadlineAdapter())
    session: _Session = _thread.session
    # Reading proxies and certificates costs as much as a request, so it is done once for each origin.
    if (origin := urlsplit(url)[:2]) not in _thread.environments:
        if len(_thread.environments) >= _MAX_ORIGINS:
            _thread.environments.clear()
        _thread.environments[origin] = session.merge_environment_settings(url, {}, None, None, None)
    session.cookies.clear()
    request = requests.Request(method, url, headers=headers, data=body)
    _thread.deadline = time.monotonic() + within
    return session.send(request.prepare(), **{**_thread.environments[origin], **options})


class _DeadlineAdapter(HTTPAdapter):
    """A socket's timeout is for each read, so by itself it would let an answer trickle in for ever."""

    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        pool.ConnectionCls = _with_deadline(type(pool).ConnectionCls)
        return pool


@cache
def _with_deadline(connection_class: type) -> type:
    return type(connection_class.__name__, (connection_class,), {"response_class": _Response})


class _Response(HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self.fp = io.BufferedReader(_Reader(self.fp.detach(), sock))


class _Reader(io.RawIOBase):
    def __init__(self, stream: Any, sock: socket.socket) -> None:
        self._stream = stream
        self._socket = sock
        self._patience = sock.gettimeout()
        self._deadline = _thread.deadline

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError("timed out")
        self._socket.settimeout(min(left, self._patience or left))
        return self._stream.readinto(buffer)

    def close(self) -> None:
        self._stream.close()
        super().close()
