"""The backend, and a call as its run keeps it: the path names the task, and the payload has the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.core.checks import CheckMessage, Error
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils import timezone
from django.utils.module_loading import import_string

from ..codecs import chain, encryption
from ..conf import conf
from ..exceptions import UnknownWorkflow, UnsupportedFeature, UsageError
from ..execution.broker import Feature
from ..execution.listeners import task_ended
from ..execution.steps.run import Catch
from ..host import declarations, targets
from ..jobs import JobOptions, split_options
from ..middleware import carrying
from ..protocol.commands import StartRun
from ..protocol.durations import Duration
from ..protocol.errors import message_of
from ..protocol.messages import RunAddress, Timing
from ..protocol.names import check_token, new_run_id
from ..protocol.options import RunOptions
from ..protocol.reports import RunEnded
from ..protocol.retries import DEFAULT_RETRIES, RetryDelay
from ..protocol.schedules import Schedule
from ..protocol.settings import Limits
from .api import BaseTaskBackend, InvalidTask, Task, TaskResult, TaskResultStatus, normalize_json, signals

_OPTIONS = [name for name in JobOptions.__annotations__ if name not in ("queue", "priority")]
# What ``Task.using`` can change
_USING = ("priority", "queue_name", "backend")
_NOT_BEGUN = dict.fromkeys(("started_at", "last_attempted_at", "finished_at"))

_known_options: dict[object, tuple[RunOptions, dict[str, Any]]] = {}


# Django's own class is not generic.
if TYPE_CHECKING:
    _Task = Task[..., Any]
else:
    _Task = Task


@dataclass(frozen=True, kw_only=True)
class WorkflowTask(_Task):
    """What ``@task`` makes, with the options of a job."""

    retries: int | None = None
    retry_delay: RetryDelay | None = None
    retry_on: Catch | None = field(default=None, hash=False)
    flow_control: Limits | None = field(default=None, hash=False)
    timeout: Duration | None = None
    run_timeout: Duration | None = None
    expires: Duration | None = None
    atomic: bool | None = None
    schedules: Sequence[Schedule] = field(default=(), hash=False)

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name in _OPTIONS if (value := getattr(self, name)) is not None}


class WorkflowBackend(BaseTaskBackend):
    task_class: Any = WorkflowTask
    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    def validate_task(self, task: "Task[..., Any]") -> None:
        super().validate_task(task)
        try:
            check_token(task.queue_name, "queue name")
            if options := getattr(task, "options", None):
                split_options(options)
        except ValueError as error:
            raise InvalidTask(str(error)) from None

    def enqueue(self, task: "Task[..., Any]", args: Any, kwargs: Any) -> "TaskResult[Any]":
        """Inside a transaction, the task exists only if that commits."""
        from ..client.sending import start_runs, work_if_eager

        self.validate_task(task)
        Feature.TASKS.require()
        try:
            declared = find_task(name := task.module_path)
        except (UnknownWorkflow, UsageError) as error:
            raise InvalidTask(f"No worker could find this task. {error}") from None
        call = Call(
            task if task.backend == self.alias else replace(task, backend=self.alias),
            args,
            kwargs,
            new_run_id(),
        )
        body = chain.write(call.payload(declared), "The payload", "payload").encode()
        options = options_for(call.task)[0]
        if task.run_after:  # without USE_TZ it is naive, in the process's zone
            options = replace(options, timing=Timing(not_before=max(task.run_after.timestamp(), 0)))
        run = RunAddress(call.id, conf.base_url + targets.task_path(name))
        start_runs([StartRun(run, body, encryption.seal_options(carrying(options)), has_new_id=True)], None)
        result = call.result(TaskResultStatus.READY, timezone.now())
        signals.task_enqueued.send(type(self), task_result=result)
        if work_if_eager():
            result.refresh()
        return result

    def get_result(self, result_id: str) -> "TaskResult[Any]":
        from .runs import load_result

        return load_result(result_id)

    def check(self, **kwargs: Any) -> list[CheckMessage]:
        try:
            Feature.TASKS.require()
            if unknown := sorted(map(str, self.options.keys() - _OPTIONS)):
                raise ValueError(f"OPTIONS takes {', '.join(_OPTIONS)}, not {unknown[0]!r}.")
            split_options(self.options)
            for queue in self.queues:
                check_token(queue, "queue name")
        except (UnsupportedFeature, ValueError) as error:
            return [Error(str(error), None, f"TASKS[{self.alias!r}]", "workflow_app.E031")]
        except ImproperlyConfigured:  # the app's own checks report it
            pass
        return []


def options_for(task: "Task[..., Any]") -> tuple[RunOptions, dict[str, Any]]:
    """As ``split_options``. Its backend may be another, from which ``using`` has moved it here."""
    key = (task.backend, task.func, task.queue_name, task.priority)
    if key not in _known_options:
        backend = task.get_backend()
        options = {
            **(backend.options if isinstance(backend, WorkflowBackend) else {}),
            **getattr(task, "options", {}),
        }
        if options.get("retry_on") is not None:
            options.setdefault("retries", DEFAULT_RETRIES)
        _known_options[key] = split_options(
            {**options, "queue": task.queue_name, "priority": int(task.priority)}
        )
    return _known_options[key]


@receiver(setting_changed)
def _forget_options(**_: Any) -> None:
    _known_options.clear()


def find_task(name: str) -> "Task[..., Any]":
    """The name comes from a stored row, so nothing but a declared task is returned."""
    if not declarations.may_import(name):
        raise UsageError(f"{name} is not declared as a task in a module of this project.")
    try:
        task = import_string(name)
    except (ImportError, ValueError) as error:
        raise UnknownWorkflow(f"The task {name} cannot be imported: {message_of(error)}") from error
    if not isinstance(task, Task):
        raise UsageError(f"{name} is not declared as a task. Decorate the function with @task.")
    return task


@dataclass(slots=True)
class Call:
    task: "Task[..., Any]"
    args: list[Any]
    kwargs: dict[str, Any]
    # Of its result, which keeps it when the run is retried under a new id
    id: str

    @classmethod
    def read(cls, name: str, payload: Any, run_id: str) -> "Call":
        """Every key is optional, so that a schedule or ``trigger`` can start a task."""
        task, fields = find_task(name), {} if payload is None else payload
        if not (
            isinstance(fields, dict)
            and fields.keys() <= {"args", "kwargs", "id", "run_after", *_USING}
            and isinstance(args := fields.get("args", []), list)
            and isinstance(kwargs := fields.get("kwargs", {}), dict)
        ):
            raise UsageError('A task\'s payload must look like {"args": [...], "kwargs": {...}}.')
        changes = {name: fields[name] for name in _USING if name in fields}
        if "run_after" in fields:
            changes["run_after"] = datetime.fromisoformat(fields["run_after"])
        return cls(replace(task, **changes) if changes else task, args, kwargs, fields.get("id", run_id))

    def payload(self, declared: "Task[..., Any]") -> dict[str, Any]:
        task = self.task
        using = {
            name: getattr(task, name) for name in _USING if getattr(task, name) != getattr(declared, name)
        }
        if task.run_after:
            using["run_after"] = task.run_after.isoformat()
        return {
            "args": normalize_json(self.args),
            "kwargs": normalize_json(self.kwargs),
            "id": self.id,
            **using,
        }

    def result(self, status: TaskResultStatus, enqueued_at: datetime, **known: Any) -> "TaskResult[Any]":
        return TaskResult(
            task=self.task,
            id=self.id,
            status=status,
            enqueued_at=enqueued_at,
            args=self.args,
            kwargs=self.kwargs,
            backend=self.task.backend,
            **{**_NOT_BEGUN, "errors": [], "worker_ids": [], **known},
        )


@receiver(task_ended)
def _on_task_ended(ending: RunEnded, **_: Any) -> None:
    from .runs import send_finished

    send_finished(ending)
