"""What operators do to runs, in any order, while a worker has attempts in flight.

They trigger an id again, send events, resume, restart, rerun, pause, cancel with children, discard and prune.
"""

import itertools
from collections import Counter
from contextlib import suppress
from random import Random
from unittest import mock

from workflow_app import BrokerError, Client, Exclusive, NonRetryableError, RunNotFound
from workflow_app.engine.worker.delivery import carry
from workflow_app.engine.worker.dispatcher import Dispatcher
from workflow_app.models import EngineRun
from workflow_app.records.pruning import prune
from workflow_app.views import deliver

from .journal import Broken, Journal, require
from .scenarios import EPOCH
from .stage import stage
from .workflow import Actor

MOVES = 150
IDS = ("wfr_a", "wfr_b", "wfr_c")


class Run:
    """What the operators know of a run, under all its ids."""

    def __init__(self, run_id, key):
        self.ids, self.key = [run_id], key
        self.children, self.accepted, self.heard = set(), set(), set()
        # A run that is closing has begun to collect its events.
        self.is_closing = self.is_paused = False


class Shift:
    def __init__(self, seed):
        self._random, self._now, self._numbers = Random(seed), float(EPOCH), itertools.count()
        self._journal, self._client, self._counts = Journal({}), Client(), Counter({"scenario, operators": 1})
        # By each of their ids, and by the number in their payload
        self._runs = {}
        self._released, self._tried, self._last_with_key = set(), set(), {}
        self._claims, self._outcomes = [], []
        self._fails = True

    def play(self):
        with (
            stage(self._journal, lambda: self._now, groups_are_large=False),
            mock.patch.object(Actor, "workflow", staticmethod(self._workflow)),
            mock.patch.object(Actor, "on_failure", return_value=None),
        ):
            self._dispatcher = Dispatcher()
            moves = {self._work: 30, self._trigger: 3, self._notify: 3, self._resume: 5, self._rerun: 2}
            moves |= dict.fromkeys((self._restart, self._pause, self._cancel, self._prune, self._discard), 1)
            for move in self._random.choices(list(moves), list(moves.values()), k=MOVES):
                self._now += 0.01
                with suppress(BrokerError, RunNotFound):
                    move(self._random.choice(IDS))
                    self._counts[f"operator's {move.__name__[1:]}"] += move != self._work
                self._check()
            self._finish()
        return +self._counts

    def _workflow(self, context):
        expect = self._journal.expect
        if context.request_payload == "child":
            context.run("try", lambda: self._fail_once(context.idempotency_key))
            return context.sleep("nap", 1000)
        run_id, (number, turn) = context.workflow_run_id, context.request_payload
        # A newer run may have its id by now.
        run = self._runs[number if run_id in IDS else run_id]

        def step(name, function=lambda: None, odds=0.15):
            def work():
                last, last_id = self._last_with_key.get(run.key, (run, run_id))
                is_shared = last_id != run_id and self._runs[last_id] is last and self._is_live(last_id)
                expect(not (run.key and is_shared), f"{last_id} shares its key")
                self._last_with_key[run.key] = run, run_id
                if self._fails and self._random.random() < odds:
                    raise NonRetryableError("It fails.")
                return function()

            return name, work

        context.run(*step("begin"))
        if turn == 0:
            context.continue_as_new([number, 1])
        if turn == 1:
            # The child fails at once, and an operator resumes it later, so it outlives this generation.
            child = f"child-{context.run('name', lambda: next(self._numbers))}"
            run.children.add(child)
            context.invoke("child", Actor, "child", run_id=child)
            context.continue_as_new([number, 2])
        with context.saga() as saga:
            token = context.run(*step("reserve", lambda: next(self._numbers), odds=0))
            saga.undo(*step("release", lambda: self._released.add(token), odds=0.3))
            context.run(*step("ship", lambda: expect(token not in self._released, "It ships undone goods")))
            context.run(*step("bill", odds=0.4))
        context.run(*step("close", lambda: setattr(run, "is_closing", True)))
        while not (event := context.wait_for_event("hear", "news", timeout=1)).timeout:
            run.heard.add(event.event_data)
        return None

    def _fail_once(self, key):
        if key not in self._tried:
            self._tried.add(key)
            raise NonRetryableError("It fails at first.")

    def _work(self, _):
        if self._claims:
            self._outcomes.append(carry(self._claims.pop(self._random.randrange(len(self._claims))), deliver))
        if not self._claims or self._random.random() < 0.7:
            outcomes, self._outcomes = self._outcomes, []
            batch = self._dispatcher.dispatch(outcomes, {"steps": 3 - len(self._claims), "calls": 3})
            for claim in batch.claims:
                run = self._runs.get(claim.run.run_id)
                is_step = claim.message.kind == "delivery"
                require(not (run and run.is_paused and is_step), f"{claim.run} is paused, and goes on")
            self._claims += batch.claims

    def _trigger(self, run_id):
        key = self._random.choice([None, "key", "key"])
        exclusive = key and Exclusive(key, self._random.choice(["queue", "queue", "skip", "replace"]))
        was_live = any(map(self._is_live, self._ids(run_id)))
        if Actor.trigger([number := next(self._numbers), 0], run_id=run_id, exclusive=exclusive).created:
            require(not was_live, f"The id {run_id} has two live runs")
            self._runs[run_id] = self._runs[number] = Run(run_id, key)
            if exclusive and exclusive.if_busy == "replace":
                for run in self._runs.values():
                    run.is_paused &= not run.key

    def _notify(self, run_id):
        if (run := self._runs.get(run_id)) and not run.is_closing and self._is_live(run.ids[-1]):
            run.accepted.add(number := next(self._numbers))
            outcome = self._client.notify("news", number, run_id=run_id).outcome
            require(outcome in ("woke", "kept"), f"An event for the live run {run_id} is {outcome}")

    def _resume(self, run_id):
        for child in sorted(self._runs[run_id].children) if run_id in self._runs else ():
            with suppress(BrokerError):
                self._client.resume(child)
        self._go_on(run_id, self._client.resume(run_id))

    def _restart(self, run_id):
        self._go_on(run_id, self._client.restart(run_id, force=True))

    def _go_on(self, run_id, new_id):
        self._runs[new_id] = run = self._runs[run_id]
        run.ids.append(new_id)
        run.is_paused = False

    def _rerun(self, run_id):
        with suppress(ValueError):  # it has no such step
            step = self._random.choice(["reserve", "ship", "ship", "bill"])
            new_id = self._client.rerun(run_id, from_step=step, force=True)
            self._runs[new_id] = Run(new_id, self._runs[run_id].key)

    def _pause(self, run_id):
        if run := self._runs.get(run_id):
            (self._client.unpause if run.is_paused else self._client.pause)(run_id=run_id)
            run.is_paused = not run.is_paused

    def _cancel(self, run_id):
        if run := self._runs.get(run_id):
            newest = self._client.status(run_id).run_id
            self._client.cancel(run_id, children=True)
            if (undoing := self._client.status(run_id).run_id) != newest:
                self._go_on(run_id, undoing)
            run.is_paused = False
            for child in run.children:
                with suppress(RunNotFound):
                    require(self._client.status(child).has_ended, f"{child} outlives the cancel of {run_id}")

    def _discard(self, run_id):
        self._client.discard(run_id, force=True)

    def _prune(self, _):
        prune(0.001)
        # With its newer run gone, an id names the older one again, which was kept since it had failed.
        for run_id in IDS:
            if log := next(self._client.logs(run_id), None):
                older = self._runs[log.payload[0]]
                self._counts["id that names an older run again"] += older is not self._runs[run_id]
                self._runs[run_id] = older

    def _named_runs(self):
        """Those whose newest id no other run has taken."""
        return [run for run in dict.fromkeys(self._runs.values()) if self._runs[run.ids[-1]] is run]

    def _ids(self, run_id):
        return self._runs[run_id].ids if run_id in self._runs else []

    def _is_live(self, run_id):
        return EngineRun.objects.filter(run_id=run_id, ended_at=None).exists()

    def _check(self):
        require(not self._journal.complaints, "; ".join(self._journal.complaints))

    def _finish(self):
        """Every run that is still live must end by itself, and have had the events that it accepted."""
        self._fails = False
        for run in self._named_runs():
            if run.is_paused:
                with suppress(BrokerError, RunNotFound):
                    self._client.unpause(run_id=run.ids[-1])
                run.is_paused = False
        while (
            self._claims
            or self._outcomes
            or (due := self._dispatcher.next_due({"steps": 1, "calls": 1})) is not None
        ):
            if not (self._claims or self._outcomes):
                self._now = max(self._now, due)
            self._work(None)
            self._check()
        require(not any(self._client.logs(state="running")), "A run is stuck")
        for run in self._named_runs():
            with suppress(RunNotFound):
                if self._client.status(run.ids[-1]).state == "succeeded":
                    require(run.accepted <= run.heard, f"{run.ids[0]} has lost an event")


def at_random(examples, seed, counts=None):
    counts = Counter() if counts is None else counts
    for number in range(examples):
        try:
            counts.update(Shift(f"{seed} {number}").play())
        except Broken as error:
            error.scenario = f"{seed} {number}"
            error.args = (f"{error}, in Shift({error.scenario!r})",)
            raise
    return counts
