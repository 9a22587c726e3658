"""Puts recorded deliveries through the real executor, with today's code, and changes nothing."""

import inspect
import os
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from django.db import transaction

from ..codecs import chain, encryption
from ..conf import conf
from ..exceptions import DivergenceError, UnknownWorkflow
from ..execution.broker import Published, Publisher
from ..execution.cursor import PATCH_PREFIX
from ..execution.listings import Notified
from ..execution.steps.base import Attempt, LocalStep, RemoteStep, Step
from ..execution.steps.run import Run
from ..host import targets
from ..host.targets import bare_url, workflow_name
from ..models.records import to_datetime
from ..protocol import headers as h
from ..protocol import values, wire
from ..protocol.commands import (
    Contender,
    Control,
    EndRun,
    Notify,
    Publication,
    SendCall,
    SendMessage,
    StartMap,
    StartRace,
    StartRun,
    Wait,
)
from ..protocol.durations import format_duration
from ..protocol.history import History, StepEntry, read_step
from ..protocol.reports import DeliveryReport
from ..protocol.requests import Kind, Request
from ..protocol.settings import load_settings
from ..views import deliver
from .recordings import NotRecorded, RecordedDelivery, RecordedStep, Recording

# Stands for the first delivery of a run that is still queued
NOT_YET_MADE = RecordedDelivery(0, Kind.DELIVERY.value, "", 0, 1, {}, "", "", None, "", "", 0, "", "", "")


_APP = f"{Path(__file__).parents[1]}{os.sep}"


class DryRunPublisher(Publisher):
    """Accepts everything and sends nothing. ``would_publish`` says in words what it was given."""

    is_dry_run = True

    def __init__(self) -> None:
        self.would_publish: list[str] = []
        self.canceled = False

    def publish(self, commands: Sequence[Publication]) -> list[Published]:
        self.would_publish += map(_describe, commands)
        return [Published("")] * len(commands)

    def wait(self, command: Wait) -> None:
        timeout = format_duration(command.timeout)
        self.would_publish.append(f"a wait for event {command.event_id!r}, of up to {timeout}")

    def control(self, command: Control) -> None:
        self.would_publish.append(_describe_control(command))

    def notify(self, command: Notify) -> list[Notified]:
        whom = f" for run {command.run_id}" if command.run_id else ""
        self.would_publish.append(f"event {command.event_id!r}{whom}")
        return []

    def history(self, run_id: str) -> None:
        return None

    def finish(self, command: EndRun) -> bool:
        self.canceled = command.cancel
        text = shorten(chain.opened(command.result.decode())) or "null"
        self.would_publish.append(
            "the run's cancellation" if command.cancel else f"the run's end, with the result {text}"
        )
        return True

    def webhook_url(self, run_id: str, event_id: str) -> str:
        return f"https://replay.invalid/{run_id}/{event_id}"


class SkippedStep(RemoteStep[None]):
    """Ends the pass in a step's place, in a way that the workflow cannot swallow."""

    def __init__(self, step: Step[Any]) -> None:
        self.name, self.kind = step.name, step.kind

    def send(self, attempt: Attempt) -> None:
        return None

    def contender(self, attempt: Attempt) -> Contender:
        return Contender(attempt.step)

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
    """A workflow does so to refuse a request, such as one that lacks a header."""
    error, history = report.exception, report.request.history
    if not (isinstance(error, DivergenceError) and history):
        return report.answer.status == 400
    passed = (step for step in history.steps() if step.number < error.position)
    # Only the workflow's end has no location.
    return not error.location and all(step.name.startswith(PATCH_PREFIX) for step in passed)


def _describe_control(command: Control) -> str:
    if isinstance(command, StartRace):
        return f"a race of {', '.join(repr(each.step.name) for each in command.contenders)}"
    if isinstance(command, StartMap):
        return f"the start of {len(command.payloads):,} runs of {workflow_name(command.child.run.url)}"
    return f"the run's continuation, with the payload {shorten(chain.opened(command.body.decode()))}"


def _describe(command: Publication) -> str:
    details = command.options if isinstance(command, StartRun | SendMessage) else command
    if isinstance(command, StartRun):
        text = f"the start of a run of {workflow_name(command.run.url)}"
    elif isinstance(command, SendCall):
        text = f"a call: {command.request.method} {bare_url(command.request.url)}"
    elif step := read_step(values.decode(command.body)):
        text = f"the {'plan' if step.is_plan else 'result'} of step {step.number}, {step.name!r}"
    else:
        text = f"a step-config request for step {values.decode(command.body)['targetStep']}"
    if delay := details.timing.delay:
        text += f", delayed by {format_duration(delay)}"
    if not_before := details.timing.not_before:
        text += f", not before {to_datetime(not_before).isoformat(' ', 'seconds')}"
    return text + (f", with {details.settings}" if details.settings else "")


class Treatment(Enum):
    """What became of the function of the step that was reached, or of ``on_failure``."""

    NONE = "there was none to call"
    SKIPPED = "not called"
    RECORDED = "not called; its recorded result stands in"
    CALLED = "called"
    ROLLED_BACK = "called, and its transaction rolled back"


@dataclass
class Replay:
    delivery: RecordedDelivery
    # Unset if nothing was replayed, and then ``remark`` says why
    report: DeliveryReport | None = None
    remark: str = ""
    treatment: Treatment = Treatment.NONE
    location: str = ""
    would_publish: list[str] = field(default_factory=list)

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
        return not was_called and encryption.reveal(str(report.answer.error)) != encryption.reveal(
            self.delivery.error
        )


def replay(
    recording: Recording, *, execute: bool = False, headers: h.Headers | None = None
) -> Iterator[Replay]:
    """Replay each delivery. Nothing is published, and without ``execute`` no step's function is called."""
    if not recording.path:
        raise NotRecorded(
            f"Run {recording.run_id} is delivered to {recording.workflow}, which is not one of this "
            "project's workflows. Replay it in the project that serves it."
        )
    replayer = _Replayer(recording, execute, headers or {})
    return map(replayer.replay, recording.deliveries or [NOT_YET_MADE])


class _Replayer:
    def __init__(self, recording: Recording, execute: bool, headers: h.Headers) -> None:
        self._recording = recording
        self._execute = execute
        self._headers = headers
        self._history = ExpectedHistory(recording.entries)
        self._steps = {step.number: step for step in recording.steps}

    def replay(self, delivery: RecordedDelivery) -> Replay:
        replay, broker = Replay(delivery), DryRunPublisher()
        if delivery.kind == Kind.DELIVERY and not delivery.history_length:
            replay.remark = "It came without a history that could be read, so there is nothing to replay."
            return replay
        if delivery.kind == Kind.FAILURE_CALLBACK and self._handles_failure:
            replay.treatment = Treatment.CALLED if self._execute else Treatment.SKIPPED
            if not self._execute:
                return replay
        substitute = partial(self._substitute, replay)
        replay.report = report = deliver(
            self._recording.path, self._request(delivery), broker, substitute=substitute
        )
        replay.would_publish = broker.would_publish
        if returns_before_first_step(report) or broker.canceled or not (report.answer.ok or report.step):
            replay.remark = self._recording.explain_missing(self._headers)
        return replay

    @property
    def _handles_failure(self) -> bool:
        endpoint = targets.endpoint_at(self._recording.path)
        return bool(endpoint and endpoint.view_class(**endpoint.initkwargs).handles_failure)

    def _request(self, delivery: RecordedDelivery) -> Request:
        request, kept = self._recording.request(Kind(delivery.kind), self._headers), delivery.headers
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
            return replace(request, body=delivery.body.encode())
        if delivery.kind == Kind.FAILURE_CALLBACK:
            callback = {
                **values.loads(chain.opened(delivery.body) or "{}"),
                "sourceBody": self._recording.entries[0].body,
            }
            return replace(request, body=values.dumps(callback).encode())
        if delivery.kind == Kind.TRIGGER:
            return replace(request, history=self._history.until(1))
        # A later attempt may have put another step in this place, and then that one is the run's.
        step = self._steps.get(delivery.step_number or 0)
        history = copy(self._history)
        history.length = delivery.history_length
        history.expect([step] if step and step.name == delivery.step_name else [])
        return replace(request, history=history)

    def _substitute(self, replay: Replay, step: Step[Any]) -> Step[Any]:
        replay.location = declaring_line()
        if not isinstance(step, Run):
            return step
        if self._execute:
            replay.treatment = Treatment.ROLLED_BACK if step.atomic else Treatment.CALLED
            return _without_receipt(step) if step.atomic else step
        result = self._result(replay.delivery)
        if result and (result.name, result.kind) == (step.name, step.kind):
            replay.treatment = Treatment.RECORDED
            return AnsweredStep(result)
        replay.treatment = Treatment.SKIPPED
        return SkippedStep(step)

    def _result(self, delivery: RecordedDelivery) -> StepEntry | None:
        """What the delivery's step returned at the time."""
        if delivery.error or not delivery.step_number:
            return None
        step = self._steps.get(delivery.step_number)
        return self._history.result(delivery.step_number) or (step.undelivered_result if step else None)


def _without_receipt(step: Run[Any]) -> Run[Any]:
    """With a receipt, a replay would decide the step for the real run. Without, it must not commit."""

    def call_and_roll_back() -> object:
        with transaction.atomic(conf.DATABASE):
            value = step.function()
            transaction.set_rollback(True, conf.DATABASE)
            return value

    stand_in = copy(step)
    stand_in.atomic, stand_in.function = False, call_and_roll_back
    return stand_in


def declaring_line() -> str:
    """Where the workflow declared the step that is about to execute."""
    return _users_line(traceback.walk_stack(inspect.currentframe()))


def raising_line(error: BaseException) -> str:
    """The outermost line of the user's code that an exception passed through."""
    return _users_line(traceback.walk_tb(error.__traceback__))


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
