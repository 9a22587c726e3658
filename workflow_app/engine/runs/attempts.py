"""What an attempt's answer does to its message and its run."""

import logging
from dataclasses import replace
from enum import Enum
from typing import Protocol

from ...codecs import chain, encryption
from ...conf import conf
from ...exceptions import BrokerError
from ...host import clock
from ...host.targets import is_task
from ...models import EngineMessage, EngineRun
from ...protocol import answers, values
from ...protocol import headers as h
from ...protocol.answers import Answer, ErrorDetails
from ...protocol.commands import Buffered, Care, Control, EndRun, Publication, SaveStep, Wait
from ...protocol.history import FROM_CALLBACK, STEP
from ...protocol.reports import DeliveryReport, RunState, StepReport, StepState
from ...protocol.requests import Request
from ...protocol.retries import DEFAULT_RETRIES, retry_delay
from ...protocol.settings import load_settings
from ...protocol.wire import answer_fields, write_answer
from ..store.transaction import Chore, Transaction
from . import events, intake, interruptions, lifecycle

logger = logging.getLogger("workflow_app")

Kind, Lane, State = EngineMessage.Kind, EngineMessage.Lane, EngineMessage.State

# The attempts at a message that may be lost with their worker, before it is taken to be what kills them
MAX_LOSSES = 5
KEPT_ERRORS = 10
KEPT_ERROR_LENGTH = 2000
# For how many leases a message waits for a worker that has its code, before its attempts count
DEPLOY_PATIENCE = 10

LOST = answers.refused(
    500, "WorkerLost", "The worker stopped renewing its lease during this attempt: it was killed, or froze."
)


class Fault(Enum):
    """Why a worker could not make an attempt that another might."""

    NO_CODE = "no code"
    NO_CONNECTION = "no connection"
    TOO_EARLY = "too early"


class Outcome(Protocol):
    """What settling needs of a worker's ``Delivered``."""

    answer: Answer
    report: DeliveryReport | None
    # What a delivery in this process asked for. Any other has asked through the API.
    commands: list[Buffered] | None

    @property
    def fault(self) -> Fault | None: ...


def settle(transaction: Transaction, run: EngineRun, message: EngineMessage, delivered: Outcome) -> None:
    """Raises ``Busy``, with nothing changed, if the run ends and another transaction holds its parent."""
    _settle(transaction, run, message, delivered)
    if delivered.report and is_task(run.path) and message.kind == Kind.DELIVERY and not message.position:
        _note_task_attempt(transaction, run, message, delivered.report)
    if run.exclusive_key and not run.is_live:
        transaction.chores.append(Chore(Chore.WIND_UP, run, {}))


def _note_task_attempt(
    transaction: Transaction, run: EngineRun, message: EngineMessage, report: DeliveryReport
) -> None:
    attempt, kind = message.attempt, report.error_class
    # Without a step, the task could not be found or its payload not read.
    if not message.worker or (kind and not report.step):
        return
    if kind:
        attempt["exception_class_path"] = f"{kind.__module__}.{kind.__qualname__}"
        attempt["traceback"] = report.answer.error.stack
    run.attempts = [*(run.attempts or ()), attempt]
    transaction.change_run(run)


def _settle(transaction: Transaction, run: EngineRun, message: EngineMessage, delivered: Outcome) -> None:
    if late := interruptions.missed_deadline(run, transaction.now):
        interruptions.expire(transaction, run, late)
    elif run.expires and interruptions.has_expired(run, message):
        interruptions.cancel_expired(transaction, run)
    if run.is_live and run.care == Care.STOPPING and message.kind != Kind.CHORE:
        transaction.reports += [delivered.report] if delivered.report else []
        commands = (delivered.answer.ok and delivered.commands) or []
        interruptions.settle_canceled(transaction, run, message, commands)
        return
    if message.kind == Kind.SLOT:
        transaction.remove(message)
        return
    if not message.is_wanted_by(run):
        _set_aside(transaction, run, message)
        # Over HTTP, the delivery that finishes a run answers after the end. Only it saw the last results.
        if run.state == RunState.SUCCEEDED and delivered.report and delivered.answer.ok:
            transaction.reports.append(delivered.report)
        elif delivered.report and delivered.report.step and delivered.report.step.duration is not None:
            transaction.reports.append(_too_late(delivered.report, delivered.report.step))
        return
    first_report = len(transaction.reports)
    answer, report = delivered.answer, delivered.report
    if answer.ok and delivered.commands is not None:
        answer = _commit(transaction, run, delivered.commands, report.request if report else None) or answer
    is_spared = answer is LOST and _spare(message)
    if answer.ok:
        _acknowledge(transaction, run, message, answer)
    elif is_spared or _may_retry(run, message, answer):
        _retry(transaction, message, answer, is_spared=is_spared)
    elif run.care and delivered.commands is None and _is_last_delivery(message):
        # The workflow never saw this failure, and may want to record it.
        _note_error(transaction, message, answer)
        transaction.release(message, State.READY, transaction.now)
    else:
        _give_up(transaction, run, message, answer, report.care if report else None)
    if report:
        transaction.reports.insert(
            first_report, report if answer is delivered.answer else _overruled(report, answer)
        )


def can_be_handed_back(message: EngineMessage, now: float) -> bool:
    """For half the patience only, so that ``hand_back`` still agrees when the attempt is settled."""
    return message.handed_back_at is None or now - message.handed_back_at < DEPLOY_PATIENCE * conf.LEASE / 2


def hand_back(transaction: Transaction, run: EngineRun, message: EngineMessage, delivered: Outcome) -> bool:
    """Queue the message again at no cost to its step, if the worker was at fault and another may not be."""
    if not (delivered.fault and message.is_wanted_by(run)):
        return False
    since = transaction.now if message.handed_back_at is None else message.handed_back_at
    waited = transaction.now - since
    if delivered.fault is Fault.NO_CODE and waited >= DEPLOY_PATIENCE * conf.LEASE:
        return False
    if message.handed_back_at is None and delivered.fault is not Fault.TOO_EARLY:
        error = values.printable(delivered.answer.error)
        logger.warning("Run %s: this worker cannot go on with it, and hands it back. %s", run, error)
    message.handed_back_at = since
    transaction.release(message, State.READY, transaction.now + min(0.05 + waited / 4, conf.LEASE / 6))
    return True


def _spare(message: EngineMessage) -> bool:
    """Whether a lost attempt is free. One too many uses up all the retries, and ``retries=0`` means once."""
    if message.kind in Kind.INTERNAL or message.settings.retries == 0:
        return False
    if message.losses + 1 >= MAX_LOSSES:
        message.retried = max(message.retried, _retries(message))
    return message.losses + 1 < MAX_LOSSES


def _retry(transaction: Transaction, message: EngineMessage, answer: Answer, *, is_spared: bool) -> None:
    # A lost worker is not the endpoint's fault, so there is nothing to back off from.
    delay, run_id = message.settings.delay_expression, transaction.runs[message.run].run_id * clock.is_real()
    pause = 0 if answer is LOST else retry_delay(answer, message.retried, delay, transaction.now, run_id)
    _note_error(transaction, message, answer, is_spared=is_spared)
    # One crash is most likely nobody's fault, and taking turns would only be slow.
    if is_spared and message.losses > 1 and message.lane == Lane.STEPS:
        message.lane = Lane.SUSPECTS
    transaction.release(message, State.READY, transaction.now + pause)


def _set_aside(transaction: Transaction, run: EngineRun, message: EngineMessage) -> None:
    """The run ended while the message was in flight, so its outcome counts for nothing."""
    if run.is_open:
        transaction.release(message, State.PARKED, transaction.now)
    else:
        transaction.remove(message)


def _too_late(report: DeliveryReport, step: StepReport) -> DeliveryReport:
    """The step has executed all the same. This is what it would have reported if it had published itself."""
    if not report.answer.ok:
        return replace(report, step=replace(step, state=StepState.RETRYING))
    answer = answers.handled(report.request.run.run_id, "run-is-over")
    return replace(report, answer=answer, step=replace(step, state=StepState.RUNNING), upcoming=None)


def _commit(
    transaction: Transaction, run: EngineRun, commands: list[Buffered], request: Request | None
) -> Answer | None:
    """Carry out what the delivery asked for. If that is refused, return the answer that it then has."""
    publications = [each for each in commands if isinstance(each, Publication)]
    ending = commands[-1] if commands and isinstance(commands[-1], EndRun) else None
    if ending and run.parent:
        lifecycle.parent_of(transaction, run)  # before any change, since it may be busy
    try:
        # Also with nothing to publish: events and children's results make a history grow too.
        if publications or (run.is_live and not ending):
            intake.check_growth(run, publications)
        for publication in publications:
            if ending and isinstance(publication, SaveStep):  # the last result needs no delivery
                transaction.append(run, publication.body, STEP)
            else:
                intake.accept(transaction, run, publication)
    except BrokerError as error:
        return answers.failed(error)
    for command in commands:
        if isinstance(command, Wait):
            events.wait(transaction, run, command)
        elif isinstance(command, Control):
            intake.begin_step(transaction, run, command)
    if ending:
        lifecycle.finish(transaction, run, ending.result, cancel=ending.cancel, request=request)
    return None


def _overruled(report: DeliveryReport, answer: Answer) -> DeliveryReport:
    step = report.step and replace(report.step, state=StepState.RETRYING, out=None)
    return replace(report, answer=answer, step=step, planned=[], upcoming=None)


def _acknowledge(transaction: Transaction, run: EngineRun, message: EngineMessage, answer: Answer) -> None:
    transaction.remove(message)
    if message.kind == Kind.WAIT:
        events.time_out(transaction, run, message)
    elif message.kind == Kind.CHORE:
        transaction.chores.append(Chore(run=run, **message.details))
    elif message.kind == Kind.CALL:
        _call_back(transaction, run, message, answer)
    elif message.kind == Kind.FAILURE_CALLBACK:
        _end_failure_callback(transaction, run, "CALLBACK_SUCCESS", answer)
    elif message.kind == Kind.PLAIN:
        lifecycle.finish(transaction, run, b"", cancel=False)


def _may_retry(run: EngineRun, message: EngineMessage, answer: Answer) -> bool:
    # A task whose retries nobody has set is tried again only if it asks for that.
    is_once = is_task(run.path) and message.settings.retries is None and answer.retry_after is None
    if answer.is_final or (is_once and message.kind == Kind.DELIVERY):
        return False
    # No number of lost workers can be the fault of a message that runs no code.
    return message.kind in Kind.INTERNAL or message.retried < _retries(message)


def _retries(message: EngineMessage) -> int:
    return DEFAULT_RETRIES if message.settings.retries is None else message.settings.retries


def _is_last_delivery(message: EngineMessage) -> bool:
    return message.kind == Kind.DELIVERY and message.retried == _retries(message)


def cut_off(message: EngineMessage) -> ErrorDetails | None:
    """Of a delivery that follows the last attempt: why that one gave no answer."""
    if message.kind != Kind.DELIVERY or message.retried <= _retries(message):
        return None
    error = values.loads(message.errors[-1]["body"])
    return ErrorDetails(error["error"], error["message"])


def _give_up(
    transaction: Transaction, run: EngineRun, message: EngineMessage, answer: Answer, care: Care | None
) -> None:
    if message.kind == Kind.CALL:
        transaction.remove(message)
        _call_back(transaction, run, message, answer)
    elif message.kind == Kind.FAILURE_CALLBACK:
        transaction.remove(message)
        _end_failure_callback(transaction, run, "CALLBACK_FAIL", answer)
    else:
        lifecycle.fail(transaction, run, answer)
        if care is not None:
            run.care = max(run.care, care) if care is Care.UNDOES else care
            transaction.change_run(run)
        _note_error(transaction, message, answer)
        _set_aside(transaction, run, message)


def _note_error(
    transaction: Transaction, message: EngineMessage, answer: Answer, *, is_spared: bool = False
) -> None:
    error = answer.error
    text = error.message if error.message.startswith(encryption.MARK) else error.message[:KEPT_ERROR_LENGTH]
    if message.kind == Kind.CALL and transaction.runs[message.run].path:
        text = encryption.seal(text)  # it is the third party's answer
    noted = {
        "error": text,
        "status": answer.status,
        "headers": {h.ERROR_STEP_NAME.title(): [h.quote_name(error.step)]} if error.step else {},
        "body": values.dumps({"error": error.type, "message": text}),
        "time": int(transaction.now * 1000),
    }
    errors = [*message.errors, {**noted, "lost": True} if is_spared else noted]
    message.errors = [x for age, x in enumerate(reversed(errors)) if age < KEPT_ERRORS or "lost" in x][::-1]
    message.retried += not is_spared


def _call_back(transaction: Transaction, run: EngineRun, message: EngineMessage, answer: Answer) -> None:
    """Pass a third party's last answer on to the workflow."""
    fields = {**answer_fields(answer), "retried": message.retried, "maxRetries": message.retried}
    body = values.dumps(fields).encode()
    transaction.append(run, chain.wrap(body, None) if run.path else body, FROM_CALLBACK)
    callback = message.details["callback"]
    settings = load_settings(callback).over(run.settings)
    transaction.enqueue(run, Kind.CALL_RESULT, settings, details=h.forwarded(callback))


def _end_failure_callback(transaction: Transaction, run: EngineRun, state: str, answer: Answer) -> None:
    body = write_answer(answer).body[: answers.MAX_ERROR_LENGTH].decode(errors="replace")
    run.failure["callback"] = {"state": state, "responseStatus": answer.status, "responseBody": body}
    transaction.change_run(run)
