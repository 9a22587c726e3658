"""Every error that the app raises, divided by who is at fault."""

from datetime import timedelta

from .protocol.durations import to_seconds


class WorkflowError(Exception):
    """The base of the app's errors."""


class NonRetryableError(WorkflowError):
    """Raise this to fail the run at once, whatever retries are left."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


class RetryAfterError(WorkflowError):
    """Raise this to choose when the next attempt starts. It uses up a retry."""

    def __init__(self, message: str, retry_after: float | timedelta | str) -> None:
        super().__init__(message, retry_after)
        self.retry_after = to_seconds(retry_after)

    def __str__(self) -> str:
        return str(self.args[0])


class StepFailed(WorkflowError):
    """A step's failure was recorded, by ``catch``, ``catch_exhausted`` or a saga. Raised on every replay."""

    # Once it has left a saga that had undos: a sentence on how those went
    undone = ""

    def __init__(self, step: str, type: str, message: str) -> None:
        super().__init__(step, type, message)
        self.step = step
        self.type = type
        self.message = message

    def __str__(self) -> str:
        return f"Step {self.step!r} failed with {self.type}: {self.message}"


class RunNotFound(WorkflowError, LookupError):
    """The broker knows no run of that id."""

    def __init__(self, run_id: str) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"The broker knows no run {self.run_id}. Check the id; it may have been pruned."


class RunIdTaken(WorkflowError, ValueError):
    """A trigger has started nothing, since a run of another workflow has its id."""


class RunTimeout(NonRetryableError):
    """A run did not end within its ``run_timeout``."""


class RunFailed(WorkflowError):
    """The run whose result was asked for has failed."""

    def __init__(self, run_id: str, error: str, step: str | None = None) -> None:
        super().__init__(run_id, error, step)
        self.run_id = run_id
        self.error = error
        self.step = step

    def __str__(self) -> str:
        return f"Run {self.run_id} failed: {self.error}"


class RunCanceled(WorkflowError):
    """The run whose result was asked for was canceled."""

    def __init__(self, run_id: str) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"Run {self.run_id} was canceled."


class StepTimeout(WorkflowError):
    """An attempt took longer than its step's ``timeout``. It is retried like any other failure."""


class UndoFailed(NonRetryableError):
    """An undo has failed for good. Its message also names the failure that it was undoing."""


class Canceling(BaseException):
    """Unwinds a canceled workflow through its sagas. ``except Exception`` lets it pass."""


class UsageError(NonRetryableError):
    """The workflow breaks a rule or a limit, so that another attempt would do the same."""


class UnsupportedFeature(UsageError):
    """The broker lacks a feature. The message names it, and the way round it."""


class InvalidValue(UsageError, ValueError):
    """A value cannot travel: it is not JSON, or is too large or too deep."""


class ValueUnavailable(WorkflowError):
    """A large value cannot be saved or fetched just now."""


class UnreadableValue(ValueUnavailable, UsageError):
    """A stored value lacks its key or its file. The run can be resumed once that is restored."""


class WrongType(UnreadableValue, InvalidValue):
    """A value does not fit its declared type."""


class DivergenceError(WorkflowError):
    """Today's code does not declare the steps that the run has recorded."""

    def __init__(self, position: int, expected: str, found: str, location: str = "") -> None:
        super().__init__(position, expected, found, location)
        self.position = position
        self.expected = expected
        self.found = found
        self.location = location

    def __str__(self) -> str:
        where = f" ({self.location})" if self.location else ""
        return (
            f"The workflow diverges from its history at step {self.position}: expected {self.expected}, "
            f"found {self.found}{where}. Roll the change back, or guard it with context.patched()."
        )


class UnknownWorkflow(WorkflowError, ValueError):
    """A target names no workflow of this project."""


class ProtocolError(WorkflowError):
    """A request or a reply does not follow the protocol."""


class SignatureError(WorkflowError):
    """A request does not prove that it comes from the broker."""


class BrokerError(WorkflowError):
    """The broker refused an operation, or could not be reached (``status`` is then ``None``)."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the broker would answer the same request in the same way again."""
        return self.status is not None and self.status < 500 and self.status not in (408, 429)
