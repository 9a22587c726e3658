"""The guarantees that must hold at every moment, checked as leases are given and steps start."""

from collections import Counter, defaultdict

from workflow_app.engine.broker import Engine
from workflow_app.host import clock
from workflow_app.models import EngineMessage, EngineRun
from workflow_app.models.base import read_settings
from workflow_app.protocol.commands import Care
from workflow_app.protocol.history import History

from .journal import Broken, require
from .scenarios import KEYS, Mode
from .turns import Turns, rows


class Monitor:
    def __init__(self, mode, journal):
        self._mode, self._journal = mode, journal
        self.turns = Turns()
        # Each live lease, with its flow-control keys
        self.leases = {}
        # The starts in each key's current window
        self._windows = defaultdict(list)
        # By generation, step number and side of a cancel: the message whose delivery executes it
        self._executors = {}
        # By run id: the history that it took over from a failed run
        self._inherited = {}
        # The attempts that have timed out, and whose code is still running
        self.hanging = []
        self.times_gone_on = 0

    def dispatched(self, queues):
        """Read from the database, since a worker that crashed cannot tell what it had claimed."""
        leased = rows(f"SELECT lease, settings FROM {EngineMessage._meta.db_table} WHERE state = 'leased'")
        keys = {lease: read_settings(settings).flow_keys for lease, settings in leased}
        before, self.leases = self.leases, keys
        for key, count in Counter(key for some in keys.values() for key in some).items():
            require(count <= (KEYS[key].parallelism or count), f"{count} leases are live under {KEYS[key]}")
        for lease in keys.keys() - before.keys():
            for key in keys[lease]:
                if KEYS[key].rate:
                    self._count_start(KEYS[key])
        self.turns.check(queues)

    def offered(self, queues):
        """A run goes on inside the workflow's call, where an exception would pass for the app's."""
        try:
            self.dispatched(queues)
        except Broken as error:
            self._journal.complaints.append(str(error))

    def check_overlaps(self):
        """Only while no fault has struck, since a worker that loses its lease loses the slot too."""
        running = EngineMessage.objects.filter(state=EngineMessage.State.LEASED).exclude(kind="slot")
        messages = {each.lease: each for each in (*running, *(each.claim.message for each in self.hanging))}
        for key, count in Counter(
            key for each in messages.values() for key in each.settings.flow_keys
        ).items():
            require(count <= (KEYS[key].parallelism or count), f"A step overlaps one that hangs, under {key}")

    def _count_start(self, limits):
        window = self._windows[limits.key]
        if window and clock.now() >= window[0] + limits.period:
            window.clear()
        window.append(clock.now())
        require(len(window) <= limits.rate, f"{len(window)} deliveries started in one period of {limits}")

    def awaits_on_failure(self, run_ids):
        queued = EngineMessage.objects.filter(kind="failure_callback").exclude(state="leased")
        return {
            run.run_id for run in EngineRun.objects.filter(run_id__in=run_ids, id__in=queued.values("run"))
        }

    def resumed(self, run_id):
        self._inherited[run_id] = _history(run_id)

    def step_started(self, claim, started):
        expect, run_id, number = self._journal.expect, claim.run.run_id, started.step.number
        step = f"Step {number} of {self._journal.labels[run_id]}"
        message_id = started.request.message_id
        # A cancel takes the place of the run's messages, one of which a frozen worker may deliver later.
        place = (claim.run.id, number, claim.run.care == Care.UNDOING)
        expect(
            self._executors.setdefault(place, message_id) == message_id,
            f"{step} was executed by two messages",
        )
        expect(claim.run.is_live, f"{step} was claimed after its run had ended")
        if (inherited := self._inherited.get(run_id)) and inherited.first == claim.history.first:
            expect(not inherited.result(number), f"{step} was recorded, but executed again after a resume")
        if self._mode is Mode.BUFFERED and claim.message.lease in self.leases:
            expect(not _history(run_id).result(number), f"{step} was recorded, but executed again")


def _history(run_id):
    return History(Engine().history(run_id) or [])
