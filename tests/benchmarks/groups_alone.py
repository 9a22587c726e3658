"""The groups that compare this app with itself, at another size or with another feature, or stand alone."""

from .harness import group, ours, pick


@group()
def throughput(bench):
    plain, limited = bench.alternate(
        *(ours("throughput", name=name, runs=200, steps=10) for name in ("count", "limited"))
    )
    bench.row("200 runs of 10 steps, a limit with room on each", "steps/s", limited, plain, "plain")


@group()
def calls(bench):
    """Calls of Python functions. One round is enough, since noise hardly moves them."""
    tasks, many, long = bench.alternate(
        ("ours_calls", "tasks", {"count": 500}),
        ("ours_calls", "steps", {"runs": 200, "steps": 10}),
        ("ours_calls", "steps", {"runs": 1, "steps": 1000}),
        rounds=1,
    )
    bench.row("A task, in the worker", "calls", {"calls": tasks["task"]})
    bench.row("Enqueuing it", "calls", {"calls": tasks["enqueue"]})
    bench.row("A step of 200 runs of 10", "calls", {"calls": many["step"]})
    bench.row("A step of 1 run of 1,000", "calls", {"calls": long["step"]})


@group()
def limit(bench):
    [own] = bench.alternate(ours("limited"))
    bench.row("100 steps of 100 ms under parallelism 5", "s", own)


@group()
def longer_run(bench):
    short, long = bench.alternate(
        *(("ours_peers", "throughput", {"runs": 1, "steps": n}) for n in (1000, 10_000))
    )
    bench.row("One run of 10,000 steps", "ms/step", long, short, "of 1,000")


@group()
def groups(bench):
    for kind in ("Run", "Invoke"):
        small, large = bench.alternate(
            *(("ours_control_flow", "grouped", {"kind": kind, "members": n}) for n in (100, 1000))
        )
        bench.row(f"A group of 1,000 {kind} steps", "worker ms", large, small, "of 100")


@group()
def growth(bench):
    work = {"runs": 200, "steps": 10}
    cases = {
        "2,000 runs of 10 steps": ours("throughput", runs=2000, steps=10),
        "200 runs beside 250,000 ended ones": ours("throughput", ended=250_000, **work),
        "200 runs beside 100,000 held messages": ours("throughput", held=100_000, **work),
    }
    # Filling the tables takes minutes, so it is done once, and there is time for more rounds.
    sides = ours("throughput", **work), *cases.values()
    plain, *grown = bench.alternate(*sides, rounds=bench.rounds + 2, keep_databases=True)
    for title, own in zip(cases, grown, strict=True):
        bench.row(title, "steps/s", own, plain, "200 runs alone")


@group()
def queues(bench):
    cases = {
        "Ten priorities": {"priorities": 10},
        "10,000 fairness keys": {"fairness_keys": 10_000},
    }
    sides = [("ours_queues", "backlog", {"runs": 10_000, **case}) for case in ({}, *cases.values())]
    plain, *others = bench.alternate(*sides)
    for title, own in zip(cases, others, strict=True):
        bench.row(f"{title}, 10,000 runs", "steps/s", own, plain, "plain")


@group()
def two_limits(bench):
    plain, own = bench.alternate(
        *(ours("throughput", name=n, runs=200, steps=10) for n in ("count", "twice"))
    )
    bench.row("200 runs of 10 steps, two limits on each", "steps/s", own, plain, "plain")


@group()
def idle_queues(bench):
    cases = {"a paused": {"paused": 100_000}, "an unserved": {"unserved": 100_000}}
    sides = [("ours_queues", "backlog", {"runs": 2000, **case}) for case in ({}, *cases.values())]
    plain, *others = bench.alternate(*sides, keep_databases=True)
    for title, own in zip(cases, others, strict=True):
        bench.row(f"2,000 runs beside 100,000 in {title} queue", "steps/s", own, plain, "alone")


@group()
def newcomer(bench):
    sides = [("ours_queues", "newcomer", {"runs": 20_000, "limited": each}) for each in (False, True)]
    for title, own in zip(("", ", behind one limit"), bench.alternate(*sides), strict=True):
        bench.row(f"A run after another tenant's 20,000{title}", "s", own)


@group("postgresql")
def second_worker(bench):
    one, two = bench.alternate(*(ours("throughput", runs=1000, steps=10, processes=n) for n in (1, 2)))
    bench.row("1,000 runs on two workers", "steps/s", two, one, "one worker")


@group("postgresql")
def snapshot(bench):
    work = {"name": "narrow", "runs": 280, "steps": 50}
    plain, beside = bench.alternate(*(ours("throughput", snapshot=each, **work) for each in (False, True)))
    bench.row("14,000 steps under a key, beside an open snapshot", "steps/s", beside, plain, "none")


@group()
def size(bench):
    short, long, held = bench.alternate(
        ours("storage", runs=40, steps=100),
        ours("storage", runs=4, steps=1000),
        ours("memory", runs=9100, steps=10),
        rounds=1,
    )
    bench.row("Stored by runs of 1,000 steps", "bytes/step", long, short, "100 steps")
    bench.row("A worker over 100,000 deliveries", "peak MB", held)
    bench.row("The same, its last quarter", "late growth MB", held)


@group()
def maps(bench):
    small, large, narrow, plain = bench.alternate(
        ("ours_control_flow", "mapped", {"children": 1000}),
        ("ours_control_flow", "mapped", {"children": 10_000}),
        ("ours_control_flow", "mapped", {"children": 1000, "parallelism": 50}),
        ("ours_control_flow", "triggered", {"children": 1000}),
    )
    bench.row("A map of 1,000 children", "s", small, plain, "trigger_many")
    bench.row("The same, 50 at a time", "s", narrow, plain, "trigger_many")
    scaled = {"s": 10 * small["s"], "peak MB": small["peak MB"]}
    bench.row("A map of 10,000 children", "s", large, scaled, "ten of 1,000")
    bench.row("The same", "peak MB", large, small, "1,000 children")


@group()
def endless_run(bench):
    [own] = bench.alternate(("ours_control_flow", "endless", {"turns": 20_000, "every": 200}))
    late, early = (pick(own, quarter, "steps/s") for quarter in ("late", "early"))
    bench.row("The end of 20,000 turns, continued every 200", "steps/s", late, early, "their start")


@group()
def results(bench):
    [own] = bench.alternate(("ours_results", "lateness", {"runs": 40}))
    bench.row("From a run's end to the return of result()", "median ms", own)
    bench.row("The same", "slowest ms", own)


@group()
def observed(bench):
    work = {"runs": 500, "steps": 10}
    plain, own = bench.alternate(ours("throughput", **work), ("ours_observed", "throughput", work))
    bench.row("500 runs with tracing, metrics and encryption", "steps/s", own, plain, "plain")


@group()
def scrape(bench):
    [own] = bench.alternate(("ours_observed", "scrape", {"ended": 1_000_000}), keep_databases=True)
    bench.row("A scrape beside a million ended runs", "ms", own)


@group()
def admin(bench):
    [own] = bench.alternate(("ours_admin", "pages", {"runs": 250_000}), keep_databases=True)
    for title in [name for name in own if isinstance(name, str)]:
        bench.row(f"The admin among 250,000 runs: {title}", "ms", pick(own, title, "ms"))


@group()
def admin_bulk(bench):
    [own] = bench.alternate(("ours_admin", "bulk", {"runs": 100_000}), rounds=1)
    bench.row(f"The slowest request of resuming 5,000 runs, in {own['s in all']:.0f} s", "s", own)


@group("postgresql")
def steady(bench):
    """Half an hour, in one round."""
    [peaks] = bench.alternate(ours("steady", minutes=30, per_second=50), rounds=1)
    for name in ("worker", "database"):
        _, middle, last = ({"MB": peaks[f"{name} {third}"]} for third in (1, 2, 3))
        bench.row(f"The {name} in the last third", "MB", last, middle, "the middle third")


@group()
def streams(bench):
    flood, one, many = bench.alternate(
        ("ours_watching", "flood", {"count": 100_000}),
        ("ours_watching", "readers", {"count": 1, "runs": 1}),
        ("ours_watching", "readers", {"count": 500, "runs": 5}),
    )
    bench.row(f"100,000 calls of emit, in {flood['chunks']:.0f} rows", "s", flood)
    bench.row(f"From emit to a reader, whose median is {one['median ms']:.0f} ms", "99% ms", one)
    bench.row("500 readers of 5 runs", "queries/s", many, one, "One reader")
    bench.row("The same", "median ms", many, one, "One reader")


@group()
def batches(bench):
    for title, is_replayed in [("in one call", False), ("with a replay after each", True)]:
        [own] = bench.alternate(
            ("ours_watching", "batches", {"count": 5000, "is_replayed": is_replayed}), rounds=1
        )
        late, early = ({"batches/s": own[fifth]} for fifth in ("late", "early"))
        bench.row(f"The last fifth of 5,000 batches, {title}", "batches/s", late, early, "The first")
        bench.row("The worker's growth after the first fifth", "growth MB", own)
