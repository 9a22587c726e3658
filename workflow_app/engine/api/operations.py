"""The operations of QStash's API that workflows use, behind its token, and the URLs of webhooks.

Each reads its request with ``decode``, asks the engine, and replies in QStash's JSON.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse
from django.utils.crypto import constant_time_compare

from ... import client
from ...client.lineage import note_discarded
from ...codecs import chain, encryption
from ...conf import conf
from ...exceptions import BrokerError
from ...execution.broker import Feature, Published
from ...execution.listings import FlowKey, Json, write_waiter
from ...host import targets
from ...host.machine_views import machine_view
from ...models import EngineEntry, EngineMessage, EngineRun
from ...protocol import headers as h
from ...protocol import values
from ...protocol.answers import QUOTA_EXCEEDED
from ...protocol.commands import EndRun, Notify, PinLimits, Publication, StartRun
from ...protocol.history import StepEntry, to_base64, write_entries
from ...protocol.messages import step_fields
from ...protocol.names import check_event_id, check_token, full_run_id
from ...protocol.reports import RunState
from ...protocol.retries import DEFAULT_RETRIES
from ...protocol.wire import titled_headers
from ...qstash.listings import STATE_NAMES
from .. import listings
from ..broker import Engine, cancel_live, retry_failed
from ..listings import MAX_PAGE, StoredRun, StoredStep, text, with_first_entries
from ..runs import events
from . import decode
from .decode import matching, read_content, read_filters, read_headers, read_query, read_values

logger = logging.getLogger("workflow_app")

MAX_ADDRESS_LENGTH = 64 * 1024


def resource(**operations: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    """A view that gives each method to its operation, once the sender has shown the token."""

    @machine_view
    def view(request: HttpRequest, **arguments: str) -> HttpResponse:
        try:
            _check(request)
            if request.method not in operations:
                raise BrokerError(
                    f"{request.method} {request.path:.200} is unsupported: "
                    "the embedded engine has only the part of QStash's API that workflows use.",
                    404,
                )
            return operations[request.method](request, **arguments)
        except BrokerError as error:
            return reply({"error": str(error)}, error.status or 400)
        except ValueError as error:
            return reply({"error": str(error)}, 400)
        except (InterfaceError, OperationalError):
            logger.exception("The engine's API cannot use its database.")
            return reply({"error": "The engine's database is not available. Try again."}, 503)

    return view


def _check(request: HttpRequest) -> None:
    if not conf.API_TOKEN:
        raise BrokerError("The engine's API is off. Set WORKFLOW['API_TOKEN'] to turn it on.", 404)
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        token = read_query(request).get(decode.TOKEN_PARAMETER, [""])[0]
    if not constant_time_compare(token.strip(), conf.API_TOKEN):
        raise BrokerError("The token is missing or wrong. Send 'Authorization: Bearer <API_TOKEN>'.", 401)
    if len(request.path) + len(request.META.get("QUERY_STRING", "")) > MAX_ADDRESS_LENGTH:
        raise BrokerError(f"The URL is longer than {MAX_ADDRESS_LENGTH:,} characters.", 414)
    if decode.CONTROL_CHARACTER.search(request.path):
        raise ValueError("The URL's path holds a control character.")


def reply(value: Any, status: int = 200) -> HttpResponse:
    return HttpResponse(values.dumps(value), status=status, content_type=h.JSON)


def publish(request: HttpRequest, url: str | None = None) -> HttpResponse:
    """A batch is all or nothing: the official SDKs would not notice an item that failed alone."""
    commands = [_sealed(decode.publication(message)) for message in decode.read_messages(request, url)]
    items = list(map(_describe, Engine().publish(commands)))
    return reply(items[0], 202 if "deduplicated" in items[0] else 200) if url else reply(items)


def trigger(request: HttpRequest, url: str | None = None) -> HttpResponse:
    starts = list(map(decode.trigger, decode.read_messages(request, url)))
    published = Engine().publish(list(map(_sealed, starts)))
    run_ids = [start.run.run_id for start in starts]
    created = listings.creation_times(run_ids)
    items = [
        {"workflowRunId": run_id, "workflowCreatedAt": created.get(run_id), **_describe(each)}
        for run_id, each in zip(run_ids, published, strict=True)
    ]
    return reply(items[0]) if url else reply(items, 201)


def _describe(published: Published) -> Json:
    return {"messageId": published.message_id, **({"deduplicated": True} if published.deduplicated else {})}


def _sealed(command: Publication) -> Publication:
    """Encrypt the start of one of this project's own workflows. Another service could not read it."""
    if isinstance(command, StartRun) and Feature.WORKERS.is_active and targets.local_path(command.run.url):
        headers = command.options.headers
        own = {name: value for name, value in h.users_own(headers).items() if not encryption.is_sealed(value)}
        options = replace(command.options, headers={**headers, **encryption.seal_headers(own)})
        return replace(command, body=chain.admit(command.body, "payload"), options=options)
    return command


def history(request: HttpRequest, run_id: str) -> HttpResponse:
    if (entries := Engine().history(run_id)) is None:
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
    limit = None if "workflowRunIds" in filters else decode.read_count(filters) or MAX_PAGE
    return reply({"cancelled": cancel_live(runs, limit)})


def logs(request: HttpRequest) -> HttpResponse:
    filters = read_filters(request, "groupBy", "trimBody")
    runs, cursor = _page(filters, listings.LOG_PAGE)
    return reply({"runs": list(map(_write_log, listings.load(runs))), "cursor": cursor})


def _page(filters: decode.Filters, default_size: int, **lookups: bool) -> tuple[list[EngineRun], str]:
    runs, cursor = matching(filters).filter(**lookups), min(read_values(filters, "cursor"), default="")
    return listings.page(runs, decode.read_count(filters) or default_size, cursor)


def _not_live(run_id: str) -> BrokerError:
    return BrokerError(f"Run {run_id:.200} is not live: it has ended, or was never started.", 404)


def wait(request: HttpRequest, event_id: str) -> HttpResponse:
    Engine().wait(decode.wait(event_id, read_headers(request.headers), read_content(request)))
    return reply({})


def notify(request: HttpRequest, event_id: str, run_id: str | None = None) -> HttpResponse:
    whom = None if run_id is None else full_run_id(run_id)
    woken = Engine().notify(Notify(check_event_id(event_id), _sealed_event(read_content(request)), whom))
    return reply(list(woken.replies), 201)


def _sealed_event(data: bytes) -> bytes:
    """It is not known yet which run will take the event, so it is encrypted for any."""
    return chain.admit(data, "event") if Feature.WORKERS.is_active else data


def waiters(request: HttpRequest, event_id: str) -> HttpResponse:
    return reply(list(map(write_waiter, Engine().waiters(check_event_id(event_id)))))


@machine_view
def webhook(request: HttpRequest, owner: str, run_id: str, event_id: str) -> HttpResponse:
    if run_id != values.printable(run_id) or not events.is_webhook(run_id, event_id):
        return reply({"error": "No live run has this webhook."}, 404)
    # The URL is on the site's own host, so a browser would hand the run its user's session.
    headers = {name: [value] for name, value in request.headers.items() if value and name != "Cookie"}
    try:
        data = {
            "method": request.method,
            "header": headers,
            # The body is put in base64 twice on its way, and must then still fit in a message.
            "body": to_base64(read_content(request, conf.MAX_MESSAGE_SIZE // 2, status=413)),
            "proto": request.scheme,
            "host": request.headers.get("host", ""),
            "url": request.get_full_path(),
        }
        Engine().notify(Notify(event_id, _sealed_event(values.dumps(data).encode()), run_id))
    except BrokerError as error:
        return reply({"error": str(error)}, 429 if error.status == QUOTA_EXCEEDED else error.status or 400)
    return reply({})


def list_failed(request: HttpRequest, dlq_id: str | None = None) -> HttpResponse:
    runs, cursor = _failed(request, dlq_id)
    items = [_write_failed(*each) for each in with_first_entries(runs)]
    return reply(items[0] if dlq_id else {"messages": items, "cursor": cursor})


def discard(request: HttpRequest, dlq_id: str | None = None) -> HttpResponse:
    runs, cursor = _failed(request, dlq_id)
    count = Engine().discard([run.dlq_id or "" for run in runs])
    for run in runs:
        note_discarded(run.address)
    return reply({"deleted": count} if dlq_id else {"deleted": count, "cursor": cursor})


def retry(request: HttpRequest, action: str, dlq_id: str | None = None) -> HttpResponse:
    runs, cursor = _failed(request, dlq_id, every_id=True)
    items: list[Json] = []
    for failed in runs:
        overrides = decode.options(read_headers(request.headers))
        run = retry_failed(failed.dlq_id or "", overrides, restart=action == "restart")
        items.append({"workflowRunId": run.run_id, "workflowCreatedAt": run.created_ms})
    return reply(items[0] if dlq_id else {"workflowRuns": items, "cursor": cursor})


def _failed(request: HttpRequest, dlq_id: str | None, every_id: bool = False) -> tuple[list[EngineRun], str]:
    """The runs that the path or the query names, in that order, or else a page of those that match."""
    filters = {} if dlq_id else read_filters(request, "source")
    if not dlq_id and "dlqIds" not in filters:
        return _page(filters, MAX_PAGE, dlq_id__isnull=False)
    dlq_ids = [dlq_id] if dlq_id else read_values(filters, "dlqIds")
    if len(dlq_ids) > MAX_PAGE:
        raise ValueError(f"A request takes up to {MAX_PAGE} dlqIds, not {len(dlq_ids):,}.")
    found = {run.dlq_id: run for run in EngineRun.objects.filter(is_plain=False, dlq_id__in=dlq_ids)}
    if (dlq_id or every_id) and (unknown := [each for each in dlq_ids if each not in found]):
        message = f"No failed run has the id {unknown[0]!r:.80}. It may have been resumed or deleted."
        raise BrokerError(message, 404)
    return [found[each] for each in dlq_ids if each in found], ""


def list_keys(request: HttpRequest) -> HttpResponse:
    return reply(list(map(_write_flow_key, Engine().flow_keys(read_filters(request).get("search", [""])[0]))))


def show_key(request: HttpRequest, key: str) -> HttpResponse:
    for found in listings.flow_keys(key=key):
        return reply(_write_flow_key(found))
    raise BrokerError(f"No message has used the flow-control key {key!r:.200}.", 404)


def pause(request: HttpRequest, key: str, action: str) -> HttpResponse:
    Engine().pause(client.pause(key, None, None, is_paused=action == "pause"))
    return reply({})


def pin(request: HttpRequest, key: str) -> HttpResponse:
    given = (request.GET.get(name) for name in ("parallelism", "rate", "period"))
    Engine().pin(client.pin(key, *(None if each is None else int(each) for each in given)))
    return reply({})


def unpin(request: HttpRequest, key: str) -> HttpResponse:
    if [request.GET.get(name) for name in ("parallelism", "rate")] != ["true", "true"]:
        raise ValueError("The engine unpins both limits at once. Give parallelism=true&rate=true.")
    Engine().pin(PinLimits(check_token(key, "flow-control key")))
    return reply({})


def _write_log(stored: StoredRun) -> Json:
    run, parent = stored.run, stored.parent
    item = {
        **_identify(run),
        "workflowState": STATE_NAMES[RunState(run.state)],
        "workflowRunCreatedAt": run.created_ms,
    }
    if run.ended_at is not None:
        item["workflowRunCompletedAt"] = int(run.ended_at * 1000)
    if run.result:
        item["workflowRunResponse"] = run.result
    if parent:
        item["invoker"] = {
            "workflowRunId": parent.run_id,
            "workflowUrl": parent.url,
            "workflowRunCreatedAt": parent.created_ms,
        }
    if failure := run.failure:
        item["failureFunction"] = {
            **failure.get("callback", {}),
            "url": run.failure_callback.get("url", ""),
            "failStatus": failure["status"],
            "failHeaders": failure["header"],
            "failResponse": text(failure["body"]),
        }
    return {**item, "steps": _step_groups(stored)}


def _write_failed(run: EngineRun, first: EngineEntry) -> Json:
    retries = run.settings.retries
    return {
        **_identify(run),
        "messageId": first.message_id,
        "workflowCreatedAt": run.created_ms,
        "createdAt": run.created_ms,
        "url": run.url,
        "method": "POST",
        "header": titled_headers({h.SDK_VERSION: h.PROTOCOL_VERSION, **run.headers}),
        "body": text(first.body),
        "maxRetries": DEFAULT_RETRIES if retries is None else retries,
        "responseStatus": run.failure["status"],
        "responseHeader": run.failure["header"],
        "responseBody": text(run.failure["body"]),
        "failureCallback": run.failure_callback.get("url", ""),
        "failureCallbackInfo": run.failure.get("callback", {}),
    }


def _write_flow_key(key: FlowKey) -> Json:
    return {
        "flowControlKey": key.key,
        "waitListSize": key.backlog,
        "parallelismMax": key.parallelism,
        "parallelismCount": key.running,
        "rateMax": key.rate,
        "rateCount": key.started_in_period,
        "ratePeriod": key.period,
        "ratePeriodStart": key.period_start,
        "isPaused": key.is_paused,
        "isPinnedParallelism": "parallelism" in key.pinned,
        "isPinnedRate": "rate" in key.pinned,
    }


def _identify(run: EngineRun) -> Json:
    labels = h.read_list(run.labels)
    limits = next(iter(run.settings.flow_controls), None)
    return {
        "workflowRunId": run.run_id,
        "workflowUrl": run.url,
        **({"labels": labels, "label": labels[0]} if labels else {}),
        **({"flowControlKey": limits.key} if limits else {}),
        **({"dlqId": run.dlq_id} if run.dlq_id else {}),
    }


def _step_groups(stored: StoredRun) -> list[Json]:
    first = stored.entries[0]
    start = StoredStep(StepEntry(0, "init", "Initial", 1, text(first.body)), True, first)
    groups: list[Json] = []
    group_end = -1
    for step in (start, *stored.steps()):
        number, size = step.entry.number, step.entry.group_size
        if number > group_end:
            groups.append({"type": "parallel" if size > 1 else "sequential", "steps": []})
            group_end = number + size - 1
        groups[-1]["steps"].append(_write_step(step))
    if deliveries := stored.deliveries():
        groups.append({"type": "next", "steps": [_write_next(each, stored.entries) for each in deliveries]})
    return groups


def _write_step(step: StoredStep) -> Json:
    entry, is_done, row = step
    if isinstance(row, EngineMessage):
        item = {
            **row.details,
            "waitEventId": row.event_id,
            "waitTimeoutDeadline": int(row.due),
            "messageId": row.id,
        }
    else:
        fields = step_fields(entry.number, entry.name, entry.kind, entry.group_size)
        item = {**fields, "callType": row.call_type, "messageId": row.message_id}
    item.update(state="STEP_SUCCESS" if is_done else "STEP_PROGRESS", createdAt=int(row.created_at * 1000))
    if entry.out is not None:
        item["out"] = entry.out
    if entry.timed_out:
        item["waitTimeout"] = True
    return item


def _write_next(message: EngineMessage, rows: Sequence[EngineEntry]) -> Json:
    after_error = "STEP_FAILED" if message.state == EngineMessage.State.PARKED else "STEP_RETRY"
    state = after_error if message.errors else "STEP_PROGRESS"
    message_id = rows[min(message.position, len(rows) - 1)].message_id
    return {"messageId": message_id, "state": state, "retries": message.retried, "errors": message.errors}
