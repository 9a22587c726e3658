import pytest

from workflow_app import Client

from . import scenarios as s
from .journal import Broken
from .planted import BUGS, planted
from .simulation import Simulation

pytestmark = pytest.mark.django_db(transaction=True)

NAP = s.Invoke(s.Program([[s.Sleep(40)]]))
# By the function that a bug is planted in
PROGRAMS = {
    "decide_race": s.Program([s.Race([NAP, s.Sleep(3), s.Wait("paid", 8)])]),
    "room": s.Program([s.Map([NAP, NAP, NAP], parallelism=2)]),
    "begin_generation": s.Program([[s.Run()], [s.Sleep(3)], [s.Continue()], [s.Wait("paid", 8)]]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_bug_in_a_race_a_map_or_a_continuation_is_caught(name):
    [bug] = [bug for bug in BUGS if bug.function.__name__ == name and "Gate" not in bug.function.__qualname__]
    played = []

    def search():
        for seed in range(20):
            played.append(s.Scenario(s.Mode.BUFFERED, [PROGRAMS[name]], events=6, seed=seed))
            Simulation(played[-1]).play()

    with planted(bug), pytest.raises(Broken):
        search()
    Simulation(played[-1]).play()


def test_a_child_that_loses_its_race_in_a_saga_is_undone_after_its_parent_has_ended():
    write = s.Run(atomic=True)
    child = s.Program([[s.Saga([(write, s.Run(atomic=True, failures=1))], 40)]])

    Simulation(s.Scenario(s.Mode.BUFFERED, [s.Program([s.Race([s.Invoke(child), s.Sleep(3)])])])).play()

    parent, loser = sorted(Client().logs(), key=lambda run: run.ended_at)
    assert (parent.state, loser.state) == ("succeeded", "canceled")
    assert parent.ended_at < loser.ended_at
