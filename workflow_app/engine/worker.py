"""Drives a dispatcher in real time, while threads make the deliveries."""

import logging
import math
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

from django.db import Error, connections, reset_queries

from .. import clock, signals
from ..conf import conf
from ..database import connection, writing
from ..models import EngineMessage
from ..protocol import answers
from ..protocol.durations import format_duration
from ..protocol.values import printable
from ..reports import Report, StepStarted
from . import wakeups
from .claims import Capacity, Claim, Scope
from .courier import Deliver, Delivered, carry
from .dispatcher import Batch, Dispatcher
from .threads import Threads

logger = logging.getLogger("workflow_app")

Lane = EngineMessage.Lane

DEFAULT_CONCURRENCY = 16
# Seconds to wait for the rest of a batch, once its first outcome is in
LINGER = 0.002
# Seconds after which a step that is still executing is reported as running
SLOW_STEP = 0.25
MAX_BACKOFF = 5.0


@dataclass(slots=True)
class Flight:
    """A claim that a thread is delivering."""

    claim: Claim
    started: StepStarted | None = None

    def on_start(self, started: StepStarted) -> None:
        self.started = started


class Worker:
    def __init__(
        self, deliver: Deliver, concurrency: int = DEFAULT_CONCURRENCY, *, scope: Scope = None
    ) -> None:
        self.dispatcher = Dispatcher(scope, announces=scope is None)
        self._deliver = deliver
        self._concurrency = concurrency
        self._burst = False
        self._draining = False
        # Outcomes, and None to wake the loop
        self._inbox: SimpleQueue[Delivered | None] = SimpleQueue()
        self._flights: dict[Claim, Flight] = {}
        # Timed out, but still occupying a thread
        self._abandoned: set[Claim] = set()
        self._outcomes: list[Delivered] = []
        self._couriers = Threads("workflow-courier")
        self._announcer = Threads("workflow-signals")
        self._next_round = 0.0

    def stop(self) -> None:
        """Claim no more, and return from ``run`` once the deliveries in flight are settled."""
        self._draining = True
        self._wake()

    def stop_when_idle(self) -> None:
        """Return from ``run`` once nothing is due, in flight or held back by flow control."""
        self._burst = True
        self._wake()

    def run(self) -> None:
        stopped = threading.Event()
        if wakeups.has_hints():
            threading.Thread(target=wakeups.listen, args=(self._wake, stopped), daemon=True).start()
        try:
            self._loop()
            with suppress(Error), writing():
                self.dispatcher.leases.retire()
        finally:
            stopped.set()
            self._couriers.close(timeout=0 if self._abandoned or self._flights else 1)
            self._announcer.close(timeout=conf.LEASE)
            connections.close_all()

    def _loop(self) -> None:
        poll, pause, backoff = wakeups.poll_interval(), 0.0, 0.0
        while not (self._draining and not self._flights and not self._outcomes):
            self._collect(pause)
            try:
                pause, backoff = min(self._turn(), poll), 0.0
                if self._burst and not self.dispatcher.claims and not self.dispatcher.has_work():
                    return
            except Error as error:
                backoff = min(2 * backoff or 0.05, MAX_BACKOFF, conf.LEASE / 6)
                logger.warning("The database failed; trying again in %.2f s: %s", backoff, printable(error))
                with suppress(Error):
                    connection().close()
                time.sleep(backoff)

    def _turn(self) -> float:
        """Do what there is to do, and return how long to wait for an outcome before the next turn."""
        now = clock.now()
        news = self._look_at_flights(now) if now >= self._next_round else []
        capacity = self._capacity()
        if not (self._outcomes or news or now >= self.dispatcher.leases.next_renewal):
            due = self.dispatcher.next_due(capacity)
            if due is None or due > now:
                return math.inf if due is None else due - now
        offered = len(self._outcomes)
        batch = self._dispatch(capacity, news)
        if batch.claims or len(batch.put_off) < offered:
            return LINGER
        # What is due is locked by someone else, or was just held back: look again soon, but do not spin.
        return 5 * LINGER

    def _dispatch(self, capacity: Capacity, news: list[Report]) -> Batch:
        try:
            batch = self.dispatcher.dispatch(self._outcomes, capacity, news)
        except Exception:
            if not self._outcomes:
                raise
            self._settle_singly()
            return Batch(put_off=self._outcomes)
        self._outcomes = batch.put_off
        self._launch(batch)
        return batch

    def _settle_singly(self) -> None:
        """One outcome that cannot be stored must not take its batch with it, or have it executed again."""
        for delivered in list(self._outcomes):
            try:
                batch = self.dispatcher.dispatch([delivered], {})
            except Exception:
                # An empty batch fails too if the database is at fault, and then the outcome must wait.
                self._launch(self.dispatcher.dispatch([], {}))
                batch = self._settle_or_fail(delivered)
            if not batch.put_off:
                self._outcomes.remove(delivered)
            self._launch(batch)

    def _settle_or_fail(self, delivered: Delivered) -> Batch:
        try:
            return self.dispatcher.dispatch([delivered], {})
        except Exception as error:
            if connection().connection is None or not connection().is_usable():
                raise
            logger.exception(
                "Run %s: an outcome cannot be stored, so its attempt fails.", delivered.claim.run
            )
            return self.dispatcher.dispatch(
                [Delivered.from_outside(delivered.claim, answers.failed(error))], {}
            )

    def _launch(self, batch: Batch) -> None:
        for claim in batch.claims:
            self._flights[claim] = flight = Flight(claim)
            self._couriers.submit(partial(self._fly, flight), len(self._flights) + len(self._abandoned))
        # A slow receiver must not keep the dispatcher from renewing leases.
        if signals.has_receivers():
            self._announcer.submit(partial(signals.announce, batch.reports), 1)
        else:
            signals.announce(batch.reports)
        reset_queries()

    def _fly(self, flight: Flight) -> None:
        self._inbox.put(carry(flight.claim, self._deliver, flight.on_start))

    def _wake(self) -> None:
        self._inbox.put(None)

    def _collect(self, pause: float) -> None:
        """Wait for an outcome, and then a moment for those that are about to follow it."""
        with suppress(Empty):
            self._land(self._inbox.get(timeout=pause))
            deadline = time.monotonic() + LINGER
            while self._flights and self._outcomes:
                self._land(self._inbox.get(timeout=max(deadline - time.monotonic(), 0)))
            while True:
                self._land(self._inbox.get_nowait())

    def _land(self, delivered: Delivered | None) -> None:
        if delivered and self._flights.pop(delivered.claim, None):
            self._outcomes.append(delivered)
        elif delivered:
            self._abandoned.discard(delivered.claim)

    def _look_at_flights(self, now: float) -> list[Report]:
        """Fail the attempts that have timed out, and report the steps that take a while."""
        self._next_round = now + SLOW_STEP / 2
        news: list[Report] = []
        for claim, flight in list(self._flights.items()):
            if now - claim.claimed_at > conf.DELIVERY_TIMEOUT:
                limit = format_duration(conf.DELIVERY_TIMEOUT)
                message = f"The attempt took longer than {limit} (DELIVERY_TIMEOUT)."
                self._land(Delivered.from_outside(claim, answers.refused(504, "DeliveryTimeout", message)))
                self._abandoned.add(claim)
            elif flight.started and now - claim.claimed_at > SLOW_STEP:
                news.append(flight.started)
                flight.started = None
        return news

    def _capacity(self) -> Capacity:
        if self._draining:
            return {}
        busy = Counter(claim.message.lane for claim in self._flights)
        return {lane: self._concurrency - busy[lane] for lane in (Lane.STEPS, Lane.CALLS)}
