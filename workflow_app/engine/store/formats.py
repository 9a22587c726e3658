"""How the engine's rows keep commands and answers. Stored rows have these keys, so they stay."""

import os
import threading
from typing import Any

from ...host import clock
from ...models import EngineRun
from ...protocol import headers as h
from ...protocol import values
from ...protocol.answers import Answer
from ...protocol.commands import HttpRequest, Recipient, SendCall
from ...protocol.messages import RunAddress, StepAddress
from ...protocol.options import RunOptions
from ...protocol.settings import store_settings
from ...protocol.wire import Callback, called_step_headers, depth_header, label_header, read_called_step

Json = dict[str, Any]


_lock = threading.Lock()
_last = 0


def run_headers(run: RunAddress, options: RunOptions) -> h.Headers:
    return {**options.headers, **label_header(options.labels), **depth_header(run.invoke_count)}


def labels_text(labels: list[str]) -> str:
    return f",{','.join(labels)}," if labels else ""


def request_details(request: HttpRequest) -> Json:
    """Its body is in the history."""
    return {name: value for name, value in request._asdict().items() if name != "body"}


def call_details(call: SendCall) -> Json:
    callback = call.callback._replace(headers={**called_step_headers(call.step), **call.callback.headers})
    # This app's calls are JSON unless they say otherwise.
    headers = {h.CONTENT_TYPE: h.JSON, **call.request.headers} if call.step else call.request.headers
    return {
        **request_details(call.request),
        "headers": headers,
        "callback": write_recipient(callback)["headers"],
    }


def called_step(details: Json) -> StepAddress | None:
    return read_called_step(h.forwarded(details["callback"]))


def last_answer(run: EngineRun) -> Answer:
    """Of a failed run."""
    return Callback.parse(values.dumps(run.failure).encode()).answer


def write_recipient(recipient: Recipient | None) -> Json:
    if recipient is None:
        return {}
    headers = {**h.forwarding(recipient.headers), **store_settings(recipient.settings)}
    return {"url": recipient.url, "headers": headers}


def new_id(prefix: str = "") -> str:
    """Unique, and in the order of creation: that keeps queues fair and indexes compact."""
    global _last
    with _lock:
        _last = tick = max(_last + 1, int(clock.real() * 1e6))
    return f"{prefix}{tick:014x}{os.urandom(5).hex()}"


def first_id_at(moment: float) -> str:
    return f"{max(int(moment * 1e6), 0):014x}"
