"""Code that goes around every delivery and step, and what it carries from a trigger to them."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from .codecs.encryption import seal, unseal
from .conf import conf
from .exceptions import InvalidValue
from .protocol import headers as h
from .protocol import values
from .protocol.options import RunOptions

if TYPE_CHECKING:
    from .execution.context import WorkflowContext
    from .protocol.reports import DeliveryReport

T = TypeVar("T")

# Carried values travel in a header, and servers commonly limit a header to 8 KB.
MAX_CARRIED_SIZE = 4096
SENTRY = "workflow_app.contrib.sentry.Sentry"


class Middleware:
    """List subclasses in ``WORKFLOW["MIDDLEWARE"]``, outermost first. All threads share one instance."""

    _carries_to_schedules = True

    def carry(self) -> Mapping[str, Any] | None:
        """Called at a trigger. What it returns travels, as JSON, with the run and its children."""
        return None

    def around_delivery(
        self, context: "WorkflowContext", carried: Mapping[str, Any]
    ) -> AbstractContextManager[object]:
        """Around each pass of the workflow, and ``on_failure``. ``carried`` is empty if nothing was."""
        return nullcontext()

    def around_step(self, context: "WorkflowContext", name: str) -> AbstractContextManager[object]:
        """Around each call of a step's function."""
        return nullcontext()

    def _attempt_failed(self, report: "DeliveryReport") -> None:
        """Called when a failure is logged. If the attempt's process has died, another process calls it."""

    def _carry_on(self, carried: Mapping[str, Any]) -> Mapping[str, Any]:
        """What the next generation carries, after ``continue_as_new``."""
        return carried

    def _around_worker(self) -> AbstractContextManager[object]:
        """Around a worker's own work, such as polling. Deliveries may happen inside it."""
        return nullcontext()


def installed() -> tuple[Middleware, ...]:
    """The listed middleware, and ``Sentry`` once the project has set up sentry-sdk 2 or later."""
    sdk: Any = sys.modules.get("sentry_sdk")
    return _load_all(conf.MIDDLEWARE, hasattr(sdk, "get_isolation_scope") and sdk.is_initialized())


def load(path: str) -> Middleware:
    kind = import_string(path)
    if not (isinstance(kind, type) and issubclass(kind, Middleware)):
        raise ImproperlyConfigured(f"{path} is not a subclass of workflow_app.Middleware.")
    return kind()


@lru_cache(maxsize=8)
def _load_all(paths: tuple[str, ...], uses_sentry: bool) -> tuple[Middleware, ...]:
    listed = tuple(map(load, paths))
    if uses_sentry and not any(isinstance(each, import_string(SENTRY)) for each in listed):
        return (load(SENTRY), *listed)
    return listed


@contextmanager
def untraced() -> Iterator[None]:
    """Keep a worker's own queries out of the project's traces."""
    with ExitStack() as stack:
        with suppress(Exception):  # a system check reports middleware that cannot be loaded
            for each in installed():
                stack.enter_context(each._around_worker())
        yield


def call_untraced(function: Callable[..., T], *arguments: Any) -> T:
    try:
        is_traced = bool(installed())
    except Exception:
        is_traced = False
    if not is_traced:
        return function(*arguments)
    with untraced():
        return function(*arguments)


def key_of(middleware: Middleware) -> str:
    """The key of its carried values. It omits the module, so that a class can move while runs are live."""
    return type(middleware).__name__


def carrying(options: RunOptions, *, is_lasting: bool = False) -> RunOptions:
    """The options of a run that is triggered here and now, or the lasting ones of a schedule."""
    carried = {}
    for each in installed():
        if is_lasting and not each._carries_to_schedules:
            continue
        given, what = each.carry(), f"What {key_of(each)}.carry() returned"
        if not isinstance(given, Mapping | None):
            raise InvalidValue(f"{what} must be a dict or None, not {type(given).__name__}.")
        if given:
            carried[key_of(each)] = values.loads(values.encode(dict(given), what, conf.MAX_MESSAGE_SIZE))
    if not carried:
        return options
    text = json.dumps(carried, separators=(",", ":"))  # in ASCII, for the header
    if len(text) > MAX_CARRIED_SIZE:
        raise InvalidValue(
            f"The middleware {', '.join(carried)} would carry {len(text):,} bytes, above the limit of "
            f"{MAX_CARRIED_SIZE:,}. Carry ids, and load the rest in around_delivery()."
        )
    return replace(options, headers={**options.headers, h.CARRIED: text})


def inheriting(options: RunOptions, parent: h.Headers) -> RunOptions:
    """The options of a child, whose parent has these headers."""
    if h.CARRIED not in parent:
        return options
    return replace(options, headers={**options.headers, h.CARRIED: _carried_text(parent)})


def continuing(headers: h.Headers) -> h.Headers:
    """The headers that change when a run with these headers begins its next generation."""
    if not installed():
        return {}
    before = read_carried(headers)
    after = dict(before)
    for each in installed():
        if carried := each._carry_on(before.get(key_of(each), {})):
            after[key_of(each)] = dict(carried)
    return {} if after == before else {h.CARRIED: seal(json.dumps(after, separators=(",", ":")))}


def _carried_text(headers: h.Headers) -> str:
    return unseal(headers.get(h.CARRIED, "{}"), "What the middleware carries")


def read_carried(headers: h.Headers) -> dict[str, dict[str, Any]]:
    carried = values.decode(_carried_text(headers))
    if not (isinstance(carried, dict) and all(isinstance(each, dict) for each in carried.values())):
        raise InvalidValue(f"The header {h.CARRIED!r} was not written by middleware. Trigger without it.")
    return carried
