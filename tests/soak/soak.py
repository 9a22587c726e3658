"""One soak on one database."""

import random
import tempfile
import time
from collections import Counter
from contextlib import contextmanager

from cryptography.fernet import Fernet
from django.test import override_settings
from tqdm import tqdm

from tests.support.postgres import Postgres
from tests.support.processes import Deployment, database_settings
from tests.support.relay import Relay
from tests.workers.project.models import Write
from workflow_app import Client

from . import audit
from .faults import KEEP, LEASE, WORKERS, Fleet
from .workflows import ATOMIC_STEPS, LIMITS, PERIOD, RATES, UNDOS, has_saga

# Runs, and how many of each fault.
FULL = 2000, {"kill": 200, "terminate": 20, "freeze": 5, "restart": 5, "poison": 3, "silence": 3, "deploy": 3}
LONG = 10_000, {fault: 5 * count for fault, count in FULL[1].items()}
SHORT = 150, {"kill": 10, "terminate": 2, "freeze": 1, "restart": 1, "poison": 1, "silence": 1, "deploy": 1}
TASKS = {"default": {"BACKEND": "workflow_app.tasks.WorkflowBackend"}}
POSTGRESQL_ONLY = ("restart", "silence")
# How many violations of a kind are described
SHOWN = 10


@contextmanager
def _sqlite():
    with tempfile.TemporaryDirectory(prefix="workflow-soak-") as folder:
        yield f"sqlite:///{folder}/soak.sqlite3", None, None


@contextmanager
def _postgresql():
    with Postgres() as server, Relay(server.port) as relay:
        yield server.create_database("soak"), server, relay


DATABASES = {"sqlite": _sqlite, "postgresql": _postgresql}


def soak(database, size, seed):
    """Return what was done, and the counts that must be 0."""
    runs, counts = size
    dice, began = random.Random(seed), time.monotonic()
    with (
        DATABASES[database]() as (url, server, relay),
        Deployment(database_settings(url), "tests.soak.workflows", TASKS=TASKS) as deployment,
        override_settings(WORKFLOW={"ENCRYPTION_KEYS": [Fernet.generate_key().decode()]}, TASKS=TASKS),
    ):
        faults = [
            fault for fault, n in counts.items() if server or fault not in POSTGRESQL_ONLY for _ in range(n)
        ]
        dice.shuffle(faults)
        deployment.migrate()
        if relay:
            deployment.settings["DATABASES"] = {"default": {**database_settings(url), "PORT": relay.port}}
        fleet = Fleet(deployment, server, relay, dice)
        for _ in tqdm(fleet.endure(faults, runs), database, len(faults), False, unit="fault", disable=None):
            pass
        fleet.finish()
        succeeded = {run_id: log.result for run_id, log in fleet.ended.items() if log.state == "succeeded"}
        results = {run_id: result for run_id, result in succeeded.items() if run_id in fleet.numbers}
        # A failed run stays, since it can be resumed.
        kept = {log.run_id for log in Client().logs()} & succeeded.keys()
        writes = list(Write.objects.values_list("run_id", "step"))
        doubled = {run_id for (run_id, _), count in Counter(writes).items() if count > 1}
        for run_id in sorted(fleet.numbers.keys() & doubled | fleet.numbers.keys() - results.keys())[:SHOWN]:
            _show(run_id, fleet, deployment)

    executions, tally = fleet.executions, fleet.tally
    overlaps = audit.Overlaps(executions, fleet.freezes, LIMITS)
    repeats = audit.repeats_after_record(executions, results)
    starts = {key: audit.starts_of(key, executions, fleet.freezes) for key in RATES}
    crowded = [span for key, rate in RATES.items() for span in audit.crowded_spans(starts[key], *rate)]
    singles = ([each] for each in (*repeats[:SHOWN], *overlaps.past_lease))
    for flagged in [*overlaps.breaches[:SHOWN], *crowded[:SHOWN], *singles]:
        _show_attempts(flagged, fleet)
    ticks = [int(moment) for moment, step in writes if step == "tick"]
    sagas = [run_id for run_id, number in fleet.numbers.items() if has_saga(number)]
    limited = [each for each in executions if each.keys]
    done = {
        "seconds": round(time.monotonic() - began),
        f"runs, on {WORKERS} workers with a lease of {LEASE} s": len(fleet.numbers),
        "tasks with no options": len(fleet.tasks),
        f"of all those, pruned by a KEEP of {KEEP} s": len(succeeded) - len(kept),
        "executions of steps": len(executions),
        "ticks of a schedule": len(ticks),
        "undos that were due": len(sagas) * len(UNDOS),
        "SIGKILLs during steps": tally["kill"],
        "steps that they cut off": tally["cut off by a kill"],
        "further SIGKILLs between steps": tally["kill between steps"],
        "SIGTERMs during steps": tally["terminate"],
        "freezes of two leases, during steps": tally["freeze"],
        "limited steps that went on without a lease after one": len(overlaps.past_lease),
        "restarts of the database": tally["restart"],
        "runs with a step that always ends its process": tally["poison"],
        "workers that they ended": tally["death by poison"],
        "times that all connections went silent": tally["silence"],
        "rolling deploys": tally["deploy"],
        "good runs that met those": tally["good run"],
        **{f"most steps at once under a limit of {n}": overlaps.peaks[key] for key, n in LIMITS.items()},
        **{
            f"most starts in any {period} s under a rate of {rate}": audit.most_in_a_window(
                [each.start for each in starts[key]], period
            )
            for key, (rate, period) in RATES.items()
        },
        "most milliseconds from a claim to a start under a rate": round(
            1000 * max(each.start - each.claimed for key in RATES for each in starts[key])
        ),
        "most milliseconds by which a worker's clock was wrong": round(
            1000 * max(abs(each.clock_error) for each in limited)
        ),
    }
    violations = {
        "lost runs": audit.lost_runs(fleet.numbers, results),
        "lost tasks": sum(succeeded.get(each) != 2 * number for each, number in fleet.tasks.items()),
        "runs kept for three times KEEP": sum(
            fleet.ended_at[each] < fleet.up_until - 3 * KEEP for each in kept
        ),
        "good runs that failed": tally["good run that failed"],
        "poison runs that did not fail": tally["poison that did not fail"],
        "doubled atomic writes": audit.doubled_writes(writes),
        "missing atomic writes": audit.missing_writes(writes, results, ATOMIC_STEPS),
        "doubled ticks": audit.doubled_writes(ticks),
        "missed ticks": audit.missed_ticks(ticks, PERIOD, (fleet.up_since, fleet.up_until), fleet.outages),
        "undos lost or doubled": audit.wrong_undos(writes, sagas, UNDOS.values()),
        "limit breaches": len(overlaps.breaches),
        "rate breaches": sum(
            len(audit.crowded_spans(starts[key], rate, period - audit.DELAY))
            for key, (rate, period) in RATES.items()
        ),
        "recorded steps executed again": len(repeats),
        "steps cut off by SIGTERM": tally["cut off by a drain"],
        "workers that crashed": tally["bad exit"],
    }
    return done, violations


def _show_attempts(flagged, fleet):
    """Every attempt at these executions' steps, and the freezes of their workers."""
    steps, pids = {(each.run_id, each.step) for each in flagged}, {each.pid for each in flagged}
    print("Flagged:", *flagged, sep="\n")
    print(
        "All attempts:", *(each for each in fleet.executions if (each.run_id, each.step) in steps), sep="\n"
    )
    print("Freezes:", *(each for each in fleet.freezes if each.pid in pids), sep="\n", flush=True)


def _show(run_id, fleet, deployment):
    """All that is known of a run that went wrong, before the database is thrown away."""
    print(f"Run {run_id}, number {fleet.numbers[run_id]}")
    command = deployment.start("workflow_runs", run_id)
    command.exit_status()  # It fails for a run that is gone, which must not end the report.
    print(command.output)
    print(list(Write.objects.filter(run_id=run_id).order_by("id").values_list("id", "step")))
    print(*(each for each in fleet.executions if each.run_id == run_id), sep="\n", flush=True)
