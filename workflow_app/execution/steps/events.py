"""The steps that wait for an event, and that send one."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ...brokers.notifications import read_notified, woken, write_notified
from ...brokers.results import Waiter
from ...codecs import chain
from ...host import clock
from ...protocol import commands, values
from ...protocol.durations import Duration, format_duration, to_seconds
from ...protocol.generics import Value
from ...protocol.history import NOTIFY, WAIT, StepEntry, from_base64
from ...protocol.messages import Timing
from ...protocol.names import Key, check_event_id, full_run_id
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
        replies = attempt.broker.notify(commands.Notify(self.event_id, data, self.run_id))
        written = list(map(write_notified, replies))
        return values.dumps(
            {"eventId": self.event_id, "eventData": values.decode(data), "notifyResponse": written}
        )

    def read(self, entry: StepEntry) -> list[Waiter]:
        return woken(map(read_notified, values.decode(entry.out).get("notifyResponse") or []))
