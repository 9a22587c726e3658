"""One delivery through the official Python SDK's handler, with no web framework around it."""

from qstash import QStash, Receiver
from upstash_workflow.serve import authorization
from upstash_workflow.serve.serve import serve
from upstash_workflow.workflow_types import _SyncRequest

from . import measuring, stub


def count(context):
    total = 0
    for number in range(context.request_payload):
        total += context.run("step", lambda: number)  # noqa: B023
    return total


def deliver(stub_url, recorded, as_shipped):
    client = QStash("token", base_url=stub_url)
    if not as_shipped:  # its dry run builds an HTTP client on every request, and never uses it
        authorization.QStash = lambda **_: client
    handler = serve(count, qstash_client=client, receiver=Receiver(stub.KEY, stub.KEY), url=stub.URL)[
        "handler"
    ]
    headers, body = stub.delivery(recorded, "wfr_bench", recorded + 1)
    # It looks some names up in lower case, and others as they are spelled here.
    for name in ("Upstash-Workflow-RunId", "Upstash-Workflow-Sdk-Version"):
        headers[name] = headers[name.lower()]

    def prepare():
        return _SyncRequest(body=body, headers=headers, method="POST", url=stub.URL)

    def request(prepared):
        response = handler(prepared)
        assert response.status == 200, response.body

    milliseconds = measuring.median_call(request, prepare, 40 if as_shipped else 100)
    stub.check_published(stub_url, recorded)
    return {"ms": milliseconds}


if __name__ == "__main__":
    measuring.serve(deliver)
