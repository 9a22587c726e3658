"""Reads runs' streams. One thread makes the queries for all the readers of a process."""

import asyncio
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

from asgiref.sync import sync_to_async
from django.db import Error, connections, reset_queries
from django.db.models import Max

from ..codecs import chain
from ..conf import conf
from ..exceptions import UsageError
from ..execution.broker import broker_class
from ..execution.listings import StreamEvent
from ..host.database import chunks, connection, is_test_block, is_uncommitted
from ..host.stopping import is_delivering
from ..models import EngineRun, RunProgress, Stream, StreamChunk, WorkflowRun
from ..protocol.durations import Duration, to_seconds
from ..protocol.names import Key, full_run_id
from ..protocol.settings import check_count
from ..protocol.values import printable
from . import lineage, streams
from .status import Wait, status

logger = logging.getLogger("workflow_app")

# Seconds between two looks, between two questions to QStash about a run, and after a failed look
PAUSE, QSTASH_PAUSE, FAILED_PAUSE = 0.03, 2.0, 1.0
PAGE_LENGTH = 16


class Followed:
    """What the readers of one id know of its run."""

    def __init__(self, run_id: str) -> None:
        # ``run_id`` moves on with the run's resumes.
        self.run_id, self.key = run_id, streams.find(run_id)
        self.next_question, self.was_live, self.state = 0.0, False, ""
        runs = EngineRun.objects if broker_class().is_local else WorkflowRun.objects
        self._created_ms = runs.filter(run_id=run_id).aggregate(last=Max("created_ms"))["last"] or 0

    def owns(self, progress: RunProgress | None) -> bool:
        """An earlier run of its id may have left it."""
        return progress is not None and (progress.created_ms or math.inf) >= self._created_ms


class Reader:
    """It is ``fed`` a page only once it has used up the last, so a slow one holds no more than that."""

    def __init__(self, run_id: Key, after: int | None, timeout: Duration | None) -> None:
        self.run_id = full_run_id(run_id)
        self.offset = self._after = 0 if after is None else check_count(after, "after")
        self.deadline = time.monotonic() + (math.inf if timeout is None else to_seconds(timeout))
        self.followed: Followed | None = None
        self.fed: list[StreamEvent | Exception] = []
        self.wake: Callable[[], object] = lambda: None
        self._attempts: set[str] = set()
        self._progress, self._was_fed = "", False

    def begin(self) -> bool:
        """Returns whether it has to look by itself, since no other thread could see a test's rows."""
        if is_delivering.get():
            raise UsageError("stream() cannot be used inside a workflow, where it would hold up a worker.")
        if is_uncommitted(self.run_id):
            raise UsageError(
                f"Run {self.run_id} starts only when its transaction commits. Read it after that."
            )
        return Wait.drive is not None or any(map(is_test_block, connection().atomic_blocks))

    @property
    def patience(self) -> float:
        """Seconds until its timeout. Even with none at all, it waits a moment for its first look."""
        return self.deadline + FAILED_PAUSE * (not self._was_fed) - time.monotonic()

    def look_alone(self) -> None:
        look([self])
        if not self.fed and Wait.drive:
            Wait.drive(self.run_id, max(self.deadline - time.monotonic(), 0))
            look([self])
            self.deadline = self.deadline if self.fed else 0

    def take(self) -> Iterator[StreamEvent]:
        if not self.fed and self.patience <= 0:
            raise TimeoutError(f"Run {self.run_id} has not ended yet. It goes on.")
        for each in (page := self.fed):
            if isinstance(each, Exception):
                raise each
            yield each
        if page:
            self.fed = []

    def feed(self, page: Sequence[tuple[StreamChunk, Any]], progress: RunProgress | None, state: str) -> None:
        """``state`` is that of a run that has ended."""
        events: list[StreamEvent | Exception] = []
        for chunk, values in page:
            event = partial(StreamEvent, step=chunk.step, attempt=chunk.attempt)
            if values is not None:
                self._attempts.add(chunk.attempt)
                numbered = enumerate(values, chunk.first_offset)
                events += [
                    event(offset, "data", value=each) for offset, each in numbered if offset > self.offset
                ]
            elif chunk.attempt in self._attempts or chunk.first_offset <= self._after:
                events.append(event(chunk.last_offset, "rollback"))
            self.offset = chunk.last_offset
        if len(page) < PAGE_LENGTH:
            if progress and progress.value_json != self._progress:
                self._progress = progress.value_json
                events.append(
                    StreamEvent(self.offset, "progress", progress.step or None, value=progress.value)
                )
            if state:
                events.append(StreamEvent(self.offset, "end", value=state))
        self.fed, self._was_fed = events, True


def look(readers: Sequence[Reader]) -> None:
    """A run's end is read before its chunks, so that none can come after it."""
    follow, groups = cache(Followed), defaultdict[Followed, list[Reader]](list)
    for reader in readers:
        reader.followed = reader.followed or follow(reader.run_id)
        groups[reader.followed].append(reader)
    run_ids = {each.run_id for each in groups}
    live = {run_id for some in chunks(run_ids, 500) for run_id in _live(some)}
    state_of, find, states = cache(status), cache(streams.find), {}
    for followed in groups:
        with _failing(groups[followed]):
            state = _state(followed, state_of, is_live=followed.run_id in live)
            followed.key, states[followed] = followed.key or find(followed.run_id), state
    for followed in states:
        if states[followed] and followed.key:
            streams.close(followed.key, lineage.live_on_engine().filter(first_id=followed.key))
    ends = Stream.objects.only("last_offset").in_bulk({each.key for each in groups if each.key})
    progress, read = RunProgress.objects.in_bulk({each.run_id for each in groups}), cache(_read)
    for followed, state in states.items():
        stream, reported = ends.get(followed.key), progress.get(followed.run_id)
        for reader in groups[followed]:
            with _failing([reader]):
                page = (
                    read(stream.key, reader.offset) if stream and stream.last_offset > reader.offset else []
                )
                reader.feed(page, reported if followed.owns(reported) else None, state)


def _live(run_ids: list[str]) -> list[str]:
    if broker_class().is_local:
        return list(lineage.live_on_engine().filter(run_id__in=run_ids).values_list("run_id", flat=True))
    return [each.run_id for each in lineage.live_runs(run_id__in=run_ids)] if conf.RECORD else run_ids


def _state(followed: Followed, state_of: Callable[[str], Any], *, is_live: bool) -> str:
    """Nothing while it is live. A record may miss an end, so QStash is asked now and then all the same."""
    has_changed, followed.was_live = followed.was_live != is_live, is_live
    if broker_class().is_local:
        if is_live:
            return ""
    elif not has_changed and time.monotonic() < followed.next_question:
        return followed.state
    found = state_of(followed.run_id)
    followed.run_id, followed.next_question = found.run_id, time.monotonic() + QSTASH_PAUSE
    followed.state = str(found.state) if found.has_ended else ""
    return followed.state


def _read(key: str, offset: int) -> list[tuple[StreamChunk, Any]]:
    page = StreamChunk.objects.filter(stream=key, last_offset__gt=offset).order_by("last_offset")[
        :PAGE_LENGTH
    ]
    return [(each, chain.read(each.values_json, "The stream", None)) for each in page]


@contextmanager
def _failing(readers: Sequence[Reader]) -> Iterator[None]:
    """An error in the block is these readers' alone, unless it is the database's."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        for reader in readers:
            reader.fed = [error]


class _Readers:
    def __init__(self) -> None:
        self._readers: set[Reader] = set()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    @contextmanager
    def feeding(self, reader: Reader) -> Iterator[None]:
        with self._lock:
            self._readers.add(reader)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._feed, name="workflow-readers", daemon=True)
                self._thread.start()
        try:
            yield
        finally:
            self._readers.discard(reader)

    def _feed(self) -> None:
        while readers := self._present():
            hungry, pause = [each for each in readers if not each.fed], PAUSE
            try:
                look(hungry)
            except Error as error:
                logger.warning("Streams cannot be read, and will be tried again: %s", printable(error))
                connections.close_all()
                pause = FAILED_PAUSE
            for reader in [each for each in hungry if each.fed]:
                with suppress(RuntimeError):  # its event loop has closed
                    reader.wake()
            reset_queries()
            time.sleep(pause)
        connections.close_all()

    def _present(self) -> list[Reader]:
        with self._lock:
            self._thread = self._thread if self._readers else None
            return list(self._readers)


_readers = _Readers()


def follow(reader: Reader, beat: float = 3600) -> Generator[StreamEvent | None, None, None]:
    """``None`` stands for ``beat`` seconds in which nothing came."""
    looks_alone, woken = reader.begin(), threading.Event()
    reader.wake = woken.set
    with nullcontext() if looks_alone else _readers.feeding(reader):
        while True:
            if looks_alone:
                reader.look_alone()
            if not reader.fed and not woken.wait(min(reader.patience, PAUSE if looks_alone else beat)):
                yield None
            woken.clear()
            for event in reader.take():
                yield event
                if event.kind == "end":
                    return


async def afollow(reader: Reader, beat: float = 3600) -> AsyncGenerator[StreamEvent | None, None]:
    looks_alone, woken = await sync_to_async(reader.begin)(), asyncio.Event()
    reader.wake = partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
    with nullcontext() if looks_alone else _readers.feeding(reader):
        while True:
            if looks_alone:
                await sync_to_async(reader.look_alone)()
            try:
                if not reader.fed:
                    await asyncio.wait_for(woken.wait(), min(reader.patience, PAUSE if looks_alone else beat))
            except asyncio.TimeoutError:
                yield None
            woken.clear()
            for event in reader.take():
                yield event
                if event.kind == "end":
                    return
