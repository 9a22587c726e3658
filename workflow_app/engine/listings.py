"""Reads runs, their steps and relatives, keys and queues from the engine's tables. It changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from django.db.models import Count, Exists, Min, Model, OuterRef, Q, QuerySet, Value
from django.db.models.functions import StrIndex
from django.db.models.lookups import GreaterThan

from ..exceptions import ProtocolError
from ..execution import listings
from ..execution.broker import broker_class
from ..execution.listings import FailedRun, FlowKey, Queue, RunFilter, RunLog, StepLog, Waiter, moment
from ..host import clock, declarations, targets
from ..host.sql import SQL
from ..models import EngineBacklog, EngineEntry, EngineKey, EngineLine, EngineMessage, EngineRun
from ..models.engine import live_workers
from ..models.records import to_datetime
from ..protocol import headers as h
from ..protocol import values
from ..protocol.history import EVENT_WAITS, SLEEPS, History, StepEntry, from_base64, read_step
from ..protocol.names import queue_key, workflow_key
from ..protocol.reports import RunState, StepState
from ..protocol.settings import DEFAULT_QUEUE
from ..qstash.listings import read_attempts
from .queue.lines import CLEAN_UP
from .runs.events import to_waiter
from .store import runs as queries
from .store.formats import last_answer
from .store.histories import to_entry
from .store.messages import count_leased

M = TypeVar("M", bound=Model)
Kind, State = EngineMessage.Kind, EngineMessage.State

LOG_PAGE = 10
MAX_PAGE = 100
MAX_KEYS = 1000
BATCH_LENGTH = 200
# The most rows that one statement of ``batches`` looks at, however few of them match
STRETCH = 2000


def batches(rows: QuerySet[M], key: str = "pk", **among: object) -> Iterator[list[M]]:
    """Each batch is a query of its own, so that rows can be deleted in between.

    They come in the order of ``key``, which must be unique and indexed among the rows that meet ``among``.
    """
    keys = rows.model._base_manager.filter(**among).order_by(key).values_list(key, flat=True)
    after = Q()
    while True:
        end = keys.filter(after)[STRETCH : STRETCH + 1].first()
        stretch = after if end is None else after & Q((f"{key}__lte", end))
        if batch := list(rows.filter(stretch, **among).order_by(key)[:BATCH_LENGTH]):
            yield batch
        if len(batch) == BATCH_LENGTH:
            end = getattr(batch[-1], key)
        elif end is None:
            return
        after = Q((f"{key}__gt", end))


def matching(runs: RunFilter) -> QuerySet[EngineRun]:
    lookups = {
        "run_id__in": runs.run_ids,
        "state": runs.state and runs.state.value,
        "created_ms__gte": runs.since_ms,
        "created_ms__lte": runs.until_ms,
    }
    found = EngineRun.objects.filter(is_plain=False, **{k: v for k, v in lookups.items() if v is not None})
    if runs.labels is not None:
        found = found.filter(Q(Q(id__in=[]), *map(has_label, runs.labels), _connector=Q.OR))
    return found if runs.url is None else found.filter(at_urls([runs.url]))


def live_pks(runs: QuerySet[EngineRun], limit: int | None) -> list[str]:
    if limit is None:
        return list(runs.filter(ended_at=None).values_list("id", flat=True))
    live = (run.id for batch in batches(runs.only("run_id"), "run_id", ended_at=None) for run in batch)
    return list(islice(live, limit))


def live_descendants(run_ids: Collection[str]) -> list[str]:
    tops = {run.identity for run in queries.latest(SQL(), list(run_ids)).values()}
    return [run.run_id for run in queries.descendants(tops) if run.is_live]


def successors(run_ids: Sequence[str]) -> dict[str, str]:
    return {asked: run.run_id for asked, run in queries.named(SQL(), run_ids).items() if run.run_id != asked}


def at_urls(urls: Sequence[str]) -> Q:
    # A run of this project's may have started under another BASE_URL.
    paths = [targets.local_path(url) for url in urls] if broker_class().is_local else []
    known = [path for path in paths if path]
    # Or before its view gained or lost its URL
    views = [each.view_class for each in map(targets.endpoint_at, known) if each and not each.initkwargs]
    names = {name for view in views for name in (declarations.name_of(view), declarations.dotted_path(view))}
    lost = names if any(path.startswith(targets.NAMED) for path in known) else ()
    return Q(url__in=urls) | Q(path__in=[*known, *map(targets.named_path, names)]) | Q(view__in=lost)


def has_label(label: str) -> Q:
    return contains("labels", f",{label},")


def contains(column: str, text: str) -> Q:
    # StrIndex, since contains and startswith ignore case on SQLite
    return Q(GreaterThan(StrIndex(column, Value(text)), 0))


class StoredStep(NamedTuple):
    entry: StepEntry
    is_done: bool
    # A wait that goes on has only its message.
    row: EngineEntry | EngineMessage


class StoredRun(NamedTuple):
    """The rows that a run's log is made from."""

    run: EngineRun
    parent: EngineRun | None
    entries: Sequence[EngineEntry]
    messages: Sequence[EngineMessage]

    def steps(self) -> list[StoredStep]:
        history = History([to_entry(row) for row in self.entries])
        undelivered = {message.position for message in self.messages if message.kind == Kind.DELIVERY}
        steps: dict[int, StoredStep] = {}
        for entry in history.steps():
            if entry is history.result(entry.number) or entry.number not in steps:
                sleeps = entry.kind in SLEEPS and entry.position in undelivered
                is_pending = entry.is_plan or (sleeps and entry.group_size == 1)
                steps[entry.number] = StoredStep(
                    _as_text(entry), not is_pending, self.entries[entry.position]
                )
        for message in self.messages:
            wait = read_step(message.details) if message.kind == Kind.WAIT else None
            if wait and not history.result(wait.number):
                steps[wait.number] = StoredStep(wait, False, message)
        return [steps[number] for number in sorted(steps)]

    def deliveries(self) -> list[EngineMessage]:
        """The messages that are to take the run further, or that failed to."""
        return [each for each in self.messages if each.kind not in (*Kind.INTERNAL, Kind.FAILURE_CALLBACK)]


def text(body: str) -> str:
    return from_base64(body).decode(errors="replace")


def _as_text(entry: StepEntry) -> StepEntry:
    if entry.out and entry.kind in EVENT_WAITS:
        with suppress(ProtocolError):  # published through the API, by a sender that did not encode it
            return entry._replace(out=text(entry.out))
    return entry


def logs(runs: RunFilter) -> Iterator[RunLog]:
    for some in _pages(matching(runs), runs.page_size or LOG_PAGE):
        yield from map(_log, load(some))


def failed(runs: RunFilter) -> Iterator[FailedRun]:
    for some in _pages(matching(runs).filter(dlq_id__isnull=False), runs.page_size or MAX_PAGE):
        yield from (_failed_run(run, first) for run, first in with_first_entries(some))


def page(runs: QuerySet[EngineRun], size: int, cursor: str = "") -> tuple[list[EngineRun], str]:
    """Newest first, with the cursor of the next page if there is one."""
    size = min(size, MAX_PAGE)
    found = list((runs.filter(id__lt=cursor) if cursor else runs).order_by("-id")[: size + 1])
    return found[:size], found[size - 1].id if len(found) > size else ""


def _pages(runs: QuerySet[EngineRun], size: int) -> Iterator[list[EngineRun]]:
    some, cursor = page(runs, size)
    yield some
    while cursor:
        some, cursor = page(runs, size, cursor)
        yield some


def load(runs: Sequence[EngineRun]) -> list[StoredRun]:
    entries, messages = defaultdict(list), defaultdict(list)
    pks = [run.id for run in runs]
    for entry in EngineEntry.objects.filter(run__in=pks).order_by("run", "position"):
        entries[entry.run].append(entry)
    for message in EngineMessage.objects.filter(run__in=pks).order_by("id"):
        messages[message.run].append(message)
    parents = EngineRun.objects.in_bulk([run.parent for run in runs if run.parent])
    kept = [run for run in runs if entries[run.id]]  # the others have been pruned meanwhile
    return [StoredRun(run, parents.get(run.parent), entries[run.id], messages[run.id]) for run in kept]


def with_first_entries(runs: Sequence[EngineRun]) -> list[tuple[EngineRun, EngineEntry]]:
    rows = EngineEntry.objects.filter(run__in=[run.id for run in runs], position=0)
    firsts = {entry.run: entry for entry in rows}
    return [(run, firsts[run.id]) for run in runs if run.id in firsts]


def _log(stored: StoredRun) -> RunLog:
    run, first, deliveries = stored.run, stored.entries[0], stored.deliveries()
    attempts = [
        a
        for each in deliveries
        for a in read_attempts(each.errors, each.state == State.PARKED and not run.is_live)
    ]
    return RunLog(
        **_listed(run, first),
        state=RunState(run.state),
        ended_at=moment(int((run.ended_at or 0) * 1000)),
        result=values.decode(run.result),
        stored_result=run.result,
        error=listings.run_error(last_answer(run), attempts) if run.failure else None,
        steps=list(map(_step_log, stored.steps())),
        failed_attempts=attempts,
        parent_id=stored.parent.run_id if stored.parent else None,
        first_message_id=first.message_id,
        awaits_delivery=bool(deliveries),
    )


def _step_log(step: StoredStep) -> StepLog:
    entry, is_done, row = step
    event_id, deadline = (row.event_id or "", int(row.due)) if isinstance(row, EngineMessage) else ("", None)
    state = StepState.SUCCEEDED if is_done else StepState.RUNNING
    return StepLog.of(entry, state, int(row.created_at * 1000), event_id, deadline)


def _failed_run(run: EngineRun, first: EngineEntry) -> FailedRun:
    answer, listed = last_answer(run), _listed(run, first)
    message, step = answer.error.message, answer.error.step
    return FailedRun(**listed, dlq_id=run.dlq_id or "", status=answer.status, message=message, step=step)


def _listed(run: EngineRun, first: EngineEntry) -> dict[str, Any]:
    """The fields that a log and a failed run share."""
    return {
        "run_id": run.run_id,
        "url": run.url,
        "created_at": moment(run.created_ms),
        "labels": h.read_list(run.labels),
        "payload": values.decode(text(first.body)),
        "stored_payload": text(first.body),
    }


def waiters(event_id: str) -> list[Waiter]:
    messages = list(EngineMessage.objects.filter(event_id=event_id, state=State.READY, due__gt=clock.now()))
    runs = EngineRun.objects.in_bulk([message.run for message in messages])
    return [to_waiter(runs[message.run], message) for message in messages]


def creation_times(run_ids: Sequence[str]) -> dict[str, int]:
    """Of the newest run with each id."""
    runs = EngineRun.objects.filter(run_id__in=run_ids).order_by("created_ms")
    return dict(runs.values_list("run_id", "created_ms"))


def flow_keys(**lookups: str) -> list[FlowKey]:
    has_backlog = Exists(EngineBacklog.objects.filter(key=OuterRef("key")))
    found = EngineKey.objects.filter(**lookups).exclude(key__contains=":")
    keys = list(found.order_by(has_backlog.desc(), "-is_paused", "key")[:MAX_KEYS])
    running, backlog = count_leased(SQL()), _count_queued("held_by", held_by__in=[key.key for key in keys])
    return [
        FlowKey(
            key.key,
            *key.limits,
            running=running[key.key],
            started_in_period=sum(count for _, _, count in key.recent_starts(clock.now())),
            backlog=backlog[key.key],
            period_start=int(
                min((first for first, _, _ in key.recent_starts(clock.now())), default=key.last_start)
            ),
            is_paused=key.is_paused,
            pinned=tuple(name for name in ("parallelism", "rate") if getattr(key, f"pinned_{name}")),
        )
        for key in keys
    ]


def queues() -> list[Queue]:
    """Those that have due messages or a worker, or are paused."""
    unsorted = EngineMessage.objects.filter(state=State.READY, due__lte=clock.now())
    groups = unsorted.values_list("settings").annotate(count=Count("*"), oldest=Min("due"))
    waiting = [*_queued("queue"), *((each.queue or DEFAULT_QUEUE, n, due) for each, n, due in groups)]
    backlog, oldest = Counter[str](), dict[str, datetime]()
    for name, count, due in sorted(waiting, key=lambda group: group[2]):
        backlog[name] += count
        oldest.setdefault(name, to_datetime(due))
    workers = Counter(name for worker in live_workers() for name in worker.queues.split(",") if name)
    paused = _paused(queue_key(""))
    names = sorted({*backlog, *workers, *paused} - {CLEAN_UP})
    return [Queue(name, backlog[name], oldest.get(name), workers[name], name in paused) for name in names]


def held() -> Counter[str]:
    """By queue, how many due messages a limit or a pause holds back."""
    return _count_queued("queue", held_by__gt="")


def paused_workflows() -> list[str]:
    return _paused(workflow_key(""))


def _paused(prefix: str) -> list[str]:
    keys = EngineKey.objects.filter(is_paused=True, key__startswith=prefix).order_by("key")
    return [key.removeprefix(prefix) for key in keys.values_list("key", flat=True)]


def _count_queued(field: str, **lookups: object) -> Counter[str]:
    counts = Counter[str]()
    for name, count, _ in _queued(field, **lookups):
        counts[name] += count
    return counts


def _queued(field: str, **lookups: object) -> list[tuple[str, int, float]]:
    """For each line that matches: that field of it, how many messages it has, and when the oldest was due."""
    lines = EngineLine.objects.filter(**lookups)
    fields = dict(lines.values_list("name", field))
    queued = EngineMessage.objects.filter(state=State.QUEUED, line__in=lines.values("name"))
    groups = queued.values_list("line").annotate(count=Count("*"), oldest=Min("due"))
    return [(fields[name], count, due) for name, count, due in groups if name in fields]
