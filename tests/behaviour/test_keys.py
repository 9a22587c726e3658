"""An integer or a UUID stands for its text, wherever an id, a label or a key is taken."""

from uuid import UUID

import pytest
from django.db.models import IntegerChoices

from workflow_app import Debounce, FlowControl

from .helpers import ALWAYS, Work, one_step


class Plan(IntegerChoices):
    GOLD = 3


ORDER = "0b7e5f52-6c1a-4f0e-9d53-2f1a7c9e4b10"


@pytest.fixture(params=[(0, "0"), (Plan.GOLD, "3"), (UUID(ORDER), ORDER)], ids=["zero", "choice", "uuid"])
def spellings(request):
    return request.param


def test_a_run_is_started_and_found(site, spellings):
    key, text = spellings
    client, flow = site.client, site.serve(lambda c: c.run("work", lambda: c.labels), "flow")

    run_id = site.start(flow, run_id=key, label=key)

    assert run_id == client.status(key).run_id == f"wfr_{text}"
    assert client.result(key) == [text]
    for logs in (client.logs(key), client.logs([key]), client.logs(label=key), client.logs(label=[key])):
        assert [log.run_id for log in logs] == [run_id]
    assert client.trigger_many(flow, [None], run_ids=[key]) == [run_id]
    assert client.cancel(key) == 1


@pytest.mark.parametrize("method", ["resume", "restart", "discard"])
def test_a_failed_run_is_found(site, spellings, method):
    key, text = spellings
    site.run(one_step(site, Work(failures=ALWAYS)), run_id=key, retries=0)
    assert [run.run_id for run in site.client.failed(key)] == [f"wfr_{text}"]

    getattr(site.client, method)(key)

    assert list(site.client.failed(key)) == []


def test_an_event_reaches_its_wait(site, spellings):
    key, text = spellings
    flow = site.serve(lambda c: [c.wait_for_event("wait", each).event_data for each in (key, text)], "flow")
    run_id = site.start(flow, run_id=key)
    assert len(site.client.waiters(key)) == 1

    site.client.notify(key, "first", run_id=key)
    site.run(site.serve(lambda context: context.notify("tell", key, "second", run_id=key), "teller"))

    assert site.finish(run_id).result == ["first", "second"]


def test_a_child_takes_its_id(site, spellings):
    key, text = spellings
    child = site.serve(lambda c: c.run("work", lambda: [c.workflow_run_id, *c.labels]), "child")
    flow = site.serve(lambda context: context.invoke("call", child, run_id=key, label=[key]).body, "flow")

    assert site.run(flow).result == [f"wfr_{text}", text]


def test_a_flow_control_key_is_steered(site, spellings):
    key, text = spellings
    client, work = site.client, Work()
    client.pause(key=key)
    client.set_limit(key, parallelism=2)
    site.start(one_step(site, work, flow_control=FlowControl(key, parallelism=1)))
    assert ([each.key for each in client.flow_keys(key)], work.calls) == ([text], 0)

    client.reset_limit(key)
    client.unpause(key=key)
    site.settle()

    assert work.calls == 1


@pytest.mark.embedded_only
def test_the_engines_own_keys(site, spellings):
    flow = site.serve(lambda context: context.wait_for_event("wait", "paid"), "flow")

    first, second = (flow.trigger(debounce=Debounce(key, "1m"), fairness_key=key) for key in spellings)
    events = [site.client.notify("paid", run_id=first, idempotency_key=key) for key in spellings]

    assert (first, [event.outcome for event in events]) == (second, ["kept", "duplicate"])


@pytest.mark.parametrize("key", [True, 1.5, b"ab"])
@pytest.mark.parametrize("option", ["run_id", "label", "fairness_key"])
def test_nothing_else_is_taken(site, option, key):
    with pytest.raises(ValueError, match="an integer or a UUID"):
        one_step(site, Work()).trigger(**{option: key})
