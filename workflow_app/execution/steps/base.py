"""What every step kind has, and the two ways in which a step gets its result."""

import threading
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ...conf import conf
from ...host.stopping import Stop
from ...protocol import values
from ...protocol.commands import Contender
from ...protocol.history import StepEntry
from ...protocol.messages import AT_ONCE, RunAddress, StepAddress, Timing, step_fields
from ...protocol.names import check_step_name
from ...protocol.reports import StepReport
from ...protocol.requests import Request
from ...protocol.settings import NO_SETTINGS, StepSettings
from ..broker import Publisher, usable
from ..emitting import Emitter, Store

T_co = TypeVar("T_co", covariant=True)

# Calls the function in a transaction and keeps its text under the key, or returns the text already kept.
Receipts = Callable[[str, str, Callable[[], str]], str]

# Stands for the result of a member that has lost its race
WITHDRAWN = object()

_opening = threading.Lock()


@dataclass(slots=True)
class Attempt:
    """One try at a step. The step adds what it waits for to ``report``."""

    request: Request
    report: StepReport
    broker: Publisher
    once: Receipts
    idempotency_key: Callable[[], str]
    # Raises again whatever ended the delivery inside the step, in case its function swallowed that
    raise_if_stopped: Callable[[], None]
    stop: Stop
    # Nothing in a replay, which leaves the stream as it is
    streams: Callable[[], Store] | None = None
    # Whether another thread could not write to the stream, as inside a test's transaction
    writes_inline: bool = False
    emitter: Emitter | None = None

    @property
    def run(self) -> RunAddress:
        return self.request.run

    def open_stream(self) -> Emitter | None:
        with _opening:  # the step's own threads may emit too
            if self.streams and not self.emitter:
                source = (self.run, self.report.name, self.idempotency_key(), self.stop)
                self.emitter = Emitter(self.streams(), *source, is_inline=self.writes_inline)
        return self.emitter

    @property
    def step(self) -> StepAddress:
        step = self.report
        return StepAddress(step.number, step.name, step.kind, step.group_size)


class Step(Generic[T_co]):
    kind: str
    settings: StepSettings = NO_SETTINGS
    # When its message is due
    timing: Timing = AT_ONCE
    in_race = False

    def __init__(self, name: str) -> None:
        self.name = check_step_name(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def details(self) -> dict[str, Any]:
        """What its plan step, and a result made here, say beyond its name and kind."""
        return {}

    def check_features(self) -> None:
        """Raise ``UnsupportedFeature`` if the broker lacks what it needs. None of its group has begun yet."""
        if self.settings.given:
            self.settings = usable(self.settings)

    def contender(self, attempt: Attempt) -> Contender:
        """The step as a member of a race. Only the kinds that can be withdrawn have this."""
        raise NotImplementedError

    @abstractmethod
    def read(self, entry: StepEntry) -> T_co:
        """What the workflow gets for the recorded result."""


class LocalStep(Step[T_co]):
    """A step whose result is made in this delivery."""

    # Whether the workflow goes on with the result, so that the next step's settings can ride on it
    defers_result = True

    @abstractmethod
    def perform(self, attempt: Attempt) -> str | None:
        """Do the work, and return the result's ``out``."""

    def result_body(self, report: StepReport) -> bytes:
        """The message that adds the report's ``out`` to the history."""
        out = {} if report.out is None else {"out": report.out}
        fields = step_fields(report.number, self.name, self.kind, report.group_size)
        body = values.dumps({**fields, **self.details(), **out}).encode()
        values.check_size(len(body), f"The result of step {self.name!r}", conf.MAX_MESSAGE_SIZE)
        return body


class RemoteStep(Step[T_co]):
    """A step that is handed to the broker, which adds its result to the history later."""

    @abstractmethod
    def send(self, attempt: Attempt) -> None: ...
