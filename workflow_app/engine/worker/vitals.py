"""What a worker has done and how it is, as plain numbers that can pass between processes."""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...host import targets
from ...protocol.history import RUN
from ...protocol.reports import DeliveryReport, Report, RunEnded
from ...protocol.results import is_failure

# The upper bounds of the steps' durations, in seconds
BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600)
# Stands for all workflows that this project does not serve, whose URLs could be without number
OTHER = "other"


class Key(NamedTuple):
    # "runs", "attempts", "seconds", or the index of a bucket
    what: str | int
    workflow: str
    outcome: str


class Vitals(NamedTuple):
    is_stuck: bool = False
    is_ready: bool = False
    threads: int = 0
    busy: int = 0
    hung: int = 0


class Counters:
    """Counts that one thread adds to and another reads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[Key, float] = {}

    def note(self, reports: Sequence[Report]) -> None:
        self.add([count for report in reports for count in _counts(report)])

    def add(self, counts: Sequence[tuple[Key, float]]) -> None:
        with self._lock:
            for key, amount in counts:
                self._counts[key] = self._counts.get(key, 0) + amount

    def read(self, *, resets: bool = False) -> Counter[Key]:
        with self._lock:
            counts = Counter(self._counts)
            if resets:
                self._counts.clear()
        return counts


def _counts(report: Report) -> Iterator[tuple[Key, float]]:
    if isinstance(report, RunEnded):
        yield Key("runs", _workflow(report.run.url), report.state.value), 1
    elif isinstance(report, DeliveryReport):
        step, is_ok = report.step, report.answer.ok
        seconds = step.duration if step and step.kind == RUN else None
        if seconds is None and is_ok:
            return
        workflow = _workflow(report.request.url)
        outcome = "succeeded" if is_ok and step and not is_failure(step.out) else "failed"
        yield Key("attempts", workflow, outcome), 1
        if seconds is not None:
            yield Key("seconds", workflow, outcome), seconds
            yield Key(bisect_left(BUCKETS, seconds), workflow, outcome), 1


def _workflow(url: str) -> str:
    return OTHER if "://" in (name := targets.workflow_name(url)) else name
