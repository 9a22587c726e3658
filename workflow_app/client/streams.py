"""Writes a run's stream, and finds it."""

from collections.abc import Iterator, Sequence

from django.db.models import Min, QuerySet, Sum
from django.db.models.functions import Length

from ..codecs import chain
from ..execution.broker import broker_class
from ..execution.emitting import MAX_SIZE, Source, check_size
from ..host import clock
from ..host.database import writing
from ..models import EngineMessage, EngineRun, Stream, StreamChunk, WorkflowRun
from ..protocol.messages import RunAddress
from ..protocol.values import storable
from . import lineage


def has_data(step_key: str) -> bool:
    return StreamChunk.objects.filter(step_key=step_key, values_json__isnull=False).exists()


def add(source: Source, texts: Sequence[str], *, is_last: bool) -> None:
    of_step = StreamChunk.objects.filter(step_key=source.step_key)
    with writing():
        stream = _lock(source.run)
        if _is_overtaken(source):
            return
        _take_back(stream, of_step.filter(attempt__lt=source.attempt))
        for some in _parts(texts):
            text = chain.wrap(f"[{','.join(some)}]".encode(), None).decode()
            first, stream.last_offset = stream.last_offset + 1, stream.last_offset + len(some)
            stream.size = check_size(stream.size + len(text))
            StreamChunk.objects.create(
                stream=stream.key,
                first_offset=first,
                last_offset=stream.last_offset,
                step=storable(source.step),
                step_key=source.step_key,
                attempt=source.attempt,
                values_json=text,
                is_open=True,
            )
        if is_last:
            of_step.filter(attempt=source.attempt).update(is_open=False)
        _save(stream, run_id=source.run.run_id)


def take_back(source: Source) -> None:
    chunks = StreamChunk.objects.filter(step_key=source.step_key, attempt__lte=source.attempt)
    with writing():
        _take_back(stream := _lock(source.run), chunks)
        _save(stream)


def close(key: str, live: QuerySet[EngineRun]) -> None:
    """Its run has ended, so an attempt that is still open has failed. ``live`` has it after a resume."""
    if (chunks := StreamChunk.objects.filter(stream=key, is_open=True)).exists():
        with writing():
            for stream in Stream.objects.select_for_update().filter(key=key):
                if not live.exists():
                    _take_back(stream, chunks)
                    _save(stream)


def find(run_id: str) -> str | None:
    """The key of the stream of that id's newest run, if that is known yet."""
    if broker_class().is_local:
        run = EngineRun.objects.filter(run_id=run_id).only("first_id").order_by("created_ms").last()
        return run.identity if run else None
    first = _first_record(run_id)
    if first is None:
        return (
            Stream.objects.filter(run_id=run_id).order_by("written_at").values_list("key", flat=True).last()
        )
    streams = Stream.objects.filter(
        key__startswith=f"{first.run_id} ", written_at__gte=first.created_at.timestamp()
    )
    return streams.order_by("written_at").values_list("key", flat=True).last()


def key_of(run: RunAddress) -> str:
    if broker_class().is_local:
        rows = EngineRun.objects.filter(run_id=run.run_id, created_ms=run.created_ms or 0).only("first_id")
        if row := rows.first():
            return row.identity
    first = _first_record(run.run_id)
    if first and first.run_id != run.run_id:
        run = RunAddress(first.run_id, "", first.created_ms)
    return f"{run.run_id} {run.created_ms or 0}"


def _first_record(run_id: str) -> WorkflowRun | None:
    """On QStash only the records tell which run a resumed one continues."""
    record = lineage.newest_record(run_id)
    return record and lineage.recorded_line(record, onward=False)[0]


def _lock(run: RunAddress) -> Stream:
    key = key_of(run)
    Stream.objects.bulk_create([Stream(key, run.run_id, clock.now())], ignore_conflicts=True)
    return Stream.objects.select_for_update().get(key=key)


def _save(stream: Stream, **changes: object) -> None:
    fields = {"last_offset": stream.last_offset, "size": stream.size, "written_at": clock.now()}
    Stream.objects.filter(key=stream.key).update(**fields, **changes)


def _is_overtaken(source: Source) -> bool:
    """Whether the attempt has lost its lease or been taken back, or a later one has written."""
    leased = EngineMessage.objects.filter(state=EngineMessage.State.LEASED, lease=source.lease)
    later = StreamChunk.objects.filter(step_key=source.step_key, attempt__gte=source.attempt)
    others = later.exclude(attempt=source.attempt, values_json__isnull=False)
    return bool(source.lease and not leased.exists()) or others.exists()


def _take_back(stream: Stream, chunks: QuerySet[StreamChunk]) -> None:
    data = chunks.filter(values_json__isnull=False)
    attempts = data.values("step", "step_key", "attempt").annotate(
        first=Min("first_offset"), size=Sum(Length("values_json"))
    )
    for each in list(attempts):
        data.filter(step_key=each["step_key"], attempt=each["attempt"]).delete()
        stream.last_offset += 1
        stream.size -= each["size"]
        StreamChunk.objects.create(
            stream=stream.key,
            first_offset=each["first"],
            last_offset=stream.last_offset,
            **{name: each[name] for name in ("step", "step_key", "attempt")},
        )


def _parts(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    start = size = 0
    for index, text in enumerate(texts, 1):
        if (size := size + len(text)) >= MAX_SIZE or index == len(texts):
            yield texts[start:index]
            start, size = index, 0
