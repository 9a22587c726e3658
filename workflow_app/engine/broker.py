"""The engine behind the broker seam: each operation is one transaction, or part of the caller's."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import TypeVar, cast

from django.db import DatabaseError, Error, IntegrityError, OperationalError
from django.db.models import QuerySet

from ..exceptions import BrokerError, RunNotFound
from ..execution import listeners
from ..execution.broker import Broker, Published
from ..execution.listings import FailedRun, FlowKey, RunFilter, Woken
from ..host.database import DEADLOCK, after_commit, sqlstate
from ..models import EngineMap, EngineRun
from ..protocol import answers
from ..protocol.commands import (
    Care,
    Control,
    EndRun,
    Notify,
    PinLimits,
    Publication,
    SendMessage,
    SetPaused,
    StartRun,
    TakeCare,
    Wait,
)
from ..protocol.history import Entry
from ..protocol.messages import RunAddress
from ..protocol.options import RunOptions
from ..protocol.reports import RunState
from . import listings
from .listings import live_pks, matching
from .queue import limits, wakeups
from .runs import children, chores, events, holds, intake, interruptions, lifecycle, successors, triggers
from .store import runs as queries
from .store.histories import load_entries
from .store.transaction import Transaction, begin

logger = logging.getLogger("workflow_app")

T = TypeVar("T")


class Engine(Broker):
    reports_endings = is_local = True

    waiters = staticmethod(listings.waiters)
    logs = staticmethod(listings.logs)
    failed = staticmethod(listings.failed)
    successors = staticmethod(listings.successors)
    live_descendants = staticmethod(listings.live_descendants)
    queues = staticmethod(listings.queues)
    paused_workflows = staticmethod(listings.paused_workflows)

    def publish(self, commands: Sequence[Publication]) -> list[Published]:
        intake.check(commands)
        if all(map(lifecycle.has_new_id, commands)):
            try:
                return _start_at_once(cast(list[StartRun], commands))
            except DatabaseError as error:
                # Perhaps only the records are at fault, and a transaction starts the runs without them.
                is_schema = str(error).startswith("no such ")  # SQLite has no code for it
                if isinstance(error, OperationalError) and sqlstate(error) != DEADLOCK and not is_schema:
                    raise
        published = transact(partial(_publish, commands))
        if isinstance(published, BrokerError):
            raise published
        return published

    def wait(self, command: Wait) -> None:
        def carry_out(transaction: Transaction) -> None:
            if (run := _live(transaction, command.run)).care != Care.STOPPING:
                events.wait(transaction, run, command)

        transact(carry_out)

    def control(self, command: Control) -> None:
        def carry_out(transaction: Transaction) -> None:
            run = _live(transaction, command.run)
            if run.care != Care.STOPPING and not intake.has_begun(run, command):
                intake.begin_step(transaction, run, command)

        transact(carry_out)

    def notify(self, command: Notify) -> Woken:
        event_id, data, run_id = command.event_id, command.data, command.run_id
        key = command.idempotency_key
        intake.check_size(data, "The event's data")
        if run_id is None:
            return transact(lambda transaction: events.broadcast(transaction, event_id, data, key))
        return transact(lambda transaction: events.notify_run(transaction, run_id, event_id, data, key))

    def history(self, run_id: str) -> list[Entry] | None:
        run = EngineRun.objects.filter(run_id=run_id, ended_at__isnull=True).first()
        return load_entries(run) if run else None

    def finish(self, command: EndRun) -> bool:
        intake.check_size(command.result, "The run's result")

        def finish(transaction: Transaction) -> bool:
            if not (run := transaction.live(command.run_id)) or run.care == Care.STOPPING:
                return False
            lifecycle.finish(transaction, run, command.result, cancel=command.cancel)
            return True

        return transact(finish)

    def take_care(self, command: TakeCare) -> bool:
        return interruptions.take_care(command)

    def webhook_url(self, run_id: str, event_id: str) -> str:
        return events.webhook_url(run_id, event_id)

    def cancel(self, run_ids: Sequence[str], *, force: bool = False) -> int:
        return transact(lambda transaction: _cancel(transaction, _pks_named(transaction, run_ids), force))

    def cancel_workflow(self, url: str, limit: int, *, force: bool = False) -> int:
        return cancel_live(matching(RunFilter(url=url)), limit, force=force)

    def retry(
        self, failed: FailedRun, overrides: RunOptions, *, restart: bool, force: bool = False
    ) -> RunAddress:
        return retry_failed(failed.dlq_id, overrides, restart=restart, force=force)

    def resume_canceled(self, run_id: str, overrides: RunOptions) -> RunAddress | None:
        def resume(transaction: Transaction) -> RunAddress | None:
            if not (run := transaction.named(run_id)) or run.state != RunState.CANCELED:
                return None
            if successors.can_take_cancel_back(run):
                return successors.resume(transaction, run, overrides).address
            why = "its undos have begun" if run.undone else "it was rerun, or canceled by an earlier release"
            raise BrokerError(f"Run {run.run_id} cannot be resumed, as {why}. Trigger or rerun it.", 409)

        return transact(resume)

    def pause_run(self, run_id: str, *, is_paused: bool) -> None:
        def pause_top(transaction: Transaction) -> list[EngineMap]:
            if not (run := transaction.named(run_id)):
                raise RunNotFound(run_id)
            if not run.is_live or run.care >= Care.STOPPING:
                why = "is executing its undos" if run.is_live else "has ended"
                raise BrokerError(f"Run {run.run_id} {why}, so a pause does not apply to it.", 409)
            return holds.pause(transaction, [run], is_paused=is_paused)

        def pause_children(owner: str, run_ids: list[str], transaction: Transaction) -> list[EngineMap]:
            found = _lock_newest(transaction, _pks_named(transaction, run_ids))
            own = [run for run in found if run.parent_step.get("owner") == owner]
            return holds.pause(transaction, own, is_paused=is_paused)

        # A transaction for each batch, since children are locked before their parents
        maps = transact(pause_top)
        while maps:
            row = maps.pop()
            for run_ids in children.open_children(row):
                maps += transact(partial(pause_children, row.id, run_ids))

    def rerun(self, run_id: str, step: str, *, force: bool = False) -> RunAddress:
        return transact(lambda transaction: successors.rerun(transaction, run_id, step, force=force)).address

    def discard(self, dlq_ids: Sequence[str], *, force: bool = False) -> int:
        def discard(transaction: Transaction) -> int:
            failed = _lock_failed(transaction, dlq_ids)
            for run in failed:
                successors.discard(transaction, run, force=force)
            return len(failed)

        return transact(discard)

    def flow_keys(self, search: str = "") -> list[FlowKey]:
        return listings.flow_keys(key__icontains=search)

    def pause(self, command: SetPaused) -> None:
        # A key that stayed locked until a caller's commit would stop every worker that needs it.
        after_commit(lambda: transact(lambda transaction: limits.pause(transaction, command)))

    def pin(self, command: PinLimits) -> None:
        after_commit(lambda: transact(lambda transaction: limits.pin(transaction, command)))


def cancel_live(runs: QuerySet[EngineRun], limit: int | None, *, force: bool = False) -> int:
    if limit and not force:  # or each page would hold the same runs, while they undo their sagas
        runs = runs.filter(care__lt=Care.STOPPING)
    return transact(lambda transaction: _cancel(transaction, live_pks(runs, limit), force))


def _cancel(transaction: Transaction, run_pks: list[str], force: bool) -> int:
    count = 0
    # Parents first, so that none is woken by its child only to be canceled.
    for run in _lock_newest(transaction, run_pks):
        if run.owes_undos and not force:
            run = successors.resume(transaction, run, RunOptions())
        if run.is_live:
            interruptions.cancel(transaction, run, force=force)
            count += 1
    return count


def _pks_named(transaction: Transaction, run_ids: Sequence[str]) -> list[str]:
    return [run.id for run in queries.named(transaction.sql, run_ids).values() if run.is_open]


def _lock_newest(transaction: Transaction, run_pks: list[str]) -> list[EngineRun]:
    """Oldest first."""
    transaction.lock(run_pks)
    return list(dict.fromkeys(filter(None, map(transaction.current, sorted(run_pks)))))


def retry_failed(dlq_id: str, overrides: RunOptions, *, restart: bool, force: bool = False) -> RunAddress:
    def retry(transaction: Transaction) -> EngineRun:
        for run in _lock_failed(transaction, [dlq_id]):
            if restart:
                return successors.restart(transaction, run, overrides, force=force)
            return successors.resume(transaction, run, overrides)
        raise BrokerError("The run has just been resumed, restarted or discarded by someone else.", 404)

    return transact(retry).address


def transact(operation: Callable[[Transaction], T]) -> T:
    try:
        return _transact(operation)
    except (IntegrityError, OperationalError) as error:
        # It lost a race: for a run id, which it will now find taken, or in a deadlock.
        if isinstance(error, OperationalError) and sqlstate(error) != DEADLOCK:
            raise
        return _transact(operation)


def _transact(operation: Callable[[Transaction], T]) -> T:
    with begin() as transaction:
        result = operation(transaction)
        chores.do_all(transaction)
    if transaction.has_work:
        after_commit(wakeups.send_hint)
    after_commit(partial(listeners.announce, transaction.reports))
    for follow_up in transaction.follow_ups:
        after_commit(partial(_follow_up, follow_up))
    return result


def _start_at_once(starts: list[StartRun]) -> list[Published]:
    """A run with a new id needs nothing read and nothing locked."""
    transaction = Transaction(waits=True)
    with transaction.sql.at_once():
        published = lifecycle.start(transaction, starts)
        transaction.flush()
        listeners.queued.send(None, sql=transaction.sql, reports=transaction.reports)
    if transaction.has_work:
        after_commit(wakeups.send_hint)
    return published


def _follow_up(operation: Callable[[Transaction], None]) -> None:
    """What the caller asked for has committed, so it must not hear of a failure here and ask again."""
    try:
        transact(operation)
    except Error:
        logger.exception("What follows an event or a cancel has failed, and is left to the workers.")


def _publish(commands: Sequence[Publication], transaction: Transaction) -> list[Published] | BrokerError:
    """A limit is returned rather than raised, so that the run's failure commits."""
    published = []
    for sender, group in groupby(commands, key=_sender):
        batch = list(group)
        if sender is None:
            published += triggers.start(transaction, cast(list[lifecycle.Start], batch))
            continue
        if (run := _live(transaction, sender)).care == Care.STOPPING:
            published += [Published(interruptions.keep_result(transaction, run, each)) for each in batch]
            continue
        try:
            intake.check_growth(run, batch)
        except intake.OverLimit as error:
            lifecycle.fail(transaction, run, answers.refused(answers.NON_RETRYABLE, "OverLimit", str(error)))
            return error
        published += [intake.accept(transaction, run, publication) for publication in batch]
    return published


def _sender(command: Publication) -> RunAddress | None:
    """The run that published it. ``None`` if it comes from outside any run."""
    if not isinstance(command, StartRun | SendMessage):
        return command.run
    invoker = lifecycle.invoker_of(command)
    return invoker.run if invoker else None


def _live(transaction: Transaction, sender: RunAddress) -> EngineRun:
    if (run := transaction.live(sender.run_id)) and not successors.is_earlier_generation(sender, run):
        return run
    raise BrokerError(f"Run {sender.run_id} is not live: it has ended, or was never started.", 400)


def _lock_failed(transaction: Transaction, dlq_ids: Sequence[str]) -> list[EngineRun]:
    transaction.lock(list(EngineRun.objects.filter(dlq_id__in=dlq_ids).values_list("id", flat=True)))
    return [run for run in transaction.runs.values() if run.dlq_id in dlq_ids]
