import random
from types import SimpleNamespace

import pytest

from tests.soak.audit import most_in_a_window
from workflow_app import FlowControl
from workflow_app.engine.queue import limits
from workflow_app.host import clock
from workflow_app.models import EngineKey


@pytest.fixture
def starts():
    return []


@pytest.fixture
def send(site, starts):
    def send(context):
        limit = FlowControl("provider", rate=context.request_payload, period=60)
        context.run("send", lambda: starts.append(site.now), flow_control=limit)

    return site.serve(send)


def test_no_more_start_around_the_edge_of_a_period(site, send, starts):
    began = site.now
    site.start(send, 3)
    site.advance(59)
    site.client.trigger_many(send, [3] * 6)
    site.advance(180)
    assert [each - began for each in starts] == [0, 59, 59, 60, 119, 119, 120]


def test_the_first_steps_of_a_key_have_as_long_to_begin_as_later_ones(site, send, starts, monkeypatch):
    # Only a real clock gives a step time to begin.
    monkeypatch.setattr(limits, "clock", SimpleNamespace(**{**vars(clock), "is_real": lambda: True}))
    began = site.now
    for _ in range(3):
        site.start(send, 1)
        site.advance(1)
    site.advance(180)
    assert [each - began for each in starts] == [0, 60.25, 120.5]


@pytest.mark.parametrize("rate", [1, 7, 50])
@pytest.mark.slow
def test_a_rate_holds_in_every_window_and_is_nearly_reached(site, send, starts, rate):
    dice = random.Random(rate)
    for _ in range(3 * rate + 5):
        site.start(send, rate)
        site.advance(dice.uniform(0, 50 / rate))
    site.advance(600)

    assert (len(starts), most_in_a_window(starts, 59.999)) == (3 * rate + 5, rate)
    assert all(late - early < 60 / 0.9 for early, late in zip(starts, starts[rate:], strict=False))


@pytest.mark.slow
def test_what_a_key_keeps_does_not_grow_with_its_rate(site, send, starts):
    for _ in range(120):
        site.start(send, 10_000)
        site.advance(0.5)
    assert len(starts) == 120
    assert len(EngineKey.objects.get().starts) <= 41
