"""Calls a workflow or a step inside the middleware, which sees its failures but never its pauses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from ..exceptions import Canceling, UsageError
from ..middleware import installed, key_of, read_carried
from ..protocol import errors
from .outcomes import Fail
from .runner import Pause

if TYPE_CHECKING:
    from .context import WorkflowContext

T = TypeVar("T")

# That of the current delivery
_context: ContextVar["WorkflowContext | None"] = ContextVar("context", default=None)


def current_context() -> "WorkflowContext | None":
    """The context of the step, job or task that is executing, from any depth of its code."""
    context = _context.get()
    return context if context and context._runner.step_name is not None else None


def delivery(context: "WorkflowContext", function: Callable[[], T]) -> T:
    """If the function returns a ``Fail``, the middleware sees its error as an exception."""
    outside = _context.set(context)
    try:
        return _with_middleware(context, function) if installed() else function()
    finally:
        _context.reset(outside)


def _with_middleware(context: "WorkflowContext", function: Callable[[], T]) -> T:
    failures: list[Fail] = []

    def raising() -> T:
        if isinstance(result := function(), Fail):
            failures.append(result)
            raise result.error
        return result

    carried = read_carried(context._request.headers)
    hooks = [partial(each.around_delivery, context, carried.get(key_of(each), {})) for each in installed()]
    try:
        return _inside(hooks, raising)
    except BaseException as error:
        if not failures:
            raise
        return cast(T, replace(failures.pop(), error=error))


def step(name: str, function: Callable[[], T]) -> T:
    if installed() and (context := _context.get()):
        return _inside([partial(each.around_step, context, name) for each in installed()], function)
    return function()


def _inside(hooks: "list[partial[AbstractContextManager[object]]]", function: Callable[[], T]) -> T:
    """Like nested ``with`` blocks, but no manager can swallow an exception: there would be no result."""
    if not hooks:
        return function()
    manager = hooks[0]()
    if not isinstance(manager, AbstractContextManager):
        name = getattr(hooks[0].func, "__qualname__", "A middleware's method")
        raise UsageError(f"{name} must return a context manager. Decorate it with @contextmanager.")
    manager.__enter__()
    try:
        result = _inside(hooks[1:], function)
    except (Pause, Canceling):
        manager.__exit__(None, None, None)
        raise
    except BaseException as error:
        try:
            manager.__exit__(type(error), error, errors.frames_of(error))
        except BaseException:
            if _is_mutable(error):
                raise
        raise
    manager.__exit__(None, None, None)
    return result


def _is_mutable(error: BaseException) -> bool:
    """``contextmanager`` sets ``__traceback__``, which on a frozen exception raises an unrelated error."""
    try:
        error.__traceback__ = errors.frames_of(error)
    except BaseException:
        return False
    return True
