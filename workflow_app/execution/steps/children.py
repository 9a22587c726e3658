"""The steps that start other runs: a child, a child for each of many payloads, or the next generation."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from ...codecs import chain, encryption
from ...conf import conf
from ...exceptions import UsageError
from ...host import targets
from ...middleware import continuing, inheriting
from ...protocol import headers as h
from ...protocol import values
from ...protocol.commands import MAX_INVOKE_DEPTH, Contender, ContinueRun, Invoker, StartMap, StartRun
from ...protocol.generics import Value
from ...protocol.history import CONTINUE, INVOKE, MAP, StepEntry
from ...protocol.messages import RunAddress
from ...protocol.names import RUN_PREFIX, Key, full_run_id
from ...protocol.options import ChildOptions, RunOptions, check_run_headers
from ..broker import Feature, usable
from ..executor import MAX_GROUP_SIZE
from ..runner import Runner
from .base import Attempt, RemoteStep

if TYPE_CHECKING:
    from typing_extensions import Unpack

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
        return StartRun(child, payload.encode(), encryption.seal_options(options), invoker)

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
    kind = MAP

    def __init__(self, child: Invoke, payloads: Sequence[Any], parallelism: int | None) -> None:
        super().__init__(child.name)
        self.child = child
        self.payloads = payloads
        self.parallelism = parallelism

    def check_features(self) -> None:
        self.child.check_features()

    def send(self, attempt: Attempt) -> None:
        url = self.child.resolve()[0]
        declared = targets.declared_type(url, "payload_type")
        payloads, size = [], 0
        for index, payload in enumerate(self.payloads):
            payloads.append(
                chain.write(payload, f"Payload {index} of step {self.name!r}", "payload", declared)
            )
            if (size := size + len(payloads[-1])) > conf.MAX_HISTORY_SIZE:
                raise UsageError(
                    f"The payloads of step {self.name!r} are above the limit of {conf.MAX_HISTORY_SIZE:,} "
                    "bytes (MAX_HISTORY_SIZE). Pass ids, and let each child load its data."
                )
        child = self.child.start_with(attempt, "null")
        attempt.report.subject = f"{len(payloads)} {child.run.run_id}_"
        attempt.broker.control(StartMap(attempt.run, attempt.step, child, payloads, self.parallelism))

    def read(self, entry: StepEntry) -> list[InvokeResult]:
        return _read(self.child, entry)


def map_children(
    runner: Runner, child: Invoke, payloads: Iterable[Any], parallelism: int | None
) -> list[InvokeResult]:
    # The payloads are often a query, which a replay must not repeat.
    if entry := runner.recorded(child.name, MAP):
        return runner.read(_read, child, entry)
    listed = _checked(child.name, payloads, parallelism)
    # A history from another broker, such as an export, keeps its form.
    kind = runner.next_kind(child.name)
    if kind == MAP or (kind != INVOKE and Feature.LARGE_MAPS.is_active):
        if kind is None:
            _check_features(listed, parallelism)
        results: list[InvokeResult] = runner.steps([Map(child, listed, parallelism)])[0]
        return results
    _check_features(listed, parallelism)
    return runner.steps([_with_payload(child, payload) for payload in listed])


def _checked(name: str, payloads: Iterable[Any], parallelism: object) -> list[Any]:
    if parallelism is not None and (type(parallelism) is not int or parallelism < 1):
        raise UsageError(
            f"parallelism= of step {name!r} must be a whole number above 0, or None, not {parallelism!r:.80}."
        )
    if isinstance(payloads, str | bytes | Mapping) or not isinstance(payloads, Iterable):
        raise UsageError(
            f"Step {name!r} needs a list of payloads, one for each child, not {type(payloads).__name__}."
        )
    listed = list(islice(payloads, MAX_CHILDREN + 1))
    if len(listed) > MAX_CHILDREN:
        raise UsageError(
            f"Step {name!r} has more than {MAX_CHILDREN:,} payloads. Give each child several items."
        )
    return listed


def _check_features(payloads: list[Any], parallelism: int | None) -> None:
    if parallelism:
        Feature.MAP_PARALLELISM.require()
    if len(payloads) > MAX_GROUP_SIZE:
        Feature.LARGE_MAPS.require()


def _with_payload(child: Invoke, payload: Any) -> Invoke:
    member = copy(child)
    member.payload = payload
    return member


def _read(child: Invoke, entry: StepEntry) -> list[InvokeResult]:
    if entry.out is None:
        raise UsageError(
            f"The results of step {entry.name!r} are above the limit of {conf.MAX_HISTORY_SIZE:,} bytes "
            "(MAX_HISTORY_SIZE). Return less from its children."
        )
    return [child.result(fields) for fields in values.loads(entry.out)]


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
