"""Waiters, the events that wake them or are kept for them, and webhooks, which send events."""

from contextlib import suppress
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.urls import NoReverseMatch, get_script_prefix, reverse

from ...codecs import chain
from ...conf import NO_BASE_URL, conf
from ...exceptions import BrokerError, ValueUnavailable
from ...execution.broker import Feature
from ...execution.listings import Json, Waiter, Woken, moment, write_waiter
from ...host.sql import SQL
from ...models import EngineEvent, EngineMessage, EngineRun
from ...protocol import values
from ...protocol.answers import QUOTA_EXCEEDED
from ...protocol.commands import Wait
from ...protocol.history import CREATE_WEBHOOK, EVENT_WAITS, STEP, from_base64, read_step, to_base64
from ...protocol.messages import step_fields
from ...protocol.settings import NO_SETTINGS
from ..store import messages, runs
from ..store.formats import new_id
from ..store.histories import find_steps
from ..store.transaction import Transaction
from . import children, lifecycle

Kind = EngineMessage.Kind

MAX_KEPT_EVENTS = 1000
# Stands in a webhook's URL where QStash has the account's id
OWNER = "embedded"


def wait(transaction: Transaction, run: EngineRun, waiter: Wait) -> None:
    step = step_fields(*waiter.step)
    if _has_waited(transaction, run, step):
        return
    if event := runs.take_event(transaction.sql, [run.identity, run.run_id], waiter.event_id):
        lifecycle.add_result(transaction, run, {**step, "out": event.data})
    else:
        # Write the run, so that a caller with an older snapshot fails to lock it rather than miss the waiter.
        transaction.change_run(run)
        deadline = transaction.now + waiter.timeout
        transaction.enqueue(run, Kind.WAIT, NO_SETTINGS, due=deadline, event_id=waiter.event_id, details=step)


def _has_waited(transaction: Transaction, run: EngineRun, fields: Json) -> bool:
    """A repeated wait must not take a second event."""
    transaction.flush()
    if any(message.details == fields for message in messages.waits_of(transaction.sql, run.id)):
        return True
    # Each step before its group has left an entry, so this one's result cannot come sooner.
    rows = runs.entries_of_type(transaction.sql, run.id, STEP, fields["stepId"] - fields["concurrent"] + 1)
    steps = (read_step(values.decode(from_base64(row.body))) for row in rows)
    return any(step and not step.is_plan and step.number == fields["stepId"] for step in steps)


def time_out(transaction: Transaction, run: EngineRun, message: EngineMessage) -> None:
    if "race" in message.details and not children.open_plans(transaction, run, message.details):
        return
    # The sender of an early event may have died between its commit and ``catch_up``.
    event = runs.take_event(transaction.sql, [run.run_id], message.event_id)
    ending: Json = {"out": event.data} if event else {"waitTimeout": True}
    lifecycle.add_result(transaction, run, {**message.details, **ending})


def broadcast(transaction: Transaction, event_id: str, data: bytes, key: str | None) -> Woken:
    woken, after = [], ""
    # By run: whether it has had the key
    repeats: dict[str, bool] = {}
    while batch := messages.waiters_after(transaction.sql, event_id, transaction.now, after):
        run_pks, after = {message.run for message in batch}, batch[-1].id
        transaction.lock(run_pks)
        # A run that was resumed meanwhile has taken its waiter along.
        current = [run.id for run_pk in run_pks if (run := transaction.current(run_pk))]
        # Only under its run's lock is a waiter sure to be still waiting.
        for message in messages.lock_waiters(transaction.sql, event_id, transaction.now, current):
            run = transaction.runs[message.run]
            if run.id not in repeats:
                repeats[run.id] = _has_had(run.run_id, run, key)
                if key and not repeats[run.id]:
                    _keep(transaction, run.run_id, run, "", b"", key)
            if not repeats[run.id]:
                woken.append(_wake(transaction, run, message, data))
        transaction.flush()
    return Woken(woken, "duplicate" if any(repeats.values()) else "lost")


def notify_run(transaction: Transaction, run_id: str, event_id: str, data: bytes, key: str | None) -> Woken:
    """Wake one wait of the run, or keep the event for its next. The run need not have started yet."""
    run = transaction.named(run_id)
    if run and not run.is_open:
        return Woken(outcome="ended")
    if _has_had(run_id, run, key):
        return Woken(outcome="duplicate")
    if run and (waiting := messages.lock_waiters(transaction.sql, event_id, transaction.now, [run.id])):
        if key:
            _keep(transaction, run_id, run, "", b"", key)
        return Woken([_wake(transaction, run, waiting[0], data)])
    kept = EngineEvent.objects.filter(owner=run.identity if run else run_id, event_id__gt="")
    if kept.count() >= MAX_KEPT_EVENTS:
        message = f"Run {run_id} has {MAX_KEPT_EVENTS:,} events that it has not waited for."
        raise BrokerError(message, QUOTA_EXCEEDED)
    _keep(transaction, run_id, run, event_id, data, key)
    if not run:
        transaction.follow_ups.append(partial(catch_up, run_id=run_id))
    return Woken(outcome="kept")


def catch_up(transaction: Transaction, run_id: str) -> None:
    """An event that came before its run had no run to lock, so a wait may have begun before its commit."""
    early = EngineEvent.objects.filter(owner=run_id)
    if not (early.exists() and (run := transaction.named(run_id)) and run.is_open):
        return
    early.filter(key__in=EngineEvent.objects.filter(owner=run.identity).values("key")).delete()
    event_ids = set(early.exclude(event_id="").values_list("event_id", flat=True))
    early.update(owner=run.identity)
    for event_id in event_ids:
        for message in messages.lock_waiters(transaction.sql, event_id, transaction.now, [run.id]):
            if event := runs.take_event(transaction.sql, [run.identity], event_id):
                _wake(transaction, run, message, from_base64(event.data))


def _wake(transaction: Transaction, run: EngineRun, message: EngineMessage, data: bytes) -> Json:
    transaction.remove(message)
    message_id = lifecycle.add_result(transaction, run, {**message.details, "out": to_base64(data)})
    reply = {"waiter": write_waiter(to_waiter(run, message)), "messageId": message_id}
    return {**reply, "workflowRunId": run.run_id, "workflowCreatedAt": run.created_ms}


def to_waiter(run: EngineRun, message: EngineMessage) -> Waiter:
    return Waiter(run.run_id, run.url, moment(int(message.due) * 1000))


def _has_had(run_id: str, run: EngineRun | None, key: str | None) -> bool:
    """Under the run's lock. A run that is not triggered yet has none, so its senders clash on the key."""
    owners = [run_id, run.identity] if run else [run_id]
    return key is not None and EngineEvent.objects.filter(owner__in=owners, key=key).exists()


def _keep(
    transaction: Transaction, run_id: str, run: EngineRun | None, event_id: str, data: bytes, key: str | None
) -> None:
    owner = run.identity if run else run_id
    transaction.sql.insert([EngineEvent(new_id(), owner, event_id, to_base64(data), key, transaction.now)])
    if run:
        transaction.change_run(run)  # for the same reason as in ``wait``


def webhook_url(run_id: str, event_id: str) -> str:
    """Without ``BASE_URL`` only the path is known, which is all that a test client needs."""
    try:
        path = reverse("workflow_app:webhook", args=[OWNER, run_id, event_id])
    except NoReverseMatch:
        raise ImproperlyConfigured(
            "Webhooks need the engine's URLs. "
            'Add path("workflow/", include("workflow_app.urls")) to urlpatterns.'
        ) from None
    if conf.base_url == NO_BASE_URL:
        return path
    return f"{conf.base_url}/{path.removeprefix(get_script_prefix())}"


def is_webhook(run_id: str, event_id: str) -> bool:
    """The URL takes no token, so it must not be a way to send a run any other of its events."""
    run = runs.named(SQL(), [run_id]).get(run_id)
    if not (run and run.is_open):
        return False
    # Anyone may ask, so the rest of the history is not read.
    created = (values.decode(step.out) for step in find_steps(run, CREATE_WEBHOOK))
    return any(isinstance(fields, dict) and fields.get("eventId") == event_id for fields in created)


def opened_for(run: EngineRun, result: dict[str, Any]) -> dict[str, Any]:
    """A step's result, with an event's data opened if the run is another service's."""
    if run.path or result.get("stepType") not in EVENT_WAITS or not Feature.WORKERS.is_active:
        return result
    with suppress(ValueUnavailable):
        if out := result.get("out"):
            return {**result, "out": to_base64(chain.unwrap(from_base64(out), "It", "event"))}
    return result
