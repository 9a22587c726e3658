"""The runs that have not ended: listed by the records, and confirmed by the broker, which owns them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from django.db import reset_queries
from django.db.models import Exists, OuterRef, QuerySet

from ..brokers import get_broker
from ..brokers.features import Feature
from ..client import Client
from ..conf import conf
from ..engine.store.histories import load_entries
from ..host import targets
from ..models import EngineRun, RunStep, WorkflowRun
from ..models.records import LIVE_STATES
from ..protocol import headers as h
from ..records.redaction import redact_headers
from ..reporting.reports import RunState
from .recordings import RecordedStep, Recording, read_run, read_run_step

BATCH_LENGTH = 500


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
