"""The step that calls a function."""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from django.db import Error

from ...codecs import chain, encryption
from ...exceptions import Canceling, NonRetryableError, RetryAfterError, StepFailed, StepTimeout, UsageError
from ...host.database import connection
from ...protocol import answers, errors, results, values
from ...protocol.answers import ErrorDetails
from ...protocol.durations import Duration
from ...protocol.history import RUN, StepEntry
from ...protocol.options import SettingOptions
from ...protocol.settings import NO_SETTINGS, StepSettings
from .. import around, awaiting
from ..listeners import log_spent
from .base import Attempt, LocalStep

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")

_PLAIN = {type(None), bool, int, float, str, list, dict}

Catch = type[Exception] | tuple[type[Exception], ...]


class AttemptOptions(SettingOptions, total=False):
    catch_exhausted: bool
    retry_on: Catch | None
    timeout: Duration | None


class RunStepOptions(AttemptOptions, total=False):
    atomic: bool
    catch: Catch


class _RollBack(Exception):
    """Takes ``args[0]`` out of a transaction, whose context managers would assign to its attributes."""


class Run(LocalStep[T]):
    kind = RUN
    # Whether it only settles what earlier attempts left open, since its run is canceled
    is_canceled = False
    retry_on: tuple[type[Exception], ...] = (Exception,)

    def __init__(
        self: "Run[Any]",
        name: str,
        function: Callable[[], object],
        settings: StepSettings | None = None,
        *,
        atomic: bool = False,
        catch: Catch = (),
        catch_exhausted: bool = False,
        retry_on: Catch | None = None,
        timeout: Duration | None = None,
        returns: Any = None,
        **options: "Unpack[SettingOptions]",
    ) -> None:
        super().__init__(name)
        if not callable(function):
            raise UsageError(
                f"Step {name!r} needs a function, but got {type(function).__name__}. "
                "Pass `lambda: work()`, not `work()`."
            )
        if not isinstance(settings, StepSettings | None):
            raise UsageError(f"The settings of step {name!r} must be StepSettings, not {settings!r:.80}.")
        self.function = function
        self.returns = returns
        self.atomic = atomic
        self.catch = () if catch == () else exception_types(f"catch= of step {name!r}", catch, UsageError)
        if StepTimeout in self.catch:
            raise UsageError(f"catch= of step {name!r} never sees a StepTimeout. Use catch_exhausted=True.")
        if retry_on is not None:
            self.retry_on = exception_types(f"retry_on= of step {name!r}", retry_on, UsageError)
        self.catch_exhausted = catch_exhausted
        self.settings = NO_SETTINGS if settings is None else settings
        if options or timeout is not None:
            self.settings = StepSettings(timeout=timeout, **options).over(self.settings)

    def perform(self, attempt: Attempt) -> str | None:
        attempt.stop.start(attempt.request.configuration.timeout_seconds)
        try:
            try:
                out = self._once(attempt, partial(self._call, attempt))
            except (Exception, asyncio.CancelledError):
                attempt.stop.check_time()  # the timeout may be what caused it
                raise
        except BaseException as error:
            if attempt.emitter:
                attempt.emitter.fail()
            if not self._records(type(error), attempt):
                raise
            failure = results.CANCELED if type(error) is Canceling else write_failure(error)
            if not issubclass(type(error), (Canceling, *self.catch)):
                log_spent(attempt.request, self.name, error)
            if type(error) is not Canceling:
                attempt.report.stack = encryption.seal(answers.failed(error).error.stack)
            errors.drop_frames(error)
            # The failure gets a receipt too, or a later attempt could commit what the history says failed.
            out = self._once(attempt, lambda: failure)
        return None if out == "null" else out

    def _records(self, error: type[BaseException], attempt: Attempt) -> bool:
        """Whether the error becomes the step's result."""
        if issubclass(error, UsageError) or attempt.stop.was_interrupted:
            return False
        # These two speak to the broker, not the workflow.
        if issubclass(error, self.catch) and not issubclass(error, RetryAfterError | StepTimeout):
            return not attempt.request.cut_off or self.catch_exhausted
        if self.catch_exhausted and issubclass(error, Exception | SystemExit | asyncio.CancelledError):
            is_last = attempt.request.has_no_retry_left(self.settings.retries)
            return is_last or issubclass(error, NonRetryableError) or self.rules_out_retry(error)
        return error is Canceling

    def rules_out_retry(self, error: type[BaseException]) -> bool:
        """A timeout is not the function's own error, and ``RetryAfterError`` asks for a retry."""
        return issubclass(error, Exception) and not issubclass(
            error, (*self.retry_on, RetryAfterError, StepTimeout)
        )

    def _once(self, attempt: Attempt, function: Callable[[], str]) -> str:
        if not self.atomic:
            return function()

        def guarded() -> str:
            try:
                return function()
            except BaseException as error:
                raise _RollBack(error) from None

        try:
            return attempt.once(attempt.idempotency_key(), attempt.run.run_id, guarded)
        except _RollBack as rollback:
            raised = [rollback.args[0]]
        # Outside the handler, so that it keeps its own context, and from no variable that would hold it
        raise raised.pop()

    def _call(self, attempt: Attempt) -> str:
        # Here, since the receipt of an attempt that did commit goes before either.
        if self.is_canceled:
            raise Canceling
        if self.atomic and connection().vendor == "sqlite":
            attempt.writes_inline = True  # SQLite has one writer, which is this thread
        if (attempt.request.attempt > 1 or attempt.request.cut_off) and (emitter := attempt.open_stream()):
            # A step that needs no database must not fail for this. Its first value would do it too.
            with suppress(*(() if self.atomic else [Error])):
                emitter.take_back_earlier()
        if attempt.request.cut_off:
            raise _as_exception(attempt.request.cut_off)
        attempt.stop.check_time()
        out = around.step(self.name, partial(self._result, attempt))
        if attempt.emitter:
            attempt.emitter.finish()
        return out

    def _result(self, attempt: Attempt) -> str:
        attempt.broker.begin_step()
        value = self.function()
        if type(value) not in _PLAIN:
            value = self._awaited(value, attempt)
        attempt.raise_if_stopped()
        attempt.stop.check_time()
        return self.write(value)

    def write(self, value: object) -> str:
        text = chain.to_json(value, f"The result of step {self.name!r}", self.returns)
        return chain.wrap(results.write_value(text).encode(), "step").decode()

    def _awaited(self, value: object, attempt: Attempt) -> object:
        if inspect.isawaitable(value) and self.atomic:
            _close(value)
            raise UsageError(
                f"Step {self.name!r} is async, so it cannot be atomic=True: transactions are blocking. "
                "Make its writes in a blocking step of their own."
            )
        if inspect.isawaitable(value):
            value = awaiting.wait_for(value, attempt.stop)
        if inspect.isawaitable(value) or inspect.isgenerator(value) or inspect.isasyncgen(value):
            _close(value)
            raise UsageError(
                f"Step {self.name!r} returned a {type(value).__name__}, so its code never ran. "
                "A step must be a plain function or an `async def`, with no `yield` and no `await` missing."
            )
        return value

    def read(self, entry: StepEntry) -> T:
        value: T = read_result(entry, self.returns)
        return value


def read_result(entry: StepEntry, returns: Any) -> Any:
    """The step's value. Raises ``StepFailed`` if a failure was recorded instead."""
    out = entry.out
    if returns is None and not (out and out.startswith(chain.MARK)):
        return values.decode(out)
    what = f"The result of step {entry.name!r}"
    if failure := results.read_failure(out):
        raise StepFailed(entry.name, failure[0], encryption.unseal(failure[1], what))
    return chain.read(out, what, None, returns)


def write_failure(error: BaseException) -> str:
    return results.write_failure(type(error).__name__, encryption.seal(errors.message_of(error)))


def _close(value: object) -> None:
    if inspect.iscoroutine(value):
        value.close()


def _as_exception(error: ErrorDetails) -> Exception:
    """Only the name of its type has come this far."""
    return cast(Exception, type(error.type, (Exception,), {})(error.message))


def exception_types(
    what: str, given: object, error: type[Exception] = errors.BadArgument
) -> tuple[type[Exception], ...]:
    types = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(each, type) and issubclass(each, Exception) for each in types):
        raise error(f"{what} takes subclasses of Exception, not {given!r:.80}.")
    return cast(tuple[type[Exception], ...], types)
