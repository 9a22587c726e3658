"""The workflow that executes a task. It is in no URLconf: ``host.targets`` finds it by the task's path."""

from contextlib import suppress
from functools import partial
from inspect import isawaitable
from typing import Any

from django.db import Error

from ..brokers.features import Feature
from ..codecs import chain
from ..exceptions import NonRetryableError, UsageError
from ..execution import awaiting
from ..execution.context import WorkflowContext
from ..host.stopping import Stop, current_stop
from ..protocol.options import RunOptions
from ..views import WorkflowView
from . import attempts
from .api import TaskContext, TaskResultStatus, normalize_json, signals
from .backend import WorkflowBackend
from .calls import Call, find_task
from .results import describe


class TaskWorkflow(WorkflowView):
    task_name = ""

    def run_defaults(self) -> RunOptions:
        """``enqueue`` gives its own. These are for a schedule, or ``trigger``."""
        Feature.TASKS.require()
        task = find_task(self.task_name)
        backend = task.get_backend()
        if not isinstance(backend, WorkflowBackend):  # it is declared for another, and moved here by using()
            backend = WorkflowBackend(task.backend, {})
        return RunOptions(backend.settings_for(task))

    def workflow(self, context: WorkflowContext) -> object:
        call = Call.read(find_task(self.task_name), context.request_payload, context.workflow_run_id)
        enqueued_at = (context._request.run.created_ms or 0) / 1000
        return context.run(call.task.name, partial(_attempt, call, enqueued_at))


def _attempt(call: Call, enqueued_at: float) -> Any:
    task, so_far = call.task, attempts.begin(call.id)
    result = describe(call, TaskResultStatus.RUNNING, enqueued_at, so_far)
    has_returned = False
    try:
        signals.task_started.send(type(task.get_backend()), task_result=result)
        context = [TaskContext(task_result=result)] if task.takes_context else []
        returned = task.func(*context, *result.args, **result.kwargs)
        if isawaitable(returned):
            returned = awaiting.wait_for(returned, current_stop.get() or Stop())
        has_returned = True
        value = normalize_json(returned)
        chain.to_json(value, "The task's result")
    except BaseException as error:
        with suppress(Error):  # the task may have failed because the database has
            attempts.note_error(so_far[-1], error)
        if has_returned and not isinstance(error, UsageError):  # another attempt would only repeat its work
            raise NonRetryableError(f"The task's result is not JSON: {error}") from error
        raise
    return value
