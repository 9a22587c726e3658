"""The engine lists the same, whether it is asked in the process or over its API."""

from dataclasses import asdict

from tests.records.scenes import rationed, serve_checkout
from workflow_app.qstash.listings import read_failed, read_flow_key, read_log


def fields(listed):
    """Also those that equality leaves out. The API does not tell a step's place in the history."""
    items = [asdict(each) for each in listed]
    for step in (step for item in items for step in item.get("steps", [])):
        step["entry"] = step["entry"]._replace(position=0, is_plan=False)
    return items


def test_at_each_stage_of_a_run(api, site, broken):
    site.start(serve_checkout(site), {"cart": "é"}, label=["a", "b"])
    site.start(site.serve(rationed))
    site.start(broken, [1])

    for seconds in (0, 1, 10, 30, 60, 1000):
        site.advance(seconds)
        logs, failed = api.get("workflows/events").json()["runs"], api.get("dlq").json()["messages"]
        assert (len(logs), len(failed)) == (3, 1)
        assert fields(map(read_log, logs)) == fields(site.client.logs())
        assert fields(map(read_failed, failed)) == fields(site.client.failed())
        assert fields(map(read_flow_key, api.get("flowControl").json())) == fields(site.client.flow_keys())
