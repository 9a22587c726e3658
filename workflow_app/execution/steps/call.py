"""The step in which the broker sends an HTTP request, so that no worker of ours waits for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from django.utils.datastructures import CaseInsensitiveMapping
from django.utils.encoding import iri_to_uri

from ...codecs import chain, encryption
from ...conf import conf
from ...exceptions import InvalidValue
from ...host import clock
from ...host.targets import bare_url, local_path
from ...protocol import headers as h
from ...protocol import values
from ...protocol.commands import HttpRequest, Recipient, SendCall
from ...protocol.durations import Duration, to_seconds
from ...protocol.history import CALL, StepEntry
from ...protocol.names import check_method, check_url
from ...protocol.retries import RetryDelay
from ...protocol.settings import Limits, StepSettings
from ...protocol.wire import Callback, listed_headers
from ..broker import Feature, usable
from .base import Attempt, RemoteStep


@dataclass(frozen=True)
class CallResult:
    """``body`` is parsed JSON, else text, else bytes. ``header`` gives each name its list of values."""

    status: int
    header: Mapping[str, list[str]]
    body: Any


class Call(RemoteStep[CallResult]):
    kind = CALL

    def __init__(
        self,
        name: str,
        *,
        url: str,
        method: str = "GET",
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        retries: int = 0,
        retry_delay: RetryDelay | None = None,
        timeout: Duration | None = None,
        flow_control: Limits | None = None,
    ) -> None:
        super().__init__(name)
        self.url = iri_to_uri(check_url(url))
        self.method = check_method(method)
        self.body = body
        self.headers = h.check_headers(headers)
        self.timeout = None if timeout is None else to_seconds(timeout)
        # These configure the request to the third party, not a delivery, so they are no step settings.
        self.request_settings = StepSettings(flow_control, retries or 0, retry_delay)

    def check_features(self) -> None:
        usable(self.request_settings)
        if self.method in ("HEAD", "OPTIONS"):
            Feature.HEAD_AND_OPTIONS.require()

    def send(self, attempt: Attempt) -> None:
        report, limits = attempt.report, self.request_settings
        report.subject = f"{self.method} {bare_url(self.url)}"
        report.flow_key = limits.flow_key
        report.due = clock.now() + (self.timeout or conf.DELIVERY_TIMEOUT) * (1 + (limits.retries or 0))
        headers, body = self.headers, self._body()
        # The engine opens them as it sends. QStash could not.
        if Feature.WORKERS.is_active and local_path(attempt.run.url):
            headers, body = encryption.seal_headers(headers), chain.wrap(body, None)
        request = HttpRequest(self.method, self.url, headers, body, self.timeout or 0)
        attempt.broker.publish(
            [SendCall(attempt.run, attempt.step, request, limits, Recipient(attempt.run.url))]
        )

    def _body(self) -> bytes:
        what, limit = f"The body of step {self.name!r}", conf.MAX_MESSAGE_SIZE
        if self.body is None:
            return b""
        if not isinstance(self.body, str | bytes):
            return values.encode(self.body, what, limit, encoder=values.for_others).encode()
        try:
            data = self.body if isinstance(self.body, bytes) else self.body.encode()
        except UnicodeEncodeError as error:
            raise InvalidValue(f"{what} is not valid text: {error}. Pass bytes instead.") from None
        values.check_size(len(data), what, limit)
        return data

    @staticmethod
    def read(entry: StepEntry) -> CallResult:
        fields = chain.read(entry.out, f"The response to step {entry.name!r}", None)
        data = (fields.get("body") or "").encode("latin-1")
        header = CaseInsensitiveMapping(listed_headers(fields.get("header")))
        return CallResult(fields["status"], header, values.decode(data) if data else "")


def call_out(callback: Callback) -> str:
    """The third party's answer as the step's ``out``, its body with one character for each byte."""
    fields = {"status": callback.status, "body": callback.body.decode("latin-1"), "header": callback.header}
    return chain.wrap(values.dumps(fields).encode(), "step").decode()
