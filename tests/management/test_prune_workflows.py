import pytest

from tests.support.replaying import DAY, manage
from workflow_app.models import WorkflowRun


def states():
    return sorted(WorkflowRun.objects.values_list("state", flat=True))


def test_the_shops_ended_runs_are_counted_and_then_deleted(site):
    site.run("checkout")
    site.run("checkout", {"card": "broken"})
    site.start("checkout", {"product": "samovar"})
    site.advance(2 * DAY)
    counts = "  engine runs: 2\n  unclaimed events: 0\n  idle keys: 2\n  receipts: 1\n  records: 2\n"

    assert manage("prune_workflows", "--older-than", "1d", "--dry-run").text == f"Would delete:\n{counts}"
    assert states() == ["failed", "succeeded", "succeeded", "waiting"]

    assert manage("prune_workflows", "--older-than", "1d").text == f"Deleted:\n{counts}"
    assert states() == ["failed", "waiting"]

    assert manage("prune_workflows", "--older-than", "1d", "--include-resumable", "-v", "0").text == ""
    assert states() == ["waiting"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "--older-than"),
        (("--older-than", "a month"), "is not a duration"),
        (("--older-than=-1",), "not a duration"),
    ],
)
def test_the_age_must_be_given_as_a_duration(arguments, message):
    assert message in manage("prune_workflows", *arguments).error
