"""Writes reports to the records, a batch at a time. A failure is logged, and changes no run."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from django.db import IntegrityError
from django.db.models import F, Value
from django.db.models.functions import Greatest, Least

from ..conf import conf
from ..execution.broker import Feature
from ..host import targets
from ..host.database import writing
from ..host.sql import SQL, build
from ..models import Delivery, RecordedEntry, RunLabel, RunStep, WorkflowRun
from ..models.records import to_datetime
from ..protocol import headers as h
from ..protocol.decision import Decision
from ..protocol.messages import RunAddress
from ..protocol.reports import DeliveryReport, Report, RunEnded, RunQueued, StepStarted, StepState, address_of
from ..protocol.requests import Kind, Request
from ..protocol.values import storable
from .redaction import redact_url
from .rows import decision_row, delivery_row, entry_rows
from .updates import RunUpdate, carry_over

logger = logging.getLogger("workflow_app")

_LABEL = (
    f"INSERT INTO {RunLabel._meta.db_table} (run_id, name) "
    f"SELECT id, %s FROM {WorkflowRun._meta.db_table} WHERE run_id IN %s"
)
_STEP_FIELDS = (
    *("name", "kind", "group_size", "in_race", "state", "subject", "flow_key", "output_json", "attempts"),
    *("started_at", "ended_at", "due_at"),
)


# What a report can change, and what tells runs apart. The rest is large, and is left unread.
UPDATED_FIELDS = (
    *("created_ms", "state", "current_step", "flow_key", "error", "warning_count", "stall"),
    *("started_at", "ended_at", "due_at", "entry_count", "step_count", "open_step_count"),
)
_READ_FIELDS = ("id", "run_id", "first_message_id", *UPDATED_FIELDS)

Latest = Callable[..., int | None]


# With no more than so many, all are read.
FEW = 50

_ALL = "WHERE run_id IN %s AND ended_at IS NULL ORDER BY number"
_OTHERS = f"FROM {RunStep._meta.db_table} WHERE run_id = %s AND ended_at IS NULL AND NOT (number IN %s)"
# The run is summed up from the first step in each state, the next that is due, and those that have failed.
_SOME = (
    "WHERE run_id = %s AND ended_at IS NULL AND (number IN %s OR state = 'retrying'"
    f" OR number IN (SELECT MIN(number) {_OTHERS} GROUP BY state)"
    f" OR number = (SELECT number {_OTHERS} AND due_at IS NOT NULL ORDER BY due_at LIMIT 1)) ORDER BY number"
)


def write(reports: Sequence[Report], **_: Any) -> None:
    if not conf.RECORD or not (reports := [report for report in reports if has_record(report)]):
        return
    try:
        _write(reports)
    except Exception as error:
        # Alone, a report that lost the race to make its record finds it, and a bad one harms no other.
        if len(reports) == 1 and not isinstance(error, IntegrityError):
            logger.exception("A report could not be recorded. The run is not affected.")
            return
        for report in reports:
            try:
                _write([report])
            except Exception:
                logger.exception("A report could not be recorded. The run is not affected.")


def write_queued(sql: SQL, reports: Sequence[RunQueued], **_: Any) -> None:
    """For runs of one trigger with new ids, which can have no records yet. A failure is the caller's."""
    if not (conf.RECORD and reports):
        return
    workflows: dict[str, dict[str, str]] = {}
    records, labeled = [], defaultdict(list)
    for report in reports:
        if (url := report.run.url) not in workflows:
            workflows[url] = describe_workflow(url, report.path)
        records.append(new_record(Identity(report.run, report.first_message_id), report, workflows[url]))
        for label in report.labels:
            labeled[label].append(report.run.run_id)
    sql.insert(records)
    for label, run_ids in labeled.items():
        sql.execute(_LABEL, label, run_ids)


def _write(reports: Sequence[Report]) -> None:
    with writing():
        Writer(SQL()).write(reports)


class Writer:
    def __init__(self, sql: SQL) -> None:
        self._sql = sql
        # The engine's own entries are in the same database.
        self._copies_entries = not Feature.LOCAL_RUNS.is_active
        self._entries: list[RecordedEntry] = []
        self._deliveries: list[tuple[Delivery, Decision | None]] = []
        # By run: the fields that have changed beside ``UPDATED_FIELDS``
        self._other_fields: dict[int, tuple[str, ...]] = defaultdict(tuple)

    def write(self, reports: Sequence[Report]) -> None:
        runs, news = {}, defaultdict(list)
        for report, record in zip(reports, find_records(self._sql, reports), strict=True):
            if record and isinstance(report, DeliveryReport | StepStarted | RunEnded):
                runs[record.id] = record
                news[record.id].append(report)
        moved = []
        with _reading_open_steps(self._sql, runs, news) as steps:
            for pk, run in runs.items():
                moved.append(update := RunUpdate(run, steps[pk]))
                for report in news[pk]:
                    self._apply(update, report)
        self._save(moved)

    def _apply(self, update: RunUpdate, report: DeliveryReport | StepStarted | RunEnded) -> None:
        run = update.run
        if isinstance(report, RunEnded):
            if update.ended(report):
                self._other_fields[run.id] += ("result_json",)
            return
        self._keep_entries(run, report.request)
        if isinstance(report, StepStarted):
            update.step_started(report)
        else:
            row = delivery_row(run, report, report.step or update.attempted(report))
            self._deliveries.append((row, report.decision))
            update.delivered(report, row.started_at, row.ended_at)

    def _keep_entries(self, run: WorkflowRun, request: Request) -> None:
        if request.history and request.kind is Kind.DELIVERY:
            if not run.entry_count:
                describe_start(run, request)
                self._other_fields[run.id] += ("first_message_id", "payload_json", "headers")
            if self._copies_entries:
                self._entries += entry_rows(run, request.history)

    def _save(self, moved: list[RunUpdate]) -> None:
        sql, alike = self._sql, defaultdict(list)
        for each in moved:
            alike[self._other_fields[each.run.id]].append(each.run)
        with sql.together():
            for fields, runs in alike.items():
                sql.update(runs, (*UPDATED_FIELDS, *dict.fromkeys(fields)))
            sql.insert(self._entries)
            steps = [step for each in moved for step in each.changed_steps.values()]
            sql.update([step for step in steps if step.id], _STEP_FIELDS)
            sql.insert([step for step in steps if not step.id])
            decided = [(delivery, decision) for delivery, decision in self._deliveries if decision]
            sql.insert([delivery for delivery, _ in self._deliveries], with_ids=bool(decided))
            sql.insert([decision_row(delivery, decision) for delivery, decision in decided])
        for each in moved:
            for report in each.late:
                _add_late_attempt(each.run, report)


def _add_late_attempt(run: WorkflowRun, report: DeliveryReport) -> None:
    """On QStash the next delivery often overtakes a report. The step has ended, but this is how it went."""
    if (step := report.step) and step.state is not StepState.QUEUED:
        RunStep.objects.filter(run=run, number=step.number).update(
            attempts=Greatest(F("attempts"), report.request.attempt),
            started_at=Least(F("started_at"), Value(to_datetime(report.started_at))),
            subject=step.subject,
            flow_key=step.flow_key,
        )


class Identity(NamedTuple):
    run: RunAddress
    first_message_id: str | None = None

    @classmethod
    def of(cls, report: Report) -> "Identity":
        if isinstance(report, RunQueued):
            return cls(report.run, report.first_message_id)
        if isinstance(report, RunEnded):
            return cls(report.run)
        history = report.request.history
        return cls(report.request.run, history.first.message_id if history else None)

    def matches(self, record: WorkflowRun) -> bool:
        if self.run.created_ms and record.created_ms:
            return self.run.created_ms == record.created_ms
        if self.first_message_id and record.first_message_id:
            return self.first_message_id == record.first_message_id
        # Nothing tells them apart, and only one run of an id is live at a time.
        return not record.has_ended or not (self.run.created_ms or self.first_message_id)


def has_record(report: Report) -> bool:
    """A start by plain message is recorded by the run that it queues, if it does."""
    if isinstance(report, RunQueued | RunEnded):
        return True
    return report.request.kind is not Kind.PLAIN_START and bool(report.request.run.run_id)


def find_records(sql: SQL, reports: Sequence[Report]) -> list[WorkflowRun | None]:
    """Each report's record, locked. Reports of one run get the same instance."""
    addresses = list(map(address_of, reports))
    known = defaultdict(list)
    for record in _lock_records(sql, {address.run_id for address in addresses}):
        known[record.run_id].append(record)

    # The children of a map come in hundreds, and have one parent and one workflow.
    latest, workflow_at = cache(_latest), cache(describe_workflow)
    records: list[WorkflowRun | None] = []
    heirs: list[tuple[WorkflowRun, RunQueued]] = []
    new = []
    for address, report in zip(addresses, reports, strict=True):
        same_id = known[address.run_id]
        if same_id and address.created_ms and same_id[0].created_ms == address.created_ms:
            found: WorkflowRun | None = same_id[0]
        else:
            found = next(filter(Identity.of(report).matches, same_id), None)
        queued = report if isinstance(report, RunQueued) else None
        if found is None and address.url:
            found = new_record(Identity.of(report), report, workflow_at(address.url))
            found.parent_id, found.origin_id = _relatives(queued, latest) if queued else (None, None)
            same_id.insert(0, found)
            new.append(found)
        elif found and queued and queued.is_postponed:
            _postpone(found, queued)
        elif found and queued and found.pk:
            _complete(found, queued, latest)
        if found:
            found.created_ms = found.created_ms or address.created_ms
            if queued and queued.carried_steps:
                heirs.append((found, queued))
        records.append(found)

    sql.insert(new, with_ids=True)
    sql.insert(
        [RunLabel(run_id=record.pk, name=name) for record in new for name in h.read_list(record.labels)]
    )
    for found, queued in heirs:
        if origin_id := _relatives(queued, latest)[1]:
            carry_over(found, origin_id, queued)
            sql.update([found], UPDATED_FIELDS)
    return records


def _lock_records(sql: SQL, run_ids: set[str]) -> list[WorkflowRun]:
    return sql.select(
        WorkflowRun, "WHERE run_id IN %s ORDER BY id DESC FOR UPDATE", run_ids, only=_READ_FIELDS
    )


def describe_workflow(url: str, path: str | None = None) -> dict[str, str]:
    path = path or targets.local_path(url) or ""
    endpoint = targets.endpoint_at(path) if path else None
    name = endpoint.name if endpoint else targets.bare_url(url)
    return {"workflow": name[:255], "url": redact_url(url), "path": redact_url(path)}


def new_record(identity: Identity, report: Report, workflow: dict[str, str]) -> WorkflowRun:
    run, first_message_id = identity
    known = {"run_id": run.run_id, "created_ms": run.created_ms, "first_message_id": first_message_id}
    record = build(WorkflowRun, **known, **workflow)
    if isinstance(report, RunQueued):
        seen_at = report.at
        record.labels, record.payload_json = ",".join(report.labels), _payload(report.payload)
        record.due_at, record.flow_key = to_datetime(report.due), report.flow_key
    elif isinstance(report, RunEnded):
        seen_at = report.at
    else:
        seen_at = report.started_at
        record.labels = storable(",".join(label[:255] for label in report.request.labels))
    record.created_at = to_datetime(run.created_ms / 1000 if run.created_ms else seen_at)
    return record


def _complete(record: WorkflowRun, queued: RunQueued, latest: Latest) -> None:
    """On QStash, a run's first delivery can be recorded before its start is."""
    parent_id, origin_id = _relatives(queued, latest)
    if parent_id or origin_id:
        WorkflowRun.objects.filter(pk=record.pk).update(parent_id=parent_id, origin_id=origin_id)


def _postpone(record: WorkflowRun, queued: RunQueued) -> None:
    record.payload_json, record.due_at = _payload(queued.payload), to_datetime(queued.due)
    WorkflowRun.objects.filter(pk=record.pk).update(payload_json=record.payload_json, due_at=record.due_at)


def _latest(run_id: str, **lookups: object) -> int | None:
    runs = WorkflowRun.objects.filter(run_id=run_id, **lookups).order_by("id")
    return runs.values_list("id", flat=True).last()


def _relatives(queued: RunQueued, latest: Latest) -> tuple[int | None, int | None]:
    return (
        latest(queued.parent.run_id) if queued.parent else None,
        latest(queued.origin_id, ended_at__isnull=False) if queued.origin_id else None,
    )


def describe_start(record: WorkflowRun, request: Request) -> None:
    """Fill in what only a delivery's request tells, when the first one is recorded."""
    assert request.history
    record.first_message_id = request.history.first.message_id[:255] or None
    record.payload_json = _payload(request.history.first.data)
    record.headers = h.redact_headers(h.users_own(request.headers))


def _payload(data: bytes) -> str:
    return storable(data.decode(errors="replace"))


@contextmanager
def _reading_open_steps(
    sql: SQL, runs: Mapping[int, WorkflowRun], reports: Mapping[int, Sequence[Report]]
) -> Iterator[dict[int, list[RunStep]]]:
    """By run. Inside the block, ``open_step_count`` leaves out those that have not been read."""
    some = {
        pk: sql.select(RunStep, _SOME, *[pk, named] * 3, later=True)
        for pk, run in runs.items()
        if run.open_step_count > FEW and (named := _named(run, reports[pk]))
    }
    steps = defaultdict(list, some)
    if whole := [pk for pk, run in runs.items() if run.open_step_count and pk not in some]:
        for step in sql.select(RunStep, _ALL, whole):
            steps[step.run_id].append(step)
    elif some:
        sql.send()
    unread = {pk: runs[pk].open_step_count - len(read) for pk, read in some.items()}
    for pk, count in unread.items():
        runs[pk].open_step_count -= count
    yield steps
    for pk, count in unread.items():
        runs[pk].open_step_count += count


def _named(run: WorkflowRun, reports: Sequence[Report]) -> set[int]:
    """The numbers of the steps that the reports may change, or none if that could be any."""
    numbers, known = set[int](), run.entry_count
    for report in reports:
        if isinstance(report, RunEnded | RunQueued):
            return set()
        history, planned = (
            report.request.history,
            report.planned if isinstance(report, DeliveryReport) else [],
        )
        steps = [report.step, report.request.step, *planned]
        numbers.update(step.number for step in steps if step)
        if history:
            if history.canceled_from is not None:
                return set()
            numbers.update(step.number for step in (history.own_step, *history.steps(known)) if step)
            known = max(known, history.length)
    return numbers
