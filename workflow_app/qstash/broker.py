"""QStash, over its HTTP API."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from django.core.exceptions import ImproperlyConfigured

from ..conf import Account, conf
from ..exceptions import BrokerError, ProtocolError
from ..execution import listeners
from ..execution.broker import Broker, PartlyPublished, Published
from ..execution.listings import (
    FailedRun,
    FlowKey,
    Json,
    Notified,
    RunFilter,
    RunLog,
    Waiter,
    read_notified,
    read_waiter,
    woken,
)
from ..host import clock
from ..host.database import chunks
from ..protocol import headers as h
from ..protocol import values
from ..protocol.answers import QUOTA_EXCEEDED
from ..protocol.commands import EndRun, Notify, PinLimits, Publication, SendCall, SetPaused, StartRun, Wait
from ..protocol.history import Entry, from_base64, read_entries
from ..protocol.messages import RunAddress
from ..protocol.options import RunOptions
from ..protocol.reports import ALL_STEPS, Report, RunEnded, RunQueued, RunState
from ..protocol.settings import settings_headers
from . import encode, listings
from .listings import MAX_LOGS, Query, T, newest_first, read_failed, read_flow_key, read_log
from .transport import Transport, error_text

logger = logging.getLogger("workflow_app")


# The status that an error would have as a whole request's, by its words
_ITEM_STATUSES = {"rate ?limit": 429, "quota": QUOTA_EXCEEDED, "internal|unavailable|timed out": 500}


if TYPE_CHECKING:
    pass


# Puts a region's name before a failed run's id, which means nothing in another
_SEPARATOR = "/"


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
        report(among(self, runs, count))

    def logs(self, runs: RunFilter) -> Iterator[RunLog]:
        return listings.listing(self._log_page, runs, listings.MAX_LOGS)

    def logs_of(self, runs: Sequence[RunAddress]) -> Iterator[RunLog]:
        """With their creation times, a page of runs costs one request."""
        query = {"workflowRuns": ",".join(f"{run.run_id}@{run.created_ms}" for run in runs)}
        return listings.pages(self._log_page, query)

    def _log_page(self, query: Query) -> tuple[list[RunLog], str | None]:
        reply = self._query("GET", "workflows/events", {"groupBy": "workflowRunId", **query})
        return list(map(read_log, _listed(reply.get("runs")))), reply.get("cursor")

    def failed(self, runs: RunFilter) -> Iterator[FailedRun]:
        return listings.listing(self._failed_page, runs, listings.MAX_FAILED)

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


def report(runs: Iterable[RunAddress]) -> None:
    ended: list[Report] = [RunEnded(run, clock.now(), RunState.CANCELED) for run in runs]
    listeners.record(ended)
    listeners.announce(ended)


def among(broker: "QStash", runs: Sequence[RunAddress], count: int) -> Sequence[RunAddress]:
    """Which of ``runs``, all thought to be live before a cancel that ended ``count``, are canceled."""
    if count == len(runs):
        return runs
    try:
        states = dict(_states(broker, runs))
    except BrokerError as error:
        logger.warning("The records of canceled runs stay as they were, until they are refreshed. %s", error)
        return []
    # Logs lag, so a run that they do not show as ended counts too, if the number allows for it.
    likely = [run for run in runs if states.get(run.run_id) not in (RunState.SUCCEEDED, RunState.FAILED)]
    if len(likely) <= count:
        return likely
    return [run for run in likely if states.get(run.run_id) is RunState.CANCELED]


def _states(broker: "QStash", runs: Sequence[RunAddress]) -> Iterator[tuple[str, RunState]]:
    known = [run for run in runs if run.created_ms]
    for some in chunks(known, MAX_LOGS):
        yield from ((log.run_id, log.state) for log in broker.logs_of(some))
    for run in runs:
        if not run.created_ms and (log := next(broker.logs(RunFilter([run.run_id])), None)):
            yield run.run_id, log.state


def connect(region: str | None) -> QStash:
    if region is None and (others := conf.other_accounts):
        return AllRegions(conf.account(), others)
    return QStash(conf.account(region or ""))


class AllRegions(QStash):
    """Pruning and the records take "no such run" at its word, so every region must have been asked."""

    def __init__(self, home: Account, others: dict[str, Account]) -> None:
        super().__init__(home)
        self._regions = {"": QStash(home), **{name: QStash(account) for name, account in others.items()}}

    def notify(self, command: Notify) -> list[Notified]:
        home, *others = self._regions.values()
        if (run_id := command.run_id) is None:
            return [reply for region in (home, *others) for reply in region.notify(command)]
        owner = next((region for region in (home, *others) if region.history(run_id) is not None), None)
        owner = owner or next((each for each in others if any(each.failed(RunFilter([run_id])))), home)
        return owner.notify(command)

    def history(self, run_id: str) -> list[Entry] | None:
        histories = (region.history(run_id) for region in self._regions.values())
        return next((entries for entries in histories if entries is not None), None)

    def waiters(self, event_id: str) -> list[Waiter]:
        return [waiter for region in self._regions.values() for waiter in region.waiters(event_id)]

    def flow_keys(self, search: str = "") -> list[FlowKey]:
        return [key for region in self._regions.values() for key in region.flow_keys(search)]

    def pause(self, command: SetPaused) -> None:
        for region in self._regions.values():
            region.pause(command)

    def pin(self, command: PinLimits) -> None:
        for region in self._regions.values():
            region.pin(command)

    def _cancel(self, query: Query) -> int:
        return sum(region._cancel(query) for region in self._regions.values())

    def logs(self, runs: RunFilter) -> Iterator[RunLog]:
        return _joined([region.logs(runs) for region in self._regions.values()], runs)

    def logs_of(self, runs: Sequence[RunAddress]) -> Iterator[RunLog]:
        return (log for region in self._regions.values() for log in region.logs_of(runs))

    def failed(self, runs: RunFilter) -> Iterator[FailedRun]:
        def of_region(name: str) -> Iterator[FailedRun]:
            prefix = name and name + _SEPARATOR
            return (replace(run, dlq_id=prefix + run.dlq_id) for run in self._regions[name].failed(runs))

        return _joined(map(of_region, self._regions), runs)

    def retry(self, failed: FailedRun, overrides: RunOptions, *, restart: bool) -> RunAddress:
        name, dlq_id = self._split(failed.dlq_id)
        return self._regions[name].retry(replace(failed, dlq_id=dlq_id), overrides, restart=restart)

    def discard(self, dlq_ids: Sequence[str]) -> int:
        located = [self._split(dlq_id) for dlq_id in dlq_ids]
        return sum(
            region.discard([dlq_id for where, dlq_id in located if where == name])
            for name, region in self._regions.items()
        )

    def _split(self, text: str) -> tuple[str, str]:
        name, separator, rest = text.partition(_SEPARATOR)
        return (name, rest) if separator and name and name in self._regions else ("", text)


def _joined(listings: Iterable[Iterable[T]], runs: RunFilter) -> Iterator[T]:
    """One region after the other. Runs of an id are merged, since the first is taken as the newest."""
    yield from chain.from_iterable(listings) if runs.run_ids is None else newest_first(listings)
