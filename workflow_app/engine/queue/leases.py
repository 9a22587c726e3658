"""Keeps a worker's leases alive, and takes over those of workers that are not."""

import math
import os
import secrets
import socket
from collections.abc import Collection

from django.db.models import Q, QuerySet

from ...conf import conf
from ...host import clock
from ...host.database import writing
from ...models import EngineMessage, EngineWorker
from ..store.transaction import Transaction
from .claims import Claim

State = EngineMessage.State

EXPIRY_BATCH = 100


def new_worker_id() -> str:
    return secrets.token_hex(6)


def extend(worker_id: str, now: float) -> None:
    """Keep another process's leases alive, while it is known to live."""
    _set_expiry(worker_id, now + conf.LEASE)


def expire(worker_id: str) -> None:
    """Let any worker take a dead one's messages over at its next renewal."""
    _set_expiry(worker_id, 0)


def _set_expiry(worker_id: str, expiry: float) -> None:
    with writing(idle_limit=conf.LEASE / 2):
        # A row that is locked is being settled or renewed.
        free = _leased_by(worker_id).select_for_update(skip_locked=True).values_list("id", flat=True)
        EngineMessage.objects.filter(id__in=list(free)).update(due=expiry)
        EngineWorker.objects.filter(id=worker_id).update(alive_until=expiry)


def _leased_by(worker_id: str) -> QuerySet[EngineMessage]:
    return EngineMessage.objects.filter(state=State.LEASED, lease__startswith=worker_id)


class Leases:
    def __init__(self, worker_id: str, queues: Collection[str], *, announces: bool) -> None:
        # The start of each of its lease tokens
        self.worker_id = worker_id
        self._queues = ",".join(queues)
        self._announces = announces
        self.next_renewal = -math.inf
        self._renewed_at = -math.inf
        self._grace_until = math.inf

    def renew_at_once(self) -> None:
        """Have the next transaction renew the leases, although it is early."""
        self.next_renewal = -math.inf

    def drain(self) -> None:
        """From its next heartbeat on, the worker is alive but serves no queue."""
        self._queues = ""

    def renew(self, transaction: Transaction, claims: Collection[Claim]) -> set[str]:
        """Extend the leases of these claims, and give back any other. Returns the keys that this frees."""
        expiry = transaction.now + conf.LEASE
        leased = _leased_by(self.worker_id)
        tokens = [claim.message.lease for claim in claims]
        leased.filter(lease__in=tokens).update(due=expiry)
        # A commit can succeed although the connection broke before saying so. Those claims never started.
        if unknown := list(leased.exclude(lease__in=tokens).only("settings")):
            leased.exclude(lease__in=tokens).update(state=State.READY, due=transaction.now, lease="")
        if self._announces:
            heartbeat = EngineWorker(self.worker_id, socket.gethostname(), os.getpid(), expiry, self._queues)
            transaction.sql.insert([heartbeat], if_absent=True)
            transaction.sql.update([heartbeat], ("alive_until", "queues"))
        return {key for message in unknown for key in message.settings.flow_keys}

    def renewed(self, now: float) -> None:
        """Call it once a renewal has committed."""
        if self._was_locked_out(now):
            self._grace_until = now + conf.LEASE / 2
        self._renewed_at, self.next_renewal = now, now + conf.LEASE / 6

    def expired(self, transaction: Transaction) -> list[EngineMessage]:
        # Whatever kept this worker from the database may have kept the others from renewing.
        is_unsure = self._was_locked_out(transaction.now) or transaction.now < self._grace_until
        # A lease that was ended on purpose is due at 0.
        expired = EngineMessage.objects.filter(
            state=State.LEASED, due__lt=1 if is_unsure else transaction.now
        )
        return list(expired.select_for_update(skip_locked=True)[:EXPIRY_BATCH])

    def retire(self) -> None:
        EngineWorker.objects.filter(Q(id=self.worker_id) | Q(alive_until__lt=clock.now())).delete()

    def _was_locked_out(self, now: float) -> bool:
        return now - self._renewed_at > conf.LEASE / 2
