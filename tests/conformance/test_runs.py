import json

import pytest

from tests.support.qstash import BASE_URL

from .comparing import WIRE, as_values, load, recorded

RUNS = sorted(file.stem for file in WIRE.glob("*.json") if file.stem != "client")
DELIVERIES = [pytest.param(run, each, id=f"{run}-{n}") for run in RUNS for n, each in enumerate(load(run))]

pytestmark = pytest.mark.urls("tests.conformance.workflows")


@pytest.mark.parametrize(("run", "recording"), DELIVERIES)
def test_the_app_sends_and_answers_what_the_official_sdk_does(qstash, run, recording):
    delivery, expected = recording["delivery"], recording["response"]
    if run == "lazy-fetch":  # the same run as "sequence", whose last delivery has the whole history
        qstash.reply("GET workflows/runs/", json.loads(load("sequence")[-1]["delivery"]["body"]))

    response = qstash.post(
        delivery["url"].removeprefix(BASE_URL), delivery["body"].encode(), delivery["headers"]
    )

    sent = as_values(qstash.requests)
    if run == "direct-post" and "upstash-workflow-runid" not in delivery["headers"]:
        _take_off_failure_callback(sent[0]["headers"], delivery["url"])
    assert sent == as_values(recorded(recording["sent"]))
    assert response.status_code == expected["status"]
    assert response["upstash-workflow-sdk"]
    for name in expected["headers"].keys() - {"upstash-workflow-sdk"}:
        assert response[name] == expected["headers"][name]
    assert response.json().keys() == expected["body"].keys()
    for field in expected["body"].keys() & {"message", "result"}:
        assert response.json()[field] == expected["body"][field]


def _take_off_failure_callback(headers, url):
    """The official SDK gives a start by plain message none, so that its failure goes unheard."""
    assert headers["upstash-failure-callback"] == url
    for name in [name for name in headers if name.startswith("upstash-failure-callback")]:
        del headers[name]
