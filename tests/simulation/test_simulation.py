import pytest

from workflow_app import FlowControl, StepSettings

from . import operators, search
from . import scenarios as s
from .journal import Broken
from .planted import BUGS, planted
from .simulation import Simulation

pytestmark = pytest.mark.django_db(transaction=True)

NO_RETRIES = StepSettings(retries=0)


@pytest.mark.parametrize("mode", s.Mode)
@pytest.mark.slow
def test_random_workflows_keep_every_guarantee_under_random_faults(mode):
    counts = search.at_random(examples=8, seed=0, modes=[mode], shrink=False)
    assert sum(counts[fault.value] for fault in s.Fault) > 10


@pytest.mark.parametrize("mode", s.Mode)
def test_every_kind_of_step_gives_what_the_model_gives(mode):
    assert Simulation(s.Scenario(mode, [search.EVERY_KIND], events=3)).play()["resume"] == 1


@pytest.mark.parametrize("mode", s.Mode)
@pytest.mark.parametrize("fault", [s.Fault.CRASH_BEFORE_COMMIT, s.Fault.CRASH_AFTER_COMMIT])
def test_an_atomic_step_commits_once_whichever_commit_crashes(mode, fault):
    program = s.Program([[s.Run(atomic=True)]])
    assert search.at_each_opportunity(s.Scenario(mode, [program], workers=1), fault)[fault.value] >= 4


@pytest.mark.slow
@pytest.mark.parametrize("fault", [fault for fault in s.Fault if "COMMIT" in fault.name])
def test_a_run_goes_on_whichever_commit_goes_wrong(fault):
    gated = s.Run(StepSettings(s.KEYS["one"]), atomic=True)
    scenario = s.Scenario(s.Mode.BUFFERED, [s.Program([[gated], [s.Run()], [gated]])], goes_on=True)
    counts = search.at_each_opportunity(scenario, fault)
    assert counts["gone on"] > counts[fault.value] >= 6


def test_a_resume_may_overtake_on_failure():
    program = s.Program([[s.Run(failures=1)]], StepSettings(FlowControl("slow", rate=1, period=7), retries=0))
    scenarios = [s.Scenario(s.Mode.BUFFERED, [program] * 3, seed=seed) for seed in range(10)]
    assert any(Simulation(each).play()["resume ahead of on_failure"] for each in scenarios)


def test_a_scenario_plays_out_the_same_each_time():
    faults = {fault: {1, 7} for fault in s.Fault}
    scenario = s.Scenario(s.Mode.DIRECT, [search.EVERY_KIND], faults, events=6, seed=1)
    first, second = Simulation(scenario), Simulation(scenario)
    assert (first.play(), first.faults.opportunities) == (second.play(), second.faults.opportunities)


def test_a_planted_bug_is_caught_and_leaves_no_trace():
    scenario = s.Scenario(s.Mode.BUFFERED, [s.Program([[s.Run(failures=1)]], NO_RETRIES)])
    with planted(BUGS[0]), pytest.raises(Broken, match="is stuck"):
        Simulation(scenario).play()
    Simulation(scenario).play()


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.function.__name__)
def test_each_bug_can_still_be_planted(bug):
    code = bug.function.__code__
    with planted(bug):
        assert bug.function.__code__ is not code


@pytest.mark.slow
def test_what_operators_do_in_any_order_keeps_every_guarantee():
    counts = operators.at_random(4, 0)
    assert counts["operator's resume"] > 0 < counts["operator's trigger"]
