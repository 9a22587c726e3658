"""All of a worker's database work, a transaction at a time: renew, settle, claim, record."""

import logging
import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from django.db import DataError, Error, IntegrityError, OperationalError, ProgrammingError
from django.db.models import F

from ...conf import conf
from ...execution import listeners
from ...host import clock
from ...host.database import LOCK_TIMEOUT, sqlstate, writing
from ...host.sql import SQL
from ...models import EngineMessage
from ...protocol.reports import SLOW_STEP, Report
from ...protocol.settings import DEFAULT_QUEUE
from ..queue import claims, search
from ..queue.claims import Claim, Claimer
from ..queue.leases import Leases, new_worker_id
from ..queue.search import Capacity, Room
from ..runs import chores
from ..runs.attempts import LOST, Fault, can_be_handed_back, hand_back, settle
from ..runs.intake import GrowthLimit
from ..store.histories import HistoryCache
from ..store.messages import Scope
from ..store.transaction import Busy, Transaction, begin
from .advance import LONG_TURN, TURN, Advancer
from .delivery import Deliver, Delivered, carry
from .finish import can_finish, finish
from .threads import in_new_context

logger = logging.getLogger("workflow_app")

Lane = EngineMessage.Lane


_LANES = (EngineMessage.Lane.STEPS, EngineMessage.Lane.CALLS)


class Batch(NamedTuple):
    """What one transaction did."""

    claims: list[Claim]
    # Those whose run another transaction holds, to be offered again
    put_off: list[Delivered]
    # Recorded, and to be announced
    reports: list[Report]
    # If not, there may be work that it had room for
    has_searched: bool = True


class Dispatcher:
    """It has no thread and never sleeps, so it runs on a virtual clock as well as in a worker.

    One that ``announces`` itself is one of a fleet, and leaves to the others what it lacks the code for.
    """

    def __init__(
        self,
        scope: Scope = None,
        *,
        queues: Sequence[str] | None = None,
        announces: bool = False,
        worker_id: str = "",
    ) -> None:
        self.scope = scope
        self._queues = queues
        self.leases = Leases(worker_id or new_worker_id(), queues or [DEFAULT_QUEUE], announces=announces)
        self.claimer = Claimer(self.leases.worker_id)
        # Claimed, and not settled yet
        self.claims: set[Claim] = set()
        self._hands_back = announces
        self._histories = HistoryCache()
        self._advancer = Advancer(self.leases.worker_id)
        # When the reports of the runs in flight are next recorded
        self._next_record = -math.inf

    def dispatch(self, delivered: Sequence[Delivered], capacity: Capacity) -> Batch:
        """Nothing changes if it raises, so the same deliveries can be offered again."""
        try:
            return self._finish(delivered, capacity) or self._dispatch(delivered, capacity)
        except BaseException as error:
            self._histories.clear()
            # It starts a child whose id is that of a trigger that has not committed yet.
            if (
                isinstance(error, OperationalError)
                and sqlstate(error) == LOCK_TIMEOUT
                and len(delivered) == 1
            ):
                return self.dispatch([], capacity)._replace(put_off=list(delivered))
            raise

    def go_on(self, delivered: Sequence[Delivered], capacity: Capacity) -> dict[Claim, Claim]:
        """Commit the attempts whose thread may go on, and give their next claims. The rest stay in flight."""
        turn = LONG_TURN if capacity.get(Lane.STEPS) else TURN
        following = self._advancer.advance(delivered, clock.now(), turn)
        for each in delivered:
            if (claim := following.get(each.claim)) and (report := each.report):
                claim.unrecorded, claim.run.care = (
                    each.claim.unrecorded,
                    report.request.care or claim.run.care,
                )
                claim.unrecorded.append(report)
                self.claims.discard(each.claim)
                self.claims.add(claim)
        return following

    def start_afresh(self) -> None:
        """The clock has gone back, so what was to be done soon lies far ahead."""
        self.leases.renew_at_once()
        self._next_record, now = -math.inf, clock.now()
        with writing():
            early = EngineMessage.objects.filter(created_at__gt=now, due__lte=F("created_at"))
            early.filter(state=EngineMessage.State.READY).update(due=now)

    def has_reports_due(self, now: float) -> bool:
        return now >= self._next_record and bool(_with_old_reports(self.claims, now))

    def next_due(self, capacity: Capacity) -> float | None:
        """When there will be something to claim, as far as is known now. It takes no lock."""
        return search.next_due(SQL(), self._room(capacity, self.claims))

    def has_work(self) -> bool:
        return search.has_work(self._room({}, ()), clock.now())

    def _finish(self, delivered: Sequence[Delivered], capacity: Capacity) -> Batch | None:
        """End the runs and claim the next in one round trip, if they all went well."""
        now, limit = clock.now(), GrowthLimit()
        if not delivered or now >= self.leases.next_renewal or self.has_reports_due(now):
            return None
        if not all(can_finish(each, limit) for each in delivered):
            return None
        if not (sql := (transaction := Transaction(waits=False)).sql).alone():
            return None
        try:
            answer, reports = finish(sql, delivered, now, self.claimer.only_key)
            room = self._room(capacity, ())
            leased = self.claimer.lease_more(sql, room, now, delivered[0].claim.message.id)
            sql.send()
        except (DataError, IntegrityError, ProgrammingError, ValueError):
            return None  # a transaction tells which part is at fault, and a record must not fail its run
        if answer != [(True,)]:
            return None
        claimed = []
        # The runs have ended all the same, and the next renewal gives the leases back.
        with suppress(Error):
            claimed = self._to_claims(transaction, leased)
        self.claims = self.claims.difference([each.claim for each in delivered]).union(claimed)
        return Batch(claimed, [], reports, has_searched=bool(claimed))

    def _dispatch(self, delivered: Sequence[Delivered], capacity: Capacity) -> Batch:
        with begin(waits=False) as transaction:
            renews = transaction.now >= self.leases.next_renewal
            lost, freed = self._renew(transaction) if renews else ([], set())
            settled, put_off, slots = self._settle(transaction, [*delivered, *lost])
            in_flight = self.claims.difference(settled)
            if old := _with_old_reports(in_flight, transaction.now):
                # Whoever holds a run may hold its record too, and must not hold up the worker.
                transaction.lock({claim.run.id for claim in old})
            recorded = [*settled, *(claim for claim in old if claim.run.id in transaction.runs)]
            transaction.reports[:0] = [report for claim in recorded for report in claim.unrecorded]
            claimed = self._claim(transaction, self._room(capacity, in_flight), settled, freed)
        if renews:
            self.leases.renewed(transaction.now)
        for claim in recorded:
            claim.unrecorded.clear()
        self._next_record = transaction.now + SLOW_STEP / 2 if old else self._next_record
        self.claims = in_flight.union(claimed, slots)
        return Batch(claimed, [each for each in put_off if each not in lost], transaction.reports)

    def _renew(self, transaction: Transaction) -> tuple[list[Delivered], set[str]]:
        """Renew this worker's leases. Returns the attempts that others have lost, and the keys it freed."""
        transaction.sql.send()  # the limit on idleness, which must be in force before the ORM takes a lock
        freed = self.leases.renew(transaction, self.claims)
        expired = claims.to_claims(transaction, self.leases.expired(transaction), self._histories)
        return [Delivered.from_outside(claim, LOST) for claim in expired], freed

    def _settle(
        self, transaction: Transaction, attempts: list[Delivered]
    ) -> tuple[list[Claim], list[Delivered], list[Claim]]:
        """The claims that are done with, the attempts that must wait for their run, and slots to keep."""
        if not attempts:
            return [], [], []
        # Read under the runs' locks, which whoever takes a lease over must hold too.
        run_pks, ids = {each.claim.run.id for each in attempts}, [each.claim.message.id for each in attempts]
        messages = {message.lease: message for message in transaction.lock_and_read(run_pks, ids)}
        put_off, slots = [], []
        for attempt in attempts:
            claim = attempt.claim
            message, run = messages.pop(claim.message.lease, None), transaction.runs.get(claim.run.id)
            if message is None:
                logger.warning("Run %s: an outcome came after its lease was lost, and is dropped.", claim.run)
            elif run is None:
                put_off.append(attempt)
            elif not (self._may_hand_back(attempt) and hand_back(transaction, run, message, attempt)):
                try:
                    settle(transaction, run, message, attempt)
                    slots += [attempt.slot] if attempt.slot else []
                except Busy:
                    put_off.append(attempt)
        _keep_taken(transaction, slots)
        chores.do_all(transaction)
        return [each.claim for each in attempts if each not in put_off], put_off, slots

    def _may_hand_back(self, attempt: Delivered) -> bool:
        return attempt.fault is Fault.TOO_EARLY or bool(self._hands_back and attempt.fault)

    def _claim(
        self, transaction: Transaction, room: Room, settled: list[Claim], freed: set[str]
    ) -> list[Claim]:
        """Lease what there is room for: the settled runs' next messages, their keys' backlogs, the queue."""
        new = transaction.take_due({claim.run.id for claim in settled}) if room.places else []
        freed = freed.union(
            *[claim.message.settings.flow_keys for claim in settled if claim.message.flow_key]
        )
        with transaction.sql.together():
            transaction.flush()
            for claim in settled:
                if run := transaction.runs.get(claim.run.id):
                    self._histories.follow(run, claim.history, transaction.added_entries.get(run.id, ()))
            leased = self.claimer.lease(transaction, room, new, freed)
            return self._to_claims(transaction, leased)

    def _to_claims(self, transaction: Transaction, leased: list[EngineMessage]) -> list[Claim]:
        claimed = claims.to_claims(transaction, leased, self._histories)
        for claim in claimed:
            claim.can_be_handed_back = self._hands_back and can_be_handed_back(claim.message, transaction.now)
        return claimed

    def _room(self, capacity: Capacity, in_flight: Collection[Claim]) -> Room:
        # One suspect at a time, so that one that kills its worker takes no other with it.
        if capacity.get(Lane.STEPS, 0) > 0 and Lane.SUSPECTS not in [each.message.lane for each in in_flight]:
            capacity = {**capacity, Lane.SUSPECTS: 1}
        return Room(capacity, self._queues, self.scope)


def _with_old_reports(in_flight: Collection[Claim], now: float) -> list[Claim]:
    return [
        each for each in in_flight if each.unrecorded and each.unrecorded[0].started_at <= now - SLOW_STEP
    ]


def _keep_taken(transaction: Transaction, slots: list[Claim]) -> None:
    for slot in slots:
        slot.message.due = transaction.now + conf.LEASE
    transaction.sql.insert([slot.message for slot in slots])


class InlineWorker:
    def __init__(self, deliver: Deliver) -> None:
        self.dispatcher = Dispatcher()
        self._deliver = deliver
        # Kept here, so that a caller who stops iterating strands no lease
        self._claimed: deque[Claim] = deque()

    def next_due(self) -> float | None:
        return clock.now() if self._claimed else self.dispatcher.next_due(dict.fromkeys(_LANES, 1))

    def deliver_due(self) -> Iterator[Delivered]:
        """Make every delivery that is due by the clock, and yield each once it is settled."""
        while (due := self.next_due()) is not None and due <= clock.now():
            if not self._claimed:
                self._claimed += self.dispatcher.dispatch([], dict.fromkeys(_LANES, 1)).claims
            while self._claimed:
                delivered = in_new_context(partial(self.carry, self._claimed.popleft()))
                in_new_context(partial(listeners.announce, self.dispatcher.dispatch([delivered], {}).reports))
                yield delivered

    def carry(self, claim: Claim) -> Delivered:
        return carry(claim, self._deliver)
