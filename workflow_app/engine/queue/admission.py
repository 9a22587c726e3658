"""Which of the messages that a worker has found start now: by priority, in turns, and within all limits."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from ...host.sql import SQL
from ...models import EngineMessage
from ..store import messages
from . import limits
from .lines import Line
from .search import Room

State, Lane = EngineMessage.State, EngineMessage.Lane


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
        while movable := [line for line in lines if not line.is_empty and self._allowance(line) > 0]:
            line = min(movable, key=self._rank)
            if line.has_more and not line.front:
                self._read_fronts(line, movable)
            else:
                # A line that is alone has nobody to take turns with.
                self._admit(line, self._allowance(line) if len(movable) == 1 else 1)
            lines = movable

    def holder(self, line: Line) -> str:
        """The key that the line waits for from now on. It keeps its place for as long as it can."""
        current = line.row.held_by
        full = [gate.key.key for gate in self._gates_of(line) if gate.room <= 0]
        if full and current not in full:
            return full[0]
        return current if full or (current in line.keys and current in self._gates) else ""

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
        return min(*threads, *(gate.room for gate in self._gates_of(line)), math.inf)

    def _admit(self, line: Line, allowance: float) -> None:
        messages = line.take(int(allowance))
        for gate in self._gates_of(line):
            gate.admit(len(messages))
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
