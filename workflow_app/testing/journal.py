"""What the kit has seen of each run. It needs no records, and keeps exceptions as they were raised."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from itertools import zip_longest
from typing import Any

from ..engine.runs.lifecycle import has_same_history
from ..engine.store import formats
from ..engine.store.histories import load_history
from ..engine.worker.delivery import Delivered
from ..exceptions import Canceling, StepFailed, ValueUnavailable
from ..execution.steps.base import Step as Declaration
from ..models import EngineMessage, EngineRun
from ..protocol.history import CALL, SLEEPS, StepEntry
from ..protocol.reports import RunState, StepReport, StepState
from ..protocol.settings import StepSettings


@dataclass(frozen=True)
class Attempt:
    """One try at a step. For a call, it is one request to the third party."""

    at: datetime
    error: BaseException | None


@dataclass(frozen=True)
class Step:
    """A step as it stood when it was read."""

    name: str
    kind: str
    state: str
    # What the workflow got for it
    result: Any
    # What its last attempt raised, or the StepFailed that ``catch`` made of that
    error: BaseException | None
    attempts: list[Attempt]
    # What the broker applied to its last attempt, with the fields inherited from the run
    settings: StepSettings
    # For each delivery of a step with settings: "ask", "execute", "warn" or "fail"
    decisions: list[str]


@dataclass
class StepTrace:
    report: StepReport
    declaration: Declaration[Any] | None = None
    attempts: list[Attempt] = field(default_factory=list)
    settings: StepSettings = field(default_factory=StepSettings)
    decisions: list[str] = field(default_factory=list)


@dataclass
class RunTrace:
    steps: dict[int, StepTrace] = field(default_factory=dict)
    requests: int = 0
    warnings: list[str] = field(default_factory=list)
    # What the last failed attempt raised
    exception: BaseException | None = None

    def step(self, report: StepReport) -> StepTrace:
        trace = self.steps.setdefault(report.number, StepTrace(report))
        trace.report = report
        return trace


class Journal:
    def __init__(self) -> None:
        self._traces: dict[str, RunTrace] = {}

    def trace(self, run: EngineRun) -> RunTrace:
        if run.id not in self._traces:
            # A resumed run has the steps of the one that it continues, but made none of their attempts.
            earlier = run.parts().filter(is_plain=False, created_ms__lt=run.created_ms)
            origin = earlier.order_by("created_ms").last()
            origin = origin if origin and has_same_history(origin.id, run.id) else None
            trace = self._traces[run.id] = RunTrace()
            for each in self.trace(origin).steps.values() if origin else ():
                state = StepState.QUEUED if each.report.state is StepState.FAILED else each.report.state
                trace.step(replace(each.report, state=state)).declaration = each.declaration
        return self._traces[run.id]

    def note(self, delivered: Delivered, executed: list[Declaration[Any]]) -> None:
        """``executed`` is the workflow's own step, if the delivery got as far as one, or a race's members."""
        claim, message = delivered.claim, delivered.claim.message
        run, at = self.trace(claim.run), datetime.fromtimestamp(claim.claimed_at, timezone.utc)
        if call := run.steps.get(called_step(message)):
            call.attempts.append(Attempt(at, None))
            call.settings = message.settings
        if not (report := delivered.report):
            return
        run.requests += 1
        run.warnings += report.warnings
        if not report.answer.ok and message.kind != EngineMessage.Kind.FAILURE_CALLBACK:
            run.exception = report.exception
        for member, declaration in zip_longest(report.planned, executed if report.planned else []):
            run.step(member).declaration = declaration
        if not report.step:
            return
        step = run.step(report.step)
        if report.decision:
            step.decisions.append(report.decision.action.value)
        if executed:
            step.declaration = executed[0]
            # A call's attempts are its requests, and not the delivery that hands it to the broker.
            if not (executed[0].kind == CALL and report.step.state is StepState.WAITING):
                step.attempts.append(Attempt(at, None if report.answer.ok else report.exception))
                step.settings = report.request.configuration

    def steps(self, run: EngineRun) -> list[Step]:
        history = load_history(run)
        queue = EngineMessage.objects.filter(run=run.id, kind=EngineMessage.Kind.DELIVERY)
        undelivered = set(queue.values_list("position", flat=True))
        if run.state == RunState.CANCELED:  # a cancel deletes the message of the run's last entry
            undelivered.add(run.entry_count - 1)
        steps = []
        for number, trace in sorted(self.trace(run).steps.items()):
            entry = history.result(number)
            # A sleep's result is written at once, and delivered when the sleep is over.
            is_asleep = trace.report.state is StepState.SLEEPING and trace.report.kind in SLEEPS
            if entry and is_asleep and entry.position in undelivered:
                entry = None
            steps.append(_read(trace, entry, run))
        return steps


def called_step(message: EngineMessage) -> int:
    """The number of the call whose request this is, or 0."""
    step = formats.called_step(message.details) if message.kind == EngineMessage.Kind.CALL else None
    return step.number if step else 0


def _read(trace: StepTrace, entry: StepEntry | None, run: EngineRun) -> Step:
    state, result = trace.report.state, None
    error = trace.attempts[-1].error if trace.attempts else None
    if entry and entry.is_withdrawn:
        state = StepState.CANCELED
    elif entry and trace.declaration:
        try:
            state, result = StepState.SUCCEEDED, trace.declaration.read(entry)
        except (StepFailed, ValueUnavailable) as failure:
            state, error = StepState.FAILED, failure
        except Canceling:
            state = StepState.CANCELED
    elif run.state == RunState.CANCELED:
        state = StepState.CANCELED
    name, kind = trace.report.name, trace.report.kind
    return Step(name, kind, state.value, result, error, [*trace.attempts], trace.settings, [*trace.decisions])
