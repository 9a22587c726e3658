"""Serves a worker's metrics and probes, or those of a supervisor's workers together."""

import math
import os
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from itertools import accumulate
from socketserver import ThreadingTCPServer
from typing import Any

from django.db import Error, connections
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ..engine import listings
from ..engine.worker import safeguards
from ..engine.worker.loop import Worker
from ..engine.worker.safeguards import own_connection
from ..engine.worker.supervisor import Supervisor
from ..engine.worker.vitals import BUCKETS, Key
from ..execution.listings import Queue
from ..host import targets
from ..host.database import connection
from ..protocol.settings import DEFAULT_QUEUE

_TEXT = "text/plain; charset=utf-8"
_LABELS = ["workflow", "outcome"]

Watched = Worker | Supervisor


def _counter(counts: Counter[Key], what: str, meaning: str) -> Metric:
    # A series must be seen at 0, or Prometheus misses its first increase.
    known = {
        Key(what, each.name, outcome) for each in targets.endpoints() for outcome in ("succeeded", "failed")
    }
    family = CounterMetricFamily(f"workflow_{what}", meaning, labels=_LABELS)
    for key in sorted(known.union(key for key in counts if key.what == what)):
        family.add_metric([key.workflow, key.outcome], counts[key])
    return family


def _durations(counts: Counter[Key]) -> Metric:
    family = HistogramMetricFamily("workflow_step_duration_seconds", "How long attempts took", labels=_LABELS)
    bounds = [floatToGoString(bound) for bound in (*BUCKETS, math.inf)]  # type: ignore[no-untyped-call]
    for key in sorted(key for key in counts if key.what == "seconds"):
        totals = accumulate(counts[key._replace(what=index)] for index in range(len(bounds)))
        family.add_metric([key.workflow, key.outcome], list(zip(bounds, totals, strict=True)), counts[key])
    return family


def _backlogs() -> list[Metric]:
    """Empty if the database fails, so that the other metrics are still served."""
    try:
        safeguards.protect(connection())
        with own_connection():
            found, held = {each.name: each for each in listings.queues()}, listings.held()
    except Error:
        return []
    finally:
        connections.close_all()
    meanings = {
        "backlog": "Messages that are due and have not started",
        "held": "Those of them that a limit or a pause holds back",
        "oldest_due_age_seconds": "How long the oldest has been due",
        "workers": "Live workers that serve the queue",
    }
    families = [
        GaugeMetricFamily(f"workflow_queue_{name}", text, labels=["queue"]) for name, text in meanings.items()
    ]
    found.setdefault(DEFAULT_QUEUE, Queue(DEFAULT_QUEUE, 0, None, 0, False))
    for name, queue in sorted(found.items()):
        figures = (queue.backlog, held[name], queue.age.total_seconds(), queue.workers)
        for family, figure in zip(families, figures, strict=True):
            family.add_metric([name], figure)
    return list(families)


class Server(ThreadingTCPServer, Collector):
    """Serves in a thread, from its creation until its ``with`` block ends."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, watched: Watched, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        if hasattr(os, "register_at_fork"):  # or a process that a step forks would keep the port in use
            os.register_at_fork(after_in_child=self.socket.close)
        self.watched = watched
        # One scrape at a time, so that scrapes take no more than one of the database's connections
        self.scraping = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.1,), name="workflow-metrics", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def collect(self) -> Iterator[Metric]:
        counts, vitals = self.watched.counters.read(), self.watched.vitals()
        yield _counter(counts, "runs", "Runs that a worker has ended")
        yield _counter(counts, "attempts", "Attempts that executed a step's function, or failed")
        yield _durations(counts)
        yield GaugeMetricFamily("workflow_threads", "How many steps may execute at once", vitals.threads)
        yield GaugeMetricFamily("workflow_threads_busy", "How many are executing", vitals.busy)
        yield GaugeMetricFamily("workflow_threads_hung", "Threads in an attempt that timed out", vitals.hung)
        backlogs = _backlogs()
        yield GaugeMetricFamily("workflow_database_up", "Whether the queues could be read", bool(backlogs))
        yield from backlogs


class _Handler(BaseHTTPRequestHandler):
    server: Server
    # Seconds after which a client that sends nothing is disconnected
    timeout = 10

    def do_GET(self) -> None:
        status, content_type, body = self._answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, path: str) -> tuple[int, str, bytes]:
        if path == "/metrics":
            encode, content_type = choose_encoder(self.headers.get("Accept", ""))
            with self.server.scraping:
                return 200, content_type, encode(self.server)
        vitals, ok = self.server.watched.vitals(), (200, _TEXT, b"ok\n")
        if path == "/healthz":
            return (503, _TEXT, b"stuck\n") if vitals.is_stuck else ok
        if path == "/readyz":
            return ok if vitals.is_ready else (503, _TEXT, b"not ready\n")
        return 404, _TEXT, b"There are /metrics, /healthz and /readyz.\n"

    def log_message(self, *_: Any) -> None:
        """Log no requests: probes come every few seconds."""
