"""Requests to QStash's API: what a failure means, and whether the request may be sent again."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from time import sleep
from typing import Any
from urllib.parse import urlencode

import requests
from django.core.exceptions import ImproperlyConfigured
from urllib3.exceptions import ConnectTimeoutError

from ..conf import Account
from ..exceptions import BrokerError
from ..execution.broker import OutcomeUnknown, QuotaSpent
from ..execution.listings import Json
from ..host import clock, http
from ..protocol import headers as h
from ..protocol import values

# Seconds to connect, and between bytes of the reply
TIMEOUT = (3.05, 20)
# Seconds for a whole reply, which may be a long history
DEADLINE = 120
# A redelivery repeats the step, so a hiccup is worth waiting out here: but only briefly.
RETRY_PAUSES = (0.05, 0.25, 1.0)

_DAY = 86400


class Transport:
    """To one region."""

    def __init__(self, account: Account) -> None:
        self.url, self.token, _ = account
        if not self.token:
            raise ImproperlyConfigured("QStash needs a token: set WORKFLOW['QSTASH_TOKEN'] or QSTASH_TOKEN.")

    def query(self, method: str, path: str, query: Json, headers: h.Headers | None = None) -> Json:
        """A parameter with a list is repeated."""
        reply = self.request(method, f"{path}?{urlencode(query, doseq=True)}", headers, once=method == "POST")
        if not isinstance(reply, dict):
            raise unexpected(reply, "a JSON object")
        return reply

    def pages(self, path: str, query: Json, field: str) -> Iterator[Json]:
        """The items in that field of each page. A page is read when it is needed."""
        while True:
            reply = self.query("GET", path, query)
            yield from listed(reply.get(field))
            if not reply.get("cursor"):
                return
            query = {**query, "cursor": reply["cursor"]}

    def request(
        self,
        method: str,
        path: str,
        headers: h.Headers | None = None,
        body: bytes = b"",
        *,
        once: bool = False,
    ) -> Any:
        """The decoded reply. With ``once``, a request that QStash may have acted on is not sent again."""
        headers = {**(headers or {}), "authorization": f"Bearer {self.token}"}
        pauses, in_doubt = list(RETRY_PAUSES), False
        while True:
            try:
                return self._attempt(method, path, headers, body)
            except BrokerError as error:
                if in_doubt and method == "DELETE" and error.status == 404:
                    return {}  # the attempt whose reply was lost has done it
                in_doubt = in_doubt or _may_have_acted(error)
                if once and in_doubt:
                    raise OutcomeUnknown(
                        f"{str(error).rstrip('.')}. The outcome is unknown: QStash may have acted on the "
                        "request, so look at the run before you repeat it.",
                        error.status,
                    ) from error
                if error.is_refusal or isinstance(error, QuotaSpent) or not pauses:
                    raise
            sleep(pauses.pop(0))

    def _attempt(self, method: str, path: str, headers: h.Headers, body: bytes) -> Any:
        url = f"{self.url}/v2/{path}"
        try:
            response = http.send(
                method, url, headers, body, within=DEADLINE, timeout=TIMEOUT, allow_redirects=False
            )
        except requests.RequestException as error:
            raise BrokerError(f"QStash cannot be reached at {self.url}: {error}") from error
        reply, status = values.decode(response.content), response.status_code
        if status == 429 and (quota := _spent_quota(h.lowered(response.headers))):
            raise quota
        if status >= 300:
            raise BrokerError(f"QStash answered {status}: {error_text(reply)}", status)
        return reply


@contextmanager
def unless_missing() -> Iterator[None]:
    """Leave the block quietly if QStash answers 404."""
    try:
        yield
    except BrokerError as error:
        if error.status != 404:
            raise


def listed(reply: Any) -> list[Json]:
    """Some replies are a list or one object, depending on the server's version."""
    if isinstance(reply, str | bytes):
        raise unexpected(reply, "JSON")
    return [item for item in (reply if isinstance(reply, list) else [reply]) if isinstance(item, dict)]


def unexpected(reply: Any, expected: str) -> BrokerError:
    return BrokerError(f"QStash's reply is not {expected}: {reply!r:.200}. Check QSTASH_URL.")


def error_text(reply: Any) -> str:
    return str(reply.get("error", reply) if isinstance(reply, dict) else reply or "(no message)")[:1000]


def _may_have_acted(error: BrokerError) -> bool:
    if error.status is not None:
        return error.status >= 500
    cause = error.__cause__
    # urllib3 counts every failure to connect as this error, and requests wraps it twice.
    reason = getattr(cause.args[0], "reason", None) if cause and cause.args else None
    return not isinstance(cause, requests.ConnectTimeout) and not isinstance(reason, ConnectTimeoutError)


def _spent_quota(headers: h.Headers) -> QuotaSpent | None:
    """The daily quota has these headers. Those of the limit for each second begin with Burst-."""
    limit = h.read_count(headers.get("ratelimit-limit"))
    if limit is None or h.read_count(headers.get("ratelimit-remaining")):
        return None
    reset = h.read_count(headers.get("ratelimit-reset")) or 0
    # QStash does not document the unit: Unix seconds, as for its other limit, or the seconds that are left.
    wait = reset if reset <= _DAY else max(reset - clock.now(), 0)
    if reset and wait <= _DAY:
        when = f"at {datetime.fromtimestamp(round(clock.now() + wait), timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    else:
        when, wait = "within a day", 3600
    return QuotaSpent(
        f"QStash's daily quota of {limit:,} messages is used up. It resets {when}. "
        "Wait until then, or choose a larger plan.",
        wait,
    )
