"""The attempts that a worker's threads are making, and those that they have made."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from django.db.models import OuterRef, Subquery

from ...conf import conf
from ...host import clock
from ...host.stopping import Stop, current_stop
from ...models import EngineMessage, EngineRun
from ...protocol import answers
from ...protocol.commands import Care, SaveStep
from ...protocol.durations import format_duration
from ...protocol.reports import SLOW_STEP, StepStarted
from ..queue.claims import Claim
from ..queue.search import Capacity
from .delivery import Deliver, Delivered, carry, is_member
from .sessions import Session, Spares
from .threads import Threads, in_new_context

Lane = EngineMessage.Lane

# Seconds to wait for the next attempt of a batch, once one has ended
LINGER = 0.002
# Seconds after which a delivery is no longer expected to end at any moment
QUICK_STEP = 0.02
# Seconds for which a thread stays at a large group without a member to execute
GROUP_PATIENCE = 0.5
# Seconds between two looks at whether slow steps should stop, and before the first
STOP_INTERVAL = 0.5
# No step starts while so many times as many threads hang as may be at work.
MAX_HUNG = 4


class Turn:
    """A thread's time with one run: one call of the workflow, and the attempts that it makes in a row."""

    def __init__(self, pool: "Pool", threads: Threads, session: Session) -> None:
        self.session = session
        # The claim with which it goes on, or None
        self.answer: SimpleQueue[Claim | None] = SimpleQueue()
        self._pool, self._threads = pool, threads
        self._shares_connections = False

    def begin(self, claim: Claim, patience: float) -> None:
        # By time.monotonic(). While a step with a timeout of its own executes, that applies instead.
        self.expires = time.monotonic() + patience
        self.claim, self.stop, self._patience = claim, Stop(claim.message.lease), patience
        self.started: StepStarted | None = None
        self.is_reported = False
        # Of a step that has succeeded, while the workflow goes on to its next
        self.result: SaveStep | None = None

    @property
    def is_late(self) -> bool:
        stop = self.stop
        return (
            stop.has_timed_out
            if stop.timeout and not stop.was_interrupted
            else time.monotonic() >= self.expires
        )

    def timed_out(self, timeout: float | None) -> Delivered:
        if self.started and self.result:
            return Delivered.of_result(self.claim, self.started, self.result)
        step = self.started.step.name if self.started else None
        if timeout:
            return Delivered.timed_out(self.claim, timeout, step)
        message = f"The attempt took longer than {format_duration(self._patience)} (DELIVERY_TIMEOUT)."
        return Delivered.still_running(self.claim, answers.refused(504, "DeliveryTimeout", message, step))

    # Its thread calls the rest.

    def take(self, deliver: Deliver) -> Delivered:
        current_stop.set(self.stop)
        return self.session.run(carry, self.claim, deliver, self._begin_step, self)

    def is_connected(self) -> bool:
        return bool(self.session.databases)

    def _begin_step(self, started: StepStarted) -> None:
        self.started, self._shares_connections = started, bool(self.session.databases)
        self.claim.run.care = started.request.care or self.claim.run.care

    def end_step(self, result: SaveStep | None) -> bool:
        self.result, self.expires = result, time.monotonic() + self._patience
        self.stop.finish()
        # The workflow or middleware has set them up, and only a replay could do so again on new ones.
        if self._shares_connections:
            return False
        self.session.release()
        return not self._threads.has_used_locals()

    def commit(self, delivered: Delivered) -> Claim | None:
        # A thread that waits at a group is not counted, so it must not hold a connection.
        if self.stop.is_set or (delivered.members and self.session.databases):
            return None
        if delivered.members or self.session.databases or not self._pool.commit_alone(delivered):
            self._pool.hand_in(delivered, self)
        if claim := self.answer.get():
            current_stop.set(self.stop)
        return claim


class Pool:
    """Other threads only leave things in its inbox, unless one stands in for the worker's sleeping loop."""

    def __init__(
        self, deliver: Deliver, concurrency: int, spares: Spares, stand_in: Callable[[], None]
    ) -> None:
        self._stand_in = stand_in
        # The loop holds it, except while it sleeps.
        self._awake = threading.Lock()
        self._awake.acquire()
        # Ended, and not settled yet
        self.delivered: list[Delivered] = []
        # Those whose threads wait to go on
        self.waiting: list[Delivered] = []
        self.concurrency = concurrency
        self.has_started = False
        self._deliver, self._spares = deliver, spares
        self._running: dict[Claim, Turn] = {}
        self._calls: set[Claim] = set()
        # Timed out, but still occupying a thread
        self._abandoned: dict[Claim, Delivered] = {}
        self._abandoned_at: dict[Claim, float] = {}
        # The threads that stay at a large group, oldest first, with its members and when they leave
        self._staying: dict[Turn, tuple[range, float]] = {}
        self._inbox: deque[Callable[[], object]] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()
        # The loop is woken only by the last of these to end, which saves a switch of threads for each.
        self._expected: set[Claim] = set()
        self._was_woken = False
        self._next_look = 0.0
        self._threads = Threads("workflow-delivery")
        self._outbound_threads = Threads("workflow-outbound", keeps_locals=True)
        # Every turn whose thread has not returned, for the watchdog
        self._watched: set[Turn] = set()
        self._closed = threading.Event()

    @property
    def are_settled(self) -> bool:
        return not (self._running or self.delivered)

    @property
    def hung(self) -> int:
        """How many threads are still in an attempt that has timed out."""
        return len(self._abandoned)

    @property
    def hangs_for(self) -> float:
        """Seconds since the oldest of those timed out. Any thread may ask."""
        now = time.monotonic()
        return now - min(list(self._abandoned_at.values()), default=now)

    @property
    def busy(self) -> int:
        """How many steps are executing. Any thread may ask."""
        return max(len(self._running) - len(self._calls), 0)

    def capacity(self) -> Capacity:
        room = self.concurrency if self.hung < MAX_HUNG * self.concurrency else 0
        return {Lane.STEPS: max(room - self.busy, 0), Lane.CALLS: self.concurrency - len(self._calls)}

    def start(self, claims: list[Claim]) -> None:
        if claims and not self.has_started:
            self.has_started = True
            threading.Thread(target=self._watch, name="workflow-watchdog", daemon=True).start()
        patience = conf.DELIVERY_TIMEOUT
        for claim in claims:
            if claim.message.lane == Lane.CALLS:
                self._calls.add(claim)
            if turn := self._staying and self._take_staying(claim):
                self._running[claim] = turn
                turn.begin(claim, patience)
                turn.answer.put(claim)
                continue
            # A call runs no code of the user's, so its thread can keep its HTTP connections.
            is_outbound = claim.message.kind == EngineMessage.Kind.CALL or not claim.run.path
            threads = self._outbound_threads if is_outbound else self._threads
            self._running[claim] = turn = Turn(self, threads, Session(self._spares))
            turn.begin(claim, patience)
            self._watched.add(turn)
            threads.submit(partial(turn.take, self._deliver), partial(self._end, turn))

    def go_on(self, following: Mapping[Claim, Claim]) -> None:
        """Let the waiting threads go on with these claims. The others unwind their workflows."""
        waiting, self.waiting, patience = self.waiting, [], conf.DELIVERY_TIMEOUT
        for delivered in waiting:
            turn, claim = self._running[delivered.claim], following.get(delivered.claim)
            if claim:
                self._running[claim] = self._running.pop(delivered.claim)
                turn.begin(claim, patience)
            turn.answer.put(claim)

    def hand_in(self, delivered: Delivered, waiting: Turn | None = None) -> None:
        self._inbox.append(partial(self._receive, delivered, waiting))
        (expected := self._expected).discard(delivered.claim)
        if not expected:
            self._bell.put(None)

    def commit_alone(self, delivered: Delivered) -> bool:
        """The only busy thread has no batch to wait for, so it commits by itself and saves two switches."""
        if len(self._running) > 1 or not self._awake.acquire(blocking=False):
            return False
        try:
            if is_alone := delivered.claim in self._running and not (self._inbox or self.waiting):
                self.waiting.append(delivered)
                in_new_context(self._stand_in)
            return is_alone
        finally:
            self._awake.release()

    def wake(self) -> None:
        self._was_woken = True
        self._bell.put(None)

    def take_wake(self) -> bool:
        """Whether it was woken since this was last asked."""
        was_woken, self._was_woken = self._was_woken, False
        return was_woken

    def collect(self, timeout: float) -> None:
        """Wait for an attempt to end, and then a moment for those that are about to follow it."""
        if not (self._inbox or self._was_woken):
            timeout = min(timeout, self._dismiss(time.monotonic()))
            self._awake.release()
            try:
                self._wait(timeout)
            finally:
                self._awake.acquire()
        self._read_inbox()
        if ended := self.delivered or self.waiting:
            young, together = clock.now() - QUICK_STEP, ended[-1].claim.claimed_at
            alike = {each for each in self._running if each.claimed_at > young or each.claimed_at == together}
            self._expected = expected = alike.difference([each.claim for each in self.waiting])
            deadline, before = time.monotonic() + QUICK_STEP, math.inf
            self._read_inbox()
            while 0 < len(expected) < before and time.monotonic() < deadline:
                before = len(expected)
                self._wait(LINGER)
            self._expected = set()
            self._read_inbox()

    def note_slow_steps(self) -> None:
        """Only a step that takes a while is recorded as running."""
        since = clock.now() - SLOW_STEP
        for claim, turn in self._running.items():
            if claim.claimed_at <= since and turn.started and not turn.is_reported:
                turn.is_reported = True
                claim.unrecorded.append(turn.started)

    def tell_stops(self) -> None:
        """Tell slow steps that their lease is lost or their run is canceled. A quick one costs no query."""
        if time.monotonic() < self._next_look:
            return
        since = clock.now() - STOP_INTERVAL
        slow = {
            each: turn for each, turn in self._running.items() if turn.started and each.claimed_at <= since
        }
        if not slow:
            return
        self._next_look = time.monotonic() + STOP_INTERVAL
        run = EngineRun.objects.filter(id=OuterRef("run"), ended_at__isnull=True)
        messages = EngineMessage.objects.filter(id__in=[claim.message.id for claim in slow])
        cares = dict(messages.values_list("lease", Subquery(run.values("care"))))
        for claim, turn in slow.items():
            care = cares.get(claim.message.lease)
            turn.stop.is_dropped |= care is None
            turn.stop.is_canceled |= care == Care.STOPPING

    def close(self) -> None:
        self._closed.set()
        self._dismiss(math.inf)
        self._threads.close()
        self._outbound_threads.close()

    def _wait(self, timeout: float) -> None:
        with suppress(Empty):
            self._bell.get(timeout=timeout)

    def _read_inbox(self) -> None:
        while not self._bell.empty():
            self._bell.get()
        while self._inbox:
            self._inbox.popleft()()

    def _end(self, turn: Turn, delivered: Delivered) -> None:
        self._watched.discard(turn)
        self.hand_in(delivered)

    def _receive(self, delivered: Delivered, waiting: Turn | None = None) -> None:
        claim = delivered.claim
        self._expected.discard(claim)
        if claim not in self._running:  # it has timed out, or was handed in at its group already
            if waiting:
                waiting.answer.put(None)
            elif timed_out := self._abandoned.pop(claim, None):
                del self._abandoned_at[claim]
                self._free_slot(timed_out)
        elif waiting and not delivered.members:
            self.waiting.append(delivered)
        else:
            del self._running[claim]
            self._calls.discard(claim)
            self.delivered.append(delivered)
            if waiting:
                self._staying[waiting] = (delivered.members, time.monotonic() + GROUP_PATIENCE)

    # Threads that stay at a group take no part in claiming, so limits, priorities and fairness are unchanged.

    def _take_staying(self, claim: Claim) -> Turn | None:
        for turn, (members, _) in reversed(self._staying.items()):
            if is_member(claim, turn.claim.run, members) and not turn.stop.was_interrupted:
                del self._staying[turn]
                return turn
        return None

    def _dismiss(self, now: float) -> float:
        """Returns the seconds until the next has stayed long enough."""
        for turn, (_, until) in list(self._staying.items()):
            if until > now and len(self._staying) <= self.concurrency:
                return until - now
            del self._staying[turn]
            turn.answer.put(None)
        return math.inf

    def _watch(self) -> None:
        """Not in the loop, which on SQLite may be waiting for the lock of the very attempt that is late."""
        while not self._closed.wait(SLOW_STEP / 2):
            for turn in [each for each in list(self._watched) if each.is_late]:
                claim, stop = turn.claim, turn.stop
                timeout = None if stop.was_interrupted else stop.timeout
                # What waits for a step that has timed out does so for another DELIVERY_TIMEOUT.
                turn.expires = math.inf if stop.was_interrupted else time.monotonic() + conf.DELIVERY_TIMEOUT
                stop.was_interrupted = True
                self._inbox.append(partial(self._abandon, claim, turn.timed_out(timeout)))
                self._bell.put(None)
                turn.session.abandon(spares_idle=bool(timeout))

    def _abandon(self, claim: Claim, timed_out: Delivered) -> None:
        if claim in self._abandoned:
            self._free_slot(self._abandoned[claim])
        elif claim in self._running and not any(each.claim is claim for each in self.waiting):
            self._receive(timed_out)
            self._abandoned[claim], self._abandoned_at[claim] = timed_out, time.monotonic()

    def _free_slot(self, timed_out: Delivered) -> None:
        slot, timed_out.slot = timed_out.slot, None
        # It was taken only if the timeout has been settled.
        if slot and timed_out not in self.delivered:
            self.delivered.append(Delivered(slot, answers.Answer(200)))
