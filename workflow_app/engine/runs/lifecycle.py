"""How runs start and end."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from ...execution.broker import Feature, Published
from ...host import targets
from ...host.sql import build
from ...models import EngineEvent, EngineMessage, EngineRun
from ...protocol import headers as h
from ...protocol import values
from ...protocol.answers import Answer
from ...protocol.commands import Care, ForeignStart, Invoker, Recipient, SendMessage, StartRun
from ...protocol.history import STEP, Entry
from ...protocol.messages import RunAddress, step_fields
from ...protocol.names import schedule_key
from ...protocol.options import RunOptions
from ...protocol.reports import RunEnded, RunQueued, RunState
from ...protocol.requests import Request
from ...protocol.settings import NO_SETTINGS, StepSettings, load_settings
from ...protocol.wire import answer_fields
from ..store import formats, runs
from ..store.formats import new_id
from ..store.transaction import Chore, Transaction
from . import children, events, holds, interruptions

Kind = EngineMessage.Kind
Start = StartRun | SendMessage

DEDUPLICATION_WINDOW = 600


def start(
    transaction: Transaction, starts: Sequence[Start], parent: EngineRun | None = None
) -> list[Published]:
    """Start runs, or queue plain messages. One whose id is taken is deduplicated."""
    run_ids = [each.run.run_id if isinstance(each, StartRun) else _plain_id(each) for each in starts]
    latest, newest, early = dict[str, EngineRun](), dict[str, EngineRun](), set[str]()
    if not all(map(has_new_id, starts)):
        transaction.flush()
        early_events = runs.early_events_later(transaction.sql, run_ids)
        latest = runs.latest(transaction.sql, run_ids)
        newest = runs.follow(transaction.sql, latest)
        early = {event.owner for event in early_events}
    published = []
    described, common = None, dict[str, Any]()
    for run_id, command in zip(run_ids, starts, strict=True):
        previous = latest.get(run_id)
        if previous and (newest[run_id].is_live or _stands_in(previous, command, parent, transaction.now)):
            published.append(_deduplicate(transaction, previous, command, parent))
            continue
        exclusive = command.options.exclusive
        if exclusive and (holder := holds.make_way(transaction, exclusive)):
            published.append(take_in(transaction, holder, command))
            continue
        # A row is also known by its run id with its creation time, so another with that id must be younger.
        created_ms = max(int(transaction.now * 1000), previous.created_ms + 1 if previous else 0)
        if not _are_alike(command, described):
            described, common = command, _describe(transaction, command, parent)
        latest[run_id] = newest[run_id] = run = build(
            EngineRun,
            **common,
            id=new_id(),
            run_id=run_id,
            created_ms=created_ms,
            root=parent.root if parent else run_id,
            parent_step=_parent_step(command),
        )
        if run.exclusive_key:
            # A schedule decides by itself whether a tick starts.
            holds.take_turn(transaction, run, waits=bool(exclusive))
        published.append(Published(_begin(transaction, run, command)))
        if run_id in early:
            EngineEvent.objects.filter(owner=run_id).update(owner=run.id)
    return published


def take_in(transaction: Transaction, holder: EngineRun, command: Start) -> Published:
    """A run stands in for a trigger, by a key. If the caller has the trigger's id, that leads to it."""
    if isinstance(command, StartRun) and command.is_put_off and command.run.run_id != holder.run_id:
        run_id, now = command.run.run_id, transaction.now
        alias = {"first_id": holder.identity, "is_plain": True, "state": EngineRun.ALIAS, "ended_at": now}
        fields = {"run_id": run_id, "created_ms": int(now * 1000), "url": holder.url, "settings": NO_SETTINGS}
        transaction.add_run(build(EngineRun, id=new_id(), **alias, **fields))
        transaction.follow_ups.append(partial(events.catch_up, run_id=run_id))
    return Published(runs.first_message_id(holder.id), True, holder.address, by_key=True)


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
    if previous.is_plain and previous.entry_count and now - previous.created_ms / 1000 < DEDUPLICATION_WINDOW:
        return True
    return now < (previous.unique_until or 0) or _is_same_child(previous, command, parent)


def _is_same_child(run: EngineRun, command: Start, parent: EngineRun | None) -> bool:
    return bool(
        parent and run.parent_step == _parent_step(command) and has_same_history(run.parent, parent.id)
    )


def has_same_history(one_pk: str, other_pk: str) -> bool:
    return one_pk == other_pk or runs.first_message_id(one_pk) == runs.first_message_id(other_pk)


def _deduplicate(
    transaction: Transaction, run: EngineRun, command: Start, parent: EngineRun | None
) -> Published:
    transaction.flush()
    message_id = runs.first_message_id(run.id)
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
    path = (targets.local_path(address.url) if Feature.WORKERS.is_active else None) or ""
    endpoint = targets.endpoint_at(path) if path and not path.startswith("/.") else None
    return {
        "view": endpoint and endpoint.view_name,
        "is_plain": isinstance(command, SendMessage),
        "url": address.url,
        "path": path,
        "headers": formats.run_headers(address, options),
        "settings": options.settings,
        "timeout": options.run_timeout,
        "fairness_key": options.fairness_key or "",
        "labels": formats.labels_text(options.labels),
        "failure_callback": formats.write_recipient(manner.failure_callback),
        "fetches_history": manner.fetches_history,
        "awaits_sdk": manner.awaits_sdk,
        "parent": parent.id if parent else "",
        "parent_identity": parent.identity if parent else None,
        "exclusive_key": exclusive_key(options),
    }


def exclusive_key(options: RunOptions) -> str | None:
    return options.exclusive.key if options.exclusive else options.schedule and schedule_key(options.schedule)


def _begin(transaction: Transaction, run: EngineRun, command: Start) -> str:
    transaction.add_run(run)
    entry = transaction.append(run, command.body, STEP)
    due = command.options.timing.due(transaction.now)
    if unique_for := command.options.unique_for:
        run.unique_until = due + unique_for
    if command.options.expires or command.options.expires_at:
        run.expires = command.options.expiry(due)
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
    transaction: Transaction,
    run: EngineRun,
    result: bytes,
    *,
    cancel: bool,
    request: Request | None = None,
    cause: Answer | None = None,
) -> None:
    if cancel and run.care < Care.STOPPING:
        parent_of(transaction, run)  # before any change, since it may be busy
        transaction.suspend(run)
    text = "" if cancel else values.storable(result.decode(errors="replace"))
    if cause:
        run.failure = answer_fields(cause)
    state = RunState.CANCELED if cancel else RunState.SUCCEEDED
    _end(transaction, run, state, text, str(cause.error) if cause else "", request)


def fail(transaction: Transaction, run: EngineRun, answer: Answer) -> None:
    """End a run but keep its messages, so that it can be resumed."""
    parent_of(transaction, run)  # before any change, since it may be busy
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
    parent = parent_of(transaction, run)
    run.state, run.ended_at, run.result = state.value, transaction.now, result
    transaction.change_run(run)
    if not run.is_plain:
        transaction.reports.append(RunEnded(run.address, transaction.now, state, result, error, request))
    if state is RunState.SUCCEEDED or run.is_plain:
        transaction.close(run)
    elif state is RunState.CANCELED:
        transaction.chores.append(Chore(Chore.ABANDON, run, {}))
    if run.exclusive_key:
        transaction.chores.append(Chore(Chore.WIND_UP, run, {}))
    if parent and parent.is_listening:
        tell_end(transaction, parent, run)
    elif parent:
        transaction.chores.append(Chore(Chore.WIND_UP, parent, {}))


def parent_of(transaction: Transaction, run: EngineRun) -> EngineRun | None:
    """Lock the row that has the step which started the run, unless its run has left that history behind."""
    started_by = transaction.locked(run.parent) if run.parent else None
    if not started_by or started_by.state == RunState.CONTINUED:
        return None
    parent = transaction.current(started_by.id)
    return parent if parent and has_same_history(parent.id, started_by.id) else None


def tell_end(transaction: Transaction, parent: EngineRun, child: EngineRun) -> None:
    _tell_parent(transaction, parent, child.parent_step, RunState(child.state), child.result)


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
