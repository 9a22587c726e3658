"""How the client cancels, resumes and restarts runs, one or many."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..conf import conf
from ..exceptions import BrokerError, WorkflowError
from ..execution.broker import Broker, Feature, usable
from ..execution.listings import FailedRun, RunFilter
from ..host.database import chunks
from ..protocol.messages import RunAddress
from ..protocol.names import full_run_id
from ..protocol.options import RunOptions
from ..protocol.reports import RunState
from ..protocol.results import UNDONE
from . import lineage

PAGE_SIZE = 100


def cancel_runs(broker: Broker, run_ids: Sequence[str], *, force: bool) -> int:
    total = 0
    for some in chunks(run_ids, PAGE_SIZE):
        successors = lineage.successors(some, asks_engine=Feature.LOCAL_RUNS.is_active)
        total += _cancel(broker, [run_id for run_id in some if run_id not in successors], force)
        for run_id, successor in successors.items():
            # A newer run that has the id comes first, and only the broker is sure to know of one.
            total += _cancel(broker, [run_id], force) or _cancel(broker, [successor], force)
    return total


def cancel_families(broker: Broker, run_ids: Sequence[str], *, force: bool) -> int:
    """Parents go first, or a child's end would let its parent go on."""
    tops = set(run_ids)
    for some in chunks(run_ids, PAGE_SIZE):
        tops.update(lineage.successors(some, asks_engine=Feature.LOCAL_RUNS.is_active).values())
    seen, total = set(tops), cancel_runs(broker, run_ids, force=force)
    # Again, since a child may have started another just before its own cancel.
    while found := [run_id for run_id in _live_descendants(broker, tops) if run_id not in seen]:
        seen.update(found)
        total += sum(_cancel(broker, list(some), force) for some in chunks(found, PAGE_SIZE))
    return total


def _live_descendants(broker: Broker, run_ids: set[str]) -> list[str]:
    if Feature.LOCAL_RUNS.is_active:
        return lineage.on_engine(run_ids)
    if conf.RECORD:
        return lineage.on_record(run_ids)
    logs = list(broker.logs(RunFilter(state=RunState.RUNNING, page_size=PAGE_SIZE)))
    parents = {log.run_id: log.parent_id for log in logs}

    def is_below(run_id: str | None, path: tuple[str, ...]) -> bool:
        if not run_id or run_id in path:  # an id that is used again can make a circle
            return False
        if run_id not in parents:
            parents[run_id] = next((log.parent_id for log in broker.logs(RunFilter([run_id]))), None)
        return parents[run_id] in run_ids or is_below(parents[run_id], (*path, run_id))

    return [log.run_id for log in reversed(logs) if is_below(log.run_id, ())]


def cancel_workflow(broker: Broker, url: str, *, force: bool) -> int:
    live = [] if broker.reports_endings else lineage.live_runs(url=url)
    total = 0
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


def _cancel(broker: Broker, run_ids: list[str], force: bool) -> int:
    count = broker.cancel(run_ids, force=force) if run_ids else 0
    if count == len(run_ids):
        broker.report_canceled([RunAddress(run_id, "") for run_id in run_ids], count)
    elif not broker.reports_endings:
        broker.report_canceled(lineage.live_runs(run_id__in=run_ids), count)
    return count


def retry(broker: Broker, run_id: str, overrides: RunOptions, *, restart: bool) -> str:
    failed = find_failed(broker, run_id)
    if failed.message.endswith(UNDONE) and not restart:
        raise BrokerError(f"Run {failed.run_id} cannot be resumed, as its saga was undone. Restart it.", 409)
    if _is_used_again(broker, failed.run_id, failed.address.created_ms):
        raise BrokerError(
            f"Run {failed.run_id} is not retried, since a newer run has its id and may have "
            "done its work. Trigger a new run, or discard() the failed one.",
            409,
        )
    return broker.retry(failed, usable(overrides), restart=restart).run_id


def discard(broker: Broker, run_id: str) -> None:
    from .lineage import note_discarded  # here, so that a models module can use a client

    failed = find_failed(broker, run_id)
    broker.discard([failed.dlq_id])
    note_discarded(failed.address)


def find_failed(broker: Broker, run_id: str) -> FailedRun:
    full_id = full_run_id(run_id)
    failed = [run for run in broker.failed(RunFilter([full_id])) if run.run_id == full_id]
    if not failed:
        message = f"Run {full_id} is not among the failed runs: it has not failed, or was retried already."
        if not Feature.LOCAL_RUNS.is_active:
            message += " QStash also deletes failed runs, on some plans after days. Then trigger a new run."
        raise BrokerError(message, 404)
    return max(failed, key=lambda run: run.address.created_ms or 0)


def _is_used_again(broker: Broker, run_id: str, created_ms: int | None) -> bool:
    from .lineage import has_younger_namesake  # here, so that a models module can use a client

    if not created_ms:
        return False
    with suppress(BrokerError):  # QStash keeps its logs apart, and a retry must not depend on them
        if any((log.address.created_ms or 0) > created_ms for log in broker.logs(RunFilter([run_id]))):
            return True
    return has_younger_namesake(run_id, created_ms)


@dataclass
class Tally:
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
