"""A run's records as one value, which is the same whether it comes from the database or from a file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from django.db import reset_queries
from django.db.models import Exists, OuterRef, QuerySet

from ..client import Client
from ..conf import conf
from ..engine.pruning import has_tables
from ..engine.store.histories import load_entries
from ..exceptions import WorkflowError
from ..execution.broker import Feature, get_broker
from ..host import targets
from ..models import Delivery, EngineEntry, EngineRun, RunStep, WorkflowRun
from ..models.records import LIVE_STATES
from ..protocol import headers as h
from ..protocol.history import STEP, Entry, History, StepEntry, to_base64
from ..protocol.messages import RunAddress
from ..protocol.names import full_run_id
from ..protocol.reports import RunState
from ..protocol.requests import Kind, Request
from ..protocol.results import is_failure
from .redaction import REDACTED, redact_entry, redact_headers

_UNDER_WAY = (RunStep.State.RUNNING, RunStep.State.SLEEPING, RunStep.State.WAITING)


BATCH_LENGTH = 500


class NotRecorded(WorkflowError):
    """The records lack what was asked for."""


@dataclass(frozen=True)
class RecordedStep:
    number: int
    name: str
    kind: str
    group_size: int
    state: str
    attempts: int
    subject: str
    # Only while its result is published but not yet delivered. After that, the history has it.
    out: str | None
    # Older exports lack it.
    in_race: bool | None = None

    @property
    def has_begun(self) -> bool:
        """Whether it has claimed its place in the run. Asking for settings claims none."""
        return self.attempts > 0 or self.group_size > 1 or self.state in _UNDER_WAY

    @property
    def as_plan(self) -> StepEntry:
        return StepEntry(
            self.number, self.name, self.kind, self.group_size, is_plan=True, in_race=bool(self.in_race)
        )

    @property
    def undelivered_result(self) -> StepEntry | None:
        result = StepEntry(self.number, self.name, self.kind, self.group_size, self.out or None)
        return None if self.out is None else result


@dataclass(frozen=True)
class RecordedDelivery:
    id: int
    kind: str
    message_id: str
    retried: int
    history_length: int
    headers: dict[str, str]
    body: str
    # What happened at the time
    started_at: str
    step_number: int | None
    step_name: str
    decision: str
    status: int
    outcome: str
    error: str
    stack: str


@dataclass(frozen=True)
class Recording:
    run_id: str
    created_ms: int | None
    workflow: str
    url: str
    path: str
    state: str
    labels: list[str]
    # Not known before its first delivery
    headers: dict[str, str] | None
    entries: list[Entry]
    steps: list[RecordedStep]
    deliveries: list[RecordedDelivery]

    def request(self, kind: Kind, supplied: h.Headers) -> Request:
        """With what every request of the run has."""
        run = RunAddress(self.run_id, self.url, self.created_ms)
        return Request(kind, run, {**(self.headers or {}), **supplied}, self.labels)

    def explain_missing(self, supplied: h.Headers) -> str:
        """What the workflow was sent but a replay cannot show it, if anything."""
        if self.headers is None and not supplied:
            return "The run's headers are not recorded yet. Supply them with --header."
        headers = {**(self.headers or {}), **supplied}
        if names := sorted(name for name, value in headers.items() if value == REDACTED):
            return f"The records do not keep the header {', '.join(names)}. Supply it with --header."
        return "The records do not keep a secret in the run's URL." if REDACTED in self.path else ""


def load_run(run_id: str) -> Recording:
    """The newest run of that id, with all its deliveries."""
    run = WorkflowRun.objects.filter(run_id=full_run_id(run_id)).order_by("id").last()
    if run is None:
        raise NotRecorded(
            f"Run {full_run_id(run_id)} is not in the records. It may have been pruned, or RECORD was off."
        )
    return _load(run, run.deliveries.select_related("decision").order_by("started_at", "id"))


def load_delivery(delivery_id: str) -> Recording:
    """The run of one delivery, with that delivery alone. A message id stands for its last attempt."""
    is_number = delivery_id.isascii() and delivery_id.isdecimal() and len(delivery_id) < 19
    found = Delivery.objects.filter(**{"id" if is_number else "message_id": delivery_id})
    delivery = found.select_related("run", "decision").order_by("id").last()
    if delivery is None:
        raise NotRecorded(f"Delivery {delivery_id!r:.80} is not in the records. For a run's id, use --run.")
    return _load(delivery.run, [delivery])


def read_run(run: WorkflowRun, entries: list[Entry], steps: list[RecordedStep]) -> Recording:
    return Recording(
        run_id=run.run_id,
        created_ms=run.created_ms,
        workflow=run.workflow,
        url=run.url,
        path=run.path or targets.local_path(run.url) or "",
        state=run.state,
        labels=h.read_list(run.labels),
        headers=run.headers if run.entry_count else None,
        entries=entries,
        steps=steps,
        deliveries=[],
    )


def _load(run: WorkflowRun, delivery_rows: Iterable[Delivery]) -> Recording:
    # In this order, so that the entries of a run that goes on meanwhile cover its deliveries and steps.
    deliveries = [_read_delivery(row) for row in delivery_rows]
    step_rows = list(run.steps.all())
    entries = _load_entries(run)
    if len(entries) < run.entry_count:
        raise NotRecorded(f"Part of the history of run {run.run_id} has been deleted from the records.")
    payload = Entry(run.first_message_id or "", to_base64(run.payload_json.encode()), STEP)
    delivered = {step.number for step in History(entries).steps() if not step.is_plan}
    steps = [read_run_step(row, is_delivered=row.number in delivered) for row in step_rows]
    return replace(read_run(run, entries or [payload], steps), deliveries=deliveries)


def _load_entries(run: WorkflowRun) -> list[Entry]:
    """The records have a copy of QStash's history. The engine's own is redacted as it is read."""
    columns = ("message_id", "body", "call_type")
    copied = [Entry(*row) for row in run.entries.order_by("position").values_list(*columns)]
    if len(copied) >= run.entry_count or not has_tables():
        return copied
    own = EngineRun.objects.filter(run_id=run.run_id, created_ms=run.created_ms or 0).values("id")
    rows = EngineEntry.objects.filter(run__in=own, position__lt=run.entry_count).order_by("position")
    entries = [Entry(*row) for row in rows.values_list(*columns)]
    steps = {step.position: step for step in History(entries).steps()}
    return [redact_entry(entry, steps.get(position)) for position, entry in enumerate(entries)]


def read_run_step(step: RunStep, *, is_delivered: bool = False) -> RecordedStep:
    has_result = step.state == RunStep.State.SUCCEEDED or is_failure(step.output_json)
    out = step.output_json if has_result and not is_delivered else None
    return RecordedStep(
        step.number,
        step.name,
        step.kind,
        step.group_size,
        step.state,
        step.attempts,
        step.subject,
        out,
        step.in_race,
    )


def _read_delivery(row: Delivery) -> RecordedDelivery:
    return RecordedDelivery(
        id=row.pk,
        kind=row.kind,
        message_id=row.message_id,
        retried=row.retried,
        history_length=row.history_length,
        headers=row.headers,
        body=row.body,
        started_at=row.started_at.isoformat(" ", "seconds"),
        step_number=row.step_number,
        step_name=row.step_name,
        decision=row.decision.action if hasattr(row, "decision") else "",
        status=row.status,
        outcome=row.outcome,
        error=row.error,
        stack=row.stack,
    )


def live_records() -> QuerySet[WorkflowRun]:
    return WorkflowRun.objects.filter(state__in=LIVE_STATES)


def live_recordings() -> Iterator[Recording | None]:
    """One item for each of ``live_records``: ``None`` if the broker says that the run has ended.

    The history is the broker's, which has results that are still to be delivered. Only one is held at a time.
    """
    confirm = _confirm_on_engine if Feature.LOCAL_RUNS.is_active else _confirm_on_qstash
    records, last = live_records().defer("payload_json", "error").order_by("id"), 0
    # Runs that start meanwhile are left out, or a busy project's check would never end.
    newest = WorkflowRun.objects.order_by("id").values_list("id", flat=True).last() or 0
    while batch := list(records.filter(id__gt=last, id__lte=newest)[:BATCH_LENGTH]):
        steps = defaultdict(list)
        for step in RunStep.objects.filter(run__in=batch, ended_at__isnull=True):
            steps[step.run_id].append(read_run_step(step))
        yield from confirm(batch, steps)
        last = batch[-1].pk
        reset_queries()


def unrecorded_runs() -> Iterator[tuple[str, str]]:
    """The id and the workflow of this project's live runs that the broker has and the records lack."""
    if Feature.LOCAL_RUNS.is_active:
        record = live_records().filter(run_id=OuterRef("run_id"), created_ms=OuterRef("created_ms"))
        live = EngineRun.objects.filter(ended_at__isnull=True, is_plain=False).exclude(path="")
        for run_id, path in live.filter(~Exists(record)).values_list("run_id", "path"):
            yield run_id, targets.workflow_name(conf.base_url + path)
        return
    for log in Client().logs(state=RunState.RUNNING):
        # One that someone else has queued is recorded with its first delivery, and has no step to break.
        is_ours = log.steps and log.url.startswith(f"{conf.base_url}/")
        if is_ours and not WorkflowRun.objects.filter(run_id=log.run_id).exists():
            yield log.run_id, targets.workflow_name(log.url)


def _confirm_on_engine(
    records: Sequence[WorkflowRun], steps: dict[int, list[RecordedStep]]
) -> Iterator[Recording | None]:
    live = EngineRun.objects.filter(run_id__in=[record.run_id for record in records], ended_at__isnull=True)
    runs = {(run.run_id, run.created_ms): run for run in live.only("run_id", "created_ms", "headers")}
    for record in records:
        run = runs.get((record.run_id, record.created_ms or 0))
        if run and (entries := load_entries(run)):
            recording = read_run(record, entries, steps[record.pk])
            # The records learn a run's headers only from its first delivery.
            yield replace(recording, headers=redact_headers(h.users_own(run.headers)))
        else:
            yield None


def _confirm_on_qstash(
    records: Sequence[WorkflowRun], steps: dict[int, list[RecordedStep]]
) -> Iterator[Recording | None]:
    broker = get_broker()
    for record in records:
        entries = broker.history(record.run_id)
        # A live run of that id may be a later one.
        if entries and record.first_message_id in (None, entries[0].message_id):
            yield read_run(record, entries, steps[record.pk])
        else:
            yield None
