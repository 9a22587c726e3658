"""Ends a run before its workflow does: at its deadline, or because it is canceled.

The first message that is settled after the deadline fails the run, and a timer is due then. A canceled run
that has entered a saga stays live until its workflow has executed the undos.
"""

from collections.abc import Sequence

from django.db.models.functions import Greatest

from ...host.database import ensure_connection, writing
from ...models import EngineMessage, EngineRun
from ...protocol import answers, values
from ...protocol.answers import Answer
from ...protocol.commands import Care, PlanStep, SaveStep, TakeCare
from ...protocol.durations import format_duration
from ...protocol.history import CANCEL, STEP
from ...protocol.settings import NO_SETTINGS
from ..store import messages
from ..store.transaction import Chore, Transaction
from . import lifecycle

Kind, Lane = EngineMessage.Kind, EngineMessage.Lane


def begin_deadline(transaction: Transaction, run: EngineRun, start: float) -> None:
    """For a run that is not written yet."""
    if run.timeout:
        run.deadline = start + run.timeout
        set_timer(transaction, run)


def set_timer(transaction: Transaction, run: EngineRun) -> None:
    if run.deadline is not None:
        # In the lane of calls, so that steps that hang cannot hold it up
        transaction.enqueue(run, Kind.WAIT, NO_SETTINGS, due=run.deadline, lane=Lane.CALLS, position=0)


def move_deadline(run: EngineRun, start: float) -> None:
    if run.timeout:
        run.deadline = start + run.timeout
        EngineRun.objects.filter(id=run.id).update(deadline=run.deadline)
        EngineMessage.objects.filter(run=run.id, kind=Kind.WAIT, lane=Lane.CALLS).update(due=run.deadline)


def is_timer(message: EngineMessage) -> bool:
    return message.kind == Kind.WAIT and not message.details


def missed_deadline(run: EngineRun, now: float) -> Answer | None:
    """What fails the run, if it is live past its deadline."""
    # A run that is canceled may finish its undos.
    if run.deadline is None or now < run.deadline or not run.is_live or run.care >= Care.STOPPING:
        return None
    message = f"The run did not end within its run_timeout of {format_duration(run.timeout or 0)}."
    return answers.refused(answers.NON_RETRYABLE, "RunTimeout", message)


def take_care(command: TakeCare) -> bool:
    run = EngineRun.objects.filter(run_id=command.run.run_id, created_ms=command.run.created_ms or 0)
    ensure_connection()
    with writing():
        return bool(run.filter(ended_at__isnull=True).update(care=Greatest("care", command.care.value)))


def cancel(transaction: Transaction, run: EngineRun, *, force: bool = False) -> None:
    if force or run.care < Care.UNDOES:
        lifecycle.finish(transaction, run, b"", cancel=True)
    elif run.care == Care.UNDOES:
        transaction.flush()
        # A sleep's result is in the history already, although the sleep is not over.
        unstarted = EngineMessage.objects.filter(run=run.id, kind=Kind.DELIVERY, retried=0, lease="")
        asleep = unstarted.filter(due__gt=transaction.now, handed_back_at=None).order_by("position").first()
        late = asleep.position if asleep and asleep.position == run.entry_count - 1 else run.entry_count
        transaction.append(run, values.dumps({"from": late}).encode(), CANCEL)
        run.care = Care.STOPPING
        transaction.change_run(run)
        transaction.chores.append(Chore(Chore.ABANDON, run, {}))
        messages.delete_idle(transaction.sql, [run.id])
        undo_once_quiet(transaction, run)


def settle_canceled(
    transaction: Transaction, run: EngineRun, message: EngineMessage, commands: Sequence[object]
) -> None:
    """Of an attempt that was in flight at the cancel, only a result counts: it may need undoing too."""
    for command in commands:
        if isinstance(command, SaveStep) and not isinstance(command, PlanStep):
            transaction.append(run, command.body, STEP)
    transaction.remove(message)
    undo_once_quiet(transaction, run)


def undo_once_quiet(transaction: Transaction, run: EngineRun) -> None:
    transaction.flush()
    if not EngineMessage.objects.filter(run=run.id).exclude(kind=Kind.CHORE).exists():
        run.care = Care.UNDOING
        transaction.change_run(run)
        transaction.enqueue(run, Kind.DELIVERY, run.settings)
