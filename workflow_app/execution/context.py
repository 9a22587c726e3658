"""The object through which a workflow declares its steps, and reads what is known of its run.

A method that takes ``returns=`` has overloads for type checkers. Without ``returns=``, a result has been
through JSON, so only what survives that keeps its type.
"""

import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, cast, overload
from uuid import UUID

from django.utils.datastructures import CaseInsensitiveMapping

from ..codecs.encryption import open_headers
from ..exceptions import UsageError
from ..host.targets import Enqueueable, Target
from ..protocol import headers as h
from ..protocol.durations import Duration, Moment
from ..protocol.generics import Payload, Unpack
from ..protocol.history import CALL, RUN, SLEEP_FOR, WAIT, WAIT_FOR_WEBHOOK
from ..protocol.names import Key, check_step_name
from ..protocol.options import ChildOptions
from ..protocol.requests import Request
from ..protocol.retries import RetryDelay
from ..protocol.schedules import SCHEDULED_FOR, scheduled_for
from ..protocol.settings import FlowControl, Limits, StepSettings
from ..protocol.values import printable
from .broker import Feature
from .cursor import PATCH_PREFIX
from .listings import Waiter
from .runner import Runner
from .saga import Saga
from .steps import events
from .steps.base import WITHDRAWN, Step
from .steps.batches import Batches
from .steps.call import Call, CallResult
from .steps.children import ContinueAsNew, Invoke, InvokeResult, Map
from .steps.events import EventResult, Webhook, WebhookResult
from .steps.run import AttemptOptions, Catch, Run, RunStepOptions, read_result
from .steps.sleep import Sleep, SleepUntil

if TYPE_CHECKING:
    from django.db.models import QuerySet

    from ..views import WorkflowView

    _Adapter = logging.LoggerAdapter[logging.Logger]
else:
    _Adapter = logging.LoggerAdapter

T = TypeVar("T")
P = TypeVar("P")
# Constrained, not bound: an enum of strings comes back as a string.
Scalar = TypeVar("Scalar", bool, int, float, str, None)
# What JSON spells as text
Spelled = Decimal | date | time | timedelta | UUID


@dataclass(frozen=True)
class RaceResult:
    """The member that ended first, its place among the members, and what it returned."""

    name: str
    index: int
    result: Any


class RunLogger(_Adapter):
    def __init__(self, runner: Runner) -> None:
        super().__init__(logging.getLogger("workflow_app.run"))
        self._runner = runner

    def isEnabledFor(self, level: int) -> bool:
        return super().isEnabledFor(level) and not self._runner.leaves_logging()

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if self.isEnabledFor(level):
            run_id, step = self._runner.request.run.run_id, self._runner.step_name
            place = printable(f"Run {run_id}" + (f", step {step!r}" if step else ""))
            kwargs["extra"] = {**(kwargs.get("extra") or {}), "run_id": run_id, "step": step}
            kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
            # Logging reads a % in the message only if there are arguments.
            self.logger.log(level, f"{place.replace('%', '%%') if args else place}: {msg}", *args, **kwargs)


class WorkflowContext(Generic[Payload]):
    def __init__(self, request: Request, payload: Payload, runner: Runner) -> None:
        self.request_payload = payload
        self._runner = runner
        runner.request = request

    @property
    def _request(self) -> Request:
        return self._runner.request

    @property
    def workflow_run_id(self) -> str:
        return self._request.run.run_id

    @property
    def url(self) -> str:
        return self._request.url

    @property
    def headers(self) -> Mapping[str, str]:
        """The headers that the run was started with."""
        headers = h.users_own(self._request.headers)
        headers.pop(SCHEDULED_FOR, None)
        headers.pop(h.CARRIED, None)
        return CaseInsensitiveMapping(open_headers(headers))

    @property
    def scheduled_for(self) -> datetime | None:
        """The tick that the run is for, if a schedule started it."""
        return scheduled_for(self._request.headers)

    @property
    def labels(self) -> list[str]:
        return self._request.labels

    @property
    def retried(self) -> int:
        """How many attempts at this delivery have failed, or were lost with their worker."""
        return self._request.attempt - 1

    @property
    def flow_control(self) -> FlowControl | None:
        """The flow control that the broker applied to this delivery. Of several limits, the first."""
        return next(iter(self._request.configuration.flow_controls), None)

    @property
    def retries(self) -> int | None:
        """The retries that the broker allows this delivery. At the last attempt, it equals ``retried``."""
        retries = self._request.configuration.retries
        return retries and retries + self._request.lost

    @property
    def retry_delay(self) -> str | None:
        """The retry delay that the broker applies to this delivery."""
        return self._request.configuration.delay_expression

    @property
    def idempotency_key(self) -> str:
        """Inside a step: the same for each of its attempts, and different for every other step and run."""
        return self._runner.idempotency_key()

    @property
    def should_stop(self) -> bool:
        """Inside a step: whether its attempt has timed out, its lease is lost or its run is canceled."""
        return self._runner.should_stop

    @cached_property
    def logger(self) -> RunLogger:
        """Names the run and its step in each line, and is silent while recorded steps are replayed."""
        return RunLogger(self._runner)

    def progress(self, value: Any) -> None:
        """Report a small value, for ``Client.status`` and the admin. It is cheap to call."""
        self._runner.progress(value)

    def emit(self, value: Any) -> None:
        """Inside a step: add a value to the run's stream, for ``Client.stream``. It is cheap to call."""
        self._runner.emit(value)

    @overload
    def run(
        self,
        name: str,
        function: Callable[[], object],
        settings: StepSettings | None = None,
        *,
        returns: type[T],
        **options: "Unpack[RunStepOptions]",
    ) -> T: ...
    @overload
    def run(
        self,
        name: str,
        function: Callable[[], Awaitable[Spelled] | Spelled],
        settings: StepSettings | None = None,
        **options: "Unpack[RunStepOptions]",
    ) -> str: ...
    @overload
    def run(
        self,
        name: str,
        function: Callable[[], Awaitable[Scalar]] | Callable[[], Scalar],
        settings: StepSettings | None = None,
        **options: "Unpack[RunStepOptions]",
    ) -> Scalar: ...
    @overload
    def run(
        self,
        name: str,
        function: Callable[[], list[Scalar]],
        settings: StepSettings | None = None,
        **options: "Unpack[RunStepOptions]",
    ) -> list[Scalar]: ...
    @overload
    def run(
        self,
        name: str,
        function: Callable[[], dict[str, Scalar]],
        settings: StepSettings | None = None,
        **options: "Unpack[RunStepOptions]",
    ) -> dict[str, Scalar]: ...
    @overload
    def run(
        self,
        name: str,
        function: Callable[[], object],
        settings: StepSettings | None = None,
        *,
        returns: object = None,
        **options: "Unpack[RunStepOptions]",
    ) -> Any: ...
    def run(
        self,
        name: str,
        function: Callable[[], Any],
        settings: StepSettings | None = None,
        *,
        atomic: bool = False,
        catch: Catch = (),
        returns: Any = None,
        **options: "Unpack[AttemptOptions]",
    ) -> Any:
        """Call ``function`` until it succeeds, and return its result after a trip through JSON.

        With ``atomic``, its database writes commit exactly once. An exception of a type in ``catch`` is
        not retried: it is recorded, and raised here as ``StepFailed``. With ``catch_exhausted``, so is
        the failure of the last attempt.
        """
        if entry := self._runner.recorded(name, RUN):
            return self._runner.read(read_result, entry, returns)
        return self._step(
            Run(name, function, settings, atomic=atomic, catch=catch, returns=returns, **options)
        )

    def sleep(self, name: str, duration: Duration) -> None:
        """Let time pass before the next step. No thread or slot is taken meanwhile."""
        # A duration such as `deadline - now()` stops being valid, so a replay must not look at it.
        if not self._runner.recorded(name, SLEEP_FOR):
            self._step(Sleep(name, duration))

    def sleep_until(self, name: str, when: Moment) -> None:
        """Keep the next step from starting before an aware datetime, or Unix seconds."""
        self._step(SleepUntil(name, when))

    def call(
        self,
        name: str,
        *,
        url: str,
        method: str = "GET",
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        retries: int = 0,
        retry_delay: RetryDelay | None = None,
        timeout: Duration | None = None,
        flow_control: Limits | None = None,
    ) -> CallResult:
        """Have the broker send an HTTP request. An error status is a result, not an exception."""
        if entry := self._runner.recorded(name, CALL):
            return self._runner.read(Call.read, entry)
        step = Call(
            name,
            url=url,
            method=method,
            body=body,
            headers=headers,
            retries=retries,
            retry_delay=retry_delay,
            timeout=timeout,
            flow_control=flow_control,
        )
        return self._step(step)

    @overload
    def wait_for_event(
        self, name: str, event_id: Key, *, timeout: Duration = "7d", returns: type[T]
    ) -> EventResult[T | None]: ...
    @overload
    def wait_for_event(
        self, name: str, event_id: Key, *, timeout: Duration = "7d", returns: object = None
    ) -> EventResult[Any]: ...
    def wait_for_event(
        self, name: str, event_id: Key, *, timeout: Duration = "7d", returns: Any = None
    ) -> EventResult:
        """Wait until someone notifies ``event_id``, or ``timeout`` passes."""
        if entry := self._runner.recorded(name, WAIT):
            return self._runner.read(events.read_event, entry, returns)
        return self._step(events.WaitForEvent(name, event_id, timeout=timeout, returns=returns))

    def notify(
        self, name: str, event_id: Key, event_data: Any = None, *, run_id: Key | None = None
    ) -> list[Waiter]:
        """Send an event, and return who was woken. With ``run_id``, it is kept until that run waits."""
        return self._step(events.Notify(name, event_id, event_data, run_id=run_id))

    def create_webhook(self, name: str) -> Webhook:
        """Make a secret URL whose requests ``wait_for_webhook`` receives."""
        return self._step(events.CreateWebhook(name))

    def wait_for_webhook(self, name: str, webhook: Webhook, *, timeout: Duration = "7d") -> WebhookResult:
        """Wait for the next request to the webhook's URL. One that came early is kept."""
        if entry := self._runner.recorded(name, WAIT_FOR_WEBHOOK):
            return self._runner.read(events.WaitForWebhook.read, entry)
        return self._step(events.WaitForWebhook(name, webhook, timeout=timeout))

    @overload
    def invoke(
        self,
        name: str,
        target: "type[WorkflowView[P, Any]] | Enqueueable | str",
        payload: P | None = None,
        *,
        run_id: Key | None = None,
        returns: type[T],
        **options: "Unpack[ChildOptions]",
    ) -> InvokeResult[T]: ...
    @overload
    def invoke(
        self,
        name: str,
        target: "type[WorkflowView[P, Any]] | Enqueueable | str",
        payload: P | None = None,
        *,
        run_id: Key | None = None,
        returns: object = None,
        **options: "Unpack[ChildOptions]",
    ) -> InvokeResult[Any]: ...
    def invoke(
        self,
        name: str,
        target: Target,
        payload: Any = None,
        *,
        run_id: Key | None = None,
        returns: Any = None,
        **options: "Unpack[ChildOptions]",
    ) -> InvokeResult:
        """Start a child run, and wait for it to succeed, fail or be canceled."""
        return self._step(Invoke(name, target, payload, run_id=run_id, returns=returns, **options))

    @overload
    def map(
        self,
        name: str,
        target: "type[WorkflowView[P, Any]] | Enqueueable | str",
        payloads: Iterable[P],
        *,
        parallelism: int | None = None,
        returns: type[T],
        **options: "Unpack[ChildOptions]",
    ) -> list[InvokeResult[T]]: ...
    @overload
    def map(
        self,
        name: str,
        target: "type[WorkflowView[P, Any]] | Enqueueable | str",
        payloads: Iterable[P],
        *,
        parallelism: int | None = None,
        returns: object = None,
        **options: "Unpack[ChildOptions]",
    ) -> list[InvokeResult[Any]]: ...
    def map(
        self,
        name: str,
        target: Target,
        payloads: Iterable[Any],
        *,
        parallelism: int | None = None,
        returns: Any = None,
        **options: "Unpack[ChildOptions]",
    ) -> list[InvokeResult]:
        """Start a child run for each payload, at most ``parallelism`` at a time, and return their results."""
        child = Invoke(name, target, None, run_id=None, returns=returns, **options)
        return Map(child, payloads, parallelism).results(self._runner)

    def batches(
        self,
        name: str,
        queryset: "QuerySet[Any, T]",
        function: Callable[[list[T]], object],
        *,
        size: int = 1000,
        **options: "Unpack[RunStepOptions]",
    ) -> int:
        """Call ``function`` with each ``size`` rows in a step of its own, and return the number of rows."""
        return Batches(name, queryset, function, size, options).run(self._runner)

    def parallel(self, *steps: Step[Any]) -> list[Any]:
        """Run steps side by side, each in its own delivery, and return their results in declared order."""
        _check_members(steps, "parallel() takes steps such as steps.Run(name, function)")
        return self._runner.steps(steps)

    def race(self, *steps: Step[Any]) -> RaceResult:
        """Wait for the first of several waits, sleeps and children to end, and withdraw the others."""
        Feature.RACE.require()
        _check_members(steps, "race() takes steps such as steps.Sleep(name, duration)")
        results = self._runner.steps(_as_contenders(steps))
        index = next(index for index, result in enumerate(results) if result is not WITHDRAWN)
        return RaceResult(steps[index].name, index, results[index])

    def saga(self) -> Saga:
        """A ``with`` block whose undos execute in reverse if ``StepFailed`` leaves it."""
        return Saga(self._runner)

    def patched(self, name: str) -> bool:
        """Guard a change: ``False`` for runs that passed this point before it was deployed."""
        marker = PATCH_PREFIX + check_step_name(name)
        return not self._runner.passed_before(marker) and self.run(marker, lambda: True)

    def continue_as_new(self, payload: Payload | None = None) -> NoReturn:
        """Go on under the same id from the workflow's beginning, with this payload and an empty history."""
        if self._runner.sagas:
            raise UsageError(
                "continue_as_new() inside a saga would lose its undos. Call it after the `with` block."
            )
        self._step(ContinueAsNew(payload))

    def cancel(self) -> NoReturn:
        """End the run as canceled. ``on_failure`` is not called."""
        self._runner.cancel()

    def _step(self, step: Step[T]) -> T:
        return cast(T, self._runner.steps([step])[0])


def _check_members(steps: Sequence[object], usage: str) -> None:
    for step in steps:
        if not isinstance(step, Step):
            raise UsageError(f"{usage}, not {type(step).__name__}. Unpack a list with *.")


def _as_contenders(steps: Sequence[Step[Any]]) -> list[Step[Any]]:
    """Copies that are marked as members of a race, since the workflow may use its own steps again."""
    if not steps:
        raise UsageError("race() needs at least one step, or nothing could end it.")
    members, event_ids = [copy(step) for step in steps], set()
    for step in members:
        if type(step).contender is Step.contender:
            raise UsageError(
                f"Step {step.name!r} is a {type(step).__name__}, which cannot be withdrawn if it loses a "
                "race. Move it to a workflow of its own, and race steps.Invoke() of that."
            )
        if isinstance(step, events.WaitStep):
            if step.event_id in event_ids:
                raise UsageError(
                    f"Step {step.name!r} waits for the same event as another in its race. Drop one."
                )
            event_ids.add(step.event_id)
        step.in_race = len(members) > 1  # a step that has no rival is an ordinary step
    return members
