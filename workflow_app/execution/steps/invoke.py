"""The step that starts a child run and waits for its end."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ...brokers.features import usable
from ...codecs import chain, texts
from ...exceptions import UsageError
from ...host import targets
from ...middleware import inheriting
from ...protocol import headers as h
from ...protocol import values
from ...protocol.commands import MAX_INVOKE_DEPTH, Contender, Invoker, StartRun
from ...protocol.generics import Value
from ...protocol.history import INVOKE, StepEntry
from ...protocol.messages import RunAddress
from ...protocol.names import RUN_PREFIX, Key, full_run_id
from ...protocol.options import ChildOptions, RunOptions, check_run_headers
from .base import Attempt, RemoteStep

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ...views import WorkflowView

P = TypeVar("P")


@dataclass(frozen=True)
class InvokeResult(Generic[Value]):
    body: Value
    is_failed: bool
    is_canceled: bool


class Invoke(RemoteStep[InvokeResult]):
    kind = INVOKE

    def __init__(
        self,
        name: str,
        target: "type[WorkflowView[P, Any]] | str",
        payload: P | None = None,
        *,
        run_id: Key | None = None,
        returns: Any = None,
        **options: "Unpack[ChildOptions]",
    ) -> None:
        super().__init__(name)
        self.target: targets.Target = target
        self.payload: Any = payload
        self.returns = returns
        self.run_id = None if run_id is None else full_run_id(run_id)
        self.headers = h.check_headers(options.pop("headers", None))
        self.options = RunOptions.of(options, ChildOptions)

    def check_features(self) -> None:
        self.options = usable(self.options)

    def send(self, attempt: Attempt) -> None:
        attempt.broker.publish([self.start(attempt)])

    def contender(self, attempt: Attempt) -> Contender:
        return Contender(attempt.step, start=self.start(attempt))

    def resolve(self) -> tuple[str, RunOptions]:
        try:
            return targets.resolve(self.target)
        except ValueError as error:  # another attempt would have the same target
            raise UsageError(f"Step {self.name!r} cannot start its child. {error}") from error

    def start(self, attempt: Attempt) -> StartRun:
        url = self.resolve()[0]
        return self.start_with(
            attempt, chain.write_payload(self.payload, f"The payload of step {self.name!r}", url)
        )

    def start_with(self, attempt: Attempt, payload: str) -> StartRun:
        depth = attempt.run.invoke_count + 1
        if depth > MAX_INVOKE_DEPTH:
            raise UsageError(f"Step {self.name!r} would nest runs more than {MAX_INVOKE_DEPTH} levels deep.")
        url, defaults = self.resolve()
        # Derived from the step, so that a repeated delivery names the same child and is deduplicated.
        run_id = self.run_id or RUN_PREFIX + attempt.idempotency_key()[:24]
        child, invoker = RunAddress(run_id, url, None, depth), Invoker(attempt.run, attempt.step)
        # Only here, so that a child which has started is replayed whatever its headers
        options = replace(self.options, headers=check_run_headers(self.headers)).over(defaults)
        options = inheriting(options, attempt.request.headers)
        attempt.report.subject = run_id
        return StartRun(child, payload.encode(), texts.seal_options(options), invoker)

    def read(self, entry: StepEntry) -> InvokeResult:
        return self.result(values.decode(entry.out))

    def result(self, fields: Mapping[str, Any]) -> InvokeResult:
        body = fields.get("body")
        is_failed, is_canceled = bool(fields.get("isFailed")), bool(fields.get("isCanceled"))
        # QStash may give the child's result parsed.
        text = body if isinstance(body, str | None) else values.dumps(body)
        what = f"The result of step {self.name!r}"
        declared = None if is_failed or is_canceled else self.returns
        return InvokeResult(chain.read(text, what, "result", declared, foreign=True), is_failed, is_canceled)
