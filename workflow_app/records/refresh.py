"""Takes a run's state from the broker, which owns it, and repairs the run's record."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from django.db import DatabaseError
from django.utils.translation import gettext as _

from ..client import Client
from ..codecs import encryption
from ..conf import conf
from ..execution.broker import broker_class, get_broker
from ..execution.listings import RunLog
from ..host import clock, targets
from ..host.database import writing
from ..models import RunStep, WorkflowRun
from ..models.records import LIVE_STATES, to_datetime
from ..protocol.history import WAIT, WAIT_FOR_WEBHOOK, to_base64
from ..protocol.messages import RunAddress
from ..protocol.reports import RunEnded, RunQueued, RunState
from ..protocol.values import storable
from .updates import RunUpdate
from .writer import Identity, write

logger = logging.getLogger("workflow_app")


def refresh(record: WorkflowRun) -> bool:
    """Repair one record, and return whether the broker knows its run."""
    for log in Client().logs(record.run_id):
        if _identity(log).matches(record):
            _repair(record.pk, log)
            return True
    # Logs can lag behind or expire, but a live run always has a history.
    if not record.has_ended and get_broker().history(record.run_id) is None:
        address = RunAddress(record.run_id, "", record.created_ms)
        error = _("The broker no longer knows this run, so how it ended is unknown.")
        write([RunEnded(address, clock.now(), RunState.CANCELED, error=error)])
    return False


def note_answer(record: WorkflowRun, number: int) -> None:
    """An event has just ended that step's wait, which no report tells before the next delivery."""
    if broker_class().is_local:
        refresh(record)
        return
    # QStash's logs lag.
    with _repairing(record.pk) as repair:
        repair.answered(number, to_datetime(clock.now()))


def reconcile(logs: Sequence[RunLog]) -> list[WorkflowRun]:
    """Each run's record, repaired. Where none can be kept, an unsaved one stands in."""
    if conf.RECORD:
        try:
            before = _find(logs)
            if missing := [log for log, record in zip(logs, before, strict=True) if record is None]:
                write([_queued(log) for log in reversed(missing)])
            return list(map(_reconciled, logs, _find(logs) if missing else before, before))
        except DatabaseError:
            logger.exception("The records could not be repaired. No run is affected.")
    return [_stand_in(log) for log in logs]


def _reconciled(log: RunLog, record: WorkflowRun | None, before: WorkflowRun | None) -> WorkflowRun:
    if record is None:
        return _stand_in(log)
    return record if before and _agrees(record, log) else _repair(record.pk, log, is_new=before is None)


def _find(logs: Sequence[RunLog]) -> list[WorkflowRun | None]:
    by_run_id = defaultdict(list)
    records = WorkflowRun.objects.filter(run_id__in=[log.run_id for log in logs])
    for record in records.defer("payload_json", "result_json").order_by("-id"):
        by_run_id[record.run_id].append(record)
    return [next(filter(_identity(log).matches, by_run_id[log.run_id]), None) for log in logs]


def _agrees(record: WorkflowRun, log: RunLog) -> bool:
    if log.state is not RunState.RUNNING:
        return record.has_ended and record.state == log.state
    # A run can end after its log was read, so an ended record is not taken back.
    return record.has_ended or (record.state in LIVE_STATES and record.step_count >= len(log.steps))


@contextmanager
def _repairing(pk: int) -> Iterator["_Repair"]:
    """Locks the record, and saves it and its steps at the end."""
    with writing():
        run = WorkflowRun.objects.select_for_update().get(pk=pk)
        repair = _Repair(run, RunStep.objects.filter(run=run, ended_at__isnull=True))
        yield repair
        run.save(using=conf.DATABASE)
        repair.save_steps()


def _repair(pk: int, log: RunLog, *, is_new: bool = False) -> WorkflowRun:
    with _repairing(pk) as repair:
        run = repair.run
        repair.catch_up(log)
        if log.state is not RunState.RUNNING:
            if run.state != log.state:
                run.ended_at = None
            repair.ended(_ending(log))
        elif not run.has_ended and (run.state not in LIVE_STATES or (is_new and not run.open_step_count)):
            # A log does not say when the next delivery is due.
            run.state, run.due_at = log.detailed_state.value, None
        run.created_ms = run.created_ms or log.address.created_ms
    return run


class _Repair(RunUpdate):
    def catch_up(self, log: RunLog) -> None:
        """Add what the broker's log knows and no report has told."""
        for logged in sorted(log.steps, key=lambda step: step.number):
            entry, pending = logged.entry, logged.pending_state
            at = to_datetime((logged.created_at or log.created_at or self.run.created_at).timestamp())
            is_new = entry.number > self.run.step_count
            if not pending:
                self._reopen(entry)
            step = self._step(entry, at)
            if step and not pending:
                if entry.out and entry.kind in (WAIT, WAIT_FOR_WEBHOOK):  # logs give an event's data as text
                    entry = entry._replace(out=to_base64(entry.out.encode(errors="replace")))
                self._close_by(step, entry, step.ended_at or max(at, step.queued_at))
            elif step and pending and (is_new or not step.attempts):
                step.state, step.subject = pending.value, storable(logged.event_id) or step.subject
                step.due_at = to_datetime(logged.deadline) if logged.deadline else step.due_at
        if self.changed_steps:
            self._sum_up(to_datetime(clock.now()))

    def answered(self, number: int, at: datetime) -> None:
        """The step waits no more, but for the delivery that brings its result."""
        if step := self._open.get(number):
            step.state, step.due_at, self.changed_steps[number] = RunStep.State.QUEUED, at, step
            self._sum_up(None)


def _stand_in(log: RunLog) -> WorkflowRun:
    is_live = log.state is RunState.RUNNING
    return WorkflowRun(
        run_id=log.run_id,
        workflow=targets.workflow_name(log.url),
        labels=",".join(log.labels),
        state=log.detailed_state.value,
        current_step=next((step.name for step in log.steps if step.pending_state), ""),
        error=log.error or "",
        created_at=to_datetime(_created(log)),
        ended_at=None if is_live else to_datetime(_ending(log).at),
    )


def _created(log: RunLog) -> float:
    return log.created_at.timestamp() if log.created_at else clock.now()


def _identity(log: RunLog) -> Identity:
    return Identity(log.address, log.first_message_id)


def _queued(log: RunLog) -> RunQueued:
    payload = b"" if log.payload is None else log.stored_payload.encode(errors="backslashreplace")
    parent = RunAddress(log.parent_id, "") if log.parent_id else None
    return RunQueued(
        log.address, _created(log), clock.now(), log.first_message_id, payload, log.labels, "", parent
    )


def _ending(log: RunLog) -> RunEnded:
    at = log.ended_at.timestamp() if log.ended_at else clock.now()
    result = None if log.result is None else storable(log.stored_result)
    return RunEnded(log.address, at, log.state, result, encryption.seal_error(log.error or ""))
