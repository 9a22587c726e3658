"""A caller's list may be longer than the number of variables that SQLite allows a statement."""

import sqlite3
import sys

import pytest
from django.contrib.auth.models import User
from django.db import connection

from workflow_app.models import RunStep, WorkflowRun
from workflow_app.records.pruning import prune

UNKNOWN = [f"unknown-{number}" for number in range(1100)]

pytestmark = pytest.mark.skipif(
    connection.vendor != "sqlite" or sys.version_info < (3, 11), reason="needs SQLite's setlimit"
)


@pytest.fixture(autouse=True)
def _few_variables(db):
    connection.ensure_connection()
    usual = connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
    yield
    connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, usual)


@pytest.fixture
def flow(site):
    @site.serve
    def flow(context):
        context.sleep("rest", 60)
        context.run("divide", lambda: 1 / context.request_payload, retries=0)

    return flow


def test_listings_take_any_number_of_ids(site, flow):
    good, bad, _ = (site.run(flow, divisor).run_id for divisor in (1, 0, 0))
    run_ids = [good, bad, *(f"unknown-{number}" for number in range(33_000))]

    assert [log.run_id for log in site.client.logs(run_ids)] == [bad, good]
    assert [run.run_id for run in site.client.failed(run_ids)] == [bad]


@pytest.mark.parametrize("children", [False, True])
def test_cancel_takes_any_number_of_ids(site, flow, children):
    named, other = site.start(flow), site.start(flow)

    assert site.client.cancel(*UNKNOWN, named, children=children) == 1
    assert (site.log(named).state, site.log(other).state) == ("canceled", "running")


def test_a_long_list_selects_the_same_rows_as_a_short_one(site, flow):
    site.run(flow, 1), site.run(flow, 1)
    first, second = WorkflowRun.objects.order_by("id")
    absent = range(-1100, 0)

    assert list(WorkflowRun.objects.filter(pk__in=[*absent, str(first.pk), None])) == [first]
    assert list(WorkflowRun.objects.exclude(run_id__in=[*UNKNOWN, first.run_id])) == [second]
    assert {step.run_id for step in RunStep.objects.filter(run__in=[*absent, first])} == {first.pk}


def test_the_projects_own_models_are_left_alone():
    assert "json_each" not in str(User.objects.filter(pk__in=range(500)).query)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"unique_for": "1h", "label": "bulk"}])
def test_many_runs_are_started_listed_canceled_and_pruned(site, flow, options):
    run_ids = site.client.trigger_many(flow, range(2100), run_ids=list(map(str, range(2100))), **options)

    assert {log.run_id for log in site.client.logs(run_ids, page_size=2100)} == set(run_ids)
    assert site.client.cancel(workflow=flow, children=True) == 2100
    site.advance(86400)
    assert prune("1h")["records"] == 2100
