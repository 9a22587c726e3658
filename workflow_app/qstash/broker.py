"""QStash, over its HTTP API."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from django.core.exceptions import ImproperlyConfigured

from ..conf import conf
from ..exceptions import BrokerError, ProtocolError
from ..execution import listeners, listings
from ..execution.broker import Broker, PartlyPublished, Published
from ..execution.listings import FailedRun, FlowKey, Json, RunFilter, RunLog, Waiter, Woken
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
from . import encode
from .listings import STATE_NAMES, read_failed, read_flow_key, read_log
from .transport import Transport, error_text, listed, unexpected, unless_missing

logger = logging.getLogger("workflow_app")

T = TypeVar("T", RunLog, FailedRun)

# The most that QStash puts on a page
MAX_LOGS = 10
MAX_FAILED = 100
# An item of a batch can fail alone, with an error but no status. So the error's words give the status.
_ITEM_STATUSES = {"rate ?limit": 429, "quota": QUOTA_EXCEEDED, "internal|unavailable|timed out": 500}


class QStash(Broker):
    """Without a ``region`` it asks every region, since pruning and the records rely on "no such run"."""

    def __init__(self, region: str | None = None) -> None:
        self._home = Transport(conf.account(region or ""))
        others = conf.other_accounts if region is None else {}
        # By the prefix that their failed runs' ids are given, since an id means nothing in another region
        self._regions = {"": self._home, **{f"{name}/": Transport(each) for name, each in others.items()}}

    def publish(self, commands: Sequence[Publication]) -> list[Published]:
        replies = self._send_messages(commands)
        if not isinstance(replies, list) or len(replies) != len(commands):
            raise unexpected(replies, f"a list of {len(commands)}")
        published, errors, started, accepted = [], [], [], []
        for position, (command, reply) in enumerate(zip(commands, replies, strict=True)):
            if not isinstance(reply, dict) or reply.get("error"):
                errors.append(error_text(reply))
                continue
            accepted.append(position)
            published.append(Published(str(reply.get("messageId", "")), bool(reply.get("deduplicated"))))
            if isinstance(command, StartRun) and not published[-1].deduplicated:
                started.append(RunQueued.of(command, published[-1].message_id, clock.now()))
        listeners.record(started)
        if errors:
            message = f"QStash refused {len(errors)} of {len(commands)} messages: {errors[0]}"
            statuses = (code for words, code in _ITEM_STATUSES.items() if re.search(words, errors[0], re.I))
            status = next(statuses, 400)
            if accepted and isinstance(commands[0], StartRun):
                raise PartlyPublished(message, status, accepted)
            raise BrokerError(message, status)
        return published

    def _send_messages(self, commands: Sequence[Publication]) -> Any:
        # A start is deduplicated by its run id, and of a step's results only the first counts.
        post = partial(self._home.request, "POST", once=any(isinstance(each, SendCall) for each in commands))
        messages = [encode.message(command) for command in commands]
        try:
            batch = [
                {"destination": to, "headers": headers, **({"body": body.decode()} if body else {})}
                for to, headers, body in messages
            ]
        except UnicodeDecodeError:  # a batch carries only text
            return [post(f"publish/{to}", headers, body) for to, headers, body in messages]
        return post("batch", {h.CONTENT_TYPE: h.JSON}, values.dumps(batch).encode())

    def wait(self, command: Wait) -> None:
        _, headers, body = encode.wait(command)
        self._home.request("POST", _path("wait", command.event_id), headers, body)

    def notify(self, command: Notify) -> Woken:
        event_id, run_id = command.event_id, command.run_id
        path = _path("notify", run_id, event_id) if run_id else _path("notify", event_id)
        regions = [self._region_of(run_id)] if run_id else self._regions.values()
        replies = (region.request("POST", path, body=command.data, once=True) for region in regions)
        woken = Woken([item for reply in replies for item in listed(reply)])
        for waiter_id, error in woken.errors.items():
            logger.warning("%s", values.printable(f"Event {event_id!r} could not wake {waiter_id}: {error}"))
        return woken

    def _region_of(self, run_id: str) -> Transport:
        """Where the run is live or has failed, or else where a new run would start."""
        home, *others = self._regions.values()
        for region in (home, *others) if others else ():
            if _history(region, run_id) is not None:
                return region
        query = {"workflowRunId": run_id, "source": "workflow"}
        return next((region for region in others if any(region.pages("dlq", query, "messages"))), home)

    def history(self, run_id: str) -> list[Entry] | None:
        histories = (_history(region, run_id) for region in self._regions.values())
        return next((entries for entries in histories if entries is not None), None)

    def finish(self, command: EndRun) -> bool:
        path = f"{_path('workflows', 'runs', command.run_id)}?cancel={str(command.cancel).lower()}"
        with unless_missing():
            self._home.request("DELETE", path, body=command.result)
            return True
        return False

    def webhook_url(self, run_id: str, event_id: str) -> str:
        try:
            user = values.loads(from_base64(self._home.token + "=="))["UserID"]
        except (KeyError, ProtocolError, TypeError, ValueError):
            raise ImproperlyConfigured("A webhook's URL needs the user id that QSTASH_TOKEN lacks.") from None
        return f"{self._home.url}/v2/{_path('workflows', 'hooks', user, run_id, event_id)}"

    def waiters(self, event_id: str) -> list[Waiter]:
        return list(map(listings.read_waiter, self._gather(_path("waiters", event_id))))

    def live_descendants(self, run_ids: Collection[str]) -> list[str]:
        logs = list(self.logs(RunFilter(state=RunState.RUNNING, page_size=MAX_LOGS)))
        parents = {log.run_id: log.parent_id for log in logs}

        def is_below(run_id: str | None, path: tuple[str, ...]) -> bool:
            if not run_id or run_id in path:  # an id that is used again can make a circle
                return False
            if run_id not in parents:
                parents[run_id] = next((log.parent_id for log in self.logs(RunFilter([run_id]))), None)
            return parents[run_id] in run_ids or is_below(parents[run_id], (*path, run_id))

        return [log.run_id for log in reversed(logs) if is_below(log.run_id, ())]

    def cancel(self, run_ids: Sequence[str], *, force: bool = False) -> int:
        # A request without ids would apply to every run.
        return self._cancel({"workflowRunIds": run_ids}) if any(run_ids) else 0

    def cancel_workflow(self, url: str, limit: int, *, force: bool = False) -> int:
        if "," in url:
            raise ValueError(
                "QStash reads a URL with a comma as two URLs. Cancel this workflow's runs by id."
            )
        return self._cancel({"workflowUrl": url, "workflowUrlExactMatch": "true", "count": limit})

    def _cancel(self, query: Json) -> int:
        replies = (region.query("DELETE", "workflows/runs", query) for region in self._regions.values())
        return sum(int(reply.get("cancelled") or 0) for reply in replies)

    def report_canceled(self, runs: Sequence[RunAddress], count: int) -> None:
        canceled = runs if count == len(runs) else self._canceled_among(runs, count)
        ended: list[Report] = [RunEnded(run, clock.now(), RunState.CANCELED) for run in canceled]
        listeners.record(ended)
        listeners.announce(ended)

    def _canceled_among(self, runs: Sequence[RunAddress], count: int) -> list[RunAddress]:
        """All of ``runs`` were thought to be live, but the cancel ended only ``count``."""
        try:
            states = {log.run_id: log.state for log in self._logs_of(runs)}
        except BrokerError as error:
            logger.warning(
                "The records of canceled runs stay as they were, until they are refreshed. %s", error
            )
            return []
        # Logs lag, so a run that they do not show as ended counts too, if the number allows for it.
        likely = [run for run in runs if states.get(run.run_id) not in (RunState.SUCCEEDED, RunState.FAILED)]
        return [run for run in likely if len(likely) <= count or states.get(run.run_id) is RunState.CANCELED]

    def _logs_of(self, runs: Sequence[RunAddress]) -> Iterator[RunLog]:
        # With their creation times, a page of runs costs one request.
        for some in chunks((f"{run.run_id}@{run.created_ms}" for run in runs if run.created_ms), MAX_LOGS):
            yield from self._logs({"workflowRuns": ",".join(some)})
        for run in runs:
            if not run.created_ms and (log := next(self.logs(RunFilter([run.run_id])), None)):
                yield log

    def logs(self, runs: RunFilter) -> Iterator[RunLog]:
        return self._select(self._logs, runs, MAX_LOGS)

    def failed(self, runs: RunFilter) -> Iterator[FailedRun]:
        return self._select(self._failed, runs, MAX_FAILED)

    def _select(self, read: Callable[[Json], Iterator[T]], runs: RunFilter, max_count: int) -> Iterator[T]:
        # An empty list would be left out of the query, and then every run would match.
        if not all(any(given) for given in (runs.run_ids, runs.labels) if given is not None):
            return
        filters = {
            "workflowUrl": runs.url,
            "label": runs.labels,
            "fromDate": runs.since_ms,
            "toDate": runs.until_ms,
            "count": runs.page_size and min(runs.page_size, max_count),
            "state": runs.state and STATE_NAMES[runs.state],
        }
        query = {name: value for name, value in filters.items() if value is not None}
        # workflowRunId takes one id, so several cost a request each.
        queries = [{"workflowRunId": each, **query} for each in dict.fromkeys(runs.run_ids or []) if each]
        found: Iterable[T] = (run for each in queries or [query] for run in read(each))
        if len(queries) * len(self._regions) > 1:  # callers take the first run of an id as its newest
            found = sorted(found, key=lambda run: run.address.created_ms or 0, reverse=True)
        yield from found

    def _logs(self, query: Json) -> Iterator[RunLog]:
        return (log for region in self._regions.values() for log in _logs(region, query))

    def _failed(self, query: Json) -> Iterator[FailedRun]:
        for prefix, region in self._regions.items():
            for item in region.pages("dlq", {**query, "source": "workflow"}, "messages"):
                yield read_failed({**item, "dlqId": prefix + item.get("dlqId", "")})

    def _locate(self, dlq_id: str) -> tuple[Transport, str]:
        """A failed run's region, and its id there."""
        prefix = max(filter(dlq_id.startswith, self._regions), key=len)
        return self._regions[prefix], dlq_id.removeprefix(prefix)

    def retry(
        self, failed: FailedRun, overrides: RunOptions, *, restart: bool, force: bool = False
    ) -> RunAddress:
        region, dlq_id = self._locate(failed.dlq_id)
        path, runs = f"workflows/dlq/{'restart' if restart else 'resume'}", []
        if dlq_id:
            headers = settings_headers(overrides.settings)
            runs = listed(region.query("POST", path, {"dlqIds": dlq_id}, headers).get("workflowRuns"))
        if not runs:
            raise BrokerError(f"QStash started no run for {failed.run_id}.")
        run = RunAddress(runs[0]["workflowRunId"], failed.url, runs[0].get("workflowCreatedAt"))
        now = clock.now()
        queued = RunQueued(run, now, now, origin_id=failed.run_id, carried_steps=0 if restart else ALL_STEPS)
        listeners.record([queued])
        queued.is_under_way = not restart and listeners.has_receivers() and _has_steps(region, failed.run_id)
        listeners.announce([queued])
        return run

    def discard(self, dlq_ids: Sequence[str], *, force: bool = False) -> int:
        count, located = 0, list(map(self._locate, dlq_ids))
        for region in self._regions.values():
            if any(own := [dlq_id for where, dlq_id in located if where is region]):
                count += int(region.query("DELETE", "workflows/dlq", {"dlqIds": own}).get("deleted") or 0)
        return count

    def flow_keys(self, search: str = "") -> list[FlowKey]:
        query = f"?{urlencode({'search': search})}" if search else ""
        return list(map(read_flow_key, self._gather(f"flowControl{query}")))

    def pause(self, command: SetPaused) -> None:
        for region in self._regions.values():
            region.request("POST", f"flowControl/{command.key}/{'pause' if command.is_paused else 'resume'}")

    def pin(self, command: PinLimits) -> None:
        action = f"pin?{urlencode(command.given)}" if command.given else "unpin?parallelism=true&rate=true"
        for region in self._regions.values():
            region.request("POST", f"flowControl/{command.key}/{action}")

    def _gather(self, path: str) -> list[Json]:
        return [item for region in self._regions.values() for item in listed(region.request("GET", path))]


def _history(region: Transport, run_id: str) -> list[Entry] | None:
    with unless_missing():
        return read_entries(region.request("GET", _path("workflows", "runs", run_id)))
    return None


def _has_steps(region: Transport, run_id: str) -> bool:
    with suppress(BrokerError):  # the run is resumed, whatever the logs say
        for log in _logs(region, {"workflowRunId": run_id}):
            return bool(log.steps)
    return True


def _logs(region: Transport, query: Json) -> Iterator[RunLog]:
    return map(read_log, region.pages("workflows/events", {"groupBy": "workflowRunId", **query}, "runs"))


def _path(*segments: str) -> str:
    return "/".join(quote(segment, safe="") for segment in segments)
