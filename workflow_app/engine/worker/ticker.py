"""A worker's part in starting the schedules' runs. Every worker has one, and row locks pick among them."""

import heapq
import logging
import math
from collections.abc import Mapping
from typing import NamedTuple

from ...client import schedules
from ...client.definitions import Definition
from ...host import clock
from ...host.database import writing
from ...host.sql import SQL
from ...models import EngineTurn, WorkflowSchedule
from ...protocol.commands import StartRun
from ...protocol.names import schedule_key
from ...protocol.reports import Report
from ...protocol.values import printable
from ..queue import wakeups
from ..runs import holds, lifecycle
from ..store.transaction import Transaction, begin

logger = logging.getLogger("workflow_app")

# Seconds between looks for a new schedule, or for the end of a run that ticks wait for
POLL = 1.0
# Seconds before another try at a schedule that is locked
RETRY = 0.1
# A worker that has not looked for so many seconds was out, and has missed the ticks in between.
OUTAGE = 10.0
# Seconds before a schedule that a worker could not start is offered again
MIN_BACKOFF, MAX_BACKOFF = 1, 600
MAX_WAITING = 1000
BATCH_LENGTH = 100

SCHEDULES, TURNS = WorkflowSchedule._meta.db_table, EngineTurn._meta.db_table
_CHANGED = (
    "definition",
    "settled_until",
    "due",
    "waiting",
    "first_waiting",
    "last_at",
    "last_run_id",
    "dropped_at",
    "dropped_because",
)
# A waiting tick can start. Of declared schedules, only those that the worker's own code has count.
_UNBLOCKED = (
    "first_waiting IS NOT NULL AND NOT paused AND (name IN %s OR NOT is_declared) "
    f"AND NOT EXISTS (SELECT 1 FROM {TURNS} WHERE key = '{schedule_key('')}' || name) "
    "ORDER BY first_waiting"
)
# When the next schedule that was made at run time is due, and whether a waiting tick can start
_NEXT_DUE = (
    f"SELECT (SELECT due FROM {SCHEDULES} WHERE due IS NOT NULL ORDER BY due LIMIT 1), "
    f"(SELECT 1 FROM {SCHEDULES} WHERE {_UNBLOCKED} LIMIT 1)"
)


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
        self._queueing = [name for name, each in declared.items() if each.overlap == "queue"]
        # A heap of when to look at each declared schedule
        self._upcoming: list[tuple[float, str]] = []
        self._is_declared = False
        self._turned_at = self._awake_since = self._mended_at = -math.inf

    def next_due(self) -> float:
        """When there will be something to do, as far as is known now. It takes no lock."""
        if not self._is_declared:
            schedules.declare(self.declared)
            self._upcoming, self._is_declared = sorted((-math.inf, name) for name in self.declared), True
        [(due, is_unblocked)] = SQL().read(_NEXT_DUE, self._queueing)
        own = self._upcoming[0][0] if self._upcoming else math.inf
        return -math.inf if is_unblocked else min(own, math.inf if due is None else due)

    def turn(self) -> Ticked:
        """Deal with a batch of the schedules that are due. Nothing changes if it raises."""
        if abs(clock.now() - self._mended_at) > OUTAGE and clock.is_real():
            self._mend_those_ahead()
        due, now = self.next_due(), clock.now()
        if now - self._turned_at > OUTAGE:
            self._awake_since = now
        self._turned_at, self.next_turn = now, min(due, now + POLL)
        if due > now:
            return Ticked(0, [])
        own: list[str] = []
        while self._upcoming and self._upcoming[0][0] <= now and len(own) < BATCH_LENGTH:
            own.append(heapq.heappop(self._upcoming)[1])
        done: set[str] = set()
        try:
            with begin(waits=False) as transaction:
                rows = self._lock(transaction.sql, now, own)
                free = holds.lock_free_keys(transaction, [schedule_key(row.name) for row in rows])
                rows = [row for row in rows if schedule_key(row.name) in free]
                started = self._start_runs(transaction, rows)
            done = {row.name for row in rows}
            if started:
                wakeups.send_hint()
        finally:
            # Look again soon at a schedule that another worker had locked: that worker may yet die.
            for name in own:
                at = self.declared[name].ticks.after(now) if name in done else now + RETRY
                heapq.heappush(self._upcoming, (at, name))
        if not done:
            self.next_turn = now + RETRY
        if rest := set(own) - done:
            # A row that is not locked but gone, as after a flush, has to be made again.
            self._is_declared = WorkflowSchedule.objects.filter(name__in=rest).count() == len(rest)
        return Ticked(started, transaction.reports)

    def _mend_those_ahead(self) -> None:
        """A clock that was wrong has settled ticks that are still to come. Declared ones are seen in time."""
        self._mended_at = now = clock.now()
        ahead = WorkflowSchedule.objects.filter(settled_until__gt=now + clock.TOLERANCE, due__gt=now)
        if names := list(ahead.values_list("name", flat=True)):
            with writing():
                free = ahead.filter(name__in=names).select_for_update(skip_locked=True).values_list("name")
                ahead.filter(name__in=[name for (name,) in free]).update(due=now)

    def _lock(self, sql: SQL, now: float, own: list[str]) -> list[WorkflowSchedule]:
        searches = {"due <= %s ORDER BY due": now, _UNBLOCKED: self._queueing}
        locked: dict[str, WorkflowSchedule] = {}
        for where, value in (searches | {"name IN %s": own} if own else searches).items():
            clauses = f"WHERE {where} LIMIT {BATCH_LENGTH} FOR UPDATE SKIP LOCKED"
            locked |= {row.name: row for row in sql.select(WorkflowSchedule, clauses, value)}
        return list(locked.values())

    def _start_runs(self, transaction: Transaction, rows: list[WorkflowSchedule]) -> int:
        """Start what these locked schedules owe, and return how many runs that is."""
        now, starts = transaction.now, []
        taken = holds.taken_keys([schedule_key(row.name) for row in rows])
        for row in rows:
            try:
                starts += self._advance(row, now, is_busy=schedule_key(row.name) in taken)
            except Exception as error:
                # Most likely this worker lacks the workflow, and a newer one has it.
                logger.warning("Schedule %s cannot start its run here: %s", row.name, printable(error))
                late = (now - row.settled_until) / 100
                row.due = None if row.is_declared else now + min(max(late, MIN_BACKOFF), MAX_BACKOFF)
                row.first_waiting = None
        if starts:
            lifecycle.start(transaction, starts)
        transaction.sql.update(rows, _CHANGED)
        return len(starts)

    def _advance(self, row: WorkflowSchedule, now: float, *, is_busy: bool) -> list[StartRun]:
        """The row changes only once nothing can fail."""
        name = row.name
        definition = self.declared[name] if row.is_declared else Definition.load(name, row.definition)
        if row.paused:
            return []
        ticks, waiting, starts, cause = definition.ticks, list(row.waiting), [], ""
        newest, is_ahead = ticks.latest(now), row.settled_until > now + clock.TOLERANCE
        # A tick that a wrong clock has started early has had its run.
        if (
            newest > row.settled_until or (is_ahead and newest >= self._awake_since)
        ) and newest != row.last_at:
            limit = math.inf if definition.catch_up is None else definition.catch_up
            if newest < self._awake_since and now - newest > limit:
                cause = "late"
            elif is_busy and (definition.overlap == "skip" or len(waiting) >= MAX_WAITING):
                cause = "overlap"
            else:
                waiting.append(newest)
        if waiting and not (is_busy and definition.overlap == "queue"):
            starts.append(definition.start(waiting[0]))
            tick, row.last_run_id = waiting.pop(0), starts[0].run.run_id
            row.last_at = max(tick, row.last_at or tick)
        if is_ahead:
            logger.warning(
                "Schedule %s: a clock was %.0f s ahead, which is put right.", name, row.settled_until - now
            )
            row.settled_until = now
        schedules.drop_until(row, ticks, newest - 1e-3, "overtaken")
        if cause:
            schedules.drop(row, ticks, newest, newest, cause)
        schedules.settle(row, definition, newest)
        row.definition, row.waiting = definition.stored, waiting
        row.first_waiting = min(waiting, default=None)
        return starts
