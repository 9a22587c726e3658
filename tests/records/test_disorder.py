"""On QStash each web process records for itself, so reports come late, twice and at the same time."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connections

from tests.support.processes import eventually
from tests.support.qstash import RUN_ID, plan, result
from workflow_app import steps
from workflow_app.conf import conf
from workflow_app.execution import listeners
from workflow_app.models import RunStep, WorkflowRun
from workflow_app.records.writer import write

from .scenes import quick, record, serve_checkout, serve_fragile, steps_of


def reports_of(site, workflow):
    """All that a run reports, with none of it recorded."""
    heard = []

    def listen(reports, **_):
        heard.extend(reports)

    site.configure(RECORD=False)
    listeners.reported.connect(listen)
    site.run(workflow, "cart")
    listeners.reported.disconnect(listen)
    site.configure(RECORD=True)
    return heard


def outcome():
    run = WorkflowRun.objects.get()
    fields = ("number", "name", "kind", "group_size", "state", "output_json")
    return (
        run.state,
        run.payload,
        run.result,
        run.error,
        run.entries.count(),
        [*run.steps.values_list(*fields)],
    )


def in_order(reports):
    write(reports)
    expected = outcome()
    WorkflowRun.objects.all().delete()
    return expected


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("serve", [serve_checkout, lambda site: serve_fragile(site)[0]], ids=["ok", "failed"])
def test_late_and_repeated_reports_never_move_a_run_back(site, serve, seed):
    reports = reports_of(site, serve(site))
    expected = in_order(reports)
    shuffled = reports * 2
    random.Random(seed).shuffle(shuffled)

    seen = []
    for report in shuffled:
        write([report])
        run = WorkflowRun.objects.get()
        done = run.steps.filter(state="succeeded").count()
        seen.append((run.state != "queued", run.has_ended, run.entry_count, done))

    assert all(list(column) == sorted(column) for column in zip(*seen, strict=True))
    assert outcome() == expected


@pytest.mark.django_db(transaction=True)
def test_reports_written_at_once_make_one_whole_record(site):
    reports = reports_of(site, serve_checkout(site))
    expected = in_order(reports)
    start = threading.Barrier(4)

    def report(share):
        start.wait(10)
        for each in reports[share::4]:
            write([each])
        connections.close_all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(report, range(4)))

    assert outcome() == expected


def test_members_whose_plan_steps_come_out_of_order_are_all_recorded(routes, qstash):
    routes.serve(lambda context: context.parallel(*(steps.Run(name, list) for name in "abc")), "flow")
    plans = [plan(3, "c", 3), plan(1, "a", 3), plan(2, "b", 3)]

    for length in (1, 2, 3):
        assert qstash.deliver(*plans[:length]).status_code == 200

    assert steps_of(RUN_ID) == [("a", "succeeded"), ("b", "succeeded"), ("c", "succeeded")]


@pytest.mark.parametrize(
    ("first", "state"), [(1, "succeeded"), ({"$stepFailed": {"type": "Busy", "message": "later"}}, "failed")]
)
def test_of_two_results_for_a_step_the_record_has_the_one_that_the_run_goes_on_with(
    routes, qstash, first, state
):
    routes.serve(lambda context: context.run("only", lambda: 2), "flow")

    qstash.deliver()  # a repeat, after an attempt whose report was lost
    qstash.deliver(result(1, "only", first), result(1, "only", 2))

    step = record(RUN_ID).steps.get()
    assert (step.state, step.output) == (state, first)


def test_a_delivery_after_the_end_leaves_the_run_ended(routes, qstash):
    routes.serve(quick, "flow")

    qstash.deliver(result(1, "only", 5))
    qstash.deliver()

    run = record(RUN_ID)
    assert (run.state, run.result, run.due_at, run.steps.get().output) == ("succeeded", 5, None, 5)
    assert run.deliveries.count() == 2


@pytest.mark.django_db(transaction=True)
def test_a_slow_step_shows_as_running_and_is_not_late_while_it_runs(routes, qstash):
    def watch_itself():
        step = eventually(RunStep.objects.first)
        return [step.state, (record(RUN_ID).due_at - step.started_at).total_seconds()]

    routes.serve(lambda context: context.run("slow", watch_itself), "flow")
    qstash.deliver()

    step = RunStep.objects.get()
    assert (step.state, step.output) == ("succeeded", ["running", pytest.approx(conf.DELIVERY_TIMEOUT)])
