import pytest
from django.contrib.auth.models import Group
from django.contrib.sessions.models import Session
from django.utils import timezone

from workflow_app import StepFailed

from .helpers import Work


@pytest.fixture
def groups(site):
    return [each.name for each in Group.objects.bulk_create(Group(name=f"g{9 - n}") for n in range(7))]


def backfill(site, rows, function, **options):
    return site.serve(
        lambda context: context.batches("fill", rows, function, **{"size": 3, **options}), "flow"
    )


@pytest.mark.parametrize("change", ["nothing", "leave the filter", "delete"])
def test_each_row_is_handled_once_in_the_order_of_its_key(site, groups, change):
    seen, work = [], Work(failures=1)

    def fill(rows):
        if len(seen) == 1:
            work()
        seen.append([each.name for each in rows])
        for row in rows if change != "nothing" else ():
            row.name = f"done {row.name}"
            row.delete() if change == "delete" else row.save()

    log = site.run(
        backfill(
            site, Group.objects.filter(name__startswith="g").order_by("name").reverse(), fill, atomic=True
        )
    )

    assert (seen, log.result, len(log.steps)) == ([groups[:3], groups[3:6], groups[6:]], 7, 3)
    assert site.client.status(log.run_id).progress == {"done": 7, "total": 7}


@pytest.mark.parametrize(("count", "batches"), [(0, 0), (3, 1), (6, 2)])
def test_keys_may_be_text_and_rows_may_lack_them(site, count, batches):
    Session.objects.bulk_create(Session(f"key {n}", "data", timezone.now()) for n in range(count))
    seen = []
    assert (
        site.run(backfill(site, Session.objects.values_list("session_data", flat=True), seen.append)).result
        == count
    )
    assert seen == [["data"] * 3] * batches


def test_two_loops_of_one_name_and_a_caught_failure_are_replayed(site, groups):
    seen = []

    def fail_late(rows):
        if len(rows) == 1:
            raise KeyError

    @site.serve
    def flow(context):
        counts = [context.batches("fill", Group.objects.all(), seen.extend, size=size) for size in (1, 2)]
        try:
            context.batches("fill", Group.objects.all(), fail_late, size=2, catch=KeyError)
        except StepFailed as failed:
            counts.append(failed.type)
        context.sleep("pause", 1)
        return counts

    assert (site.run(flow).result, len(seen)) == ([7, 7, "KeyError"], 14)


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        (Group.objects.all()[:5], {}, "leave out its slice"),
        (Group.objects, {}, "such as Model.objects.all()"),
        (Group.objects.using("other"), {"atomic": True}, "to be atomic=True, not in 'other'"),
        (Group.objects.all(), {"size": 0}, "a size= above 0"),
        (Group.objects.all(), {"size": 1}, "a size= of at least 2 for 7 rows"),
    ],
    ids=["slice", "manager", "database", "size", "steps"],
)
def test_what_cannot_work_is_refused_before_the_first_batch(site, groups, rows, options, words):
    site.configure(MAX_STEPS=5)
    seen = []
    log = site.run(backfill(site, rows, seen.append, **options))
    assert (words in log.error, len(log.failed_attempts), seen) == (True, 1, []), log.error
