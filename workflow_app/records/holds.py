"""Which runs QStash may still go on with, so that pruning leaves their records and receipts."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

from django.db.models import Q

from ..brokers import get_broker
from ..client import Client
from ..conf import conf
from ..engine.pruning import Retention, spread
from ..models import WorkflowRun
from ..models.records import LIVE_STATES, to_datetime
from ..reports import RunState

FIELDS = ("run_id", "created_ms", "first_message_id", "state", "created_at", "ended_at", "due_at")
LINKS = ("parent", "origin")
_FINAL = {RunState.SUCCEEDED, RunState.CANCELED}
# Run ids in one query string
_IDS_PER_REQUEST = 50


class QStashHolds:
    def __init__(self, retention: Retention) -> None:
        self._cutoff = to_datetime(retention.cutoff)
        self._broker = get_broker()
        # A real prune has given up what it may by now, so whatever QStash still lists is kept.
        self._pretends_given_up = retention.include_resumable and retention.dry_run

    def held(self, records: Sequence[WorkflowRun]) -> set[int]:
        """Of the records that may go on, and those that one of them is the parent or a successor of."""
        return self._held(records, ignoring_old_failures=self._pretends_given_up)

    def give_up(self, records: Sequence[WorkflowRun]) -> None:
        """A run that has lost its receipts must not be resumed, so it leaves QStash's list first."""
        held = self._held(records, ignoring_old_failures=True)
        dlq_ids = [dlq_id for record in records if record.pk not in held for dlq_id in self._dlq_ids(record)]
        for start in range(0, len(dlq_ids), _IDS_PER_REQUEST):
            self._broker.discard(dlq_ids[start : start + _IDS_PER_REQUEST])

    def held_without_record(self, run_ids: Collection[str]) -> set[str]:
        """Only the records link a failed run to its successor. Without them, any open run may be that."""
        ids = sorted(run_ids)
        states = defaultdict(set)
        for start in range(0, len(ids), _IDS_PER_REQUEST):
            for log in Client().logs(ids[start : start + _IDS_PER_REQUEST]):
                states[log.run_id].add(log.state)
        unsure = {run_id for run_id in ids if not states[run_id] or states[run_id] - _FINAL}
        if not unsure or self._has_open_runs:
            return unsure
        # A run can outlive its log.
        return {run_id for run_id in unsure if self._broker.history(run_id)}

    def _held(self, records: Sequence[WorkflowRun], *, ignoring_old_failures: bool) -> set[int]:
        family = _family(records)
        holders = {record.pk: [record.parent_id or 0] for record in family}
        lines: dict[str | None, list[int]] = {}
        for record in family:
            holders.get(record.origin_id or 0, []).append(record.pk)
            lines.setdefault(record.first_message_id, []).append(record.pk)
        for record in filter(_may_be_resumed, family):
            holders[record.pk] += lines[record.first_message_id] if record.first_message_id else []
        going_on = [record.pk for record in family if self._may_go_on(record, ignoring_old_failures)]
        return spread(going_on, holders)

    def _may_go_on(self, record: WorkflowRun, ignoring_old_failures: bool) -> bool:
        is_old = (record.ended_at or record.due_at or record.created_at) < self._cutoff
        # A record that has long been overdue may have missed its run's end.
        if not record.has_ended and (not is_old or self._broker.history(record.run_id)):
            return True
        return not (ignoring_old_failures and is_old) and bool(self._dlq_ids(record))

    def _dlq_ids(self, record: WorkflowRun) -> list[str]:
        failures = self._resumable.get(record.run_id, []) if _may_be_resumed(record) else []
        return [
            dlq_id
            for dlq_id, created_ms in failures
            if not (created_ms and record.created_ms) or created_ms == record.created_ms
        ]

    @cached_property
    def _resumable(self) -> dict[str, list[tuple[str, int | None]]]:
        found: dict[str, list[tuple[str, int | None]]] = {}
        for run in Client().failed():
            if (
                run.url.startswith(f"{conf.base_url}/")
                or WorkflowRun.objects.filter(run_id=run.run_id).exists()
            ):
                created_ms = round(run.created_at.timestamp() * 1000) if run.created_at else None
                found.setdefault(run.run_id, []).append((run.dlq_id, created_ms))
        return found

    @cached_property
    def _has_open_runs(self) -> bool:
        live = Client().logs(state=RunState.RUNNING)
        return bool(self._resumable) or any(log.url.startswith(f"{conf.base_url}/") for log in live)


def _may_be_resumed(record: WorkflowRun) -> bool:
    return record.state in (WorkflowRun.State.FAILED, *LIVE_STATES)


def _family(records: Sequence[WorkflowRun]) -> list[WorkflowRun]:
    """The records with their ancestors and successors."""
    family: dict[int, WorkflowRun] = {}
    added = list(records)
    while added:
        family.update((record.pk, record) for record in added)
        failed = [record for record in added if _may_be_resumed(record)]
        relatives = WorkflowRun.objects.only(*FIELDS, *LINKS)
        found = list(
            relatives.filter(Q(id__in=[r.parent_id for r in added if r.parent_id]) | Q(origin__in=failed))
        )
        # A run that was resumed in QStash's console has no origin, but shares receipts only through this.
        if first_ids := [record.first_message_id for record in failed if record.first_message_id]:
            states = [WorkflowRun.State.FAILED, *LIVE_STATES]
            found += relatives.filter(state__in=states, first_message_id__in=first_ids)
        added = [record for record in found if record.pk not in family]
    return list(family.values())
