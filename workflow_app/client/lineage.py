"""A run's relatives: the run that continues it, and its descendants. On QStash, the records tell."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

from django.db import transaction
from django.db.models import Q, QuerySet

from ..conf import conf
from ..execution.broker import broker_class, get_broker
from ..host.database import chunks, connection
from ..models.engine import EngineRun, EngineTurn
from ..models.records import LIVE_STATES, WorkflowRun
from ..protocol.messages import RunAddress

logger = logging.getLogger("workflow_app")

T = TypeVar("T")

IDS_PER_QUERY = 500


def reach(start: Iterable[T], neighbours: Callable[[set[T]], Iterable[T]]) -> set[T]:
    """``start``, and all that ``neighbours`` leads to from it. Each distance costs one call."""
    found = set(start)
    added = set(found)
    while added:
        added = set(neighbours(added)) - found
        found |= added
    return found


def spread(held: Iterable[T], holders: Mapping[T, Collection[T]]) -> set[T]:
    """The ``held`` runs, and every run that one of them holds, at any distance."""
    return reach(held, lambda added: [run for run, others in holders.items() if added.intersection(others)])


def live_on_engine() -> QuerySet[EngineRun]:
    """Under QStash it is empty, and makes no query."""
    return EngineRun.objects.filter(ended_at=None) if broker_class().is_local else EngineRun.objects.none()


def live_with_key(exclusive_key: str, **lookups: bool) -> QuerySet[Any]:
    """The ids of the live runs that hold an exclusive key, or wait for it."""
    turns = EngineTurn.objects.filter(key=exclusive_key, **lookups).values("identity")
    return live_on_engine().filter(Q(id__in=turns) | Q(first_id__in=turns)).values_list("run_id")


def from_records(query: Callable[[], T]) -> T | None:
    """The records are a cache, so if they are off or fail, the answer is ``None`` and the caller goes on."""
    if conf.RECORD:
        try:
            # The savepoint keeps a failure from breaking the caller's transaction.
            with transaction.atomic(conf.DATABASE) if connection().in_atomic_block else nullcontext():
                return query()
        except Exception:
            logger.exception("The records could not be read.")
    return None


def live_runs(**lookups: Any) -> list[RunAddress]:
    live = WorkflowRun.objects.filter(state__in=LIVE_STATES, **lookups)
    rows = live.values_list("run_id", "url", "created_ms")
    return from_records(lambda: [RunAddress(*row) for row in rows]) or []


def newest_record(run_id: str) -> WorkflowRun | None:
    return from_records(WorkflowRun.objects.filter(run_id=run_id).defer("payload_json").order_by("id").last)


def newest_states(run_ids: Iterable[str]) -> dict[str, WorkflowRun]:
    """The newest record of each id, with only its state."""
    records = WorkflowRun.objects.filter(run_id__in=run_ids).only("run_id", "state").order_by("id")
    return {record.run_id: record for record in records}


def note_discarded(run: RunAddress) -> None:
    record = WorkflowRun.objects.filter(run_id=run.run_id, created_ms=run.created_ms)
    from_records(lambda: record.update(is_discarded=True))


def successors(run_ids: Sequence[str]) -> dict[str, str]:
    """For each id whose run was resumed or restarted, the id under which it has last gone on."""
    if broker_class().is_local:
        return get_broker().successors(run_ids)
    return from_records(lambda: _recorded_successors(run_ids)) or {}


def _recorded_successors(run_ids: Sequence[str]) -> dict[str, str]:
    records = WorkflowRun.objects.order_by("created_at", "id")
    newest = dict(records.filter(run_id__in=run_ids).values_list("run_id", "id"))
    # The id that was asked for, by the last record of its line so far
    asked: dict[int | None, str] = {pk: run_id for run_id, pk in newest.items()}
    found: dict[str, str] = {}
    while asked:
        rows = list(records.filter(origin__in=asked).values_list("origin", "id", "run_id"))
        found.update((asked[origin], run_id) for origin, _, run_id in rows)
        asked = {pk: asked[origin] for origin, pk, _ in rows}
    return found


def live_descendants(run_ids: Collection[str]) -> list[str]:
    """Oldest first. The records save reading the log of every live run from QStash."""
    if broker_class().is_local or not conf.RECORD:
        return get_broker().live_descendants(run_ids)
    records, live = WorkflowRun.objects.order_by("id"), {}

    def relatives(pks: set[int]) -> Iterable[int]:
        for some in chunks(pks, IDS_PER_QUERY):
            # The children of a run that was resumed are those of the run that continues it.
            yield from filter(None, records.filter(id__in=some).values_list("origin", flat=True))
            below = records.filter(Q(parent__in=some) | Q(origin__in=some))
            for pk, run_id, state in below.values_list("id", "run_id", "state"):
                yield pk
                if state in LIVE_STATES:
                    live[pk] = run_id

    reach(_newest_pks(records, run_ids), relatives)
    return [live[pk] for pk in sorted(live)]


def _newest_pks(oldest_first: QuerySet[Any], run_ids: Collection[str]) -> list[Any]:
    """The primary key of the newest row with each of the ids."""
    named = oldest_first.values_list("run_id", "id")
    pages = (dict(named.filter(run_id__in=some)) for some in chunks(run_ids, IDS_PER_QUERY))
    return [pk for page in pages for pk in page.values()]


def recorded_line(record: WorkflowRun, *, onward: bool = True) -> list[WorkflowRun]:
    """The records that it resumes or restarts, itself, and those that go on from it, oldest first."""
    records, line = WorkflowRun.objects.only("run_id", "created_ms", "created_at", "origin"), [record]
    while line[0].origin_id and (earlier := records.filter(pk=line[0].origin_id).first()):
        line.insert(0, earlier)
    while onward and (later := records.filter(origin=line[-1].pk).order_by("id").last()):
        line.append(later)
    return line
