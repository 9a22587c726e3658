"""A rate counts a step from when its function is called, however long after its claim that is."""

import time
from uuid import uuid4

import pytest

from workflow_app import Client, FlowControl

from .project.late import Detour, TellsTime

RATE = {"rate": 1, "period": 2}
# Seconds from the call of a function to its first line, on a busy machine
SLACK = 0.3


@pytest.fixture(scope="module", autouse=True)
def _workers(deploy):
    with deploy() as deployment:
        deployment.configure(MIDDLEWARE=[f"{Detour.__module__}.Detour"])
        deployment.workers(2)
        yield


def of_the_step(key):
    return {"key": key, "limits": RATE}


def of_the_run(key):
    return {"options": {"flow_control": FlowControl(key, **RATE)}}


def pinned(key):
    Client().set_limit(key, **RATE)
    return {"key": key, "limits": {"parallelism": 5}}


@pytest.mark.parametrize(("rate", "delay"), [(of_the_step, 1), (of_the_run, 3), (pinned, 1)])
def test_the_next_step_waits_a_whole_period_after_one_that_began_late(runs, desk, rate, delay):
    run_ids = runs.start(TellsTime, 2, **rate(uuid4().hex))
    runs.visitors(1, "detour")

    time.sleep(delay)
    desk.open("detour")

    first, second = sorted(runs.results(*run_ids))
    assert second - first > RATE["period"] - SLACK


def test_a_step_that_never_begins_takes_only_one_start_of_its_rate(runs, desk):
    limit = {"key": uuid4().hex, "limits": {"rate": 2, "period": 1}}
    stuck = runs.start(TellsTime, **limit)
    [stays] = runs.visitors(1, "detour")

    for _ in range(2):
        others = runs.start(TellsTime, **limit)
        runs.visitors(2, "detour")[1].release()
        runs.results(*others)

    stays.release()
    runs.results(*stuck)
