"""Reads histories, and keeps a worker from parsing one again for each delivery."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from operator import attrgetter, or_

from django.db.models import Q
from django.db.models.functions import Left

from ...host.sql import SQL
from ...models import EngineEntry, EngineRun
from ...protocol import values
from ...protocol.history import (
    STEP,
    Entry,
    History,
    Kept,
    RecentHistories,
    StepEntry,
    from_base64,
    read_step,
    to_base64,
)
from . import runs

CACHE_BYTES = 32 * 1024 * 1024
# What Python spends on an entry beside its text
_ENTRY_BYTES = 600
# Runs that lack entries from about the same position on are read with one query.
_BAND = 16
# Characters of base64: room for the longest name and URL
_SMALL_ENTRY = 32 * 1024
_NOTHING = Kept(History(), 0)


def to_entry(row: EngineEntry) -> Entry:
    return Entry(row.message_id, row.body, row.call_type)


def load_entries(run: EngineRun) -> list[Entry]:
    return [to_entry(row) for row in runs.entries(SQL(), {run.id})]


def load_history(run: EngineRun) -> History:
    return History(load_entries(run))


def find_steps(run: EngineRun, kind: str) -> list[StepEntry]:
    """The run's steps of a kind whose entries are small. The database picks them out."""
    # Entries are in base64, where a word has three spellings, depending on where it starts.
    word = f'"{kind}"'.encode()
    spellings = (to_base64(word[start : start + (len(word) - start) // 3 * 3]) for start in range(3))
    rows = EngineEntry.objects.filter(run=run.id, call_type=STEP, position__gt=0)
    rows = rows.annotate(head=Left("body", _SMALL_ENTRY))
    found = rows.filter(reduce(or_, (Q(head__contains=each) for each in spellings)))
    steps = (read_step(values.decode(from_base64(head))) for head in found.values_list("head", flat=True))
    return [step for step in steps if step and step.kind == kind]


class HistoryCache:
    """Entries never change, so what is cached is never stale: it can only be short."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._recent = RecentHistories(CACHE_BYTES)

    def follow(self, run: EngineRun, history: History, written: Sequence[EngineEntry]) -> None:
        """Keep the history of a delivery that is settled, with the entries that this has added."""
        kept = self._recent.take(run.id)
        if run.is_live:
            if not kept or kept.history.length < history.length:
                kept = Kept(history, 2 * run.size + _ENTRY_BYTES * history.length)
            self._recent.keep(run.id, _extended(kept, written))

    def read(self, sql: SQL, wanted: Sequence[tuple[str, int]]) -> list[History]:
        """For each run and position, the history that ends there."""
        known: dict[str, Kept] = {}
        bands: dict[int, set[str]] = defaultdict(set)
        for run_pk, position in wanted:
            if run_pk not in known:
                known[run_pk] = (self._recent.take(run_pk) if position else None) or _NOTHING
            if (length := known[run_pk].history.length) <= position:
                bands[length // _BAND].add(run_pk)
        for run_pks in bands.values():
            rows = runs.entries(sql, run_pks, min([known[run_pk].history.length for run_pk in run_pks]))
            for run_pk, some in groupby(rows, attrgetter("run")):
                known[run_pk] = _extended(known[run_pk], list(some))
        # Most runs end in the call that their first delivery begins, and need no place here.
        for run_pk in {run_pk for run_pk, position in wanted if position}:
            self._recent.keep(run_pk, known[run_pk])
        return [known[run_pk].history.until(position + 1) for run_pk, position in wanted]


def _extended(kept: Kept, rows: Sequence[EngineEntry]) -> Kept:
    """With those of the rows that it lacks, if they leave no gap."""
    history, size = kept.history, kept.size
    if not rows or not rows[0].position <= history.length <= rows[-1].position:
        return kept
    entries = []
    for row in rows[history.length - rows[0].position :]:
        entries.append(Entry(row.message_id, row.body, row.call_type))
        size += 2 * len(row.body) + _ENTRY_BYTES  # it is held as base64, and once more decoded
    return Kept(history.plus(entries) if history.length else History(entries), size)
