"""Finds the record that a report is about, or makes it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from ..host import targets
from ..host.sql import SQL, build
from ..models import RunLabel, WorkflowRun
from ..models.records import to_datetime
from ..protocol import headers as h
from ..protocol.messages import RunAddress
from ..protocol.requests import Kind, Request
from ..protocol.values import storable
from ..reporting.reports import Report, RunEnded, RunQueued, address_of
from .redaction import redact_headers, redact_url
from .resuming import carry_over

# What a report can change, and what tells runs apart. The rest is large, and is left unread.
UPDATED_FIELDS = (
    *("created_ms", "state", "current_step", "flow_key", "error", "warning_count", "stall"),
    *("started_at", "ended_at", "due_at", "entry_count", "step_count", "open_step_count"),
)
_READ_FIELDS = ("id", "run_id", "first_message_id", *UPDATED_FIELDS)

Latest = Callable[..., int | None]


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
    record.headers = redact_headers(h.users_own(request.headers))


def _payload(data: bytes) -> str:
    return storable(data.decode(errors="replace"))
