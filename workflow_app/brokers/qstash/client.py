"""QStash, over its HTTP API."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

from django.core.exceptions import ImproperlyConfigured

from ...conf import Account
from ...exceptions import BrokerError, ProtocolError
from ...host import clock
from ...protocol import headers as h
from ...protocol import values
from ...protocol.answers import QUOTA_EXCEEDED
from ...protocol.commands import EndRun, Notify, PinLimits, Publication, SendCall, SetPaused, StartRun, Wait
from ...protocol.history import Entry, from_base64, read_entries
from ...protocol.messages import RunAddress
from ...protocol.options import RunOptions
from ...protocol.settings import settings_headers
from ...reporting import listeners
from ...reporting.reports import ALL_STEPS, RunQueued
from ..base import Broker, PartlyPublished, Published
from ..notifications import Notified, read_notified, read_waiter, woken
from ..results import FailedRun, FlowKey, Json, RunFilter, RunLog, Waiter
from . import canceled, encode, queries
from .queries import Query
from .replies import read_failed, read_flow_key, read_log
from .transport import Transport, error_text

logger = logging.getLogger("workflow_app")


# The status that an error would have as a whole request's, by its words
_ITEM_STATUSES = {"rate ?limit": 429, "quota": QUOTA_EXCEEDED, "internal|unavailable|timed out": 500}


class QStash(Broker):
    """In one region."""

    def __init__(self, account: Account) -> None:
        self._url, self._token, _ = account
        self._request = Transport(self._url, self._token).request

    def publish(self, commands: Sequence[Publication]) -> list[Published]:
        replies = self._send_messages(commands)
        if not isinstance(replies, list) or len(replies) != len(commands):
            raise _unexpected(replies, f"a list of {len(commands)}")
        published, errors, started, accepted = [], [], [], []
        for position, (command, reply) in enumerate(zip(commands, replies, strict=True)):
            if not isinstance(reply, dict) or reply.get("error"):
                errors.append(reply)
                continue
            accepted.append(position)
            published.append(Published(str(reply.get("messageId", "")), bool(reply.get("deduplicated"))))
            if isinstance(command, StartRun) and not published[-1].deduplicated:
                started.append(RunQueued.of(command, published[-1].message_id, clock.now()))
        listeners.record(started)
        if errors:
            message = f"QStash refused {len(errors)} of {len(commands)} messages: {error_text(errors[0])}"
            status = _item_status(errors[0])
            if accepted and isinstance(commands[0], StartRun):
                raise PartlyPublished(message, status, accepted)
            raise BrokerError(message, status)
        return published

    def _send_messages(self, commands: Sequence[Publication]) -> Any:
        # A start is deduplicated by its run id, and of a step's results only the first counts.
        once = any(isinstance(command, SendCall) for command in commands)
        messages = [encode.message(command) for command in commands]
        try:
            batch = [
                {"destination": to, "headers": headers, **({"body": body.decode()} if body else {})}
                for to, headers, body in messages
            ]
        except UnicodeDecodeError:  # a batch carries only text
            return [
                self._request("POST", f"publish/{to}", headers, body, once=once)
                for to, headers, body in messages
            ]
        return self._request(
            "POST", "batch", {h.CONTENT_TYPE: h.JSON}, values.dumps(batch).encode(), once=once
        )

    def wait(self, command: Wait) -> None:
        _, headers, body = encode.wait(command)
        self._request("POST", _path("wait", command.event_id), headers, body)

    def notify(self, command: Notify) -> list[Notified]:
        event_id, run_id = command.event_id, command.run_id
        path = _path("notify", run_id, event_id) if run_id else _path("notify", event_id)
        replies = list(map(read_notified, _listed(self._request("POST", path, body=command.data, once=True))))
        for waiter_id, error in woken(replies).errors.items():
            logger.warning("%s", values.printable(f"Event {event_id!r} could not wake {waiter_id}: {error}"))
        return replies

    def history(self, run_id: str) -> list[Entry] | None:
        try:
            return read_entries(self._request("GET", _path("workflows", "runs", run_id)))
        except BrokerError as error:
            if error.status == 404:
                return None
            raise

    def finish(self, command: EndRun) -> bool:
        path = f"{_path('workflows', 'runs', command.run_id)}?cancel={str(command.cancel).lower()}"
        try:
            self._request("DELETE", path, body=command.result)
        except BrokerError as error:
            if error.status == 404:
                return False
            raise
        return True

    def webhook_url(self, run_id: str, event_id: str) -> str:
        try:
            user = values.loads(from_base64(self._token + "=="))["UserID"]
        except (KeyError, ProtocolError, TypeError, ValueError):
            raise ImproperlyConfigured("A webhook's URL needs the user id that QSTASH_TOKEN lacks.") from None
        return f"{self._url}/v2/{_path('workflows', 'hooks', user, run_id, event_id)}"

    def waiters(self, event_id: str) -> list[Waiter]:
        return list(map(read_waiter, _listed(self._request("GET", _path("waiters", event_id)))))

    def cancel(self, run_ids: Sequence[str], *, force: bool = False) -> int:
        # A request without ids would apply to every run.
        return self._cancel({"workflowRunIds": run_ids}) if any(run_ids) else 0

    def cancel_workflow(self, url: str, limit: int, *, force: bool = False) -> int:
        if "," in url:
            raise ValueError(
                "QStash reads a URL with a comma as two URLs. Cancel this workflow's runs by id."
            )
        return self._cancel({"workflowUrl": url, "workflowUrlExactMatch": "true", "count": limit})

    def _cancel(self, query: Query) -> int:
        return int(self._query("DELETE", "workflows/runs", query).get("cancelled") or 0)

    def report_canceled(self, runs: Sequence[RunAddress], count: int) -> None:
        canceled.report(canceled.among(self, runs, count))

    def logs(self, runs: RunFilter) -> Iterator[RunLog]:
        return queries.listing(self._log_page, runs, queries.MAX_LOGS)

    def logs_of(self, runs: Sequence[RunAddress]) -> Iterator[RunLog]:
        """With their creation times, a page of runs costs one request."""
        query = {"workflowRuns": ",".join(f"{run.run_id}@{run.created_ms}" for run in runs)}
        return queries.pages(self._log_page, query)

    def _log_page(self, query: Query) -> tuple[list[RunLog], str | None]:
        reply = self._query("GET", "workflows/events", {"groupBy": "workflowRunId", **query})
        return list(map(read_log, _listed(reply.get("runs")))), reply.get("cursor")

    def failed(self, runs: RunFilter) -> Iterator[FailedRun]:
        return queries.listing(self._failed_page, runs, queries.MAX_FAILED)

    def _failed_page(self, query: Query) -> tuple[list[FailedRun], str | None]:
        reply = self._query("GET", "dlq", {**query, "source": "workflow"})
        return list(map(read_failed, _listed(reply.get("messages")))), reply.get("cursor")

    def retry(self, failed: FailedRun, overrides: RunOptions, *, restart: bool) -> RunAddress:
        path, runs = f"workflows/dlq/{'restart' if restart else 'resume'}", []
        if failed.dlq_id:
            headers = settings_headers(overrides.settings)
            runs = _listed(self._query("POST", path, {"dlqIds": failed.dlq_id}, headers).get("workflowRuns"))
        if not runs:
            raise BrokerError(f"QStash started no run for {failed.run_id}.")
        run = RunAddress(runs[0]["workflowRunId"], failed.url, runs[0].get("workflowCreatedAt"))
        now = clock.now()
        queued = RunQueued(run, now, now, origin_id=failed.run_id, carried_steps=0 if restart else ALL_STEPS)
        listeners.record([queued])
        queued.is_under_way = not restart and listeners.has_receivers() and self._has_steps(failed.run_id)
        listeners.announce([queued])
        return run

    def _has_steps(self, run_id: str) -> bool:
        with suppress(BrokerError):  # the run is resumed, whatever the logs say
            for log in self.logs(RunFilter([run_id])):
                return bool(log.steps)
        return True

    def discard(self, dlq_ids: Sequence[str]) -> int:
        if not any(dlq_ids):
            return 0
        return int(self._query("DELETE", "workflows/dlq", {"dlqIds": dlq_ids}).get("deleted") or 0)

    def flow_keys(self, search: str = "") -> list[FlowKey]:
        query = f"?{urlencode({'search': search})}" if search else ""
        return list(map(read_flow_key, _listed(self._request("GET", f"flowControl{query}"))))

    def pause(self, command: SetPaused) -> None:
        self._request("POST", f"flowControl/{command.key}/{'pause' if command.is_paused else 'resume'}")

    def pin(self, command: PinLimits) -> None:
        action = f"pin?{urlencode(command.given)}" if command.given else "unpin?parallelism=true&rate=true"
        self._request("POST", f"flowControl/{command.key}/{action}")

    def _query(self, method: str, path: str, query: Query, headers: h.Headers | None = None) -> Json:
        reply = self._request(
            method, f"{path}?{urlencode(query, doseq=True)}", headers, once=method == "POST"
        )
        if not isinstance(reply, dict):
            raise _unexpected(reply, "a JSON object")
        return reply


def _item_status(item: Any) -> int:
    """An item of a batch can fail alone, and then has an error but no status."""
    text = error_text(item)
    return next((status for words, status in _ITEM_STATUSES.items() if re.search(words, text, re.I)), 400)


def _path(*segments: str) -> str:
    return "/".join(quote(segment, safe="") for segment in segments)


def _listed(reply: Any) -> list[Json]:
    """Some replies are a list or one object, depending on the server's version."""
    if isinstance(reply, str | bytes):
        raise _unexpected(reply, "JSON")
    return [item for item in (reply if isinstance(reply, list) else [reply]) if isinstance(item, dict)]


def _unexpected(reply: Any, expected: str) -> BrokerError:
    return BrokerError(f"QStash's reply is not {expected}: {reply!r:.200}. Check QSTASH_URL.")
