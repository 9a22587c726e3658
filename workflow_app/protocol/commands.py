"""What the executor and the client ask of a broker.

The engine applies a command as it is. ``qstash.encode`` writes it as QStash's headers and JSON,
and ``engine.api.decode`` reads those into a command again.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from . import values
from .headers import JSON, Headers
from .messages import AT_ONCE, RunAddress, StepAddress, Timing
from .options import RunOptions
from .settings import NO_SETTINGS, StepSettings

MAX_INVOKE_DEPTH = 100


class Invoker(NamedTuple):
    """The run that waits for a child, and the step at which it waits."""

    run: RunAddress
    step: StepAddress
    # The engine's note of the race or the map that the child belongs to
    membership: dict[str, Any] = {}


class HttpRequest(NamedTuple):
    """What the broker is to send as it is. A ``timeout`` of 0 is the broker's own."""

    method: str
    url: str
    headers: Headers
    body: bytes
    timeout: float = 0


class Recipient(NamedTuple):
    """Who is told of a call's answer or a run's failure, with which headers and under which settings."""

    url: str
    headers: Headers = {}
    settings: StepSettings = NO_SETTINGS


class ForeignStart(NamedTuple):
    """How a start that came through the HTTP API may differ from this app's own."""

    failure_callback: Recipient | None
    fetches_history: bool
    # Whether it is a trigger, which the endpoint's SDK has to confirm
    awaits_sdk: bool


@dataclass(frozen=True, slots=True)
class StartRun:
    run: RunAddress
    body: bytes
    options: RunOptions = field(default_factory=RunOptions)
    invoker: Invoker | None = None
    content_type: str = JSON
    # Whether it repeats a trigger, now that the workflow has accepted it
    confirms_trigger: bool = False
    foreign: ForeignStart | None = None
    # Whether the run's id was just generated, so that no earlier run or early event needs to be looked for
    has_new_id: bool = field(default=False, compare=False)
    # Whether the caller has the run's id already, which must then lead to any run that takes the trigger in
    is_put_off: bool = field(default=False, compare=False)


@dataclass(frozen=True, slots=True)
class SaveStep:
    """Add a step's result to the history, and deliver that with ``settings`` over the run's."""

    run: RunAddress
    body: bytes
    settings: StepSettings = NO_SETTINGS
    timing: Timing = AT_ONCE


class PlanStep(SaveStep):
    """Add a member of a group to the history. Its delivery executes the member."""


@dataclass(frozen=True, slots=True)
class RequestSettings:
    """Deliver the history again, with ``settings`` over the run's."""

    run: RunAddress
    body: bytes
    settings: StepSettings
    timing: Timing = AT_ONCE
    deduplicates: bool = True

    @classmethod
    def of(cls, run: RunAddress, number: int, settings: StepSettings) -> "RequestSettings":
        body = values.dumps({"targetStep": number, "invokeCount": run.invoke_count})
        return cls(run, body.encode(), settings)


@dataclass(frozen=True, slots=True)
class SendCall:
    """Send a request under ``settings``. Another SDK names the step in ``callback``, in its own way."""

    run: RunAddress
    step: StepAddress | None
    request: HttpRequest
    settings: StepSettings
    callback: Recipient
    timing: Timing = AT_ONCE

    @property
    def body(self) -> bytes:
        return self.request.body


@dataclass(frozen=True, slots=True)
class SendMessage:
    """A plain message, which belongs to no run. Those with the same ``identity`` are duplicates."""

    request: HttpRequest
    options: RunOptions = field(default_factory=RunOptions)
    identity: bytes = b""
    failure_callback: Recipient | None = None

    @property
    def body(self) -> bytes:
        return self.request.body


@dataclass(frozen=True, slots=True)
class Wait:
    run: RunAddress
    step: StepAddress
    event_id: str
    timeout: float


@dataclass(frozen=True, slots=True)
class EndRun:
    run_id: str
    result: bytes = b""
    cancel: bool = False


@dataclass(frozen=True, slots=True)
class Notify:
    """Wake the event's waiters. An event for one run is kept until that run waits."""

    event_id: str
    data: bytes
    run_id: str | None = None
    # Of the events with the same key, a run receives only one.
    idempotency_key: str | None = None


@dataclass(frozen=True, slots=True)
class SetPaused:
    """Pause or resume the deliveries under a key."""

    key: str
    is_paused: bool


@dataclass(frozen=True, slots=True)
class PinLimits:
    """Override the given limits of a key. With none given, the limits in the code apply again."""

    key: str
    parallelism: int | None = None
    rate: int | None = None
    period: int | None = None

    @property
    def given(self) -> dict[str, int]:
        limits = {"parallelism": self.parallelism, "rate": self.rate, "period": self.period}
        return {name: limit for name, limit in limits.items() if limit is not None}


class Care(IntEnum):
    """How much a run's workflow wants to be asked before the engine ends the run."""

    NONE = 0
    # A last attempt that is cut off is delivered once more, for its step to record the failure.
    CATCHES = 1
    # The run is in a saga. If it is canceled or times out, it is delivered once more to execute its undos.
    UNDOES = 2
    # The run is canceled or has timed out, and waits for its attempts in flight.
    STOPPING = 3
    UNDOING = 4
    # The run has failed at the end of its undos, so there is nothing to resume.
    UNDONE = 5


@dataclass(frozen=True, slots=True)
class TakeCare:
    """What the engine must know before a step begins."""

    run: RunAddress
    care: Care
    # Of the delivery's history. Only a delivery that has all of it can tell that a saga is over.
    history_length: int
    # If the step is an undo: the numbers of its saga's first step, and of itself
    undoes: tuple[int, int] | None = None
    # Of a rerun: the id of the first result of each saga that it is in, if it shares that with other runs
    shared: tuple[str, ...] = ()


class Contender(NamedTuple):
    """A member of a race. It ends when its time is up, its event comes or its child ends."""

    step: StepAddress
    timing: Timing = AT_ONCE
    event_id: str | None = None
    start: StartRun | None = None
    # The fields of a stub's result, with which it ends at once
    result: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class StartRace:
    run: RunAddress
    contenders: list[Contender]

    @property
    def step(self) -> StepAddress:
        return self.contenders[0].step


@dataclass(frozen=True, slots=True)
class StartMap:
    """Start a run like ``child`` for each payload, with its position added to the id."""

    run: RunAddress
    step: StepAddress
    child: StartRun
    # Each is JSON.
    payloads: list[str]
    parallelism: int | None


@dataclass(frozen=True, slots=True)
class ContinueRun:
    run: RunAddress
    step: StepAddress
    body: bytes
    # The run's headers that change
    headers: Headers = field(default_factory=dict)


# The commands that only the engine knows
Control = StartRace | StartMap | ContinueRun
# The commands that queue a message, and can be published together
Publication = StartRun | SaveStep | RequestSettings | SendCall | SendMessage
# What a delivery in a worker asks for, to be committed with its acknowledgement
Buffered = Publication | Wait | EndRun | Control
