"""What a transaction's changes leave to be done to other runs: gathered, and done together at its end."""

from contextlib import suppress

from ...execution.listings import Json
from ...models import EngineRun
from ..store import runs
from ..store.transaction import Busy, Chore, Transaction
from . import maps, undoing

# A transaction that holds this many runs leaves further children to the next.
MAX_LOCKED = 1000


def do(transaction: Transaction) -> None:
    while chores := transaction.chores:
        transaction.chores = []
        maps.abandon(transaction, {each.run.id: each.run for each in chores if each.name == Chore.ABANDON})
        for chore in chores:
            if chore.name == Chore.CANCEL and (left := _cancel_children(transaction, chore.details)):
                rest = Chore(chore.name, chore.run, {**chore.details, "runIds": left})
                transaction.enqueue_chore(rest, is_urgent=True)
        maps.advance(transaction, [each for each in chores if each.name == Chore.ADVANCE])


def _cancel_children(transaction: Transaction, details: Json) -> list[str]:
    """Returns the ids of those that have to be tried again."""
    left: list[str] = details["runIds"]
    if len(transaction.runs) >= MAX_LOCKED:
        return left
    transaction.flush()
    live = EngineRun.objects.filter(run_id__in=left, ended_at__isnull=True).only("run_id", "parent_step")
    # Another run may have taken a child's id.
    children = {run.id: run.run_id for run in live if run.parent_step.get("owner") == details["owner"]}
    # Children are locked before their parents, so whoever holds the parent must not wait for one.
    unlocked = children.keys() - transaction.runs.keys()
    transaction.runs.update((run.id, run) for run in runs.lock(transaction.sql, unlocked, waits=False))
    for pk in list(children):
        if (child := transaction.runs.get(pk)) and child.is_live:
            with suppress(Busy):
                undoing.cancel(transaction, child)
                del children[pk]
    return list(children.values())
