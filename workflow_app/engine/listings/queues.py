"""The engine's queues and flow-control keys, with what waits in them."""

from collections import Counter

from django.db.models import Count, Exists, Min, OuterRef

from ...brokers.queues import Queue
from ...brokers.results import FlowKey
from ...host import clock
from ...host.sql import SQL
from ...models import EngineBacklog, EngineKey, EngineLine, EngineMessage
from ...models.engine import live_workers
from ...models.records import to_datetime
from ...protocol.names import queue_key, workflow_key
from ...protocol.settings import DEFAULT_QUEUE
from ..store.messages import count_leased

State = EngineMessage.State

MAX_KEYS = 1000


def flow_keys(**lookups: str) -> list[FlowKey]:
    has_backlog = Exists(EngineBacklog.objects.filter(key=OuterRef("key")))
    found = EngineKey.objects.filter(**lookups).exclude(key__contains=":")
    keys = list(found.order_by(has_backlog.desc(), "-is_paused", "key")[:MAX_KEYS])
    running, held = count_leased(SQL()), Counter[str | None]()
    for key, count, _ in _queued("held_by", held_by__in=[key.key for key in keys]):
        held[key] += count
    return [
        FlowKey(
            key.key,
            *key.limits,
            running=running[key.key],
            started_in_period=key.window_count if clock.now() < key.window_start + key.limits[2] else 0,
            backlog=held[key.key],
            period_start=int(key.window_start),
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
    backlog, oldest = Counter[str](), dict[str, float]()
    for name, count, due in waiting:
        backlog[name] += count
        oldest[name] = min(due, oldest.get(name, due))
    workers = Counter(name for worker in live_workers() for name in worker.queues.split(",") if name)
    paused = _paused(queue_key(""))
    return [
        Queue(
            name,
            backlog[name],
            to_datetime(oldest[name]) if name in oldest else None,
            workers[name],
            name in paused,
        )
        for name in sorted({*backlog, *workers, *paused})
    ]


def held() -> Counter[str]:
    """By queue, how many due messages a limit or a pause holds back."""
    counts = Counter[str]()
    for name, count, _ in _queued("queue", held_by__gt=""):
        counts[name] += count
    return counts


def paused_workflows() -> list[str]:
    return _paused(workflow_key(""))


def _paused(prefix: str) -> list[str]:
    keys = EngineKey.objects.filter(is_paused=True, key__startswith=prefix).order_by("key")
    return [key.removeprefix(prefix) for key in keys.values_list("key", flat=True)]


def _queued(field: str, **lookups: object) -> list[tuple[str, int, float]]:
    """For each line that matches: that field of it, how many messages it has, and when the oldest was due."""
    lines = EngineLine.objects.filter(**lookups)
    fields = dict(lines.values_list("name", field))
    queued = EngineMessage.objects.filter(state=State.QUEUED, line__in=lines.values("name"))
    groups = queued.values_list("line").annotate(count=Count("*"), oldest=Min("due"))
    return [(fields[name], count, due) for name, count, due in groups if name in fields]
