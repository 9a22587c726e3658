"""The object through which a workflow declares its steps."""

import logging
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, cast

from django.utils.datastructures import CaseInsensitiveMapping

from ..codecs.encryption import open_headers
from ..exceptions import UsageError
from ..host.targets import Target
from ..protocol import headers as h
from ..protocol.durations import Duration, Moment
from ..protocol.generics import Payload
from ..protocol.history import CALL, RUN, SLEEP_FOR, WAIT, WAIT_FOR_WEBHOOK
from ..protocol.names import Key, check_step_name
from ..protocol.options import ChildOptions
from ..protocol.requests import Request
from ..protocol.schedules import SCHEDULED_FOR, scheduled_for
from ..protocol.settings import FlowControl, Limits, StepSettings
from ..protocol.values import printable
from .cursor import PATCH_PREFIX
from .listings import Waiter
from .overloads import InvokeMethod, MapMethod, RunMethod, Seen, WaitMethod
from .runner import Runner
from .saga import Saga
from .steps.base import Step
from .steps.call import Call, CallResult
from .steps.children import ContinueAsNew, Invoke, InvokeResult, map_children
from .steps.events import (
    CreateWebhook,
    EventResult,
    Notify,
    WaitForEvent,
    WaitForWebhook,
    Webhook,
    WebhookResult,
    read_event,
)
from .steps.race import RaceResult, as_members, winner
from .steps.run import AttemptOptions, Catch, Run, read_result
from .steps.sleep import Sleep, SleepUntil

if TYPE_CHECKING:
    _Adapter = logging.LoggerAdapter[logging.Logger]
else:
    _Adapter = logging.LoggerAdapter


if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")


class RunLogger(_Adapter):
    """Names the run and its step in each line, and is silent while recorded steps are replayed."""

    def __init__(self, run_id: str, runner: Runner) -> None:
        super().__init__(logging.getLogger("workflow_app.run"))
        self._run_id = run_id
        self._runner = runner

    def isEnabledFor(self, level: int) -> bool:
        return super().isEnabledFor(level) and not self._runner.leaves_logging()

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if self.isEnabledFor(level):
            step = self._runner.step_name
            place = printable(f"Run {self._run_id}" + (f", step {step!r}" if step else ""))
            kwargs["extra"] = {**(kwargs.get("extra") or {}), "run_id": self._run_id, "step": step}
            kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
            # Logging reads a % in the message only if there are arguments.
            self.logger.log(level, f"{place.replace('%', '%%') if args else place}: {msg}", *args, **kwargs)


class WorkflowContext(Generic[Payload]):
    def __init__(self, request: Request, payload: Payload, runner: Runner) -> None:
        self.request_payload = payload
        self._first_request = request
        self._runner = runner

    @property
    def _request(self) -> Request:
        return self._runner.request or self._first_request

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
        """How many attempts at this delivery have failed."""
        return self._request.retried

    @property
    def flow_control(self) -> FlowControl | None:
        """The flow control that the broker applied to this delivery. Of several limits, the first."""
        return next(iter(self._request.configuration.flow_controls), None)

    @property
    def retries(self) -> int | None:
        """The retries that the broker allows this delivery."""
        return self._request.configuration.retries

    @property
    def retry_delay(self) -> str | None:
        """The retry delay that the broker applies to this delivery."""
        return self._request.configuration.retry_delay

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
        return RunLogger(self.workflow_run_id, self._runner)

    def progress(self, value: Any) -> None:
        """Inside a step: report a small value, for ``Client.status`` and the admin. It is cheap to call."""
        self._runner.progress(value)

    @Seen[RunMethod]()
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
        retry_delay: str | None = None,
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

    @Seen[WaitMethod]()
    def wait_for_event(
        self, name: str, event_id: Key, *, timeout: Duration = "7d", returns: Any = None
    ) -> EventResult:
        """Wait until someone notifies ``event_id``, or ``timeout`` passes."""
        if entry := self._runner.recorded(name, WAIT):
            return self._runner.read(read_event, entry, returns)
        return self._step(WaitForEvent(name, event_id, timeout=timeout, returns=returns))

    def notify(
        self, name: str, event_id: Key, event_data: Any = None, *, run_id: Key | None = None
    ) -> list[Waiter]:
        """Send an event, and return who was woken. With ``run_id``, it is kept until that run waits."""
        return self._step(Notify(name, event_id, event_data, run_id=run_id))

    def create_webhook(self, name: str) -> Webhook:
        """Make a secret URL whose requests ``wait_for_webhook`` receives."""
        return self._step(CreateWebhook(name))

    def wait_for_webhook(self, name: str, webhook: Webhook, *, timeout: Duration = "7d") -> WebhookResult:
        """Wait for the next request to the webhook's URL. One that came early is kept."""
        if entry := self._runner.recorded(name, WAIT_FOR_WEBHOOK):
            return self._runner.read(WaitForWebhook.read, entry)
        return self._step(WaitForWebhook(name, webhook, timeout=timeout))

    @Seen[InvokeMethod]()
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

    @Seen[MapMethod]()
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
        return map_children(self._runner, child, payloads, parallelism)

    def parallel(self, *steps: Step[Any]) -> list[Any]:
        """Run steps side by side, each in its own delivery, and return their results in declared order."""
        for step in steps:
            if not isinstance(step, Step):
                raise UsageError(
                    f"parallel() takes steps such as steps.Run(name, function), not {type(step).__name__}. "
                    "Unpack a list with *."
                )
        return self._runner.steps(steps)

    def race(self, *steps: Step[Any]) -> RaceResult:
        """Wait for the first of several waits, sleeps and children to end, and withdraw the others."""
        members = as_members(steps)
        return winner(members, self._runner.steps(members))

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
