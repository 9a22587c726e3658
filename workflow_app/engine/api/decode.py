"""Reads QStash's headers and JSON as commands. Anything malformed raises ``ValueError``."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

from django.db.models import Q, QuerySet, Value
from django.db.models.functions import StrIndex
from django.db.models.lookups import Exact

from ...exceptions import BrokerError
from ...models import EngineEntry, EngineRun
from ...protocol import headers as h
from ...protocol import values
from ...protocol.commands import (
    ForeignStart,
    HttpRequest,
    Invoker,
    Publication,
    Recipient,
    RequestSettings,
    SaveStep,
    SendCall,
    SendMessage,
    StartRun,
    Wait,
)
from ...protocol.durations import to_seconds, to_timestamp
from ...protocol.headers import Message
from ...protocol.history import STEP_CONFIG, TO_CALLBACK, read_step
from ...protocol.messages import RunAddress, StepAddress, Timing
from ...protocol.names import check_event_id, check_labels, check_method, check_run_id, check_url
from ...protocol.options import RunOptions
from ...protocol.settings import NO_SETTINGS, read_settings
from ...protocol.wire import read_depth
from ...qstash.listings import RUN_STATES
from ..listings import at_urls, contains, has_label, page

# QStash's query parameters, each with its values: any of a parameter's, and all of the parameters
Filters = Mapping[str, Sequence[str]]

MAX_ALTERNATIVES = 100

_ID_LISTS = {"workflowRunIds": "run_id__in", "dlqIds": "dlq_id__in"}
_TIMES = {"fromDate": "created_ms__gte", "toDate": "created_ms__lte", "workflowCreatedAt": "created_ms"}
_NOT_SELECTING = ("workflowUrlExactMatch", "count", "cursor")


def publication(message: Message) -> Publication:
    url, headers, body = message
    if headers.get(h.INIT) == "true":
        return start(message)
    if h.RUN_ID not in headers:
        return _plain(message)
    run, settings, timing = _run(url, headers), read_settings(headers), _timing(headers)
    if headers.get(h.CALL_TYPE) == TO_CALLBACK:
        return SendCall(run, None, _request(message), settings, _recipient(h.CALLBACK, headers), timing)
    if h.STEP_SETTINGS_FEATURE not in headers.get(h.FEATURE_SET, ""):
        settings = NO_SETTINGS
    if headers.get(h.CALL_TYPE) == STEP_CONFIG:
        return RequestSettings(run, body, settings, timing, _deduplicates(headers))
    return SaveStep(run, body, settings, timing)


def start(message: Message) -> StartRun:
    headers = message.headers
    request = _request(message)
    invoker, body = _invocation(request.body) if headers.get(h.INVOKE) == "true" else (None, request.body)
    fetches_history = "LazyFetch" in headers.get(h.FEATURE_SET, "")
    return StartRun(
        _run(request.url, headers),
        body,
        options(headers),
        invoker,
        confirms_trigger=h.TRIGGER_BY_SDK in headers,
        foreign=ForeignStart(_failure_callback(headers), fetches_history, h.UNKNOWN_SDK in headers),
    )


def wait(event_id: str, headers: h.Headers, body: bytes) -> Wait:
    fields = _object(body, "wait")
    timeout = "7d" if fields.get("timeout") in (None, "") else fields["timeout"]
    run = _run(headers.get(h.URL, ""), headers)
    return Wait(run, _step(fields), check_event_id(event_id), to_seconds(timeout))


def options(headers: h.Headers) -> RunOptions:
    labels = check_labels(h.read_list(headers.get(h.LABEL)))
    return RunOptions(read_settings(headers), h.forwarded(headers), labels, _timing(headers))


def _plain(message: Message) -> SendMessage:
    url, headers, body = message
    if h.CALLBACK in headers:
        raise ValueError("A callback is supported only for a workflow's call.")
    identity = headers.get(h.DEDUPLICATION_ID, "").encode(errors="replace")
    if _deduplicates(headers) and not identity:
        addressing = [url, headers.get(h.CONTENT_TYPE), sorted(h.forwarded(headers).items())]
        identity = values.dumps(addressing).encode() + body
    return SendMessage(_request(message), options(headers), identity, _failure_callback(headers))


def _deduplicates(headers: h.Headers) -> bool:
    return headers.get(h.CONTENT_DEDUPLICATION, "").lower() == "true"


def _run(url: str, headers: h.Headers) -> RunAddress:
    return RunAddress(check_run_id(headers.get(h.RUN_ID)), url, None, read_depth(h.forwarded(headers)))


def _timing(headers: h.Headers) -> Timing:
    delay, text = headers.get(h.DELAY), headers.get(h.NOT_BEFORE)
    try:
        not_before = to_timestamp(float(text)) if text else None
    except ValueError:
        raise ValueError(f"Not-Before must be Unix seconds, not {text!r:.80}.") from None
    return Timing(to_seconds(delay) if delay else None, not_before)


def _request(message: Message) -> HttpRequest:
    url, headers, body = message
    content_type = {h.CONTENT_TYPE: headers[h.CONTENT_TYPE]} if h.CONTENT_TYPE in headers else {}
    method, timeout = check_method(headers.get(h.METHOD, "POST")), to_seconds(headers.get(h.TIMEOUT, 0))
    sent = h.check_headers({**content_type, **h.forwarded(headers)})
    return HttpRequest(method, check_url(url), sent, body, timeout)


def _recipient(callback: str, headers: h.Headers) -> Recipient:
    own, url = h.unnested(callback, headers), check_url(headers[callback]) if callback in headers else ""
    return Recipient(url, h.check_headers(h.forwarded(own)), read_settings(own))


def _failure_callback(headers: h.Headers) -> Recipient | None:
    recipient = _recipient(h.FAILURE_CALLBACK, headers)
    return recipient if recipient.url else None


def _invocation(body: bytes) -> tuple[Invoker, bytes]:
    fields = _object(body, "invocation")
    payload, created_ms = fields.get("body") or "", fields.get("workflowRunCreatedAt")
    if not isinstance(payload, str):
        raise ValueError("An invocation's body must be text.")
    run_id, url = check_run_id(fields.get("workflowRunId")), str(fields.get("workflowUrl") or "")
    parent = RunAddress(run_id, url, created_ms if isinstance(created_ms, int) else None)
    return Invoker(parent, _step(fields)), payload.encode(errors="backslashreplace")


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


# QStash's filters on runs, as a query. One that is unknown or empty is refused, since ignoring it
# would widen what is canceled or deleted.


def matching(filters: Filters, *, by_prefix: bool = False) -> QuerySet[EngineRun]:
    runs = EngineRun.objects.filter(is_plain=False)
    for name, lookup in _ID_LISTS.items():
        if name in filters:  # a list of ids overrides the filters
            return runs.filter(**{lookup: read_values(filters, name)})
    by_prefix = by_prefix and "true" not in filters.get("workflowUrlExactMatch", [])
    return runs.filter(
        *(_condition(filters, name, by_prefix) for name in filters if name not in _NOT_SELECTING)
    )


def read_page(runs: QuerySet[EngineRun], filters: Filters, default_size: int) -> tuple[list[EngineRun], str]:
    cursor = min(read_values(filters, "cursor"), default="")
    return page(runs, read_number(filters, "count") or default_size, cursor)


def read_values(filters: Filters, name: str) -> list[str]:
    """A parameter may be repeated, or hold a comma list."""
    return list(dict.fromkeys(item for text in filters.get(name, []) for item in h.read_list(text)))


def read_number(filters: Filters, name: str) -> int | None:
    for text in read_values(filters, name):
        if (number := h.read_count(text)) is None:
            raise BrokerError(f"{name} must be a whole number, not {text!r:.80}.", 400)
        return number
    return None


def _condition(filters: Filters, name: str, by_prefix: bool) -> Q:
    # A URL may hold commas.
    is_url = name in ("workflowUrl", "url")
    given = [url for url in filters[name] if url] if is_url else read_values(filters, name)
    if not given:
        raise BrokerError(f"The filter {name!r:.80} has no value. Give it one, or leave it out.", 400)
    if name in _TIMES:
        return Q(**{_TIMES[name]: read_number(filters, name)})
    if name == "workflowRunId":
        return Q(run_id__in=given)
    if name == "state":
        return Q(state__in=[_state(state) for state in given])
    if name == "callerIp":
        raise BrokerError("The embedded engine does not support 'callerIp': it keeps no addresses.", 400)
    if not is_url and name not in _ALTERNATIVES:
        raise BrokerError(f"The embedded engine does not support the filter {name!r:.80}.", 400)
    if len(given) > MAX_ALTERNATIVES:
        raise BrokerError(f"The filter {name!r} takes up to {MAX_ALTERNATIVES} values.", 400)
    if not is_url:
        return reduce(or_, map(_ALTERNATIVES[name], given))
    if by_prefix:
        return reduce(or_, (Q(Exact(StrIndex("url", Value(url)), 1)) for url in given))
    return at_urls(given)


def _has_field(column: str, name: str, value: object, then: str = "") -> Q:
    """The column holds compact JSON."""
    return contains(column, f'"{name}":{json.dumps(value)}{then}')


def _failed_with(text: str) -> Q:
    status = read_number({"responseStatus": [text]}, "responseStatus")
    return _has_field("failure", "status", status, ",") | _has_field("failure", "status", status, "}")


def _is_run(text: str) -> Q:
    run_id, _, created = text.partition("@")
    if not run_id or (created_ms := h.read_count(created)) is None:
        raise BrokerError(f"workflowRuns takes a run's id, '@' and its creation time, not {text!r:.80}.", 400)
    return Q(run_id=run_id, created_ms=created_ms)


def _url_matches(pattern: str, text: str) -> Q:
    return Q(url__regex=pattern.format(re.escape(text)))


# The filters that take several values, each with the condition for one
_ALTERNATIVES: dict[str, Callable[[str], Q]] = {
    "label": has_label,
    "flowControlKey": lambda key: _has_field("settings", h.FLOW_CONTROL_KEY, key),
    "failureFunctionState": lambda state: _has_field("failure", "state", state),
    "responseStatus": _failed_with,
    "workflowRuns": _is_run,
    "messageId": lambda message_id: Q(id__in=EngineEntry.objects.filter(message_id=message_id).values("run")),
    "host": lambda host: _url_matches("^https?://([^/?#]*@)?{}(:[0-9]+)?([/?#]|$)", host),
    "path": lambda path: _url_matches("^https?://[^/?#]+{}([?#]|$)", path),
}


def _state(name: str) -> str:
    if name not in RUN_STATES:
        raise BrokerError(f"{name!r:.80} is not a state. Choose from {', '.join(RUN_STATES)}.", 400)
    return RUN_STATES[name].value
