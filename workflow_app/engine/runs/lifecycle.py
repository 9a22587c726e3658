"""How runs start and end."""

import hashlib
from collections.abc import Sequence
from typing import Any

from ...execution.broker import Feature, Published
from ...host import targets
from ...host.sql import build
from ...models import EngineEntry, EngineEvent, EngineMessage, EngineRun
from ...protocol import headers as h
from ...protocol import values
from ...protocol.answers import Answer
from ...protocol.commands import Care, ForeignStart, Invoker, Recipient, SendMessage, StartRun
from ...protocol.history import STEP, Entry
from ...protocol.messages import RunAddress, step_fields
from ...protocol.options import RunOptions
from ...protocol.reports import RunEnded, RunQueued, RunState
from ...protocol.requests import Request
from ...protocol.settings import StepSettings, load_settings
from ...protocol.wire import answer_fields
from ..store import formats, runs
from ..store.formats import new_id
from ..store.transaction import Chore, Transaction
from . import children, events, interruptions

Kind = EngineMessage.Kind
Start = StartRun | SendMessage

DEDUPLICATION_WINDOW = 600


def start(
    transaction: Transaction, starts: Sequence[Start], parent: EngineRun | None = None
) -> list[Published]:
    """Start runs, or queue plain messages. One whose id is taken is deduplicated."""
    run_ids = [each.run.run_id if isinstance(each, StartRun) else _plain_id(each) for each in starts]
    latest, early = dict[str, EngineRun](), set[str]()
    if not all(map(has_new_id, starts)):
        transaction.flush()
        early_events = runs.early_events_later(transaction.sql, run_ids)
        latest = runs.latest(transaction.sql, run_ids)
        early = {event.owner for event in early_events}
    published = []
    described, common = None, dict[str, Any]()
    for run_id, command in zip(run_ids, starts, strict=True):
        previous = latest.get(run_id)
        if previous and _stands_in(previous, command, parent, transaction.now):
            published.append(_deduplicate(transaction, previous, command, parent))
            continue
        # A run's identity is its id with its creation time, so a namesake must be younger.
        created_ms = max(int(transaction.now * 1000), previous.created_ms + 1 if previous else 0)
        if not _are_alike(command, described):
            described, common = command, _describe(transaction, command, parent)
        latest[run_id] = run = build(
            EngineRun,
            **common,
            id=new_id(),
            run_id=run_id,
            created_ms=created_ms,
            root=parent.root if parent else run_id,
            parent_step=_parent_step(command),
        )
        published.append(Published(_begin(transaction, run, command)))
        if run_id in early:
            EngineEvent.objects.filter(owner=run_id).update(owner=run.id)
    return published


def has_new_id(command: object) -> bool:
    return isinstance(command, StartRun) and command.has_new_id


def invoker_of(command: Start) -> Invoker | None:
    return command.invoker if isinstance(command, StartRun) else None


def _parent_step(command: Start) -> dict[str, Any]:
    return {**step_fields(*invoker.step), **invoker.membership} if (invoker := invoker_of(command)) else {}


def _plain_id(message: SendMessage) -> str:
    """Plain messages that are duplicates of each other share an id."""
    return f"plain:{hashlib.sha256(message.identity).hexdigest()}" if message.identity else new_id("plain:")


def _stands_in(previous: EngineRun, command: Start, parent: EngineRun | None, now: float) -> bool:
    if previous.is_plain and now - previous.created_ms / 1000 < DEDUPLICATION_WINDOW:
        return True
    return previous.is_live or now < (previous.unique_until or 0) or _is_same_child(previous, command, parent)


def _is_same_child(run: EngineRun, command: Start, parent: EngineRun | None) -> bool:
    if not (parent and run.parent_step == _parent_step(command)):
        return False
    # A resumed run is known by its first entry, which is that of the run that it continues.
    return run.parent == parent.id or _first_message_id(run.parent) == _first_message_id(parent.id)


def _first_message_id(run_pk: str) -> str:
    first = EngineEntry.objects.filter(run=run_pk, position=0)
    return first.values_list("message_id", flat=True).first() or ""


def _deduplicate(
    transaction: Transaction, run: EngineRun, command: Start, parent: EngineRun | None
) -> Published:
    transaction.flush()
    message_id = _first_message_id(run.id)
    if run.awaits_sdk and isinstance(command, StartRun) and command.confirms_trigger:
        locked = transaction.current(run.id)
        if locked and locked.awaits_sdk:
            locked.awaits_sdk = False
            transaction.change_run(locked)
            transaction.enqueue(locked, Kind.DELIVERY, locked.settings, position=0)
            return Published(message_id)
    elif parent and not _is_same_child(run, command, parent):
        # Someone else's run has the child's id. The parent must hear something, or it would wait for ever.
        reason = values.dumps(f"The run id {run.run_id} is taken by a live run.")
        _tell_parent(transaction, parent, _parent_step(command), RunState.FAILED, reason)
    return Published(message_id, deduplicated=True, holder=run.address)


def _are_alike(one: Start, other: Start | None) -> bool:
    """Whether ``_describe`` is sure to give the same for both, as for those of one ``trigger_many``."""
    return (
        isinstance(one, StartRun)
        and isinstance(other, StartRun)
        and one.options is other.options
        and one.foreign is other.foreign
        and (one.run.url, one.run.invoke_count) == (other.run.url, other.run.invoke_count)
    )


def _describe(transaction: Transaction, command: Start, parent: EngineRun | None) -> dict[str, Any]:
    """The fields of its run that say how, and not which."""
    options = command.options
    if parent:
        fairness_key = parent.fairness_key or transaction.workflow_of(parent)
        options = options.over(
            RunOptions(StepSettings(priority=parent.settings.priority), fairness_key=fairness_key)
        )
    if isinstance(command, StartRun):
        address = command.run
        manner = command.foreign or ForeignStart(Recipient(address.url, {}, options.settings), True, False)
    else:
        address = RunAddress("", command.request.url)
        manner = ForeignStart(command.failure_callback, False, False)
    return {
        "is_plain": isinstance(command, SendMessage),
        "url": address.url,
        "path": (targets.local_path(address.url) if Feature.WORKERS.is_active else None) or "",
        "headers": formats.run_headers(address, options),
        "settings": options.settings,
        "timeout": options.run_timeout,
        "fairness_key": options.fairness_key or "",
        "labels": formats.labels_text(options.labels),
        "failure_callback": formats.write_recipient(manner.failure_callback),
        "fetches_history": manner.fetches_history,
        "awaits_sdk": manner.awaits_sdk,
        "parent": parent.id if parent else "",
    }


def _begin(transaction: Transaction, run: EngineRun, command: Start) -> str:
    transaction.add_run(run)
    entry = transaction.append(run, command.body, STEP)
    due = command.options.timing.due(transaction.now)
    if unique_for := command.options.unique_for:
        run.unique_until = due + unique_for
    interruptions.begin_deadline(transaction, run, due)
    if isinstance(command, SendMessage):
        lane = EngineMessage.Lane.STEPS if run.path else EngineMessage.Lane.CALLS
        details = formats.request_details(command.request)
        transaction.enqueue(run, Kind.PLAIN, run.settings, due=due, lane=lane, details=details)
    else:
        transaction.enqueue(run, Kind.TRIGGER if run.awaits_sdk else Kind.DELIVERY, run.settings, due=due)
        queued = RunQueued.of(command, entry.message_id, transaction.now, run.created_ms)
        queued.path = run.path or None
        transaction.reports.append(queued)
    return entry.message_id


def report_queued(transaction: Transaction, run: EngineRun, first: Entry, due: float) -> RunQueued:
    """For a run that follows another, and so has no command that starts it."""
    labels, flow_key = h.read_list(run.labels), run.settings.flow_key
    queued = RunQueued(run.address, transaction.now, due, first.message_id, first.data, labels, flow_key)
    parent = EngineRun.objects.filter(id=run.parent).first() if run.parent else None
    queued.parent = parent.address if parent else None
    transaction.reports.append(queued)
    return queued


def finish(
    transaction: Transaction, run: EngineRun, result: bytes, *, cancel: bool, request: Request | None = None
) -> None:
    text = "" if cancel else values.storable(result.decode(errors="replace"))
    _end(transaction, run, RunState.CANCELED if cancel else RunState.SUCCEEDED, text, "", request)


def fail(transaction: Transaction, run: EngineRun, answer: Answer) -> None:
    """End a run but keep its messages, so that it can be resumed."""
    if run.parent:
        transaction.current(run.parent)  # before any change, since it may be busy
    run.failure = answer_fields(answer)
    if not run.is_plain:
        run.dlq_id = new_id("dlq_")
    if callback := run.failure_callback:
        run.failure["callback"] = {"state": "CALLBACK_INPROGRESS"}
    # Only now, since telling the parent may write the run.
    _end(transaction, run, RunState.FAILED, "", str(answer.error), None)
    if callback:
        settings = load_settings(callback["headers"]).over(run.settings)
        details = {"dlqId": run.dlq_id}
        transaction.enqueue(run, Kind.FAILURE_CALLBACK, settings, position=0, details=details)


def _end(
    transaction: Transaction,
    run: EngineRun,
    state: RunState,
    result: str,
    error: str,
    request: Request | None,
) -> None:
    # Before any change, since the parent may be busy.
    parent = transaction.current(run.parent) if run.parent else None
    run.state, run.ended_at, run.result = state.value, transaction.now, result
    transaction.change_run(run)
    if not run.is_plain:
        transaction.reports.append(RunEnded(run.address, transaction.now, state, result, error, request))
    if state is RunState.CANCELED:
        transaction.chores.append(Chore(Chore.ABANDON, run, {}))
    # A parent that is canceled has stopped waiting.
    if parent and parent.is_open and parent.care < Care.STOPPING:
        _tell_parent(transaction, parent, run.parent_step, state, result)


def _tell_parent(
    transaction: Transaction, parent: EngineRun, step: dict[str, Any], state: RunState, result: str
) -> None:
    out: dict[str, Any] = {"isFailed": state is RunState.FAILED, "isCanceled": state is RunState.CANCELED}
    if result:
        out["body"] = result
    add_result(transaction, parent, {**step, "out": values.dumps(out)})


def add_result(transaction: Transaction, run: EngineRun, fields: dict[str, Any]) -> str:
    """Record the result of a step that the engine carried out, and have the workflow go on."""
    if "item" in fields:
        transaction.chores.append(Chore(Chore.ADVANCE, run, fields))
        return ""
    if "race" in fields:
        return children.decide_race(transaction, run, fields)
    entry = transaction.append(run, values.dumps(events.opened_for(run, fields)).encode(), STEP)
    transaction.enqueue(run, Kind.DELIVERY, run.settings)
    return entry.message_id
