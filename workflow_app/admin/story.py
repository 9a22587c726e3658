"""What stands above a run's timeline: why it has failed, and the story of its resumes and generations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db.models import F, Q
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ..client import lineage
from ..models import EngineRun, WorkflowRun
from ..protocol import history
from .pages import LINK_COLUMNS
from .timeline import DeliveryRow, StepRow

# How many parts of a story are shown on each side of the page's own
NEIGHBOURS = 3


class Failure(NamedTuple):
    sentence: str
    row: StepRow

    @property
    def attempt(self) -> DeliveryRow | None:
        return next((each for each in reversed(self.row.requests) if each.error), None)


def failures(run: Any, failed: Sequence[StepRow]) -> list[Failure]:
    """Of its steps that have failed, the one that failed the run, then others of its group, then undos.

    There is none if the workflow went on after its last failed step, and failed for another reason.
    """
    undos = [row for row in failed if row.is_undo]

    def is_cause(row: StepRow) -> bool:
        name = row.step.name
        is_undone = any(undo.step.subject == f"step {name!r} failed" for undo in undos)
        return name == run.current_step or is_undone or f"Step {name!r} failed" in run.error_text

    causes = [row for row in failed if not row.is_undo and is_cause(row)]
    rows = [*causes[-1:]]
    for cause in causes[-1:]:
        number, size = cause.step.number, cause.step.group_size
        members = (row for row in failed if row.step.group_size == size and row is not cause)
        rows += [row for row in members if abs(row.step.number - number) < size]
        undos = [row for row in undos if row.step.number > number]
    if rows or any(undo.step.name == run.current_step for undo in undos):
        rows += undos
    return [Failure(_sentence(row, is_first=row is rows[0]), row) for row in rows]


def _sentence(row: StepRow, *, is_first: bool) -> str:
    times = row.step.attempts or 1
    if row.is_undo:
        text = _("Undo “%(name)s” failed.") if is_first else _("Undo “%(name)s” failed too.")
    elif row.step.kind == history.INVOKE:
        text = _("The child of step “%(name)s” failed.")
    elif row.step.kind == history.MAP:
        text = _("Children of step “%(name)s” failed.")
    elif is_first:
        text = ngettext("Step “%(name)s” failed.", "Step “%(name)s” failed %(times)d times.", times)
    else:
        text = _("Step “%(name)s” failed too.")
    return text % {"name": row.name, "times": times}


class Part(NamedTuple):
    number: int
    record: Any

    @property
    def beginning(self) -> str:
        record = self.record
        if self.number == 1:
            return _("started")
        if not record.origin_id:
            return _("begun anew")
        if not (record.first_message_id and record.earlier_message_id):
            return _("retried")
        return _("resumed") if record.first_message_id == record.earlier_message_id else _("restarted")


def parts(run: WorkflowRun, row: EngineRun | None) -> list[Part]:
    """The first, those around this record and the newest. A run that has only one part has no story."""
    if row:
        rows = row.parts().filter(is_plain=False)
        chain: Any = rows.order_by("created_ms").values_list("run_id", "created_ms")
        own, total = rows.filter(created_ms__lt=row.created_ms).count(), rows.count()
    else:
        chain = [(each.run_id, each.created_ms) for each in lineage.recorded_line(run)]
        own, total = chain.index((run.run_id, run.created_ms)), len(chain)
    if total == 1:
        return []
    start = max(own - NEIGHBOURS, 0)
    numbers = {chain[0]: 1, chain[total - 1]: total}
    numbers |= {each: number for number, each in enumerate(chain[start : own + NEIGHBOURS + 1], start + 1)}
    wanted = Q(*(Q(run_id=run_id, created_ms=ms) for run_id, ms in numbers), _connector=Q.OR)
    records = WorkflowRun.objects.filter(wanted).only(*LINK_COLUMNS, "created_ms", "first_message_id")
    found = records.annotate(earlier_message_id=F("origin__first_message_id"))
    return sorted(
        (Part(numbers[each.run_id, each.created_ms], each) for each in found), key=lambda x: x.number
    )
