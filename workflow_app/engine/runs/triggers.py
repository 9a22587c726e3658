"""Starts that come from outside any run, which a key or a taken id may hold back."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...conf import conf
from ...execution.broker import Published
from ...host import clock, targets
from ...models import EngineEntry, EngineGuard, EngineMessage, EngineRun
from ...protocol import headers as h
from ...protocol.commands import StartRun
from ...protocol.durations import to_seconds
from ...protocol.history import to_base64
from ...protocol.messages import Timing
from ...protocol.options import Debounce
from ...protocol.reports import RunQueued
from ..store import formats, runs
from ..store.transaction import Transaction
from . import holds, interruptions, lifecycle
from .lifecycle import Start

Kind, State = EngineMessage.Kind, EngineMessage.State


def start(transaction: Transaction, starts: Sequence[Start]) -> list[Published]:
    # Only live runs have a constraint, so a rival's run could begin and end between a look and an insert.
    if unique := [
        each.run.run_id for each in starts if isinstance(each, StartRun) and each.options.unique_for
    ]:
        EngineGuard.lock(unique, transaction.now)
    holds.lock_keys(
        transaction, set(filter(None, (lifecycle.exclusive_key(each.options) for each in starts)))
    )
    _lock_resumable(transaction, [each.run.run_id for each in starts if isinstance(each, StartRun)])
    if not any(each.options.debounce for each in starts):
        return lifecycle.start(transaction, starts)
    return [
        _debounce(transaction, each, each.options.debounce)
        if isinstance(each, StartRun) and each.options.debounce
        else lifecycle.start(transaction, [each])[0]
        for each in starts
    ]


def _lock_resumable(transaction: Transaction, run_ids: list[str]) -> None:
    """Or a resume could bring an id back to life while a trigger gives it to a new run."""
    transaction.flush()
    for run in runs.named(transaction.sql, run_ids).values():
        if not run.is_live and (run.dlq_id or run.suspended):
            transaction.current(run.id)


def _debounce(transaction: Transaction, command: StartRun, debounce: Debounce) -> Published:
    transaction.flush()
    name = f"{targets.local_path(command.run.url) or command.run.url} {debounce.key}"
    guard = EngineGuard.objects.get(id__in=EngineGuard.lock([name], transaction.now))
    transaction.lock([guard.run] if guard.run else [])
    run = transaction.runs.get(guard.run)
    # The locks may have taken long.
    transaction.now = now = max(transaction.now, clock.now())
    if run and run.is_live and (message := _unstarted(run, now)):
        due = min(now + to_seconds(debounce.period), guard.latest_start or math.inf)
        return _absorb(transaction, run, message, command, due)
    wait = math.inf if debounce.max_wait is None else to_seconds(debounce.max_wait)
    options = replace(command.options, timing=Timing(min(to_seconds(debounce.period), wait)))
    [published] = lifecycle.start(transaction, [replace(command, options=options)])
    run = transaction.live(command.run.run_id)
    guard.run, guard.latest_start = run.id if run else "", None if wait == math.inf else now + wait
    guard.save(using=conf.DATABASE)
    return published


def _unstarted(run: EngineRun, now: float) -> EngineMessage | None:
    """Its first delivery, locked, if that is not due yet. No worker has then read the payload."""
    first = EngineMessage.objects.filter(run=run.id, kind=Kind.DELIVERY, position=0, lease="")
    return first.filter(due__gt=now, retried=0, handed_back_at=None).select_for_update().first()


def _absorb(
    transaction: Transaction, run: EngineRun, message: EngineMessage, command: StartRun, due: float
) -> Published:
    entry = EngineEntry.objects.get(run=run.id, position=0)
    body = to_base64(command.body)
    run.size += len(body) - len(entry.body)
    EngineEntry.objects.filter(run=run.id, position=0).update(body=body)
    # They say whom the payload is for, as what middleware carries does.
    run.headers = formats.run_headers(command.run, replace(command.options, labels=h.read_list(run.labels)))
    EngineRun.objects.filter(id=run.id).update(size=run.size, headers=run.headers)
    transaction.release(message, State.READY, due)
    interruptions.move_timers(run, due, command.options.expiry(due))
    queued = RunQueued(run.address, transaction.now, due, entry.message_id, command.body, is_postponed=True)
    transaction.reports.append(queued)
    return lifecycle.take_in(transaction, run, command)
