"""Workflows on the official Python SDK, at /flows/NAME. It prints its port, and exits when its
standard input closes."""

import os
import sys
import threading

from flask import Flask, request
from qstash import QStash
from upstash_workflow.flask import Serve
from werkzeug.serving import make_server

# Without this, the SDK would turn to the hosted service.
if not os.environ.get("QSTASH_URL", "").startswith("http://127.0.0.1:"):
    sys.exit("QSTASH_URL must be on loopback.")

app = Flask(__name__)
serve = Serve(app)
client = QStash(os.environ["QSTASH_TOKEN"], base_url=os.environ["QSTASH_URL"], retry=False)
requests, notes = [], []


@app.before_request
def count():
    if request.path.startswith("/flows/"):
        requests.append(request.headers.get("Upstash-Workflow-RunId"))


@app.get("/seen")
def seen():
    return {"requests": requests, "notes": notes}


@app.post("/client")
def use_client():
    [options] = request.json["args"]
    return vars(getattr(client.message, request.json["method"])(**options))


def on_failure(context, status, message, headers):
    notes.append({"failed": context.workflow_run_id, "status": status, "message": message})


# This SDK sends no result when a workflow returns, so each notes what it got in a last step.
@serve.route("/flows/sequence")
def sequence(context):
    greeting = context.run("greet", lambda: f"hello {context.request_payload['name']}")
    nothing = context.run("nothing", lambda: None)
    context.run("note", lambda: notes.append([greeting, nothing, context.headers.get("X-Tenant")]))


@serve.route("/flows/sleeps")
def sleeps(context):
    context.sleep("short", 5)
    context.sleep("long", "2h")
    context.sleep_until("until", context.request_payload)


@serve.route("/flows/call")
def call(context):
    # For a call result, this SDK makes its dry run with the callback in the payload's place.
    response = context.call("call", **context.request_payload.get("call", {"url": ""}))
    context.run("note", lambda: notes.append([response.status, response.body]))


@serve.route("/flows/flaky", retries=1, failure_function=on_failure)
def flaky(context):
    def charge():
        notes.append("charge")
        if notes.count("charge") <= context.request_payload["failures"]:
            raise RuntimeError("карта отклонена")

    context.run("reserve", lambda: notes.append("reserve"))
    context.run("charge", charge)


server = make_server("127.0.0.1", 0, app, threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.port, flush=True)
sys.stdin.read()
