"""``@job``: a function as a workflow of one step."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

from asgiref.sync import sync_to_async

from .client import Client
from .codecs.arguments import Arguments, Signature
from .execution.broker import usable
from .execution.context import WorkflowContext
from .execution.steps.run import Catch, exception_types
from .host import declarations
from .protocol.durations import Duration
from .protocol.errors import BadArgument, UnknownOption
from .protocol.generics import Unpack
from .protocol.names import RunId
from .protocol.options import RunOptions, TriggerOptions, ViewOptions
from .protocol.schedules import Schedule
from .protocol.settings import StepSettings
from .views import WorkflowView

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class JobOptions(ViewOptions, total=False):
    timeout: Duration | None
    retry_on: Catch | None
    atomic: bool
    expires: Duration | None


class UsingOptions(TriggerOptions, total=False):
    timeout: Duration | None


def split_options(options: Mapping[str, Any]) -> tuple[RunOptions, dict[str, Any]]:
    """The defaults of its runs, and the arguments of its step.

    The timeout is among the former, so that a run's first delivery need not ask for it.
    """
    defaults = _with_timeout(RunOptions.of(options, JobOptions), options.get("timeout"))
    if defaults.expires_at:
        raise BadArgument(
            "expires= takes a duration here, since it is for every run. Give a moment to using()."
        )
    retry_on = options.get("retry_on")
    of_step = {"retry_on": retry_on if retry_on is None else exception_types("retry_on=", retry_on)}
    return defaults, {**of_step, "atomic": bool(options.get("atomic"))}


def _with_timeout(options: RunOptions, timeout: Duration | None) -> RunOptions:
    if timeout is None:
        return options
    return replace(options, settings=StepSettings(timeout=timeout).over(options.settings))


class Job(Generic[P, R]):
    """Call it as the plain function that it is, or have a worker do that with ``enqueue``."""

    def __init__(
        self, function: Callable[P, R], name: str | None, schedules: Sequence[Schedule], options: JobOptions
    ) -> None:
        _check_function(function, atomic=bool(options.get("atomic")))
        update_wrapper(self, function)
        self.function, self.workflow_name = function, name
        self._defaults, self._step_options = split_options(options)
        # What ``enqueue`` triggers, and with which options. ``using`` changes both.
        self._target, self._options = self, dict[str, Any]()
        self.name = declarations.name_of(self)
        # As ``as_view`` would give them
        self.view_class = JobWorkflow
        self.view_initkwargs = {
            "job": self,
            "schedules": schedules,
            "payload_type": Signature(function),
            "retries": options.get("retries"),
        }
        if not isinstance(name, str | None):
            raise BadArgument(f"name= takes text, not {name!r:.80}.")
        declarations.register(self)

    def __repr__(self) -> str:
        return f"<Job {self.name}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> RunId:
        """Start a run, and return its id. Inside a transaction, the run exists only if that commits."""
        return Client().trigger(self._target, Arguments(list(args), kwargs), **self._options)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> RunId:
        return await sync_to_async(partial(self.enqueue, *args, **kwargs))()

    def using(self, **options: "Unpack[UsingOptions]") -> "Job[P, R]":
        """A copy, whose runs have these options in place of the job's."""
        if fixed := sorted(options.keys() & self._step_options.keys()):
            raise UnknownOption(f"{fixed[0]}= is the same for every run of a job. Give it to @job.")
        RunOptions.of(options, UsingOptions)
        changed, target = copy(self), copy(self._target)
        target._target, target._defaults = (
            target,
            _with_timeout(target._defaults, options.pop("timeout", None)),
        )
        changed._target, changed._options = target, {**self._options, **options}
        return changed

    def run_defaults(self) -> RunOptions:
        if self._target is not self:
            raise BadArgument("using() is for enqueue(). Elsewhere, give the job and its options apart.")
        return usable(self._defaults)


class JobWorkflow(WorkflowView[Any, Any]):
    job: Job[..., Any]

    def run_defaults(self) -> RunOptions:
        return self.job.run_defaults()

    def workflow(self, context: WorkflowContext[Any]) -> object:
        job, (args, kwargs) = self.job, context.request_payload
        name = job.name.rpartition(".")[2] or job.name
        return context.run(name, partial(job.function, *args, **kwargs), **job._step_options)


@overload
def job(function: Callable[P, R], /) -> Job[P, R]: ...
@overload
def job(
    *, name: str | None = None, schedules: Sequence[Schedule] = (), **options: "Unpack[JobOptions]"
) -> Callable[[Callable[P, R]], Job[P, R]]: ...
def job(
    function: Callable[P, R] | None = None,
    /,
    *,
    name: str | None = None,
    schedules: Sequence[Schedule] = (),
    **options: Any,
) -> Job[P, R] | Callable[[Callable[P, R]], Job[P, R]]:
    """Declare a function as a job, which workers can execute."""
    declare = partial(Job, name=name, schedules=schedules, options=cast(JobOptions, options))
    return declare if function is None else declare(function)


def _check_function(function: object, *, atomic: bool) -> None:
    if not inspect.isfunction(function):
        raise BadArgument(f"@job takes a function, and its options as keywords, not {function!r:.80}.")
    if not function.__qualname__.isidentifier():
        raise BadArgument(
            f"No worker could find {function.__qualname__}. Define a job with `def` at the top of a module."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise BadArgument(f"The job {function.__name__} has a `yield`, so its code would never run.")
    if atomic and inspect.iscoroutinefunction(function):
        raise BadArgument(f"The job {function.__name__} is async, so it cannot be atomic=True.")
