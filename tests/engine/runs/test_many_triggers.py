"""The runs of a large batch must be like those started singly."""

from workflow_app import FlowControl
from workflow_app.client import sending
from workflow_app.models import EngineEntry, EngineMessage, EngineRun, WorkflowRun

MANY = 100
PAYLOADS = [None, "null", '100% "quoted" \\ \'', "\0 \ud800 é😀", {"a": [1.5, True]}]
OPTIONS = {
    "label": "many",
    "headers": {"x-note": "50%s"},
    "flow_control": FlowControl("key", rate=5),
    "delay": 1.5,
}
DIFFERING = {"id", "run", "run_id", "root", "message_id", "first_message_id"}


def echo(context):
    return context.run("echo", lambda: context.request_payload)


def rows():
    tables = [EngineRun.objects.order_by("id"), EngineEntry.objects.order_by("run")]
    tables += [EngineMessage.objects.order_by("id"), WorkflowRun.objects.order_by("id")]
    return [
        [{k: v for k, v in row.items() if k not in DIFFERING} for row in each.values()] for each in tables
    ]


def test_a_large_batch_leaves_the_rows_that_single_triggers_do(site):
    flow, repeats = site.serve(echo), MANY // len(PAYLOADS)

    for payload in PAYLOADS:
        site.client.trigger(flow, payload, **OPTIONS)
    site.client.trigger_many(flow, PAYLOADS * repeats, **OPTIONS)

    for table in rows():
        assert table == table[: len(PAYLOADS)] * (1 + repeats)


def test_a_large_batch_finds_the_ids_that_are_taken_and_the_events_that_came_early(site):
    flow = site.serve(lambda context: context.wait_for_event("wait", "go").event_data, "flow")
    site.client.trigger(flow, run_id="7", delay=60)
    site.client.notify("go", "early", run_id="8")

    run_ids = site.client.trigger_many(flow, range(MANY), run_ids=[str(n) for n in range(MANY)])

    assert [each for each in run_ids if not each.created] == ["wfr_7"]
    assert WorkflowRun.objects.count() == MANY
    site.client.cancel(*(each for each in run_ids if each != "wfr_8"))
    assert site.finish("wfr_8").result == "early"


def test_batches_grow_once_workers_have_enough_to_go_on_with(site, monkeypatch):
    monkeypatch.setattr(sending, "BATCH_LENGTH", 2)
    monkeypatch.setattr(sending, "LONG_BATCH_LENGTH", 4)
    batches = []

    site.client.trigger_many(site.serve(echo), range(11), progress=batches.append)

    assert batches == [2, 2, 4, 3]
