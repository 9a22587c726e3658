"""Ends a run before its workflow does: at its deadline, or because it is canceled.

The first message that is settled after the deadline ends the run, and one is due then. A run that is in a
saga stays live until its workflow has executed the undos.
"""

from collections.abc import Iterable, Sequence

from django.db.models import QuerySet

from ...exceptions import NonRetryableError
from ...host import clock
from ...host.database import StepStillRunning, ensure_connection, writing
from ...models import EngineMessage, EngineRun, Receipt
from ...protocol import answers, values
from ...protocol.answers import Answer
from ...protocol.commands import Care, PlanStep, SaveStep, TakeCare
from ...protocol.durations import format_duration
from ...protocol.history import CANCEL, STEP
from ...protocol.reports import RunState
from ...protocol.settings import NO_SETTINGS
from ..store import messages, runs
from ..store.transaction import Chore, Transaction
from . import holds, lifecycle

Kind, Lane, State = EngineMessage.Kind, EngineMessage.Lane, EngineMessage.State

# Seconds between two looks at whether a run can be wound up
MIN_PAUSE, MAX_PAUSE = 0.05, 600.0


def begin_deadline(transaction: Transaction, run: EngineRun, start: float) -> None:
    """For a run that is not written yet."""
    if run.timeout:
        run.deadline = start + run.timeout
    if run.deadline or run.expires:
        set_timer(transaction, run)


def set_timer(transaction: Transaction, run: EngineRun) -> None:
    # In the lane of calls, so that steps that hang cannot hold it up
    for due in filter(None, (run.deadline, run.expires)):
        transaction.enqueue(run, Kind.DEADLINE, NO_SETTINGS, due=due, lane=Lane.CALLS, position=0)


def move_timers(run: EngineRun, start: float, expires: float | None) -> None:
    for name, due in (
        ("deadline", run.timeout and start + run.timeout),
        ("expires", run.expires and expires),
    ):
        if due:
            EngineMessage.objects.filter(run=run.id, kind=Kind.DEADLINE, due=getattr(run, name)).update(
                due=due
            )
            EngineRun.objects.filter(id=run.id).update(**{name: due})
            setattr(run, name, due)


def has_expired(run: EngineRun, message: EngineMessage) -> bool:
    """Whether the run had not begun in time when a worker claimed its first delivery, or its timer."""
    if not (
        run.expires and run.is_live and run.entry_count == 1 and (message.claimed_at or 0) >= run.expires
    ):
        return False
    if message.kind == Kind.DEADLINE:
        first = EngineMessage.objects.filter(run=run.id, kind=Kind.DELIVERY).exclude(state=State.LEASED)
        return any(not each.errors for each in first)
    return message.kind == Kind.DELIVERY and not message.errors


def cancel_expired(transaction: Transaction, run: EngineRun) -> None:
    answer = answers.refused(answers.NON_RETRYABLE, "RunExpired", "The run had not begun when it expired.")
    lifecycle.finish(transaction, run, b"", cancel=True, cause=answer)


def missed_deadline(run: EngineRun, now: float) -> Answer | None:
    """What fails the run, if it is live past its deadline."""
    # A run that is canceled may finish its undos.
    if run.deadline is None or now < run.deadline or not run.is_live or run.care >= Care.STOPPING:
        return None
    message = f"The run did not end within its run_timeout of {format_duration(run.timeout or 0)}."
    return answers.refused(answers.NON_RETRYABLE, "RunTimeout", message)


def take_care(command: TakeCare) -> bool:
    rows = EngineRun.objects.filter(run_id=command.run.run_id, created_ms=command.run.created_ms or 0)
    ensure_connection()
    with writing():
        run = (
            rows.filter(ended_at=None)
            .select_for_update()
            .only("first_id", "care", "entry_count", "undone")
            .first()
        )
        if run is None:
            return False
        if command.undoes and _has_code_running(run):
            raise StepStillRunning("A step that has timed out is still running, and its undo waits for that.")
        if command.shared:
            _check_shared(run, command)
        has_left_saga = run.care == Care.UNDOES and run.entry_count == command.history_length
        changes: dict[str, object] = {"care": command.care if has_left_saga else max(run.care, command.care)}
        if command.undoes:
            undone, (first, last) = dict(run.undone or ()), command.undoes
            undone[first] = max(undone.get(first, 0), last)
            changes |= {"undone": sorted(undone.items()), "suspended": None}
        rows.update(**changes)
    return True


def _has_code_running(run: EngineRun) -> bool:
    slots = EngineMessage.objects.filter(state=State.LEASED, kind=Kind.SLOT).values("run")
    return any(
        each.identity == run.identity for each in EngineRun.objects.filter(id__in=slots).only("first_id")
    )


def undone_elsewhere(result_ids: Iterable[str]) -> QuerySet[Receipt]:
    """A rerun shares its first results with other runs. When it undoes those, it leaves a receipt."""
    return Receipt.objects.filter(key__in=[f"undone-{each}" for each in result_ids])


def _check_shared(run: EngineRun, command: TakeCare) -> None:
    history = runs.first_message_id(run.id)
    if other := undone_elsewhere(command.shared).exclude(out=history).first():
        raise NonRetryableError(f"Run {other.run_id} has undone results that this rerun shares with it.")
    if command.undoes:
        receipt = Receipt(f"undone-{command.shared[0]}", command.run.run_id, history, clock.now())
        Receipt.objects.upsert([receipt], ["run_id"])


def expire(transaction: Transaction, run: EngineRun, answer: Answer) -> None:
    if run.care == Care.UNDOES:
        _stop(transaction, run, {"error": answer.error.message})
    else:
        lifecycle.fail(transaction, run, answer)


def cancel(transaction: Transaction, run: EngineRun, *, force: bool = False) -> None:
    if force or run.care < Care.UNDOES:
        lifecycle.finish(transaction, run, b"", cancel=True)
    elif run.care == Care.UNDOES:
        _stop(transaction, run, {})


def _stop(transaction: Transaction, run: EngineRun, cause: dict[str, str]) -> None:
    """Let no step of a run in a saga begin but its undos, which not even a pause of the run holds back."""
    transaction.suspend(run)
    transaction.flush()
    # A sleep's result is in the history already, although the sleep is not over.
    unstarted = EngineMessage.objects.filter(run=run.id, kind=Kind.DELIVERY, retried=0, lease="")
    asleep = unstarted.filter(due__gt=transaction.now, handed_back_at=None).order_by("position").first()
    late = asleep.position if asleep and asleep.position == run.entry_count - 1 else run.entry_count
    transaction.append(run, values.dumps({"from": late, **cause}).encode(), CANCEL)
    run.care, run.is_paused = Care.STOPPING, None
    transaction.change_run(run)
    messages.delete_idle(transaction.sql, [run.id])
    transaction.chores += [Chore(Chore.ABANDON, run, {}), Chore(Chore.WIND_UP, run, {})]


def settle_canceled(
    transaction: Transaction, run: EngineRun, message: EngineMessage, commands: Sequence[object]
) -> None:
    for command in commands:
        keep_result(transaction, run, command)
    transaction.remove(message)
    transaction.chores.append(Chore(Chore.WIND_UP, run, {}))


def keep_result(transaction: Transaction, run: EngineRun, command: object) -> str:
    """Of an attempt that was in flight at the cancel, only a result counts: it may need undoing too."""
    if not isinstance(command, SaveStep) or isinstance(command, PlanStep):
        return ""
    entry = transaction.append(run, command.body, STEP)
    if run.suspended:
        due = command.timing.due(transaction.now)
        late = {"kind": Kind.DELIVERY, "position": run.entry_count - 1, "due": due, "settings": {}}
        run.suspended["messages"].append(late)
        transaction.change_run(run)
    return entry.message_id


def wind_up(transaction: Transaction, run: EngineRun, since: float) -> None:
    """Once nothing of it is in flight, a run that is stopping executes its undos, one that has ended passes
    its exclusive key on, and one that was retried goes on with it. Settling a message asks again."""
    is_stopping = run.is_live and run.care == Care.STOPPING
    has_key_to_pass = run.exclusive_key and not run.is_live and run.state != RunState.CONTINUED
    if not (is_stopping or has_key_to_pass or (run.is_live and run.awaits_key)):
        return
    transaction.flush()
    if holds.has_earlier_attempt(run):
        _look_again(transaction, run, since)
        return
    if run.is_live:
        holds.go_on_with_key(transaction, run)
    if not (is_stopping or has_key_to_pass):
        return
    own = messages.of_runs(transaction.sql, [run.id])
    if any(map(_is_unfinished, own)):
        return
    looks = [each for each in own if each.kind == Kind.CHORE and each.details["name"] == Chore.WIND_UP]
    is_done = not ((is_stopping or run.state == RunState.CANCELED) and _has_children_stopping(run))
    if is_done and is_stopping:
        run.care = Care.UNDOING
        transaction.change_run(run)
        transaction.enqueue(run, Kind.DELIVERY, run.settings)
    elif is_done:
        is_done = holds.pass_key_on(transaction, run)
    if is_done:
        for look in [each for each in looks if not each.lease]:
            transaction.remove(look)
    elif not looks:
        _look_again(transaction, run, since)


def _look_again(transaction: Transaction, run: EngineRun, since: float) -> None:
    pause = min(max((transaction.now - since) / 4, MIN_PAUSE), MAX_PAUSE)
    transaction.enqueue_chore(Chore(Chore.WIND_UP, run, {"since": since}), pause)


def _is_unfinished(message: EngineMessage) -> bool:
    if message.kind == Kind.CHORE:
        return bool(message.details["name"] == Chore.CANCEL)
    return message.state != State.PARKED and message.kind != Kind.FAILURE_CALLBACK


def _has_children_stopping(run: EngineRun) -> bool:
    """Whether a canceled run below it still has a step in flight, or undos to execute."""
    children = EngineRun.objects.filter(parent_identity=run.identity)
    if children.filter(ended_at=None, care__gte=Care.STOPPING).exists():
        return True
    below = runs.descendants([run.identity])
    if any(each.is_live and each.care >= Care.STOPPING for each in below):
        return True
    canceled = [each.id for each in below if each.state == RunState.CANCELED]
    return any(map(_is_unfinished, EngineMessage.objects.filter(run__in=canceled)))
