"""What happened, as values. Executor and brokers report; signals, logs and records listen."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum

from .answers import Answer
from .commands import Care, StartRun
from .decision import Decision
from .messages import RunAddress
from .requests import Request

# Seconds after which a step that is still executing is reported as running
SLOW_STEP = 0.25
ALL_STEPS = 2**31 - 1


class RunState(str, Enum):
    QUEUED = "queued"
    RUNNING = "running"
    SLEEPING = "sleeping"
    WAITING = "waiting"
    # Only in a status
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELED = "canceled"
    # Of a generation: the run goes on under the same id.
    CONTINUED = "continued"

    def __str__(self) -> str:
        return self.value


class StepState(str, Enum):
    QUEUED = "queued"
    RUNNING = "running"
    RETRYING = "retrying"
    SLEEPING = "sleeping"
    WAITING = "waiting"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELED = "canceled"

    def __str__(self) -> str:
        return self.value


def live_state(open_steps: Collection[str], idle: RunState = RunState.RUNNING) -> RunState:
    """A live run is in the state of its busiest open step, or ``idle`` if it has none."""
    if not open_steps:
        return idle
    if any(state not in (StepState.SLEEPING, StepState.WAITING) for state in open_steps):
        return RunState.RUNNING
    return RunState.WAITING if StepState.WAITING in open_steps else RunState.SLEEPING


@dataclass(slots=True)
class StepReport:
    """Where a delivery left a step. ``subject`` is the awaited event, the called URL or the child's id."""

    number: int
    name: str
    kind: str
    group_size: int = 1
    state: StepState = StepState.QUEUED
    out: str | None = None
    due: float | None = None
    subject: str = ""
    flow_key: str = ""
    in_race: bool = False
    # Seconds that it took here, if it was executed
    duration: float | None = None
    # Of a failure that has become its result
    stack: str = ""


@dataclass(slots=True)
class RunQueued:
    run: RunAddress
    at: float
    due: float
    first_message_id: str | None = None
    payload: bytes = b""
    labels: list[str] = field(default_factory=list)
    flow_key: str = ""
    parent: RunAddress | None = None
    # The failed run that it resumes or restarts
    origin_id: str = ""
    # How many of that run's steps it goes on from
    carried_steps: int = 0
    # It is resumed past its first delivery, which would tell of its start.
    is_under_way: bool = False
    # It was queued before, and a debounced trigger has changed its payload and when it is due.
    is_postponed: bool = False
    # Its workflow's path in this project, or nothing, from a broker that knows
    path: str | None = None

    @classmethod
    def of(cls, start: StartRun, message_id: str, now: float, created_ms: int | None = None) -> "RunQueued":
        run, options = RunAddress(start.run.run_id, start.run.url, created_ms), start.options
        parent = start.invoker.run if start.invoker else None
        due, flow_key = options.timing.due(now), options.settings.flow_key
        return cls(run, now, due, message_id or None, start.body, options.labels, flow_key, parent)


@dataclass(slots=True)
class RunEnded:
    """``result`` is JSON text. Without ``run.created_ms``, it is about the newest run of that id."""

    run: RunAddress
    at: float
    state: RunState
    result: str | None = None
    error: str = ""
    # The delivery that ended it, if that was made in this process
    request: Request | None = None


@dataclass(slots=True)
class StepStarted:
    """A delivery is still in flight, executing this step."""

    request: Request
    step: StepReport
    started_at: float


@dataclass(slots=True)
class DeliveryReport:
    """One request, and all that came of it."""

    request: Request
    started_at: float
    ended_at: float = 0
    answer: Answer = field(default=Answer(0))
    # What failed it, or an interrupt that came after its step's result. Only tests and replays keep it.
    exception: BaseException | None = None
    error_class: type | None = None
    is_logged: bool = False
    # The step whose recorded failure the workflow has let escape
    cause: str = ""
    # The step that it executed, handed to the broker or asked settings for
    step: StepReport | None = None
    # The members of the group that it planned
    planned: list[StepReport] = field(default_factory=list)
    # The step that the workflow reached with a pending result
    upcoming: StepReport | None = None
    decision: Decision | None = None
    warnings: list[str] = field(default_factory=list)
    # Why the run may stand still although the answer is 200
    stall: str = ""
    ending: RunEnded | None = None
    # Of a failure: where it leaves the run's sagas, if the workflow got far enough to tell
    care: Care | None = None
    # Of a failure callback: the step whose last attempt was not known to be its last
    exhausted: str | None = None


Report = RunQueued | RunEnded | StepStarted | DeliveryReport


def address_of(report: Report) -> RunAddress:
    return report.run if isinstance(report, RunQueued | RunEnded) else report.request.run
