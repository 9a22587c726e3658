"""A task as a run of one step: the workflow that executes it, and its result.

The engine notes the attempts, when it claims and settles the run's first message.
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from inspect import isawaitable
from typing import Any

from django.conf import settings
from django.db.models import OuterRef, Subquery
from django.dispatch import Signal

from ..client import Client
from ..codecs import chain, encryption
from ..engine.store.formats import last_answer
from ..engine.store.histories import to_entry
from ..exceptions import RunCanceled, WorkflowError
from ..execution import awaiting
from ..execution.broker import Feature
from ..execution.context import WorkflowContext
from ..host import targets
from ..host.stopping import Stop, current_stop
from ..models import EngineEntry, EngineMessage, EngineRun
from ..protocol.names import full_run_id
from ..protocol.options import RunOptions
from ..protocol.reports import RunEnded, RunState
from ..views import WorkflowView
from .api import (
    TaskContext,
    TaskError,
    TaskResult,
    TaskResultDoesNotExist,
    TaskResultStatus,
    normalize_json,
    signals,
)
from .backend import Call, find_task, options_for

_UNANSWERED = "This attempt gave no answer: it timed out, or its worker was lost.\n"


class TaskWorkflow(WorkflowView):
    """It is in no URLconf: ``host.targets`` finds it by the task's path."""

    task_name = ""

    def run_defaults(self) -> RunOptions:
        """``enqueue`` gives its own. These are for a schedule, or ``trigger``."""
        Feature.TASKS.require()
        return options_for(find_task(self.task_name))[0]

    def workflow(self, context: WorkflowContext) -> object:
        call = Call.read(self.task_name, context.request_payload, context.workflow_run_id)
        return context.run(call.task.name, partial(_attempt, call, context), **options_for(call.task)[1])


def _attempt(call: Call, context: WorkflowContext) -> Any:
    task, request, arguments = call.task, context._request, call.args
    if task.takes_context or _is_heard(signals.task_started, signals.log_task_started):
        result = _describe(call, TaskResultStatus.RUNNING, request.run.created_ms, request.attempts)
        signals.task_started.send(type(task.get_backend()), task_result=result)
        arguments = [TaskContext(task_result=result), *arguments] if task.takes_context else arguments
    request.is_end_heard = _is_heard(signals.task_finished, signals.log_task_finished)
    returned = task.func(*arguments, **call.kwargs)
    if isawaitable(returned):
        returned = awaiting.wait_for(returned, current_stop.get() or Stop())
    try:
        return normalize_json(returned)
    except Exception as error:
        context._runner.fail(error, final=True)  # another attempt would only repeat its work


def send_finished(ending: RunEnded) -> None:
    """From the run's end, so that it follows the commit, and also tells of a cancel or a lost worker."""
    request, run = ending.request, ending.run
    if ending.state is RunState.SUCCEEDED and request and request.history and request.attempts:
        call = _read_call(
            request.url[request.url.index(targets.TASKS) :], request.history.first.data, run.run_id
        )
        result = _describe(call, TaskResultStatus.SUCCESSFUL, run.created_ms, request.attempts, ending.at)
        signals.task_finished.send(
            type(call.task.get_backend()), task_result=_returning(result, ending.result)
        )
        return
    with suppress(TaskResultDoesNotExist):
        result = load_result(run.run_id)
        send = partial(signals.task_finished.send, type(result.task.get_backend()), task_result=result)
        if result.status == TaskResultStatus.SUCCESSFUL:
            send()
        elif result.status == TaskResultStatus.FAILED:
            try:  # Django's receiver logs the exception that is being handled
                raise WorkflowError(result.errors[-1].traceback.rstrip())
            except WorkflowError:
                send()


def load_result(result_id: object) -> "TaskResult[Any]":
    found = None
    with suppress(ValueError):
        found = _newest(full_run_id(str(result_id)))
    if found is None or not targets.task_name(found[0].path):
        raise TaskResultDoesNotExist(result_id)
    run, attempts = found
    try:
        call = _read_call(
            run.path, to_entry(EngineEntry.objects.get(run=run.id, position=0)).data, run.run_id
        )
    except (EngineEntry.DoesNotExist, WorkflowError) as error:
        raise TaskResultDoesNotExist(f"The result {run.run_id} cannot be read. {error}") from error
    enqueued_ms = run.created_ms
    if run.state != RunState.SUCCEEDED and not run.is_open:  # it may have been resumed or restarted
        run, attempts = _newest(Client().status(run.run_id).run_id) or found
    if not run.is_live:
        status = TaskResultStatus.SUCCESSFUL if run.state == RunState.SUCCEEDED else TaskResultStatus.FAILED
    else:  # with a second entry, the function has returned, and only the run's end is left
        has_begun = run.entry_count > 1 or len(attempts) > len(run.attempts or ())
        status = TaskResultStatus.RUNNING if has_begun else TaskResultStatus.READY
    result = _describe(call, status, enqueued_ms, attempts, run.ended_at)
    if run.state == RunState.CANCELED:
        result.errors.append(_error(RunCanceled, "It was canceled.\n"))
    elif run.state == RunState.FAILED and not (attempts and attempts[-1].get("traceback")):
        result.errors.append(_error(WorkflowError, encryption.reveal(f"{last_answer(run).error}\n")))
    return _returning(result, run.result) if run.state == RunState.SUCCEEDED else result


def _newest(run_id: str) -> tuple[EngineRun, list[dict[str, Any]]] | None:
    """The run and its attempts. One statement, or an attempt could end between two and be in neither."""
    first = EngineMessage.objects.filter(run=OuterRef("id"), kind=EngineMessage.Kind.DELIVERY, position=0)
    claim = first.filter(state=EngineMessage.State.LEASED)
    runs = EngineRun.objects.filter(run_id=run_id).order_by("created_ms")
    run = runs.annotate(
        worker=Subquery(claim.values("worker")), at=Subquery(claim.values("claimed_at"))
    ).last()
    if run is None:
        return None
    in_flight = [EngineMessage(worker=run.worker, claimed_at=run.at).attempt] if run.worker else []
    return run, [*(run.attempts or ()), *in_flight]


def _read_call(path: str, payload: bytes, run_id: str) -> Call:
    return Call.read(targets.task_name(path), chain.read(payload, "The payload", "payload"), run_id)


def _is_heard(signal: Signal, log_line: object) -> bool:
    """Django's own receiver is always connected, but it only writes a line that few projects log."""
    only_logs = len(signal.receivers) == 1 and signal.receivers[0][0][0] == id(log_line)
    return not only_logs or signals.logger.isEnabledFor(logging.INFO)


def _describe(
    call: Call,
    status: TaskResultStatus,
    enqueued_ms: int | None,
    attempts: Sequence[dict[str, Any]],
    ended_at: float | None = None,
) -> "TaskResult[Any]":
    # As timezone.now() would have given it
    moment = partial(datetime.fromtimestamp, tz=timezone.utc if settings.USE_TZ else None)
    errors = []
    for attempt in attempts:
        if traceback := attempt.get("traceback"):
            path = attempt["exception_class_path"]
            errors.append(TaskError(exception_class_path=path, traceback=encryption.reveal(traceback)))
        elif attempt is not attempts[-1]:
            errors.append(_error(WorkflowError, _UNANSWERED))
    return call.result(
        status,
        moment((enqueued_ms or 0) / 1000),
        started_at=moment(attempts[0]["started_at"]) if attempts else None,
        last_attempted_at=moment(attempts[-1]["started_at"]) if attempts else None,
        finished_at=moment(ended_at) if ended_at else None,
        errors=errors,
        worker_ids=[attempt["worker_id"] for attempt in attempts],
    )


def _error(kind: type, traceback: str) -> TaskError:
    return TaskError(exception_class_path=f"{kind.__module__}.{kind.__qualname__}", traceback=traceback)


def _returning(result: "TaskResult[Any]", stored: str | None) -> "TaskResult[Any]":
    object.__setattr__(result, "_return_value", chain.read(stored, "The task's result", "result"))
    return result
