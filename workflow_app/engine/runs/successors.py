"""Runs that follow another, each of which is a row of its own.

A generation goes on under the same run id, with an empty history. A resume, a restart and a rerun give an
ended run another go under a new id: from where it stopped, from its start, or from one of its steps.
"""

from copy import copy

from ...exceptions import BrokerError, RunNotFound
from ...models import EngineEntry, EngineEvent, EngineMessage, EngineRun
from ...protocol.answers import ErrorDetails
from ...protocol.commands import Care, ContinueRun
from ...protocol.history import CONTINUED, STEP, STEP_CONFIG, History, read_step, requested_step
from ...protocol.messages import RunAddress
from ...protocol.names import new_run_id
from ...protocol.options import RunOptions
from ...protocol.reports import ALL_STEPS, RunEnded, RunState
from ...protocol.results import UNDONE
from ...protocol.wire import label_header
from ..store import formats, runs
from ..store.formats import last_answer, new_id
from ..store.histories import load_history, to_entry
from ..store.transaction import Transaction
from . import children, interruptions, lifecycle

Kind = EngineMessage.Kind

# A call type that every SDK skips
RESUMED = "resumed"
# How many of a run's steps an error names
LISTED_NAMES = 20
_INHERITED = ("url", "path", "timeout", "fairness_key", "failure_callback", "fetches_history", "attempts")


def begin_generation(transaction: Transaction, last: EngineRun, command: ContinueRun) -> None:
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
    interruptions.set_timer(transaction, run)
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


def is_earlier_generation(sender: RunAddress, run: EngineRun) -> bool:
    """A delivery over HTTP may be repeated after its generation is over, and must not touch the next."""
    if sender.created_ms in (None, run.created_ms):
        return False
    earlier = EngineRun.objects.filter(run_id=run.run_id, created_ms=sender.created_ms or 0)
    return earlier.filter(state=RunState.CONTINUED.value).exists()


def resume(transaction: Transaction, failed: EngineRun, overrides: RunOptions) -> EngineRun:
    run = _successor(transaction, failed, overrides)
    run.parent, run.parent_step, run.awaits_sdk = failed.parent, failed.parent_step, failed.awaits_sdk
    run.care, failed.resumed_as = failed.care, run.id
    if failed.parent:
        run.root = failed.root
    EngineEvent.objects.filter(owner=failed.id).update(owner=run.id)
    children.carry_over_maps(transaction, failed, run)

    rows = list(EngineEntry.objects.filter(run=failed.id).order_by("position"))
    for row in rows:
        # A step asks for its settings anew: changing them may be what mends the run.
        call_type = RESUMED if row.call_type == STEP_CONFIG else row.call_type
        transaction.copy(run, to_entry(row)._replace(call_type=call_type), row.created_at)

    history, earliest = History(list(map(to_entry, rows))), overrides.timing.due(transaction.now)
    unfinished = EngineMessage.objects.filter(run=failed.id).exclude(
        kind__in=[Kind.FAILURE_CALLBACK, Kind.CHORE, Kind.SLOT]
    )
    carried = [_carry_over(transaction, run, each, history, earliest) for each in unfinished.order_by("id")]
    queued = lifecycle.report_queued(transaction, run, history.first, earliest)
    queued.origin_id, queued.carried_steps = failed.run_id, ALL_STEPS
    if run.care == Care.STOPPING:
        interruptions.undo_once_quiet(transaction, run)
    queued.is_under_way = not any(message and message.position == 0 for message in carried)
    return run


def restart(transaction: Transaction, ended: EngineRun, overrides: RunOptions, step: int = 1) -> EngineRun:
    """Start again from the step with that number, with the results of those before it."""
    run, due = _successor(transaction, ended, overrides), overrides.timing.due(transaction.now)
    rows = list(EngineEntry.objects.filter(run=ended.id).order_by("position")[: 1 if step == 1 else None])
    history = History([to_entry(row) for row in rows])
    # Idempotency keys, receipts and children go by the id of the first entry, so it gets a new one.
    first = transaction.append(run, history.first.data, STEP)
    for result in filter(None, map(history.result, range(1, step))):
        transaction.copy(run, to_entry(rows[result.position]), rows[result.position].created_at)
    transaction.enqueue(run, Kind.DELIVERY, run.settings, due=due)
    queued = lifecycle.report_queued(transaction, run, first, due)
    queued.origin_id, queued.is_under_way, queued.carried_steps = ended.run_id, step > 1, step - 1
    return run


def discard(transaction: Transaction, failed: EngineRun) -> None:
    failed.dlq_id = None
    transaction.change_run(failed)


def _successor(transaction: Transaction, failed: EngineRun, overrides: RunOptions) -> EngineRun:
    run_id = new_run_id()
    run = EngineRun(
        id=new_id(),
        run_id=run_id,
        created_ms=int(transaction.now * 1000),
        root=run_id,
        headers={**failed.headers, **label_header(overrides.labels)},
        settings=overrides.settings.over(failed.settings),
        labels=formats.labels_text(overrides.labels) or failed.labels,
        **{name: getattr(failed, name) for name in _INHERITED},
    )
    transaction.add_run(run)
    interruptions.begin_deadline(transaction, run, overrides.timing.due(transaction.now))
    discard(transaction, failed)
    # An on_failure that came now could undo what the new run does.
    if failed.awaits_failure_callback:
        failed.failure["callback"] = {"state": "CALLBACK_CANCELED"}
    return run


def _carry_over(
    transaction: Transaction, run: EngineRun, message: EngineMessage, history: History, earliest: float
) -> EngineMessage | None:
    if interruptions.is_timer(message):  # the new run has its own
        return None
    is_member = False
    if message.kind == Kind.DELIVERY:
        seen = history.until(message.position + 1)
        if _is_spent(seen, history):
            return None
        is_member = seen.own_step is not None and seen.own_step.is_plan
    # A member cannot ask for its settings, and those of a call or a wait are not the run's.
    keeps_settings = (is_member and message.marker) or message.kind in (Kind.CALL, Kind.WAIT)
    # A sleep or a wait keeps its time. An attempt that failed, or is in flight, starts afresh.
    due = transaction.now if message.retried or message.lease else message.due
    return transaction.enqueue(
        run,
        message.kind,
        message.settings if keeps_settings else run.settings,
        marker=message.marker and keeps_settings,
        lane=message.lane,
        position=message.position,
        event_id=message.event_id,
        details=message.details,
        due=due if message.kind == Kind.WAIT else max(due, earliest),
    )


def _is_spent(seen: History, history: History) -> bool:
    """Whether a delivery of ``seen`` would repeat what the history holds: only its answer was lost."""
    if seen.is_repeat:
        return True
    if (own := seen.own_step) and own.is_plan:
        return history.result(own.number) is not None
    upcoming = 1 + max((step.number for step in seen.steps()), default=0)
    if result := history.result(upcoming):
        # A group may have been planned only in part.
        return result.group_size == 1
    return any(requested_step(entry) == upcoming for entry in history.entries(seen.length))


def rerun(transaction: Transaction, run_id: str, step: str) -> EngineRun:
    ended = lock_by_id(transaction, run_id)
    if ended is None:
        raise RunNotFound(run_id)
    if ended.is_live:
        raise BrokerError(f"Run {ended.run_id} is live. Cancel it, or wait for its end, before a rerun.", 409)
    error = last_answer(ended).error if ended.failure else ErrorDetails()
    number = _find_step(ended, step, error.step)
    if number > 1 and (ended.care >= Care.UNDOING or error.message.endswith(UNDONE)):
        raise BrokerError(
            f"Run {ended.run_id} has undone a saga, so it can be rerun only from its first step.", 409
        )
    return restart(transaction, ended, RunOptions(), number)


def _find_step(run: EngineRun, name: str, failed_step: str | None) -> int:
    """The number of the step or, as a group is planned as a whole, of its group's first member."""
    history = load_history(run)
    steps = {step.number: (step.name, step.group_size) for step in history.steps()}
    # The step that it had reached is not in the history.
    for message in EngineMessage.objects.filter(run=run.id, kind=Kind.WAIT):
        if wait := read_step(message.details):
            steps.setdefault(wait.number, (wait.name, wait.group_size))
    if failed_step and all(history.result(number) for number in steps):
        steps[max(steps, default=0) + 1] = (failed_step, 1)

    numbers = sorted(number for number, (each, _) in steps.items() if each == name)
    if not numbers:
        names = list(dict.fromkeys(repr(steps[number][0]) for number in sorted(steps)))
        listed = ", ".join(names[:LISTED_NAMES]) + (", …" if names[LISTED_NAMES:] else "")
        raise ValueError(f"Run {run.run_id} has no step named {name!r}. Its steps: {listed or 'none'}.")
    if len(numbers) > 1:
        raise ValueError(
            f"Run {run.run_id} has {len(numbers):,} steps named {name!r}, so it is not clear where to begin. "
            "Name a step that occurs once."
        )
    start = 1
    while (following := start + steps.get(start, ("", 1))[1]) <= numbers[0]:
        start = following
    return start
