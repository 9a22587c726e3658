"""What a context asks of whatever runs the workflow, and the runners that execute nothing."""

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


class Runner:
    """The executor overrides these defaults, which refuse every step, as ``on_failure`` needs."""

    # Of the current delivery, which need not be the one that the workflow's call began with
    request: Request

    def __init__(self) -> None:
        # The sagas that the workflow is in, outermost first
        self.sagas: list[Saga] = []
        # The number of the step at which a saga was left with undos that have not executed
        self.undos_left_at: int | None = None
        # A sentence on how the undos of the latest outermost saga went, if it had any
        self.undone = ""

    @property
    def number(self) -> int:
        """Of the step that the workflow declares next."""
        return 1

    def meet_cancel(self) -> None:
        """An error leaves a saga. If the run is canceled, and would never get past that, the undos begin."""

    def steps(self, steps: Sequence[Step[Any]]) -> list[Any]:
        """The results of one step or of a group, if the workflow may go on with them."""
        self.cancel()

    def cancel(self) -> NoReturn:
        raise UsageError("on_failure cannot use steps, since its run is over. Trigger another workflow.")

    @property
    def is_canceled(self) -> bool:
        """Whether the workflow has met a cancel, after which only undos execute."""
        return False

    @property
    def should_stop(self) -> bool:
        return False

    @property
    def step_name(self) -> str | None:
        """The name of the step that is executing, if one is."""
        return None

    def leaves_logging(self) -> bool:
        """Whether to drop a log line, because an earlier replay has logged it or the next one will."""
        return False

    def progress(self, value: object, step: str = "") -> None:
        """Between steps, ``step`` names what it is about."""

    def emit(self, value: object) -> None:
        raise UsageError("context.emit() belongs to a step: call it inside the step's function.")

    def peek(self, ahead: int) -> StepEntry | None:
        """The result of the step that is so many after the next, if the workflow may ``skip`` to it."""
        return None

    def skip(self, name: str, count: int) -> None:
        pass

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

    def cancel(self) -> NoReturn:
        self.reached_step = True
        raise Pause
