"""What a broker does."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from ..exceptions import BrokerError, RetryAfterError
from ..protocol.commands import (
    Control,
    EndRun,
    Notify,
    PinLimits,
    Publication,
    SaveStep,
    SetPaused,
    TakeCare,
    Wait,
)
from ..protocol.history import Entry
from ..protocol.messages import RunAddress
from ..protocol.options import RunOptions
from ..protocol.requests import Request
from ..reporting.reports import DeliveryReport
from .notifications import Notified
from .queues import Queue
from .results import FailedRun, FlowKey, RunFilter, RunLog, Waiter


class Published(NamedTuple):
    message_id: str
    deduplicated: bool = False
    # The run that stands in for a start, if the broker says
    holder: RunAddress | None = None


class OutcomeUnknown(BrokerError):
    """The broker may have acted on a request that must not act twice, so it was not sent again."""


class PartlyPublished(BrokerError):
    """The broker took only some of a batch's runs. Those must not be sent again."""

    def __init__(self, message: str, status: int | None = None, accepted: Sequence[int] = ()) -> None:
        super().__init__(message, status)
        # Their positions in the batch
        self.accepted = accepted


class QuotaSpent(BrokerError, RetryAfterError):
    """The day's messages are used up. A delivery that meets this asks to be retried when they reset."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        Exception.__init__(self, message)
        self.status = 429
        self.retry_after = retry_after


class Publisher(ABC):
    """The part of a broker that a delivery needs. A refusal raises ``BrokerError``."""

    # Whether the delivery is only a replay, which must leave its run as it is
    is_dry_run: ClassVar[bool] = False
    # Whether ``commit`` may ever answer with another delivery
    goes_on = False

    @abstractmethod
    def publish(self, commands: Sequence[Publication]) -> list[Published]: ...

    @abstractmethod
    def wait(self, command: Wait) -> None: ...

    def end_step(self, result: SaveStep | None) -> bool:
        """A step's function has ended. Returns whether its thread is as a replay would find it."""
        return False

    def commit(self, report: DeliveryReport, members: range) -> Request | None:
        """The delivery has given all its commands. Returns the next, if the same call is to make it."""
        return None

    def control(self, command: Control) -> None:
        """Only asked of a broker that has the command's feature."""
        raise NotImplementedError

    @abstractmethod
    def notify(self, command: Notify) -> list[Notified]:
        """Returns who was woken."""

    @abstractmethod
    def history(self, run_id: str) -> list[Entry] | None:
        """``None`` once the run is over."""

    @abstractmethod
    def finish(self, command: EndRun) -> bool:
        """End a run, and return whether it was still live."""

    @abstractmethod
    def webhook_url(self, run_id: str, event_id: str) -> str: ...

    def take_care(self, command: TakeCare) -> bool:
        """It takes effect at once. Returns whether the run is still live."""
        return True


class Broker(Publisher):
    # Whether it reports how runs end. Otherwise the view does, from what it sees.
    reports_endings: ClassVar[bool] = False

    @abstractmethod
    def waiters(self, event_id: str) -> list[Waiter]: ...

    @abstractmethod
    def cancel(self, run_ids: Sequence[str], *, force: bool = False) -> int:
        """Cancel these runs, and return how many were live. With ``force``, no undo executes."""

    @abstractmethod
    def cancel_workflow(self, url: str, limit: int, *, force: bool = False) -> int:
        """Cancel up to ``limit`` live runs of a workflow, and return how many."""

    def report_canceled(self, runs: Sequence[RunAddress], count: int) -> None:
        """Report those of ``runs`` that were among ``count`` canceled, unless it ``reports_endings``."""

    @abstractmethod
    def logs(self, runs: RunFilter) -> Iterator[RunLog]:
        """Newest first. Like ``failed``, it reads each page when that is needed."""

    @abstractmethod
    def failed(self, runs: RunFilter) -> Iterator[FailedRun]: ...

    @abstractmethod
    def retry(self, failed: FailedRun, overrides: RunOptions, *, restart: bool) -> RunAddress:
        """Resume or restart a failed run, and return the new one."""

    def rerun(self, run_id: str, step: str) -> RunAddress:
        """Start a run from the newest of that id, with its results before ``step``. See ``Feature.RERUN``."""
        raise NotImplementedError

    @abstractmethod
    def discard(self, dlq_ids: Sequence[str]) -> int:
        """Make failed runs no longer resumable, and return how many."""

    @abstractmethod
    def flow_keys(self, search: str = "") -> list[FlowKey]: ...

    def queues(self) -> list[Queue]:
        return []

    def paused_workflows(self) -> list[str]:
        return []

    @abstractmethod
    def pause(self, command: SetPaused) -> None: ...

    @abstractmethod
    def pin(self, command: PinLimits) -> None: ...
