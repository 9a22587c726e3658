"""One transaction of the engine: changes gather here, and are written with a statement a table."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from ...conf import conf
from ...execution import listeners
from ...host import clock, targets
from ...host.database import idle_limit_statement, writing
from ...host.sql import SQL, build
from ...models import EngineEntry, EngineMessage, EngineRun, EngineTurn
from ...protocol.history import Entry, to_base64
from ...protocol.names import MAX_NAME_LENGTH
from ...protocol.reports import Report
from ...protocol.settings import NO_SETTINGS, StepSettings, store_settings
from . import messages, runs
from .formats import new_id

Kind, Lane, State = EngineMessage.Kind, EngineMessage.Lane, EngineMessage.State

_PROGRESS = ("entry_count", "size")
_FATE = (
    *("awaits_sdk", "awaits_key", "is_paused", "care", "suspended"),
    *("state", "ended_at", "result", "failure", "dlq_id", "attempts"),
)
_ATTEMPT = ("state", "due", "lease", "lane", "retried", "errors", "handed_back_at")
# What a resume needs of a message, beside its settings
_SUSPENDED = ("kind", "lane", "position", "marker", "event_id", "details", "due", "retried", "lease")
_INSERT_PATIENCE_MS = 50


class Busy(Exception):
    """Another transaction holds a run, and this one does not wait."""


@dataclass(frozen=True)
class Chore:
    """Something to be done about a run or its children before the transaction ends. See ``runs.chores``."""

    CANCEL: ClassVar = "cancel"
    RESUME: ClassVar = "resume"
    # Once nothing of a run that has stopped is in flight, its undos begin, or its exclusive key goes on.
    WIND_UP: ClassVar = "wind_up"
    # Of maps
    ADVANCE: ClassVar = "advance"
    ABANDON: ClassVar = "abandon"

    name: str
    run: EngineRun
    details: dict[str, Any]


class Transaction:
    def __init__(self, *, waits: bool) -> None:
        self.sql = SQL()
        self.now = clock.now()
        self.reports: list[Report] = []
        # The runs that this transaction has locked or made
        self.runs: dict[str, EngineRun] = {}
        # By run
        self.added_entries: dict[str, list[EngineEntry]] = {}
        # The margins of the keys with a rate that it has locked
        self.margins: dict[str, float] = {}
        # Whether a worker may now find something to do
        self.has_work = False
        # To be done in transactions of their own, once this one has committed
        self.follow_ups: list[Callable[[Transaction], None]] = []
        self.chores: list[Chore] = []
        self._waits = waits
        self._workflows: dict[tuple[str, str, str | None], str] = {}
        self._reset()

    def _reset(self) -> None:
        self._new_runs: dict[str, EngineRun] = {}
        self._grown: dict[str, EngineRun] = {}
        self._changed: dict[str, EngineRun] = {}
        self._entries: list[EngineEntry] = []
        self._new_messages: list[EngineMessage] = []
        self._changed_messages: list[EngineMessage] = []
        self._done_messages: list[str] = []
        self._suspended: dict[str, EngineRun] = {}
        self._closed: list[str] = []
        self._turns: list[EngineTurn] = []

    def lock(self, pks: Collection[str]) -> None:
        """Lock runs. They are in ``runs`` if that worked."""
        if missing := set(pks) - self.runs.keys():
            self.runs.update((run.id, run) for run in runs.lock(self.sql, missing, waits=self._waits))

    def lock_and_read(self, run_pks: set[str], message_ids: list[str]) -> list[EngineMessage]:
        """Lock runs, and then read messages, in one round trip."""
        locked = runs.lock(self.sql, run_pks, waits=self._waits, later=True)
        found = messages.read(self.sql, message_ids)
        self.runs = {**{run.id: run for run in locked}, **self.runs}
        return found

    def locked(self, run_pk: str) -> EngineRun | None:
        """``None`` if the row is pruned."""
        self.lock([run_pk])
        run = self.runs.get(run_pk)
        if run is None and EngineRun.objects.filter(id=run_pk).exists():
            raise Busy
        return run

    def current(self, run_pk: str) -> EngineRun | None:
        """Lock a row, and the newest row of its run."""
        run = self.locked(run_pk)
        return self.newest(run.identity) if run and not run.is_live else run

    def newest(self, identity: str) -> EngineRun | None:
        """Lock the row that a run now is. While this waits for one lock, the run may go on."""
        self.flush()
        run = None
        while (found := runs.newest(self.sql, [identity]).get(identity)) and found != run:
            if not (run := self.locked(found.id)) or run.is_live:
                break
        return run

    def named(self, run_id: str) -> EngineRun | None:
        """Lock the row that an id now stands for, live or not."""
        latest = runs.latest(self.sql, [run_id]).get(run_id)
        return latest and self.current(latest.id)

    def live(self, run_id: str) -> EngineRun | None:
        """Lock the live run of that id."""
        known = next((run for run in self.runs.values() if run.run_id == run_id and run.is_live), None)
        if known:
            return known
        self.flush()
        found = runs.lock_live(self.sql, run_id)
        return found and self.runs.setdefault(found.id, found)

    def workflow_of(self, run: EngineRun) -> str:
        """The name under which its workflow takes turns and is paused.

        Every claim asks for it, so the run's view is noted here, in case the URLconf has lost its path.
        """
        if (key := (run.path, run.url, run.view)) not in self._workflows:
            targets.remember(run.path, run.view)
            endpoint = run.path and targets.endpoint_at(run.path)
            name = endpoint.name if endpoint else targets.bare_url(run.url)
            self._workflows[key] = name[:MAX_NAME_LENGTH]
        return self._workflows[key]

    def add_run(self, run: EngineRun) -> None:
        self.runs[run.id] = self._new_runs[run.id] = run

    def add_turn(self, turn: EngineTurn) -> None:
        self._turns.append(turn)

    def change_run(self, run: EngineRun) -> None:
        self._changed[run.id] = run

    def suspend(self, run: EngineRun) -> None:
        """Keep a copy of its messages in its row, so that its cancel can be taken back."""
        self._suspended[run.id] = self._changed[run.id] = run

    def close(self, run: EngineRun) -> None:
        """Nothing will go on from this run, so its events go."""
        self._closed.append(run.identity)

    def append(self, run: EngineRun, body: bytes, call_type: str) -> Entry:
        return self.copy(run, Entry(new_id("msg_"), to_base64(body), call_type), self.now)

    def copy(self, run: EngineRun, entry: Entry, created_at: float) -> Entry:
        fields = {"message_id": entry.message_id, "body": entry.body, "call_type": entry.call_type}
        row = build(EngineEntry, run=run.id, position=run.entry_count, created_at=created_at, **fields)
        self._entries.append(row)
        self.added_entries.setdefault(run.id, []).append(row)
        run.entry_count += 1
        run.size += entry.size
        self._grown[run.id] = run
        return entry

    def enqueue(self, run: EngineRun, kind: str, settings: StepSettings, **fields: Any) -> EngineMessage:
        """Queue a message: by default for the run's newest entry, and due now."""
        goes_on = run.is_live or kind in (Kind.FAILURE_CALLBACK, Kind.CHORE)
        goes_on &= not (run.is_held and kind in Kind.FORWARD)
        message = build(
            EngineMessage,
            **{"position": run.entry_count - 1, "due": self.now, **fields},
            id=new_id("msg_"),
            run=run.id,
            root=run.root,
            kind=kind,
            settings=settings,
            flow_key=settings.flow_key or None,
            state=State.READY if goes_on else State.PARKED,
            created_at=self.now,
        )
        self._new_messages.append(message)
        self.has_work |= message.due <= self.now
        return message

    def enqueue_chore(self, chore: Chore, delay: float = 0) -> None:
        """Leave a chore to a worker's later transaction."""
        lane = Lane.STEPS if chore.name in (Chore.ADVANCE, Chore.RESUME) else Lane.CALLS
        fields = {
            "lane": lane,
            "due": self.now + delay,
            "details": {"name": chore.name, "details": chore.details},
        }
        self.enqueue(chore.run, Kind.CHORE, NO_SETTINGS, position=0, **fields)

    def release(self, message: EngineMessage, state: str, due: float) -> None:
        """End a message's lease, and keep it."""
        is_held = self.runs[message.run].is_held and message.kind in Kind.FORWARD
        message.state, message.due, message.lease = State.PARKED if is_held else state, due, ""
        self._changed_messages.append(message)

    def remove(self, message: EngineMessage) -> None:
        self._done_messages.append(message.id)

    def take_due(self, run_pks: Collection[str]) -> list[EngineMessage]:
        """Take over these live runs' new messages that are due at once. The caller must insert them."""
        due = [
            message
            for message in self._new_messages
            if message.run in run_pks
            and self.runs[message.run].is_live
            and (message.state == State.READY and message.due <= self.now)
        ]
        taken = {message.id for message in due}
        self._new_messages = [message for message in self._new_messages if message.id not in taken]
        return due

    def flush(self) -> None:
        """Write what has gathered. Call it before a query that must see the changes."""
        sql, new, changed = self.sql, self._new_runs, self._changed
        if self._suspended:
            self._copy_messages()
        with sql.together():
            # Endings come first: they free the run ids that new runs may take.
            sql.update([run for pk, run in changed.items() if pk not in new], (*_FATE, *_PROGRESS))
            sql.update(
                [run for pk, run in self._grown.items() if pk not in new and pk not in changed], _PROGRESS
            )
            self._insert_runs(list(new.values()))
            sql.insert(self._turns)
            sql.insert(self._entries)
            if self._done_messages:
                messages.delete(sql, self._done_messages)
            sql.update(self._changed_messages, _ATTEMPT)
            sql.insert(self._new_messages)
            if changed:
                self._clear_idle_messages([run for run in changed.values() if run.ended_at is not None])
            if self._closed:
                runs.delete_events(sql, self._closed)
        self._reset()

    def _copy_messages(self) -> None:
        for run in self._suspended.values():
            run.suspended = {"at": self.now, "messages": []}
        stored = {message.id: message for message in messages.of_runs(self.sql, self._suspended)}
        stored |= {message.id: message for message in (*self._changed_messages, *self._new_messages)}
        for pk in self._done_messages:
            stored.pop(pk, None)
        for message in stored.values():
            if message.run in self._suspended and message.kind in (*Kind.FORWARD, Kind.WAIT):
                fields = {name: getattr(message, name) for name in _SUSPENDED}
                fields["settings"] = dict(store_settings(message.settings))
                self._suspended[message.run].suspended["messages"].append(fields)

    def _insert_runs(self, new: list[EngineRun]) -> None:
        """An insert waits for whoever has inserted the same run id, and has not committed yet."""
        if new and not self._waits and self.sql.vendor == "postgresql":
            self.sql.execute(f"SET LOCAL lock_timeout = {_INSERT_PATIENCE_MS}")
            self.sql.insert(new)
            self.sql.execute("SET LOCAL lock_timeout = DEFAULT")
        else:
            self.sql.insert(new)

    def _clear_idle_messages(self, ended: list[EngineRun]) -> None:
        if resumable := [run.id for run in ended if run.dlq_id]:
            messages.park_idle(self.sql, resumable)
        if closed := [run.id for run in ended if not run.dlq_id]:
            messages.delete_idle(self.sql, closed)


@contextmanager
def begin(*, waits: bool = True) -> Iterator[Transaction]:
    with writing():
        transaction = Transaction(waits=waits)
        if not waits and transaction.sql.vendor == "postgresql":
            # Others may be waiting for a dispatcher's locks, and must get them before their leases run out.
            transaction.sql.execute(idle_limit_statement(conf.LEASE / 2), later=True)
        yield transaction
        transaction.flush()
        listeners.record(transaction.reports)
