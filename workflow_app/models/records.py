"""What the app has seen of its runs. These rows are a cache: deleting them never changes a run."""

from datetime import datetime, timedelta, timezone
from typing import Any

from django.conf import settings
from django.db import models
from django.utils.timezone import get_default_timezone
from django.utils.translation import gettext_lazy as _

from ..codecs.chain import open_output, show
from ..host import clock
from ..protocol.values import decode
from .base import AppModel, JSONText


def to_datetime(seconds: float) -> datetime:
    """Unix seconds as a ``DateTimeField`` takes them, with or without ``USE_TZ``."""
    if settings.USE_TZ:
        return datetime.fromtimestamp(seconds, timezone.utc)
    return datetime.fromtimestamp(seconds, get_default_timezone()).replace(tzinfo=None)


class WorkflowRun(AppModel):
    class State(models.TextChoices):
        QUEUED = "queued", _("queued")
        RUNNING = "running", _("running")
        SLEEPING = "sleeping", _("sleeping")
        WAITING = "waiting", _("waiting")
        SUCCEEDED = "succeeded", _("succeeded")
        FAILED = "failed", _("failed")
        CANCELED = "canceled", _("canceled")
        CONTINUED = "continued", _("continued")

    run_id = models.CharField(_("run id"), max_length=255)
    # Ids can be used again. QStash's reply to a trigger gives only the first message's id, and its
    # callbacks only the creation time, so either tells a run from others with its id.
    created_ms = models.BigIntegerField(null=True)
    first_message_id = models.CharField(max_length=255, null=True)

    workflow = models.CharField(_("workflow"), max_length=255)
    url = models.TextField(_("URL"))
    # The path in the URLconf, if the workflow is one of this project's
    path = models.TextField(default="")
    # The run's own headers, without credentials
    headers = JSONText(_("headers"), default=dict)
    # Separated by commas
    labels = models.TextField(_("labels"), default="")
    payload_json = models.TextField(_("payload"), default="")
    parent = models.ForeignKey(
        "self", models.DO_NOTHING, "children", null=True, db_constraint=False, verbose_name=_("parent")
    )
    # The failed run that this one resumes or restarts
    origin = models.ForeignKey(
        "self", models.DO_NOTHING, "successors", null=True, db_constraint=False, verbose_name=_("origin")
    )

    state = models.CharField(_("state"), max_length=16, choices=State.choices, default=State.QUEUED)
    current_step = models.TextField(_("current step"), default="")
    # The flow-control key that its next delivery needs
    flow_key = models.CharField(_("flow-control key"), max_length=255, default="")
    result_json = models.TextField(_("result"), default="")
    error = models.TextField(_("error"), default="")
    # Whether it failed and was then given up
    is_discarded = models.BooleanField(_("discarded"), default=False)
    warning_count = models.IntegerField(_("warnings"), default=0)
    # "deduplicated" or "refused", if that is what became of its latest step-config request
    stall = models.CharField(max_length=16, default="")

    created_at = models.DateTimeField(_("created"))
    started_at = models.DateTimeField(_("started"), null=True)
    ended_at = models.DateTimeField(_("ended"), null=True)
    # When its next delivery is expected. Unset once it has ended, and while it waits for a child.
    due_at = models.DateTimeField(_("due"), null=True)

    # How far the records have got, so that a late report cannot move them back
    entry_count = models.IntegerField(default=0)
    step_count = models.IntegerField(default=0)
    open_step_count = models.IntegerField(default=0)

    class Meta(AppModel.Meta):
        verbose_name = _("run")
        verbose_name_plural = _("runs")
        default_permissions = ("view",)
        permissions = [
            ("cancel_workflowrun", _("Can cancel run")),
            ("resume_workflowrun", _("Can resume run")),
            ("restart_workflowrun", _("Can restart run")),
            ("notify_workflowrun", _("Can send a run its awaited event")),
            ("refresh_workflowrun", _("Can refresh run from the broker")),
            ("decrypt_workflowrun", _("Can see run's encrypted values in plain text")),
            ("discard_workflowrun", _("Can discard run")),
            ("rerun_workflowrun", _("Can rerun run from a step")),
            ("pause_workflowrun", _("Can pause and unpause keys, queues and workflows")),
            ("limit_workflowrun", _("Can set and reset the limits of keys")),
        ]
        constraints = [
            models.UniqueConstraint(fields=["run_id", "created_ms"], name="workflow_record_by_time"),
            models.UniqueConstraint(fields=["run_id", "first_message_id"], name="workflow_record_by_message"),
        ]
        indexes = [
            models.Index(fields=["state", "id"], name="workflow_record_state"),
            models.Index(fields=["workflow", "id"], name="workflow_record_workflow"),
            models.Index(fields=["created_at"], name="workflow_record_created"),
            models.Index(fields=["warning_count"], name="workflow_record_warnings"),
        ]

    def __str__(self) -> str:
        return self.run_id

    @property
    def payload(self) -> Any:
        return show(self.payload_json, "payload")

    @property
    def result(self) -> Any:
        return show(self.result_json, "result")

    @property
    def has_ended(self) -> bool:
        return self.ended_at is not None

    @property
    def duration(self) -> timedelta:
        return (self.ended_at or to_datetime(clock.now())) - self.created_at


LIVE_STATES = [WorkflowRun.State(name) for name in ("queued", "running", "sleeping", "waiting")]


class RunLabel(AppModel):
    """An index of runs by label."""

    run = models.ForeignKey(WorkflowRun, models.CASCADE, "label_rows", db_constraint=False)
    name = models.CharField(_("label"), max_length=255)

    class Meta(AppModel.Meta):
        indexes = [models.Index(fields=["name", "run"], name="workflow_label_name")]


class RecordedEntry(AppModel):
    """One entry of a run's history, stored once however many deliveries carried it."""

    run = models.ForeignKey(WorkflowRun, models.CASCADE, "entries", db_constraint=False, db_index=False)
    position = models.IntegerField()
    message_id = models.CharField(max_length=255)
    call_type = models.CharField(max_length=32)
    # base64
    body = models.TextField()

    class Meta(AppModel.Meta):
        constraints = [models.UniqueConstraint(fields=["run", "position"], name="workflow_entry_position")]


class RunStep(AppModel):
    class State(models.TextChoices):
        QUEUED = "queued", _("queued")
        RUNNING = "running", _("running")
        RETRYING = "retrying", _("retrying")
        SLEEPING = "sleeping", _("sleeping")
        WAITING = "waiting", _("waiting")
        SUCCEEDED = "succeeded", _("succeeded")
        FAILED = "failed", _("failed")
        CANCELED = "canceled", _("canceled")

    run = models.ForeignKey(WorkflowRun, models.CASCADE, "steps", db_constraint=False, db_index=False)
    number = models.IntegerField(_("number"))
    name = models.TextField(_("name"))
    kind = models.CharField(_("kind"), max_length=32)
    group_size = models.IntegerField(_("group size"), default=1)
    in_race = models.BooleanField(default=False)
    state = models.CharField(_("state"), max_length=16, choices=State.choices, default=State.QUEUED)
    # The awaited event, the called URL or the child's run id
    subject = models.TextField(_("subject"), default="")
    flow_key = models.CharField(_("flow-control key"), max_length=255, default="")
    output_json = models.TextField(_("output"), default="")
    attempts = models.IntegerField(_("attempts"), default=0)

    queued_at = models.DateTimeField(_("queued"))
    started_at = models.DateTimeField(_("started"), null=True)
    ended_at = models.DateTimeField(_("ended"), null=True)
    # The end of its sleep, the deadline of its wait, or its next attempt
    due_at = models.DateTimeField(_("due"), null=True)

    class Meta(AppModel.Meta):
        verbose_name = _("step")
        verbose_name_plural = _("steps")
        ordering = ["run_id", "number"]
        constraints = [models.UniqueConstraint(fields=["run", "number"], name="workflow_step_number")]

    def __str__(self) -> str:
        return self.name

    @property
    def output(self) -> Any:
        return decode(open_output(self.kind, self.output_json))

    def deadline(self, run: WorkflowRun) -> datetime | None:
        """When it stops waiting at the latest. A race ends with its earliest member."""
        return run.due_at if self.in_race else self.due_at


class Delivery(AppModel):
    """One request to the workflow, and its answer."""

    run = models.ForeignKey(WorkflowRun, models.CASCADE, "deliveries", db_constraint=False)
    kind = models.CharField(_("kind"), max_length=16)
    message_id = models.CharField(_("message id"), max_length=255)
    retried = models.IntegerField(_("retried"), default=0)
    # How many of the run's entries its history had
    history_length = models.IntegerField(default=0)
    # The protocol's headers that no other column holds
    headers = JSONText(_("headers"), default=dict)
    # A callback's JSON, without credentials
    body = models.TextField(default="")

    step_number = models.IntegerField(_("step"), null=True)
    step_name = models.TextField(_("step name"), default="")
    status = models.IntegerField(_("status"))
    # The answer's finishCondition
    outcome = models.CharField(_("outcome"), max_length=32, default="")
    error = models.TextField(_("error"), default="")
    stack = models.TextField(_("stack"), default="")
    # One a line
    warnings = models.TextField(_("warnings"), default="")

    started_at = models.DateTimeField(_("started"))
    ended_at = models.DateTimeField(_("ended"))

    class Meta(AppModel.Meta):
        verbose_name = _("delivery")
        verbose_name_plural = _("deliveries")

    def __str__(self) -> str:
        return self.message_id


class StepConfigDecision(AppModel):
    """Whether a step's settings were in force for a delivery, and what was done about it."""

    class Action(models.TextChoices):
        EXECUTE = "execute", _("executed")
        ASK = "ask", _("asked for its settings")
        WARN = "warn", _("executed with a warning")
        FAIL = "fail", _("failed in strict mode")

    class Route(models.TextChoices):
        RESULT = "result", _("on the previous result")
        PLAN = "plan", _("on a plan step")
        REQUEST = "request", _("by a step-config request")
        RUN = "run", _("by matching the run's")

    run = models.ForeignKey(WorkflowRun, models.CASCADE, "decisions", db_constraint=False)
    delivery = models.OneToOneField(Delivery, models.DO_NOTHING, related_name="decision", db_constraint=False)
    step_number = models.IntegerField(_("step"))
    step_name = models.TextField(_("step name"))
    # Each has those of flow_control (key, parallelism, rate, period), retries and retry_delay that are set.
    wanted = JSONText(_("wanted"), default=dict)
    effective = JSONText(_("effective"), default=dict)
    marker = models.BooleanField(_("guard marker"))
    # Names of fields, separated by commas
    differing = models.CharField(_("differing"), max_length=64, default="")
    action = models.CharField(_("action"), max_length=16, choices=Action.choices)
    route = models.CharField(_("route"), max_length=16, choices=Route.choices)

    class Meta(AppModel.Meta):
        verbose_name = _("settings decision")
        verbose_name_plural = _("settings decisions")

    def __str__(self) -> str:
        return f"{self.step_name}: {self.action}"
