"""Writes reports to the records, a batch at a time. A failure is logged, and changes no run."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from django.db import IntegrityError
from django.db.models import F, Value
from django.db.models.functions import Greatest, Least

from ..brokers.features import Feature
from ..conf import conf
from ..host.database import writing
from ..host.sql import SQL
from ..models import Delivery, RecordedEntry, RunLabel, RunStep, WorkflowRun
from ..models.records import to_datetime
from ..protocol.decision import Decision
from ..protocol.requests import Kind, Request
from ..reporting.reports import DeliveryReport, Report, RunEnded, RunQueued, StepStarted, StepState
from . import open_steps
from .identity import (
    UPDATED_FIELDS,
    Identity,
    describe_start,
    describe_workflow,
    find_records,
    has_record,
    new_record,
)
from .rows import decision_row, delivery_row, entry_rows
from .updates import RunUpdate

logger = logging.getLogger("workflow_app")

_LABEL = (
    f"INSERT INTO {RunLabel._meta.db_table} (run_id, name) "
    f"SELECT id, %s FROM {WorkflowRun._meta.db_table} WHERE run_id IN %s"
)
_STEP_FIELDS = (
    *("name", "kind", "group_size", "in_race", "state", "subject", "flow_key", "output_json", "attempts"),
    *("started_at", "ended_at", "due_at"),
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
        with open_steps.reading(self._sql, runs, news) as steps:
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
            attempts=Greatest(F("attempts"), report.request.retried + 1),
            started_at=Least(F("started_at"), Value(to_datetime(report.started_at))),
            subject=step.subject,
            flow_key=step.flow_key,
        )
