"""A worker's part in starting the schedules' runs. Every worker has one, and row locks pick among them."""

import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

from ...host import clock
from ...host.sql import SQL
from ...models import WorkflowSchedule
from ...reporting.reports import Report
from ...scheduling import rows
from ...scheduling.definitions import Definition
from ..queue import wakeups
from ..runs.schedules import tick
from ..store import schedules as queries
from ..store.transaction import begin

# Seconds between looks for a new schedule, or for the end of a run that ticks wait for
POLL = 1.0
# Seconds before another try at a schedule that is locked
RETRY = 0.1
# A worker that has not looked for so many seconds was out, and has missed the ticks in between.
OUTAGE = 10.0


class Ticked(NamedTuple):
    started: int
    # Recorded, and to be announced
    reports: list[Report]


class Ticker:
    """It has no thread and never sleeps, so it runs on a virtual clock as well as in a worker.

    It ticks the declared schedules as its own code has them. So during a deploy each worker keeps to its
    version, and a schedule ends with the last worker that declares it.
    """

    def __init__(self, declared: Mapping[str, Definition]) -> None:
        self.declared = declared
        # When ``turn`` should next be called
        self.next_turn = -math.inf
        # Whether the last turn may have left ticks that are due
        self.is_behind = True
        self._queueing = [name for name, each in declared.items() if each.overlap == "queue"]
        # A heap of when to look at each declared schedule
        self._upcoming: list[tuple[float, str]] = []
        self._is_declared = False
        self._turned_at = self._awake_since = -math.inf

    def next_due(self) -> float:
        """When there will be something to do, as far as is known now. It takes no lock."""
        if not self._is_declared:
            rows.declare(self.declared)
            self._upcoming, self._is_declared = sorted((-math.inf, name) for name in self.declared), True
        due, is_unblocked = queries.next_due(SQL(), self._queueing)
        own = self._upcoming[0][0] if self._upcoming else math.inf
        return -math.inf if is_unblocked else min(own, math.inf if due is None else due)

    def turn(self) -> Ticked:
        """Deal with a batch of the schedules that are due. Nothing changes if it raises."""
        due, now = self.next_due(), clock.now()
        if now - self._turned_at > OUTAGE:
            self._awake_since = now
        self._turned_at, self.next_turn, self.is_behind = now, min(due, now + POLL), due <= now
        return self._tick(now) if self.is_behind else Ticked(0, [])

    def _tick(self, now: float) -> Ticked:
        own: list[str] = []
        while self._upcoming and self._upcoming[0][0] <= now and len(own) < queries.BATCH_LENGTH:
            own.append(heapq.heappop(self._upcoming)[1])
        done: set[str] = set()
        try:
            with begin(waits=False) as transaction:
                sql = transaction.sql
                found = queries.lock_due(sql, now) + queries.lock_unblocked(sql, self._queueing)
                locked = {row.name: row for row in found + (queries.lock_named(sql, own) if own else [])}
                started = tick(transaction, list(locked.values()), self.declared, self._awake_since)
            done = set(locked)
            if started:
                wakeups.send_hint()
        finally:
            # Whoever holds the lock of one that is not done may yet die.
            for name in own:
                at = self.declared[name].ticks.after(now) if name in done else now + RETRY
                heapq.heappush(self._upcoming, (at, name))
        if not done:
            self.next_turn, self.is_behind = now + RETRY, False
        if rest := set(own) - done:
            # A row that is not locked but gone, as after a flush, has to be made again.
            self._is_declared = WorkflowSchedule.objects.filter(name__in=rest).count() == len(rest)
        return Ticked(started, transaction.reports)
