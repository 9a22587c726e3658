"""Drives a dispatcher in real time, while threads make the deliveries."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from django.db import Error, InterfaceError, OperationalError, connections, reset_queries

from ...client.definitions import declared
from ...conf import conf
from ...execution.broker import Feature
from ...host import clock
from ...host.database import agree_on_time, connection, writing
from ...models import EngineMessage
from ...protocol import answers
from ...protocol.values import printable
from ..queue import wakeups
from ..queue.claims import Claim
from ..queue.search import Capacity
from ..store.messages import Scope
from . import safeguards, sessions
from .announcer import Announcer
from .delivery import Deliver, Delivered
from .dispatcher import Batch, Dispatcher
from .late_starts import LateStarts
from .pool import LINGER, Pool
from .safeguards import own_connection
from .sessions import Spares
from .ticker import Ticker
from .upkeep import Upkeep
from .vitals import Counters, Vitals

logger = logging.getLogger("workflow_app")

Lane = EngineMessage.Lane

DEFAULT_CONCURRENCY = 24
# Seconds between attempts to reach a database that has failed
MIN_BACKOFF, MAX_BACKOFF = 0.05, 5.0
# How often an attempt is offered by itself, to a database that works, before it is taken to be at fault
TRIES_ALONE = 3
# Seconds between two offers of an attempt whose run another transaction holds
MIN_PUT_OFF, MAX_PUT_OFF = 0.01, 1.0
LOOK_INTERVAL = 0.05
TIME_INTERVAL = 5.0


class Worker:
    def __init__(
        self,
        deliver: Deliver,
        concurrency: int = DEFAULT_CONCURRENCY,
        *,
        scope: Scope = None,
        queues: Sequence[str] | None = None,
        worker_id: str = "",
        counts: bool = False,
    ) -> None:
        self.counters, self.is_counting = Counters(), counts
        # When the loop last came round, and when it last did so without a failure of the database
        self._looped_at, self._worked_at = math.inf, -math.inf
        self.dispatcher = Dispatcher(scope, queues=queues, announces=scope is None, worker_id=worker_id)
        self._spares = Spares()
        self.pool = Pool(deliver, concurrency, self._spares, self._stand_in)
        self._announcer = Announcer(self._spares, self.pool.wake)
        self._upkeep = Upkeep(self.dispatcher.leases.worker_id, self.pool, lambda: self._draining)
        self._late_starts = LateStarts()
        self._ticker: Ticker | None = None
        self._burst = False
        self._draining = False
        # When each was first put off, and when it is next offered
        self._put_off: dict[Claim, tuple[float, float]] = {}
        self._next_look = 0.0
        self._next_search = 0.0
        self._last_now = -math.inf

    def stop(self) -> None:
        """Claim no more, and return from ``run`` once the deliveries in flight are settled."""
        self._draining = True
        self.dispatcher.leases.drain()
        self.pool.wake()

    def stop_when_idle(self) -> None:
        """Return from ``run`` once nothing is due, in flight or held back by flow control."""
        self._burst = True
        self.pool.wake()

    def vitals(self) -> Vitals:
        """Any thread may ask."""
        now, pool = time.monotonic(), self.pool
        # Longer than the database can keep the loop waiting. On SQLite, a step may have its one lock.
        limit = 6 * safeguards.connect_timeout() + conf.DELIVERY_TIMEOUT * (connection().vendor == "sqlite")
        is_stuck = pool.hung >= pool.concurrency or now - self._looped_at > limit
        is_ready = now - self._worked_at < conf.LEASE and not (is_stuck or self._draining)
        return Vitals(is_stuck, is_ready, pool.concurrency, pool.busy, pool.hung)

    def take_over(self) -> None:
        """Look for a dead worker's messages now."""
        self.dispatcher.leases.renew_at_once()
        self.pool.wake()

    def wait_for_database(self, check: Callable[[], None]) -> None:
        """Call ``check`` until the database answers it, or the worker is stopped."""
        backoff = 0.0
        with own_connection():
            while not self._draining:
                try:
                    check()
                    return
                except (OperationalError, InterfaceError) as error:
                    backoff = self._back_off(backoff, error)

    def run(self) -> None:
        if self.dispatcher.scope is None and Feature.WORKERS.is_active:
            self._ticker = Ticker(declared())
        sessions.install()
        self._database = connection()
        self._database.inc_thread_sharing()
        safeguards.protect(self._database)
        stopped = threading.Event()
        if wakeups.has_hints():
            threading.Thread(target=self._listen, args=(stopped,), daemon=True).start()
        try:
            with own_connection(prepares=True), conf.cached():
                self._loop()
                with suppress(Error), writing():
                    self._late_starts.recount(())
                    self.dispatcher.leases.retire()
        finally:
            stopped.set()
            self.pool.close()
            self._announcer.close()
            self._spares.close()
            connections.close_all()
            self._database.dec_thread_sharing()

    def _listen(self, stopped: threading.Event) -> None:
        with own_connection():
            wakeups.listen(self.pool.wake, stopped)

    def _loop(self) -> None:
        poll, pause, backoff = wakeups.poll_interval(), 0.0, 0.0
        while not (self._draining and self._is_done):
            self._looped_at = time.monotonic()
            self.pool.collect(pause)
            try:
                self._check_clock()
                until_tick = self._tick()
                pause, backoff = min(self._turn(), until_tick, poll), 0.0
                self._worked_at = time.monotonic()
                if self._worked_at >= self._next_look:
                    self._look_around()
                is_idle = self._burst and self._is_done and not self._upkeep.is_sending
                if is_idle and until_tick and not self.dispatcher.has_work():
                    return
            except Error as error:
                backoff = self._back_off(backoff, error)

    @property
    def _is_done(self) -> bool:
        return self.pool.are_settled and self._announcer.is_idle

    def _check_clock(self) -> None:
        """Ask the database for the time now and then, and whenever the clock has jumped."""
        if abs(clock.now() - self._last_now) > TIME_INTERVAL:
            agree_on_time()
            if (back := self._last_now - clock.now()) > TIME_INTERVAL:
                logger.warning("The clock has gone back by %.0f s.", back)
                self.dispatcher.start_afresh()
                self._next_search, self._put_off = 0.0, {}
                self._ticker = self._ticker and Ticker(self._ticker.declared)
            self._last_now = clock.now()

    def _look_around(self) -> None:
        """What need not be done for every batch."""
        self._next_look = time.monotonic() + LOOK_INTERVAL
        reset_queries()
        self._late_starts.recount(self.dispatcher.claims)
        self.pool.note_slow_steps()
        self._upkeep.turn(burst=self._burst)
        self.pool.tell_stops()

    def _back_off(self, last: float, error: Error) -> float:
        self._worked_at = -math.inf
        backoff = min(2 * last or MIN_BACKOFF, MAX_BACKOFF, conf.LEASE / 6)
        logger.warning("The database failed; trying again in %.2f s: %s", backoff, printable(error))
        with suppress(Error):
            connection().close()
        # They may be broken too, or be taking the room that the server has for this worker.
        self._spares.close()
        time.sleep(backoff)
        return backoff

    def _tick(self) -> float:
        """Start a batch of the schedules' runs, and return how long to wait before the next."""
        if self._draining or not self._ticker:
            return math.inf
        if self._ticker.next_turn <= clock.now():
            self._announcer.announce(self._ticker.turn().reports)
        return max(self._ticker.next_turn - clock.now(), 0)

    def _turn(self) -> float:
        """Do what there is to do, and return how long to wait for an attempt to end before the next turn."""
        capacity = self._capacity()
        went_on, now = self._go_on(capacity), clock.now()
        delivered = [each for each in self.pool.delivered if self._put_off.get(each.claim, (0, 0))[1] <= now]
        was_woken = self.pool.take_wake()
        if not (
            delivered or now >= self.dispatcher.leases.next_renewal or self.dispatcher.has_reports_due(now)
        ):
            # A run that goes on brings nothing new to the queue, so that is searched as seldom as when idle.
            if not went_on or was_woken or now >= self._next_search:
                due = self.dispatcher.next_due(capacity)
                self._next_search = min(math.inf if due is None else due, now + wakeups.poll_interval())
            if self._next_search > now:
                return min([self._next_search, *(at for _, at in self._put_off.values())]) - now
        self._next_search = 0.0
        try:
            batch = self._dispatch(delivered, capacity)
        except Exception:
            if not delivered:
                raise
            # One attempt that cannot be stored must not take its batch with it, or have it executed again.
            for each in delivered:
                self._settle_alone(each)
            return 0
        if self.dispatcher.claimer.is_behind or not batch.has_searched:
            return 0
        if batch.claims or len(batch.put_off) < len(delivered):
            return LINGER
        # What is due is locked by someone else, or was just held back: look again soon, but do not spin.
        # With every thread busy, the next to come free ends the wait.
        return 5 * LINGER if capacity and all(capacity.values()) else math.inf

    def _capacity(self) -> Capacity:
        """Signals go before new work, so those that wait stay few."""
        capacity = self.pool.capacity()
        self._announcer.keep_up(capacity[Lane.STEPS])
        if self._draining or self._announcer.is_full:
            return {}
        return {**capacity, Lane.STEPS: max(capacity[Lane.STEPS] - max(self._announcer.senders - 1, 0), 0)}

    def _go_on(self, capacity: Capacity) -> bool:
        """Answer the threads that wait to go on. Returns whether any does."""
        if not self.pool.waiting:
            return False
        following = {}
        try:
            following = self.dispatcher.go_on(self.pool.waiting, capacity) if capacity else {}
        except Error:
            raise
        except Exception:
            logger.exception("Some runs could not go on in their threads, and go through the queue.")
        finally:
            self._late_starts.watch(following.values())
            self.pool.go_on(following)
        return bool(following)

    def _stand_in(self) -> None:
        """For a step's thread, on the loop's connection. If that has failed, the loop will see it too."""
        connections[self._database.alias] = self._database
        try:
            with suppress(Error):
                self._go_on(self._capacity())
        finally:
            del connections[self._database.alias]

    def _settle_alone(self, delivered: Delivered) -> None:
        for _ in range(TRIES_ALONE):
            began = time.monotonic()
            try:
                self._dispatch([delivered], {})
                return
            except Exception as error:
                if isinstance(error, Error) and time.monotonic() - began >= safeguards.patience():
                    raise
                refusal = error
            # This raises if the database is at fault, and then the attempt waits for it.
            self.dispatcher.leases.renew_at_once()
            self._dispatch([], {})
        failure = Delivered.from_outside(delivered.claim, answers.failed(refusal))
        self._dispatch([failure], {})
        logger.error("Run %s: an outcome cannot be stored.", delivered.claim.run, exc_info=refusal)

    def _dispatch(self, delivered: list[Delivered], capacity: Capacity) -> Batch:
        batch = self.dispatcher.dispatch(delivered, capacity)
        self.pool.delivered = [each for each in self.pool.delivered if each.claim in self.dispatcher.claims]
        self._put_off = {claim: at for claim, at in self._put_off.items() if claim in self.dispatcher.claims}
        now = clock.now()
        for each in batch.put_off:
            since, _ = self._put_off.get(each.claim, (now, now))
            self._put_off[each.claim] = (since, now + min(MIN_PUT_OFF + (now - since) / 4, MAX_PUT_OFF))
        self._late_starts.watch(batch.claims)
        self.pool.start(batch.claims)
        if self.is_counting:
            self.counters.note(batch.reports)
        self._announcer.announce(batch.reports)
        return batch
