"""A run's status, from the broker's log, the records and its progress, and the wait for its result."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from django.utils.translation import gettext as _

from ..codecs import chain, encryption
from ..conf import conf
from ..exceptions import RunCanceled, RunFailed, RunNotFound, UsageError
from ..execution.broker import Feature, broker_class, get_broker
from ..execution.listings import RunFilter, RunLog, RunStatus, StepLog
from ..host import targets
from ..host.database import chunks, connection, has_snapshot, in_callers_transaction, is_uncommitted
from ..host.stopping import is_delivering
from ..models import EngineRun, OutboxItem, RunProgress, WorkflowRun
from ..protocol.durations import Duration, to_seconds
from ..protocol.history import INVOKE
from ..protocol.messages import RunAddress
from ..protocol.names import Key, full_run_id
from ..protocol.reports import RunState
from . import lineage
from .reasons import Reasons, open_step

# Seconds between two looks
ENGINE_PAUSE = 0.025
QSTASH_PAUSES = (0.1, 2.0)
# Seconds for which a run that has just ended may be missing from QStash's logs
QSTASH_LAG = 5.0


def status(run_id: str) -> RunStatus:
    broker, run_id = get_broker(), lineage.successors([run_id]).get(run_id, run_id)
    log = next((log for log in broker.logs(RunFilter([run_id], page_size=1)) if log.run_id == run_id), None)
    record = lineage.newest_record(run_id)
    # QStash's logs lag: they may lack the run, or show only an earlier one of its id.
    if not broker.is_local and record and (log is None or _is_younger(record, log)):
        return _of_record(record)
    if log:
        return replace(of_log(log, record), result=_result(log, log.stored_result))
    if not broker.is_local and broker.history(run_id) is not None:
        return RunStatus(run_id, RunState.QUEUED, reason=Reasons().of(run_id, None).text)
    if OutboxItem.holds_start(run_id):
        reason = _("It is in the outbox, as the broker lacks it so far.")
        return RunStatus(run_id, RunState.QUEUED, reason=reason)
    raise RunNotFound(run_id)


def of_log(log: RunLog, record: WorkflowRun | None) -> RunStatus:
    progress = RunProgress.of(log.address)
    value = _counts_of_group(log) or (progress and progress.value)
    failing = log.failed_attempts[-1].step if log.failed_attempts else None
    if log.state is not RunState.RUNNING:
        step = failing if log.state is RunState.FAILED else None
        error = log.error and encryption.reveal(log.error)
        return RunStatus(log.run_id, log.state, step, value, log.result, error)
    state, pending = log.detailed_state, open_step(log)
    reason = Reasons().of(log.run_id, record, log, pending)
    # Only the engine knows of a delivery in flight. On QStash the records may.
    has_begun = broker_class().is_local or (record and record.started_at)
    # To a log, a run is queued or asleep until the delivery that follows has succeeded.
    if reason.cause == "retrying" or (reason.cause == "executing" and has_begun):
        state = RunState.RUNNING
    if pending and state is not RunState.RUNNING:
        step = pending.name
    else:
        step = failing or (record and record.current_step) or _unfinished(log, progress)
    if reason.cause == "run_paused":
        state = RunState.PAUSED
    return RunStatus(log.run_id, state, step, value, reason=reason.text)


def _result(run: RunLog | WorkflowRun | EngineRun, stored: str) -> object:
    if run.state != RunState.SUCCEEDED:
        return None
    declared = targets.declared_type(run.url, "result_type")
    return chain.read(stored, f"The result of run {run.run_id}", "result", declared)


def _counts_of_group(log: RunLog) -> dict[str, int] | None:
    """On QStash a map is a group of children with one name. The engine writes its counts as progress."""
    if Feature.LARGE_MAPS.is_active or not log.steps or log.state is not RunState.RUNNING:
        return None
    group: list[StepLog] = []
    for step in sorted(log.steps, key=lambda step: step.number):
        group = [*group, step] if group and len(group) < group[0].entry.group_size else [step]
    total = group[0].entry.group_size
    if total == 1 or {(step.name, step.kind) for step in group} != {(group[0].name, INVOKE)}:
        return None
    return {"done": sum(not step.pending_state for step in group), "total": total}


def _unfinished(log: RunLog, progress: RunProgress | None) -> str | None:
    """The name of a step that has reported progress, and has no result yet."""
    done = {step.number for step in log.steps if not step.pending_state}
    return progress.step if progress and progress.step and progress.step_number not in done else None


def _is_younger(record: WorkflowRun, log: RunLog) -> bool:
    if record.created_ms and log.address.created_ms:
        return record.created_ms > log.address.created_ms
    if record.first_message_id and log.first_message_id:
        return record.first_message_id != log.first_message_id and not record.has_ended
    return bool(log.ended_at and record.created_at.timestamp() > log.ended_at.timestamp())


def _of_record(record: WorkflowRun) -> RunStatus:
    progress = RunProgress.of(RunAddress(record.run_id, record.url, record.created_ms))
    return RunStatus(
        record.run_id,
        RunState(record.state),
        record.current_step or None,
        progress.value if progress and record.started_at else None,
        _result(record, record.result_json),
        encryption.reveal(record.error) if record.state == RunState.FAILED else None,
        None if record.has_ended else Reasons().of(record.run_id, record).text,
    )


class Wait:
    """Call ``next_pause`` and pause, until it gives ``None``. Then there is a ``result``."""

    # The test kit's: it makes the deliveries until that run has ended, or so many seconds have passed.
    drive: Callable[[str, float], None] | None = None

    def __init__(self, run_id: Key, timeout: Duration | None) -> None:
        self.run_id = full_run_id(run_id)
        self.timeout = math.inf if timeout is None else to_seconds(timeout)
        self.result: Any = None
        self._is_local = broker_class().is_local
        # Whether it has seen the run live on the engine
        self._was_live = False
        self._began = time.monotonic()

    def next_pause(self) -> float | None:
        waited = time.monotonic() - self._began
        if self._was_live and waited < self.timeout and (pause := _live_runs.pause_for(self)) is not None:
            return min(pause, self.timeout - waited)
        if self._was_live and self._has_succeeded():
            return None
        self._check_caller()
        if Wait.drive:
            Wait.drive(self.run_id, self.timeout)
            waited = self.timeout
        if self._has_ended(waited):
            return None
        if self._is_local and _sees_no_commits():
            raise UsageError(
                f"result() would never see the end of run {self.run_id} from inside this transaction. "
                "Call it outside transaction.atomic(), or use status()."
            )
        if waited >= self.timeout:
            raise TimeoutError(f"Run {self.run_id} has not ended yet. It goes on.")
        pause = min(max(waited / 4, QSTASH_PAUSES[0]), QSTASH_PAUSES[1])
        if self._is_local:
            _live_runs.add(self)
            pause, self._was_live = ENGINE_PAUSE, True
        return min(pause, self.timeout - waited)

    def _has_succeeded(self) -> bool:
        """The usual end, from one row: a status would read the run's whole history."""
        runs = EngineRun.objects.filter(run_id=self.run_id).only("run_id", "state", "result", "url")
        run = runs.order_by("created_ms").last()
        self.result = run and _result(run, run.result)
        return run is not None and run.state == RunState.SUCCEEDED

    def _has_ended(self, waited: float) -> bool:
        try:
            found = status(self.run_id)
        except RunNotFound:
            if self._is_local or conf.RECORD or waited >= min(QSTASH_LAG, self.timeout):
                raise
            return False
        self.run_id, self.result = found.run_id, found.result
        if found.state is RunState.FAILED:
            raise RunFailed(found.run_id, found.error or "", found.step)
        if found.state is RunState.CANCELED:
            raise RunCanceled(found.run_id)
        return found.has_ended

    def _check_caller(self) -> None:
        if is_delivering.get():
            raise UsageError(
                "result() cannot be used inside a workflow, where it would hold up a worker. "
                "Use context.invoke() to wait for another run."
            )
        if is_uncommitted(self.run_id):
            raise UsageError(
                f"Run {self.run_id} starts only when the transaction that triggered it commits. "
                "Call result() after that: under ATOMIC_REQUESTS, in a view with @non_atomic_requests."
            )


class _LiveRuns:
    """The waits whose run was live at the last look. One query looks for all the waits of a process."""

    def __init__(self) -> None:
        self._waits: WeakSet[Wait] = WeakSet()
        self._lock = threading.Lock()
        self._next_look = 0.0

    def add(self, wait: Wait) -> None:
        with self._lock:
            self._waits.add(wait)

    def pause_for(self, wait: Wait) -> float | None:
        """Look, if that is due. Returns the seconds until the next look, or ``None`` if its run has ended."""
        with self._lock:
            if time.monotonic() >= self._next_look:
                self._next_look = time.monotonic() + ENGINE_PAUSE
                for waits in chunks(list(self._waits), 500):
                    runs = EngineRun.objects.filter(run_id__in=[each.run_id for each in waits], ended_at=None)
                    live = set(runs.values_list("run_id", flat=True))
                    self._waits.difference_update(each for each in waits if each.run_id not in live)
            return max(self._next_look - time.monotonic(), 0) if wait in self._waits else None


_live_runs = _LiveRuns()


def _sees_no_commits() -> bool:
    """On SQLite an open transaction keeps workers from writing, or does not see what they write."""
    database = connection()
    return in_callers_transaction(database) and (database.vendor != "postgresql" or has_snapshot(database))
