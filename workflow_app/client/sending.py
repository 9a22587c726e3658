"""How the client sends triggers and events: in batches, and only if the caller's transaction commits.

Where the broker cannot join that transaction, they commit as rows of the outbox, and are sent right after.
A worker sends what a failure or a crash leaves there.
"""

import logging
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from django.db.models import QuerySet
from django.utils.module_loading import import_string

from ..conf import MEGABYTE, conf
from ..exceptions import BrokerError, RunIdTaken
from ..execution.broker import OutcomeUnknown, PartlyPublished, Published, broker_class, get_broker
from ..execution.listings import EventOutcome, Woken
from ..host import clock, database
from ..host.database import after_commit, connection, writing
from ..host.stopping import is_delivering
from ..host.targets import workflow_name
from ..models import OutboxItem
from ..protocol.commands import Notify, StartRun
from ..protocol.names import RunId
from ..protocol.reports import RunState
from ..protocol.values import printable
from . import lineage

logger = logging.getLogger("workflow_app")

T = TypeVar("T")
C = TypeVar("C", StartRun, Notify)

BATCH_LENGTH = 100
# On the engine, once workers have this many to go on with
LONG_BATCH_LENGTH = 1000
BATCH_BYTES = MEGABYTE
# Seconds. A worker waits as long as an item is old, within these bounds, and so backs off.
MIN_PAUSE, MAX_PAUSE = 2, 600
# A pass ends after so many failures that were no refusals: the broker is down.
MAX_FAILURES = 5
# Seconds for which a trigger waits for another transaction's key: inside the caller's, and after its commit
KEY_PATIENCE, LATE_KEY_PATIENCE = 0.02, 1.0


def start_runs(starts: list[StartRun], progress: Callable[[int], object] | None) -> list[RunId]:
    run_ids: list[RunId] = []
    taken: list[str] = []
    transactions = database.callers_transactions()
    for batch in [starts] if len(starts) == 1 else _batches(starts):
        ids = [RunId(start.run.run_id) for start in batch]
        replies = _submit(batch, partial(_publish, ids, len(starts) - len(run_ids)), transactions)
        taken += _taken_ids(batch, replies) if replies else ()
        # Outside the send, where an error of the caller's would leave sent runs in the outbox
        if progress and replies:
            progress(len(batch))
        elif progress:
            after_commit(partial(progress, len(batch)))
        run_ids += ids
    if transactions:
        database.note_uncommitted(run_ids)
    if taken:
        rest = f" Of the {len(starts):,} ids, {len(taken):,} are taken so. The others have started." * bool(
            starts[1:]
        )
        raise RunIdTaken(f"{taken[0]} Give each workflow's ids a prefix of their own.{rest}")
    return run_ids


def work_if_eager() -> bool:
    """What a step triggers is left to the trigger that is already at work."""
    if is_eager := conf.EAGER and not is_delivering.get():
        import_string("workflow_app.testing.eager.work_off")()
    return is_eager


def _publish(ids: list[RunId], left: int, batch: list[StartRun]) -> list[Published]:
    try:
        replies = _start(batch)
    except PartlyPublished as error:
        failed = [start.run.run_id for index, start in enumerate(batch) if index not in error.accepted]
        rest = f", nor the {left - len(batch)} after {batch[-1].run.run_id}" if left > len(batch) else ""
        error.args = (
            f"These runs may not have started: {', '.join(failed)}{rest}. The others have. {error}",
        )
        raise
    except BrokerError as error:
        rest = f" and the {left - 1} after it" if left > 1 else ""
        error.args = (f"Run {batch[0].run.run_id}{rest} may not have started. {error}",)
        raise
    for index, (start, reply) in enumerate(zip(batch, replies, strict=True)):
        if reply.holder and reply.by_key and not start.is_put_off:
            ids[index] = RunId(reply.holder.run_id)
        # Changed in place: if the send was put off, the caller holds this id already.
        ids[index].created = not reply.deduplicated
    _log_taken_ids(batch, replies)
    return replies


def _start(starts: list[StartRun]) -> list[Published]:
    """QStash does not know that an id stays taken while its run goes on under another."""
    broker = get_broker()
    chosen = [] if broker.is_local else [start.run.run_id for start in starts if not start.has_new_id]
    resumed = lineage.successors(chosen) if chosen else {}
    taken = {run_id for run_id, newest in resumed.items() if broker.history(newest) is not None}
    if not taken:
        return broker.publish(starts)
    # One by one, so that an error cannot name the wrong positions
    return [Published("", True) if each.run.run_id in taken else broker.publish([each])[0] for each in starts]


def _taken_ids(starts: list[StartRun], replies: list[Published]) -> Iterator[str]:
    """A sentence for each that has not started, since a run of another workflow has its id."""
    for start, reply in zip(starts, replies, strict=True):
        if not reply.deduplicated or reply.by_key:
            continue
        run = start.run
        for holder in [reply.holder] if reply.holder else lineage.live_runs(run_id=run.run_id)[:1]:
            if (wanted := workflow_name(run.url)) != (other := workflow_name(holder.url)):
                yield f"No run of {wanted} starts, since a run of {other} has the id {run.run_id}."


def _log_taken_ids(starts: list[StartRun], replies: list[Published]) -> None:
    """Nobody is left to catch an error for a trigger that was put off."""
    for text in _taken_ids(starts, replies) if starts[0].is_put_off else ():
        logger.error("%s", printable(text))


def _batches(starts: Iterable[StartRun]) -> Iterator[list[StartRun]]:
    batch: list[StartRun] = []
    size, length = 0, BATCH_LENGTH
    for sent, start in enumerate(starts):
        if batch and (len(batch) == length or size + len(start.body) > BATCH_BYTES):
            yield batch
            batch, size = [], 0
            if sent >= LONG_BATCH_LENGTH and broker_class().is_local:
                length = LONG_BATCH_LENGTH
        batch.append(start)
        size += len(start.body)
    if batch:
        yield batch


def send_event(event: Notify) -> Woken | None:
    return _submit([event], _notify, database.callers_transactions())


def _notify(events: list[Notify]) -> Woken:
    [event] = events
    try:
        found = _wake(event)
    except BrokerError as error:
        whom = f" to run {event.run_id}" if event.run_id else ""
        fate = "may not have been" if isinstance(error, OutcomeUnknown) else "was not"
        error.args = (f"Event {event.event_id!r} {fate} sent{whom}. {error}",)
        raise
    if not (found.outcome or found.errors):
        found.outcome = _recorded_outcome(event.run_id) if event.run_id else "lost"
    return found


def _wake(event: Notify) -> Woken:
    if event.run_id and not broker_class().is_local:  # the engine follows an id by itself
        event = replace(event, run_id=lineage.successors([event.run_id]).get(event.run_id, event.run_id))
    return get_broker().notify(event)


def _recorded_outcome(run_id: str) -> EventOutcome | None:
    """QStash does not say whether it kept an event."""
    record = lineage.newest_record(lineage.successors([run_id]).get(run_id, run_id))
    if record is None or record.state == RunState.FAILED:
        return None
    return "ended" if record.has_ended else "kept"


def _submit(commands: list[C], send: Callable[[list[C]], T], transactions: list[Any]) -> T | None:
    """Call ``send`` if the caller's transactions commit. ``None`` if it is put off until then."""
    if not transactions:
        return send(commands)
    own = connection()
    # The engine joins the transaction, unless its snapshot would hide what workers have committed since.
    if own in transactions and broker_class().is_local and not database.has_snapshot(own):
        if not _has_key(commands[0]):
            return send(commands)
        # To wait for a key could deadlock. And once one trigger is put off, a later one must not overtake it.
        if not any(_sends_outbox(callback) for _, callback, _ in getattr(own, "run_on_commit", ())):
            with database.unless_locked(KEY_PATIENCE):
                return send(commands)
    commands = [replace(each, is_put_off=True) if isinstance(each, StartRun) else each for each in commands]
    # A row cannot commit with a transaction on another database.
    if transactions != [own]:
        after_commit(partial(send, commands))
        return None
    now, lease = clock.now(), secrets.token_hex(16)
    items = [OutboxItem.of(each, created_at=now, due=now + MIN_PAUSE, lease=lease) for each in commands]
    OutboxItem.objects.bulk_create(items)
    after_commit(partial(_send_own, lease, send, _has_key(commands[0])))
    return None


def _has_key(command: object) -> bool:
    return isinstance(command, StartRun) and bool(command.options.debounce or command.options.exclusive)


def _sends_outbox(callback: Any) -> bool:
    return (
        getattr(callback, "func", None) is after_commit
        and getattr(callback.args[0], "func", None) is _send_own
    )


def _send_own(lease: str, send: Callable[[list[Any]], object], has_key: bool) -> None:
    """What meets a key that is still held is left to a worker."""
    with database.unless_locked(LATE_KEY_PATIENCE) if has_key else nullcontext():
        _send(OutboxItem.objects.filter(lease=lease), send)


def left(*, also_early: bool = False) -> QuerySet[OutboxItem]:
    """The outbox's items that no process is sending, and that are due for a worker."""
    now = clock.now()
    items = OutboxItem.objects.filter(leased_until__lte=now).order_by("id")
    return items if also_early else items.filter(due__lte=now)


def send_left(*, also_early: bool = False, should_stop: Callable[[], bool] = lambda: False) -> bool:
    """Try each item once, and return whether none failed. They go singly, so that each fails by itself."""
    refusals = failures = 0
    for pk, subject in left(also_early=also_early).values_list("id", "subject"):
        if should_stop() or failures == MAX_FAILURES:
            break
        try:
            _send(OutboxItem.objects.filter(id=pk), _send_one)
        except Exception as error:
            logger.warning("%s was not sent from the outbox: %s", printable(subject), printable(error))
            if isinstance(error, BrokerError) and error.is_refusal:
                refusals += 1
            else:
                failures += 1
    return not (refusals or failures)


def stuck(grace: float) -> QuerySet[OutboxItem]:
    return OutboxItem.objects.filter(created_at__lte=clock.now() - grace).defer("command_json").order_by("id")


def _send_one(commands: list[Any]) -> object:
    if isinstance(commands[0], Notify):
        return _wake(commands[0])
    _log_taken_ids(commands, replies := _start(commands))
    return replies


def _send(items: QuerySet[OutboxItem], send: Callable[[list[Any]], object]) -> None:
    now, lease = clock.now(), secrets.token_hex(16)
    with writing():
        items.filter(leased_until__lte=now).update(lease=lease, leased_until=now + conf.LEASE)
    mine = OutboxItem.objects.filter(lease=lease).order_by("id")
    # The engine takes an item in the transaction that deletes it, and so exactly once.
    is_local = broker_class().is_local
    age = 0.0
    try:
        with writing() if is_local else nullcontext():
            if taken := list(mine.select_for_update() if is_local else mine):
                age = now - taken[0].created_at
                send([item.command for item in taken])
                with writing():
                    mine.delete()
    except Exception as error:
        with writing():
            if isinstance(error, PartlyPublished):
                mine.filter(id__in=[taken[position].id for position in error.accepted]).delete()
            due = clock.now() + min(max(age, MIN_PAUSE), MAX_PAUSE)
            mine.update(leased_until=0, due=due, error=printable(error))
        if isinstance(error, BrokerError):
            error.args = (
                f"{str(error).rstrip('.')}. It is in the outbox, and will be tried again by workflow_worker.",
            )
        raise
