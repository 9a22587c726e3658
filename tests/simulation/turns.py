"""The guarantees on which work goes next, checked against the tables after each claim."""

from collections import Counter
from typing import NamedTuple

from django.db import connection

from workflow_app.models import EngineMessage, EngineRun
from workflow_app.models.base import read_settings

from .journal import require

# How often one fairness key may be served while another waits beside it
MAX_TURNS_AHEAD = 4
_MESSAGES = f"""
    SELECT m.id, m.state, lease, lane, position, m.settings, r.settings, fairness_key
    FROM {EngineMessage._meta.db_table} m JOIN {EngineRun._meta.db_table} r ON r.id = run
    WHERE kind <> 'slot'"""


class Seen(NamedTuple):
    state: str
    lease: str
    lane: str
    queue: str
    priority: int
    fairness_key: str
    keys: list
    position: int

    @property
    def place(self):
        return self.lane, self.queue, self.priority


class Turns:
    def __init__(self):
        # As keyword arguments of Client.pause
        self.paused = set()
        self._before = {}
        # By place, the fairness key that waits, and the one that was served meanwhile
        self._overtaken = Counter()

    def check(self, queues):
        """``queues`` are those of the worker that has just dispatched."""
        now = _look()
        before, self._before = self._before, now
        started = {pk: each for pk, each in now.items() if each.lease and each != before.get(pk)}
        for each in started.values():
            require(queues is None or each.queue in queues, f"A worker of {queues} took from {each.queue}")
            require(not self._is_paused(each), f"A message started although {self.paused} were paused")
        # What a limit holds, and a run that goes straight on, are outside the order.
        waiting = [each for pk, each in now.items() if self._waits(each) and each == before.get(pk)]
        # When a run goes on, the next message has the same row.
        waited = {pk for pk in started if pk in before and before[pk].position == now[pk].position}
        served = [started[pk] for pk in waited if not started[pk].keys]
        for first in served:
            passed = [each for each in waiting if each.place[:2] == first.place[:2]]
            require(all(each.priority <= first.priority for each in passed), "A lower priority went first")
        self._count_turns(waiting, served, started.values())

    def _count_turns(self, waiting, served, started):
        shares = {(each.place, each.fairness_key) for each in waiting}
        shares -= {(each.place, each.fairness_key) for each in started}
        self._overtaken = Counter({key: n for key, n in self._overtaken.items() if key[:2] in shares})
        for place, winner in {(each.place, each.fairness_key) for each in served}:
            self._overtaken.update((place, key, winner) for where, key in shares if where == place)
        for (_, key, winner), count in self._overtaken.items():
            require(count <= MAX_TURNS_AHEAD, f"{winner} had {count} turns while {key} had none")

    def _waits(self, message):
        return message.state == "queued" and not (message.keys or self.paused)

    def _is_paused(self, message):
        names = {("workflow", "actor"), ("queue", message.queue), *(("key", key) for key in message.keys)}
        return bool(names & self.paused)


def _look():
    seen = {}
    for pk, state, lease, lane, position, own, of_run, fairness_key in rows(_MESSAGES):
        own = read_settings(own)
        settings = own.over(read_settings(of_run))
        place = lane, settings.queue or "default", settings.priority or 0
        seen[pk] = Seen(state, lease, *place, fairness_key or "actor", own.flow_keys, position)
    return seen


def rows(statement):
    """Without the ORM, which would take a fifth of the simulation's time for the looks after each claim."""
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchall()
