"""Follows runs to their end and tells of their steps. On the embedded engine it does their work too."""

import math
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

from django.utils.text import Truncator

from ..client import Client
from ..engine.worker.loop import Worker
from ..exceptions import WorkflowError
from ..execution.broker import Feature, get_broker
from ..execution.listings import FailedAttempt, RunLog, StepLog
from ..models import EngineMessage
from ..protocol import history, values
from ..protocol.reports import RunState
from ..protocol.results import count_children
from ..views import deliver

# Runs that are followed at a time
WINDOW = 100
# Fewer on QStash, where each run takes a request of its own
QSTASH_WINDOW = 10
# Seconds between two looks at the broker
EMBEDDED_PAUSE = 0.05
QSTASH_PAUSE = 1.0
# Seconds by which QStash's logs may lag
QSTASH_LAG = 60.0
PREVIEW_LENGTH = 100

_PAUSES = (*history.SLEEPS, *history.EVENT_WAITS, history.MAP)


class StepNews(NamedTuple):
    number: int
    status: str
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.status:8}  {self.name}" + (f": {self.detail}" if self.detail else "")


News = StepNews | FailedAttempt | RunLog


def watch(
    run_ids: Sequence[str], *, ignoring: RunLog | None = None, timeout: float | None = None
) -> Generator[tuple[str, News], None, None]:
    """Each step as it finishes or pauses, each attempt that fails, and at last each run.

    ``ignoring`` is an earlier run with one of the ids. QStash lists it until it has logged the new one.
    After ``timeout`` seconds it raises ``TimeoutError``.
    """
    client, queue = Client(), iter(dict.fromkeys(run_ids))
    # What has been told of each run that is being followed
    told: dict[str, set[News]] = {}
    ended: list[str] = []
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    gone: set[str] = set()
    next_check = time.monotonic() + QSTASH_LAG
    with _working() as serve:
        window = WINDOW if serve else QSTASH_WINDOW
        while True:
            told.update((run_id, set()) for run_id in islice(queue, window - len(told)))
            if serve:
                # An ended run is served for as long as it has a failure callback or a child left.
                left = EngineMessage.objects.filter(root__in=ended).exclude(state=EngineMessage.State.PARKED)
                ended = list(left.values_list("root", flat=True).distinct())
                serve([*told, *ended])
            if not told:
                return
            began = time.monotonic()
            # Oldest first, so that the newest of an id's runs is the one that stays
            logs = {log.run_id: log for log in reversed(list(client.logs(list(told))))}
            if serve and (missing := told.keys() - logs.keys()):
                raise WorkflowError(f"The engine has no run {min(missing)}. It may have been pruned.")
            for run_id, log in logs.items():
                if ignoring and (run_id, log.created_at) == (ignoring.run_id, ignoring.created_at):
                    continue
                for news in _news(log):
                    if news not in told[run_id]:
                        told[run_id].add(news)
                        yield run_id, news
                if log.state is not RunState.RUNNING:
                    del told[run_id]
                    ended.append(run_id)
                    yield run_id, log
            if not serve and time.monotonic() >= next_check:
                gone, next_check = _gone_from_qstash(told, gone), time.monotonic() + QSTASH_LAG
            if told:
                now = time.monotonic()
                if now >= deadline:
                    raise TimeoutError
                # Long histories take long to read, and that must not crowd out the work.
                pause = max(EMBEDDED_PAUSE if serve else QSTASH_PAUSE, 3 * (now - began))
                time.sleep(min(pause, deadline - now))


def _gone_from_qstash(run_ids: Collection[str], gone_before: set[str]) -> set[str]:
    """The runs that are not live. One that was gone QSTASH_LAG ago and has no end in the logs is lost."""
    if lost := gone_before.intersection(run_ids):
        raise WorkflowError(
            f"Run {min(lost)} is not live on QStash, and its logs do not say how it ended. "
            "If the id was used a short while ago, QStash may have dropped the trigger as a duplicate."
        )
    return {run_id for run_id in run_ids if get_broker().history(run_id) is None}


@contextmanager
def _working() -> Iterator[Callable[[list[str]], None] | None]:
    """On the embedded engine: a function that names the runs which a worker in this process serves."""
    if not Feature.WORKERS.is_active:
        yield None
        return
    worker = Worker(deliver, scope=[])
    thread = threading.Thread(target=worker.run, daemon=True)

    def serve(run_ids: list[str]) -> None:
        if not thread.is_alive():
            raise WorkflowError("The worker in this process has crashed. Run `manage.py workflow_worker`.")
        worker.dispatcher.scope = run_ids

    thread.start()
    try:
        yield serve
    except BaseException:
        worker.stop()
        raise
    else:
        worker.stop_when_idle()  # a failed run's on_failure is still to come
    finally:
        thread.join()


def _news(log: RunLog) -> Iterator[News]:
    """The steps that have finished, those for which the run stands still, and the failed attempts."""
    for step in log.steps:
        if step.state == "succeeded":
            yield StepNews(step.number, "done", step.name, _outcome(step))
        elif step.state == "failed" and step.kind == history.RUN and isinstance(step.output, dict):
            error = f"{step.output.get('type')}: {step.output.get('message')}"
            yield StepNews(step.number, "caught", step.name, error)
        elif step.state == "running" and step.kind in _PAUSES:
            event = f"for event {step.event_id!r}" if step.kind == history.WAIT and step.event_id else ""
            yield StepNews(step.number, str(step.pending_state), step.name, event)
    yield from log.failed_attempts


def _outcome(step: StepLog) -> str:
    output = step.output
    if step.entry.timed_out:
        return "timed out"
    if step.kind == history.CALL and isinstance(output, dict):
        return f"status {output.get('status')}"
    if step.kind == history.INVOKE and isinstance(output, dict):
        if output.get("isFailed") or output.get("isCanceled"):
            return "the child failed" if output.get("isFailed") else "the child was canceled"
        body = output.get("body")
        return preview(values.decode(body) if isinstance(body, str) else body)
    if step.kind == history.MAP:
        return ", ".join(f"{count:,} {state}" for state, count in count_children(output).items() if count)
    if step.kind == history.CREATE_WEBHOOK and isinstance(output, dict):
        return str(output.get("webhookUrl", ""))
    return "" if step.kind in (history.NOTIFY, history.WAIT_FOR_WEBHOOK) else preview(output)


def preview(value: Any) -> str:
    if value is None:
        return ""
    # Cut first, since Truncator would go through all of a large value.
    return Truncator(values.dumps(value)[: 10 * PREVIEW_LENGTH]).chars(PREVIEW_LENGTH)
