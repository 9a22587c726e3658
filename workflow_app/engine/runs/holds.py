"""Holds a whole run back: while it is paused, and while it waits for its exclusive key.

The deliveries and calls of such a run are parked. Its waits, its deadline and its chores go on.
"""

from collections.abc import Collection, Sequence

from ...host.sql import build
from ...models import EngineGuard, EngineMap, EngineMessage, EngineRun, EngineTurn
from ...protocol.commands import Care
from ...protocol.options import Exclusive
from ..store import messages, runs
from ..store.formats import new_id
from ..store.transaction import Busy, Chore, Transaction
from . import interruptions


def pause(transaction: Transaction, locked: Sequence[EngineRun], *, is_paused: bool) -> list[EngineMap]:
    """Returns the runs' maps, whose children are the caller's to see to."""
    live = {run.id: run for run in locked if run.is_live and run.care < Care.STOPPING}
    for run in live.values():
        run.is_paused = is_paused or None
    _apply(transaction, live.values())
    maps = transaction.sql.select(EngineMap, "WHERE run IN %s", set(live))
    transaction.chores += [Chore(Chore.ADVANCE, live[row.run], {"owner": row.id}) for row in maps]
    return maps


def _apply(transaction: Transaction, changed: Collection[EngineRun]) -> None:
    for run in changed:
        transaction.change_run(run)
    transaction.flush()
    messages.hold(transaction.sql, [run.id for run in changed if run.is_held])
    messages.let_go(transaction.sql, [run.id for run in changed if not run.is_held])
    transaction.has_work = True


def lock_keys(transaction: Transaction, keys: Collection[str]) -> None:
    if keys:
        EngineGuard.lock(list(map(_guard, keys)), transaction.now)


def lock_free_keys(transaction: Transaction, keys: Collection[str]) -> set[str]:
    """Lock those that no other transaction has locked. A worker must not wait for a caller's commit."""
    locked = EngineGuard.lock_free(list(map(_guard, keys)), transaction.now)
    return {key for key in keys if _guard(key) in locked}


def _guard(key: str) -> str:
    return f"exclusive {key}"


def taken_keys(keys: Collection[str]) -> set[str]:
    return set(EngineTurn.objects.filter(key__in=keys, holds=True).values_list("key", flat=True))


def make_way(transaction: Transaction, exclusive: Exclusive) -> EngineRun | None:
    """For a trigger whose key is locked. Returns the run for which it is skipped, if there is one."""
    if exclusive.if_busy == "queue":
        return None
    transaction.flush()
    turns = EngineTurn.objects.filter(key=exclusive.key).values_list("identity", flat=True)
    for identity in [*turns.filter(holds=True), *turns.filter(holds=False).order_by("id")]:
        if exclusive.if_busy == "skip":
            if (run := runs.newest(transaction.sql, [identity]).get(identity)) and run.is_live:
                return run
        elif (run := transaction.newest(identity)) and run.is_live:
            interruptions.cancel(transaction, run)
    return None


def take_turn(transaction: Transaction, run: EngineRun, *, waits: bool = True) -> None:
    """For a row that has no message yet, and whose key is locked."""
    key = run.exclusive_key or ""
    if waits:
        transaction.flush()
    # A run that is resumed before it has passed its key on keeps its place.
    turn = EngineTurn.objects.filter(identity=run.identity).first() if run.first_id else None
    if turn is None:
        is_free = not (waits and taken_keys([key]))
        turn = build(EngineTurn, id=new_id(), key=key, identity=run.identity, holds=is_free)
        transaction.add_turn(turn)
    run.awaits_key = not turn.holds or None
    if turn.holds and has_earlier_attempt(run):
        run.awaits_key = True
        transaction.chores.append(Chore(Chore.WIND_UP, run, {}))


def has_earlier_attempt(run: EngineRun) -> bool:
    """Whether a step from before a resume or a restart is still in flight under the run's key."""
    if not (run.exclusive_key and run.first_id):
        return False
    kinds = (*EngineMessage.Kind.FORWARD, EngineMessage.Kind.SLOT)
    leased = EngineMessage.objects.filter(state=EngineMessage.State.LEASED, kind__in=kinds).values("run")
    return run.parts().filter(id__in=leased, created_ms__lt=run.created_ms).exists()


def go_on_with_key(transaction: Transaction, run: EngineRun) -> None:
    """For a live run that has no earlier attempt in flight, and may have waited only for that."""
    if run.awaits_key and EngineTurn.objects.filter(identity=run.identity, holds=True).exists():
        run.awaits_key = None
        _apply(transaction, [run])


def pass_key_on(transaction: Transaction, ended: EngineRun) -> bool:
    """Returns ``False``, with nothing changed, if another transaction is in the way."""
    key, turns = ended.exclusive_key or "", EngineTurn.objects.all()
    own = turns.filter(identity=ended.identity)
    if not own.exists() or runs.newest(transaction.sql, [ended.identity]).get(ended.identity) != ended:
        return True
    if not lock_free_keys(transaction, [key]):
        return False
    others = turns.filter(key=key).exclude(identity=ended.identity)
    if not others.filter(holds=True).exists() and (turn := others.filter(holds=False).order_by("id").first()):
        try:
            run = transaction.newest(turn.identity)
        except Busy:
            return False
        turns.filter(id=turn.id).update(holds=True)
        # One that has ended meanwhile passes the key on in its turn.
        if run and run.is_live:
            run.awaits_key = None
            _apply(transaction, [run])
    own.delete()
    return True
