"""Deletes what the engine no longer needs, a short transaction at a time."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import Exists, F, OuterRef, Q, QuerySet

from ..client.lineage import reach, spread
from ..host import clock
from ..host.database import chunks, connection, writing
from ..host.sql import SQL
from ..models import EngineBacklog, EngineEntry, EngineEvent, EngineGuard, EngineKey, EngineMessage, EngineRun
from ..protocol.commands import Care
from ..protocol.reports import RunState
from .broker import Engine
from .listings import batches
from .runs import children
from .runs.lifecycle import DEDUPLICATION_WINDOW
from .store import runs as queries
from .store.messages import count_leased

# The most entries that one statement deletes, unless a single run has more
BATCH_ENTRIES = 20_000

_PARKED = EngineMessage.State.PARKED
_LARGE_FIELDS = ("result", "failure", "attempts", "headers", "suspended")


@dataclass(frozen=True)
class Retention:
    # Unix seconds. Only what ended before then is deleted.
    cutoff: float
    include_resumable: bool = False
    dry_run: bool = False
    # Whether that includes those whose undos are still to do
    force: bool = False


def has_tables() -> bool:
    features = connection().features
    return all(getattr(features, name) for name in EngineRun._meta.required_db_features)


def give_up(retention: Retention) -> None:
    """Make the old failed runs that nothing holds no longer resumable."""
    failed = EngineRun.objects.filter(dlq_id__isnull=False, ended_at__lt=retention.cutoff)
    for batch in batches(failed.defer(*_LARGE_FIELDS)):
        Engine().discard(
            [run.dlq_id for run in _expired(batch, retention) if run.dlq_id], force=retention.force
        )


def count_owing(older_than: float) -> int:
    """How many old failed runs are kept for their undos."""
    failed = EngineRun.objects.filter(dlq_id__isnull=False, ended_at__lt=clock.now() - older_than)
    return failed.filter(care__gte=Care.UNDOES, care__lt=Care.UNDONE).count() if has_tables() else 0


def prune_runs(retention: Retention, **among: object) -> Iterator[int]:
    """Yields how many runs each batch had. Plain messages count as runs."""
    old = EngineRun.objects.filter(ended_at__lt=retention.cutoff).defer(*_LARGE_FIELDS)
    for batch in batches(old, "pk", **among):
        runs = _expired(batch, retention)
        yield len(runs) if retention.dry_run or not runs else _delete(runs)


def remaining_runs(run_ids: Collection[str], retention: Retention) -> list[EngineRun]:
    """The runs of these ids that ``prune_runs`` has left or, in a dry run, would leave."""
    if not has_tables():
        return []
    runs = list(EngineRun.objects.filter(run_id__in=run_ids).defer(*_LARGE_FIELDS))
    gone = set(_expired(runs, retention)) if retention.dry_run else set()
    return [run for run in runs if run not in gone]


def prune_events(retention: Retention) -> Iterator[int]:
    """Events that were kept for a run that never came."""
    events = _ownerless_events().filter(
        ~Exists(EngineRun.objects.filter(run_id=OuterRef("owner"), ended_at__isnull=True)),
        created_at__lt=retention.cutoff,
    )
    return _prune_unused(events, retention)


def _ownerless_events() -> QuerySet[EngineEvent]:
    first, later = (EngineRun.objects.filter(**{name: OuterRef("owner")}) for name in ("id", "first_id"))
    return EngineEvent.objects.filter(~Exists(first), ~Exists(later))


def prune_keys(retention: Retention) -> Iterator[int]:
    """Flow-control keys, and the guards of triggers. Each is made anew when it is needed."""
    keys = EngineKey.objects.filter(
        ~Exists(EngineMessage.objects.filter(flow_key=OuterRef("key")).exclude(state=_PARKED)),
        ~Exists(EngineBacklog.objects.filter(key=OuterRef("key"))),
        ~Q(key__in=list(count_leased(SQL()))),
        is_paused=False,
        pinned_parallelism=None,
        pinned_rate=None,
        pinned_period=None,
        configured_at__lt=retention.cutoff,
        # Forgetting a recent start would let more through than its rate.
        last_start__lte=clock.now() - F("period"),
    )
    yield from _prune_unused(keys, retention)
    live = EngineRun.objects.filter(id=OuterRef("run"), ended_at__isnull=True)
    guards = EngineGuard.objects.filter(~Exists(live), locked_at__lt=retention.cutoff)
    yield from _prune_unused(guards, retention)


def _prune_unused(rows: QuerySet[Any], retention: Retention) -> Iterator[int]:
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
    """A row is held by the newest row of its run, which its id must still lead to, and by its parent."""
    rows, newest = EngineRun.objects.defer(*_LARGE_FIELDS), dict[str, EngineRun]()

    def holders(added: set[EngineRun]) -> list[EngineRun]:
        # A generation that is over is never looked up.
        added = {run for run in added if run.state != RunState.CONTINUED}
        newest.update(found := queries.follow(SQL(), {run.id: run for run in added}))
        return [*found.values(), *rows.filter(id__in={run.parent for run in added if run.parent})]

    family = reach(runs, holders)
    # An ended run may still have a step in flight, or its on_failure to come.
    messages = EngineMessage.objects.filter(run__in=[run.id for run in family]).exclude(state=_PARKED)
    going_on = (run.id for run in family if run.is_open and not _is_given_up(run, retention))
    links = {run.id: (run.parent, newest[run.id].id) for run in family if run.id in newest}
    held = spread({*messages.values_list("run", flat=True), *going_on}, links)
    # A child leads from its ancestors to its own children.
    children = {run.identity for run in runs if run.parent_identity}
    live_children = EngineRun.objects.filter(parent_identity__in=children, ended_at=None)
    leading = set(live_children.values_list("parent_identity", flat=True).distinct())
    return [
        run
        for run in runs
        if run.id not in held
        and _is_old(run, retention)
        and (run.id not in newest or (_is_old(newest[run.id], retention) and run.identity not in leading))
    ]


def _is_given_up(run: EngineRun, retention: Retention) -> bool:
    return retention.include_resumable and _is_old(run, retention) and (retention.force or not run.owes_undos)


def _is_old(run: EngineRun, retention: Retention) -> bool:
    deduplicates = (
        run.is_plain and run.entry_count and clock.now() - run.created_ms / 1000 < DEDUPLICATION_WINDOW
    )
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
        children.prune_maps(pks)
        step = max(BATCH_ENTRIES // max([1, *lengths.values()]), 1)
        for some in chunks(pks, step):
            EngineEntry.objects.filter(run__in=some).delete()
        EngineRun.objects.filter(id__in=pks).delete()
        _ownerless_events().filter(owner__in={run.identity for run in runs}).delete()
    return len(pks)
