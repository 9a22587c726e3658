"""What steps have emitted. Both tables are private: use ``Client.stream``."""

from django.db import models

from .base import AppModel


class Stream(AppModel):
    """Every writer locks it, so chunks commit in the order of their offsets."""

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
