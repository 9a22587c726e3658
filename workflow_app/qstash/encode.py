"""Writes commands as QStash's headers and JSON."""

import math
from typing import Any

from ..protocol import headers as h
from ..protocol import values
from ..protocol.commands import Publication, RequestSettings, SaveStep, SendCall, StartRun, Wait
from ..protocol.durations import format_duration
from ..protocol.headers import Message
from ..protocol.history import FROM_CALLBACK, STEP, STEP_CONFIG, TO_CALLBACK
from ..protocol.messages import RunAddress, Timing, step_fields
from ..protocol.requests import Kind
from ..protocol.settings import NO_SETTINGS, StepSettings, settings_headers
from ..protocol.wire import KIND_HEADERS, called_step_headers, depth_header, label_header, titled_headers


def message(command: Publication) -> Message:
    match command:
        case StartRun():
            return _start(command)
        case SaveStep():
            return _to_run(command.run, command.body, _timing(command.timing), command.settings)
        case RequestSettings():
            headers = {h.CALL_TYPE: STEP_CONFIG, h.CONTENT_DEDUPLICATION: "true"}
            return _to_run(command.run, command.body, headers, command.settings)
        case SendCall():
            return _call(command)
    raise TypeError(f"{type(command).__name__} is a command of the engine's alone.")


def wait(command: Wait) -> Message:
    url, headers = command.run.url, {**_run_headers(command.run), h.CALL_TYPE: STEP}
    body = {
        "url": url,
        "timeout": format_duration(command.timeout),
        "timeoutUrl": url,
        "timeoutHeaders": titled_headers(headers),
        "step": step_fields(*command.step),
    }
    return Message(url, headers, values.dumps(body).encode())


def _routing(run: RunAddress, features: str = h.FEATURES) -> h.Headers:
    """The headers that tie a message to its run."""
    return {h.INIT: "false", h.RUN_ID: run.run_id, h.URL: run.url, h.FEATURE_SET: features}


def _run_headers(run: RunAddress) -> h.Headers:
    version = {h.SDK_VERSION: h.PROTOCOL_VERSION}
    forwarded = h.forwarding({**version, **depth_header(run.invoke_count)})
    return {**_routing(run), **forwarded, **version, h.CONTENT_TYPE: h.JSON}


def _to_run(run: RunAddress, body: bytes, extra: h.Headers, settings: StepSettings = NO_SETTINGS) -> Message:
    headers = {**_run_headers(run), h.METHOD: "POST", **extra}
    if own := settings_headers(settings):
        headers.update(own)
        headers[h.FEATURE_SET] += f",{h.STEP_SETTINGS_FEATURE}"
    return Message(run.url, headers, body)


def _timing(timing: Timing) -> h.Headers:
    headers = {}
    if timing.delay is not None:
        headers[h.DELAY] = format_duration(timing.delay)
    if timing.not_before is not None:
        # QStash takes whole seconds, and nothing may start early.
        headers[h.NOT_BEFORE] = str(math.ceil(timing.not_before))
    return headers


def _start(start: StartRun) -> Message:
    run, options, body = start.run, start.options, start.body
    label = label_header(options.labels)
    forwarded = h.forwarding({**options.headers, **label, **depth_header(run.invoke_count)})
    shared = {**forwarded, **settings_headers(options.settings)}
    is_failure = h.forwarding(KIND_HEADERS[Kind.FAILURE_CALLBACK])
    headers = {
        **shared,
        **label,
        **h.nested(h.FAILURE_CALLBACK, {**shared, **_routing(run), **is_failure, h.CALL_TYPE: "failureCall"}),
        h.FAILURE_CALLBACK: run.url,
        h.INIT: "true",
        h.CONTENT_TYPE: start.content_type,
        **_timing(options.timing),
    }
    if start.confirms_trigger:
        headers[h.TRIGGER_BY_SDK] = "true"
    if start.invoker:
        parent, step = start.invoker.run, start.invoker.step
        invocation: dict[str, Any] = {
            "body": body.decode(),
            "headers": titled_headers(_run_headers(parent)),
            "workflowRunId": parent.run_id,
            "workflowRunCreatedAt": parent.created_ms,
            "workflowUrl": parent.url,
            "step": step_fields(*step),
        }
        headers[h.INVOKE], body = "true", values.dumps(invocation).encode()
    return _to_run(run, body, headers)


def _call(call: SendCall) -> Message:
    run, request = call.run, call.request
    content_type = request.headers.get(h.CONTENT_TYPE, h.JSON)
    which_step = {
        **called_step_headers(call.step),
        h.STEP_CONTENT_TYPE: content_type,
        **depth_header(run.invoke_count),
    }
    headers = {
        **_routing(run, h.CALL_FEATURES),
        **h.forwarding(request.headers),
        **h.nested(h.CALLBACK, {**_routing(run), h.CALL_TYPE: FROM_CALLBACK, **h.forwarding(which_step)}),
        **settings_headers(call.settings),
        **({h.TIMEOUT: format_duration(request.timeout)} if request.timeout else {}),
        h.CALLBACK: call.callback.url,
        h.CALL_TYPE: TO_CALLBACK,
        h.CONTENT_TYPE: content_type,
        h.METHOD: request.method,
        h.SDK_VERSION: h.PROTOCOL_VERSION,
    }
    return Message(request.url, headers, request.body)
