"""Counts what must not happen. It trusts the steps' journals and their rows, not the engine's own counts."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from typing import NamedTuple

# Seconds that a busy machine may take from a step's claim to its first line
DELAY = 1.0


class Freeze(NamedTuple):
    pid: int
    start: float
    end: float


def lost_runs(numbers, results):
    """``numbers`` has each accepted run's payload, and ``results`` what the successful ones returned."""
    return sum(results.get(run_id, {}).get("number") != number for run_id, number in numbers.items())


def doubled_writes(writes):
    return len(writes) - len(set(writes))


def missing_writes(writes, run_ids, steps):
    return len({(run_id, step) for run_id in run_ids for step in steps} - set(writes))


def wrong_undos(writes, run_ids, undos):
    """Those that did not commit exactly once."""
    counts = Counter(writes)
    return sum(counts[run_id, undo] != 1 for run_id in run_ids for undo in undos)


def missed_ticks(ticks, period, span, outages):
    """After an outage only the newest tick is owed, so those within one are not counted."""
    start, end = span
    due = range(math.ceil(start / period) * period, int(end) - period, period)
    missed = set(due) - set(ticks)
    return sum(not any(began - period <= tick <= ended for began, ended in outages) for tick in missed)


def repeats_after_record(executions, results):
    """Executions of a step by a later attempt than the one whose result its run has."""
    recorded = {
        (run_id, step): attempt
        for run_id, result in results.items()
        for step, attempt in result["attempts"].items()
    }
    return [
        each for each in executions if each.attempt > recorded.get((each.run_id, each.step), each.attempt)
    ]


def starts_of(key, executions, freezes):
    """In order. Those that a freeze has held up are left out."""
    limited = [each for each in executions if key in each.keys]
    on_time = [x for x in limited if not any(_caught(x, each) and x.start > each.start for each in freezes)]
    return sorted(on_time, key=lambda each: each.start)


def most_in_a_window(starts, seconds):
    return max((bisect_left(starts, start + seconds) - n for n, start in enumerate(starts)), default=0)


def crowded_spans(executions, rate, seconds):
    """The first and the last of each row of starts that is one too many for so many seconds."""
    pairs = zip(executions, executions[rate:], strict=False)
    return [(first, last) for first, last in pairs if last.start - first.start < seconds]


class Overlaps:
    """How many steps of each key were executing at once.

    A step whose worker was frozen until another took it over has no lease, and counts only up to the freeze.
    """

    def __init__(self, executions, freezes, limits):
        # For each start past a limit, the executions that were then under its key
        self.breaches = []
        self.past_lease, self.peaks = [], Counter()
        attempts = defaultdict(list)
        for each in executions:
            attempts[each.run_id, each.step].append(each.attempt)

        changes = []
        for each in filter(lambda each: each.keys, executions):
            end = each.end
            if each.attempt < max(attempts[each.run_id, each.step]):
                end = min([end, *(freeze.start for freeze in freezes if _caught(each, freeze))])
            self.past_lease += [each] * (end < each.end)
            if end > each.start:
                changes += [(each.start, True, each), (end, False, each)]

        running = defaultdict(list)
        for _, starts, each in sorted(changes, key=lambda change: change[:2]):
            for key in each.keys:
                (running[key].append if starts else running[key].remove)(each)
                self.peaks[key] = max(self.peaks[key], len(running[key]))
                if starts and len(running[key]) > limits[key]:
                    self.breaches.append(list(running[key]))


def _caught(execution, freeze):
    """Whether it was in flight, from its claim to its end, when its worker froze."""
    return execution.pid == freeze.pid and execution.claimed < freeze.end and freeze.start < execution.end
