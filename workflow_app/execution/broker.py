"""The seam between workflows and whatever delivers their messages, and what only some brokers can do."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from enum import Enum
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

from django.db import connections
from django.utils.module_loading import import_string

from ..conf import EMBEDDED, QSTASH, conf
from ..exceptions import BrokerError, RetryAfterError, UnsupportedFeature
from ..protocol import commands
from ..protocol.history import Entry
from ..protocol.messages import RunAddress
from ..protocol.options import RunOptions
from ..protocol.reports import DeliveryReport
from ..protocol.requests import Request
from ..protocol.schedules import Ticks
from ..protocol.settings import StepSettings
from .listings import FailedRun, FlowKey, Queue, RunFilter, RunLog, Waiter, Woken

T = TypeVar("T", StepSettings, RunOptions)

TITLES = {EMBEDDED: "The embedded engine", QSTASH: "QStash"}
_CLASSES = {EMBEDDED: "workflow_app.engine.broker.Engine", QSTASH: "workflow_app.qstash.broker.QStash"}
_import = cache(import_string)


class Published(NamedTuple):
    message_id: str
    deduplicated: bool = False
    # The run that stands in for a start, if the broker says
    holder: RunAddress | None = None
    # Whether that is by a debounce key or an exclusive key, and not by its id
    by_key: bool = False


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
    def publish(self, commands: Sequence[commands.Publication]) -> list[Published]: ...

    @abstractmethod
    def wait(self, command: commands.Wait) -> None: ...

    def open_transactions(self) -> int:
        """In the delivery's thread, on all databases."""
        return sum(len(each.atomic_blocks) for each in connections.all(initialized_only=True))

    def begin_step(self) -> None:  # noqa: B027
        """A step's function is called next."""

    def end_step(self, result: commands.SaveStep | None) -> bool:
        """A step's function has ended. Returns whether its thread is as a replay would find it."""
        return False

    def commit(self, report: DeliveryReport, members: range) -> Request | None:
        """The delivery has given all its commands. Returns the next, if the same call is to make it."""
        return None

    def control(self, command: commands.Control) -> None:
        """Only asked of a broker that has the command's feature."""
        raise NotImplementedError

    @abstractmethod
    def notify(self, command: commands.Notify) -> Woken: ...

    @abstractmethod
    def history(self, run_id: str) -> list[Entry] | None:
        """``None`` once the run is over."""

    @abstractmethod
    def finish(self, command: commands.EndRun) -> bool:
        """End a run, and return whether it was still live."""

    @abstractmethod
    def webhook_url(self, run_id: str, event_id: str) -> str: ...

    def take_care(self, command: commands.TakeCare) -> bool:
        """It takes effect at once. Returns whether the run is still live."""
        return True


class Broker(Publisher):
    # Whether it reports how runs end. Otherwise the view does, from what it sees.
    reports_endings: ClassVar[bool] = False
    # Whether its runs are rows in the project's database: it then joins transactions, and never lags.
    is_local: ClassVar[bool] = False

    def __init__(self, region: str | None = None) -> None:
        """A delivery gives its ``region``, so that its run stays there."""

    def successors(self, run_ids: Sequence[str]) -> dict[str, str]:
        """For each id whose run it knows to have gone on under another id, the newest of those."""
        return {}

    @abstractmethod
    def live_descendants(self, run_ids: Collection[str]) -> list[str]:
        """The ids of the live runs below these, oldest first."""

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
    def retry(
        self, failed: FailedRun, overrides: RunOptions, *, restart: bool, force: bool = False
    ) -> RunAddress:
        """Resume or restart a failed run. Here and below, ``force`` passes over undos that it owes."""

    def resume_canceled(self, run_id: str, overrides: RunOptions) -> RunAddress | None:
        """``None`` if the run is not canceled, or the broker cannot take a cancel back."""
        return None

    def pause_run(self, run_id: str, *, is_paused: bool) -> None:
        """See ``Feature.RUN_PAUSES``."""
        raise NotImplementedError

    def rerun(self, run_id: str, step: str, *, force: bool = False) -> RunAddress:
        """Start a run from the newest of that id, with its results before ``step``. See ``Feature.RERUN``."""
        raise NotImplementedError

    @abstractmethod
    def discard(self, dlq_ids: Sequence[str], *, force: bool = False) -> int:
        """Make failed runs no longer resumable, and return how many."""

    @abstractmethod
    def flow_keys(self, search: str = "") -> list[FlowKey]: ...

    def queues(self) -> list[Queue]:
        return []

    def paused_workflows(self) -> list[str]:
        return []

    @abstractmethod
    def pause(self, command: commands.SetPaused) -> None: ...

    @abstractmethod
    def pin(self, command: commands.PinLimits) -> None: ...


class Feature(Enum):
    """Each is its wording, the way round it, and its broker if not the engine. See docs/qstash.md."""

    WORKERS = "workers", "It delivers to your web server: a worker only sends the outbox."
    LOCAL_RUNS = "finding runs in the project's database", "Turn RECORD on, to use the records."
    HOSTED_WEBHOOKS = "webhooks at the broker's own address", "Include workflow_app.urls.", QSTASH
    HEAD_AND_OPTIONS = "calls with HEAD or OPTIONS", "Send the request from a step of your own."
    TIMEOUT = "timeouts on steps", "Give the timeout to whatever the step waits for."
    QUEUE = "queues", "Leave the queue out, or serve the workflow at another address."
    PRIORITY = "priority", ""
    FAIRNESS_KEY = "fairness keys", ""
    SEVERAL_LIMITS = "several limits on one step", "Give the step one FlowControl."
    PAUSES = "pausing a queue or a workflow", "Pause a flow-control key."
    RUN_PAUSES = "pausing a run", "Give the run a flow-control key of its own, and pause that."
    EXCLUSIVE = "exclusive keys", "Use the key as the run_id, which skips a trigger while that run is live."
    RACE = "races", "Wait for one event, whose data says what happened, with a timeout."
    LARGE_MAPS = "maps of more than 1,000 children", "Give each child several items."
    MAP_PARALLELISM = "parallelism on a map", "Give the map flow_control instead."
    CONTINUE_AS_NEW = "continue_as_new", "Trigger a new run from the last step."
    DEBOUNCE = "debouncing", "Trigger with a delay and a run_id, and read the newest data in a step."
    UNIQUE_FOR = "unique_for", "Keep the ids that you have handled in a table of your own."
    RUN_TIMEOUT = "run_timeout", "Give the run's waits and calls timeouts of their own."
    EXPIRES = "expires", "Pass the moment in the payload, and let the run compare it in a step."
    EXPIRES_AT = EXPIRES
    EVENT_KEYS = "idempotency keys on events", "Give each wait an event id of its own."
    RERUN = "rerunning from a step", "Resume or restart a failed run, or trigger a new one."
    INTERVALS = "schedules with every", "Give a cron expression."
    DAYS_BY_POSITION = (
        "L and # in cron",
        "Tick on every day that could match, and check context.scheduled_for.",
    )
    QUEUED_TICKS = "schedules that queue their ticks", "Let them skip or allow an overlap."
    TASKS = "django.tasks", "Declare the function with @job."

    def __init__(self, wording: str, way_round: str, broker: str = EMBEDDED) -> None:
        self.wording = wording
        self.way_round = way_round
        self.brokers = (broker,)

    @property
    def is_active(self) -> bool:
        """Whether the broker in use has it. Under the test kit, that is the engine."""
        return conf.broker in self.brokers

    @property
    def is_configured(self) -> bool:
        """Whether the broker that the settings name has it, also under the test kit."""
        return conf.configured_broker in self.brokers

    def require(self) -> None:
        """Asks the configured broker, so that a test fails where production would."""
        if not self.is_configured:
            title = TITLES[conf.configured_broker]
            raise UnsupportedFeature(f"{title} does not support {self.wording}. {self.way_round}")


def require_ticks(ticks: Ticks) -> None:
    if ticks.cron is None:
        Feature.INTERVALS.require()
        return
    _, _, day, _, weekday = ticks.cron.upper().split()
    if {"L", "#"} & set(day + weekday):
        Feature.DAYS_BY_POSITION.require()


def usable(value: T) -> T:
    """Settings or options, if the broker has the features that are named after their fields.

    A feature without a way round it is only a hint, which a broker that lacks it goes without.
    """
    if isinstance(value, StepSettings) and len(value.flow_controls) > 1:
        Feature.SEVERAL_LIMITS.require()
    changes: dict[str, Any] = {}
    for name, given in value.given.items():
        feature = Feature.__members__.get(name.upper())
        if isinstance(given, StepSettings):
            changes[name] = usable(given)
        elif feature and feature.way_round:
            feature.require()
        elif feature and not feature.is_active:
            changes[name] = None
    return replace(value, **changes) if changes else value


def get_broker(region: str | None = None) -> Broker:
    """The broker that the settings name."""
    broker: Broker = _import(_CLASSES[conf.broker])(region)
    return broker


def broker_class() -> type[Broker]:
    """For its attributes. Unlike ``get_broker``, it works without QStash's token."""
    return cast(type[Broker], _import(_CLASSES[conf.broker]))
