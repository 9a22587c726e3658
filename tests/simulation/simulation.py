"""Plays one scenario, a move at a time, in the order that its seed decides."""

import math
from collections import Counter
from functools import partial
from random import Random

from .audit import audit
from .faults import Crash, Faults
from .journal import Journal, require
from .monitor import Monitor
from .outside import Outside
from .scenarios import EPOCH, Fault, Mode
from .stage import stage
from .workers import LEASE, Worker

MAX_MOVES = 5000
# Short enough for a worker that dispatches after each to keep its leases, and to expire others'
TICK = LEASE // 2 - 1
# The queues of each worker
SERVED = (["default", "gpu"], ["default"], ["gpu"])


class Simulation:
    def __init__(self, scenario):
        self._scenario, self._random = scenario, Random(scenario.seed)
        self._roots = {str(number): program for number, program in enumerate(scenario.programs)}
        self._journal = Journal({})
        for label, program in self._roots.items():
            self._journal.programs.update(program.family(label))
            self._journal.labels[f"wfr_{label}"] = label
        self._monitor = Monitor(scenario.mode, self._journal)
        self.faults = Faults(scenario.faults)
        self._now, self._trouble = EPOCH, 0
        self._delivered = []
        # Moves that come at some later time
        self._untriggered, self._repeats = list(self._roots), []
        self._events, self._cancels, self._pauses = scenario.events, scenario.cancels, scenario.pauses

    def play(self):
        """Raises ``Broken`` if a guarantee does not hold. Returns counts of what happened."""
        with stage(self._journal, lambda: float(self._now), groups_are_large=self._scenario.goes_on):
            self._outside = Outside(self._journal, self._monitor, self._random)
            self._workers = [self._new_worker(queues) for queues in SERVED[: self._scenario.workers]]
            for _ in range(MAX_MOVES):
                self._interfere()
                is_over = not (self._work() or self._wait())
                require(not self._journal.complaints, "; ".join(self._journal.complaints))
                if is_over:
                    break
            require(is_over, f"The engine has not come to rest after {MAX_MOVES} moves")
            if self._delivered:
                self._outside.forge(self._random.choice(self._delivered))
            audit(self._journal, self._roots, self._scenario.mode, faultless=not self.faults.struck)
        return self._counts()

    def _interfere(self):
        if self._untriggered and self._chance(0.5):
            # A crowd comes all at once.
            for _ in self._untriggered[: None if len(self._untriggered) > 3 else 1]:
                self._outside.trigger(self._untriggered.pop())
        if self._repeats and self._chance(0.2):
            self._repeat()
        # Trouble comes together: right after a fault or a failure, the state is at its most fragile.
        trouble = self.faults.struck.total() + self._journal.failure_callbacks.total()
        boldness, self._trouble = 0.5 if trouble > self._trouble else 0.03, trouble
        if self._cancels and self._chance(boldness):
            self._cancels -= 1
            self._outside.cancel()
        if self._chance(boldness):
            self._outside.resume()
        if self._pauses and self._chance(0.05):
            self._pauses -= 1
            self._outside.pause()
        if self._chance(0.03):
            self._outside.unpause()
        self._send_event()

    def _work(self):
        """Have some worker make a move, or let time pass while it is busy. Returns whether one could."""
        awake = self._awake()
        moves = [(worker, partial(self._deliver, worker)) for worker in awake for _ in worker.claims]
        moves += [(worker, worker.dispatch) for worker in awake if worker.outcomes]
        moves += [(worker, worker.stop_hanging) for worker in awake if worker.hanging]
        if awake and (due := awake[0].next_due()) is not None and due <= self._now:
            moves += [(worker, worker.dispatch) for worker in awake]
        if moves and self._chance(0.03):
            self._tick(self._random.randint(1, TICK))
        elif moves:
            self._move(*self._random.choice(moves))
        return bool(moves)

    def _wait(self):
        """No worker can move now. Returns whether anything is still to come."""
        if self._monitor.leases or len(self._awake()) < len(self._workers):
            self._tick(TICK)
        elif self._untriggered:
            self._outside.trigger(self._untriggered.pop())
        elif (due := self._workers[0].next_due()) is not None:
            self._skip_to(math.ceil(due))
        elif self._repeats:
            self._repeat()
        else:
            return self._outside.unpause() or self._outside.resume()
        return True

    def _skip_to(self, due):
        """Waits that end then may get their event in the last second, or at that very moment."""
        waits = self._outside.waiting_until(due)
        for moment, chance in ((due - 1, 0.25), (due, 0.7)):
            self._now = max(self._now, moment)
            for wait in waits:
                if self._chance(chance):
                    self._outside.wake(*wait)

    def _deliver(self, worker):
        claim = worker.deliver()
        if claim.message.kind not in ("call", "wait", "chore", "slot"):
            self._delivered.append(claim)
            if self._scenario.mode is Mode.DIRECT and self.faults.strikes(Fault.REPEAT):
                self._repeats.append(claim)

    def _repeat(self):
        self._workers[0].repeat(self._repeats.pop(self._random.randrange(len(self._repeats))))

    def _send_event(self):
        if self._events and self._chance(0.08):
            self._events -= 1
            self._outside.send_event()

    def _tick(self, seconds):
        self._now += seconds
        for worker in self._awake():
            self._move(worker, worker.dispatch)

    def _move(self, worker, move):
        try:
            move()
        except Crash:
            self._workers[self._workers.index(worker)] = self._new_worker(worker.queues)

    def _new_worker(self, queues):
        return Worker(self._scenario, self.faults, self._monitor, self._random, queues)

    def _awake(self):
        return [worker for worker in self._workers if worker.frozen_until <= self._now]

    def _chance(self, probability):
        return self._random.random() < probability

    def _counts(self):
        journal = self._journal
        return Counter(
            {
                f"scenario, {self._scenario.mode.value}": 1,
                "gone on": self._monitor.times_gone_on,
                "run": len(journal.labels),
                "delivery": len(self._delivered),
                "event": len(journal.sent),
                "cancel": len(journal.canceled),
                "resume": journal.resumes.total(),
                "resume ahead of on_failure": len(journal.overtaken),
                **{fault.value: count for fault, count in self.faults.struck.items()},
            }
        )
