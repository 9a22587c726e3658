"""Of a large group's open steps only a few are read, which must leave the same records as reading all."""

import pytest

from workflow_app import steps
from workflow_app.models import WorkflowRun
from workflow_app.records import writer
from workflow_app.records.writer import write

from .scenes import failing, quick
from .test_disorder import reports_of


def snapshots(reports, batch):
    taken = []
    for start in range(0, len(reports), batch):
        write(reports[start : start + batch])
        run = WorkflowRun.objects.get(parent=None)
        summary = (run.state, run.current_step, run.due_at, run.open_step_count, run.step_count)
        taken.append(
            (summary, list(run.steps.values_list("name", "state", "attempts", "due_at", "ended_at")))
        )
    WorkflowRun.objects.all().delete()
    return taken


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("failures", [1, 99])
def test_the_records_are_the_same_after_every_batch(site, monkeypatch, batch, failures):
    child, flaky = site.serve(quick), failing(failures)

    @site.serve
    def flow(context):
        context.parallel(
            steps.Sleep("long", 90),
            steps.WaitForEvent("late", "never", timeout=60),
            steps.Run("good", list),
            steps.Run("flaky", flaky, retries=2),
            steps.Sleep("short", 5),
            steps.Invoke("child", child),
            steps.WaitForEvent("soon", "nor this", timeout=2),
            steps.Run("last", list),
        )

    reports = reports_of(site, flow)
    expected = snapshots(reports, batch)
    monkeypatch.setattr(writer, "FEW", 1)

    assert snapshots(reports, batch) == expected
    assert max(summary[3] for summary, _ in expected) == (8 if batch == 1 else 7)
