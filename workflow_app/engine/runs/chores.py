"""What a transaction's changes leave to be done to other runs: gathered, and done together at its end."""

from ...models import EngineRun
from ..store import runs
from ..store.transaction import Busy, Chore, Transaction
from . import maps, undoing

# A transaction that holds this many runs leaves further children to the next.
MAX_LOCKED = 1000


def cancel_children(transaction: Transaction, chores: list[Chore]) -> None:
    for chore in chores:
        left = chore.details["runIds"]
        if len(transaction.runs) < MAX_LOCKED:
            left = _cancel(transaction, chore.details["owner"], left)
        if left:
            rest = Chore(chore.name, chore.run, {**chore.details, "runIds": left})
            transaction.enqueue_chore(rest, is_urgent=True)


def _cancel(transaction: Transaction, owner: str, run_ids: list[str]) -> list[str]:
    """Returns those that have to be tried again."""
    transaction.flush()
    live = EngineRun.objects.filter(run_id__in=run_ids, ended_at__isnull=True).only("run_id", "parent_step")
    # The id may be someone else's.
    children = [run for run in live if run.parent_step.get("owner") == owner]
    # Children are locked before their parents, so whoever holds the parent must not wait for one.
    pks = {child.id for child in children} - transaction.runs.keys()
    transaction.runs.update((run.id, run) for run in runs.lock(transaction.sql, pks, waits=False))
    return [child.run_id for child in children if not _ends(transaction, transaction.runs.get(child.id))]


def _ends(transaction: Transaction, child: EngineRun | None) -> bool:
    if not (child and child.is_live):
        return False
    try:
        undoing.cancel(transaction, child)
    except Busy:
        return False
    return True


_HANDLERS = {
    Chore.ABANDON: maps.abandon,
    Chore.CANCEL: cancel_children,
    Chore.ADVANCE: maps.advance,
}


def do(transaction: Transaction) -> None:
    while chores := transaction.chores:
        transaction.chores = []
        for name, handle in _HANDLERS.items():
            if named := [chore for chore in chores if chore.name == name]:
                handle(transaction, named)
