from base64 import b64decode

import pytest
from django.test import Client as Browser

from tests.support import qstash as mock_qstash
from tests.support.third_party import Reply, serving
from workflow_app.models import Delivery, RecordedEntry, RunStep, WorkflowRun
from workflow_app.records.redaction import redact_url

from .scenes import record

SECRET = "hunter2"


def stored():
    """Every column of every record, with the entries decoded."""
    rows = [row for model in (WorkflowRun, RunStep, Delivery) for row in model.objects.values_list()]
    return repr([rows, [b64decode(entry.body) for entry in RecordedEntry.objects.all()]])


def test_credentials_of_a_run_and_of_its_calls_are_not_stored(either_site):
    with serving() as third_party:
        url = third_party.url(f"/pay?token={SECRET}", Reply(200, "ok", {"Set-Cookie": SECRET, "X-Id": "77"}))

        @either_site.serve
        def paying(context):
            return context.call("pay", url=url, headers={"Authorization": SECRET}).body

        headers = {"Authorization": SECRET, "Cookie": SECRET, "X-Api-Key": SECRET, "X-Tenant": "acme"}
        run = record(either_site.start(paying, headers=headers))

    assert run.result == "ok"
    assert (run.headers["x-tenant"], run.headers["authorization"]) == ("acme", "[redacted]")
    assert run.steps.get().output["header"]["X-Id"] == ["77"]
    assert SECRET not in stored()
    assert "upstash-signature" not in stored()


def test_a_webhook_shows_neither_its_url_nor_its_senders_credentials(site):
    hooks = []

    @site.serve
    def hooked(context):
        hooks.append(context.create_webhook("hook"))
        context.wait_for_webhook("wait", hooks[-1])

    run_id = site.start(hooked)
    Browser().post(hooks[0].url, {"paid": 1}, "application/json", headers={"Stripe-Signature": SECRET})
    site.settle()

    created, received = (step.output for step in record(run_id).steps.all())
    assert received["body"] == {"paid": 1}
    assert hooks[0].event_id not in repr([created, received])
    assert SECRET not in stored()


def test_the_headers_of_a_woken_run_are_not_stored(db, routes, settings):
    routes.serve(lambda context: context.notify("tell", "event"), "flow")
    headers = {"Upstash-Forward-Authorization": [SECRET], "Upstash-Workflow-Runid": ["wfr_other"]}
    waiter = {"url": "https://app.example/other", "headers": headers, "timeoutHeaders": headers}

    with mock_qstash.mocked(settings) as qstash:
        qstash.reply("POST notify", [{"waiter": waiter}])
        qstash.deliver()
        assert SECRET not in stored()
        qstash.deliver(mock_qstash.entry(qstash.messages[-1].body))

    assert "wfr_other" in stored()
    assert SECRET not in stored()


@pytest.mark.parametrize(
    ("url", "kept"),
    [
        ("https://user:pw@host/a?b=1", "https://host/a?b=1"),
        ("https://host/a?api_key=pw&page=2", "https://host/a?api_key=[redacted]&page=2"),
        ("/a@b?to=c@d", "/a@b?to=c@d"),
    ],
)
def test_a_url_loses_only_its_secrets(url, kept):
    assert redact_url(url) == kept
