"""What type checkers are told of the steps that take ``returns=``.

Without it, a result has been through JSON, so only what survives that keeps its type.
"""

from collections.abc import Awaitable, Callable, Iterable
from datetime import date, time, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast, overload
from uuid import UUID

from ..protocol.durations import Duration
from ..protocol.names import Key
from ..protocol.options import ChildOptions
from ..protocol.settings import StepSettings
from .steps.children import InvokeResult
from .steps.events import EventResult
from .steps.run import RunStepOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ..views import WorkflowView

T = TypeVar("T")
P = TypeVar("P")
# Constrained, not bound: an enum of strings comes back as a string.
Scalar = TypeVar("Scalar", bool, int, float, str, None)
Spelled = Decimal | date | time | timedelta | UUID


class RunMethod(Protocol):
    @overload
    def __call__(
        self,
        name: str,
        function: Callable[[], object],
        settings: StepSettings | None = None,
        *,
        returns: type[T],
        **options: "Unpack[RunStepOptions]",
    ) -> T: ...
    @overload
    def __call__(
        self,
        name: str,
        function: Callable[[], Awaitable[Spelled]],
        settings: StepSettings | None = None,
        **options: "Unpack[RunStepOptions]",
    ) -> str: ...
    @overload
    def __call__(
        self,
        name: str,
        function: Callable[[], Spelled],
        settings: StepSettings | None = None,
        **options: "Unpack[RunStepOptions]",
    ) -> str: ...
    @overload
    def __call__(
        self,
        name: str,
        function: Callable[[], Awaitable[Scalar]],
        settings: StepSettings | None = None,
        **options: "Unpack[RunStepOptions]",
    ) -> Scalar: ...
    @overload
    def __call__(
        self,
        name: str,
        function: Callable[[], Scalar],
        settings: StepSettings | None = None,
        **options: "Unpack[RunStepOptions]",
    ) -> Scalar: ...
    @overload
    def __call__(
        self,
        name: str,
        function: Callable[[], list[Scalar]],
        settings: StepSettings | None = None,
        **options: "Unpack[RunStepOptions]",
    ) -> list[Scalar]: ...
    @overload
    def __call__(
        self,
        name: str,
        function: Callable[[], dict[str, Scalar]],
        settings: StepSettings | None = None,
        **options: "Unpack[RunStepOptions]",
    ) -> dict[str, Scalar]: ...
    @overload
    def __call__(
        self,
        name: str,
        function: Callable[[], object],
        settings: StepSettings | None = None,
        *,
        returns: object = None,
        **options: "Unpack[RunStepOptions]",
    ) -> Any: ...


class WaitMethod(Protocol):
    @overload
    def __call__(
        self, name: str, event_id: Key, *, timeout: Duration = "7d", returns: type[T]
    ) -> EventResult[T | None]: ...
    @overload
    def __call__(
        self, name: str, event_id: Key, *, timeout: Duration = "7d", returns: object = None
    ) -> EventResult[Any]: ...


class InvokeMethod(Protocol):
    @overload
    def __call__(
        self,
        name: str,
        target: "type[WorkflowView[P, Any]] | str",
        payload: P | None = None,
        *,
        run_id: Key | None = None,
        returns: type[T],
        **options: "Unpack[ChildOptions]",
    ) -> InvokeResult[T]: ...
    @overload
    def __call__(
        self,
        name: str,
        target: "type[WorkflowView[P, Any]] | str",
        payload: P | None = None,
        *,
        run_id: Key | None = None,
        returns: object = None,
        **options: "Unpack[ChildOptions]",
    ) -> InvokeResult[Any]: ...


class MapMethod(Protocol):
    @overload
    def __call__(
        self,
        name: str,
        target: "type[WorkflowView[P, Any]] | str",
        payloads: Iterable[P],
        *,
        parallelism: int | None = None,
        returns: type[T],
        **options: "Unpack[ChildOptions]",
    ) -> list[InvokeResult[T]]: ...
    @overload
    def __call__(
        self,
        name: str,
        target: "type[WorkflowView[P, Any]] | str",
        payloads: Iterable[P],
        *,
        parallelism: int | None = None,
        returns: object = None,
        **options: "Unpack[ChildOptions]",
    ) -> list[InvokeResult[Any]]: ...


class Seen(Generic[T]):
    """``@Seen[RunMethod]()`` gives a method that type, and changes nothing else."""

    def __call__(self, method: Callable[..., Any]) -> T:
        return cast(T, method)
