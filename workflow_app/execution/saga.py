"""A block of steps that is undone if one of them fails."""

from collections.abc import Callable

from ..exceptions import Canceling, NonRetryableError, StepFailed, UndoFailed, UsageError
from ..protocol import errors
from ..protocol.generics import Unpack
from ..protocol.results import PARTLY_UNDONE, UNDONE
from ..protocol.settings import StepSettings
from .runner import Runner
from .steps.base import Attempt
from .steps.run import Run, RunStepOptions


class Undo(Run[object]):
    # Why the saga is being undone. Unset if its run is canceled, or has timed out.
    cause: StepFailed | None = None
    # The number of the saga's first step
    saga_start = 1

    def perform(self, attempt: Attempt) -> str | None:
        cause, history = self.cause, attempt.request.history
        ending = "timed out" if history and history.timeout_error else "was canceled"
        attempt.report.subject = f"step {cause.step!r} failed" if cause else f"the run {ending}"
        attempt.stop.heeds_cancel = False
        try:
            return super().perform(attempt)
        except Exception as error:
            is_last = attempt.request.has_no_retry_left(self.settings.retries)
            if not (is_last or issubclass(type(error), NonRetryableError)):
                raise
            raise UndoFailed(
                f"Undo {self.name!r} failed with {type(error).__name__}: {errors.message_of(error)} "
                f"(It was needed because of this: {cause or f'The run {ending}.'})"
            ) from error


class Saga:
    """What ``context.saga()`` gives. Each replay makes a new one, and registers the undos again."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._undos: list[Undo] = []

    def undo(
        self,
        name: str,
        function: Callable[[], object],
        settings: StepSettings | None = None,
        **options: "Unpack[RunStepOptions]",
    ) -> None:
        """Register a step that executes only if the saga is undone. The options are those of ``run``."""
        if self._runner.step_name or self not in self._runner.sagas:
            raise UsageError(
                f"Register undo {name!r} in the workflow itself, inside `with context.saga() as saga:` "
                "and outside any step's function."
            )
        self._undos.append(Undo(name, function, settings, **options))

    def __enter__(self) -> "Saga":
        if self._runner.step_name:
            raise UsageError("A saga cannot be inside a step. Open it in the workflow itself.")
        if not self._runner.sagas:
            self._runner.undone = ""
        self._runner.sagas.append(self)
        self.start = self._runner.number
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        runner = self._runner
        if kind and issubclass(kind, Exception) and not issubclass(kind, StepFailed):
            runner.meet_cancel()
        runner.sagas.remove(self)
        undos, self._undos = self._undos, []
        if kind and undos:
            runner.undos_left_at = runner.number
        if kind and not issubclass(kind, Exception | Canceling):  # such as the pause between two steps
            return
        if kind and issubclass(kind, StepFailed):
            assert isinstance(error, StepFailed)
            error.undone = self._execute(undos, error, error.undone)
        elif kind is Canceling or runner.is_canceled:
            self._execute(undos, None, runner.undone)
        elif runner.sagas:
            runner.sagas[-1]._undos += undos
        if runner.is_canceled:
            raise Canceling

    def has_undo(self, name: str) -> bool:
        return any(undo.name == name for undo in self._undos)

    def _execute(self, undos: list[Undo], cause: StepFailed | None, note: str) -> str:
        """``note`` says how the undos of inner sagas went. Returns the same with these."""
        runner = self._runner
        for undo in reversed(undos):
            undo.cause, undo.saga_start, runner.undos_left_at = cause, self.start, runner.number
            try:
                runner.steps([undo])
            except StepFailed:  # only an undo that asks for it has its failure recorded
                note = PARTLY_UNDONE
            runner.undone = note = note or UNDONE
        return note
