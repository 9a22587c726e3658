"""Of what decides which work goes next: what QStash is asked for, what it ignores, and what is refused."""

import pytest

from tests.support.qstash import result
from workflow_app import Client, FlowControl, UnsupportedFeature

TWO = [FlowControl("a", 1), FlowControl("b", 1)]


def test_a_key_is_paused_and_pinned_by_qstashs_own_calls(qstash):
    client = Client()
    client.pause(key="mail")
    client.unpause(key="mail")
    client.set_limit("mail", rate=5, period="1m")
    client.reset_limit("mail")
    assert qstash.calls == [
        "POST flowControl/mail/pause",
        "POST flowControl/mail/resume",
        "POST flowControl/mail/pin?rate=5&period=60",
        "POST flowControl/mail/unpin?parallelism=true&rate=true",
    ]


def test_a_pause_and_a_pin_are_listed(either_site):
    client = either_site.client
    client.pause(key="mail")
    client.set_limit("mail", parallelism=4)
    [key] = client.flow_keys()
    assert (key.is_paused, key.pinned, key.parallelism) == (True, ("parallelism",), 4)
    client.unpause(key="mail")
    client.reset_limit("mail")
    [key] = client.flow_keys()
    assert (key.is_paused, key.pinned) == (False, ())


def test_hints_change_no_byte_and_cost_no_request(qstash, routes):
    flow = routes.serve(lambda c: [c.run(name, int, priority=5) for name in "abc"], "flow")
    Client().trigger(flow, run_id="same")
    Client().trigger(flow, run_id="same", priority=5, fairness_key="tenant")
    assert qstash.messages[0] == qstash.messages[1]
    qstash.deliver(result(1, "a", 0))
    assert qstash.messages[2].json["stepName"] == "b"
    assert not [name for name in qstash.messages[2].headers if "step-config" in name or "settings" in name]


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.trigger("flow", queue="gpu"),
        lambda client: client.trigger("flow", flow_control=TWO),
        lambda client: client.pause(queue="gpu"),
        lambda client: client.pause(workflow="flow"),
    ],
)
def test_what_it_lacks_is_refused_at_the_call(qstash, routes, call):
    routes.serve(lambda context: context.run("step", int), "flow")
    with pytest.raises(UnsupportedFeature, match="QStash does not support"):
        call(Client())
    assert qstash.calls == []


@pytest.mark.parametrize("options", [{"queue": "gpu"}, {"flow_control": TWO}], ids=["queue", "limits"])
def test_a_step_that_needs_what_it_lacks_does_not_execute(qstash, routes, options):
    executed = []
    routes.serve(lambda context: context.run("step", lambda: executed.append(1), **options), "flow")
    response = qstash.deliver()
    assert (response.status_code, response.json()["error"], executed) == (489, "UnsupportedFeature", [])
