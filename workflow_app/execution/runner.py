"""What a context asks of whatever runs the workflow, and the runners that execute nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ..exceptions import UsageError
from ..protocol.history import StepEntry
from ..protocol.requests import Request
from .steps.base import Step

if TYPE_CHECKING:
    from .saga import Saga

T = TypeVar("T")


class Pause(BaseException):
    """Unwinds the workflow when its delivery has done its part. ``except Exception`` lets it pass."""


class Runner(ABC):
    # Of the delivery in hand, which need not be the one that the call began with
    request: Request | None = None

    def __init__(self) -> None:
        # Those that the workflow is in, outermost first
        self.sagas: list[Saga] = []

    @abstractmethod
    def steps(self, steps: Sequence[Step[Any]]) -> list[Any]:
        """The results of one step or of a group, if the workflow may go on with them."""

    @abstractmethod
    def cancel(self) -> NoReturn: ...

    @property
    def is_canceled(self) -> bool:
        """Whether the workflow has met a cancel, after which only undos execute."""
        return False

    @property
    def should_stop(self) -> bool:
        return False

    @property
    def step_name(self) -> str | None:
        """Of the step that is executing."""
        return None

    def leaves_logging(self) -> bool:
        """Whether a line from the code in hand was logged by an earlier pass, or will be by the next."""
        return False

    def progress(self, value: object) -> None:
        raise UsageError("context.progress() belongs to a step: call it inside the step's function.")

    def recorded(self, name: str, kind: str) -> StepEntry | None:
        """A shortcut past ``steps`` for a step that has its result."""
        return None

    def next_kind(self, name: str) -> str | None:
        """The kind that the history has for the next step, if that has this name."""
        return None

    def read(self, reader: Callable[..., T], *arguments: Any) -> T:
        """The workflow's value for a recorded result."""
        return reader(*arguments)

    def fail(self, error: Exception, *, final: bool = False) -> NoReturn:
        """End the attempt with this error, which the workflow cannot catch."""
        raise error

    def passed_before(self, marker: str) -> bool:
        return False

    def idempotency_key(self) -> str:
        raise UsageError("context.idempotency_key belongs to a step: read it inside the step's function.")


class DryRun(Runner):
    """Stops the workflow at its first step. One that returns sooner rejects the request."""

    reached_step = False

    def leaves_logging(self) -> bool:
        return True

    def steps(self, steps: Sequence[Step[Any]]) -> NoReturn:
        self.cancel()

    def cancel(self) -> NoReturn:
        self.reached_step = True
        raise Pause


class AfterFailure(Runner):
    def steps(self, steps: Sequence[Step[Any]]) -> NoReturn:
        self.cancel()

    def cancel(self) -> NoReturn:
        raise UsageError("on_failure cannot use steps, since its run is over. Trigger another workflow.")
