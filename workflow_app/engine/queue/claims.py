"""Leases the messages that start next, and leaves the others in their lines."""

import math
import os
import socket
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heapreplace

from ...conf import conf
from ...host.sql import SQL
from ...models import EngineLine, EngineMessage, EngineRun
from ...protocol.history import History
from ...protocol.reports import DeliveryReport, StepStarted
from ..store import lines as queries
from ..store import messages, runs
from ..store.formats import new_id
from ..store.histories import HistoryCache
from ..store.transaction import Transaction
from . import limits, lines, search
from .lines import Line
from .search import Found, Room

State, Lane = EngineMessage.State, EngineMessage.Lane

# Seconds for which a worker sorts a flood of messages before it starts any, so as to start the right ones
SORTING_PATIENCE = 0.5
# How many lines it looks at beyond its threads: as a rule, and after most that it saw were held back
SHORT_REACH, LONG_REACH = 1, 500

_LEASE = ("state", "due", "lease", "worker", "claimed_at")


@dataclass(slots=True, eq=False)
class Claim:
    """A leased message, with all that its delivery needs."""

    message: EngineMessage
    run: EngineRun
    history: History
    claimed_at: float
    # When its run took the thread, which it keeps from one delivery to the next
    turn_began: float
    # The keys under which its queue and its workflow are paused
    pause_keys: tuple[str, str]
    # Whether it may still wait for a worker with newer code
    can_be_handed_back: bool = False
    # The reports of that turn so far. They wait a moment, so that a short run's records are written at once.
    unrecorded: list[DeliveryReport | StepStarted] = field(default_factory=list)
    # Under a rate: the seconds that it has to begin its step, and when it did
    margin: float = 0
    began_at: float | None = None

    @property
    def is_suspect(self) -> bool:
        return self.message.lane == Lane.SUSPECTS


def note_margins(transaction: Transaction, claims: Iterable[Claim]) -> None:
    """Only a workflow of this project can be slow to reach its step."""
    margins = transaction.margins
    for claim in claims if margins else ():
        if claim.message.kind == EngineMessage.Kind.DELIVERY and claim.run.path:
            keys = margins.keys() & claim.message.settings.flow_keys
            claim.margin = min((margins[key] for key in keys), default=0)


class Claimer:
    def __init__(self, worker_id: str) -> None:
        self._worker_id = worker_id
        self._process = f"{socket.gethostname()[:50]}:{os.getpid()}"
        self._behind_since: float | None = None
        self._reach = SHORT_REACH
        # The line that the last claim left waiting, if it found no other and the line has at most one key
        self._only_line: EngineLine | None = None

    @property
    def is_behind(self) -> bool:
        """Whether its last claim left messages that it should see to at once."""
        return self._behind_since is not None or self._reach == LONG_REACH

    @property
    def only_key(self) -> str:
        """The key that must be locked for ``lease_more``, or nothing."""
        return self._only_line.keys if self._only_line else ""

    def lease(
        self, transaction: Transaction, room: Room, new: list[EngineMessage], freed: set[str]
    ) -> list[EngineMessage]:
        """Lease as many messages as there is room for: in this worker, and under their keys.

        ``new`` are not in the table yet. ``freed`` are the keys whose slots have just come free.
        """
        found = search.find(transaction, room, new, freed, reach=self._reach)
        waiting = found.lines.values()
        gates = limits.open_gates(transaction, found.keys_to_lock)
        for line in waiting if gates else ():
            for message in line.arrivals:
                limits.configure(gates, message)
        if gates:
            limits.share(gates, room.serves)

        admission = Admission(transaction.sql, room, gates)
        search.read_joined_lines(transaction.sql, found)
        if not self._sorts_first(found, transaction.now):
            admission.take_turns(found.contenders)

        self._write_messages(transaction, admission.admitted, waiting, new)
        holders = [(line, admission.holder(line)) for line in waiting]
        moves = [(line, key) for line, key in holders if line.has_changed(key, is_alone=len(waiting) == 1)]
        limits.close_gates(transaction, gates, lines.save(transaction.sql, moves))
        # Many lines that have just been held back may hide one behind them that could start.
        turned_away = sum(bool(key and line.row.id and not line.row.held_by) for line, key in moves)
        self._reach = LONG_REACH if turned_away > max(len(admission.admitted), 1) else SHORT_REACH
        for line in waiting:
            is_alone = len(waiting) == 1 and room.scope is None and room.serves(line.row.queue)
            is_plain = line.row.lane == Lane.STEPS and len(line.keys) <= 1 and not line.is_empty
            self._only_line = line.row if is_alone and is_plain else None
        return admission.admitted

    def lease_more(self, sql: SQL, room: Room, now: float, after: str) -> list[EngineMessage]:
        """Go on with the only line, in one statement of PostgreSQL. It takes none once anything else waits
        for this worker or for the line's key, or while the message ``after`` exists."""
        if not ((line := self._only_line) and room.queues):
            return []
        lease = (now + conf.LEASE, new_id(self._worker_id)[:-8], self._process, now)
        paused = list(limits.pause_keys(line.queue, line.workflow))
        free, queues = room.capacity.get(Lane.STEPS, 0), [*room.queues, lines.CLEAN_UP]
        leased = queries.lease_front(sql, line, free, lease, now, paused, queues, after)
        self._only_line = line if leased else None
        return leased

    def _sorts_first(self, found: Found, now: float) -> bool:
        if not found.is_behind:
            self._behind_since = None
        elif self._behind_since is None:
            self._behind_since = now
        return self._behind_since is not None and now - self._behind_since < SORTING_PATIENCE

    def _write_messages(
        self,
        transaction: Transaction,
        leased: list[EngineMessage],
        waiting: Collection[Line],
        new: Sequence[EngineMessage],
    ) -> None:
        now, expiry = transaction.now, transaction.now + conf.LEASE
        for message in leased:
            message.state, message.due, message.lease = State.LEASED, expiry, new_id(self._worker_id)
            message.worker, message.claimed_at = self._process, now
        queued = []
        for line in waiting:
            for message in line.arrivals:
                message.state, message.line = State.QUEUED, line.row.name
                queued.append(message)
        sql, new_ids = transaction.sql, {message.id for message in new}
        sql.insert(new)
        sql.update([each for each in queued if each.id not in new_ids], ("state", "line"))
        sql.update([each for each in leased if each.id not in new_ids], _LEASE)


def to_claims(transaction: Transaction, messages: list[EngineMessage], cache: HistoryCache) -> list[Claim]:
    if not messages:
        return []
    missing = {message.run for message in messages} - transaction.runs.keys()
    unlocked = runs.read_later(transaction.sql, missing)
    histories = cache.read(transaction.sql, [(message.run, message.position) for message in messages])
    transaction.sql.send()
    known, now, claims = {**transaction.runs, **{run.id: run for run in unlocked}}, transaction.now, []
    for message, history in zip(messages, histories, strict=True):
        run = known[message.run]
        keys = limits.pause_keys(lines.queue_of(message, run), transaction.workflow_of(run))
        claims.append(Claim(message, run, history, now, now, keys))
    note_margins(transaction, claims)
    return claims


class Admission:
    """It spends the worker's threads and the keys' room in memory. ``claims`` writes the result."""

    def __init__(self, sql: SQL, room: Room, gates: Mapping[str, limits.Gate]) -> None:
        self.admitted: list[EngineMessage] = []
        self._sql = sql
        self._room = room
        self._gates = gates
        self._free = Counter(room.capacity)
        self._served: Counter[str] = Counter()

    def take_turns(self, lines: Collection[Line]) -> None:
        # A rank only rises, so an entry that is out of date can wait until it comes to the top.
        heap = sorted((self._rank(line), n, line) for n, line in enumerate(lines) if not line.is_empty)
        while heap:
            rank, number, line = heap[0]
            if line.is_empty:
                heappop(heap)
            elif rank != self._rank(line):
                heapreplace(heap, (self._rank(line), number, line))
            elif (allowance := self._allowance(line)) <= 0:
                if gate := self._to_keep(line):
                    gate.reserve(line.row, gate.now)
                else:
                    heappop(heap)
            elif line.has_more and not line.front:
                self._read_fronts(line, [x for *_, x in heap if not x.is_empty and self._allowance(x) > 0])
            else:
                # A line that is alone has nobody to take turns with.
                self._admit(line, allowance if len(heap) == 1 else 1)

    def holder(self, line: Line) -> str:
        """The key that the line waits for from now on. It keeps its place for as long as it can."""
        current, full = line.row.held_by, self._full_gates(line)
        for gate in self._keeping(line):
            goes_on = not line.is_empty and all(map(gate.can_wait_for, full))
            until = max(each.opens_at for each in (gate, *full)) + 2 * conf.LEASE
            gate.reserve(line.row, until if goes_on else None)
        names = [gate.key.key for gate in full]
        if names and current not in names:
            return names[0]
        return current if names or (current in line.keys and current in self._gates) else ""

    def _to_keep(self, line: Line) -> limits.Gate | None:
        """The key at which the line's turn has come, while another of its keys is full.

        It keeps that slot, or steps that need one key alone could keep it from ever having all.
        """
        gate = (
            self._gates.get(line.row.held_by)
            if len(line.keys) > 1 and line.row.held_by in line.keys
            else None
        )
        if not gate or line.served or gate in self._keeping(line) or gate.room_for(line.row) <= 0:
            return None
        full = self._full_gates(line)
        return (
            gate if full and self._room.serves(line.row.queue) and all(map(gate.can_wait_for, full)) else None
        )

    def _keeping(self, line: Line) -> list[limits.Gate]:
        return [gate for gate in self._gates_of(line) if line.row.name in (gate.key.reserved or ())]

    def _rooms(self, line: Line) -> dict[limits.Gate, float]:
        """A line that keeps a slot may take one that another keeps, or the two could wait for each other."""
        is_keeping = bool(self._keeping(line))
        return {gate: gate.room if is_keeping else gate.room_for(line.row) for gate in self._gates_of(line)}

    def _full_gates(self, line: Line) -> list[limits.Gate]:
        return [gate for gate, room in self._rooms(line).items() if room <= 0]

    def _rank(self, line: Line) -> tuple[float, int, int, float, str]:
        """The lowest goes next. The turns that this transaction has given are not in the rows yet."""
        row = line.row
        return -row.priority, self._served[row.fairness_key], line.served, line.position, row.since

    def _allowance(self, line: Line) -> float:
        """How many more of its messages may start now."""
        # A key without a gate was pruned this instant, and will be made again by the next batch.
        if not self._room.serves(line.row.queue) or not all(key in self._gates for key in line.keys):
            return 0
        threads = [self._free[lane] for lane in _lanes(line)]
        return min(*threads, *self._rooms(line).values(), math.inf)

    def _admit(self, line: Line, allowance: float) -> None:
        messages = line.take(int(allowance))
        for gate in self._gates_of(line):
            gate.admit(len(messages))
            gate.reserve(line.row, None)
        for lane in _lanes(line):
            self._free[lane] -= len(messages)
        self._served[line.row.fairness_key] += len(messages)
        self.admitted += messages

    def _read_fronts(self, first: Line, movable: Sequence[Line]) -> None:
        """Lock the likely share of each line that may get a turn, in one round trip."""
        free = self._free[first.row.lane]
        rivals = sorted((line for line in movable if line.row.lane == first.row.lane), key=self._rank)[:free]
        equals = sum(line.row.priority == first.row.priority for line in rivals)
        reads = []
        for line in rivals:
            if line.has_more and not line.front:
                share = math.ceil(free / equals) if line.row.priority == first.row.priority else 1
                # A line that is alone is left as it is until it is seen to be empty, which takes one more.
                count = int(min(share, self._allowance(line))) + (len(rivals) == 1)
                found = messages.lock_front(self._sql, line.row.name, line.last_read, self._room.scope, count)
                reads.append((line, count, found))
        self._sql.send()
        for line, count, found in reads:
            line.front += found
            line.has_more, line.last_read = len(found) == count, found[-1] if found else None
            for message in found if self._gates else ():
                limits.configure(self._gates, message)

    def _gates_of(self, line: Line) -> list[limits.Gate]:
        names = (*limits.pause_keys(line.row.queue, line.row.workflow), *line.keys) if self._gates else ()
        return [self._gates[name] for name in names if name in self._gates]


def _lanes(line: Line) -> list[str]:
    """A suspect takes a step's thread too."""
    return [Lane.SUSPECTS, Lane.STEPS] if line.row.lane == Lane.SUSPECTS else [line.row.lane]
