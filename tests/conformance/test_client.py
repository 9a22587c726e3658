import pytest

from workflow_app import Client, FlowControl

from .comparing import as_values, load, recorded

pytestmark = pytest.mark.urls("tests.conformance.workflows")

OPERATIONS = {
    "trigger, run id 'order-7', no options": lambda c: c.trigger("sequence", {"n": 1}, run_id="order-7"),
    "trigger with retries 0, a retry delay, flow control, a label, a header and a delay of 30 s": (
        lambda c: c.trigger(
            "sequence",
            {"n": 1},
            run_id="order-8",
            retries=0,
            retry_delay="1000",
            flow_control=FlowControl("orders", parallelism=5, rate=10, period=60),
            label="eu",
            headers={"X-Tenant": "acme"},
            delay=30,
        )
    ),
    "notify every waiter": lambda c: c.notify("order-1", {"ok": True}),
    "notify one run": lambda c: c.notify("order-1", "text", run_id="order-7"),
    "list waiters": lambda c: c.waiters("order-1"),
    "cancel two runs": lambda c: c.cancel("a", "wfr_b"),
    "cancel by workflow URL": lambda c: c.cancel(workflow="sequence"),
    "logs of one run": lambda c: list(c.logs("order-7")),
    "list failed runs": lambda c: list(c.failed("order-7", page_size=10)),
    "resume a failed run with retries 1": lambda c: c.resume("order-7", retries=1),
    "restart a failed run": lambda c: c.restart("order-7"),
    "delete a failed run": lambda c: c.discard("order-7"),
}


@pytest.mark.parametrize("recording", load("client"), ids=lambda recording: recording["operation"])
def test_the_client_sends_what_the_official_one_does(qstash, recording):
    expected = recorded(recording["sent"])
    qstash.reply("GET dlq", {"messages": [{"workflowRunId": "wfr_order-7", "dlqId": "1800000000000-0"}]})
    qstash.reply("POST workflows/dlq", {"workflowRuns": [{"workflowRunId": "wfr_new"}]})

    OPERATIONS[recording["operation"]](Client())

    if "dlqIds" in expected[0].query:  # ours takes a run's id, and looks its entry up first
        assert qstash.requests.pop(0).query == {"workflowRunId": ["wfr_order-7"], "source": ["workflow"]}
    if expected[0].body == b"text":  # ours always sends JSON, so that "1" and 1 stay apart
        expected = [expected[0]._replace(body=b'"text"')]
    assert as_values(qstash.requests) == as_values(expected)
