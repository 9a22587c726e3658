"""Lets a run go on under its id with an empty history. Each generation is a row of its own."""

from copy import copy

from ...models import EngineEvent, EngineMessage, EngineRun
from ...protocol.commands import ContinueRun
from ...protocol.history import CONTINUED
from ...protocol.messages import RunAddress
from ...protocol.reports import RunEnded, RunState
from ..store import runs
from ..store.formats import new_id
from ..store.transaction import Transaction
from . import deadlines, lifecycle


def begin_next(transaction: Transaction, last: EngineRun, command: ContinueRun) -> None:
    now, run = transaction.now, copy(last)
    run.id, run.created_ms = new_id(), max(int(now * 1000), last.created_ms + 1)
    run.entry_count = run.size = run.care = 0
    run.headers = {**last.headers, **command.headers}
    EngineEvent.objects.filter(owner=last.id).update(owner=run.id)
    # Its parent hears nothing: that waits for the last generation.
    last.state, last.ended_at = RunState.CONTINUED.value, now
    transaction.change_run(last)
    transaction.add_run(run)
    first = transaction.append(run, command.body, CONTINUED)
    transaction.enqueue(run, EngineMessage.Kind.DELIVERY, run.settings)
    deadlines.set_timer(transaction, run)
    transaction.reports.append(RunEnded(last.address, now, RunState.CONTINUED))
    lifecycle.report_queued(transaction, run, first, now)


def lock_newest(transaction: Transaction, run: EngineRun | None) -> EngineRun | None:
    """Whoever has waited for a run's lock may find that it has gone on meanwhile."""
    while run and run.state == RunState.CONTINUED:
        newest = runs.latest(transaction.sql, [run.run_id])[run.run_id]
        run = None if newest.id == run.id else transaction.current(newest.id)
    return run


def lock_by_id(transaction: Transaction, run_id: str) -> EngineRun | None:
    """Lock the run that the id now stands for, live or not."""
    latest = runs.latest(transaction.sql, [run_id]).get(run_id)
    return latest and lock_newest(transaction, transaction.current(latest.id))


def is_earlier(sender: RunAddress, run: EngineRun) -> bool:
    """A delivery over HTTP may be repeated after its generation is over, and must not touch the next."""
    if sender.created_ms in (None, run.created_ms):
        return False
    earlier = EngineRun.objects.filter(run_id=run.run_id, created_ms=sender.created_ms or 0)
    return earlier.filter(state=RunState.CONTINUED.value).exists()
