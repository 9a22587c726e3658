"""The tables that both brokers need beside the records. None of them is a cache."""

import json
import zlib
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

from django.db import IntegrityError, models, transaction
from django.utils.translation import gettext_lazy as _

from ..codecs.chain import show
from ..conf import conf
from ..host import clock
from ..host.database import connection, ensure_connection, writing
from ..host.stopping import current_stop
from ..protocol import commands, options, settings
from ..protocol.commands import Notify, StartRun
from ..protocol.history import from_base64, to_base64
from ..protocol.messages import RunAddress
from ..protocol.reports import StepReport
from ..protocol.values import storable
from .base import AppModel, JSONText

# Marks a value in the JSON. No header can have this name.
_TYPE = "(type)"
_START = "The start of run "
_CLASSES = {
    name: value
    for module in (commands, options, settings)
    for name, value in vars(module).items()
    if isinstance(value, type) and is_dataclass(value)
}


def lease_number(lease: str) -> int:
    return zlib.crc32(lease.encode()) >> 1


class Receipt(AppModel):
    """Proof that an ``atomic=True`` step has committed, with its result. Unlike a record, it is no cache.

    Receipts also note the ticks that QStash has delivered, and the forms that the admin has acted on.
    """

    key = models.CharField(primary_key=True, max_length=64)
    run_id = models.CharField(max_length=255, db_index=True)
    out = models.TextField()
    created_at = models.FloatField()

    @classmethod
    def once(cls, key: str, run_id: str, function: Callable[[], str]) -> str:
        """Commit the function's writes together with its text, unless an attempt has done so before."""
        receipt = cls.objects.filter(key=key)
        ensure_connection()
        # An attempt that has timed out must not keep the next one waiting for its receipt.
        stop = current_stop.get()
        idle_limit = max(conf.DELIVERY_TIMEOUT, (stop and stop.timeout) or 0)
        with writing(idle_limit=idle_limit, keeps_isolation=True):
            if stop and stop.lease and connection().vendor == "postgresql":
                # Show the lease in pg_locks, so that another worker can end the transaction once it is lost.
                mark = f"'{cls._meta.db_table}'::regclass::int, {lease_number(stop.lease):d}"
                with connection().cursor() as cursor:
                    cursor.execute(f"SELECT pg_advisory_xact_lock_shared({mark})")
            try:
                # Written first, so that a concurrent attempt waits here for this one's outcome.
                with transaction.atomic(conf.DATABASE):
                    cls.objects.create(key=key, run_id=run_id, created_at=clock.now())
            except IntegrityError:
                pass
            else:
                out = function()
                # An UPDATE would read the index, and at SERIALIZABLE conflict with other steps' receipts.
                Receipt.objects.upsert([Receipt(key=key, out=out, created_at=0)], ["out"])
                return out
        # At REPEATABLE READ, the transaction could not see a receipt that it had waited for.
        return receipt.get().out


class OutboxItem(AppModel):
    """A trigger or an event that has committed with its transaction, and that the broker lacks so far."""

    id = models.BigAutoField(primary_key=True)
    command_json = models.TextField()
    # Names the run or the event, for people
    subject = models.TextField()
    created_at = models.FloatField()
    # When a worker next tries it
    due = models.FloatField()
    # The sender that has claimed it, and until when no other sender may
    lease = models.CharField(max_length=32, db_index=True)
    leased_until = models.FloatField(default=0)
    error = models.TextField(default="")

    def __str__(self) -> str:
        return self.subject

    @classmethod
    def of(cls, command: StartRun | Notify, **columns: Any) -> "OutboxItem":
        if isinstance(command, StartRun):
            subject = _START + command.run.run_id
        else:
            subject = f"Event {command.event_id!r}" + (f" for run {command.run_id}" if command.run_id else "")
        return cls(command_json=json.dumps(command, default=_write), subject=subject, **columns)

    @classmethod
    def holds_start(cls, run_id: str) -> bool:
        return cls.objects.filter(subject=_START + run_id).exists()

    @property
    def command(self) -> Any:
        return json.loads(self.command_json, object_hook=_read)


def _write(value: Any) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {_TYPE: "bytes", "base64": to_base64(value)}
    # Without the defaults, so that a worker which lacks a newer field can read what does not use it
    given = {each.name: part for each in fields(value) if (part := getattr(value, each.name)) != each.default}
    return {_TYPE: type(value).__name__, **given}


def _read(given: dict[str, Any]) -> Any:
    name = given.pop(_TYPE, None)
    if name == "bytes":
        return from_base64(given["base64"])
    return _CLASSES[name](**given) if name else given


class RunProgress(AppModel):
    """The last value that a run's steps gave to ``context.progress``.

    It is apart from the run's other rows, so that writing it waits for none of their locks.
    """

    run_id = models.CharField(primary_key=True, max_length=255)
    created_ms = models.BigIntegerField(null=True)
    step_number = models.IntegerField()
    step = models.TextField()
    value_json = models.TextField()
    written_at = models.FloatField()

    @property
    def value(self) -> Any:
        return show(self.value_json)

    @classmethod
    def of(cls, run: RunAddress) -> "RunProgress | None":
        row = cls.objects.filter(run_id=run.run_id).first()
        is_other_run = row and row.created_ms and run.created_ms and row.created_ms != run.created_ms
        return None if is_other_run else row

    @classmethod
    def keep(cls, run: RunAddress, step: StepReport, value_json: str) -> None:
        row: Any = cls(run.run_id, run.created_ms, step.number, storable(step.name), value_json, clock.now())
        fields = [field.name for field in cls._meta.concrete_fields if not field.primary_key]
        with writing():
            cls.objects.upsert([row], fields)


class Stream(AppModel):
    """What a run's steps have emitted. Every writer locks it, so chunks commit in the order of offsets."""

    # The same through a run's resumes and generations
    key = models.CharField(primary_key=True, max_length=255)
    # Of its latest writer
    run_id = models.CharField(max_length=255)
    written_at = models.FloatField()
    last_offset = models.BigIntegerField(default=0)
    size = models.BigIntegerField(default=0)

    class Meta(AppModel.Meta):
        indexes = [models.Index(fields=["run_id"], name="workflow_stream_run")]


class StreamChunk(AppModel):
    """Values of one attempt, or its rollback. A rollback takes the place of all that attempt's chunks."""

    id = models.BigAutoField(primary_key=True)
    stream = models.CharField(max_length=255)
    # Of its first value, or of the first that it takes back
    first_offset = models.BigIntegerField()
    last_offset = models.BigIntegerField()
    step = models.TextField()
    step_key = models.CharField(max_length=32)
    attempt = models.CharField(max_length=32)
    # A list, or nothing in a rollback
    values_json = models.TextField(null=True)
    # Whether its attempt has neither returned nor been taken back
    is_open = models.BooleanField(default=False)

    class Meta(AppModel.Meta):
        indexes = [
            models.Index(fields=["stream", "last_offset"], name="workflow_chunk_order"),
            models.Index(fields=["step_key", "attempt"], name="workflow_chunk_step"),
        ]


class Duty(AppModel):
    """Work that one worker at a time does for all."""

    name = models.CharField(primary_key=True, max_length=32)
    worker = models.CharField(max_length=32)
    until = models.FloatField()

    @classmethod
    def take(cls, name: str, worker: str, seconds: float) -> bool:
        """Take it or keep it for so long, unless another worker has it."""
        now = clock.now()
        # One that lasts much longer was taken by a wrong clock.
        is_free = models.Q(worker=worker) | ~models.Q(until__range=(now, now + 2 * seconds))
        with writing():
            Duty.objects.bulk_create([Duty(name, worker, 0)], ignore_conflicts=True)
            return bool(cls.objects.filter(is_free, name=name).update(worker=worker, until=now + seconds))


class WorkflowSchedule(AppModel):
    """A schedule and how far it has got. It is private: use ``Client.schedules``. Times are Unix seconds."""

    name = models.CharField(primary_key=True, max_length=160)
    is_declared = models.BooleanField(default=False)
    # The one in force. It is empty if the code that was loaded last does not declare the schedule.
    definition = JSONText(default=dict)
    paused = models.BooleanField(default=False)
    # No tick up to this moment is owed a run.
    settled_until = models.FloatField(default=0)
    # When a worker has to look at it. Unset for a declared one, whose ticks the workers know by themselves.
    due = models.FloatField(null=True)
    # The ticks that wait for the last run to end, oldest first
    waiting = JSONText(default=list)
    # The first of them, for the index
    first_waiting = models.FloatField(null=True)
    last_at = models.FloatField(null=True)
    last_run_id = models.CharField(max_length=255, default="")
    # The last tick that got no run, and a key of ``client.schedules.CAUSES``
    dropped_at = models.FloatField(null=True)
    dropped_because = models.CharField(max_length=16, null=True)

    class Meta(AppModel.Meta):
        verbose_name = _("schedule")
        verbose_name_plural = _("schedules")
        default_permissions = ("view",)
        permissions = [
            ("pause_workflowschedule", _("Can pause and unpause schedule")),
            ("run_workflowschedule", _("Can run schedule now")),
        ]
        indexes = [
            models.Index(fields=["due"], name="workflow_schedule_due"),
            models.Index(fields=["first_waiting"], name="workflow_schedule_waiting"),
            models.Index(fields=["is_declared", "name"], name="workflow_schedule_declared"),
        ]

    def __str__(self) -> str:
        return self.name
