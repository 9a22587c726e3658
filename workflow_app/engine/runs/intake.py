"""What the engine does with a run's commands: it checks them, ends loops, and carries them out."""

from collections.abc import Sequence

from ...conf import conf
from ...exceptions import BrokerError, InvalidValue
from ...execution.broker import Published
from ...models import EngineMessage, EngineRun
from ...protocol import values
from ...protocol.answers import QUOTA_EXCEEDED
from ...protocol.commands import (
    MAX_INVOKE_DEPTH,
    Care,
    Control,
    Publication,
    RequestSettings,
    SendCall,
    SendMessage,
    StartMap,
    StartRace,
    StartRun,
)
from ...protocol.history import STEP, STEP_CONFIG, TO_CALLBACK, to_base64
from ...protocol.names import check_labels, check_run_id
from ..store import formats, runs
from ..store.histories import load_history
from ..store.transaction import Transaction
from . import children, lifecycle, successors

Kind = EngineMessage.Kind

# A call in a group leaves four entries. The fifth leaves room for repeats.
ENTRIES_PER_STEP = 5


class OverLimit(BrokerError):
    """The run has outgrown a limit, and must fail."""

    def __init__(self, message: str) -> None:
        super().__init__(message, QUOTA_EXCEEDED)


def check_size(body: bytes, what: str) -> None:
    try:
        values.check_size(len(body), what, conf.MAX_MESSAGE_SIZE)
    except InvalidValue as error:
        raise BrokerError(str(error), QUOTA_EXCEEDED) from None


def check(commands: Sequence[Publication]) -> None:
    """Every check that needs no database, so that a buffered command is refused when it is published."""
    for command in commands:
        check_size(command.body, "The message")
        if isinstance(command, SendMessage):
            continue
        if (depth := command.run.invoke_count) > MAX_INVOKE_DEPTH:
            raise BrokerError(
                f"Runs may be nested {MAX_INVOKE_DEPTH} levels deep, not {depth}.", QUOTA_EXCEEDED
            )
        if isinstance(command, StartRun) and not command.has_new_id:
            try:  # the view takes these from a request
                check_run_id(command.run.run_id)
                check_labels(command.options.labels)
            except ValueError as error:
                raise BrokerError(str(error), 400) from None


class GrowthLimit:
    """The backstop that ends every loop: a history cannot grow for ever."""

    def __init__(self) -> None:
        self._steps, self._size = conf.MAX_STEPS, conf.MAX_HISTORY_SIZE

    def outgrown(self, entry_count: int, size: int) -> OverLimit | None:
        if entry_count > 1 + ENTRIES_PER_STEP * self._steps:
            return OverLimit(
                f"The run's history has more than {ENTRIES_PER_STEP} entries for each of the "
                f"{self._steps:,} steps allowed (MAX_STEPS). Its workflow may be looping."
            )
        return OverLimit(str(values.history_too_large(self._size))) if size > self._size else None


def check_growth(run: EngineRun, publications: Sequence[Publication]) -> None:
    added = sum([len(each.body) * 4 // 3 for each in publications if not isinstance(each, StartRun)])
    if error := GrowthLimit().outgrown(run.entry_count + len(publications), run.size + added):
        raise error


def accept(transaction: Transaction, run: EngineRun, command: Publication) -> Published:
    """Take a message that a live run's workflow has published."""
    if isinstance(command, StartRun | SendMessage):
        return lifecycle.start(transaction, [command], run if lifecycle.invoker_of(command) else None)[0]
    due, settings = command.timing.due(transaction.now), command.settings
    if isinstance(command, SendCall):
        entry = transaction.append(run, command.body, TO_CALLBACK)
        details, lane = formats.call_details(command), EngineMessage.Lane.CALLS
        transaction.enqueue(run, Kind.CALL, settings, due=due, lane=lane, details=details)
        return Published(entry.message_id)
    if isinstance(command, RequestSettings) and (earlier := _earlier_request(transaction, run, command)):
        return Published(earlier, deduplicated=True)
    entry = transaction.append(
        run, command.body, STEP_CONFIG if isinstance(command, RequestSettings) else STEP
    )
    transaction.enqueue(run, Kind.DELIVERY, settings.over(run.settings), due=due, marker=bool(settings))
    return Published(entry.message_id)


def begin_step(transaction: Transaction, run: EngineRun, command: Control) -> None:
    """Begin one of the steps that only the engine knows."""
    if isinstance(command, StartRace):
        children.begin_race(transaction, run, command)
    elif isinstance(command, StartMap):
        children.begin_map(transaction, run, command)
    else:
        successors.begin_generation(transaction, run, command)


def has_begun(run: EngineRun, command: Control) -> bool:
    """A delivery over HTTP may come twice, as its answer does not commit with its commands."""
    history, number = load_history(run), command.step.number
    return bool(history.plan(number) or history.result(number))


def _earlier_request(transaction: Transaction, run: EngineRun, request: RequestSettings) -> str | None:
    """The other two backstops: a step-config request is deduplicated, and never follows another."""
    if run.entry_count == 1:
        return None
    transaction.flush()
    earlier = runs.entries_of_type(transaction.sql, run.id, STEP_CONFIG)
    # A cancel has dropped the messages of earlier requests.
    if request.deduplicates and run.care < Care.UNDOING:
        body = to_base64(request.body)
        for entry in earlier:
            if entry.body == body:
                return entry.message_id
    if earlier and earlier[-1].position == run.entry_count - 1:
        raise BrokerError("The run's last entry is a step-config request already.", 400)
    return None
