"""Follows runs to their end, doing their work too on the embedded engine."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from ..brokers.results import FailedAttempt, RunLog, StepLog
from ..client import Client
from ..conf import EMBEDDED, conf
from ..engine.worker import Worker
from ..models import EngineMessage
from ..reports import RunState
from ..views import deliver

# Runs that are followed at a time
WINDOW = 100
# Seconds between two looks at the broker
EMBEDDED_PAUSE = 0.05
QSTASH_PAUSE = 1.0

News = StepLog | FailedAttempt | RunLog


def watch(run_ids: Sequence[str]) -> Iterator[tuple[str, News]]:
    """Each step as it finishes, each attempt that fails, and at last each run."""
    client, queue = Client(), iter(dict.fromkeys(run_ids))
    # What has been told of each run that is being followed
    told: dict[str, set[object]] = {}
    ended: list[str] = []
    with _working() as worker:
        while True:
            told.update((run_id, set()) for run_id in islice(queue, WINDOW - len(told)))
            if worker:
                ended = _with_messages(ended)
                worker.dispatcher.scope = [*told, *ended]
            if not told:
                return
            began = time.monotonic()
            # Oldest first, so that the newest of an id's runs is the one that stays
            logs = {log.run_id: log for log in reversed(list(client.logs(list(told))))}
            for run_id, log in logs.items():
                yield from ((run_id, news) for news in _news(log, told[run_id]))
                if log.state is not RunState.RUNNING:
                    del told[run_id]
                    ended.append(run_id)
                    yield run_id, log
            if told:
                # Long histories take long to read, and that must not crowd out the work.
                time.sleep(max(EMBEDDED_PAUSE if worker else QSTASH_PAUSE, 3 * (time.monotonic() - began)))


def _news(log: RunLog, told: set[object]) -> Iterator[News]:
    finished: list[tuple[object, News]] = [(s.number, s) for s in log.steps if s.state == "succeeded"]
    for key, news in [*finished, *((attempt, attempt) for attempt in log.failed_attempts)]:
        if key not in told:
            told.add(key)
            yield news


def _with_messages(run_ids: list[str]) -> list[str]:
    """The ended runs that still have a failure callback or a child to be served."""
    messages = EngineMessage.objects.filter(root__in=run_ids).exclude(state=EngineMessage.State.PARKED)
    return list(messages.values_list("root", flat=True).distinct())


@contextmanager
def _working() -> Iterator[Worker | None]:
    if conf.broker != EMBEDDED:
        yield None
        return
    worker = Worker(deliver, scope=[])
    thread = threading.Thread(target=worker.run, daemon=True)
    thread.start()
    try:
        yield worker
    except BaseException:
        worker.stop()
        raise
    else:
        worker.stop_when_idle()  # a failed run's on_failure is still to come
    finally:
        thread.join()
