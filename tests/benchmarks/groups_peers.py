"""The groups that compare this app with its peers."""

import threading
from contextlib import ExitStack

from . import stub
from .harness import Bench, Side, group, ours

COUNTING = "shared_preload_libraries=pg_stat_statements"


def _dbos(scenario, **arguments):
    return Side("peer_dbos", scenario, arguments)


def _against_absurd(bench, title, **work):
    """One worker process, like ours. Its threads share a connection, so batches on one thread are best."""
    own, peer = bench.alternate(
        Side("ours_peers", "throughput", work),
        Side("peer_absurd", "throughput", {"threads": 1, "batch": 32, **work}),
    )
    bench.row(title, "steps/s", own, peer, "Absurd")


@group("postgresql")
def tasks(bench):
    """Each side enqueues its tasks one by one, and then starts a worker that drains them."""
    work = {"count": 2000}
    own, jobs, celery, procrastinate, pgqueuer = bench.alternate(
        Side("ours_peers", "tasks", work),
        Side("ours_peers", "tasks", {"as_jobs": True, **work}),
        Side("peer_celery", "tasks", work),
        Side("peer_procrastinate", "tasks", {"threads": 16, **work}),
        Side("peer_pgqueuer", "tasks", {"batch": 100, **work}),
    )
    bench.row("Draining 2,000 no-op tasks", "tasks/s", own, celery, "Celery")
    bench.row("The same", "tasks/s", own, procrastinate, "Procrastinate")
    bench.row("The same", "tasks/s", own, pgqueuer, "PgQueuer")
    bench.row("Enqueuing them one by one", "enqueues/s", own, procrastinate, "Procrastinate")
    bench.row("Draining them as jobs", "tasks/s", jobs, own, "As tasks")
    bench.row("Enqueuing them as jobs", "enqueues/s", jobs, own, "As tasks")


@group("postgresql")
def absurd(bench):
    """From the first trigger to the last end. Each side starts all its runs in one transaction."""
    _against_absurd(bench, "200 runs of 10 steps", runs=200, steps=10)
    _against_absurd(bench, "1,000 runs of 1 step", runs=1000, steps=1)
    _against_absurd(bench, "1 run of 1,000 steps", runs=1, steps=1000)


@group("postgresql")
def absurd_singly(bench):
    title = "1,000 runs of 1 step, a commit for each trigger"
    _against_absurd(bench, title, runs=1000, steps=1, singly=True)


@group("postgresql")
def step_cost(bench):
    """On a server of its own, since counting statements is not a stock setting."""
    work = {"runs": 500, "steps": 10}
    with ExitStack() as resources:
        own, peer = Bench(bench.database, bench.rounds, resources, [COUNTING]).alternate(
            Side("ours_peers", "step_cost", work), Side("peer_absurd", "step_cost", work)
        )
    for unit in ("WAL bytes", "statements", "worker ms", "server ms"):
        bench.row("A step, among 500 runs of 10", unit, own, peer, "Absurd")


@group()
def dbos(bench):
    work = {"runs": 200, "steps": 10}
    own, peer = bench.against_best(
        "steps/s", [ours("throughput", **work)], [_dbos("throughput", threads=n, **work) for n in (1, 4, 16)]
    )
    bench.row("200 runs of 10 steps", "steps/s", own, peer, "DBOS")


@group()
def latency(bench):
    own, peer = bench.alternate(ours("latency"), _dbos("latency"))
    bench.row("Trigger to end of 3 steps", "ms", own, peer, "DBOS")
    bench.row("An idle worker's use of a core", "idle %", own)


@group()
def view(bench):
    with stub.server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        _short_history(bench, stub_url=url, recorded=10)
        _long_history(bench, stub_url=url, recorded=1000)
        server.shutdown()


def _sdk(work):
    return [("peer_sdk", "deliver", {"as_shipped": shipped, **work}) for shipped in (True, False)]


def _short_history(bench, **work):
    own, shipped, lean = bench.alternate(ours("deliver", record=True, **work), *_sdk(work))
    title = "A signed delivery after 10 steps, records on"
    bench.row(title, "ms", own, shipped, "SDK as shipped")
    bench.row("The same", "ms", own, lean, "SDK, one client")


def _long_history(bench, **work):
    sides = [ours("deliver", record=False, follows=follows, **work) for follows in (True, False)]
    own, first, shipped, lean = bench.alternate(*sides, *_sdk(work))
    title = "A signed delivery after 1,000 steps, records off"
    bench.row(title, "ms", own, lean, "SDK, one client")
    bench.row("The same", "ms", own, shipped, "SDK as shipped")
    title = "The same, in a process that is new to the run"
    bench.row(title, "ms", first, lean, "SDK, one client")
