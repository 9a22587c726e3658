"""Requests that the engine sends over HTTP: calls to third parties, and deliveries to other services."""

import requests
import urllib3

from ...conf import conf
from ...host import http
from ...host.targets import bare_url
from ...protocol import headers as h
from ...protocol.answers import Answer
from ...protocol.signatures import sign
from ...protocol.wire import read_answer

CONNECT_TIMEOUT = 10
# Set on an answer that the engine made up, since none came
NO_ANSWER = "workflow-engine-error"

_CHUNK = 64 * 1024


def send(
    method: str, url: str, headers: h.Headers, body: bytes, *, timeout: float = 0, redirects: bool = False
) -> Answer:
    """Send a signed request. Whatever goes wrong comes back as an answer."""
    timeout = min(timeout or conf.DELIVERY_TIMEOUT, conf.DELIVERY_TIMEOUT)
    signature = {h.SIGNATURE: sign(keys[0], url, body)} if (keys := conf.signing_keys) else {}
    try:
        with http.send(
            method,
            url,
            {"user-agent": "workflow-app", **headers, **signature},
            body,
            within=timeout,
            timeout=(min(timeout, CONNECT_TIMEOUT), timeout),
            allow_redirects=redirects,
            stream=True,
        ) as response:
            answer = _read(response)
            # A server that redirects a call may have acted on it, so a retry could act twice.
            return answer._replace(is_final=True) if redirects and response.is_redirect else answer
    except (requests.Timeout, urllib3.exceptions.ReadTimeoutError, TimeoutError):
        return _no_answer(504, "timeout", f"{bare_url(url)} did not answer within {timeout:g} seconds.")
    except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
        # The error's own text repeats the URL's query, which may hold a secret.
        return _no_answer(502, "unreachable", f"{bare_url(url)} cannot be reached ({type(error).__name__}).")


def _read(response: requests.Response) -> Answer:
    # As base64 in a callback, the response must still fit in a message.
    limit = conf.MAX_MESSAGE_SIZE // 2
    body = bytearray()
    while chunk := response.raw.read1(_CHUNK, decode_content=True):
        body += chunk
        if len(body) > limit:
            message = f"The response is above {limit:,} bytes, half of MAX_MESSAGE_SIZE."
            return _no_answer(502, "too-large", message)._replace(is_final=True)
    headers = h.lowered(response.headers)
    headers.pop(NO_ANSWER, None)
    return read_answer(response.status_code, headers, bytes(body))


def _no_answer(status: int, cause: str, message: str) -> Answer:
    return read_answer(
        status, {h.CONTENT_TYPE: "text/plain; charset=utf-8", NO_ANSWER: cause}, message.encode()
    )
