"""Counts the calls of Python functions, a gauge of this app's work that a busy machine hardly moves."""

import itertools
import json
import subprocess
import sys
import threading

from . import measuring
from .ours import Client, WorkflowRun, call_command

# isort: split
from .workflows import nothing


def _count_calls(function):
    """Those in this thread, and in the threads that start meanwhile."""
    calls = itertools.count()

    def profile(frame, event, argument):
        if event == "call":
            next(calls)

    threading.setprofile(profile)
    sys.setprofile(profile)
    function()
    sys.setprofile(None)
    threading.setprofile(None)
    return next(calls)


def work():
    return _count_calls(lambda: call_command("workflow_worker", "--burst", "--no-reload"))


def _calls_in_a_worker():
    command = [sys.executable, "-m", __spec__.name, "work", "{}"]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    assert not WorkflowRun.objects.exclude(state="succeeded").exists()
    return json.loads(output.splitlines()[-1])


def tasks(count):
    """A first worker has one task. Its calls are taken off, as the cost of starting and stopping."""
    nothing.enqueue(0)
    fixed = _calls_in_a_worker()
    enqueuing = _count_calls(lambda: [nothing.enqueue(0) for _ in range(count)])
    return {"task": (_calls_in_a_worker() - fixed) / (count - 1), "enqueue": enqueuing / count}


def steps(runs, steps):
    Client().trigger("count", 1)
    fixed = _calls_in_a_worker()
    Client().trigger_many("count", [steps] * runs)
    return {"step": (_calls_in_a_worker() - fixed) / (runs * steps - 1)}


if __name__ == "__main__":
    call_command("migrate", "workflow_app", verbosity=0)
    measuring.serve(tasks, steps, work)
