"""What the tables know of a run id that a broker is not asked: who continues it, and who else has it.

The records are a cache, so when they cannot be read the answer is empty, and the caller goes on.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from django.db import transaction
from django.db.models import Q

from ..conf import conf
from ..host.database import chunks, connection
from ..models.engine import EngineRun
from ..models.records import LIVE_STATES, WorkflowRun
from ..protocol.messages import RunAddress

logger = logging.getLogger("workflow_app")


STRETCH = 500


def successors(run_ids: Sequence[str], *, asks_engine: bool) -> dict[str, str]:
    """For each id whose newest run was resumed or restarted, the id of the last run of that line."""
    found = _resumed_on_engine(run_ids) if asks_engine else {}
    if conf.RECORD:
        with _reading_records():
            return {**found, **_retried_on_record(run_ids)}
    return found


def live_runs(**lookups: Any) -> list[RunAddress]:
    if conf.RECORD:
        with _reading_records():
            records = WorkflowRun.objects.filter(state__in=LIVE_STATES, **lookups)
            return [RunAddress(*row) for row in records.values_list("run_id", "url", "created_ms")]
    return []


def newest_record(run_id: str) -> WorkflowRun | None:
    if conf.RECORD:
        with _reading_records():
            return WorkflowRun.objects.filter(run_id=run_id).defer("payload_json").order_by("id").last()
    return None


def has_younger_namesake(run_id: str, created_ms: int) -> bool:
    if conf.RECORD:
        with _reading_records():
            namesakes = WorkflowRun.objects.filter(run_id=run_id)
            own = namesakes.filter(created_ms=created_ms).values("id")
            # On QStash a record has no creation time until the run's first delivery.
            return namesakes.filter(Q(created_ms__gt=created_ms) | Q(created_ms=None, id__gt=own)).exists()
    return False


def note_discarded(run: RunAddress) -> None:
    if conf.RECORD:
        with _reading_records():
            WorkflowRun.objects.filter(run_id=run.run_id, created_ms=run.created_ms).update(is_discarded=True)


def _resumed_on_engine(run_ids: Sequence[str]) -> dict[str, str]:
    newest = dict(
        EngineRun.objects.filter(run_id__in=run_ids)
        .order_by("created_ms")
        .values_list("run_id", "resumed_as")
    )
    found = {}
    for run_id, pk in newest.items():
        while pk and (row := EngineRun.objects.filter(id=pk).values_list("run_id", "resumed_as").first()):
            found[run_id], pk = row
    return found


def _retried_on_record(run_ids: Sequence[str]) -> dict[str, str]:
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


@contextmanager
def _reading_records() -> Iterator[None]:
    try:
        # The savepoint keeps a failure from breaking the caller's transaction.
        with transaction.atomic(conf.DATABASE) if connection().in_atomic_block else nullcontext():
            yield
    except Exception:
        logger.exception("The records could not be read.")


def on_engine(run_ids: Collection[str]) -> list[str]:
    """Oldest first. A run knows only its parent, so each live child's line is followed upwards."""
    named = EngineRun.objects.order_by("created_ms").values_list("run_id", "id")
    tops = {pk for some in chunks(run_ids, STRETCH) for pk in dict(named.filter(run_id__in=some)).values()}
    # By row: its parent, and the run that has resumed it
    links: dict[str, tuple[str, str]] = {}

    def is_in_family(pk: str) -> bool:
        parent, resumed_as = links.get(pk, ("", ""))
        return pk in tops or (bool(pk) and is_in_family(resumed_as or parent))

    found = []
    for children in _live_children():
        wanted = {parent for _, _, parent in children}
        while wanted := wanted - links.keys() - {""}:
            links.update(dict.fromkeys(wanted, ("", "")))
            rows = EngineRun.objects.filter(id__in=wanted).values_list("id", "parent", "resumed_as")
            links.update((pk, (parent, resumed_as)) for pk, parent, resumed_as in rows)
            wanted = {other for pk in wanted for other in links[pk]}
        found += [(pk, run_id) for pk, run_id, parent in children if is_in_family(parent)]
    return [run_id for _, run_id in sorted(found)]


def _live_children() -> Iterator[list[tuple[str, str, str]]]:
    live, after = EngineRun.objects.filter(ended_at__isnull=True).order_by("run_id"), ""
    while rows := list(live.filter(run_id__gt=after).values_list("id", "run_id", "parent")[:STRETCH]):
        yield [row for row in rows if row[2]]
        after = rows[-1][1]


def on_record(run_ids: Collection[str]) -> list[str]:
    """Oldest first."""
    records = WorkflowRun.objects.order_by("id")
    named = records.values_list("run_id", "id")
    wanted = {pk for some in chunks(run_ids, STRETCH) for pk in dict(named.filter(run_id__in=some)).values()}
    seen: set[int] = set()
    found = {}
    while wanted := wanted - seen:
        seen |= wanted
        for some in chunks(list(wanted), STRETCH):
            # The children of a run that was resumed are those of the run that continues it.
            origins = records.filter(id__in=some).values_list("origin", flat=True)
            below = records.filter(Q(parent__in=some) | Q(origin__in=some))
            rows = list(below.values_list("id", "run_id", "state"))
            wanted |= {*filter(None, origins), *(pk for pk, _, _ in rows)}
            found.update({pk: run_id for pk, run_id, state in rows if state in LIVE_STATES})
    return [found[pk] for pk in sorted(found)]
