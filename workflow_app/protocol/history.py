"""A run's history: the entries as they travel, and the steps that they record."""

import threading
from base64 import b64encode
from binascii import a2b_base64
from collections import OrderedDict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from ..exceptions import ProtocolError
from . import values

# Call types
STEP = "step"
STEP_CONFIG = "stepConfig"
TO_CALLBACK = "toCallback"
FROM_CALLBACK = "fromCallback"
# Of the first entry of each generation but the first
CONTINUED = "continued"
# The engine's own: the run is canceled or has timed out, and has sagas to undo
CANCEL = "cancel"

# Step kinds
RUN = "Run"
SLEEP_FOR = "SleepFor"
SLEEP_UNTIL = "SleepUntil"
CALL = "Call"
WAIT = "Wait"
NOTIFY = "Notify"
CREATE_WEBHOOK = "CreateWebhook"
WAIT_FOR_WEBHOOK = "WaitForWebhook"
INVOKE = "Invoke"
# Only on the engine
MAP = "Map"
CONTINUE = "Continue"

SLEEPS = (SLEEP_FOR, SLEEP_UNTIL)
EVENT_WAITS = (WAIT, WAIT_FOR_WEBHOOK)
WAITS = (*EVENT_WAITS, CALL, INVOKE, MAP)

# A smaller group is replayed in less time than the rest of a delivery takes.
LARGE_GROUP = 50

_ENTRY_OVERHEAD = len('{"messageId":"","body":"","callType":""},')


def to_base64(data: bytes) -> str:
    return b64encode(data).decode()


def from_base64(text: str) -> bytes:
    try:
        return a2b_base64(text)
    except (TypeError, ValueError) as error:
        raise ProtocolError(f"A body is not base64: {error}.") from None


class Entry(NamedTuple):
    message_id: str
    body: str  # base64
    call_type: str

    @property
    def data(self) -> bytes:
        return from_base64(self.body)

    @property
    def size(self) -> int:
        """The bytes that it adds to a delivery."""
        return len(self.message_id) + len(self.body) + len(self.call_type) + _ENTRY_OVERHEAD


class StepEntry(NamedTuple):
    """An entry, read as a step's result or its plan step, with its position in the history."""

    number: int
    name: str
    kind: str
    group_size: int
    out: str | None = None
    timed_out: bool = False
    is_plan: bool = False
    position: int = 0
    # Whether it is a member of a race, and whether it has lost that
    in_race: bool = False
    is_withdrawn: bool = False


def parse_entries(body: bytes) -> list[Entry]:
    try:
        items = values.loads(body)
    except ValueError as error:
        raise ProtocolError(f"The history is not JSON: {error}.") from None
    return read_entries(items)


def read_entries(items: Any) -> list[Entry]:
    try:
        parts = [(i.get("messageId") or "", i.get("body") or "", i.get("callType") or "") for i in items]
    except (AttributeError, TypeError):
        parts = []
    if set(map(type, chain.from_iterable(parts))) != {str}:
        raise ProtocolError("A history must be a JSON list of {messageId, body, callType}.")
    return list(map(Entry._make, parts))


def write_entries(entries: Iterable[Entry]) -> list[dict[str, str]]:
    return [{"messageId": e.message_id, "body": e.body, "callType": e.call_type} for e in entries]


def read_step(fields: Any, position: int = 0) -> StepEntry | None:
    """The step that a message's JSON describes, or ``None`` if it describes none."""
    if type(fields) is not dict:
        return None
    target, name, kind = fields.get("targetStep"), fields.get("stepName"), fields.get("stepType")
    is_plan = not fields.get("stepId")
    number = target if is_plan else fields["stepId"]
    size, out = fields.get("concurrent") or 1, fields.get("out")
    if not (type(number) is type(size) is int and type(name) is type(kind) is str):
        return None
    if not (0 < number < 2**31 and 0 < size < 2**31):
        return None
    if out is not None and type(out) is not str:
        try:
            out = values.dumps(out)
        except (ValueError, RecursionError):
            return None
    timed_out = fields.get("waitTimeout") is True
    return StepEntry._make(
        (number, name, kind, size, out, timed_out, is_plan, position, "race" in fields, "withdrawn" in fields)
    )


def _read_json(entry: Entry) -> Any:
    try:
        return values.loads(a2b_base64(entry.body))
    except ValueError:
        return None


def _read_all_json(entries: Collection[Entry]) -> list[Any]:
    """Parsed as one list, which takes half the time, unless an entry is malformed."""
    if len(entries) > 1:
        with suppress(ValueError):
            parsed: list[Any] = values.loads(b"[%b]" % b",".join([a2b_base64(each.body) for each in entries]))
            if len(parsed) == len(entries):
                return parsed
    return list(map(_read_json, entries))


class History:
    """The entries of a run, up to the delivered one.

    Entries are only ever appended, so ``until`` shares them: each entry is parsed once, and
    every delivery sees its own prefix.
    """

    def __init__(self, entries: Sequence[Entry] = ()) -> None:
        self.length = 0
        self._entries: list[Entry] = []
        self._steps: list[StepEntry | None] = []
        self._results: dict[int, StepEntry] = {}
        self._plans: dict[int, StepEntry] = {}
        self._damaged: list[int] = []
        self._cancel: int | None = None
        # The members that are planned and have no result, and the positions of results that left some so
        self._open_members: set[int] = set()
        self._early: set[int] = set()
        self.extend(entries)

    def extend(self, entries: Sequence[Entry]) -> None:
        steps = {}
        for position, entry in enumerate(entries, self.length):
            if entry.call_type == STEP and position:
                steps[position] = entry
            elif entry.call_type == CANCEL:
                self._cancel = position
        self._steps.extend([None] * len(entries))
        for position, fields in zip(steps, steps and _read_all_json(steps.values()), strict=True):
            self._steps[position] = step = read_step(fields, position)
            if step:
                (self._plans if step.is_plan else self._results).setdefault(step.number, step)
                if step.group_size >= LARGE_GROUP or self._open_members:
                    self._follow_group(step)
            else:
                self._damaged.append(position)
        self._entries.extend(entries)
        self.length = len(self._entries)

    def _follow_group(self, step: StepEntry) -> None:
        if step.number not in self._results:
            self._open_members.add(step.number)
        elif step.number in self._open_members:
            self._open_members.remove(step.number)
            if self._open_members:
                self._early.add(step.position)

    def until(self, length: int) -> "History":
        prefix = object.__new__(History)
        vars(prefix).update(vars(self), length=length)
        return prefix

    def plus(self, entries: Sequence[Entry]) -> "History":
        """A longer history. This one stays as it is."""
        if len(self._entries) != self.length:  # the shared entries have gone on otherwise, or further
            return History([*self.entries(), *entries])
        longer = self.until(self.length)
        longer.extend(entries)
        return longer

    def check(self) -> None:
        if self._damaged and self._damaged[0] < self.length:
            raise ProtocolError(f"Entry {self._damaged[0]} of the history is not a valid step.")

    def entries(self, start: int = 0) -> list[Entry]:
        return self._entries[start : self.length]

    def steps(self, start: int = 0) -> list[StepEntry]:
        """Results and plan steps from the entry at ``start`` on, repeats included."""
        return [step for step in self._steps[start : self.length] if step]

    def result(self, number: int) -> StepEntry | None:
        step = self._results.get(number)
        return step if step and step.position < self.length else None

    def plan(self, number: int) -> StepEntry | None:
        step = self._plans.get(number)
        return step if step and step.position < self.length else None

    @property
    def canceled_from(self) -> int | None:
        """If the run is canceled: the position from which results came after the cancel."""
        if self._cancel is None or self._cancel >= self.length:
            return None
        match _read_json(self._entries[self._cancel]):
            case {"from": int(position)}:
                return position
        raise ProtocolError(f"Entry {self._cancel} of the history is not a valid cancel.")

    def inherited_id(self, number: int) -> str | None:
        """The id of a step's result, if that is older than the history: the engine's ids go by time."""
        step = self.result(number)
        own = step and self._entries[step.position].message_id
        return own if own and own < self.first.message_id else None

    @property
    def last_number(self) -> int:
        return max((step.number for step in self.steps()), default=0)

    @property
    def timeout_error(self) -> str:
        """If what cancels the run is its deadline: the message with which it is to fail."""
        is_canceled = self._cancel is not None and self._cancel < self.length
        return str(_read_json(self._entries[self._cancel or 0]).get("error", "")) if is_canceled else ""

    @property
    def first(self) -> Entry:
        """The entry that holds the payload."""
        return self._entries[0]

    @property
    def own(self) -> Entry:
        return self._entries[self.length - 1]

    @property
    def own_step(self) -> StepEntry | None:
        return self._steps[self.length - 1]

    @property
    def has_early_result(self) -> bool:
        """Whether the own entry is the result of a large group's member, and others have none yet."""
        return self.length - 1 in self._early and self.canceled_from is None

    @property
    def is_repeat(self) -> bool:
        """Whether an earlier entry has done, or is doing, the work of the own entry."""
        if step := self.own_step:
            return step is not (self.plan if step.is_plan else self.result)(step.number)
        target = requested_step(self.own)
        return target is not None and self.result(target) is not None


def requested_step(entry: Entry) -> int | None:
    """The step that a step-config request is for. ``None`` for any other entry."""
    fields = _read_json(entry) if entry.call_type == STEP_CONFIG else None
    target = fields.get("targetStep") if isinstance(fields, dict) else None
    return target if type(target) is int else None


class Kept(NamedTuple):
    history: History
    size: int
    # For one that came over HTTP: how a body that continues it begins
    beginning: bytes = b""


class RecentHistories:
    """Whoever has taken a history may extend it. The oldest go when there is no room, but never the last."""

    def __init__(self, max_bytes: int) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[str, Kept] = OrderedDict()
        self._room = max_bytes

    def take(self, run: str) -> Kept | None:
        with self._lock:
            return self._remove(run)

    def keep(self, run: str, kept: Kept) -> None:
        with self._lock:
            self._remove(run)
            self._kept[run] = kept
            self._room -= kept.size
            while self._room < 0 and len(self._kept) > 1:
                self._remove(next(iter(self._kept)))

    def _remove(self, run: str) -> Kept | None:
        if kept := self._kept.pop(run, None):
            self._room += kept.size
        return kept
