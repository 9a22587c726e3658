"""The steps that wait for an event, and that send one."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ...codecs import chain
from ...exceptions import UsageError
from ...host import clock
from ...protocol import commands, values
from ...protocol.durations import Duration, format_duration, to_seconds
from ...protocol.generics import Value
from ...protocol.history import CREATE_WEBHOOK, NOTIFY, WAIT, WAIT_FOR_WEBHOOK, StepEntry, from_base64
from ...protocol.messages import Timing
from ...protocol.names import Key, check_event_id, full_run_id
from ...protocol.results import read_event_data, read_request
from ...protocol.wire import joined_headers
from ..listings import Waiter, Woken
from .base import Attempt, LocalStep, RemoteStep

T = TypeVar("T")


@dataclass(frozen=True)
class EventResult(Generic[Value]):
    event_data: Value
    timeout: bool


class WaitStep(RemoteStep[T]):
    def __init__(self, name: str, event_id: Key, *, timeout: Duration = "7d") -> None:
        super().__init__(name)
        self.event_id = check_event_id(event_id)
        self.timeout = to_seconds(timeout)

    def details(self) -> dict[str, Any]:
        return {"waitEventId": self.event_id, "timeout": format_duration(self.timeout)}

    def send(self, attempt: Attempt) -> None:
        attempt.report.subject = self.event_id
        attempt.report.due = clock.now() + self.timeout
        attempt.broker.wait(commands.Wait(attempt.run, attempt.step, self.event_id, self.timeout))

    def contender(self, attempt: Attempt) -> commands.Contender:
        attempt.report.subject = self.event_id
        return commands.Contender(attempt.step, Timing(delay=self.timeout), self.event_id)


class WaitForEvent(WaitStep[EventResult]):
    kind = WAIT

    def __init__(self, name: str, event_id: Key, *, timeout: Duration = "7d", returns: Any = None) -> None:
        super().__init__(name, event_id, timeout=timeout)
        self.returns = returns

    def read(self, entry: StepEntry) -> EventResult:
        return read_event(entry, self.returns)


def read_event(entry: StepEntry, returns: Any) -> EventResult:
    what, declared = f"The event data of step {entry.name!r}", None if entry.timed_out else returns
    data = chain.read(from_base64(entry.out or ""), what, "event", declared, foreign=True)
    return EventResult(data, entry.timed_out)


class Notify(LocalStep[list[Waiter]]):
    kind = NOTIFY

    def __init__(
        self, name: str, event_id: Key, event_data: Any = None, *, run_id: Key | None = None
    ) -> None:
        super().__init__(name)
        self.event_id = check_event_id(event_id)
        self.event_data = event_data
        self.run_id = None if run_id is None else full_run_id(run_id)

    def perform(self, attempt: Attempt) -> str:
        attempt.report.subject = self.event_id
        data = chain.write_event(self.event_data, f"The event data of step {self.name!r}")
        replies = attempt.broker.notify(commands.Notify(self.event_id, data, self.run_id)).replies
        return values.dumps(
            {"eventId": self.event_id, "eventData": values.decode(data), "notifyResponse": replies}
        )

    def read(self, entry: StepEntry) -> list[Waiter]:
        return Woken(values.decode(entry.out).get("notifyResponse") or [])


@dataclass(frozen=True)
class Webhook:
    url: str
    event_id: str


@dataclass(frozen=True)
class WebhookRequest:
    method: str
    headers: Mapping[str, str]
    body: bytes


@dataclass(frozen=True)
class WebhookResult:
    """``request`` is ``None`` after a timeout."""

    timeout: bool
    request: WebhookRequest | None


class CreateWebhook(LocalStep[Webhook]):
    kind = CREATE_WEBHOOK
    # The URL is random: nobody may see it before the broker has recorded it.
    defers_result = False

    def perform(self, attempt: Attempt) -> str:
        event_id = f"evt_{secrets.token_hex(16)}"
        url = attempt.broker.webhook_url(attempt.run.run_id, event_id)
        return values.dumps({"webhookUrl": url, "eventId": event_id})

    def read(self, entry: StepEntry) -> Webhook:
        fields = values.decode(entry.out)
        return Webhook(fields["webhookUrl"], fields["eventId"])


class WaitForWebhook(WaitStep[WebhookResult]):
    kind = WAIT_FOR_WEBHOOK

    def __init__(self, name: str, webhook: Webhook, *, timeout: Duration = "7d") -> None:
        if not isinstance(webhook, Webhook):
            raise UsageError(f"Step {name!r} needs what create_webhook() returned, not {webhook!r:.80}.")
        super().__init__(name, webhook.event_id, timeout=timeout)

    @staticmethod
    def read(entry: StepEntry) -> WebhookResult:
        if entry.timed_out:
            return WebhookResult(True, None)
        data = chain.unwrap(from_base64(entry.out or ""), f"The request of step {entry.name!r}", "event")
        fields = read_request(data)
        if fields is None:  # sent by notify, not to the URL
            return WebhookResult(False, WebhookRequest("POST", joined_headers({}), read_event_data(data)))
        body = from_base64(fields.get("body") or "")
        return WebhookResult(
            False, WebhookRequest(fields["method"], joined_headers(fields.get("header")), body)
        )
