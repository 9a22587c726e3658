"""Finds the runs that today's code would break, without executing a step."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured

from ..codecs.encryption import reveal
from ..conf import conf
from ..exceptions import DivergenceError
from ..execution.steps.base import Step
from ..execution.steps.events import WaitStep
from ..host import targets
from ..models import RunStep
from ..protocol import headers as h
from ..protocol.history import WAIT, StepEntry
from ..protocol.reports import DeliveryReport
from ..protocol.requests import Kind
from ..views import deliver
from .recordings import RecordedStep, Recording, live_recordings, unrecorded_runs
from .replay import (
    DryRunPublisher,
    ExpectedHistory,
    SkippedStep,
    declaring_line,
    raising_line,
    returns_before_first_step,
    shorten,
    with_location,
)

# What is kept of the findings, so that memory does not grow with the number of runs
KEPT_PROBLEMS = 20
KEPT_EXAMPLES = 3


class Verdict(Enum):
    SAFE = "safe"
    BREAKS = "would break"
    UNEXAMINED = "could not be examined"


class Finding(NamedTuple):
    verdict: Verdict
    message: str = ""
    # What findings with one cause share, if their messages differ from run to run
    cause: str = ""


@dataclass
class Problem:
    """The runs that have one cause in common. ``finding`` is that of the first."""

    finding: Finding
    count: int = 0
    examples: list[str] = field(default_factory=list)


@dataclass
class Findings:
    counts: Counter[Verdict] = field(default_factory=Counter)
    problems: dict[tuple[Verdict, str], Problem] = field(default_factory=dict)

    def add(self, run: str, finding: Finding) -> None:
        verdict = finding.verdict
        self.counts[verdict] += 1
        if verdict is Verdict.SAFE:
            return
        key = (verdict, finding.cause or finding.message)
        if key not in self.problems and len(self.problems) >= KEPT_PROBLEMS:
            key, finding = (verdict, ""), Finding(verdict, "For other reasons than those above.")
        problem = self.problems.setdefault(key, Problem(finding))
        problem.count += 1
        if len(problem.examples) < KEPT_EXAMPLES:
            problem.examples.append(run)


@dataclass
class Check:
    """The findings by workflow. ``headers`` stand in for those that the records do not keep."""

    headers: h.Headers = field(default_factory=dict)
    workflows: dict[str, Findings] = field(default_factory=dict)

    def count(self, verdict: Verdict) -> int:
        return sum(findings.counts[verdict] for findings in self.workflows.values())

    def note(self, workflow: str, run: str, finding: Finding) -> None:
        self.workflows.setdefault(workflow, Findings()).add(run, finding)

    def examine(self, recording: Recording, name: str = "") -> None:
        self.note(recording.workflow, name or recording.run_id, judge(recording, self.headers))

    def examine_live_runs(self, progress: Callable[[int], object] = lambda count: None) -> None:
        if not conf.RECORD:
            raise ImproperlyConfigured(
                "No run can be examined while WORKFLOW['RECORD'] is off: only the records know which step "
                "a run is waiting at. Turn it on, or give a folder of exported runs."
            )
        for recording in live_recordings():
            # A run without a path is another project's to check.
            if recording and recording.path:
                self.examine(recording)
            progress(1)
        finding = Finding(Verdict.UNEXAMINED, "It has no record: that was deleted, or RECORD was off.")
        for run_id, workflow in unrecorded_runs():
            self.note(workflow, run_id, finding)


class _NextHistory(ExpectedHistory):
    """A run as its next delivery will find it, whichever message that is."""

    # The member of a group that the pass is to reach
    member: RecordedStep | None = None

    @property
    def own_step(self) -> StepEntry | None:
        return self.member.as_plan if self.member else None

    @property
    def is_repeat(self) -> bool:
        return False

    def result(self, number: int) -> StepEntry | None:
        begun = self.begun.get(number)
        return super().result(number) or (begun.undelivered_result if begun else None)


def judge(recording: Recording, headers: h.Headers) -> Finding:
    if not recording.path:
        return Finding(Verdict.UNEXAMINED, "It is not one of this project's workflows.")
    if not targets.endpoint_at(recording.path):
        path = recording.path.partition("?")[0]
        return Finding(Verdict.BREAKS, f"No workflow is at {path} any more. Keep its URL until its runs end.")
    history = _NextHistory(recording.entries)
    history.expect(recording.steps)
    pending = [step for step in recording.steps if step.has_begun and not history.result(step.number)]
    # A pass reaches one member of a group, and each wait has to be asked for its event.
    waits = [step for step in pending if step.kind == WAIT and step.subject]
    for wait in waits:
        history.member = wait
        if (finding := _judge_pass(recording, history, pending, headers)).verdict is not Verdict.SAFE:
            return finding
    return Finding(Verdict.SAFE) if waits else _judge_pass(recording, history, pending, headers)


def _judge_pass(
    recording: Recording, history: _NextHistory, pending: list[RecordedStep], headers: h.Headers
) -> Finding:
    reached: list[tuple[Step[Any], str]] = []

    def skip(step: Step[Any]) -> SkippedStep:
        reached.append((step, declaring_line()))
        return SkippedStep(step)

    broker = DryRunPublisher()
    request = recording.request(Kind.DELIVERY, headers)
    request.history = history
    report = deliver(recording.path, request, broker, substitute=skip)
    error = report.exception
    if isinstance(error, DivergenceError) and not returns_before_first_step(report):
        return _explain_divergence(error, pending)
    if (broker.canceled or not report.answer.ok) and (missing := recording.explain_missing(headers)):
        return Finding(Verdict.UNEXAMINED, f"The workflow does not accept the replay. {missing}")
    if not report.answer.ok:
        return _explain_failure(report)
    if history.member and reached:
        return _compare_events(history.member, *reached[0])
    return Finding(Verdict.SAFE)


def _explain_divergence(error: DivergenceError, pending: Iterable[RecordedStep]) -> Finding:
    difference = f"Step {error.position}: expected {error.expected}, found {error.found}"
    message = with_location(difference, error.location) + "."
    failing = (RunStep.State.RETRYING, RunStep.State.FAILED)
    if any(s.number == error.position and s.group_size == 1 and s.state in failing for s in pending):
        message += " Attempts at it have failed, and another step would take over from whatever they did."
    return Finding(Verdict.BREAKS, message)


def _explain_failure(report: DeliveryReport) -> Finding:
    error = report.exception
    if error is None or isinstance(error, DivergenceError):
        return Finding(Verdict.BREAKS, "The workflow returns before its first step.")
    location = raising_line(error)
    message = with_location(f"The workflow raises {shorten(reveal(str(report.answer.error)))}", location)
    return Finding(Verdict.BREAKS, message, f"{type(error).__name__} {location}")


def _compare_events(wait: RecordedStep, step: Step[Any], location: str) -> Finding:
    """Replay would accept the old event's result, but today's code is unlikely to send that event."""
    if not isinstance(step, WaitStep) or step.event_id == wait.subject:
        return Finding(Verdict.SAFE)
    message = (
        f"Step {wait.number}: Wait {wait.name!r} is waiting for event {wait.subject!r}, "
        f"but the workflow now names {step.event_id!r} ({location})."
    )
    return Finding(Verdict.BREAKS, message, f"event {location}")
