from dataclasses import replace

import pytest

from workflow_app import StepSettings, views
from workflow_app.engine.broker import Engine
from workflow_app.engine.worker.delivery import carry

from . import scenarios as s
from . import search
from .journal import Broken
from .planted import BUGS, FAILS, TIMED, WRITE, planted
from .simulation import Simulation

pytestmark = pytest.mark.django_db(transaction=True)

# By the function that a bug is planted in
SCENARIOS = {
    "_execute": s.Scenario(s.Mode.BUFFERED, [s.Program([[FAILS]])]),
    "cancel": s.Scenario(s.Mode.BUFFERED, [s.Program([[replace(FAILS, pause=3)]])], cancels=1),
    "check_time": s.Scenario(s.Mode.BUFFERED, [s.Program([[s.Run(TIMED, failures=1, overrun="returns")]])]),
    "_keep_taken": s.Scenario(s.Mode.BUFFERED, [s.Program([[s.Run(TIMED, failures=1, overrun="hangs")]])]),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_bug_in_a_saga_or_a_timeout_is_caught(name):
    [bug] = [bug for bug in BUGS if bug.function.__name__ == name]
    played = []

    def search():
        for seed in range(20):
            played.append(replace(SCENARIOS[name], seed=seed))
            Simulation(played[-1]).play()

    with planted(bug), pytest.raises(Broken):
        search()
    Simulation(played[-1]).play()


def test_a_frozen_worker_may_begin_a_step_that_a_cancel_has_settled_since():
    gated = s.Run(StepSettings(s.KEYS["both"]), atomic=True)
    program = s.Program([[s.Saga([(gated, WRITE)])]])
    Simulation(
        s.Scenario(s.Mode.BUFFERED, [program], {s.Fault.FREEZE: {1}}, events=6, cancels=2, seed=2)
    ).play()


def test_a_saga_adds_up_whichever_commit_is_followed_by_a_crash():
    last = s.Run(StepSettings(retries=0), atomic=True, failures=1)
    program = s.Program([[s.Saga([(WRITE, WRITE), (last, WRITE)])]], StepSettings(retries=0))
    fault = s.Fault.CRASH_AFTER_COMMIT
    assert (
        search.at_each_opportunity(s.Scenario(s.Mode.BUFFERED, [program], workers=1), fault)[fault.value] > 8
    )


@pytest.mark.parametrize(
    "go_on",
    [
        lambda context: "done",
        lambda context: context.continue_as_new(True),
        lambda context: context.wait_for_event("hear", "news", timeout="1d"),
        lambda context: context.sleep("rest", "1d"),
    ],
    ids=["return", "continue", "wait", "sleep"],
)
def test_a_delivery_that_publishes_by_itself_does_not_overrule_a_cancel(site, go_on):
    @site.serve
    def flow(context):
        if not context.request_payload:
            with context.saga() as saga:
                saga.undo("undo", lambda: None)
                context.sleep("nap", 1)
            go_on(context)

    run_id, dispatcher = site.start(flow), site.worker.dispatcher
    site.now += 1
    [claim] = dispatcher.dispatch([], {"steps": 1}).claims
    site.client.cancel(run_id)
    dispatcher.dispatch([carry(claim, lambda path, request, *_: views.deliver(path, request, Engine()))], {})
    site.advance(1)

    assert site.client.status(run_id).state == "canceled"
