"""Ties triggers and events to the caller's transaction, where the broker cannot join it.

They commit as rows of the outbox, and are sent right after. A worker sends what a failure or a crash leaves.
"""

import logging
import secrets
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from django.db import connections
from django.db.models import QuerySet

from ..conf import conf
from ..exceptions import BrokerError
from ..host import clock
from ..host.database import after_commit, connection, has_snapshot, in_callers_transaction, writing
from ..models import OutboxItem
from ..protocol.commands import Notify, StartRun
from ..protocol.values import printable
from . import get_broker
from .base import PartlyPublished
from .features import Feature

logger = logging.getLogger("workflow_app")

T = TypeVar("T")
C = TypeVar("C", StartRun, Notify)

# Seconds. A worker waits as long as an item is old, within these bounds, and so backs off.
MIN_PAUSE, MAX_PAUSE = 2, 600
MAX_AGE = 7 * 86400
# A pass ends after so many failures that were no refusals: the broker is down.
MAX_FAILURES = 5


def submit(commands: list[C], send: Callable[[list[C]], T]) -> T | None:
    """Call ``send`` if the caller's transaction commits. ``None`` if it is put off until then."""
    # The engine joins the transaction, unless its snapshot would hide what workers have committed since.
    if (
        Feature.LOCAL_RUNS.is_active
        and in_callers_transaction(connection())
        and not has_snapshot(connection())
    ):
        return send(commands)
    # A row cannot commit with a transaction on another database.
    if list(filter(in_callers_transaction, connections.all(initialized_only=True))) != [connection()]:
        return after_commit(partial(send, commands))
    now, lease = clock.now(), secrets.token_hex(16)
    items = [OutboxItem.of(each, created_at=now, due=now + MIN_PAUSE, lease=lease) for each in commands]
    OutboxItem.objects.bulk_create(items)
    after_commit(partial(_send, OutboxItem.objects.filter(lease=lease), send))
    return None


def left(*, also_early: bool = False) -> QuerySet[OutboxItem]:
    """What nobody is sending, and is due for a worker."""
    now = clock.now()
    items = OutboxItem.objects.filter(leased_until__lte=now).order_by("id")
    return items if also_early else items.filter(due__lte=now)


def send_left(*, also_early: bool = False, should_stop: Callable[[], bool] = lambda: False) -> bool:
    """Try each item once, and return whether none failed. They go singly, so that each fails by itself."""
    refusals = failures = 0
    for pk, subject, created_at in left(also_early=also_early).values_list("id", "subject", "created_at"):
        if should_stop() or failures == MAX_FAILURES:
            break
        item = OutboxItem.objects.filter(id=pk)
        try:
            _send(item, _send_one)
        except Exception as error:
            logger.warning("%s was not sent from the outbox: %s", printable(subject), printable(error))
            if not (isinstance(error, BrokerError) and error.is_refusal):
                failures += 1
                continue
            refusals += 1
            if clock.now() - created_at > MAX_AGE:
                logger.error("%s is still refused after a week, and is given up.", printable(subject))
                with writing():
                    item.delete()
    return not (refusals or failures)


def stuck(grace: float) -> QuerySet[OutboxItem]:
    return OutboxItem.objects.filter(created_at__lte=clock.now() - grace).defer("command_json").order_by("id")


def _send_one(commands: list[Any]) -> object:
    broker = get_broker()
    return broker.notify(commands[0]) if isinstance(commands[0], Notify) else broker.publish(commands)


def _send(items: QuerySet[OutboxItem], send: Callable[[list[Any]], object]) -> None:
    now, lease = clock.now(), secrets.token_hex(16)
    with writing():
        items.filter(leased_until__lte=now).update(lease=lease, leased_until=now + conf.LEASE)
    mine = OutboxItem.objects.filter(lease=lease).order_by("id")
    # The engine takes an item in the transaction that deletes it, and so exactly once.
    is_local = Feature.LOCAL_RUNS.is_active
    age = 0.0
    try:
        with writing() if is_local else nullcontext():
            if taken := list(mine.select_for_update() if is_local else mine):
                age = now - taken[0].created_at
                send([item.command for item in taken])
                with writing():
                    mine.delete()
    except Exception as error:
        with writing():
            if isinstance(error, PartlyPublished):
                mine.filter(id__in=[taken[position].id for position in error.accepted]).delete()
            due = clock.now() + min(max(age, MIN_PAUSE), MAX_PAUSE)
            mine.update(leased_until=0, due=due, error=printable(error))
        if isinstance(error, BrokerError):
            error.args = (
                f"{str(error).rstrip('.')}. It is in the outbox, and will be tried again by workflow_worker.",
            )
        raise
