"""The embedded engine's tables for what waits its turn. They are as private as its others."""

from django.db import models

from .engine import ID_LENGTH, EngineModel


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
            models.Index(fields=["name"], name="workflow_line_name"),
            models.Index(
                fields=["held_by", "lane", "queue", "-priority", "turn", "since"], name="workflow_line_order"
            ),
            models.Index(
                fields=["fairness_key", "held_by", "lane", "queue", "priority", "turn"],
                name="workflow_line_fairness",
            ),
        ]

    def __str__(self) -> str:
        return self.name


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
    window_start = models.FloatField(default=0)
    window_count = models.IntegerField(default=0)

    # What an operator has set
    is_paused = models.BooleanField(default=False)
    pinned_parallelism = models.IntegerField(null=True)
    pinned_rate = models.IntegerField(null=True)
    pinned_period = models.IntegerField(null=True)

    class Meta(EngineModel.Meta):
        indexes = [
            models.Index(fields=["key"], condition=models.Q(is_paused=True), name="workflow_key_paused"),
        ]

    def __str__(self) -> str:
        return self.key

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
            models.Index(fields=["key"], name="workflow_backlog_key"),
            models.Index(fields=["lane", "queue", "wake_at"], name="workflow_backlog_wake"),
        ]

    def __str__(self) -> str:
        return self.key
