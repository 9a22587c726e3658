"""Puts recorded runs through the real executor with today's code, and changes nothing.

A ``DryRun`` is one such delivery. ``replay`` repeats the deliveries that a run has had, and ``judge`` tries
the one that it will have next, which is how a ``Check`` finds the runs that a deploy would break.
"""

import inspect
import os
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

from ..codecs import chain, encryption
from ..conf import conf
from ..exceptions import DivergenceError, UnknownWorkflow
from ..execution.broker import Published, Publisher
from ..execution.cursor import PATCH_PREFIX
from ..execution.listings import Woken
from ..execution.steps.base import Attempt, LocalStep, RemoteStep, Step
from ..execution.steps.events import WaitStep
from ..execution.steps.run import Run
from ..host import targets
from ..models.records import to_datetime
from ..protocol import commands, values, wire
from ..protocol import headers as h
from ..protocol.durations import format_duration
from ..protocol.history import WAIT, History, StepEntry, read_step
from ..protocol.reports import DeliveryReport, StepState
from ..protocol.requests import Kind, Request
from ..protocol.settings import load_settings
from ..views import deliver
from . import recordings
from .recordings import RecordedDelivery, RecordedStep, Recording

# Stands for the first delivery of a run that is still queued
NOT_YET_MADE = RecordedDelivery(0, Kind.DELIVERY.value, "", 0, 1, {}, "", "", None, "", "", 0, "", "", "")
# What a check keeps of its findings, so that memory does not grow with the number of runs
KEPT_PROBLEMS = 20
KEPT_EXAMPLES = 3

_APP = f"{Path(__file__).parents[1]}{os.sep}"


class DryRun(Publisher):
    """One delivery that executes no step. As its broker, it sends nothing, and says what it was given."""

    is_dry_run = True

    def __init__(self, recording: Recording, headers: h.Headers) -> None:
        self.recording, self.headers = recording, headers
        self.would_publish: list[str] = []
        self.canceled = False
        # The steps that were about to execute, and the line of the workflow that declared the last of them
        self.reached: list[Step[Any]] = []
        self.location = ""

    def deliver(self, request: Request) -> DeliveryReport:
        def substitute(step: Step[Any]) -> Step[Any]:
            self.reached.append(step)
            self.location = _users_line(traceback.walk_stack(inspect.currentframe()))
            return self.stand_in(step)

        return deliver(self.recording.path, request, self, substitute=substitute)

    def stand_in(self, step: Step[Any]) -> Step[Any]:
        return SkippedStep(step)

    def publish(self, batch: Sequence[commands.Publication]) -> list[Published]:
        self.would_publish += map(_describe, batch)
        return [Published("")] * len(batch)

    def wait(self, command: commands.Wait) -> None:
        timeout = format_duration(command.timeout)
        self.would_publish.append(f"a wait for event {command.event_id!r}, of up to {timeout}")

    def control(self, command: commands.Control) -> None:
        if isinstance(command, commands.StartRace):
            text = f"a race of {', '.join(repr(each.step.name) for each in command.contenders)}"
        elif isinstance(command, commands.StartMap):
            workflow = targets.workflow_name(command.child.run.url)
            text = f"the start of {len(command.payloads):,} runs of {workflow}"
        else:
            text = f"the run's continuation, with the payload {shorten(chain.opened(command.body.decode()))}"
        self.would_publish.append(text)

    def notify(self, command: commands.Notify) -> Woken:
        whom = f" for run {command.run_id}" if command.run_id else ""
        self.would_publish.append(f"event {command.event_id!r}{whom}")
        return Woken()

    def history(self, run_id: str) -> None:
        return None

    def finish(self, command: commands.EndRun) -> bool:
        self.canceled = command.cancel
        text = shorten(chain.opened(command.result.decode())) or "null"
        self.would_publish.append(
            "the run's cancellation" if command.cancel else f"the run's end, with the result {text}"
        )
        return True

    def webhook_url(self, run_id: str, event_id: str) -> str:
        return f"https://replay.invalid/{run_id}/{event_id}"


def _describe(command: commands.Publication) -> str:
    details = command.options if isinstance(command, commands.StartRun | commands.SendMessage) else command
    if isinstance(command, commands.StartRun):
        text = f"the start of a run of {targets.workflow_name(command.run.url)}"
    elif isinstance(command, commands.SendCall):
        text = f"a call: {command.request.method} {targets.bare_url(command.request.url)}"
    elif step := read_step(values.decode(command.body)):
        text = f"the {'plan' if step.is_plan else 'result'} of step {step.number}, {step.name!r}"
    else:
        text = f"a step-config request for step {values.decode(command.body)['targetStep']}"
    if delay := details.timing.delay:
        text += f", delayed by {format_duration(delay)}"
    if not_before := details.timing.not_before:
        text += f", not before {to_datetime(not_before).isoformat(' ', 'seconds')}"
    return text + (f", with {details.settings}" if details.settings else "")


class SkippedStep(RemoteStep[None]):
    """Ends the delivery in a step's place, in a way that the workflow cannot swallow."""

    def __init__(self, step: Step[Any]) -> None:
        self.name, self.kind = step.name, step.kind

    def send(self, attempt: Attempt) -> None:
        return None

    def contender(self, attempt: Attempt) -> commands.Contender:
        return commands.Contender(attempt.step)

    def read(self, record: StepEntry) -> None:
        return None


class AnsweredStep(LocalStep[None]):
    """Gives the result that a step had at the time, so that the workflow goes on as it did."""

    def __init__(self, result: StepEntry) -> None:
        self.name, self.kind, self._out = result.name, result.kind, result.out

    def perform(self, attempt: Attempt) -> str | None:
        return self._out

    def read(self, record: StepEntry) -> None:
        return None


class ExpectedHistory(History):
    """A history that also knows steps which have begun, but have left no entry yet.

    They count as planned, so the executor itself notices another step in their place, and ``patched``
    answers as it will once their results are there.
    """

    # By number. It is replaced as a whole, never changed.
    begun: Mapping[int, RecordedStep] = {}

    def expect(self, steps: Iterable[RecordedStep]) -> None:
        self.begun = {step.number: step for step in steps if step.has_begun}

    def plan(self, number: int) -> StepEntry | None:
        begun = self.begun.get(number)
        return super().plan(number) or (begun.as_plan if begun else None)


def returns_before_first_step(report: DeliveryReport) -> bool:
    """A workflow returns early to refuse a request, such as one that lacks a header."""
    error, history = report.exception, report.request.history
    if not (isinstance(error, DivergenceError) and history):
        return report.answer.status == 400
    passed = (step for step in history.steps() if step.number < error.position)
    # Only the workflow's end has no location.
    return not error.location and all(step.name.startswith(PATCH_PREFIX) for step in passed)


class Treatment(Enum):
    """What became of the function of the step that was reached, or of ``on_failure``."""

    NONE = "there was none to call"
    SKIPPED = "not called"
    RECORDED = "not called; its recorded result stands in"
    CALLED = "called"
    ROLLED_BACK = "called, and its transaction rolled back"


class Replay(DryRun):
    """A recorded delivery, made again."""

    # Unset if nothing was replayed, and then ``remark`` or ``treatment`` says why
    report: DeliveryReport | None = None
    remark = ""
    treatment = Treatment.NONE
    # What the delivery's step returned at the time
    _result: StepEntry | None = None

    def __init__(
        self, recording: Recording, headers: h.Headers, delivery: RecordedDelivery, execute: bool
    ) -> None:
        super().__init__(recording, headers)
        self.delivery, self._execute = delivery, execute
        self._step = next((step for step in recording.steps if step.number == delivery.step_number), None)

    def run(self, history: ExpectedHistory) -> "Replay":
        delivery = self.delivery
        if delivery.kind == Kind.DELIVERY and not delivery.history_length:
            self.remark = "It came without a history that could be read, so there is nothing to replay."
            return self
        endpoint = delivery.kind == Kind.FAILURE_CALLBACK and targets.endpoint_at(self.recording.path)
        if endpoint and endpoint.view_class(**endpoint.initkwargs).handles_failure:
            self.treatment = Treatment.CALLED if self._execute else Treatment.SKIPPED
            if not self._execute:
                return self
        if delivery.step_number and not delivery.error:
            undelivered = self._step.undelivered_result if self._step else None
            self._result = history.result(delivery.step_number) or undelivered
        self.report = report = self.deliver(self._request(history))
        if returns_before_first_step(report) or self.canceled or not (report.answer.ok or report.step):
            self.remark = self.recording.explain_missing(self.headers)
        return self

    def stand_in(self, step: Step[Any]) -> Step[Any]:
        if not isinstance(step, Run):
            return step
        if self._execute:
            self.treatment = Treatment.ROLLED_BACK if step.atomic else Treatment.CALLED
            return _without_receipt(step) if step.atomic else step
        if self._result and (self._result.name, self._result.kind) == (step.name, step.kind):
            self.treatment = Treatment.RECORDED
            return AnsweredStep(self._result)
        self.treatment = Treatment.SKIPPED
        return SkippedStep(step)

    @property
    def replayed(self) -> list[StepEntry]:
        """The recorded steps that the workflow went through, where it is known how far it got."""
        report = self.report
        history = report.request.history if report else None
        if not (report and history) or history.is_repeat:
            return []
        results = sorted({step.number for step in history.steps() if not step.is_plan})
        if isinstance(report.exception, DivergenceError):
            results = [number for number in results if number < report.exception.position]
        elif not (report.answer.ok or report.step):
            return []
        return [result for number in results if (result := history.result(number))]

    @property
    def diverges(self) -> bool:
        """Whether today's code cannot get as far as the run did. A step that raises has got there."""
        report = self.report
        if report is None or report.answer.ok:
            return False
        if isinstance(report.exception, DivergenceError | UnknownWorkflow) and not report.step:
            return True
        was_called = self.treatment in (Treatment.CALLED, Treatment.ROLLED_BACK)
        error = encryption.reveal(str(report.answer.error))
        return not was_called and error != encryption.reveal(self.delivery.error)

    def _request(self, history: ExpectedHistory) -> Request:
        delivery, kept = self.delivery, self.delivery.headers
        request = self.recording.request(Kind(delivery.kind), self.headers)
        request = replace(
            request,
            run=replace(request.run, invoke_count=wire.read_depth(kept)),
            message_id=delivery.message_id,
            retried=delivery.retried,
            configuration=load_settings(kept),
            marker=wire.read_marker(kept),
            step=wire.read_called_step(kept),
        )
        if delivery.kind == Kind.CALL_RESULT:
            request.body = delivery.body.encode()
        elif delivery.kind == Kind.FAILURE_CALLBACK:
            callback = values.loads(chain.opened(delivery.body) or "{}")
            request.body = values.dumps({**callback, "sourceBody": history.first.body}).encode()
        elif delivery.kind == Kind.TRIGGER:
            request.history = history.until(1)
        else:
            request.history = history = copy(history)
            history.length = delivery.history_length
            # A later attempt may have put another step in this place, and then that one is the run's.
            history.expect([self._step] if self._step and self._step.name == delivery.step_name else [])
        return request


def replay(
    recording: Recording, *, execute: bool = False, headers: h.Headers | None = None
) -> Iterator[Replay]:
    """Replay each delivery. Nothing is published, and without ``execute`` no step's function is called."""
    if not recording.path:
        raise recordings.NotRecorded(
            f"Run {recording.run_id} is delivered to {recording.workflow}, which is not one of this "
            "project's workflows. Replay it in the project that serves it."
        )
    history, deliveries = ExpectedHistory(recording.entries), recording.deliveries or [NOT_YET_MADE]
    return (Replay(recording, headers or {}, each, execute).run(history) for each in deliveries)


def _without_receipt(step: Run[Any]) -> Run[Any]:
    """Execute an atomic step and roll it back: its receipt would decide the step for the real run."""

    def call_and_roll_back() -> object:
        with transaction.atomic(conf.DATABASE):
            value = step.function()
            transaction.set_rollback(True, conf.DATABASE)
            return value

    stand_in = copy(step)
    stand_in.atomic, stand_in.function = False, call_and_roll_back
    return stand_in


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
        for recording in recordings.live_recordings():
            # A run without a path is another project's to check.
            if recording and recording.path:
                self.examine(recording)
            progress(1)
        finding = Finding(Verdict.UNEXAMINED, "It has no record: that was deleted, or RECORD was off.")
        for run_id, workflow in recordings.unrecorded_runs():
            self.note(workflow, run_id, finding)


class _NextHistory(ExpectedHistory):
    """A run as its next delivery will find it, whichever message that is."""

    # The member of a group that the delivery is to reach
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
    # A delivery reaches one member of a group, and each wait has to be asked for its event.
    waits: list[RecordedStep | None] = [step for step in pending if step.kind == WAIT and step.subject]
    for member in waits or [None]:
        history.member = member
        if finding := _find_fault(DryRun(recording, headers), history, pending):
            return finding
    return Finding(Verdict.SAFE)


def _find_fault(dry_run: DryRun, history: _NextHistory, pending: list[RecordedStep]) -> Finding | None:
    request = dry_run.recording.request(Kind.DELIVERY, dry_run.headers)
    request.history = history
    report = dry_run.deliver(request)
    error, wait = report.exception, history.member
    if isinstance(error, DivergenceError) and not returns_before_first_step(report):
        difference = f"Step {error.position}: expected {error.expected}, found {error.found}"
        message = with_location(difference, error.location) + "."
        failing = (StepState.RETRYING, StepState.FAILED)
        if any(s.number == error.position and s.group_size == 1 and s.state in failing for s in pending):
            message += " Attempts at it have failed, and another step would take over from whatever they did."
        return Finding(Verdict.BREAKS, message)
    missing = dry_run.recording.explain_missing(dry_run.headers)
    if missing and (dry_run.canceled or not report.answer.ok):
        return Finding(Verdict.UNEXAMINED, f"The workflow does not accept the replay. {missing}")
    if not report.answer.ok:
        if error is None or isinstance(error, DivergenceError):
            return Finding(Verdict.BREAKS, "The workflow returns before its first step.")
        location = _users_line(traceback.walk_tb(error.__traceback__))
        message = f"The workflow raises {shorten(encryption.reveal(str(report.answer.error)))}"
        return Finding(Verdict.BREAKS, with_location(message, location), f"{type(error).__name__} {location}")
    step = next(iter(dry_run.reached), None)
    # Replay would accept the old event's result, but today's code is unlikely to send that event.
    if wait and isinstance(step, WaitStep) and step.event_id != wait.subject:
        message = (
            f"Step {wait.number}: Wait {wait.name!r} is waiting for event {wait.subject!r}, "
            f"but the workflow now names {step.event_id!r} ({dry_run.location})."
        )
        return Finding(Verdict.BREAKS, message, f"event {dry_run.location}")
    return None


def users_traceback(error: BaseException) -> list[str]:
    """An exception's traceback from where it left the user's code, without the app's way there."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(_APP):
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, trace)).splitlines() if trace else []


def with_location(text: str, location: str) -> str:
    return f"{text} ({location})" if location else text


def shorten(text: str, length: int = 200) -> str:
    return text if len(text) <= length else f"{text[:length]}… ({len(text):,} characters)"


def _users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next((f"{file}:{line}" for file, line in places if not file.startswith(_APP)), "")
