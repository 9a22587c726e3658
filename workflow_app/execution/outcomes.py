"""The ways in which a pass can end. Each tells the broker its part, and gives the answer."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ..codecs import chain
from ..exceptions import BrokerError, StepFailed
from ..host import clock
from ..protocol import answers, values
from ..protocol.answers import Answer
from ..protocol.commands import Care, EndRun, PlanStep, RequestSettings, SaveStep, StartRace
from ..protocol.history import RUN, SLEEPS, requested_step
from ..protocol.messages import RunAddress, StepAddress, plan_fields
from ..protocol.reports import DeliveryReport, RunEnded, RunState, StepReport, StepState
from ..protocol.settings import NO_SETTINGS, StepSettings
from .broker import Publisher
from .steps.base import Attempt, RemoteStep, Step


class Outcome:
    @abstractmethod
    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer: ...


def _handled(report: DeliveryReport, outcome: str) -> Answer:
    return answers.handled(report.request.run.run_id, outcome)


class Idle(Outcome):
    """Another delivery will move the run on."""

    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer:
        return _handled(report, "nothing-to-do")


@dataclass(slots=True)
class Concluded(Outcome):
    """The broker has the delivery's commands already."""

    answer: Answer

    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer:
        return self.answer


@dataclass(slots=True)
class Publish(Outcome):
    step: StepReport
    result: SaveStep

    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer:
        save(broker, self.result)
        self.step.state = StepState.SLEEPING if self.result.timing else StepState.SUCCEEDED
        return _handled(report, "step-published")


@dataclass(slots=True)
class HandOver(Outcome):
    step: RemoteStep[Any]
    attempt: Attempt

    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer:
        with unless_over(broker, self.attempt.run):
            self.step.send(self.attempt)
        self.attempt.report.state = StepState.WAITING
        return _handled(report, "step-sent")


@dataclass(slots=True)
class Plan(Outcome):
    members: list[tuple[Step[Any], StepReport]]

    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer:
        run, plans = report.request.run, []
        for step, member in self.members:
            fields = plan_fields(StepAddress(member.number, step.name, step.kind, member.group_size))
            body = values.dumps({**fields, **step.details()}).encode()
            plans.append(PlanStep(run, body, step.settings, step.timing))
            member.due = step.timing.due(clock.now()) if step.timing else None
            member.state = StepState.QUEUED if member.due is None else StepState.SLEEPING
        with unless_over(broker, run):
            broker.publish(plans)
        report.planned = [member for _, member in self.members]
        return _handled(report, "group-planned")


@dataclass(slots=True)
class Race(Outcome):
    members: list[tuple[Step[Any], Attempt]]

    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer:
        run, contenders = report.request.run, [step.contender(attempt) for step, attempt in self.members]
        with unless_over(broker, run):
            broker.control(StartRace(run, contenders))
        report.planned = [attempt.report for _, attempt in self.members]
        for member, contender in zip(report.planned, contenders, strict=True):
            member.due = contender.timing.due(clock.now()) if contender.timing else None
            member.state = StepState.SLEEPING if member.kind in SLEEPS else StepState.WAITING
        return _handled(report, "race-started")


@dataclass(slots=True)
class Ask(Outcome):
    step: StepReport
    settings: StepSettings

    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer:
        if verdict := request_settings(broker, report.request.run, self.step.number, self.settings):
            report.stall = verdict
            report.warnings.append(
                f"The step-config request for step {self.step.name!r} was {verdict}, as the broker has an "
                "earlier copy. The run goes on when that one is delivered."
            )
        return _handled(report, "settings-requested")


@dataclass(slots=True)
class Finish(Outcome):
    result: object
    declared: Any
    # The last step's result, for a broker that commits it together with the run's end
    last: Publish | None = None

    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer:
        run, published = report.request.run, self.last and self.last.conclude(broker, report)
        try:
            text = chain.write(self.result, "The workflow's result", "result", self.declared)
        except Exception:
            if not published:
                raise
            return published  # the error recurs in the next delivery, where it cannot repeat the step
        if broker.finish(EndRun(run.run_id, b"" if self.result is None else text.encode())):
            report.ending = RunEnded(run, clock.now(), RunState.SUCCEEDED, text)
        return published or _handled(report, "finished")


class Cancel(Outcome):
    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer:
        run = report.request.run
        if broker.finish(EndRun(run.run_id, cancel=True)):
            report.ending = RunEnded(run, clock.now(), RunState.CANCELED)
        return _handled(report, "canceled")


class Reject(Outcome):
    """The workflow returned before its first step, which is how it turns a request down."""

    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer:
        message = (
            "The workflow returned before its first step, which rejects the request. "
            "To accept it, declare a step, such as context.run(), or set allow_empty = True on the view."
        )
        return answers.refused(answers.REJECTED, "Rejected", message)


@dataclass(slots=True)
class Fail(Outcome):
    error: BaseException
    step: str | None = None
    final: bool = False

    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer:
        report.exception, report.error_class = self.error, type(self.error)
        answer = answers.failed(self.error, self.step, final=self.final)
        if type(self.error) is StepFailed:
            report.cause = str(self.error.step)
        if report.step:
            is_once = report.request.is_once and answer.retry_after is None
            is_last = answer.is_final or is_once or report.request.is_last_attempt
            report.step.state = StepState.FAILED if is_last else StepState.RETRYING
            report.step.out = None
            if not (answer.is_final or report.request.reports_limit) and (is_last or report.step.kind != RUN):
                return answer._replace(is_signalled=True)
        return answer


@dataclass(slots=True)
class Undone(Fail):
    """The failure has left a saga, so the work that a resumed run would go on with is gone."""

    note: str = ""

    def conclude(self, broker: Publisher, report: DeliveryReport) -> Answer:
        answer, report.care = Fail.conclude(self, broker, report), Care.UNDONE
        message = answer.error.message.removesuffix(".") + "." + self.note
        return answer._replace(error=answer.error._replace(message=message))


class RunIsOver(Exception):
    """The broker takes no more messages for this run: it was canceled, or has failed."""


def _raise_if_over(broker: Publisher, run: RunAddress, error: BrokerError) -> None:
    """A 400 usually means that the run has ended. If it has not, silence would leave it stuck."""
    if error.status == 400 and broker.history(run.run_id) is None:
        raise RunIsOver from error


@contextmanager
def unless_over(broker: Publisher, run: RunAddress) -> Iterator[None]:
    try:
        yield
    except BrokerError as error:
        _raise_if_over(broker, run, error)
        raise


def save(broker: Publisher, result: SaveStep) -> None:
    try:
        broker.publish([result])
    except BrokerError as error:
        _raise_if_over(broker, result.run, error)
        if not (error.is_refusal and result.settings):
            raise
        # The next step will ask for its settings itself, and the refusal will fall on it.
        save(broker, replace(result, settings=NO_SETTINGS))


def request_settings(broker: Publisher, run: RunAddress, number: int, settings: StepSettings) -> str:
    """Publish a step-config request. If an earlier copy stands in for it, return what the broker did."""
    try:
        [published] = broker.publish([RequestSettings.of(run, number, settings)])
    except BrokerError as error:
        if error.status != 400:
            raise
        entries = broker.history(run.run_id)
        if entries is None:
            raise RunIsOver from error
        if not any(requested_step(entry) == number for entry in entries):
            raise
        return "refused"
    return "deduplicated" if published.deduplicated else ""
