"""How the client retries: it finds the failed run of an id, unless a newer run has that id."""

from contextlib import suppress

from ..exceptions import BrokerError
from ..protocol.names import full_run_id
from ..protocol.options import RunOptions
from ..protocol.results import UNDONE
from .base import Broker
from .features import Feature, usable
from .results import FailedRun, RunFilter


def retry(broker: Broker, run_id: str, overrides: RunOptions, *, restart: bool) -> str:
    failed = find_failed(broker, run_id)
    if failed.message.endswith(UNDONE) and not restart:
        raise BrokerError(f"Run {failed.run_id} cannot be resumed, as its saga was undone. Restart it.", 409)
    if _is_used_again(broker, failed.run_id, failed.address.created_ms):
        raise BrokerError(
            f"Run {failed.run_id} is not retried, since a newer run has its id and may have "
            "done its work. Trigger a new run, or discard() the failed one.",
            409,
        )
    return broker.retry(failed, usable(overrides), restart=restart).run_id


def discard(broker: Broker, run_id: str) -> None:
    from ..models.lineage import note_discarded  # here, so that a models module can use a client

    failed = find_failed(broker, run_id)
    broker.discard([failed.dlq_id])
    note_discarded(failed.address)


def find_failed(broker: Broker, run_id: str) -> FailedRun:
    full_id = full_run_id(run_id)
    failed = [run for run in broker.failed(RunFilter([full_id])) if run.run_id == full_id]
    if not failed:
        message = f"Run {full_id} is not among the failed runs: it has not failed, or was retried already."
        if not Feature.LOCAL_RUNS.is_active:
            message += " QStash also deletes failed runs, on some plans after days. Then trigger a new run."
        raise BrokerError(message, 404)
    return max(failed, key=lambda run: run.address.created_ms or 0)


def _is_used_again(broker: Broker, run_id: str, created_ms: int | None) -> bool:
    from ..models.lineage import has_younger_namesake  # here, so that a models module can use a client

    if not created_ms:
        return False
    with suppress(BrokerError):  # QStash keeps its logs apart, and a retry must not depend on them
        if any((log.address.created_ms or 0) > created_ms for log in broker.logs(RunFilter([run_id]))):
            return True
    return has_younger_namesake(run_id, created_ms)
