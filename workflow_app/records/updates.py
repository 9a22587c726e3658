"""Moves one run's records on by what a report says, and never back.

Reports come late, twice and out of order. A history only grows, so its length says which is newer; and
a run that has ended, or a step whose result is known, stays as it ended.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import cached_property

from ..codecs import chain
from ..conf import conf
from ..exceptions import ProtocolError
from ..execution.listeners import next_delay
from ..host.sql import build
from ..models import Delivery, RunStep, WorkflowRun
from ..models.records import to_datetime
from ..protocol.history import INVOKE, MAP, RUN, SLEEPS, WAITS, StepEntry
from ..protocol.reports import (
    DeliveryReport,
    RunEnded,
    RunQueued,
    RunState,
    StepReport,
    StepStarted,
    StepState,
    live_state,
)
from ..protocol.requests import Kind, Request
from ..protocol.results import count_children, is_failure
from ..protocol.values import decode, storable
from ..protocol.wire import Callback
from .redaction import redact_output
from .rows import step_output

Run, Step = WorkflowRun.State, RunStep.State

# The outcome of a delivery whose run ended while it was in flight
TOO_LATE = "run-is-over"

_WITH_THE_BROKER = (Step.SLEEPING, Step.WAITING)


class RunUpdate:
    def __init__(self, run: WorkflowRun, open_steps: Iterable[RunStep]) -> None:
        self.run = run
        self._open = {step.number: step for step in open_steps}
        self.changed_steps: dict[int, RunStep] = {}
        # Reports of steps that had ended by the time they came
        self.late: list[DeliveryReport] = []

    def step_started(self, started: StepStarted) -> None:
        at = to_datetime(started.started_at)
        self._read_history(started.request, at)
        step = self._step(started.step, at)
        if step and started.request.attempt > step.attempts:
            step.state, step.started_at = Step.RUNNING, step.started_at or at
            timeout = started.request.configuration.timeout_seconds or conf.DELIVERY_TIMEOUT
            step.due_at = to_datetime(started.started_at + timeout)
        self._sum_up(None)

    def delivered(self, report: DeliveryReport, started_at: datetime, ended_at: datetime) -> None:
        request, run = report.request, self.run
        run.warning_count += len(report.warnings)
        if request.kind not in (Kind.DELIVERY, Kind.CALL_RESULT) or self._passed(
            report, started_at, ended_at
        ):
            return
        is_latest = request.history is not None and request.history.length >= run.entry_count
        self._read_history(request, started_at)
        due_at = ended_at
        if not report.answer.ok:
            due_at = to_datetime(report.ended_at + next_delay(report))
        for member in report.planned:
            if (step := self._step(member, ended_at)) and step.state == Step.QUEUED:
                due = report.ended_at if member.state is StepState.QUEUED else member.due
                step.state, step.due_at = member.state.value, to_datetime(due) if due else None
        if attempted := self.attempted(report):
            self._attempt_ended(attempted, report, due_at)
        elif request.kind is Kind.CALL_RESULT:
            self._call_answered(request)
        if is_latest and not run.has_ended:
            run.stall = report.stall
            run.error = "" if report.answer.ok else storable(str(report.answer.error))
            if report.upcoming:
                run.current_step = storable(report.upcoming.name)
                run.flow_key = report.upcoming.flow_key or _runs_key(request)
            elif report.step and report.step.state is StepState.SUCCEEDED:
                run.current_step, run.flow_key = "", _runs_key(request)
            elif report.answer.error.stack and not report.step:  # the workflow raised between steps
                run.current_step = storable(
                    report.answer.error.step or report.cause or _failed_child(request)
                )
        self._sum_up(due_at if is_latest else None)

    def _passed(self, report: DeliveryReport, started_at: datetime, ended_at: datetime) -> bool:
        """Take the usual report, with nothing to reconcile: the run's next step has simply succeeded."""
        run, step, request = self.run, report.step, report.request
        if not (
            step
            and (step.state, step.kind, step.group_size) == (StepState.SUCCEEDED, RUN, 1)
            and step.number == run.step_count + 1
            and request.history
            and 0 <= request.history.length - run.entry_count <= 1
            and not (self._open or run.ended_at or is_failure(step.out))
        ):
            return False
        self.changed_steps[step.number] = build(
            RunStep,
            run_id=run.id,
            number=step.number,
            name=storable(step.name),
            kind=RUN,
            state="succeeded",
            subject=step.subject,
            flow_key=step.flow_key,
            output_json=step.out or "",
            attempts=request.attempt,
            queued_at=min(run.due_at or started_at, started_at),
            started_at=started_at,
            ended_at=ended_at,
        )
        run.step_count, run.entry_count = step.number, request.history.length
        run.state, run.started_at, run.due_at = "running", run.started_at or started_at, ended_at
        run.stall = run.error = ""
        upcoming = report.upcoming
        run.current_step = storable(upcoming.name) if upcoming else ""
        run.flow_key = (upcoming.flow_key if upcoming else "") or _runs_key(request)
        return True

    def attempted(self, report: DeliveryReport) -> StepReport | None:
        """The delivery's step. A worker that died could not say, but the records know what it had begun."""
        history = report.request.history
        if report.step or report.answer.ok or history is None or history.is_repeat:
            return report.step
        own = history.own_step
        for step in self._open.values():
            if step.state == Step.RUNNING and (step.group_size == 1 or (own and own.number == step.number)):
                return StepReport(step.number, step.name, step.kind, step.group_size, StepState.RETRYING)
        return None

    def ended(self, ending: RunEnded) -> bool:
        """Returns whether that was news."""
        run = self.run
        if run.has_ended:
            return False
        run.state, run.ended_at = ending.state.value, to_datetime(ending.at)
        run.result_json, run.error = ending.result or "", storable(ending.error)
        if ending.state in (RunState.SUCCEEDED, RunState.CONTINUED):
            run.current_step = ""
        run.due_at, run.flow_key, run.stall = None, "", ""
        self._sum_up(None)
        return True

    def save_steps(self) -> None:
        """For a single run. The writer saves those of many together."""
        steps = list(self.changed_steps.values())
        for step in steps:
            if step.pk:
                step.save(using=conf.DATABASE)
        RunStep.objects.bulk_create([step for step in steps if not step.pk])

    def _read_history(self, request: Request, at: datetime) -> None:
        """Entries that are new to the records open and close steps, also those whose reports never came."""
        run, history = self.run, request.history
        run.started_at = min(run.started_at or at, at)
        if history is None or request.kind is not Kind.DELIVERY:
            return
        if (late := history.canceled_from) is not None:
            for waiting in [step for step in self._open.values() if step.state in _WITH_THE_BROKER]:
                if not ((result := history.result(waiting.number)) and result.position < late):
                    self._close(waiting, Step.CANCELED, at)
        for record in history.steps(run.entry_count):
            self._reopen(record)
            step = self._step(record, at)
            if step and not record.is_plan:
                self._close_by(step, record, at)
            elif not record.is_plan and (first := history.result(record.number)) and first.out != record.out:
                self._prefer(first, at)
        run.entry_count = max(run.entry_count, history.length)

    def _prefer(self, first: StepEntry, at: datetime) -> None:
        """Two attempts gave a result. The run goes on with the first, whichever was reported."""
        saved = RunStep.objects.filter(run=self.run.pk, number=first.number)
        if not first.is_withdrawn and (step := self.changed_steps.get(first.number) or saved.first()):
            self._open[step.number] = step
            self._close_by(step, first, step.ended_at or at)

    def _attempt_ended(self, attempt: StepReport, report: DeliveryReport, due_at: datetime) -> None:
        started_at, number = to_datetime(report.started_at), report.request.attempt
        if self.run.has_ended:
            self._reopen_unfinished(attempt.number)
        step = self._step(attempt, started_at)
        if step is None:
            self.late.append(report)
            return
        if attempt.state is StepState.QUEUED:  # it only asked for its settings
            step.due_at = step.due_at or due_at
            return
        is_stale = number < step.attempts
        step.attempts = max(step.attempts, number)
        step.started_at = min(step.started_at or started_at, started_at)
        if attempt.state is StepState.SUCCEEDED or _completed_too_late(attempt, report):
            self._close(
                step, Step.FAILED if is_failure(attempt.out) else Step.SUCCEEDED, to_datetime(report.ended_at)
            )
            step.output_json = redact_output(attempt.kind, attempt.out or "")
        elif attempt.state in (StepState.RETRYING, StepState.FAILED):
            if not is_stale and step.state not in _WITH_THE_BROKER:
                step.state, step.due_at = Step.RETRYING, due_at
                if not self.run.has_ended or self.run.error == storable(str(report.answer.error)):
                    self.run.current_step = step.name
        elif step.state not in _WITH_THE_BROKER:
            step.state, step.due_at = attempt.state.value, to_datetime(attempt.due) if attempt.due else None

    def _call_answered(self, request: Request) -> None:
        """A call's attempts are the broker's requests to the third party, which only its answer counts."""
        number, attempts = request.step.number if request.step else 0, 1
        with suppress(ProtocolError):
            attempts += Callback.parse(chain.opened(request.body.decode(errors="replace")).encode()).retried
        if step := self._open.get(number) or self.changed_steps.get(number):
            step.attempts, self.changed_steps[number] = max(step.attempts, attempts), step
        elif attempts > 1:
            steps = RunStep.objects.filter(run=self.run.pk, number=number, attempts__lt=attempts)
            steps.update(attempts=attempts)

    def _step(self, known: StepReport | StepEntry, at: datetime) -> RunStep | None:
        """The step's row, made if it is new. ``None`` if the step has ended."""
        run = self.run
        step = self._open.get(known.number)
        if step is None:
            if known.number <= run.step_count:
                return None
            queued_at = min(run.due_at or at, at) if known.group_size == 1 else at
            # A group's plan steps come in any order, so the members before this one get their rows too.
            for number in range(max(run.step_count, known.number - known.group_size) + 1, known.number + 1):
                step = build(RunStep, run_id=run.pk, number=number, queued_at=queued_at)
                self._open[number] = self.changed_steps[number] = step
            run.step_count, step = known.number, self._open[known.number]
        step.name, step.kind, step.group_size = (
            storable(known.name),
            storable(known.kind)[:32],
            known.group_size,
        )
        step.in_race = known.in_race
        if isinstance(known, StepReport):
            step.subject, step.flow_key = known.subject or step.subject, known.flow_key or step.flow_key
        self.changed_steps[step.number] = step
        return step

    def _reopen(self, record: StepEntry) -> None:
        """What became of a step that its run's end closed is a guess, which the history corrects."""
        run = self.run
        if not run.has_ended or record.number > run.step_count:
            return
        step = self.changed_steps.get(record.number) or self._closed_by_the_end.get(record.number)
        if step and step.ended_at == run.ended_at and not (step.name if record.is_plan else step.output_json):
            self._open[step.number] = step

    def _reopen_unfinished(self, number: int) -> None:
        """An attempt can outlast its run, and what it did is done all the same."""
        if self.run.state in (Run.FAILED, Run.CANCELED):
            step = self.changed_steps.get(number) or self._closed_by_the_end.get(number)
            is_guess = step and step.state != Step.SUCCEEDED and not step.output_json
            if step and is_guess and step.ended_at == self.run.ended_at and not step.in_race:
                self._open[number] = step

    @cached_property
    def _closed_by_the_end(self) -> dict[int, RunStep]:
        steps = RunStep.objects.filter(run=self.run.pk, ended_at=self.run.ended_at, output_json="")
        return {step.number: step for step in steps}

    def _close_by(self, step: RunStep, result: StepEntry, at: datetime) -> None:
        if result.is_withdrawn:
            self._close(step, Step.CANCELED, at)
        else:
            self._close(step, Step.FAILED if is_failure(result.out) else Step.SUCCEEDED, at)
            step.output_json = step_output(result)

    def _close(self, step: RunStep, state: str, at: datetime) -> None:
        step.state, step.ended_at = state, at
        if state == Step.SUCCEEDED and step.started_at is None:
            step.started_at = step.queued_at
        self.changed_steps[step.number] = self._open.pop(step.number)
        if not (self._open or self.run.has_ended):
            self.run.due_at, self.run.current_step = at, ""

    def _sum_up(self, due_at: datetime | None) -> None:
        """The run is in the state of its busiest open step. ``due_at`` holds if it has none."""
        run = self.run
        if run.ended_at:
            for step in list(self._open.values()):
                self._close(step, _state_at_the_end(step, run), run.ended_at)
        elif steps := list(self._open.values()):
            run.state = live_state([step.state for step in steps]).value
            first = steps[0] if len(steps) == 1 else _busiest(steps, run)
            run.current_step, run.flow_key = first.name, first.flow_key or run.flow_key
            run.due_at = min((step.due_at for step in steps if step.due_at), default=None)
        else:
            run.state, run.due_at = Run.RUNNING, due_at or run.due_at
        run.open_step_count = len(self._open)


def _completed_too_late(attempt: StepReport, report: DeliveryReport) -> bool:
    is_done = attempt.state is StepState.RUNNING and attempt.kind not in SLEEPS
    return is_done and report.answer.outcome == TOO_LATE


def _state_at_the_end(step: RunStep, run: WorkflowRun) -> str:
    if run.state in (Run.SUCCEEDED, Run.CONTINUED):
        return Step.SUCCEEDED
    has_failed = step.state in (Step.RETRYING, Step.FAILED)
    if run.state == Run.FAILED and (has_failed or (step.state == Step.RUNNING and step.group_size == 1)):
        return Step.FAILED
    # Nothing interrupts a function, so it stays running until its own report comes.
    return Step.RUNNING if step.state == Step.RUNNING and step.kind not in SLEEPS else Step.CANCELED


def _busiest(steps: list[RunStep], run: WorkflowRun) -> RunStep:
    """The run's error is shown beside this step, so the one that failed last comes first."""
    busy = (step for step in steps if live_state([step.state]) == run.state)
    return max(busy, key=lambda s: (s.state == Step.RETRYING) * (1 + (s.name == run.current_step)))


def _failed_child(request: Request) -> str:
    """The name of a step that the workflow has just passed, and whose child has failed."""
    last = request.history and request.history.own_step
    for step in request.history.steps()[-last.group_size :] if last and request.history else ():
        if step.kind in (INVOKE, MAP) and count_children(decode(step.out))["failed"]:
            return step.name
    return ""


def _runs_key(request: Request) -> str:
    """The run's own flow-control key, which only a delivery without a step's settings shows."""
    return "" if request.marker else request.configuration.flow_key


def carry_over(run: WorkflowRun, origin_id: int, queued: RunQueued) -> None:
    """The caller has locked the run, and saves it."""
    if run.has_ended:
        return
    steps = list(RunStep.objects.filter(run=origin_id, number__lte=queued.carried_steps))
    # The history lacks a result that came after the end, so that step executes again.
    late = Delivery.objects.filter(run=origin_id, outcome=TOO_LATE).values_list("step_number", flat=True)
    update = _Resumed(run, RunStep.objects.filter(run=run.pk, ended_at__isnull=True))
    update.inherit(steps, set(late), to_datetime(queued.at))
    update.save_steps()


class _Resumed(RunUpdate):
    def inherit(self, steps: list[RunStep], late: set[int | None], at: datetime) -> None:
        run, due_at = self.run, self.run.due_at
        for group in _groups(steps):
            done = {old.number for old in group if old.state == Step.SUCCEEDED or old.output_json} - late
            for old in group:
                if old.number in done or (old.in_race and done):
                    if step := self._copy(old, at):
                        step.output_json = old.output_json
                        self._close(step, old.state, at)
                elif state := _with_the_broker(old):
                    if (step := self._copy(old, at)) and step.state == Step.QUEUED:
                        step.state, step.due_at = state, old.due_at
                elif old.group_size > 1 and (step := self._copy(old, at)):
                    step.due_at = step.due_at or due_at
        run.due_at = due_at
        if self._open:
            self._sum_up(None)

    def _copy(self, old: RunStep, at: datetime) -> RunStep | None:
        known = StepReport(old.number, old.name, old.kind, old.group_size, in_race=old.in_race)
        known.subject, known.flow_key = old.subject, old.flow_key
        return self._step(known, at)


def _with_the_broker(step: RunStep) -> str | None:
    """What it was doing when its run's failure cut it off, if that goes on without another delivery."""
    if step.state != Step.CANCELED:
        return None
    if step.kind in SLEEPS and step.due_at:
        return Step.SLEEPING
    return Step.WAITING if step.kind in WAITS and step.subject else None


def _groups(steps: list[RunStep]) -> Iterator[list[RunStep]]:
    start = 0
    while start < len(steps):
        end = start + steps[start].group_size
        yield steps[start:end]
        start = end
