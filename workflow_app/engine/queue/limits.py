"""Flow control: how many messages a key lets start, and when the lines that it holds back can move."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from ...conf import conf
from ...exceptions import BrokerError
from ...host import clock
from ...host.sql import build
from ...models import EngineBacklog, EngineKey, EngineLine, EngineMessage
from ...models.engine import served_queues
from ...protocol.commands import PinLimits, SetPaused
from ...protocol.names import queue_key, workflow_key
from ..store import lines as queries
from ..store import messages
from ..store.formats import new_id
from ..store.transaction import Transaction

_FIELDS = ("parallelism", "rate", "period", "configured_at", "starts", "last_start", "reserved")

# Seconds for which a key keeps a slot free for another worker's queue, and between two such times
KEEP_FOR, KEEP_EVERY = 0.25, 2.0
TOUCH_EVERY = 1.0
# Above this rate, starts that are within such a part of the period count as one group, at its last moment.
GROUPS = 40
# A step begins a moment after its claim. That counts as a part of the period, and as at most so many seconds.
LAG, MAX_LAG = 0.04, 0.25
# Seconds for which a slot may stand idle, while the line that keeps it waits for a rate
MAX_IDLE = 5.0


class Gate:
    """One key, locked for this transaction."""

    def __init__(self, key: EngineKey, running: int, now: float) -> None:
        self.key = key
        self.running = running
        self.now = now
        self.backlogs: dict[tuple[str, str], EngineBacklog] = {}
        # The backlog for which one slot stays free
        self.kept_for: EngineBacklog | None = None
        self._loaded = self._values()
        if key.last_start > now + MAX_LAG + clock.TOLERANCE:  # a clock was wrong
            key.starts = [[min(first, now), min(last, now), n] for first, last, n in key.starts or ()]
            key.last_start = now

    @property
    def has_changed(self) -> bool:
        return self._values() != self._loaded

    @property
    def room(self) -> float:
        """How many more messages may start now."""
        return 0 if self.key.is_paused else min(self._free_slots, self._free_starts) - bool(self.kept_for)

    def has_room(self, *, has_slot: bool) -> bool:
        free = min(self._free_slots + has_slot, self._free_starts)
        return not self.key.is_paused and free > len(self.key.reserved or ())

    def room_for(self, line: EngineLine) -> float:
        """Without the slots that other lines keep, unless those have a lower priority."""
        kept = self.key.reserved or {}
        others = [name for name, (level, _) in kept.items() if name != line.name and level >= line.priority]
        return self.room - len(others)

    def can_wait_for(self, other: "Gate") -> bool:
        """Whether a line may keep a slot of this key while it waits for the other."""
        return not other.key.is_paused and bool(self.key.limits[1] or other.opens_at <= self.now + MAX_IDLE)

    def reserve(self, line: EngineLine, until: float | None) -> None:
        """Without ``until``, the line gives its slot up."""
        others = {name: kept for name, kept in (self.key.reserved or {}).items() if name != line.name}
        self.key.reserved = {**others, line.name: [line.priority, until]} if until else others or None

    @property
    def opens_at(self) -> float:
        """When its rate next lets one start."""
        _, rate, period = self.key.limits
        recent = self.key.recent_starts(self.now)
        excess = sum(group[2] for group in recent) - rate
        for _, last, count in recent if rate and excess >= 0 else ():
            if (excess := excess - count) < 0:
                return float(last + period)
        return self.now

    def keep_for_others(self, serves: Callable[[str], bool], served: Callable[[], set[str]]) -> None:
        """``serves`` is about this worker, and ``served`` gives the queues of all."""
        backlogs = sorted(self.backlogs.values(), key=lambda backlog: (backlog.kept_at, backlog.id))
        others = [backlog for backlog in backlogs if not serves(backlog.queue)]
        if not others or self.room <= 0:
            return
        if self.now < backlogs[-1].kept_at + KEEP_FOR:
            self.kept_for = None if serves(backlogs[-1].queue) else backlogs[-1]
        elif self.now >= others[-1].kept_at + KEEP_EVERY:
            self.kept_for = next((each for each in others if each.queue in served()), None)
            if self.kept_for:
                self.kept_for.kept_at = self.now

    @property
    def margin(self) -> float:
        """Seconds after its claim at which its rate counts a start."""
        _, rate, period = self.key.limits
        return min(period * LAG, MAX_LAG) if rate and clock.is_real() else 0

    def admit(self, count: int = 1) -> None:
        self.running += count
        self._count_starts(count, self.now)

    def move_start(self, old: float, new: float) -> None:
        """Count a start that was admitted at ``old`` as if it had been at ``new``."""
        counted, groups = old + self.margin, [[*group] for group in self.key.recent_starts(self.now)]
        own = next((group for group in groups if group[1] >= counted), None)
        if own and counted + self.key.limits[2] > self.now:
            own[2] -= 1
            self.key.starts = [group for group in groups if group[2]]
        self._count_starts(1, new)

    def _count_starts(self, count: int, moment: float) -> None:
        _, rate, period = self.key.limits
        if rate and count:
            groups, at = self.key.recent_starts(self.now), max(moment + self.margin, self.key.last_start)
            is_near = groups and at - groups[-1][0] <= (period / GROUPS if rate > GROUPS else 0)
            first, _, earlier = groups.pop() if is_near else (at, at, 0)
            self.key.starts, self.key.last_start = [*groups, [first, at, earlier + count]], at

    def wake_time(self, backlog: EngineBacklog) -> float | None:
        if self.key.is_paused:
            return None
        if self._free_slots <= 0:
            # Whoever frees a slot moves the backlog. This is for a slot that frees unseen.
            last = backlog.wake_at
            return last if last and last > self.now else self.now + conf.LEASE
        if self._free_starts <= 0:
            return self.opens_at
        if self.room > 0 and self.room <= len(self.key.reserved or ()):
            # The line that keeps the slot wakes the backlog if it gives that up, unless it has gone.
            return self.now + conf.LEASE / 6
        if self.kept_for and self.kept_for is not backlog and self.room <= 0:
            return self.kept_for.kept_at + KEEP_FOR
        return self.now

    @property
    def _free_slots(self) -> float:
        parallelism, _, _ = self.key.limits
        return parallelism - self.running if parallelism else math.inf

    @property
    def _free_starts(self) -> float:
        _, rate, _ = self.key.limits
        return rate - sum(group[2] for group in self.key.recent_starts(self.now)) if rate else math.inf

    def _values(self) -> list[object]:
        return [getattr(self.key, name) for name in _FIELDS]


@lru_cache(maxsize=1024)
def pause_keys(queue: str, workflow: str) -> tuple[str, str]:
    """The keys that hold a line back while its queue or its workflow is paused."""
    return queue_key(queue), workflow_key(workflow)


def open_gates(transaction: Transaction, names: Collection[str]) -> dict[str, Gate]:
    """Lock keys, and only then count leases, or two workers could spend one slot.

    Call it once in a transaction: only keys that are locked together are locked in order.
    """
    if not names:
        return {}
    sql, ordered = transaction.sql, sorted(names)
    sql.insert([build(EngineKey, key=name) for name in ordered], if_absent=True)
    keys, backlogs = queries.lock_keys(sql, ordered), queries.backlogs_of(sql, ordered)
    running = messages.count_leased(sql)
    transaction.now = clock.now()  # a start must not be dated before the wait for the locks was over
    gates = {key.key: Gate(key, running[key.key], transaction.now) for key in keys}
    for key in [each for each in keys if each.reserved]:
        waiting = EngineMessage.objects.filter(state=EngineMessage.State.QUEUED)
        kept = ((name, each) for name, each in key.reserved.items() if each[1] > transaction.now)
        key.reserved = {name: each for name, each in kept if waiting.filter(line=name).exists()} or None
    for backlog in backlogs:
        if backlog.key in gates:
            gates[backlog.key].backlogs[backlog.lane, backlog.queue] = backlog
    return gates


def configure(gates: Mapping[str, Gate], message: EngineMessage) -> None:
    """The latest message sets a key's limits, for the backlog too."""
    for limits in message.settings.flow_controls:
        key = gates[limits.key].key if limits.key in gates else None
        if not key or message.created_at < key.configured_at:
            continue
        is_same = (key.parallelism, key.rate, key.period) == (limits.parallelism, limits.rate, limits.period)
        # An unchanged key is written only now and then, to show that it is in use.
        if not is_same or message.created_at >= key.configured_at + TOUCH_EVERY:
            key.parallelism, key.rate, key.period = limits.parallelism, limits.rate, limits.period
            key.configured_at = message.created_at


def exchange(held: Collection[Gate], wanted: Sequence[Gate]) -> bool:
    """Have a lease start again under these keys, if all have room. It keeps the slots that it has.

    The slots that it gives up count as taken, since this commit may still fail.
    """
    if not all(gate.has_room(has_slot=gate in held) for gate in wanted):
        return False
    for gate in wanted:
        gate.running -= gate in held
        gate.admit()
    return True


def share(gates: Mapping[str, Gate], serves: Callable[[str], bool]) -> None:
    """Whoever frees a slot fills it. So it must leave one now and then to queues that it does not serve."""
    served = cache(served_queues)
    for gate in gates.values():
        gate.keep_for_others(serves, served)


def close_gates(
    transaction: Transaction, gates: Mapping[str, Gate], lines: Sequence[EngineLine] = ()
) -> None:
    """Write the keys, and when their backlogs can move. ``lines`` are known to have messages."""
    sql, new, changed, maybe_empty = transaction.sql, [], [], []
    held = {(line.held_by, line.lane, line.queue) for line in lines if line.held_by}
    for name, lane, queue in held:
        if (lane, queue) not in gates[name].backlogs:
            backlog = build(EngineBacklog, id=new_id(), key=name, lane=lane, queue=queue)
            backlog.wake_at = gates[name].wake_time(backlog)
            new.append(backlog)
    for name, gate in gates.items():
        if margin := gate.margin:
            transaction.margins[name] = margin
        for (lane, queue), backlog in gate.backlogs.items():
            if (name, lane, queue) not in held:
                maybe_empty.append(backlog.id)
            if (wake_at := gate.wake_time(backlog)) != backlog.wake_at or backlog is gate.kept_for:
                backlog.wake_at = wake_at
                changed.append(backlog)
    emptied = queries.emptied(sql, maybe_empty)
    queries.delete_backlogs(sql, emptied)
    sql.insert(new)
    sql.update([backlog for backlog in changed if backlog.id not in emptied], ("wake_at", "kept_at"))
    sql.update([gate.key for gate in gates.values() if gate.has_changed], _FIELDS)


def pause(transaction: Transaction, command: SetPaused) -> None:
    _change_key(transaction, command.key, is_paused=command.is_paused)


def pin(transaction: Transaction, command: PinLimits) -> None:
    given = command.given or dict.fromkeys(("parallelism", "rate", "period"))
    _change_key(transaction, command.key, **{f"pinned_{name}": limit for name, limit in given.items()})


def _change_key(transaction: Transaction, key: str, **fields: Any) -> None:
    gates = open_gates(transaction, [key])
    if key not in gates:
        raise BrokerError(f"The key {key} was being pruned. Try again.", 409)
    vars(gates[key].key).update(fields)
    EngineKey.objects.filter(key=key).update(**fields)
    close_gates(transaction, gates)
    transaction.has_work = True
