"""Does what a transaction has gathered about its runs' children, and leaves to a message what must wait."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ...models import EngineMap, EngineRun
from ...protocol.options import RunOptions
from ..store import runs
from ..store.transaction import Busy, Chore, Transaction
from . import children, interruptions, lifecycle, successors

# A transaction that holds this many runs leaves further children to the next.
MAX_LOCKED = 1000
# Seconds before another try at a child that is locked
RETRY = 0.05


def do_all(transaction: Transaction) -> None:
    to_wind_up: dict[EngineRun, float] = {}
    while transaction.chores or to_wind_up:
        chores, transaction.chores = transaction.chores, []
        # Last, since the other chores can leave something in flight
        if not chores:
            interruptions.wind_up(transaction, *to_wind_up.popitem())
        children.abandon_maps(
            transaction, {each.run.id: each.run for each in chores if each.name == Chore.ABANDON}
        )
        for chore in chores:
            if chore.name in _FOR_EACH_CHILD:
                _do_for_children(transaction, chore)
            if chore.name in (Chore.WIND_UP, Chore.CANCEL):
                to_wind_up[chore.run] = chore.details.get("since", transaction.now)
        children.advance_maps(transaction, [each for each in chores if each.name == Chore.ADVANCE])


def _do_for_children(transaction: Transaction, chore: Chore) -> None:
    owner = chore.details["owner"]
    if len(transaction.runs) >= MAX_LOCKED:
        transaction.enqueue_chore(chore)
        # A caller goes on with it by itself, so that no child is left going when a cancel returns.
        if chore.name == Chore.CANCEL:
            transaction.follow_ups.append(partial(_do_again, chore=chore))
        return
    transaction.flush()
    if chore.details.get("isMap") and not EngineMap.objects.filter(id=owner, run=chore.run.id).exists():
        return  # the cancel has been taken back
    # Another run may have taken a child's id.
    named = runs.named(transaction.sql, chore.details["runIds"])
    left = {run_id: run.id for run_id, run in named.items() if run.parent_step.get("owner") == owner}
    # Children are locked before their parents, so whoever holds the parent must not wait for one.
    unlocked = set(left.values()) - transaction.runs.keys()
    transaction.runs.update((run.id, run) for run in runs.lock(transaction.sql, unlocked, waits=False))
    for run_id, pk in list(left.items()):
        # One that has gone on since it was looked up is looked up again.
        if (child := transaction.runs.get(pk)) and child.state == named[run_id].state:
            with suppress(Busy):
                _FOR_EACH_CHILD[chore.name](transaction, child)
                del left[run_id]
    if left:
        transaction.enqueue_chore(
            Chore(chore.name, chore.run, {**chore.details, "runIds": list(left)}), RETRY
        )


def _do_again(transaction: Transaction, chore: Chore) -> None:
    if run := transaction.locked(chore.run.id):
        transaction.chores.append(Chore(chore.name, run, chore.details))


def _cancel(transaction: Transaction, child: EngineRun) -> None:
    if child.is_live:
        interruptions.cancel(transaction, child)


def _resume(transaction: Transaction, child: EngineRun) -> None:
    """A map's child goes on with its parent. If it cannot, the map hears how it has ended."""
    if (
        child.is_live
        or not (listener := lifecycle.parent_of(transaction, child))
        or not listener.is_listening
    ):
        return
    if successors.can_take_cancel_back(child):
        successors.resume(transaction, child, RunOptions())
    else:
        lifecycle.tell_end(transaction, listener, child)


_FOR_EACH_CHILD: dict[str, Callable[[Transaction, EngineRun], None]] = {
    Chore.CANCEL: _cancel,
    Chore.RESUME: _resume,
}
