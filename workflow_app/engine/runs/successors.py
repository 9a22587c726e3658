"""The rows that follow a run's first.

A generation goes on under the same run id, with an empty history. A resume and a restart go on under a new
id: from where the run stopped, or from its start. A rerun is a run of its own, with another's first results.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy

from ...exceptions import BrokerError, RunNotFound
from ...host.sql import SQL, build
from ...models import EngineEntry, EngineEvent, EngineMessage, EngineRun
from ...protocol.commands import Care, ContinueRun
from ...protocol.history import CANCEL, CONTINUED, STEP, STEP_CONFIG, History, read_step, requested_step
from ...protocol.messages import RunAddress
from ...protocol.names import new_run_id
from ...protocol.options import RunOptions
from ...protocol.reports import ALL_STEPS, RunEnded, RunState
from ...protocol.settings import load_settings
from ...protocol.wire import label_header
from ..store import formats, runs
from ..store.formats import Json, last_answer, new_id
from ..store.histories import load_history, to_entry
from ..store.transaction import Chore, Transaction
from . import children, holds, interruptions, lifecycle

Kind = EngineMessage.Kind

# A call type that every SDK skips
RESUMED = "resumed"
# How many of a run's steps an error names
LISTED_NAMES = 20
_INHERITED = (
    *("url", "path", "view", "timeout", "fairness_key", "exclusive_key"),
    *("failure_callback", "fetches_history", "attempts"),
)


def begin_generation(transaction: Transaction, last: EngineRun, command: ContinueRun) -> None:
    now, run = transaction.now, copy(last)
    run.id, run.created_ms = new_id(), max(int(now * 1000), last.created_ms + 1)
    run.entry_count = run.size = run.care = 0
    run.first_id, run.undone, run.expires = last.identity, None, None
    run.headers = {**last.headers, **command.headers}
    # Its parent hears nothing: that waits for the last generation.
    last.state, last.ended_at = RunState.CONTINUED.value, now
    transaction.change_run(last)
    transaction.add_run(run)
    first = transaction.append(run, command.body, CONTINUED)
    transaction.enqueue(run, EngineMessage.Kind.DELIVERY, run.settings)
    interruptions.set_timer(transaction, run)
    transaction.reports.append(RunEnded(last.address, now, RunState.CONTINUED))
    lifecycle.report_queued(transaction, run, first, now)


def is_earlier_generation(sender: RunAddress, run: EngineRun) -> bool:
    """A delivery over HTTP may be repeated after its generation is over, and must not touch the next."""
    if sender.created_ms in (None, run.created_ms):
        return False
    earlier = EngineRun.objects.filter(run_id=run.run_id, created_ms=sender.created_ms or 0)
    return earlier.filter(state=RunState.CONTINUED.value).exists()


def can_take_cancel_back(run: EngineRun) -> bool:
    return run.state == RunState.CANCELED and bool(run.suspended) and not run.undone


def resume(transaction: Transaction, ended: EngineRun, overrides: RunOptions) -> EngineRun:
    if ended.care == Care.UNDONE:
        raise BrokerError(f"Run {ended.run_id} cannot be resumed, as its saga was undone. Restart it.", 409)
    # A run that has failed on its way to its undos goes on with those.
    suspended = None if ended.owes_undos else ended.suspended
    unfinished = _unfinished(ended, suspended)
    run = _successor(transaction, ended, overrides, ended.identity)
    run.parent, run.parent_step, run.awaits_sdk = ended.parent, ended.parent_step, ended.awaits_sdk
    run.care, run.undone = min(ended.care, Care.UNDOES) if suspended else ended.care, ended.undone
    if ended.parent:
        run.root = ended.root
    children.carry_over_maps(transaction, ended, run, was_canceled=bool(suspended))

    rows = list(EngineEntry.objects.filter(run=ended.id).order_by("position"))
    # A step asks for its settings anew: changing them may be what mends the run.
    void = (STEP_CONFIG, CANCEL) if suspended else (STEP_CONFIG,)
    for row in rows:
        call_type = RESUMED if row.call_type in void else row.call_type
        transaction.copy(run, to_entry(row)._replace(call_type=call_type), row.created_at)

    history, earliest = History(list(map(to_entry, rows))), overrides.timing.due(transaction.now)
    carried = [_carry_over(transaction, run, each, history, earliest) for each in unfinished]
    queued = lifecycle.report_queued(transaction, run, history.first, earliest)
    queued.origin_id, queued.carried_steps = ended.run_id, ALL_STEPS
    queued.is_under_way = not any(message and message.position == 0 for message in carried)
    if suspended:
        _hear_children(transaction, run, history, suspended["at"])
    transaction.chores.append(Chore(Chore.WIND_UP, run, {}))
    return run


def _unfinished(ended: EngineRun, suspended: Json | None) -> Sequence[EngineMessage]:
    if suspended:
        copies = ({**each, "settings": load_settings(each["settings"])} for each in suspended["messages"])
        return [build(EngineMessage, **each) for each in copies]
    return list(
        EngineMessage.objects.filter(run=ended.id, kind__in=(*Kind.FORWARD, Kind.WAIT)).order_by("id")
    )


def _hear_children(transaction: Transaction, run: EngineRun, history: History, since: float) -> None:
    """Those that have ended while their parent was canceled. A map hears its own in batches."""
    transaction.flush()
    ended = EngineRun.objects.filter(parent_identity=run.identity, ended_at__gte=since, parent__gt="")
    heard = set()
    for child in ended.exclude(state=RunState.CONTINUED.value).order_by("ended_at", "id").iterator():
        number = child.parent_step["stepId"]
        is_open = "item" not in child.parent_step and number not in heard and not history.result(number)
        if is_open and lifecycle.has_same_history(child.parent, run.id):
            heard.add(number)
            lifecycle.tell_end(transaction, run, child)


def restart(transaction: Transaction, failed: EngineRun, overrides: RunOptions, *, force: bool) -> EngineRun:
    _check_undos(failed, force)
    # It will wait again for the events that it has had, so those may be sent again.
    EngineEvent.objects.filter(owner=failed.identity, event_id="").delete()
    return _begin_again(
        transaction, _successor(transaction, failed, overrides, failed.identity), failed, overrides
    )


def _begin_again(
    transaction: Transaction, run: EngineRun, ended: EngineRun, overrides: RunOptions, step: int = 1
) -> EngineRun:
    """From the step with that number, with the results of those before it."""
    due = overrides.timing.due(transaction.now)
    rows = list(EngineEntry.objects.filter(run=ended.id).order_by("position")[: 1 if step == 1 else None])
    history = History([to_entry(row) for row in rows])
    # Idempotency keys, receipts and children go by the id of the first entry, so it gets a new one.
    first = transaction.append(run, history.first.data, STEP)
    for result in filter(None, map(history.result, range(1, step))):
        transaction.copy(run, to_entry(rows[result.position]), rows[result.position].created_at)
    run.undone = [saga for saga in ended.undone or () if saga[1] < step] or None
    transaction.enqueue(run, Kind.DELIVERY, run.settings, due=due)
    queued = lifecycle.report_queued(transaction, run, first, due)
    queued.origin_id, queued.is_under_way, queued.carried_steps = ended.run_id, step > 1, step - 1
    return run


def discard(transaction: Transaction, failed: EngineRun, *, force: bool) -> None:
    _check_undos(failed, force)
    failed.dlq_id = failed.suspended = None
    transaction.change_run(failed)
    transaction.close(failed)


def _check_undos(run: EngineRun, force: bool) -> None:
    if run.owes_undos and not force:
        raise BrokerError(
            f"Run {run.run_id} has failed in a saga, and its undos are still to do. Resume it, or cancel it "
            "to execute them. To leave them undone for good, give force.",
            409,
        )


def _check_ids(ended: EngineRun) -> None:
    """No id may come to stand for two live runs. A trigger that takes one waits for this row's lock."""
    run_ids = ended.parts().exclude(state=RunState.CONTINUED.value).values_list("run_id")
    for run_id, latest in runs.latest(SQL(), [each for (each,) in run_ids]).items():
        if latest.identity != ended.identity:
            what = "its id" if run_id == ended.run_id else f"its earlier id {run_id}"
            raise BrokerError(
                f"Run {ended.run_id} is not retried, since a newer run has {what} and may have "
                "done its work. Trigger a new run, or discard() the failed one.",
                409,
            )


def _successor(
    transaction: Transaction, ended: EngineRun, overrides: RunOptions, identity: str | None
) -> EngineRun:
    """Without an ``identity`` it is a run of its own. Either way, nothing else can go on from ``ended``."""
    if identity:
        _check_ids(ended)
    run_id = new_run_id()
    run = EngineRun(
        id=new_id(),
        run_id=run_id,
        created_ms=max(int(transaction.now * 1000), ended.created_ms + 1 if identity else 0),
        first_id=identity,
        parent_identity=ended.parent_identity if identity else None,
        root=run_id,
        headers={**ended.headers, **label_header(overrides.labels)},
        settings=overrides.settings.over(ended.settings),
        labels=formats.labels_text(overrides.labels) or ended.labels,
        **{name: getattr(ended, name) for name in _INHERITED},
    )
    if run.exclusive_key:
        holds.lock_keys(transaction, [run.exclusive_key])
        holds.take_turn(transaction, run)
    transaction.add_run(run)
    interruptions.begin_deadline(transaction, run, overrides.timing.due(transaction.now))
    ended.dlq_id = ended.suspended = None
    transaction.change_run(ended)
    # An on_failure that came now could undo what the new run does.
    if ended.awaits_failure_callback:
        ended.failure["callback"] = {"state": "CALLBACK_CANCELED"}
    return run


def _carry_over(
    transaction: Transaction, run: EngineRun, message: EngineMessage, history: History, earliest: float
) -> EngineMessage | None:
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
    upcoming = seen.last_number + 1
    if result := history.result(upcoming):
        # A group may have been planned only in part.
        return result.group_size == 1
    return any(requested_step(entry) == upcoming for entry in history.entries(seen.length))


def rerun(transaction: Transaction, run_id: str, step: str, *, force: bool) -> EngineRun:
    ended = transaction.named(run_id)
    if ended is None:
        raise RunNotFound(run_id)
    if ended.is_live:
        raise BrokerError(f"Run {ended.run_id} is live. Cancel it, or wait for its end, before a rerun.", 409)
    number = RerunPoints(ended).find(step)
    _check_undos(ended, force)
    transaction.close(ended)
    return _begin_again(
        transaction, _successor(transaction, ended, RunOptions(), None), ended, RunOptions(), number
    )


class RerunPoints:
    """The steps from which an ended run can be rerun."""

    def __init__(self, run: EngineRun) -> None:
        self._run, history = run, load_history(run)
        steps = {step.number: (step.name, step.group_size) for step in history.steps()}
        # The step that it had reached is not in the history.
        for message in EngineMessage.objects.filter(run=run.id, kind=Kind.WAIT):
            if wait := read_step(message.details):
                steps.setdefault(wait.number, (wait.name, wait.group_size))
        if run.failure and (failed := last_answer(run).error.step) and all(map(history.result, steps)):
            steps[max(steps, default=0) + 1] = (failed, 1)
        # A group is planned as a whole, so each member stands for the first.
        self._starts: dict[str, list[int]] = defaultdict(list)
        start = 1
        for number, (name, _) in sorted(steps.items()):
            while (following := start + steps.get(start, ("", 1))[1]) <= number:
                start = following
            self._starts[name].append(start)
        # By the number of a result: the rerun that shares it, and has undone it
        entries, self._undone = history.entries(), dict(run.undone or ())
        results = filter(None, map(history.result, steps.keys() - self._undone.keys()))
        ids = {entries[each.position].message_id: each.number for each in results}
        receipts = interruptions.undone_elsewhere(ids)
        self._shared = {ids[each.key.removeprefix("undone-")]: each.run_id for each in receipts}

    @property
    def names(self) -> list[str]:
        return [name for name, (start, *more) in self._starts.items() if not (more or self._undoer(start))]

    def find(self, name: str) -> int:
        """The number at which a rerun from that step begins."""
        run_id, starts = self._run.run_id, self._starts.get(name)
        if not starts:
            names = list(map(repr, self._starts))
            listed = ", ".join(names[:LISTED_NAMES]) + (", …" if names[LISTED_NAMES:] else "")
            raise ValueError(f"Run {run_id} has no step named {name!r}. Its steps: {listed or 'none'}.")
        if len(starts) > 1:
            raise ValueError(
                f"Run {run_id} has {len(starts):,} steps named {name!r}, so it is not clear where to begin. "
                "Name a step that occurs once."
            )
        if undoer := self._undoer(starts[0]):
            raise BrokerError(
                f"Run {undoer} has undone a saga, and with it results that come before step "
                f"{name!r}. A saga that was undone can be rerun only from its first step.",
                409,
            )
        return starts[0]

    def _undoer(self, start: int) -> str | None:
        """The id of a run that has undone a result before that step."""
        own = (self._run.run_id for first, last in self._undone.items() if first < start <= last)
        return next((run_id for number, run_id in self._shared.items() if number < start), next(own, None))
