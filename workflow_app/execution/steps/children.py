"""The steps that start other runs: a child, a child for each of many payloads, or the next generation."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, cast

from ...codecs import chain, encryption
from ...conf import conf
from ...exceptions import UsageError
from ...host import targets
from ...middleware import continuing, inheriting
from ...protocol import headers as h
from ...protocol import values
from ...protocol.commands import MAX_INVOKE_DEPTH, Contender, ContinueRun, Invoker, StartMap, StartRun
from ...protocol.generics import Unpack, Value
from ...protocol.history import CONTINUE, INVOKE, MAP, StepEntry
from ...protocol.messages import RunAddress
from ...protocol.names import RUN_PREFIX, Key, full_run_id
from ...protocol.options import ChildOptions, RunOptions, check_run_headers
from ..broker import Feature, usable
from ..executor import MAX_GROUP_SIZE
from ..runner import Runner
from .base import Attempt, RemoteStep

if TYPE_CHECKING:
    from ...views import WorkflowView

P = TypeVar("P")

MAX_CHILDREN = 100_000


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
        target: "type[WorkflowView[P, Any]] | targets.Enqueueable | str",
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
        attempt.broker.publish([self._start(attempt)])

    def contender(self, attempt: Attempt) -> Contender:
        return Contender(attempt.step, start=self._start(attempt))

    def _start(self, attempt: Attempt) -> StartRun:
        start = self.start_without_payload(attempt)
        payload = chain.write_payload(self.payload, f"The payload of step {self.name!r}", start.run.url)
        attempt.report.subject = start.run.run_id
        return replace(start, body=payload.encode())

    def start_without_payload(self, attempt: Attempt) -> StartRun:
        try:
            url, defaults = targets.resolve(self.target)
        except ValueError as error:  # another attempt would have the same target
            raise UsageError(f"Step {self.name!r} cannot start its child. {error}") from error
        depth = attempt.run.invoke_count + 1
        if depth > MAX_INVOKE_DEPTH:
            raise UsageError(f"Step {self.name!r} would nest runs more than {MAX_INVOKE_DEPTH} levels deep.")
        # Derived from the step, so that a repeated delivery names the same child and is deduplicated.
        run_id = self.run_id or RUN_PREFIX + attempt.idempotency_key()[:24]
        # The headers are checked only now, so that a child which has started is replayed whatever they are.
        options = replace(self.options, headers=check_run_headers(self.headers)).over(defaults)
        options = encryption.seal_options(inheriting(options, attempt.request.headers))
        child = RunAddress(run_id, url, None, depth)
        return StartRun(child, b"null", options, Invoker(attempt.run, attempt.step))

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


class Map(RemoteStep[list[InvokeResult]]):
    """One step on the engine. On QStash, a group with a copy of ``child`` for each payload."""

    kind = MAP

    def __init__(self, child: Invoke, payloads: Iterable[Any], parallelism: int | None) -> None:
        super().__init__(child.name)
        self.child = child
        self.payloads: Any = payloads
        self.parallelism = parallelism

    def results(self, runner: Runner) -> list[InvokeResult]:
        # The payloads are often a query, which a replay must not repeat.
        if entry := runner.recorded(self.name, MAP):
            return runner.read(self.read, entry)
        self._check_arguments()
        # A history from another broker, such as an export, keeps its form.
        kind = runner.next_kind(self.name)
        is_one_step = kind == MAP or (kind != INVOKE and Feature.LARGE_MAPS.is_active)
        if kind is None or not is_one_step:
            if self.parallelism:
                Feature.MAP_PARALLELISM.require()
            if len(self.payloads) > MAX_GROUP_SIZE:
                Feature.LARGE_MAPS.require()
        if is_one_step:
            return cast(list[InvokeResult], runner.steps([self])[0])
        members = [copy(self.child) for _ in self.payloads]
        for member, payload in zip(members, self.payloads, strict=True):
            member.payload = payload
        return runner.steps(members)

    def _check_arguments(self) -> None:
        """It also makes a list of the payloads."""
        name, payloads, limit = self.name, self.payloads, self.parallelism
        if limit is not None and (type(limit) is not int or limit < 1):
            raise UsageError(
                f"parallelism= of step {name!r} must be a whole number above 0, or None, not {limit!r:.80}."
            )
        if isinstance(payloads, str | bytes | Mapping) or not isinstance(payloads, Iterable):
            raise UsageError(
                f"Step {name!r} needs a list of payloads, one for each child, not {type(payloads).__name__}."
            )
        self.payloads = list(islice(payloads, MAX_CHILDREN + 1))
        if len(self.payloads) > MAX_CHILDREN:
            raise UsageError(
                f"Step {name!r} has more than {MAX_CHILDREN:,} payloads. Give each child several items."
            )

    def check_features(self) -> None:
        self.child.check_features()

    def send(self, attempt: Attempt) -> None:
        child = self.child.start_without_payload(attempt)
        declared = targets.declared_type(child.run.url, "payload_type")
        payloads, size = [], 0
        for index, payload in enumerate(self.payloads):
            text = chain.write(payload, f"Payload {index} of step {self.name!r}", "payload", declared)
            payloads.append(text)
            if (size := size + len(text)) > conf.MAX_HISTORY_SIZE:
                raise UsageError(
                    f"The payloads of step {self.name!r} are above the limit of {conf.MAX_HISTORY_SIZE:,} "
                    "bytes (MAX_HISTORY_SIZE). Pass ids, and let each child load its data."
                )
        attempt.report.subject = f"{len(payloads)} {child.run.run_id}_"
        attempt.broker.control(StartMap(attempt.run, attempt.step, child, payloads, self.parallelism))

    def read(self, entry: StepEntry) -> list[InvokeResult]:
        if entry.out is None:
            raise UsageError(
                f"The results of step {self.name!r} are above the limit of {conf.MAX_HISTORY_SIZE:,} bytes "
                "(MAX_HISTORY_SIZE). Return less from its children."
            )
        return [self.child.result(fields) for fields in values.loads(entry.out)]


class ContinueAsNew(RemoteStep[NoReturn]):
    kind = CONTINUE

    def __init__(self, payload: Any) -> None:
        super().__init__("continue_as_new")
        self.payload = payload

    def check_features(self) -> None:
        Feature.CONTINUE_AS_NEW.require()

    def send(self, attempt: Attempt) -> None:
        payload = chain.write_payload(self.payload, "The payload of continue_as_new()", attempt.run.url)
        headers = continuing(attempt.request.headers)
        attempt.broker.control(ContinueRun(attempt.run, attempt.step, payload.encode(), headers))

    def read(self, entry: StepEntry) -> NoReturn:
        raise UsageError(
            "continue_as_new() has no result, so it cannot be stubbed. Stub the steps before it."
        )
