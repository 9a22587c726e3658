"""What both sides measure with. It needs nothing but the standard library, as the peers import it too."""

import json
import random
import statistics
import sys
import time
from pathlib import Path

TRIGGERS = 40


def serve(*scenarios):
    """Run the scenario that the command line names, and print its figures."""
    name, arguments = sys.argv[1], json.loads(sys.argv[2])
    print(json.dumps({scenario.__name__: scenario for scenario in scenarios}[name](**arguments)))


def total(steps):
    """The result of the workflow that every side runs."""
    return sum(range(steps))


def median_latency(trigger, ended_at):
    """Milliseconds from a trigger to the run's stored end. The gaps are uneven, to miss a poll's beat."""
    gaps, begun = random.Random(0), {}
    for _ in range(TRIGGERS):
        began = time.time()
        begun[trigger()] = began
        time.sleep(gaps.uniform(0.1, 0.15))
    time.sleep(1)
    return 1000 * statistics.median(ended_at(run) - began for run, began in begun.items())


def median_call(function, prepare, repeats):
    """Milliseconds, after a warm-up. ``prepare`` makes each call's argument, and is not timed."""
    times = []
    for _ in range(repeats + 5):
        argument = prepare()
        began = time.perf_counter()
        function(argument)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times[5:])


def idle_cpu(pid, seconds=5):
    """Percent of one core."""

    def used():
        return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))

    before = used()
    time.sleep(seconds)
    return (used() - before) / 1e9 / seconds * 100


def resident_megabytes(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) / 1024
