"""The results of a large group are delivered without a replay, until the last."""

import pytest

from tests.support.going_on import Turn
from workflow_app import steps
from workflow_app.engine.worker.delivery import carry
from workflow_app.protocol import history
from workflow_app.views import deliver

SIZE = 4


@pytest.fixture(autouse=True)
def groups_are_large(monkeypatch):
    monkeypatch.setattr(history, "LARGE_GROUP", SIZE)


@pytest.mark.parametrize(("size", "replayed_results"), [(SIZE, 1), (SIZE - 1, SIZE - 1)])
def test_only_the_last_result_of_a_large_group_is_replayed(either_site, size, replayed_results):
    calls = []

    @either_site.serve
    def flow(context):
        calls.append(None)
        return [context.parallel(*(steps.Run(row, lambda n=n: n) for n in range(size))) for row in "ab"]

    log = either_site.run(flow)

    assert log.result == [list(range(size))] * 2
    assert either_site.requests(log.run_id) == 1 + 2 * 2 * size
    assert len(calls) == 1 + 2 * (size + replayed_results)


def test_a_call_that_stays_at_a_group_finds_a_later_member_changed(site):
    executed, names = [], ["a", "b", "c", "d"]

    @site.serve
    def flow(context):
        context.parallel(*(steps.Run(name, lambda name=name: executed.append(name)) for name in names))

    site.client.trigger(flow)
    dispatcher = site.worker.dispatcher
    [start] = dispatcher.dispatch([], {"steps": 1}).claims
    first, second, _, last = dispatcher.dispatch([carry(start, deliver)], {"steps": SIZE}).claims
    names[2], following = "changed", [second, last]

    delivered = carry(first, deliver, turn=Turn(lambda _: following.pop(0)))

    assert (executed, delivered.claim) == (["a", "b"], last)
    assert delivered.answer.error.type == "DivergenceError"
