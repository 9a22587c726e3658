"""Reads the open steps that a batch of reports can bear on. Of a large group, those are few."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ..host.sql import SQL
from ..models import RunStep, WorkflowRun
from ..reporting.reports import DeliveryReport, Report, RunEnded, RunQueued

# With no more than so many, all are read.
FEW = 50

_ALL = "WHERE run_id IN %s AND ended_at IS NULL ORDER BY number"
_OTHERS = f"FROM {RunStep._meta.db_table} WHERE run_id = %s AND ended_at IS NULL AND NOT (number IN %s)"
# The run is summed up from the first step in each state, the next that is due, and those that have failed.
_SOME = (
    "WHERE run_id = %s AND ended_at IS NULL AND (number IN %s OR state = 'retrying'"
    f" OR number IN (SELECT MIN(number) {_OTHERS} GROUP BY state)"
    f" OR number = (SELECT number {_OTHERS} AND due_at IS NOT NULL ORDER BY due_at LIMIT 1)) ORDER BY number"
)


@contextmanager
def reading(
    sql: SQL, runs: Mapping[int, WorkflowRun], reports: Mapping[int, Sequence[Report]]
) -> Iterator[dict[int, list[RunStep]]]:
    """By run. Inside the block, ``open_step_count`` leaves out those that have not been read."""
    some = {
        pk: sql.select(RunStep, _SOME, *[pk, named] * 3, later=True)
        for pk, run in runs.items()
        if run.open_step_count > FEW and (named := _named(run, reports[pk]))
    }
    steps = defaultdict(list, some)
    if whole := [pk for pk, run in runs.items() if run.open_step_count and pk not in some]:
        for step in sql.select(RunStep, _ALL, whole):
            steps[step.run_id].append(step)
    elif some:
        sql.send()
    unread = {pk: runs[pk].open_step_count - len(read) for pk, read in some.items()}
    for pk, count in unread.items():
        runs[pk].open_step_count -= count
    yield steps
    for pk, count in unread.items():
        runs[pk].open_step_count += count


def _named(run: WorkflowRun, reports: Sequence[Report]) -> set[int]:
    """The numbers of the steps that the reports may change, or none if that could be any."""
    numbers, known = set[int](), run.entry_count
    for report in reports:
        if isinstance(report, RunEnded | RunQueued):
            return set()
        history, planned = (
            report.request.history,
            report.planned if isinstance(report, DeliveryReport) else [],
        )
        steps = [report.step, report.request.step, *planned]
        numbers.update(step.number for step in steps if step)
        if history:
            if history.canceled_from is not None:
                return set()
            numbers.update(step.number for step in (history.own_step, *history.steps(known)) if step)
            known = max(known, history.length)
    return numbers
