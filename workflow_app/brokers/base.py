"""What a broker does. Replies keep QStash's JSON shapes, so one reader serves both brokers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from ..protocol.headers import Headers
from ..protocol.history import Entry
from ..protocol.messages import Message

T = TypeVar("T")

Json = dict[str, Any]
# QStash's query parameters, each with its values: any of a parameter's, and all of the parameters
Filters = Mapping[str, Sequence[str]]


class Published(NamedTuple):
    message_id: str
    deduplicated: bool = False


class Page(NamedTuple):
    items: list[Json]
    cursor: str


class Publisher(ABC):
    """The part of a broker that a delivery needs. A refusal raises ``BrokerError``."""

    @abstractmethod
    def publish(self, messages: Sequence[Message]) -> list[Published]: ...

    @abstractmethod
    def wait(self, event_id: str, message: Message) -> None: ...

    @abstractmethod
    def notify(self, event_id: str, data: bytes, run_id: str | None = None) -> list[Json]:
        """Wake the event's waiters, and return them. An event for one run is kept until that run waits."""

    @abstractmethod
    def history(self, run_id: str) -> list[Entry] | None:
        """``None`` once the run is over."""

    @abstractmethod
    def finish(self, run_id: str, result: bytes = b"", *, cancel: bool = False) -> bool:
        """End a run, and return whether it was still live."""

    @abstractmethod
    def webhook_url(self, run_id: str, event_id: str) -> str: ...


class Broker(Publisher):
    # Whether it reports how runs end. Otherwise the view does, from what it sees.
    reports_endings: ClassVar[bool] = False

    @abstractmethod
    def with_transaction(self, operation: Callable[[], T]) -> T | None:
        """Make ``operation`` count only if the caller's transaction commits. ``None`` if it is put off."""

    @abstractmethod
    def waiters(self, event_id: str) -> list[Json]: ...

    @abstractmethod
    def cancel(self, filters: Filters) -> int:
        """Cancel up to a page of live runs, and return how many."""

    @abstractmethod
    def logs(self, filters: Filters) -> Page: ...

    @abstractmethod
    def failed(self, filters: Filters) -> Page: ...

    @abstractmethod
    def retry(self, failed: Json, overrides: Headers, *, restart: bool) -> Json:
        """Resume or restart an item of ``failed``, and return the new run's id and creation time."""

    @abstractmethod
    def discard(self, dlq_ids: Sequence[str]) -> int:
        """Make failed runs no longer resumable, and return how many."""

    @abstractmethod
    def flow_keys(self, search: str = "") -> list[Json]: ...
