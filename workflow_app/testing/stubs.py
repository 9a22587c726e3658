"""Stand-ins for steps, chosen by name."""

from copy import copy
from dataclasses import dataclass
from typing import Any

from .. import steps
from ..codecs import chain
from ..conf import conf
from ..execution.broker import Feature
from ..execution.steps.base import Attempt, LocalStep, Step
from ..execution.steps.call import call_out
from ..execution.steps.children import Map
from ..protocol import values
from ..protocol.commands import Contender
from ..protocol.history import NOTIFY, StepEntry, to_base64
from ..protocol.wire import Callback, listed_headers

# What an error calls the value of a stub
_VALUE = "The test's value"
_HOW_IT_FAILS: dict[type, str] = {
    steps.Call: "CallResult(503, {}, body)",
    steps.Invoke: "InvokeResult(None, is_failed=True, is_canceled=False)",
    Map: "InvokeResult(None, is_failed=True, is_canceled=False) for each child, in a list",
    steps.WaitForEvent: "EventResult(None, timeout=True)",
    steps.WaitForWebhook: "WebhookResult(timeout=True, request=None)",
}


class WorkflowTestError(AssertionError):
    """The test asks for something that its workflow does not do, or that the kit cannot."""


@dataclass
class Stub:
    name: str
    returns: object
    raises: BaseException | type[BaseException] | None
    times: int | None
    # The path of the only workflow that it applies to
    path: str | None
    optional: bool
    uses: int = 0

    def __call__(self) -> object:
        if isinstance(self.raises, BaseException):
            raise self.raises.with_traceback(None)
        if self.raises:
            raise self.raises
        return self.returns


class Stubs:
    def __init__(self) -> None:
        self._stubs: list[Stub] = []
        self._executed: set[str] = set()

    def add(self, stub: Stub) -> None:
        for earlier in self._stubs:
            if (earlier.name, earlier.path, earlier.times, stub.times) == (stub.name, stub.path, None, None):
                earlier.optional = True  # a later stub replaces it, so it need not be used
        self._stubs.append(stub)

    def replace(self, step: Step[Any], path: str) -> Step[Any]:
        """The step to execute in the place of ``step``, which may be itself."""
        self._executed.add(step.name)
        path = path.partition("?")[0]
        stubs = [each for each in self._stubs if each.name == step.name and each.path in (None, path)]
        counted = [each for each in stubs if each.times and each.uses < each.times]
        lasting = [each for each in stubs if each.times is None]
        for stub in counted[:1] or lasting[-1:]:
            stub.uses += 1
            return _stand_in(step, stub)
        if isinstance(step, steps.CreateWebhook) and Feature.HOSTED_WEBHOOKS.is_configured:
            return _WebhookOnQStash(step.name)
        return step

    def check_used(self) -> None:
        """A misspelled name would let the real step execute unnoticed."""
        if unused := [repr(each.name) for each in self._stubs if not (each.uses or each.optional)]:
            raise WorkflowTestError(
                f"No step used the stub for {', '.join(unused)}. Correct the name, or pass optional=True. "
                f"Steps that executed: {', '.join(map(repr, sorted(self._executed))) or 'none'}."
            )


def _stand_in(step: Step[Any], stub: Stub) -> Step[Any]:
    if isinstance(step, steps.Run):
        # Only the function changes: retries, catch= and atomic= stay real.
        stand_in = copy(step)
        stand_in.function = stub
        return stand_in
    if stub.raises is not None:
        hint = _HOW_IT_FAILS.get(type(step))
        raise WorkflowTestError(
            f"Step {step.name!r} is a {type(step).__name__}, and only a Run can raise."
            + (f" Stub it with returns=steps.{hint}." if hint else "")
        )
    return _Answered(step, stub.returns)


class _Answered(LocalStep[Any]):
    """Records a result as the broker would have, without the call, the child or the wait."""

    def __init__(self, step: Step[Any], value: object) -> None:
        super().__init__(step.name)
        self.kind = step.kind
        self.defers_result = isinstance(step, LocalStep) and step.defers_result
        self._step = step
        self._timed_out = isinstance(value, steps.EventResult | steps.WebhookResult) and value.timeout
        self._out = None if self._timed_out else _write(step, value)

    def details(self) -> dict[str, Any]:
        return {"waitTimeout": True} if self._timed_out else {}

    def perform(self, attempt: Attempt) -> str | None:
        return self._out

    def contender(self, attempt: Attempt) -> Contender:
        return Contender(attempt.step, result={**self.details(), "out": self._out})

    def read(self, entry: StepEntry) -> Any:
        return self._step.read(entry)


class _WebhookOnQStash(steps.CreateWebhook):
    """QStash hosts webhooks itself, so such a project has not mounted the engine's URLs."""

    def perform(self, attempt: Attempt) -> str:
        event_id = f"evt_{attempt.idempotency_key()}"
        url = f"https://qstash.invalid/v2/workflows/hooks/test/{attempt.run.run_id}/{event_id}"
        return values.dumps({"webhookUrl": url, "eventId": event_id})


def _write(step: Step[Any], value: object) -> str | None:
    """``value`` as the ``out`` of this kind of step."""
    if isinstance(step, steps.Call):
        call = value if isinstance(value, steps.CallResult) else steps.CallResult(200, {}, value)
        return call_out(Callback(call.status, listed_headers(call.header), as_body(call.body), b"", 0, 0, ""))
    if isinstance(step, steps.Invoke):
        return values.dumps(_ending(value))
    if isinstance(step, Map):
        if not (isinstance(value, list | tuple) and len(value) == len(step.payloads)):
            raise WorkflowTestError(
                f"Stub step {step.name!r} with a list of {len(step.payloads):,} results, one a payload."
            )
        return values.dumps([_ending(each) for each in value])
    if isinstance(step, steps.WaitForEvent):
        data = value.event_data if isinstance(value, steps.EventResult) else value
        return to_base64(chain.write_event(data, _VALUE))
    if isinstance(step, steps.WaitForWebhook):
        request = value.request if isinstance(value, steps.WebhookResult) else None
        request = request or steps.WebhookRequest("POST", {}, as_body(value))
        fields = {"method": request.method, "header": dict(request.headers), "body": to_base64(request.body)}
        return to_base64(values.dumps({**fields, "proto": "https", "host": "", "url": "/"}).encode())
    if isinstance(step, steps.CreateWebhook):
        if not isinstance(value, steps.Webhook):
            raise WorkflowTestError(f"Stub step {step.name!r} with returns=steps.Webhook(url, event_id).")
        return values.dumps({"webhookUrl": value.url, "eventId": value.event_id})
    if value is not None:
        raise WorkflowTestError(
            f"Step {step.name!r} is a {type(step).__name__}, which a stub only skips. Leave out returns=."
        )
    return "{}" if step.kind == NOTIFY else None


def _ending(value: object) -> dict[str, Any]:
    child = value if isinstance(value, steps.InvokeResult) else steps.InvokeResult(value, False, False)
    body = chain.write(child.body, _VALUE, "result")
    return {"body": body, "isFailed": child.is_failed, "isCanceled": child.is_canceled}


def as_body(value: object) -> bytes:
    """Text and bytes as they are, nothing as nothing, and anything else as JSON."""
    if value is None or isinstance(value, bytes):
        return value or b""
    return (value if isinstance(value, str) else values.encode(value, _VALUE, conf.MAX_MESSAGE_SIZE)).encode()
