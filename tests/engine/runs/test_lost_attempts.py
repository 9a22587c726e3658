"""An attempt that is lost with its worker uses up no retry."""

import pytest

from tests.behaviour.helpers import Work, one_step
from workflow_app.models import RunStep

from .test_undoing import lose_answers


@pytest.mark.parametrize(
    ("retries", "losses", "failures", "state", "calls"),
    [(1, 4, 5, "succeeded", 6), (1, 2, 9, "failed", 4), (9, 9, 0, "failed", 5), (0, 1, 0, "failed", 1)],
)
def test_losses_have_an_allowance_of_their_own(site, retries, losses, failures, state, calls):
    work = Work(failures=failures)
    lose_answers(site, "work", losses)

    log = site.run(one_step(site, work), retries=retries)

    assert (log.state, work.calls) == (state, calls)


def test_a_step_can_tell_that_it_is_a_repeat(site):
    flow = site.serve(lambda context: context.run("work", lambda: [context.retried, context.retries]), "flow")
    lose_answers(site, "work", 2)

    assert (site.run(flow).result, RunStep.objects.get().attempts) == ([2, 5], 3)
