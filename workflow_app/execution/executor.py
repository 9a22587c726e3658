"""One call of a workflow: it replays the history, and takes the run on for as long as its broker lets it.

Each new step belongs to a delivery of its own, which ends in one outcome. On QStash that ends the call. A
worker may commit the outcome and answer with the run's next delivery, which the same call then makes.
"""

import decimal
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar

from ..conf import conf
from ..exceptions import (
    Canceling,
    DivergenceError,
    NonRetryableError,
    RunTimeout,
    StepFailed,
    UnsupportedFeature,
    UsageError,
    ValueUnavailable,
)
from ..host import clock
from ..host.stopping import Stop, current_stop
from ..protocol import errors
from ..protocol import history as histories
from ..protocol.commands import Care, SaveStep, TakeCare
from ..protocol.decision import Action, decide
from ..protocol.history import CONTINUED, RUN, STEP_CONFIG, History, StepEntry
from ..protocol.messages import AT_ONCE
from ..protocol.reports import DeliveryReport, StepReport, StepStarted, StepState
from ..protocol.requests import Request
from ..protocol.settings import NO_SETTINGS, StepSettings
from .broker import Publisher
from .cursor import Cursor, workflow_line
from .emitting import Store
from .held_values import HeldValues
from .outcomes import (
    Ask,
    Cancel,
    Concluded,
    Fail,
    Finish,
    HandOver,
    Idle,
    Outcome,
    Plan,
    Publish,
    Race,
    Reject,
    Undone,
)
from .progress import Progress, Progressed
from .runner import Pause, Runner
from .saga import Undo
from .steps.base import WITHDRAWN, Attempt, LocalStep, Receipts, RemoteStep, Step
from .steps.run import Run

Substitute = Callable[[Step[Any]], Step[Any]]


T = TypeVar("T")


MAX_GROUP_SIZE = 1000


@dataclass(slots=True)
class Environment:
    broker: Publisher
    once: Receipts
    # Told just before a step's function is called
    on_start: Callable[[StepStarted], None] | None = None
    # Gives the step to execute in place of the declared one, for tests and replays
    substitute: Substitute | None = None
    keep_progress: Callable[[Progressed], None] = lambda progressed: None
    streams: Callable[[], Store] | None = None
    writes_inline: bool = False
    # Of the delivery in hand. A call that goes on makes a new one for each.
    report: DeliveryReport = field(init=False)


class Executor(Runner):
    request: Request

    def __init__(self, history: History, environment: Environment, *, allow_empty: bool) -> None:
        super().__init__()
        self.request = environment.report.request
        self._environment = environment
        self._broker = environment.broker
        self._cursor = Cursor(history)
        self._outer_transactions = self._broker.open_transactions()
        # The first outcome stands, whatever the workflow does with the pause that announces it.
        self._outcome: Outcome | None = None
        # A result that is published once the next step is known
        self._pending: Publish | None = None
        self._executing: Attempt | None = None
        self._progress: Progress | None = None
        # What the workflow reports between its steps
        self._own_progress: Progress | None = None
        # A later generation has been accepted already.
        self._may_finish = allow_empty or history.first.call_type == CONTINUED
        self._canceled_from = history.canceled_from
        self._has_met_cancel = False
        # Whether this call may still stand in for the replay of the next delivery
        self._may_go_on = self._broker.goes_on and self._canceled_from is None
        self._held = HeldValues()

    def run(self, workflow: Callable[[], object], result_type: Any) -> Outcome:
        """Nothing is published from inside a transaction that the workflow has opened."""
        # While other members of a large group have no result, a replay could do nothing. A test or
        # replay_delivery, which has a substitute, wants to see the workflow's code at work all the same.
        if self._cursor.history.has_early_result and not self._environment.substitute:
            return Idle()
        # The language and the URLconf as they are once the workflow has unwound
        self._outside: Context = copy_context()
        try:
            return self._finish(self._unwind(workflow), result_type)
        except Pause:
            return self._pending or self._outcome or Idle()
        except BaseException as error:
            if not issubclass(type(error), Exception):
                self._environment.report.exception = error  # an interrupt would not recur
            elif self._pending or self._outcome:
                errors.drop_frames(error)
            # With a pending result, whatever came after it recurs on the next replay.
            return self._pending or self._outcome or Fail(error)
        finally:
            if self._own_progress:
                self._own_progress.close()
            if not (self._pending or isinstance(self._outcome, Publish | Concluded)):
                self._report_care()
            # A failure's frames lead back to this object, which must not close that cycle.
            self._outcome = Idle()

    def _unwind(self, workflow: Callable[[], object]) -> object:
        try:
            result = workflow()
        except Canceling:
            self._stop(self._canceled())
        except StepFailed as failure:
            if not (self._has_met_cancel or self._canceled_from is not None):
                # Every replay would raise it again.
                self._stop(_failed(failure, failure.undone))
        if self._has_met_cancel or self._canceled_from is not None:
            self._stop(self._canceled())
        return result

    def _report_care(self) -> None:
        """Say whether the run would owe undos if it failed here."""
        if self.undos_left_at == self.number:
            self._environment.report.care = Care.UNDOES
        elif (self.request.care or 0) >= Care.UNDOES and self._cursor.is_at_end:
            self._environment.report.care = Care.CATCHES

    def _canceled(self) -> Outcome:
        message = self._cursor.history.timeout_error
        return _failed(RunTimeout(message), self.undone) if message else Cancel()

    def _finish(self, result: object, result_type: Any) -> Outcome:
        pending = self._pending
        if pending and self._may_go_on and not self._outcome:
            if pending.step.kind == RUN:
                return Finish(result, result_type, pending)
            self._commit(pending)  # the other kinds end only when their result is delivered
        if outcome := self._pending or self._outcome:
            return outcome
        self._cursor.check_finished()
        return Finish(result, result_type) if self._may_finish or self._cursor.number > 1 else Reject()

    # What the context asks

    def recorded(self, name: str, kind: str) -> StepEntry | None:
        if self._outcome or self._executing or (self._canceled_from is not None and self.is_canceled):
            return None
        return self._cursor.take(name, kind)

    def read(self, reader: Callable[..., T], *arguments: Any) -> T:
        """If the workflow caught the error of a result that cannot be read, it would take another path."""
        try:
            value = reader(*arguments)
        except ValueUnavailable as error:
            self._stop(Fail(error))
        if self._may_go_on:
            self._held.add(value)
        return value

    def hand_out(self, payload: object) -> None:
        self._held.add(payload)

    def next_kind(self, name: str) -> str | None:
        return self._cursor.next_kind(name)

    def passed_before(self, marker: str) -> bool:
        return not (self._outcome or self._executing) and self._cursor.passed_before(marker)

    def idempotency_key(self) -> str:
        return self._executing.idempotency_key() if self._executing else super().idempotency_key()

    @property
    def should_stop(self) -> bool:
        return (attempt := self._executing) is not None and attempt.stop.is_set

    @property
    def step_name(self) -> str | None:
        return attempt.report.name if (attempt := self._executing) else None

    @property
    def is_canceled(self) -> bool:
        """Every call meets a cancel at the same point: after the first result that came too late, or else
        at the first step that has none. Such a step keeps its number, and never gets a result.
        """
        if self._canceled_from is None or self._has_met_cancel:
            return self._has_met_cancel
        return bool(self._pending) or self._cursor.number > self._first_late

    @property
    def number(self) -> int:
        return self._cursor.number

    def meet_cancel(self) -> None:
        if self._canceled_from is not None and not self._outcome:
            self._has_met_cancel |= self._cursor.is_at_end or self._is_at_undo

    @property
    def _is_at_undo(self) -> bool:
        """Whether an earlier replay has met the cancel at an error, and so left no number for a step."""
        entry = self._cursor.history.result(self.number)
        if not entry or entry.position < (self._canceled_from or 0):
            return False
        return any(saga.has_undo(entry.name) for saga in self.sagas)

    @cached_property
    def _first_late(self) -> float:
        late = self._cursor.history.steps(self._canceled_from or 0)
        return min((step.number for step in late if not step.is_plan), default=float("inf"))

    def leaves_logging(self) -> bool:
        self._may_go_on &= self._pending is None  # only a replay would print the line
        return not self._executing and bool(self._pending or self._outcome or self._cursor.was_here)

    def progress(self, value: object, step: str = "") -> None:
        keep = self._environment.keep_progress
        if attempt := self._executing:
            if self._own_progress and not self._progress:
                self._own_progress.close()  # or its last value could come after this one
            self._progress = self._progress or Progress(attempt.run, keep)
            self._progress.set(value, attempt.report)
        elif not self._outcome and (self._pending or (self._cursor.is_at_end and not self._cursor.was_here)):
            self._own_progress = self._own_progress or Progress(self.request.run, keep)
            self._own_progress.set(value, StepReport(self.number - 1, step, RUN, 1))

    def emit(self, value: object) -> None:
        if not (attempt := self._executing):
            return super().emit(value)
        if emitter := attempt.emitter or attempt.open_stream():
            emitter.emit(value)
        return None

    def peek(self, ahead: int) -> StepEntry | None:
        is_plain = not (self._outcome or self._executing) and self._canceled_from is None
        return self._cursor.history.result(self.number + ahead) if is_plain else None

    def skip(self, name: str, count: int) -> None:
        self._cursor.skip(name, count)

    def fail(self, error: Exception, *, final: bool = False) -> NoReturn:
        self._stop(Fail(error, self.step_name, final))

    def cancel(self) -> NoReturn:
        if self._outcome or not self.sagas:
            self._stop(Cancel())
        # Inside a step, the cancel becomes its result, or no replay would meet it again.
        self._has_met_cancel = not self._executing
        raise Canceling

    def steps(self, steps: Sequence[Step[Any]]) -> list[Any]:
        if self._outcome:
            raise Pause
        self._may_finish = True
        if not steps:
            return []
        if self._executing:
            outer = self._executing.report.name
            self._refuse(
                f"Step {steps[0].name!r} is inside step {outer!r}. Declare it in the workflow itself."
            )
        if (self.sagas or self._has_met_cancel or self._canceled_from is not None) and not isinstance(
            steps[0], Undo
        ):
            steps = self._admit(steps)
        in_transaction = self._broker.open_transactions() > self._outer_transactions
        if self._pending:
            self._may_go_on &= not in_transaction
            self._hand_in(self._pending, steps)
        results = [entry for entry in self._match(steps) if entry]
        if len(results) < len(steps):
            self._check_rules(steps, in_transaction=in_transaction)
            results = [self._execute(steps, 0)] if len(steps) == 1 else self._advance_group(steps)
        self._cursor.number += len(steps)
        return [
            WITHDRAWN if entry.is_withdrawn else self.read(step.read, entry)
            for step, entry in zip(steps, results, strict=True)
        ]

    # Before a new step

    def _match(self, steps: Sequence[Step[Any]]) -> list[StepEntry | None]:
        try:
            entries = self._cursor.match(steps)
            if self.request.can_be_handed_back:
                self._cursor.check_newest_patch(steps[0])
        except DivergenceError as error:
            self._stop(Fail(error))
        return entries

    def _admit(self, steps: Sequence[Step[Any]]) -> Sequence[Step[Any]]:
        """In a saga, a step catches its last failure. After a cancel, no step begins but the undos."""
        if self._canceled_from is not None and self._cursor.next_kind(steps[0].name) is None:
            self._has_met_cancel |= self._is_at_undo
        if self.is_canceled:
            raise Canceling
        if self.sagas:
            steps = [
                _changed(step, catch_exhausted=True) if isinstance(step, Run) else step for step in steps
            ]
        if self._canceled_from is None or all(self._match(steps)):
            return steps
        if self.sagas and len(steps) == 1 and isinstance(steps[0], Run) and steps[0].atomic:
            # An attempt may have committed and died. Its receipt then gives the result, to be undone too.
            return [_changed(steps[0], is_canceled=True, settings=NO_SETTINGS)]
        self._cursor.number += len(steps)
        self._has_met_cancel = True
        raise Canceling

    def _check_rules(self, steps: Sequence[Step[Any]], *, in_transaction: bool) -> None:
        care = Care.UNDOES if self.sagas or isinstance(steps[0], Undo) else Care.NONE
        try:
            for step in steps:
                step.check_features()
                if not care and isinstance(step, Run) and step.catch_exhausted:
                    care = Care.CATCHES
        except UnsupportedFeature as error:
            self._stop(Fail(error, step.name))
        if message := broken_rule(steps, self._cursor.number, in_transaction=in_transaction):
            self._refuse(message)
        first, known = steps[0], self.request.care
        undoes = (first.saga_start, self.number) if isinstance(first, Undo) else None
        if isinstance(first, Run) and first.is_canceled:  # its receipt will keep it from ever executing
            undoes = (self.number, self.number)
        if known is None or not (care or known == Care.UNDOES):
            return
        history = self._cursor.history
        starts = [first.saga_start] if isinstance(first, Undo) else [saga.start for saga in self.sagas]
        shared = tuple(filter(None, map(history.inherited_id, starts)))
        if known < care or known == Care.UNDOES > care or undoes or shared:
            care = max(care, Care.CATCHES)
            self._take_care(TakeCare(self.request.run, care, history.length, undoes, shared), first.name)

    def _take_care(self, command: TakeCare, step: str) -> None:
        """The engine must know before a step begins, since neither a crash nor a cancel asks the workflow."""
        try:
            is_live = self._broker.take_care(command)
        except BaseException as error:
            self._stop(Fail(error, step))
        if not is_live:
            self._stop(Idle())
        if (self.request.care or 0) < Care.STOPPING:
            self.request.care = command.care

    # From one delivery to the next

    def _hand_in(self, pending: Publish, steps: Sequence[Step[Any]]) -> None:
        """The pending result's delivery will execute the next step, so it carries that step's settings."""
        self._environment.report.upcoming = self._describe(steps, 0)
        if len(steps) == 1 and steps[0].settings.given:
            pending.result = SaveStep(
                self.request.run, pending.result.body, steps[0].settings, pending.result.timing
            )
        if not self._commit(pending):
            self._stop(Idle())

    def _commit(self, outcome: Outcome, members: range = range(0)) -> bool:
        """Hand the delivery in. Returns whether the broker has answered with the next, for this call to make.

        That is the delivery of the outcome's message or, at a large group, of any of these members.
        """
        if not self._may_go_on:
            return False
        report = self._environment.report
        try:
            report.answer = self._outside.run(outcome.conclude, self._broker, report)
        except Exception as error:  # it recurs once the workflow has unwound, which must not see it
            errors.drop_frames(error)
            return False
        report.ended_at = clock.now()
        request = self._broker.commit(report, members)
        self._pending = self._progress = None
        if request is None or request.history is None:
            self._outcome = Concluded(report.answer)
            return False
        self.request, self._cursor.history, self._outcome = request, request.history, None
        self._environment.report = DeliveryReport(request, clock.now())
        return True

    def _advance_group(self, steps: Sequence[Step[Any]]) -> NoReturn:
        """A replay builds all the members, so one for each of them would cost the square of their number."""
        members = range(self._cursor.number, self._cursor.number + len(steps))
        checked = self._cursor.history.length
        while True:
            try:
                self._advance_member(steps, members)
            except Pause:
                outcome, is_large = self._outcome, len(steps) >= histories.LARGE_GROUP
                if not (
                    is_large and isinstance(outcome, Publish | HandOver) and self._commit(outcome, members)
                ):
                    raise
            try:
                self._cursor.check_members(steps, checked)
            except DivergenceError as error:
                self._stop(Fail(error))
            checked = max(checked, self._cursor.history.length)

    def _advance_member(self, steps: Sequence[Step[Any]], members: range) -> NoReturn:
        history = self._cursor.history
        if (own := history.own_step) and own.is_plan and own.number in members:
            self._execute(steps, own.number - members.start)
        elif not any(map(history.plan, members)):
            reports = [self._describe(steps, index) for index in range(len(steps))]
            if steps[0].in_race:
                self._stop(Race([self._prepare(steps, index, each) for index, each in enumerate(reports)]))
            self._stop(Plan(list(zip(steps, reports, strict=True))))
        self._stop(Idle())

    # A new step

    def _execute(self, steps: Sequence[Step[Any]], index: int) -> StepEntry:
        """Returns only if the result is pending, for the workflow to go on with."""
        step, delivery = steps[index], self._environment.report
        delivery.step = report = self._describe(steps, index)
        if step.settings.given:
            requested = self._cursor.history.own.call_type == STEP_CONFIG
            if instead := obey_settings(step.settings, report, delivery, requested=requested):
                if not (isinstance(instead, Ask) and self._commit(instead)):
                    self._stop(instead)
                return self._execute(steps, index)
        step, attempt = self._prepare(steps, index, report)
        if not isinstance(step, LocalStep):
            assert isinstance(step, RemoteStep)
            self._stop(HandOver(step, attempt))
        outcome = self._perform(step, attempt)
        if len(steps) > 1 or not step.defers_result:
            self._stop(outcome)
        self._pending = outcome
        return StepEntry(report.number, step.name, step.kind, 1, report.out)

    def _prepare(
        self, steps: Sequence[Step[Any]], index: int, report: StepReport
    ) -> tuple[Step[Any], Attempt]:
        step, environment = steps[index], self._environment
        if environment.substitute:
            step = environment.substitute(step)
        key = partial(self._cursor.idempotency_key, step.name, steps[:index])
        stop = current_stop.get() or Stop()
        return step, Attempt(
            self.request,
            report,
            self._broker,
            environment.once,
            key,
            self._raise_if_stopped,
            stop,
            environment.streams,
            environment.writes_inline,
        )

    def _perform(self, step: LocalStep[Any], attempt: Attempt) -> Publish:
        """A step has a clean edge: the code after it sees nothing of it but its result, as in a replay."""
        request, report, environment = self.request, attempt.report, self._environment
        report.state = StepState.RUNNING
        if step.kind == RUN and environment.on_start:
            environment.on_start(StepStarted(request, report, environment.report.started_at))
        snapshot = self._held.snapshot() if self._may_go_on else None
        # Django keeps the language and the time zone in context variables too.
        context = copy_context()
        context.run(decimal.setcontext, decimal.getcontext().copy())
        self._executing, began, result = attempt, clock.now(), None
        try:
            report.out = context.run(step.perform, attempt)
            self._raise_if_stopped()
            # A member has slept already, on its plan step.
            timing = step.timing if report.group_size == 1 else AT_ONCE
            report.due = None if timing is AT_ONCE or not timing else timing.due(clock.now())
            result = SaveStep(request.run, step.result_body(report), NO_SETTINGS, timing)
        except BaseException as error:
            # A broker that lacks step settings would go on retrying by the run's limit.
            retries = step.settings.retries
            spent = retries is not None and request.retried >= retries and not request.marker
            spent |= isinstance(step, Run) and step.rules_out_retry(type(error))
            self._stop(Fail(error, step.name, final=spent))
        finally:
            self._executing, report.duration = None, max(clock.now() - began, 0.0)
            if self._progress:
                self._progress.close()
            if step.kind == RUN:
                self._may_go_on &= self._broker.end_step(result)
            attempt.stop.finish()
        if snapshot and self._held.have_changed(snapshot):
            self._may_go_on = False
        return Publish(report, result)

    def _describe(self, steps: Sequence[Step[Any]], index: int) -> StepReport:
        step = steps[index]
        return StepReport(
            self._cursor.number + index,
            step.name,
            step.kind,
            len(steps),
            flow_key=step.settings.flow_key,
            in_race=step.in_race,
        )

    def _refuse(self, message: str) -> NoReturn:
        self.fail(UsageError(f"{message} ({workflow_line()})"))

    def _stop(self, outcome: Outcome) -> NoReturn:
        self._outcome = self._outcome or outcome
        raise Pause

    def _raise_if_stopped(self) -> None:
        if self._outcome:
            raise Pause


def _failed(error: Exception, note_of_undoing: str) -> Fail:
    return Undone(error, None, True, note_of_undoing) if note_of_undoing else Fail(error, final=True)


def _changed(step: Run[Any], **attributes: object) -> Run[Any]:
    """A copy, since the workflow may use its own again."""
    changed = copy(step)
    vars(changed).update(attributes)
    return changed


def broken_rule(steps: Sequence[Step[Any]], number: int, *, in_transaction: bool) -> str | None:
    """Why a step, or a group whose first member has this number, may not begin."""
    name = steps[0].name
    if in_transaction:
        return (
            f"Step {name!r} is inside transaction.atomic(), which would roll back its writes when the "
            "workflow pauses. Use context.run(..., atomic=True), or open the transaction in the step."
        )
    if len(steps) > MAX_GROUP_SIZE:
        return f"A group may have {MAX_GROUP_SIZE:,} steps, not {len(steps):,}. Split it up."
    if number + len(steps) - 1 > conf.MAX_STEPS:
        return (
            f"Step {name!r} is past the limit of {conf.MAX_STEPS:,} steps in a run (MAX_STEPS). "
            "Move part of the work to child runs."
        )
    return None


def obey_settings(
    settings: StepSettings, step: StepReport, delivery: DeliveryReport, *, requested: bool
) -> Ask | Fail | None:
    """The outcome that takes the step's place, unless the step may execute in this delivery."""
    delivery.decision = decision = decide(
        settings,
        delivery.request.configuration,
        marker=delivery.request.marker,
        requested=requested,
        member=step.group_size > 1,
        strict=conf.STRICT_STEP_SETTINGS,
    )
    if decision.action is Action.FAIL:
        message = f"{decision.explain(step.name)} STRICT_STEP_SETTINGS keeps it from executing."
        return Fail(NonRetryableError(message), step.name)
    if decision.action is Action.WARN:
        delivery.warnings.append(f"{decision.explain(step.name)} It executes all the same.")
    return Ask(step, settings) if decision.action is Action.ASK else None
