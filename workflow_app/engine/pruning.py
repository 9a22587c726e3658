"""Deletes what the engine no longer needs, a short transaction at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from django.db import reset_queries
from django.db.models import Exists, F, Model, OuterRef, Q, QuerySet

from ..host import clock
from ..host.database import connection, writing
from ..host.sql import SQL
from ..models import EngineBacklog, EngineEntry, EngineEvent, EngineGuard, EngineKey, EngineMessage, EngineRun
from ..protocol.reports import RunState
from .broker import Engine
from .runs import maps
from .runs.lifecycle import DEDUPLICATION_WINDOW
from .store.messages import count_leased

K = TypeVar("K")
M = TypeVar("M", bound=Model)

BATCH_LENGTH = 200
STRETCH = 2000
# The most entries that one statement deletes, unless a single run has more
BATCH_ENTRIES = 20_000

_PARKED = EngineMessage.State.PARKED
_FIELDS = (
    "run_id",
    "created_ms",
    "is_plain",
    "state",
    "ended_at",
    "dlq_id",
    "resumed_as",
    "parent",
    "unique_until",
)


@dataclass(frozen=True)
class Retention:
    # Unix seconds. Only what ended before then is deleted.
    cutoff: float
    include_resumable: bool = False
    dry_run: bool = False


def has_tables() -> bool:
    features = connection().features
    return all(getattr(features, name) for name in EngineRun._meta.required_db_features)


def batches(rows: QuerySet[M]) -> Iterator[list[M]]:
    """Each batch is a query of its own, so that rows can be deleted in between."""
    # Each looks at a bounded stretch of the table, however few of its rows match.
    pks = rows.model._base_manager.order_by("pk").values_list("pk", flat=True)
    after = Q()
    while True:
        end = pks.filter(after)[STRETCH : STRETCH + 1].first()
        stretch = after if end is None else after & Q(pk__lte=end)
        if batch := list(rows.filter(stretch).order_by("pk")[:BATCH_LENGTH]):
            yield batch
        reset_queries()
        if len(batch) == BATCH_LENGTH:
            end = batch[-1].pk
        elif end is None:
            return
        after = Q(pk__gt=end)


def spread(held: Collection[K], holders: Mapping[K, Collection[K]]) -> set[K]:
    """The ``held`` runs, and every run that one of them holds, at any distance."""
    found = set(held)
    while more := {run for run, others in holders.items() if run not in found and found.intersection(others)}:
        found |= more
    return found


def give_up(retention: Retention) -> None:
    """Make the old failed runs that nothing holds no longer resumable."""
    failed = EngineRun.objects.filter(dlq_id__isnull=False, ended_at__lt=retention.cutoff)
    for batch in batches(failed.only(*_FIELDS)):
        Engine().discard([run.dlq_id for run in _expired(batch, retention) if run.dlq_id])


def prune_runs(retention: Retention) -> Iterator[int]:
    """Yields how many runs each batch had. Plain messages count as runs."""
    for batch in batches(EngineRun.objects.filter(ended_at__lt=retention.cutoff).only(*_FIELDS)):
        runs = _expired(batch, retention)
        yield len(runs) if retention.dry_run or not runs else _delete(runs)


def remaining_runs(run_ids: Collection[str], retention: Retention) -> list[EngineRun]:
    """The runs of these ids that ``prune_runs`` has left or, in a dry run, would leave."""
    if not has_tables():
        return []
    runs = list(EngineRun.objects.filter(run_id__in=run_ids).only(*_FIELDS))
    gone = set(_expired(runs, retention)) if retention.dry_run else set()
    return [run for run in runs if run not in gone]


def prune_events(retention: Retention) -> Iterator[int]:
    """Events that were kept for a run that never came."""
    events = EngineEvent.objects.filter(
        ~Exists(EngineRun.objects.filter(id=OuterRef("owner"))),
        ~Exists(EngineRun.objects.filter(run_id=OuterRef("owner"), ended_at__isnull=True)),
        created_at__lt=retention.cutoff,
    )
    return _prune_unused(events, retention)


def prune_keys(retention: Retention) -> Iterator[int]:
    """Flow-control keys that nothing uses. The next message under one makes it anew."""
    keys = EngineKey.objects.filter(
        ~Exists(EngineMessage.objects.filter(flow_key=OuterRef("key")).exclude(state=_PARKED)),
        ~Exists(EngineBacklog.objects.filter(key=OuterRef("key"))),
        ~Q(key__in=list(count_leased(SQL()))),
        is_paused=False,
        pinned_parallelism=None,
        pinned_rate=None,
        pinned_period=None,
        configured_at__lt=retention.cutoff,
        # Forgetting a window that is still open would let more through than its rate.
        window_start__lte=clock.now() - F("period"),
    )
    return _prune_unused(keys, retention)


def prune_guards(retention: Retention) -> Iterator[int]:
    """Those of debounce keys whose run has ended, and those of unique ids. A trigger makes one anew."""
    live = EngineRun.objects.filter(id=OuterRef("run"), ended_at__isnull=True)
    return _prune_unused(EngineGuard.objects.filter(~Exists(live), locked_at__lt=retention.cutoff), retention)


def _prune_unused(rows: QuerySet[M], retention: Retention) -> Iterator[int]:
    for batch in batches(rows.only("pk")):
        if retention.dry_run:
            yield len(batch)
            continue
        with writing():
            # Asked again under the lock: a worker may have taken one up since.
            locked = rows.filter(pk__in=[row.pk for row in batch]).select_for_update(skip_locked=True)
            count, _ = rows.filter(pk__in=list(locked.values_list("pk", flat=True))).delete()
        yield count


def _expired(runs: Sequence[EngineRun], retention: Retention) -> list[EngineRun]:
    """A run is held by its parent, and by the run that resumes it: both still look it up."""
    family = {run.id: run for run in runs}
    added = list(runs)
    while wanted := {pk for run in added for pk in (run.parent, run.resumed_as) if pk and pk not in family}:
        added = list(EngineRun.objects.filter(id__in=wanted).only(*_FIELDS))
        family.update((run.id, run) for run in added)
    # An ended run may still have a step in flight, or its on_failure to come.
    busy = EngineMessage.objects.filter(run__in=family).exclude(state=_PARKED).values_list("run", flat=True)
    held = spread(
        {*busy, *(run.id for run in family.values() if _may_go_on(run, retention))},
        # Nobody looks up a generation that is over.
        {run.id: (run.parent, run.resumed_as) for run in family.values() if run.state != RunState.CONTINUED},
    )
    return [run for run in runs if run.id not in held and _is_old(run, retention)]


def _may_go_on(run: EngineRun, retention: Retention) -> bool:
    return run.is_open and not (retention.include_resumable and _is_old(run, retention))


def _is_old(run: EngineRun, retention: Retention) -> bool:
    deduplicates = run.is_plain and clock.now() - run.created_ms / 1000 < DEDUPLICATION_WINDOW
    is_unique = clock.now() < (run.unique_until or 0) and run.state != RunState.CONTINUED
    holds_id = deduplicates or is_unique
    return run.ended_at is not None and run.ended_at < retention.cutoff and not holds_id


def _delete(runs: Sequence[EngineRun]) -> int:
    with writing():
        # It waits for no run: the next prune will do.
        locked = EngineRun.objects.filter(id__in=[run.id for run in runs]).select_for_update(skip_locked=True)
        lengths = dict(locked.values_list("id", "entry_count"))
        pks = list(lengths)
        EngineMessage.objects.filter(run__in=pks).delete()
        EngineEvent.objects.filter(owner__in=pks).delete()
        maps.prune(pks)
        step = max(BATCH_ENTRIES // max([1, *lengths.values()]), 1)
        for start in range(0, len(pks), step):
            EngineEntry.objects.filter(run__in=pks[start : start + step]).delete()
        EngineRun.objects.filter(id__in=pks).delete()
    return len(pks)
