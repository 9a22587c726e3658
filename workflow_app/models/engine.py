"""The embedded engine's own tables. They are private: query the records instead.

Times are Unix seconds and bodies are base64, so neither time zones nor encodings can change them.
Rows refer to each other by plain ids: the engine writes them in batches, and deletes them itself.
"""

import hashlib
from typing import Any

from django.db import models

from ..host import clock
from ..protocol.commands import Care
from ..protocol.messages import RunAddress
from ..protocol.settings import DEFAULT_QUEUE
from .base import AppModel, JSONText, SettingsText

ID_LENGTH = 40


def _index(name: str, *fields: str, **where: object) -> models.Index:
    """With ``where``, only the rows that match are indexed."""
    return models.Index(fields=fields, name=name, condition=models.Q(**where) if where else None)


class EngineModel(AppModel):
    class Meta(AppModel.Meta):
        abstract = True
        required_db_features = ["supports_partial_indexes"]


class EngineRun(EngineModel):
    """A resume, a restart and a generation each add a row to a run. All its rows have one ``identity``."""

    LIVE = "running"
    # The state of a row that only leads from an id to the run that took its trigger in
    ALIAS = "alias"

    # Ordered by time
    id = models.CharField(primary_key=True, max_length=ID_LENGTH)
    run_id = models.CharField(max_length=255)
    created_ms = models.BigIntegerField()
    # The id of its run's first row, which may be pruned. Unset in that row, so most runs are in no index.
    first_id = models.CharField(max_length=ID_LENGTH, null=True)
    # A plain message is queued as a run of its own, which no list shows. Nor does any show an alias.
    is_plain = models.BooleanField(default=False)
    url = models.TextField()
    # Set if the workflow is one of this project's, which is then found whatever BASE_URL becomes
    path = models.TextField(default="")
    # Repeated on every request of the run
    headers = JSONText(default=dict)
    settings = SettingsText()
    fairness_key = models.CharField(max_length=255, default="")
    # Each label has a comma on both sides, for searching
    labels = models.TextField(default="")
    # Its URL and the headers that configure it, or nothing
    failure_callback = JSONText(default=dict)
    # Whether a history that is too large to send may be left for the endpoint to fetch
    fetches_history = models.BooleanField(default=False)
    # Started by /v2/trigger, and not yet started again by the endpoint's SDK
    awaits_sdk = models.BooleanField(default=False)

    # The run id of the ancestor that has no parent
    root = models.CharField(max_length=255)
    # The row that started it, and the identity of that row's run
    parent = models.CharField(max_length=ID_LENGTH, default="")
    parent_identity = models.CharField(max_length=ID_LENGTH, null=True)
    parent_step = JSONText(default=dict)

    # Until when no other run can have its id
    unique_until = models.FloatField(null=True)
    # The seconds within which it must end, and when they are over
    timeout = models.FloatField(null=True)
    deadline = models.FloatField(null=True)
    # When it is canceled, unless it has begun
    expires = models.FloatField(null=True)
    # The name of the view at its path, in case that loses its URL
    view = models.TextField(null=True)
    exclusive_key = models.CharField(max_length=255, null=True)
    # While either is set, its deliveries and calls are parked.
    awaits_key = models.BooleanField(null=True)
    is_paused = models.BooleanField(null=True)

    entry_count = models.IntegerField(default=0)
    size = models.BigIntegerField(default=0)

    state = models.CharField(max_length=16, default=LIVE)
    # A protocol.commands.Care
    care = models.SmallIntegerField(default=0)
    # For each saga whose undoing has begun: the numbers of its first step and of its latest undo
    undone = JSONText(null=True)
    # Set while a cancel can be taken back: when that came, and the messages that the run had then
    suspended = JSONText(null=True)
    ended_at = models.FloatField(null=True)
    result = models.TextField(default="")
    # The last answer of a failed run, and how its failure callback went
    failure = JSONText(default=dict)
    # Set while a failed run can be resumed
    dlq_id = models.CharField(max_length=ID_LENGTH, null=True)
    # Of a task: its attempts that have ended, also in the runs that this one retries
    attempts = JSONText(null=True)

    class Meta(EngineModel.Meta):
        constraints = [
            models.UniqueConstraint(
                fields=["run_id"], condition=models.Q(ended_at__isnull=True), name="workflow_one_live_run"
            )
        ]
        indexes = [
            _index("workflow_run_identity", "run_id", "created_ms"),
            _index("workflow_run_dlq", "dlq_id", dlq_id__isnull=False),
            _index("workflow_run_rows", "first_id", "created_ms", "id", first_id__isnull=False),
            _index("workflow_run_children", "parent_identity", "ended_at", parent_identity__isnull=False),
        ]

    def __str__(self) -> str:
        return self.run_id

    @property
    def identity(self) -> str:
        return self.first_id or self.id

    def parts(self) -> "models.QuerySet[EngineRun]":
        """All rows with its identity: the first, and each resume, restart and generation."""
        return EngineRun.objects.filter(models.Q(id=self.identity) | models.Q(first_id=self.identity))

    @property
    def is_live(self) -> bool:
        return self.state == self.LIVE

    @property
    def is_open(self) -> bool:
        """Whether it may still go on: it is live, or can be resumed."""
        return self.is_live or self.dlq_id is not None

    @property
    def is_listening(self) -> bool:
        """Whether it takes its children's results. A run that is being canceled has stopped waiting."""
        return self.is_open and self.care < Care.STOPPING

    @property
    def is_held(self) -> bool:
        return bool(self.is_paused or self.awaits_key)

    @property
    def owes_undos(self) -> bool:
        """Whether it has failed in a saga, with undos that are still to be executed."""
        return self.dlq_id is not None and Care.UNDOES <= self.care < Care.UNDONE

    @property
    def awaits_failure_callback(self) -> bool:
        return bool(self.failure.get("callback", {}).get("state") == "CALLBACK_INPROGRESS")

    @property
    def address(self) -> RunAddress:
        return RunAddress(self.run_id, self.url, self.created_ms)


class EngineEntry(EngineModel):
    """One entry of a run's history. It never changes."""

    pk = models.CompositePrimaryKey("run", "position")
    run = models.CharField(max_length=ID_LENGTH)
    position = models.IntegerField()
    message_id = models.CharField(max_length=ID_LENGTH)
    call_type = models.CharField(max_length=16)
    body = models.TextField()
    created_at = models.FloatField()


class EngineMessage(EngineModel):
    """Work that is not done yet. A row is deleted when it is, so the queue stays small."""

    class Kind:
        DELIVERY = "delivery"
        TRIGGER = "trigger"
        PLAIN = "plain"
        CALL = "call"
        CALL_RESULT = "call_result"
        FAILURE_CALLBACK = "failure_callback"
        # A waiter: due at its deadline, unless an event takes it out of the queue first
        WAIT = "wait"
        # Due when its run's time is up
        DEADLINE = "deadline"
        # Only leased, so as to count against its keys while a step that has timed out still runs
        SLOT = "slot"
        # What the engine itself has yet to do about the run's children, also once the run has ended
        CHORE = "chore"
        # The kinds that deliver nothing
        INTERNAL = (WAIT, DEADLINE, CHORE, SLOT)
        # The kinds that take a run further, and that wait while it is held
        FORWARD = (DELIVERY, TRIGGER, CALL, CALL_RESULT)

    class State:
        READY = "ready"  # until a worker sees that it is due
        QUEUED = "queued"  # in a line
        LEASED = "leased"
        PARKED = "parked"  # while its run is held, or has failed

    class Lane:
        """Calls have threads of their own, so that a slow third party cannot hold up steps."""

        STEPS = "steps"
        CALLS = "calls"
        # Steps that were in flight when workers died. A worker takes one at a time, to find the culprit.
        SUSPECTS = "suspects"

    id = models.CharField(primary_key=True, max_length=ID_LENGTH)
    run = models.CharField(max_length=ID_LENGTH)
    root = models.CharField(max_length=255)
    kind = models.CharField(max_length=16)
    lane = models.CharField(max_length=8, default=Lane.STEPS)
    # The position of its entry in the history
    position = models.IntegerField(default=0)
    # The effective configuration, and whether the message brought its own
    settings = SettingsText()
    marker = models.BooleanField(default=False)
    # The first of its flow-control keys
    flow_key = models.CharField(max_length=255, null=True)
    event_id = models.CharField(max_length=255, null=True)
    # Whatever else its kind needs
    details = JSONText(default=dict)
    created_at = models.FloatField()

    state = models.CharField(max_length=8, default=State.READY)
    # When it may start or, while it is leased, when the lease runs out
    due = models.FloatField()
    line = models.CharField(max_length=32, default="")
    lease = models.CharField(max_length=ID_LENGTH, default="")
    # The host and process that last took it from the queue, and when
    worker = models.CharField(max_length=64, null=True)
    claimed_at = models.FloatField(null=True)
    retried = models.IntegerField(default=0)
    errors = JSONText(default=list)
    # When a worker that lacked its code first gave it back
    handed_back_at = models.FloatField(null=True)

    class Meta(EngineModel.Meta):
        indexes = [
            _index("workflow_message_due", "state", "lane", "due", "id"),
            _index("workflow_message_run", "run"),
            _index("workflow_message_key", "flow_key", "state", "lane", "due", "id", flow_key__isnull=False),
            _index("workflow_message_line", "line", "due", "id", state="queued"),
            _index("workflow_message_waiter", "event_id", "id", event_id__isnull=False),
        ]

    @property
    def attempt(self) -> dict[str, Any]:
        """The attempt that its last claim began, as ``EngineRun.attempts`` keeps it."""
        return {"worker_id": self.worker, "started_at": self.claimed_at}

    @property
    def losses(self) -> int:
        """How many of its attempts were lost with their worker. Those do not count as ``retried``."""
        return sum(noted.get("lost", False) for noted in self.errors) if self.errors else 0

    @property
    def is_clean_up(self) -> bool:
        """Whether it is the engine's own work, which any worker does, and which no pause holds back."""
        return self.lane == self.Lane.CALLS and self.kind in (self.Kind.DEADLINE, self.Kind.CHORE)

    def is_wanted_by(self, run: EngineRun) -> bool:
        """Whether its delivery can still count for anything."""
        if self.kind == self.Kind.CHORE:
            return True
        return run.awaits_failure_callback if self.kind == self.Kind.FAILURE_CALLBACK else run.is_live


class EngineEvent(EngineModel):
    """An event for one run, kept until that run waits for it. After that, only its idempotency key stays."""

    id = models.CharField(primary_key=True, max_length=ID_LENGTH)
    # The run's identity or, if it has not been triggered yet, its run id
    owner = models.CharField(max_length=255)
    # Both are empty once the run has had the event.
    event_id = models.CharField(max_length=255)
    data = models.TextField()
    key = models.CharField(max_length=255, null=True)
    created_at = models.FloatField()

    class Meta(EngineModel.Meta):
        indexes = [_index("workflow_event_owner", "owner", "event_id", "id")]
        constraints = [
            models.UniqueConstraint(
                fields=["owner", "key"], condition=models.Q(key__isnull=False), name="workflow_event_key"
            )
        ]


class EngineWorker(EngineModel):
    """A worker's heartbeat."""

    id = models.CharField(primary_key=True, max_length=ID_LENGTH)
    host = models.CharField(max_length=255)
    pid = models.IntegerField()
    alive_until = models.FloatField()
    # With commas between them
    queues = models.TextField(default=DEFAULT_QUEUE)
    # What keeps it from working as it should, in a sentence
    problem = models.TextField(default="")

    def __str__(self) -> str:
        return f"{self.host}:{self.pid}"


def live_workers() -> models.QuerySet[EngineWorker]:
    return EngineWorker.objects.filter(alive_until__gt=clock.now())


def served_queues() -> set[str]:
    return {name for names in live_workers().values_list("queues", flat=True) for name in names.split(",")}


class EngineLine(EngineModel):
    """A line: due messages that are alike in all that decides when they start, oldest first.

    Lines take turns, and a limit holds a whole line back, so neither costs more for a longer one.
    A row is never changed, but replaced. No worker then waits for another, and a line that two have
    written at once has two rows until its next turn.
    """

    id = models.CharField(primary_key=True, max_length=ID_LENGTH)
    # A digest of what its messages have in common
    name = models.CharField(max_length=32)
    lane = models.CharField(max_length=8)
    queue = models.CharField(max_length=255)
    priority = models.IntegerField()
    fairness_key = models.CharField(max_length=255)
    workflow = models.CharField(max_length=255)
    # Its flow-control keys, with commas between them
    keys = models.TextField()

    # The key that it waits for, or nothing if it waits only for a worker
    held_by = models.CharField(max_length=255, default="")
    # The round in which it is served next
    turn = models.BigIntegerField(default=0)
    # An id from when it joined that round
    since = models.CharField(max_length=ID_LENGTH)

    class Meta(EngineModel.Meta):
        indexes = [
            _index("workflow_line_name", "name"),
            _index("workflow_line_order", "held_by", "lane", "queue", "-priority", "turn", "since"),
            _index("workflow_line_fairness", "fairness_key", "held_by", "lane", "queue", "priority", "turn"),
        ]


class EngineKey(EngineModel):
    """A flow-control key. Its row is the lock under which messages are admitted.

    It has no count of slots, which could leak: leases are counted instead.
    A paused queue or workflow is a key too, whose name has a colon, as no other can.
    """

    key = models.CharField(primary_key=True, max_length=255)
    parallelism = models.IntegerField(default=0)
    rate = models.IntegerField(default=0)
    period = models.IntegerField(default=1)
    # When the message that set the limits was published
    configured_at = models.FloatField(default=0)
    # What has started within its period, oldest first: for each group, its first and last moment and its size
    starts = JSONText(null=True)
    last_start = models.FloatField(default=0)
    # By line: the priority of one that keeps a slot here while it waits for another key, and until when
    reserved = JSONText(null=True)

    # What an operator has set
    is_paused = models.BooleanField(default=False)
    pinned_parallelism = models.IntegerField(null=True)
    pinned_rate = models.IntegerField(null=True)
    pinned_period = models.IntegerField(null=True)

    class Meta(EngineModel.Meta):
        indexes = [_index("workflow_key_paused", "key", is_paused=True)]

    def recent_starts(self, now: float) -> list[list[Any]]:
        return [group for group in self.starts or () if group[1] + self.limits[2] > now]

    @property
    def limits(self) -> tuple[int, int, int]:
        """The parallelism, rate and period that are in force."""
        return (
            self.parallelism if self.pinned_parallelism is None else self.pinned_parallelism,
            self.rate if self.pinned_rate is None else self.pinned_rate,
            self.pinned_period or self.period,
        )


class EngineBacklog(EngineModel):
    """Says that a key holds lines of one lane and queue back. It is written only under the key's lock."""

    id = models.CharField(primary_key=True, max_length=ID_LENGTH)
    key = models.CharField(max_length=255)
    lane = models.CharField(max_length=8)
    queue = models.CharField(max_length=255)
    # When a worker should look at them. Unset while the key is paused.
    wake_at = models.FloatField(null=True)
    # When a worker of other queues last kept a slot free for them
    kept_at = models.FloatField(default=0)

    class Meta(EngineModel.Meta):
        indexes = [
            _index("workflow_backlog_key", "key"),
            _index("workflow_backlog_wake", "lane", "queue", "wake_at"),
        ]


class EngineMap(EngineModel):
    # How the ids of its children begin
    id = models.CharField(primary_key=True, max_length=ID_LENGTH)
    run = models.CharField(max_length=ID_LENGTH)
    # The fields of its StepAddress
    step = JSONText(default=list)
    # What each child starts with: its address, its settings, and the rest of its options
    url = models.TextField()
    depth = models.IntegerField()
    settings = SettingsText()
    options = JSONText(default=dict)

    parallelism = models.IntegerField()
    total = models.IntegerField()
    started = models.IntegerField(default=0)
    done = models.IntegerField(default=0)
    # The length of the children's results so far
    size = models.BigIntegerField(default=0)

    class Meta(EngineModel.Meta):
        indexes = [_index("workflow_map_run", "run")]

    @property
    def room(self) -> int:
        """How many more children may start now."""
        return min(self.total, self.done + self.parallelism) - self.started

    def child_id(self, position: int) -> str:
        return f"{self.id}_{position}"


class EngineMapItem(EngineModel):
    # The child's run id
    id = models.CharField(primary_key=True, max_length=ID_LENGTH)
    map = models.CharField(max_length=ID_LENGTH)
    position = models.IntegerField()
    is_done = models.BooleanField(default=False)
    # JSON: the child's payload and, once it is done, how it ended
    value = models.TextField()

    class Meta(EngineModel.Meta):
        indexes = [_index("workflow_map_item", "map")]


class EngineTurn(EngineModel):
    """A run holds an exclusive key, or waits for it. It is written only under the key's guard."""

    # Ordered by time
    id = models.CharField(primary_key=True, max_length=ID_LENGTH)
    key = models.CharField(max_length=255)
    identity = models.CharField(max_length=ID_LENGTH)
    holds = models.BooleanField(default=False)

    class Meta(EngineModel.Meta):
        indexes = [
            _index("workflow_turn_order", "key", "holds", "id"),
            _index("workflow_turn_run", "identity"),
        ]


class EngineGuard(EngineModel):
    """The lock under which triggers decide whether a run starts: one for a key, or for a unique id."""

    # A digest
    id = models.CharField(primary_key=True, max_length=64)
    locked_at = models.FloatField()
    # The run that a debounce key has made last, and when that must start however busy the key is
    run = models.CharField(max_length=ID_LENGTH, default="")
    latest_start = models.FloatField(null=True)

    @staticmethod
    def lock(names: list[str], now: float) -> list[str]:
        """Returns their ids. One statement makes the rows that are missing, and locks the others."""
        ids = sorted(set(map(_digest, names)))
        EngineGuard.objects.upsert([EngineGuard(id=each, locked_at=now) for each in ids], ["locked_at"])
        return ids

    @staticmethod
    def lock_free(names: list[str], now: float) -> set[str]:
        """Lock those that nobody else has locked, and return their names."""
        ids = {_digest(name): name for name in names}
        guards = EngineGuard.objects.filter(id__in=ids).values_list("id", flat=True)
        if missing := ids.keys() - set(guards.all()):
            EngineGuard.lock([ids[each] for each in missing], now)
        return {ids[each] for each in guards.select_for_update(skip_locked=True)}


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()
