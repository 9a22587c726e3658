"""The step that starts a child run for each of many payloads, and waits for them all."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from itertools import islice
from typing import Any

from ...brokers.features import Feature
from ...codecs import chain
from ...conf import conf
from ...exceptions import UsageError
from ...host import targets
from ...protocol import values
from ...protocol.commands import StartMap
from ...protocol.history import INVOKE, MAP, StepEntry
from ..rules import MAX_GROUP_SIZE
from ..runner import Runner
from .base import Attempt, RemoteStep
from .invoke import Invoke, InvokeResult

MAX_CHILDREN = 100_000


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
