"""Sorts due messages into lines, and gives the lines their turns."""

import hashlib
import math
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter

from ...host.sql import SQL, build
from ...models import EngineLine, EngineMessage, EngineRun
from ...protocol.settings import DEFAULT_QUEUE
from ..store import lines as queries
from ..store.formats import new_id
from ..store.transaction import Transaction

# More messages than this of one run and its children get a line of their own, beside their workflow's.
CROWD = 10
# The queue of the engine's own work. Every worker serves it, and no user can name it.
CLEAN_UP = ":"


class Line:
    """A line as one transaction sees it."""

    def __init__(self, row: EngineLine, position: float = math.inf) -> None:
        self.row = row
        # Among those read from the same place
        self.position = position
        # Messages that join it now, behind the stored ones
        self.arrivals: deque[EngineMessage] = deque()
        # Stored messages that are locked, the last that was, and whether there may be more
        self.front: deque[EngineMessage] = deque()
        self.last_read: EngineMessage | None = None
        self.has_more = bool(row.id)
        self.served = 0

    @property
    def keys(self) -> list[str]:
        return self.row.keys.split(",") if self.row.keys else []

    @property
    def is_empty(self) -> bool:
        return not (self.front or self.has_more or self.arrivals)

    def has_changed(self, holder: str, *, is_alone: bool) -> bool:
        """Whether its row must be written. A line that is alone has nobody to take turns with."""
        if self.arrivals or not self.row.id:
            return bool(self.arrivals)
        return self.is_empty or holder != self.row.held_by or (self.served > 0 and not is_alone)

    def take(self, count: int) -> list[EngineMessage]:
        """Up to so many of its next messages, as far as they are at hand."""
        source = self.front or self.arrivals
        taken = [source.popleft() for _ in range(min(count, len(source)))]
        self.served += len(taken)
        return taken


def queue_of(message: EngineMessage, run: EngineRun) -> str:
    if message.is_clean_up:
        return CLEAN_UP
    return message.settings.queue or run.settings.queue or DEFAULT_QUEUE


def sort(
    transaction: Transaction, messages: Sequence[EngineMessage], runs: Mapping[str, EngineRun]
) -> dict[str, Line]:
    """The lines that the messages belong in, by name, as if none were stored."""
    sizes = Counter([message.root for message in messages])
    lines: dict[tuple[object, ...], Line] = {}
    for message in sorted(messages, key=attrgetter("due", "id")):
        run, settings = runs[message.run], message.settings
        workflow = CLEAN_UP if message.is_clean_up else transaction.workflow_of(run)
        common = {
            "lane": message.lane,
            "queue": queue_of(message, run),
            "priority": (run.settings.priority if settings.priority is None else settings.priority) or 0,
            "fairness_key": run.fairness_key or workflow,
            "workflow": workflow,
            "keys": ",".join(settings.flow_keys),
        }
        identity = (*common.values(), message.root if sizes[message.root] > CROWD else "")
        if identity not in lines:
            name = hashlib.blake2b(repr(identity).encode(), digest_size=16).hexdigest()
            lines[identity] = Line(build(EngineLine, id="", name=name, since=new_id(), **common))
        lines[identity].arrivals.append(message)
    return {line.row.name: line for line in lines.values()}


def add_stored(lines: dict[str, Line], rows: Sequence[EngineLine], *, in_order: bool) -> None:
    for position, row in enumerate(rows):
        line = lines.setdefault(row.name, Line(row))
        if line.position == math.inf:
            line.row, line.has_more = row, True
            line.position = position if in_order else math.inf


def save(sql: SQL, moves: Collection[tuple[Line, str]]) -> list[EngineLine]:
    """Replace the rows of lines, each with the key that holds it from now on, and return the new rows.

    A line that is new, was served or has moved joins the next round at its place, but goes behind the other
    lines of its fairness key. So a key has one turn in a round, however many lines and messages it has.
    """
    if not moves:
        return []
    moves = sorted(moves, key=lambda move: (move[0].served, move[0].row.since))
    rows = [build(EngineLine, **{**vars(line.row), "id": new_id(), "held_by": key}) for line, key in moves]
    # First delete, then look: whoever adds a message after the look adds a row with it.
    queries.delete(sql, [row.name for row in rows])
    standings = queries.standings(sql, rows)
    # The turns of the rows that were just deleted count too.
    firsts: dict[tuple[object, ...], int] = {}
    lasts: dict[tuple[object, ...], int] = {}
    for (line, _), row, (_, first, last) in zip(moves, rows, standings, strict=True):
        old = [row.turn] if line.row.id and row.held_by == line.row.held_by else []
        place, share = _rivals(row), (*_rivals(row), row.fairness_key)
        if known := [turn for turn in (first, firsts.get(place), *old) if turn is not None]:
            firsts[place] = min(known)
        lasts[share] = max([last or 0, lasts.get(share, 0), *old])
    kept = []
    for (line, _), row, (has_messages, _, _) in zip(moves, rows, standings, strict=True):
        if not has_messages:
            continue
        if line.served or not line.row.id or row.held_by != line.row.held_by:
            share = (*_rivals(row), row.fairness_key)
            row.turn = lasts[share] = max(firsts.get(_rivals(row), 0), lasts[share]) + 1
            row.since = row.id
        kept.append(row)
    sql.insert(kept)
    return kept


def _rivals(row: EngineLine) -> tuple[object, ...]:
    return row.held_by, row.lane, row.queue, row.priority
