"""How the client cancels, resumes and restarts runs, one or many."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from django.db.models import Q

from ..exceptions import BrokerError, WorkflowError
from ..execution.broker import Broker, broker_class, get_broker, usable
from ..execution.listings import FailedRun, RunFilter
from ..host.database import chunks
from ..models import WorkflowRun
from ..protocol.messages import RunAddress
from ..protocol.names import Key, full_run_id
from ..protocol.options import RunOptions
from ..protocol.results import note_of_undoing
from . import lineage

PAGE_SIZE = 100


def cancel_runs(run_ids: Sequence[str], *, force: bool) -> int:
    total = 0
    for some in chunks(run_ids, PAGE_SIZE):
        # The engine follows an id by itself.
        successors = {} if broker_class().is_local else lineage.successors(some)
        total += _cancel([run_id for run_id in some if run_id not in successors], force)
        for run_id, successor in successors.items():
            # A newer run that has the id comes first, and only the broker is sure to know of one.
            total += _cancel([run_id], force) or _cancel([successor], force)
    return total


def cancel_families(run_ids: Sequence[str], *, force: bool) -> int:
    """Parents go first, or a child's end would let its parent go on."""
    tops = set(run_ids)
    for some in chunks(run_ids, PAGE_SIZE):
        tops.update(lineage.successors(some).values())
    seen, total = set(tops), cancel_runs(run_ids, force=force)
    # Asked again, since a child may have started another just before its own cancel.
    while found := [run_id for run_id in lineage.live_descendants(tops) if run_id not in seen]:
        seen.update(found)
        total += sum(_cancel(some, force) for some in chunks(found, PAGE_SIZE))
    return total


def cancel_workflow(url: str, *, force: bool) -> int:
    broker, total = get_broker(), 0
    live = [] if broker.reports_endings else lineage.live_runs(url=url)
    try:
        while count := broker.cancel_workflow(url, PAGE_SIZE, force=force):
            total += count
    except BrokerError as error:
        if total:
            broker.report_canceled(live, 0)  # some are still live, so the number proves nothing
            error.args = (f"{total:,} runs were canceled, but others may still be live. {error}",)
        raise
    broker.report_canceled(live, total)
    return total


def _cancel(run_ids: list[str], force: bool) -> int:
    broker = get_broker()
    count = broker.cancel(run_ids, force=force) if run_ids else 0
    if count == len(run_ids):
        broker.report_canceled([RunAddress(run_id, "") for run_id in run_ids], count)
    elif not broker.reports_endings:
        broker.report_canceled(lineage.live_runs(run_id__in=run_ids), count)
    return count


def retry(run_id: Key, overrides: RunOptions, *, restart: bool, force: bool = False) -> str:
    broker, overrides = get_broker(), usable(overrides)
    if not restart and (resumed := broker.resume_canceled(full_run_id(run_id), overrides)):
        return resumed.run_id
    failed = _find_failed(broker, run_id)
    if not broker.is_local:  # the engine knows these, and checks them under the run's lock
        _check_retry(broker, failed, restart=restart)
    return broker.retry(failed, overrides, restart=restart, force=force).run_id


def _check_retry(broker: Broker, failed: FailedRun, *, restart: bool) -> None:
    if note_of_undoing(failed.message) and not restart:
        raise BrokerError(f"Run {failed.run_id} cannot be resumed, as its saga was undone. Restart it.", 409)
    if _is_used_again(broker, failed.run_id, failed.address.created_ms):
        raise BrokerError(
            f"Run {failed.run_id} is not retried, since a newer run has its id and may have "
            "done its work. Trigger a new run, or discard() the failed one.",
            409,
        )


def discard(run_id: Key, *, force: bool) -> None:
    broker = get_broker()
    failed = _find_failed(broker, run_id)
    broker.discard([failed.dlq_id], force=force)
    lineage.note_discarded(failed.address)


def _find_failed(broker: Broker, run_id: Key) -> FailedRun:
    full_id = full_run_id(run_id)
    for each in dict.fromkeys([full_id, broker.successors([full_id]).get(full_id, full_id)]):
        if failed := [run for run in broker.failed(RunFilter([each])) if run.run_id == each]:
            return max(failed, key=lambda run: run.address.created_ms or 0)
    message = f"Run {full_id} is not among the failed runs: it has not failed, or was retried already."
    if not broker.is_local:
        message += " QStash also deletes failed runs, on some plans after days. Then trigger a new run."
    raise BrokerError(message, 404)


def _is_used_again(broker: Broker, run_id: str, created_ms: int | None) -> bool:
    if not created_ms:
        return False
    with suppress(BrokerError):  # QStash keeps its logs apart, and a retry must not depend on them
        if any((log.address.created_ms or 0) > created_ms for log in broker.logs(RunFilter([run_id]))):
            return True
    records = WorkflowRun.objects.filter(run_id=run_id)
    own = records.filter(created_ms=created_ms).values("id")
    # On QStash a record has no creation time until the run's first delivery.
    newer = records.filter(Q(created_ms__gt=created_ms) | Q(created_ms=None, id__gt=own))
    return bool(lineage.from_records(newer.exists))


@dataclass
class Tally:
    """Counts what an action on many runs has done."""

    done: int = 0
    skipped: int = 0
    failed: int = 0

    @property
    def handled(self) -> int:
        return self.done + self.skipped + self.failed

    def attempt(self, act: Callable[[], str | None]) -> str | WorkflowError | None:
        """``act`` says what it has done, or nothing if the run needs it no more. An error is returned."""
        try:
            line = act()
        except WorkflowError as error:
            self.failed += 1
            return error
        self.done, self.skipped = self.done + bool(line), self.skipped + (not line)
        return line
