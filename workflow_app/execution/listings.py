"""What a broker says about runs, events and limits, and how it is asked, as values."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta, timezone
from typing import Any, Literal

from ..host import clock
from ..protocol import headers as h
from ..protocol import values
from ..protocol.answers import Answer
from ..protocol.history import RUN, SLEEPS, WAITS, StepEntry
from ..protocol.messages import RunAddress
from ..protocol.reports import RunState, StepState, live_state
from ..protocol.results import is_failure
from ..protocol.wire import joined_headers, titled_headers

Json = dict[str, Any]
EventOutcome = Literal["woke", "kept", "duplicate", "ended", "lost"]

# To a broker, every live run is running.
BROKER_STATES = (RunState.RUNNING, RunState.SUCCEEDED, RunState.FAILED, RunState.CANCELED)


def moment(milliseconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(milliseconds / 1000, timezone.utc) if milliseconds else None


@dataclass(frozen=True)
class RunFilter:
    """Selects the runs that meet every field which is not ``None``, with any one of a list's values."""

    run_ids: Sequence[str] | None = None
    url: str | None = None
    labels: Sequence[str] | None = None
    state: RunState | None = None
    since_ms: int | None = None
    until_ms: int | None = None
    page_size: int | None = None


@dataclass(frozen=True)
class StepLog:
    number: int
    name: str
    kind: str
    state: str
    output: Any
    created_at: datetime | None
    # As in the history, except that an event's data is text
    entry: StepEntry = field(repr=False, compare=False)
    # Of a wait that goes on
    event_id: str = field(repr=False, compare=False)
    deadline: float | None = field(repr=False, compare=False)

    @classmethod
    def of(
        cls, entry: StepEntry, state: StepState, at_ms: int | None, event_id: str, deadline: float | None
    ) -> "StepLog":
        output = values.decode(entry.out)
        # To the broker, an exception that ``catch`` named is a result like any other.
        if entry.kind == RUN and is_failure(entry.out):
            state, [output] = StepState.FAILED, output.values()
        elif entry.is_withdrawn:
            state = StepState.CANCELED
        at = moment(at_ms)
        return cls(entry.number, entry.name, entry.kind, state.value, output, at, entry, event_id, deadline)

    @property
    def pending_state(self) -> StepState | None:
        """What it is doing, or ``None`` once it has its result."""
        if self.state == StepState.SUCCEEDED or self.entry.is_withdrawn or is_failure(self.entry.out):
            return None
        if self.kind in SLEEPS:
            return StepState.SLEEPING
        return StepState.WAITING if self.kind in WAITS else StepState.RUNNING


@dataclass(frozen=True)
class FailedAttempt:
    status: int
    message: str
    step: str | None
    at: datetime | None
    # Whether no retry follows it
    is_last: bool = field(default=False, compare=False)


def run_error(last: Answer, attempts: Sequence[FailedAttempt]) -> str:
    """Why a run failed, by its last answer or, if that says nothing, by its last attempt."""
    return (
        attempts[-1].message if attempts and not (last.response and last.response.body) else str(last.error)
    )


@dataclass(frozen=True)
class _ListedRun:
    run_id: str
    url: str
    created_at: datetime | None
    labels: list[str]
    payload: Any
    # The text behind the payload, which may be encrypted or a reference
    stored_payload: str = field(default="", kw_only=True, repr=False, compare=False)

    @property
    def address(self) -> RunAddress:
        created_ms = round(self.created_at.timestamp() * 1000) if self.created_at else None
        return RunAddress(self.run_id, self.url, created_ms)


@dataclass(frozen=True)
class RunLog(_ListedRun):
    """A run as the broker knows it."""

    state: RunState
    ended_at: datetime | None
    result: Any
    error: str | None
    steps: list[StepLog]
    # Of the deliveries that have not succeeded
    failed_attempts: list[FailedAttempt]
    parent_id: str | None
    first_message_id: str | None = field(repr=False, compare=False)
    awaits_delivery: bool = field(repr=False, compare=False)
    stored_result: str = field(default="", kw_only=True, repr=False, compare=False)

    @property
    def detailed_state(self) -> RunState:
        """Like ``state``, but it tells apart the runs that are queued, sleeping or waiting."""
        if self.state is not RunState.RUNNING:
            return self.state
        idle = RunState.RUNNING if self.steps or self.failed_attempts else RunState.QUEUED
        pending = [state for step in self.steps if (state := step.pending_state)]
        return live_state(pending, idle if self.awaits_delivery else RunState.WAITING)


@dataclass(frozen=True)
class FailedRun(_ListedRun):
    """A failed run that can still be resumed or restarted."""

    dlq_id: str
    status: int
    message: str
    step: str | None


@dataclass(frozen=True)
class RunStatus:
    """Where a run stands. If it was resumed, ``run_id`` is that of the run that continues it."""

    run_id: str
    state: RunState
    # The step that it is at, or that failed it
    step: str | None = None
    # The last value that a step gave to ``context.progress``
    progress: Any = None
    result: Any = None
    error: str | None = None
    # Why it stands where it does, in a sentence, while it is live
    reason: str | None = None

    @property
    def paused(self) -> bool:
        return self.state is RunState.PAUSED

    @property
    def has_ended(self) -> bool:
        return self.state in (RunState.SUCCEEDED, RunState.FAILED, RunState.CANCELED)


@dataclass(frozen=True)
class FlowKey:
    """A flow-control key: its limits, and how full it is."""

    key: str
    parallelism: int
    rate: int
    period: int
    running: int
    started_in_period: int
    backlog: int
    # In Unix seconds
    period_start: int = field(default=0, repr=False, compare=False)
    is_paused: bool = False
    # Those of "parallelism" and "rate" that set_limit() has overridden
    pinned: tuple[str, ...] = ()


@dataclass(frozen=True)
class Queue:
    name: str
    # The messages that are due and have not started, and since when the oldest has been
    backlog: int
    oldest_due: datetime | None
    # How many live workers serve it
    workers: int
    is_paused: bool

    @property
    def age(self) -> timedelta:
        return timedelta(seconds=max(clock.now() - self.oldest_due.timestamp(), 0) if self.oldest_due else 0)


@dataclass(frozen=True)
class Waiter:
    """A run that waits for an event, or that an event woke."""

    run_id: str
    url: str
    deadline: datetime | None


class Woken(list[Waiter]):
    """The waiters that an event woke. ``errors`` says, by run id, why others could not be woken."""

    def __init__(self, replies: Sequence[Json] = (), outcome: EventOutcome | None = None) -> None:
        # In QStash's JSON, which is also how a history keeps them
        self.replies = replies
        self.errors: dict[str, str] = {}
        for reply in replies:
            waiter = read_waiter(reply.get("waiter") or {})
            run_id = reply.get("workflowRunId") or waiter.run_id
            if reply.get("error"):
                self.errors[run_id or "a run"] = str(reply["error"])
            elif waiter.url:  # an event that was only kept for its run woke nobody
                self.append(replace(waiter, run_id=run_id))
        # What became of the event, if that is known
        self.outcome: EventOutcome | None = "woke" if self else outcome


def read_waiter(item: Json) -> Waiter:
    run_id = joined_headers(item.get("headers")).get(h.RUN_ID, "")
    return Waiter(run_id, item.get("url", ""), moment((item.get("deadline") or 0) * 1000))


def write_waiter(waiter: Waiter) -> Json:
    deadline = int(waiter.deadline.timestamp()) if waiter.deadline else 0
    headers = titled_headers({h.RUN_ID: waiter.run_id})
    return {"url": waiter.url, "headers": headers, "deadline": deadline, "timeoutUrl": waiter.url}


@dataclass(frozen=True)
class StreamEvent:
    """Progress and the end are not stored, and have the offset of the event before them."""

    offset: int
    kind: Literal["data", "rollback", "progress", "end"]
    step: str | None = None
    attempt: str | None = None
    value: Any = None
