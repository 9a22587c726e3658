"""Calls a workflow or a step inside the middleware, which sees its failures but never its pauses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ..exceptions import Canceling, UsageError
from ..middleware import installed, key_of, read_carried
from ..protocol import errors
from .outcomes import Fail
from .runner import Pause

if TYPE_CHECKING:
    from .context import WorkflowContext

T = TypeVar("T")

# The context of the current delivery, for around_step(). It is None without middleware.
_context: ContextVar["WorkflowContext | None"] = ContextVar("context", default=None)


def delivery(context: "WorkflowContext", function: Callable[[], T]) -> T:
    if not (middleware := installed()):
        return function()
    carried = read_carried(context._request.headers)
    for each in reversed(middleware):
        function = partial(
            _inside, partial(each.around_delivery, context, carried.get(key_of(each), {})), function
        )
    outside = _context.set(context)
    try:
        return function()
    finally:
        _context.reset(outside)


def outcome(context: "WorkflowContext", function: Callable[[], T]) -> T | Fail:
    """Like ``delivery``, for a function that returns a ``Fail``. The middleware sees that as an exception."""
    if not installed():
        return function()
    failures: list[Fail] = []

    def raising() -> T:
        if isinstance(result := function(), Fail):
            failures.append(result)
            raise result.error
        return result

    try:
        return delivery(context, raising)
    except BaseException as error:
        if not failures:
            raise
        return replace(failures.pop(), error=error)


def step(name: str, function: Callable[[], T]) -> T:
    if context := _context.get():
        for each in reversed(installed()):
            function = partial(_inside, partial(each.around_step, context, name), function)
    return function()


def _inside(hook: "partial[AbstractContextManager[object]]", function: Callable[[], T]) -> T:
    """Like ``with``, except that the manager cannot swallow an exception: there would be no result."""
    manager = hook()
    if not isinstance(manager, AbstractContextManager):
        name = getattr(hook.func, "__qualname__", "A middleware's method")
        raise UsageError(f"{name} must return a context manager. Decorate it with @contextmanager.")
    manager.__enter__()
    try:
        result = function()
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
