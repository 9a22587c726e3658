"""Starting runs, with no worker."""

import time

from . import measuring
from .ours import Client, WorkflowRun, call_command


def many(runs):
    client = Client()
    client.trigger("count", 1)
    began = time.perf_counter()
    run_ids = client.trigger_many("count", list(range(runs)))
    seconds = time.perf_counter() - began
    assert len(set(run_ids)) == runs
    assert WorkflowRun.objects.count() == runs + 1
    assert WorkflowRun.objects.get(run_id=run_ids[-1]).payload == runs - 1
    return {"runs/s": runs / seconds}


if __name__ == "__main__":
    call_command("migrate", "workflow_app", verbosity=0)
    measuring.serve(many)
