"""Stored tasks name these functions, so leave their paths as they are."""

import django

from .workflows import executed, hang

if django.VERSION < (6,):
    from django_tasks import task
else:
    from django.tasks import task


@task(takes_context=True)
def send(context, name, *, failures=0, hangs=False):
    executed.append([name, f"attempt {context.attempt}", None])
    if hangs:
        hang()
    if context.attempt <= failures:
        error = ConnectionError if context.attempt == 1 else Bounced
        raise error(f"Attempt {context.attempt} at {name} failed.")
    return {"sent": name, "attempt": context.attempt}


class Bounced(Exception):
    pass


def describe(result_id):
    """All that ``get_result`` tells, as JSON."""
    result = send.get_result(result_id)
    moments = ("enqueued_at", "started_at", "last_attempted_at", "finished_at")
    return {
        "id": result.id,
        "status": result.status.value,
        "call": [result.task.module_path, result.args, result.kwargs],
        "using": [result.backend, result.task.queue_name, result.task.priority, str(result.task.run_after)],
        "attempts": result.attempts,
        "errors": [[error.exception_class_path, error.traceback] for error in result.errors],
        "worker_ids": result.worker_ids,
        "return_value": result.return_value if result.status == "SUCCESSFUL" else None,
        **{name: (moment := getattr(result, name)) and moment.timestamp() for name in moments},
    }
