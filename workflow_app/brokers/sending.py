"""How the client sends triggers and events: in batches, with the caller's transaction, noting their fate."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from ..conf import MEGABYTE
from ..exceptions import BrokerError
from ..host.database import after_commit
from ..host.targets import workflow_name
from ..host.uncommitted import note_uncommitted
from ..models import lineage
from ..protocol.commands import Notify, StartRun
from ..protocol.messages import RunAddress
from ..protocol.names import RunId
from ..reporting.reports import RunState
from . import get_broker
from .base import OutcomeUnknown, PartlyPublished, Published
from .features import Feature
from .notifications import woken
from .outbox import submit
from .results import EventOutcome, Woken

logger = logging.getLogger("workflow_app")

BATCH_LENGTH = 100
# On the engine, once workers have this many to go on with
LONG_BATCH_LENGTH = 1000
BATCH_BYTES = MEGABYTE


def start_runs(starts: list[StartRun], progress: Callable[[int], object] | None) -> list[RunId]:
    run_ids: list[RunId] = []
    for batch in _batches(starts):
        ids = [RunId(start.run.run_id) for start in batch]
        replies = submit(batch, partial(_publish, ids, len(starts) - len(run_ids)))
        # Outside the send, where an error of the caller's would leave sent runs in the outbox
        if progress and replies:
            progress(len(batch))
        elif progress:
            after_commit(partial(progress, len(batch)))
        run_ids += ids
    note_uncommitted(run_ids)
    return run_ids


def _publish(ids: list[RunId], left: int, batch: list[StartRun]) -> list[Published]:
    try:
        replies = get_broker().publish(batch)
    except PartlyPublished as error:
        failed = [start.run.run_id for index, start in enumerate(batch) if index not in error.accepted]
        rest = f", nor the {left - len(batch)} after {batch[-1].run.run_id}" if left > len(batch) else ""
        error.args = (
            f"These runs may not have started: {', '.join(failed)}{rest}. The others have. {error}",
        )
        raise
    except BrokerError as error:
        rest = f" and the {left - 1} after it" if left > 1 else ""
        error.args = (f"Run {batch[0].run.run_id}{rest} may not have started. {error}",)
        raise
    for index, (start, reply) in enumerate(zip(batch, replies, strict=True)):
        # If it was put off, the caller has the id already.
        ids[index].created = not reply.deduplicated
        if reply.holder and start.options.debounce:
            ids[index] = RunId(reply.holder.run_id)
            ids[index].created = False
        elif reply.deduplicated:
            _warn_of_other_holder(start.run, reply)
    return replies


def _warn_of_other_holder(run: RunAddress, reply: Published) -> None:
    for holder in [reply.holder] if reply.holder else lineage.live_runs(run_id=run.run_id)[:1]:
        if (wanted := workflow_name(run.url)) != (other := workflow_name(holder.url)):
            logger.warning("No run of %s starts, since a run of %s has the id %s.", wanted, other, run.run_id)


def _batches(starts: Iterable[StartRun]) -> Iterator[list[StartRun]]:
    batch: list[StartRun] = []
    size, length = 0, BATCH_LENGTH
    for sent, start in enumerate(starts):
        if batch and (len(batch) == length or size + len(start.body) > BATCH_BYTES):
            yield batch
            batch, size = [], 0
            if sent >= LONG_BATCH_LENGTH and Feature.LOCAL_RUNS.is_active:
                length = LONG_BATCH_LENGTH
        batch.append(start)
        size += len(start.body)
    if batch:
        yield batch


def send_event(event: Notify) -> Woken | None:
    return submit([event], _notify)


def _notify(events: list[Notify]) -> Woken:
    [event] = events
    try:
        found = woken(get_broker().notify(event))
    except BrokerError as error:
        whom = f" to run {event.run_id}" if event.run_id else ""
        fate = "may not have been" if isinstance(error, OutcomeUnknown) else "was not"
        error.args = (f"Event {event.event_id!r} {fate} sent{whom}. {error}",)
        raise
    if not (found.outcome or found.errors):
        found.outcome = _recorded_outcome(event.run_id) if event.run_id else "lost"
    return found


def _recorded_outcome(run_id: str) -> EventOutcome | None:
    """QStash does not say whether it kept an event."""
    record = lineage.newest_record(lineage.successors([run_id], asks_engine=False).get(run_id, run_id))
    if record is None or record.state == RunState.FAILED:
        return None
    return "ended" if record.has_ended else "kept"
