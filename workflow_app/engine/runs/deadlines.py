"""A run's deadline. The first message that is settled after it fails the run, and a timer is due then."""

from ...models import EngineMessage, EngineRun
from ...protocol import answers
from ...protocol.answers import Answer
from ...protocol.commands import Care
from ...protocol.durations import format_duration
from ...protocol.settings import NO_SETTINGS
from ..store.transaction import Transaction

Kind, Lane = EngineMessage.Kind, EngineMessage.Lane


def begin(transaction: Transaction, run: EngineRun, start: float) -> None:
    """For a run that is not written yet."""
    if run.timeout:
        run.deadline = start + run.timeout
        set_timer(transaction, run)


def set_timer(transaction: Transaction, run: EngineRun) -> None:
    if run.deadline is not None:
        # In the lane of calls, so that steps that hang cannot hold it up
        transaction.enqueue(run, Kind.WAIT, NO_SETTINGS, due=run.deadline, lane=Lane.CALLS, position=0)


def move(run: EngineRun, start: float) -> None:
    if run.timeout:
        run.deadline = start + run.timeout
        EngineRun.objects.filter(id=run.id).update(deadline=run.deadline)
        EngineMessage.objects.filter(run=run.id, kind=Kind.WAIT, lane=Lane.CALLS).update(due=run.deadline)


def is_timer(message: EngineMessage) -> bool:
    return message.kind == Kind.WAIT and not message.details


def missed(run: EngineRun, now: float) -> Answer | None:
    """What fails the run, if it is live past its deadline."""
    # A run that is canceled may finish its undos.
    if run.deadline is None or now < run.deadline or not run.is_live or run.care >= Care.STOPPING:
        return None
    message = f"The run did not end within its run_timeout of {format_duration(run.timeout or 0)}."
    return answers.refused(answers.NON_RETRYABLE, "RunTimeout", message)
