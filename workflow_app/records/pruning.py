"""Deletes ended runs from the engine, then their receipts, their records and their files.

Each stage keeps what the one before has kept, so an interrupted prune harms no run that can go on.
"""

import re
from binascii import a2b_base64
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain

from django.apps import apps
from django.db import models, reset_queries
from django.db.models import Q

from ..client.lineage import reach, spread
from ..client.sending import left
from ..codecs import files
from ..conf import conf
from ..engine import pruning as engine
from ..engine.listings import BATCH_LENGTH, batches
from ..engine.pruning import Retention, has_tables
from ..engine.store.formats import first_id_at
from ..execution.broker import broker_class, get_broker
from ..execution.listings import FailedRun, RunFilter
from ..host import clock
from ..host.database import chunks, writing
from ..models import (
    EngineEntry,
    EngineRun,
    Receipt,
    RecordedEntry,
    RunProgress,
    Stream,
    StreamChunk,
    WorkflowRun,
)
from ..models.records import LIVE_STATES, to_datetime
from ..protocol.durations import Duration, to_seconds
from ..protocol.reports import RunState

# Seconds by which hosts' clocks may differ. A receipt that is this much older than a run is not that run's.
CLOCK_SKEW = 3600
FIELDS = (
    *("run_id", "created_ms", "first_message_id", "parent", "origin"),
    *("state", "created_at", "ended_at", "due_at"),
)
# A record that says live may have missed a failure.
_MAYBE_FAILED = (WorkflowRun.State.FAILED, *LIVE_STATES)
_FINAL = {RunState.SUCCEEDED, RunState.CANCELED}
_IDS_PER_REQUEST = 50
# Shorter base64 could not hold a reference to a file.
_BASE64 = re.compile("[A-Za-z0-9+/]{180,}={0,2}")


def prune(
    older_than: Duration,
    *,
    include_resumable: bool = False,
    force: bool = False,
    dry_run: bool = False,
    progress: Callable[[int], object] = lambda count: None,
) -> Counter[str]:
    """Returns how many of each kind of thing were deleted or, with ``dry_run``, would be."""
    retention = Retention(clock.now() - to_seconds(older_than), include_resumable, dry_run, force)
    if include_resumable and not dry_run:
        _Pruner(retention).give_up()
        retention = replace(retention, include_resumable=False)
    pruner, stages = _Pruner(retention), {}
    if engine.has_tables():
        stages["engine runs"] = engine.prune_runs(retention)
        stages["unclaimed events"] = engine.prune_events(retention)
        stages["idle keys"] = engine.prune_keys(retention)
    stages["receipts"] = pruner.prune_receipts()
    stages["records"] = chain(pruner.prune_progress(), pruner.prune_streams(), pruner.prune_records())
    if conf.LARGE_VALUE_STORAGE:
        stages["stored files"] = _StoredFiles(retention).prune()
    deleted = Counter(dict.fromkeys(stages, 0))
    for name, counts in stages.items():
        for count in counts:
            deleted[name] += count
            progress(count)
            reset_queries()
    return deleted


def prune_oldest(older_than: float) -> Iterator[int]:
    """Only runs and their records, and without a look at the newer ones. It yields after each batch."""
    retention = Retention(clock.now() - older_than)
    if engine.has_tables():
        yield from engine.prune_runs(retention, id__lt=first_id_at(retention.cutoff))
    old = WorkflowRun.objects.filter(created_at__lt=to_datetime(retention.cutoff)).order_by("created_at")
    if last := old.values_list("id", flat=True).last():
        yield from _Pruner(retention).prune_records(id__lte=last)


class _Pruner:
    """Prunes what both brokers have. The engine's rows say which runs may go on, and QStash is asked."""

    def __init__(self, retention: Retention) -> None:
        self._retention = retention
        self._cutoff = cutoff = to_datetime(retention.cutoff)
        self._asks_broker = not broker_class().is_local
        # A record that has been overdue since the cutoff may have missed its run's end.
        overdue = Q(ended_at__isnull=True, created_at__lt=cutoff) & ~Q(due_at__gte=cutoff)
        self._old_records = WorkflowRun.objects.filter(Q(ended_at__lt=cutoff) | overdue).only(*FIELDS)

    def give_up(self) -> None:
        """Discard old failed runs and unsent items. If a resume races with this, the broker decides."""
        with writing():
            left(also_early=True).filter(created_at__lt=self._retention.cutoff).exclude(error="").delete()
        if engine.has_tables():
            engine.give_up(self._retention)
        for records in batches(self._old_records) if self._asks_broker else ():
            failures = _failures(records)
            held = self._held(records) if failures else set()
            for some in chunks(
                [dlq_id for pk, dlq_id in failures.items() if pk not in held], _IDS_PER_REQUEST
            ):
                get_broker().discard(some)

    def prune_receipts(self) -> Iterator[int]:
        for batch in batches(Receipt.objects.filter(created_at__lt=self._retention.cutoff).defer("out")):
            kept_since = self._kept_since({receipt.run_id for receipt in batch if receipt.run_id})
            keys = [
                receipt.key
                for receipt in batch
                if all(receipt.created_at < since - CLOCK_SKEW for since in kept_since[receipt.run_id])
            ]
            if keys and not self._retention.dry_run:
                with writing():
                    Receipt.objects.filter(key__in=keys).delete()
            yield len(keys)

    def prune_progress(self) -> Iterator[int]:
        """It is not counted."""
        old = RunProgress.objects.filter(written_at__lt=self._retention.cutoff)
        for rows in () if self._retention.dry_run else batches(old.only("run_id")):
            kept_since = self._kept_since({row.run_id for row in rows})
            with writing():
                old.filter(run_id__in=[row.run_id for row in rows if not kept_since[row.run_id]]).delete()
            yield 0

    def prune_streams(self) -> Iterator[int]:
        """They are not counted either. One goes with the last run that has written to it."""
        old = Stream.objects.filter(written_at__lt=self._retention.cutoff)
        for rows in () if self._retention.dry_run else batches(old):
            kept_since = self._kept_since({row.run_id for row in rows})
            for row in rows:
                # A later run of that id has a stream of its own, but a later generation shares this one.
                is_shared = engine.has_tables() and EngineRun.objects.filter(first_id=row.key).exists()
                if not (
                    is_shared or any(since <= row.written_at + CLOCK_SKEW for since in kept_since[row.run_id])
                ):
                    with writing():
                        if old.filter(key=row.key).delete()[0]:
                            StreamChunk.objects.filter(stream=row.key).delete()
            yield 0

    def prune_records(self, **among: object) -> Iterator[int]:
        for batch in batches(self._old_records, "pk", **among):
            pks = [record.pk for record in self._expired(batch)]
            if pks and not self._retention.dry_run:
                _delete_records(pks)
            yield len(pks)

    def _expired(self, records: Sequence[WorkflowRun]) -> list[WorkflowRun]:
        runs = engine.remaining_runs({record.run_id for record in records}, self._retention)
        in_engine = {(run.run_id, run.created_ms) for run in runs}
        records = [record for record in records if (record.run_id, record.created_ms) not in in_engine]
        held = self._held(records) if self._asks_broker else set()
        return [record for record in records if record.pk not in held]

    def _kept_since(self, run_ids: set[str]) -> dict[str, list[float]]:
        """For each id, when those of its runs began that are kept."""
        since = defaultdict(list)
        for run in engine.remaining_runs(run_ids, self._retention):
            since[run.run_id].append(run.created_ms / 1000)
        if self._asks_broker:
            expired = self._expired(list(self._old_records.filter(run_id__in=run_ids)))
            records = set(WorkflowRun.objects.filter(run_id__in=run_ids).only("run_id", "created_ms"))
            for record in records.difference(expired):
                since[record.run_id].append((record.created_ms or 0) / 1000)
            # With RECORD off, a record tells nothing of a later run of its id, or of a successor.
            recorded = {record.run_id for record in records} if conf.RECORD else set()
            for run_id in filter(self._is_held_without_record, sorted(run_ids - recorded - since.keys())):
                since[run_id].append(0)
        return since

    def _held(self, records: Sequence[WorkflowRun]) -> set[int]:
        """The records of runs that may go on, of their descendants, and of the runs that they continue."""
        # Asked first: a run that is resumed after this is still listed, and one before has its successor.
        failures = _failures(records)
        family = reach(records, _relatives)
        failures |= _failures(family.difference(records))
        going_on = [record.pk for record in family if self._may_go_on(record, record.pk in failures)]
        return spread(going_on, _holders(family))

    def _may_go_on(self, record: WorkflowRun, is_resumable: bool) -> bool:
        if record.state not in _MAYBE_FAILED:
            return False
        if (record.ended_at or record.due_at or record.created_at) >= self._cutoff:
            return True
        if is_resumable:
            return not self._retention.include_resumable
        return not record.has_ended and get_broker().history(record.run_id) is not None

    def _is_held_without_record(self, run_id: str) -> bool:
        """Only the records link a failed run to its successor. Without them, any open run may be that."""
        states = {log.state for log in get_broker().logs(RunFilter([run_id])) if log.run_id == run_id}
        if states and states <= _FINAL:
            return False
        return self._has_open_runs or bool(get_broker().history(run_id))  # a run can outlive its log

    @cached_property
    def _has_open_runs(self) -> bool:
        runs = chain(get_broker().failed(RunFilter()), get_broker().logs(RunFilter(state=RunState.RUNNING)))
        return any(run.url.startswith(f"{conf.base_url}/") for run in runs)


def _delete_records(pks: list[int]) -> None:
    records = WorkflowRun.objects
    with writing():
        # All at once and newest first, as the records' writer locks them
        involved = records.filter(Q(id__in=pks) | Q(parent__in=pks) | Q(origin__in=pks))
        list(involved.select_for_update().order_by("-id").values_list("id"))
        records.filter(id__in=pks).only("id").delete()
        records.filter(parent__in=pks).update(parent=None)
        records.filter(origin__in=pks).update(origin=None)


def _failures(records: Iterable[WorkflowRun]) -> dict[int, str]:
    """By record, the id under which the broker can resume its run, if it can."""
    records = [record for record in records if record.state in _MAYBE_FAILED]
    runs = get_broker().failed(RunFilter(sorted({record.run_id for record in records})))
    return {r.pk: run.dlq_id for run in runs for r in records if run.run_id == r.run_id and is_same(run, r)}


def is_same(run: FailedRun, record: WorkflowRun) -> bool:
    return not (run.created_at and record.created_ms) or run.address.created_ms == record.created_ms


def _relatives(records: Collection[WorkflowRun]) -> list[WorkflowRun]:
    """The records' parents and successors."""
    rows = WorkflowRun.objects.only(*FIELDS)
    failed = [record for record in records if record.state in _MAYBE_FAILED]
    parents = [record.parent_id for record in records if record.parent_id]
    # A run that was resumed in QStash's console has no origin, but it has the failed run's first message.
    first_ids = [record.first_message_id for record in failed if record.first_message_id]
    return [
        *rows.filter(Q(id__in=parents) | Q(origin__in=failed)),
        *rows.filter(state__in=_MAYBE_FAILED, first_message_id__in=first_ids),
    ]


def _holders(family: Collection[WorkflowRun]) -> dict[int, list[int]]:
    """Each record's parent and successors."""
    successors, lines = defaultdict(list), defaultdict(list)
    for record in family:
        successors[record.origin_id].append(record.pk)
        if record.first_message_id:
            lines[record.first_message_id].append(record.pk)
    return {r.pk: [r.parent_id or 0, *successors[r.pk], *lines[r.first_message_id or ""]] for r in family}


class _StoredFiles:
    """Deletes the files of large values that nothing refers to any more.

    A reference is copied to wherever its value goes: to a parent, a rerun, the outbox or a waiter. So the
    tables are searched for it, first before anything is pruned, to learn which files the pruned runs had.
    """

    def __init__(self, retention: Retention) -> None:
        self._retention = retention
        # Without records, nothing lists every run that QStash still has.
        self._files = sorted(files.listing()) if broker_class().is_local or conf.RECORD else []
        self._published = _in_use() if self._files else set()

    def prune(self) -> Iterator[int]:
        if not self._files:
            return
        in_use = self._published if self._retention.dry_run else _in_use()
        for name, path in self._files:
            if name not in in_use and self._is_spent(name, path):
                if not self._retention.dry_run:
                    files.storage().delete(path)
                yield 1

    def _is_spent(self, name: str, path: str) -> bool:
        # One that nothing has referred to may belong to an attempt or a transaction that is still going.
        before = min(self._retention.cutoff, clock.now() - conf.DELIVERY_TIMEOUT)
        if name.startswith("event") and not broker_class().is_local:
            # QStash keeps an event for a run that has not waited yet, and does not list it.
            oldest = WorkflowRun.objects.order_by("created_at").values_list("created_at", flat=True).first()
            before = min(before, oldest.timestamp()) if oldest else before
        elif name in self._published:
            return True
        try:
            return files.storage().get_modified_time(path).timestamp() < before
        except Exception as error:
            if files.is_missing(path, error):  # another prune was quicker
                return False
            raise


def _in_use() -> set[str]:
    # A reference moves from the other tables into a history or a run's record, so those are searched last.
    tables = sorted(
        apps.get_app_config("workflow_app").get_models(),
        key=lambda model: model in (EngineEntry, RecordedEntry, WorkflowRun),
    )
    names = {name for model in tables for text in _texts(model) for name in _names_in(text)}
    if not broker_class().is_local:  # the records are only a cache
        for state in (RunState.RUNNING, RunState.FAILED):
            for log in get_broker().logs(RunFilter(state=state)):
                stored = [log.stored_payload, *(step.entry.out or "" for step in log.steps)]
                names.update(name for text in stored for name in _names_in(text))
    return names


def _texts(model: type[models.Model]) -> Iterator[str]:
    columns = [
        f.name for f in model._meta.concrete_fields if isinstance(f, models.TextField | models.JSONField)
    ]
    if not columns or (model._meta.required_db_features and not has_tables()):
        return
    rows = model._default_manager.order_by("pk").values_list("pk", *columns)
    batch = list(rows[:BATCH_LENGTH])
    while batch:
        yield from (str(value) for row in batch for value in row[1:])
        reset_queries()
        batch = list(rows.filter(pk__gt=batch[-1][0])[:BATCH_LENGTH])


def _names_in(text: str) -> Iterator[str]:
    """An entry is in base64, and an event's data inside it is so again."""
    yield from files.NAME.findall(text)
    for encoded in _BASE64.findall(text):
        with suppress(ValueError):
            yield from _names_in(a2b_base64(encoded).decode())
