"""A worker without threads: the simulation chooses when it dispatches, and what it delivers next."""

from contextlib import suppress

from django.db import OperationalError

from workflow_app import views
from workflow_app.engine.worker.delivery import Delivered, carry, is_member
from workflow_app.engine.worker.dispatcher import Dispatcher
from workflow_app.execution import listeners
from workflow_app.host import clock
from workflow_app.host.stopping import Stop, current_stop
from workflow_app.models import EngineMessage
from workflow_app.protocol import answers

from .faults import INJECTED, DistantEngine
from .scenarios import Fault, Mode
from .workflow import Hangs

LEASE = 12
LANES = (EngineMessage.Lane.STEPS, EngineMessage.Lane.CALLS)
CONCURRENCY = 3


class Worker:
    def __init__(self, scenario, faults, monitor, random, queues):
        self._mode, self._faults, self._monitor, self._random = scenario.mode, faults, monitor, random
        self._goes_on = scenario.goes_on
        self.queues = queues
        self._dispatcher = Dispatcher(queues=queues)
        self.frozen_until = 0
        # Claims that it has yet to deliver, and outcomes that it has yet to settle
        self.claims, self.outcomes = [], []
        self.hanging = []

    def next_due(self):
        return self._dispatcher.next_due(dict.fromkeys(LANES, 1))

    def dispatch(self):
        """Settle some of its outcomes, in any order, and claim what it has room for."""
        offered = self._random.sample(self.outcomes, min(len(self.outcomes), self._random.randint(1, 4)))
        capacity = dict.fromkeys(LANES, max(CONCURRENCY - len(self.claims), 0))
        try:
            with suppress(OperationalError), self._faults.process():
                batch = self._dispatcher.dispatch(offered, capacity)
                self.outcomes = [each for each in self.outcomes if each not in offered] + batch.put_off
                self.claims += batch.claims
        finally:
            self._monitor.dispatched(self.queues)
        if self._monitor.hanging and not self._faults.struck:
            self._monitor.check_overlaps()
        if (self.claims or self.outcomes) and self._faults.strikes(Fault.FREEZE):
            self.frozen_until = clock.now() + 3 * LEASE

    def deliver(self):
        """Deliver any one of its claims, and return that."""
        claim = self.claims.pop(self._random.randrange(len(self.claims)))
        with self._faults.process():
            delivered = self._carry(claim, stays=True)
        claim = delivered.claim
        if (error := delivered.answer.error).type == Hangs.__name__:
            delivered = Delivered.timed_out(claim, claim.message.settings.timeout, error.step)
            self.hanging.append(delivered)
            self._monitor.hanging.append(delivered)
        elif delivered.report and self._faults.strikes(Fault.ANSWER_LOST):
            delivered = Delivered.from_outside(claim, answers.refused(504, "Timeout", INJECTED))
        self.outcomes.append(delivered)
        return claim

    def stop_hanging(self):
        """The code of a step that has timed out returns at last."""
        timed_out = self.hanging.pop(0)
        self._monitor.hanging.remove(timed_out)
        slot, timed_out.slot = timed_out.slot, None
        if slot and timed_out not in self.outcomes:
            self.outcomes.append(Delivered(slot, answers.Answer(200)))

    def repeat(self, claim):
        """Deliver a message again that the broker is no longer asking for."""
        if report := self._carry(claim).report:
            listeners.record([report])

    def _carry(self, claim, stays=False):
        deliver = views.deliver if self._mode is Mode.BUFFERED else self._deliver_directly
        token, self._in_hand, self._stays = current_stop.set(Stop()), claim, stays
        try:
            return carry(claim, deliver, self._step_started, self if self._goes_on else None)
        finally:
            current_stop.reset(token)

    def is_connected(self):
        return True

    def end_step(self, result):
        return True

    def commit(self, delivered):
        if following := self._next_member(delivered) if delivered.members else self._go_on(delivered):
            self._in_hand = following
            current_stop.set(Stop())
        return following

    def _go_on(self, delivered):
        following = None
        try:
            with suppress(OperationalError):
                capacity = {EngineMessage.Lane.STEPS: self._random.randint(0, 1)}
                following = self._dispatcher.go_on([delivered], capacity).get(delivered.claim)
        finally:
            self._monitor.offered(self.queues)
        self._monitor.times_gone_on += bool(following)
        return following

    def _next_member(self, delivered):
        for claim in self.claims if self._stays else ():
            if is_member(claim, delivered.claim.run, delivered.members):
                self.claims.remove(claim)
                self.outcomes.append(delivered)
                return claim
        return None

    def _deliver_directly(self, path, request, outbox, on_start):
        return views.deliver(path, request, DistantEngine(self._faults, self._random), on_start)

    def _step_started(self, started):
        self._monitor.step_started(self._in_hand, started)
        # A real worker reports only the steps that take a while.
        if self._random.random() < 0.2:
            self._in_hand.unrecorded.append(started)
