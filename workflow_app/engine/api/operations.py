"""The operations of QStash's API that workflows use, and the URLs of webhooks."""

from typing import Any

from django.http import HttpRequest, HttpResponse

from ... import client
from ...client.lineage import note_discarded
from ...conf import conf
from ...exceptions import BrokerError
from ...execution.broker import Published
from ...execution.listings import Json, write_notified, write_waiter
from ...host.machine_views import machine_view
from ...models import EngineRun
from ...protocol import headers as h
from ...protocol import values
from ...protocol.commands import EndRun, Notify, PinLimits, StartRun
from ...protocol.headers import Message
from ...protocol.history import to_base64, write_entries
from ...protocol.names import check_event_id, check_token, full_run_id, new_run_id
from .. import listings
from ..broker import Engine, cancel_live, retry_failed
from ..listings import MAX_PAGE, with_first_entries
from ..runs import events, sealing
from ..runs.sealing import admit_event, admit_start
from . import decode
from .decode import matching, read_number, read_page, read_values
from .replies import write_failed, write_flow_key, write_log
from .views import (
    message_headers,
    read_content,
    read_destination,
    read_filters,
    read_headers,
    read_query,
    refusal,
    reply,
)

MAX_BATCH_LENGTH = 1000


def publish(request: HttpRequest, url: str) -> HttpResponse:
    [published] = Engine().publish([admit_start(decode.publication(_read_message(request, url)))])
    return reply(_describe(published), 202 if published.deduplicated else 200)


def publish_batch(request: HttpRequest) -> HttpResponse:
    """All or nothing: the official SDKs would not notice an item that failed alone."""
    commands = [admit_start(decode.publication(message)) for message in _read_batch(request)]
    return reply([_describe(published) for published in Engine().publish(commands)])


def trigger(request: HttpRequest, url: str) -> HttpResponse:
    return reply(_start([_read_message(request, url)])[0])


def trigger_batch(request: HttpRequest) -> HttpResponse:
    return reply(_start(_read_batch(request)), 201)


def _describe(published: Published) -> Json:
    return {"messageId": published.message_id, **({"deduplicated": True} if published.deduplicated else {})}


def _start(messages: list[Message]) -> list[Json]:
    starts = [admit_start(_as_start(message)) for message in messages]
    published = Engine().publish(starts)
    run_ids = [start.run.run_id for start in starts]
    created = listings.creation_times(run_ids)
    return [
        {"workflowRunId": run_id, "workflowCreatedAt": created.get(run_id), **_describe(each)}
        for run_id, each in zip(run_ids, published, strict=True)
    ]


def _as_start(message: Message) -> StartRun:
    """Add the protocol's headers, which the sender of a trigger need not know."""
    url, given, body = message
    run_id = full_run_id(given[h.RUN_ID]) if h.RUN_ID in given else new_run_id()
    added = {h.RUN_ID: run_id, h.FEATURE_SET: h.FEATURES, h.UNKNOWN_SDK: "true"}
    return decode.start(Message(url, {h.FAILURE_CALLBACK: url, **given, **added}, body))


def _read_message(request: HttpRequest, url: str) -> Message:
    return Message(read_destination(request, url), read_headers(request), read_content(request))


def _read_batch(request: HttpRequest) -> list[Message]:
    # Room for a run's worth of messages, or for one whose every character needs an escape
    body = read_content(request, conf.MAX_HISTORY_SIZE + 2 * conf.MAX_MESSAGE_SIZE)
    try:
        items = values.loads(body)
    except ValueError as error:
        raise ValueError(f"The batch is not JSON: {error}.") from None
    if not isinstance(items, list) or not 0 < len(items) <= MAX_BATCH_LENGTH:
        raise ValueError(f"A batch must be a JSON list of 1 to {MAX_BATCH_LENGTH:,} messages.")
    return [_read_item(number, item) for number, item in enumerate(items, 1)]


def _read_item(number: int, item: Any) -> Message:
    fields = item if isinstance(item, dict) else {}
    destination, headers, body = (fields.get(name) for name in ("destination", "headers", "body"))
    if not (
        isinstance(destination, str) and isinstance(headers, dict | None) and isinstance(body, str | None)
    ):
        raise ValueError(
            f"Message {number} of the batch must be an object with a destination, "
            "and optionally headers (an object) and a body (text)."
        )
    if fields.get("queue"):
        raise ValueError(f"Message {number} of the batch names a queue. Queues are unsupported.")
    return Message(
        destination, message_headers(headers or {}), (body or "").encode(errors="backslashreplace")
    )


def history(request: HttpRequest, run_id: str) -> HttpResponse:
    entries = Engine().history(run_id)
    if entries is None:
        raise _not_live(run_id)
    return reply(write_entries(entries))


def end(request: HttpRequest, run_id: str) -> HttpResponse:
    cancel = read_query(request).get("cancel", ["true"])
    if cancel not in (["true"], ["false"]):
        raise ValueError("cancel must be 'true', or 'false' to finish the run with the body as its result.")
    if not Engine().finish(EndRun(run_id, read_content(request), cancel == ["true"])):
        raise _not_live(run_id)
    return reply({})


def cancel(request: HttpRequest) -> HttpResponse:
    filters = read_filters(request)
    runs = matching(filters, by_prefix=True)
    limit = None if "workflowRunIds" in filters else read_number(filters, "count") or listings.MAX_PAGE
    return reply({"cancelled": cancel_live(runs, limit)})


def logs(request: HttpRequest) -> HttpResponse:
    filters = read_filters(request, "groupBy", "trimBody")
    runs, cursor = read_page(matching(filters), filters, listings.LOG_PAGE)
    return reply({"runs": list(map(write_log, listings.load(runs))), "cursor": cursor})


def _not_live(run_id: str) -> BrokerError:
    return BrokerError(f"Run {run_id:.200} is not live: it has ended, or was never started.", 404)


def wait(request: HttpRequest, event_id: str) -> HttpResponse:
    Engine().wait(decode.wait(event_id, read_headers(request), read_content(request)))
    return reply({})


def notify(request: HttpRequest, event_id: str, run_id: str | None = None) -> HttpResponse:
    whom = None if run_id is None else full_run_id(run_id)
    replies = Engine().notify(Notify(check_event_id(event_id), admit_event(read_content(request)), whom))
    return reply(list(map(write_notified, replies)), 201)


def waiters(request: HttpRequest, event_id: str) -> HttpResponse:
    return reply(list(map(write_waiter, Engine().waiters(check_event_id(event_id)))))


@machine_view
def webhook(request: HttpRequest, owner: str, run_id: str, event_id: str) -> HttpResponse:
    if run_id != values.printable(run_id) or not events.is_webhook(run_id, event_id):
        return refusal(BrokerError("No live run has this webhook.", 404))
    try:
        # The body is put in base64 twice on its way, and must then still fit in a message.
        body = read_content(request, conf.MAX_MESSAGE_SIZE // 2, status=413)
    except BrokerError as error:
        return refusal(error)
    data = {
        "method": request.method,
        # The URL is on the site's own host, so a browser would hand the run its user's session.
        "header": {name: [value] for name, value in request.headers.items() if value and name != "Cookie"},
        "body": to_base64(body),
        "proto": request.scheme,
        "host": request.headers.get("host", ""),
        "url": request.get_full_path(),
    }
    try:
        Engine().notify(Notify(event_id, sealing.admit_event(values.dumps(data).encode()), run_id))
    except BrokerError as error:
        return refusal(BrokerError(str(error), 429))
    return reply({})


def list_failed(request: HttpRequest) -> HttpResponse:
    runs, cursor = _selected(request)
    return reply({"messages": [write_failed(*each) for each in with_first_entries(runs)], "cursor": cursor})


def show_failed(request: HttpRequest, dlq_id: str) -> HttpResponse:
    return reply(write_failed(*with_first_entries([_find(dlq_id)])[0]))


def discard(request: HttpRequest, dlq_id: str) -> HttpResponse:
    return reply({"deleted": _discard([_find(dlq_id)])})


def discard_many(request: HttpRequest) -> HttpResponse:
    runs, cursor = _selected(request)
    return reply({"deleted": _discard(runs), "cursor": cursor})


def retry(request: HttpRequest, action: str, dlq_id: str) -> HttpResponse:
    return reply(_retry(request, action, _find(dlq_id)))


def retry_many(request: HttpRequest, action: str) -> HttpResponse:
    runs, cursor = _selected(request, every_id=True)
    return reply({"workflowRuns": [_retry(request, action, run) for run in runs], "cursor": cursor})


def _discard(runs: list[EngineRun]) -> int:
    count = Engine().discard([run.dlq_id or "" for run in runs])
    for run in runs:
        note_discarded(run.address)
    return count


def _retry(request: HttpRequest, action: str, failed: EngineRun) -> Json:
    overrides = decode.options(read_headers(request))
    run = retry_failed(failed.dlq_id or "", overrides, restart=action == "restart")
    return {"workflowRunId": run.run_id, "workflowCreatedAt": run.created_ms}


def _selected(request: HttpRequest, *, every_id: bool = False) -> tuple[list[EngineRun], str]:
    """The runs that the request names, in its order, or else a page of those that its filters match."""
    filters = read_filters(request, "source")
    if "dlqIds" not in filters:
        return read_page(matching(filters).filter(dlq_id__isnull=False), filters, MAX_PAGE)
    dlq_ids = read_values(filters, "dlqIds")
    if len(dlq_ids) > MAX_PAGE:
        raise ValueError(f"A request takes up to {MAX_PAGE} dlqIds, not {len(dlq_ids):,}.")
    found = {run.dlq_id: run for run in matching({"dlqIds": dlq_ids})}
    if every_id and (unknown := [dlq_id for dlq_id in dlq_ids if dlq_id not in found]):
        raise _unknown(unknown[0])
    return [found[dlq_id] for dlq_id in dlq_ids if dlq_id in found], ""


def _find(dlq_id: str) -> EngineRun:
    for run in EngineRun.objects.filter(is_plain=False, dlq_id=dlq_id):
        return run
    raise _unknown(dlq_id)


def _unknown(dlq_id: str) -> BrokerError:
    return BrokerError(f"No failed run has the id {dlq_id!r:.80}. It may have been resumed or deleted.", 404)


def list_keys(request: HttpRequest) -> HttpResponse:
    return reply(list(map(write_flow_key, Engine().flow_keys(read_filters(request).get("search", [""])[0]))))


def show_key(request: HttpRequest, key: str) -> HttpResponse:
    for found in listings.flow_keys(key=key):
        return reply(write_flow_key(found))
    raise BrokerError(f"No message has used the flow-control key {key!r:.200}.", 404)


def pause(request: HttpRequest, key: str, action: str) -> HttpResponse:
    Engine().pause(client.pause(key, None, None, is_paused=action == "pause"))
    return reply({})


def pin(request: HttpRequest, key: str) -> HttpResponse:
    given = (request.GET.get(name) for name in ("parallelism", "rate", "period"))
    Engine().pin(client.pin(key, *(None if text is None else int(text) for text in given)))
    return reply({})


def unpin(request: HttpRequest, key: str) -> HttpResponse:
    if [request.GET.get(name) for name in ("parallelism", "rate")] != ["true", "true"]:
        raise ValueError("The engine unpins both limits at once. Give parallelism=true&rate=true.")
    Engine().pin(PinLimits(check_token(key, "flow-control key")))
    return reply({})
