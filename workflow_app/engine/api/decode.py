"""Reads a request in QStash's format: its messages as commands, and its filters as a query.

Anything malformed raises ``ValueError``.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any
from urllib.parse import parse_qs, quote, unquote

from django.db.models import Q, QuerySet, Value
from django.db.models.functions import StrIndex
from django.db.models.lookups import Exact
from django.http import HttpRequest, UnreadablePostError
from django.utils.encoding import iri_to_uri

from ...conf import conf
from ...exceptions import BrokerError
from ...host.machine_views import read_body
from ...models import EngineEntry, EngineRun
from ...protocol import commands, names, values
from ...protocol import headers as h
from ...protocol.answers import QUOTA_EXCEEDED
from ...protocol.durations import to_seconds, to_timestamp
from ...protocol.headers import Message
from ...protocol.history import STEP_CONFIG, TO_CALLBACK, read_step
from ...protocol.messages import RunAddress, StepAddress, Timing
from ...protocol.options import RunOptions
from ...protocol.settings import NO_SETTINGS, read_settings
from ...protocol.wire import read_depth
from ...qstash.listings import RUN_STATES
from ..listings import at_urls, contains, has_label

# QStash's query parameters, each with its values: any of a parameter's, and all of the parameters
Filters = Mapping[str, Sequence[str]]

TOKEN_PARAMETER = "qstash_token"
MAX_BATCH_LENGTH = 1000
MAX_ALTERNATIVES = 100

_ID_LISTS = {"workflowRunIds": "run_id__in", "dlqIds": "dlq_id__in"}
_SINGLE_FILTERS = ("workflowRunId", "workflowCreatedAt", "fromDate", "toDate")
_NOT_SELECTING = ("workflowUrlExactMatch", "count", "cursor")
# Ids and filters go on to the database, which may not be able to hold these.
CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f]")


def read_content(request: HttpRequest, limit: int | None = None, status: int = QUOTA_EXCEEDED) -> bytes:
    """The whole body. One above ``limit``, by default that of a message, is refused with ``status``."""
    limit = conf.MAX_MESSAGE_SIZE if limit is None else limit
    try:
        body = read_body(request, limit)
    except UnreadablePostError:
        raise BrokerError("The body was cut off.", 400) from None
    if body is None:
        raise BrokerError(f"The body is above the limit of {limit:,} bytes (see MAX_MESSAGE_SIZE).", status)
    if len(body) < (h.read_count(request.headers.get("content-length")) or 0):
        raise BrokerError("The body was cut off.", 400)
    # Under WSGI, Django reads a chunked body as an empty one.
    if not body and "chunked" in request.headers.get("transfer-encoding", "").lower():
        raise BrokerError("A chunked body cannot be read. Send it with a Content-Length.", 411)
    return body


def read_headers(given: Mapping[str, str]) -> h.Headers:
    """The headers that configure a message. The token is not among them."""
    return h.check_headers(
        {name: value for name, value in given.items() if name.lower().startswith((h.PREFIX, h.CONTENT_TYPE))}
    )


def read_query(request: HttpRequest) -> dict[str, list[str]]:
    # request.GET would raise Django's own error past DATA_UPLOAD_MAX_NUMBER_FIELDS.
    return parse_qs(request.META.get("QUERY_STRING", ""), keep_blank_values=True)


def read_messages(request: HttpRequest, url: str | None) -> list[Message]:
    """The one message for the URL that ends the path or, without a URL, those of a batch."""
    if url:
        return [Message(_destination(request, url), read_headers(request.headers), read_content(request))]
    # Room for a run's worth of messages, or for one whose every character needs an escape
    body = read_content(request, conf.MAX_HISTORY_SIZE + 2 * conf.MAX_MESSAGE_SIZE)
    try:
        items = values.loads(body)
    except ValueError as error:
        raise ValueError(f"The batch is not JSON: {error}.") from None
    if not isinstance(items, list) or not 0 < len(items) <= MAX_BATCH_LENGTH:
        raise ValueError(f"A batch must be a JSON list of 1 to {MAX_BATCH_LENGTH:,} messages.")
    return [_batch_item(number, item) for number, item in enumerate(items, 1)]


def _batch_item(number: int, item: Any) -> Message:
    fields = item if isinstance(item, dict) else {}
    url, headers, body = (fields.get(name) for name in ("destination", "headers", "body"))
    if not (isinstance(url, str) and isinstance(headers, dict | None) and isinstance(body, str | None)):
        raise ValueError(
            f"Message {number} of the batch must be an object with a destination, "
            "and optionally headers (an object) and a body (text)."
        )
    if fields.get("queue"):
        raise ValueError(f"Message {number} of the batch names a queue. Queues are unsupported.")
    return Message(url, read_headers(headers or {}), (body or "").encode(errors="backslashreplace"))


def _destination(request: HttpRequest, url: str) -> str:
    """The URL with the request's query, spelled as the sender spelled it."""
    # Django decodes the path, so that %2F looks like a slash. Most servers keep the original too.
    raw = re.search("/(https?:/[^?]*)", request.META.get("RAW_URI") or request.META.get("REQUEST_URI") or "")
    url = iri_to_uri(raw[1]) if raw and unquote(raw[1]) == url else quote(url, safe="/:@!$&'()*+,;=[]")
    parts = request.META.get("QUERY_STRING", "").split("&")
    query = iri_to_uri("&".join(part for part in parts if part.partition("=")[0] != TOKEN_PARAMETER))
    # A proxy may have merged the slashes after the scheme.
    return re.sub("^(https?:)/(?!/)", r"\1//", url) + (f"?{query}" if query else "")


def publication(message: Message) -> commands.Publication:
    url, headers, body = message
    if headers.get(h.INIT) == "true":
        return _start(message)
    if h.RUN_ID not in headers:
        return _plain(message)
    run, settings, timing = _run(url, headers), read_settings(headers), _timing(headers)
    if headers.get(h.CALL_TYPE) == TO_CALLBACK:
        callback = _recipient(h.CALLBACK, headers)
        return commands.SendCall(run, None, _request(message), settings, callback, timing)
    if h.STEP_SETTINGS_FEATURE not in headers.get(h.FEATURE_SET, ""):
        settings = NO_SETTINGS
    if headers.get(h.CALL_TYPE) == STEP_CONFIG:
        return commands.RequestSettings(run, body, settings, timing, _deduplicates(headers))
    return commands.SaveStep(run, body, settings, timing)


def trigger(message: Message) -> commands.StartRun:
    """Add the protocol's headers, which the sender of a trigger need not know."""
    url, given, body = message
    run_id = names.full_run_id(given[h.RUN_ID]) if h.RUN_ID in given else names.new_run_id()
    added = {h.RUN_ID: run_id, h.FEATURE_SET: h.FEATURES, h.UNKNOWN_SDK: "true"}
    return _start(Message(url, {h.FAILURE_CALLBACK: url, **given, **added}, body))


def _start(message: Message) -> commands.StartRun:
    headers, request = message.headers, _request(message)
    invoker, body = _invocation(request.body) if headers.get(h.INVOKE) == "true" else (None, request.body)
    run, fetches_history = _run(request.url, headers), "LazyFetch" in headers.get(h.FEATURE_SET, "")
    return commands.StartRun(
        run,
        body,
        options(headers),
        invoker,
        confirms_trigger=h.TRIGGER_BY_SDK in headers,
        foreign=commands.ForeignStart(_failure_callback(headers), fetches_history, h.UNKNOWN_SDK in headers),
    )


def wait(event_id: str, headers: h.Headers, body: bytes) -> commands.Wait:
    fields = _object(body, "wait")
    timeout = "7d" if fields.get("timeout") in (None, "") else fields["timeout"]
    run = _run(headers.get(h.URL, ""), headers)
    return commands.Wait(run, _step(fields), names.check_event_id(event_id), to_seconds(timeout))


def options(headers: h.Headers) -> RunOptions:
    labels = names.check_labels(h.read_list(headers.get(h.LABEL)))
    return RunOptions(read_settings(headers), h.forwarded(headers), labels, _timing(headers))


def _plain(message: Message) -> commands.SendMessage:
    url, headers, body = message
    if h.CALLBACK in headers:
        raise ValueError("A callback is supported only for a workflow's call.")
    identity = headers.get(h.DEDUPLICATION_ID, "").encode(errors="replace")
    if _deduplicates(headers) and not identity:
        addressing = [url, headers.get(h.CONTENT_TYPE), sorted(h.forwarded(headers).items())]
        identity = values.dumps(addressing).encode() + body
    return commands.SendMessage(_request(message), options(headers), identity, _failure_callback(headers))


def _deduplicates(headers: h.Headers) -> bool:
    return headers.get(h.CONTENT_DEDUPLICATION, "").lower() == "true"


def _run(url: str, headers: h.Headers) -> RunAddress:
    return RunAddress(names.check_run_id(headers.get(h.RUN_ID)), url, None, read_depth(h.forwarded(headers)))


def _timing(headers: h.Headers) -> Timing:
    delay, text = headers.get(h.DELAY), headers.get(h.NOT_BEFORE)
    try:
        not_before = to_timestamp(float(text)) if text else None
    except ValueError:
        raise ValueError(f"Not-Before must be Unix seconds, not {text!r:.80}.") from None
    return Timing(to_seconds(delay) if delay else None, not_before)


def _request(message: Message) -> commands.HttpRequest:
    url, headers, body = message
    content_type = {h.CONTENT_TYPE: headers[h.CONTENT_TYPE]} if h.CONTENT_TYPE in headers else {}
    method, timeout = names.check_method(headers.get(h.METHOD, "POST")), to_seconds(headers.get(h.TIMEOUT, 0))
    sent = h.check_headers({**content_type, **h.forwarded(headers)})
    return commands.HttpRequest(method, names.check_url(url), sent, body, timeout)


def _recipient(callback: str, headers: h.Headers) -> commands.Recipient:
    own, url = (
        h.unnested(callback, headers),
        names.check_url(headers[callback]) if callback in headers else "",
    )
    return commands.Recipient(url, h.check_headers(h.forwarded(own)), read_settings(own))


def _failure_callback(headers: h.Headers) -> commands.Recipient | None:
    recipient = _recipient(h.FAILURE_CALLBACK, headers)
    return recipient if recipient.url else None


def _invocation(body: bytes) -> tuple[commands.Invoker, bytes]:
    fields = _object(body, "invocation")
    payload, created_ms = fields.get("body") or "", fields.get("workflowRunCreatedAt")
    if not isinstance(payload, str):
        raise ValueError("An invocation's body must be text.")
    run_id, url = names.check_run_id(fields.get("workflowRunId")), str(fields.get("workflowUrl") or "")
    parent = RunAddress(run_id, url, created_ms if isinstance(created_ms, int) else None)
    return commands.Invoker(parent, _step(fields)), payload.encode(errors="backslashreplace")


def _object(body: bytes, what: str) -> dict[str, Any]:
    fields = values.decode(body)
    if not isinstance(fields, dict):
        raise ValueError(f"The body of this {what} must be a JSON object.")
    return fields


def _step(fields: dict[str, Any]) -> StepAddress:
    step = read_step(fields.get("step"))
    if step is None or step.is_plan:
        raise ValueError("'step' must have a stepId, a stepName and a stepType.")
    return StepAddress(step.number, step.name, step.kind, step.group_size)


def read_filters(request: HttpRequest, *ignored: str) -> Filters:
    """``ignored`` names the parameters that select nothing."""
    # Without filters, a request whose ids are in its body would apply to every run.
    if read_content(request).strip() not in (b"", b"{}"):
        raise ValueError("This operation takes no body. Put the ids or filters in the URL's query.")
    if CONTROL_CHARACTER.search(unquote(request.META.get("QUERY_STRING", ""))):
        raise ValueError("The URL's query holds a control character.")
    query = read_query(request)
    for name in _SINGLE_FILTERS:
        if len(h.read_list(",".join(query.get(name, [])))) > 1:
            raise ValueError(f"{name} takes one value, as on QStash. Send a request for each.")
    return {name: given for name, given in query.items() if name not in (TOKEN_PARAMETER, *ignored)}


def read_values(filters: Filters, name: str) -> list[str]:
    """A parameter may be repeated, or hold a comma list."""
    return list(dict.fromkeys(item for text in filters.get(name, []) for item in h.read_list(text)))


def read_count(filters: Filters) -> int:
    return next((_number("count", text) for text in read_values(filters, "count")), 0)


def matching(filters: Filters, *, by_prefix: bool = False) -> QuerySet[EngineRun]:
    runs = EngineRun.objects.filter(is_plain=False)
    for name, lookup in _ID_LISTS.items():
        if name in filters:  # a list of ids overrides the filters
            return runs.filter(**{lookup: read_values(filters, name)})
    by_prefix = by_prefix and "true" not in filters.get("workflowUrlExactMatch", [])
    selecting = [name for name in filters if name not in _NOT_SELECTING]
    return runs.filter(*(_condition(filters, name, by_prefix) for name in selecting))


def _condition(filters: Filters, name: str, by_prefix: bool) -> Q:
    """An unknown or empty filter is refused, since ignoring it would widen what is canceled or deleted."""
    # A URL may hold commas.
    is_url = name in ("workflowUrl", "url")
    given = [url for url in filters[name] if url] if is_url else read_values(filters, name)
    if not given:
        raise ValueError(f"The filter {name!r:.80} has no value. Give it one, or leave it out.")
    if name == "callerIp":
        raise ValueError("The embedded engine does not support 'callerIp': it keeps no addresses.")
    if not is_url and name not in _CONDITIONS:
        raise ValueError(f"The embedded engine does not support the filter {name!r:.80}.")
    if len(given) > MAX_ALTERNATIVES:
        raise ValueError(f"The filter {name!r} takes up to {MAX_ALTERNATIVES} values.")
    if not is_url:
        return reduce(or_, map(_CONDITIONS[name], given))
    if by_prefix:
        return reduce(or_, (Q(Exact(StrIndex("url", Value(url)), 1)) for url in given))
    return at_urls(given)


def _number(name: str, text: str) -> int:
    if (number := h.read_count(text)) is None:
        raise ValueError(f"{name} must be a whole number, not {text!r:.80}.")
    return number


def _has_field(column: str, name: str, value: object, then: str = "") -> Q:
    """The column holds compact JSON."""
    return contains(column, f'"{name}":{json.dumps(value)}{then}')


def _failed_with(text: str) -> Q:
    status = _number("responseStatus", text)
    return _has_field("failure", "status", status, ",") | _has_field("failure", "status", status, "}")


def _is_run(text: str) -> Q:
    run_id, _, created = text.partition("@")
    if not run_id or (created_ms := h.read_count(created)) is None:
        raise ValueError(f"workflowRuns takes a run's id, '@' and its creation time, not {text!r:.80}.")
    return Q(run_id=run_id, created_ms=created_ms)


def _in_state(name: str) -> Q:
    if name not in RUN_STATES:
        raise ValueError(f"{name!r:.80} is not a state. Choose from {', '.join(RUN_STATES)}.")
    return Q(state=RUN_STATES[name].value)


# For each filter, the condition for one of its values
_CONDITIONS: dict[str, Callable[[str], Q]] = {
    "workflowRunId": lambda run_id: Q(run_id=run_id),
    "workflowRuns": _is_run,
    "workflowCreatedAt": lambda text: Q(created_ms=_number("workflowCreatedAt", text)),
    "fromDate": lambda text: Q(created_ms__gte=_number("fromDate", text)),
    "toDate": lambda text: Q(created_ms__lte=_number("toDate", text)),
    "state": _in_state,
    "label": has_label,
    "flowControlKey": lambda key: _has_field("settings", h.FLOW_CONTROL_KEY, key),
    "failureFunctionState": lambda state: _has_field("failure", "state", state),
    "responseStatus": _failed_with,
    "messageId": lambda message_id: Q(id__in=EngineEntry.objects.filter(message_id=message_id).values("run")),
    "host": lambda host: Q(url__regex=f"^https?://([^/?#]*@)?{re.escape(host)}(:[0-9]+)?([/?#]|$)"),
    "path": lambda path: Q(url__regex=f"^https?://[^/?#]+{re.escape(path)}([?#]|$)"),
}
