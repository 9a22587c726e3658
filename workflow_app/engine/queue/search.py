"""Finds what a worker could start: messages that have come due, and the lines whose turn it is."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from django.db.models import Exists, OuterRef, Q

from ...host.sql import SQL
from ...models import EngineBacklog, EngineKey, EngineLine, EngineMessage, EngineRun
from ..store import lines as queries
from ..store import messages, runs
from ..store.lines import Place
from ..store.messages import Scope
from ..store.transaction import Transaction
from . import lines
from .limits import pause_keys
from .lines import CLEAN_UP, Line

Lane = EngineMessage.Lane

# How many more deliveries each lane can take
Capacity = Mapping[str, int]

_LANES = (Lane.STEPS, Lane.CALLS, Lane.SUSPECTS)
# How many of the newest messages are sorted along with a full batch of the oldest
_NEWEST = 50


@dataclass(frozen=True)
class Room:
    """What a worker can take."""

    capacity: Capacity
    # None is all
    queues: Sequence[str] | None
    scope: Scope

    def serves(self, queue: str) -> bool:
        return self.queues is None or queue in self.queues or queue == CLEAN_UP

    @property
    def places(self) -> list[Place]:
        lanes = [lane for lane, free in self.capacity.items() if free > 0]
        queues: Sequence[str | None] = self.queues or [None]
        places = [Place(lane, queue) for lane in lanes for queue in queues]
        return [*places, Place(Lane.CALLS, CLEAN_UP)] if self.queues and Lane.CALLS in lanes else places


@dataclass
class Found:
    lines: dict[str, Line] = field(default_factory=dict)
    # The keys whose backlog may be able to move
    keys: set[str] = field(default_factory=set)
    # The keys that stand for paused queues and workflows
    paused: set[str] = field(default_factory=set)
    # By lane: lines below this priority must wait, since not all above them have been read
    floors: dict[str, int] = field(default_factory=dict)
    # Whether so much has come due at once that some of it is still unsorted
    is_behind: bool = False

    @property
    def contenders(self) -> list[Line]:
        rows = ((line, line.row) for line in self.lines.values())
        return [line for line, row in rows if row.priority >= self.floors.get(row.lane, row.priority)]

    @property
    def keys_to_lock(self) -> set[str]:
        keys = set(self.keys)
        for line in self.lines.values():
            keys.update(line.keys, self.paused.intersection(pause_keys(line.row.queue, line.row.workflow)))
        return keys


def next_due(sql: SQL, room: Room) -> float | None:
    if not room.places:
        return None
    outlook = queries.outlook(sql, _LANES, room.places, room.scope)
    return 0.0 if outlook.waiting else min([*outlook.due.values(), *outlook.wake_at.values()], default=None)


def has_work(room: Room, now: float) -> bool:
    """Whether anything is due, in flight, or held back by a limit. What is paused does not count."""
    state, messages = EngineMessage.State, EngineMessage.objects.all()
    waiting = EngineLine.objects.exclude(held_by__in=EngineKey.objects.filter(is_paused=True).values("key"))
    if room.queues is not None:
        waiting = waiting.filter(queue__in=[*room.queues, CLEAN_UP])
    if room.scope is not None:
        messages = messages.filter(root__in=room.scope)
    busy = messages.filter(Q(state=state.READY, due__lte=now) | Q(state=state.LEASED))
    waiting = waiting.filter(Exists(messages.filter(state=state.QUEUED, line=OuterRef("name"))))
    # One statement, or a message could slip from one state to another between two.
    return bool(busy.values("id").union(waiting.values("id"), all=True)[:1])


def find(
    transaction: Transaction, room: Room, new: list[EngineMessage], freed: set[str], *, reach: int
) -> Found:
    """The lines of the ``new`` messages, those behind the ``freed`` keys, and the first of the queue.

    It looks at ``reach`` lines more than there are threads.
    """
    sql, found = transaction.sql, Found(keys=set(freed))
    paused = queries.paused(sql) if room.places or new else []
    keys = freed.union(*(message.settings.flow_keys for message in new))
    backlogs = queries.backlogs_of(sql, keys if room.places else ())
    due: list[EngineMessage] = []
    fronts: list[list[EngineLine]] = []
    if room.places:
        due, fronts, woken = _look(transaction, room, found, reach)
        backlogs = backlogs + woken
    sql.send()
    found.paused = {key.key for key in paused}
    found.keys.update(backlog.key for backlog in backlogs)

    for place in {Place(each.lane, each.queue, each.key) for each in backlogs if room.serves(each.queue)}:
        if (free := room.capacity.get(place.lane, 0)) > 0:
            fronts.append(queries.first(sql, place, room.scope, free + reach))
    found.lines = lines.sort(transaction, new + due, _runs_of(transaction, due))
    for rows in fronts:
        lines.add_stored(found.lines, rows, in_order=True)
    return found


def read_joined_lines(sql: SQL, found: Found) -> None:
    """Read the rows of the lines that messages join, since those may be waiting already."""
    rows = queries.named(
        sql, [name for name, line in found.lines.items() if line.arrivals and not line.row.id]
    )
    sql.send()
    lines.add_stored(found.lines, rows, in_order=False)


def _look(
    transaction: Transaction, room: Room, found: Found, reach: int
) -> tuple[list[EngineMessage], list[list[EngineLine]], list[EngineBacklog]]:
    sql, now, scope = transaction.sql, transaction.now, room.scope
    outlook = queries.outlook(sql, _LANES, room.places, scope)
    dues = {lane: messages.lock_due(sql, lane, now, scope) for lane, at in outlook.due.items() if at <= now}
    fronts = [
        queries.first(sql, place, scope, room.capacity[place.lane] + reach) for place in outlook.waiting
    ]
    woken = [
        queries.woken(sql, place, now, scope, room.capacity[place.lane])
        for place, at in outlook.wake_at.items()
        if at <= now
    ]
    sql.send()
    for place, rows in zip(outlook.waiting, fronts, strict=True):
        if len(rows) == room.capacity[place.lane] + reach:
            found.floors[place.lane] = max(rows[-1].priority, found.floors.get(place.lane, rows[-1].priority))
    # What comes after a flood need not wait until all of that is sorted.
    flooded = [lane for lane, batch in dues.items() if len(batch) == messages.BATCH_LENGTH]
    newest = [messages.lock_newest_due(sql, lane, now, scope, _NEWEST) for lane in flooded]
    sql.send()
    found.is_behind = bool(flooded)
    due = {message.id: message for batch in [*dues.values(), *newest] for message in batch}
    return list(due.values()), fronts, [backlog for some in woken for backlog in some]


def _runs_of(transaction: Transaction, due: Collection[EngineMessage]) -> dict[str, EngineRun]:
    unlocked = runs.read_routes(transaction.sql, {message.run for message in due} - transaction.runs.keys())
    transaction.sql.send()
    return {**transaction.runs, **{run.id: run for run in unlocked}}
