"""Publishes what a pass has made, and finds out what a refusal means."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..brokers.base import Publisher
from ..exceptions import BrokerError
from ..protocol.commands import RequestSettings, SaveStep
from ..protocol.history import requested_step
from ..protocol.messages import RunAddress
from ..protocol.settings import NO_SETTINGS, StepSettings


class RunIsOver(Exception):
    """The broker takes no more messages for this run: it was canceled, or has failed."""


def _raise_if_over(broker: Publisher, run: RunAddress, error: BrokerError) -> None:
    """A 400 usually means that the run has ended. If it has not, silence would leave it stuck."""
    if error.status == 400 and broker.history(run.run_id) is None:
        raise RunIsOver from error


@contextmanager
def unless_over(broker: Publisher, run: RunAddress) -> Iterator[None]:
    try:
        yield
    except BrokerError as error:
        _raise_if_over(broker, run, error)
        raise


def save(broker: Publisher, result: SaveStep) -> None:
    try:
        broker.publish([result])
    except BrokerError as error:
        _raise_if_over(broker, result.run, error)
        if not (error.is_refusal and result.settings):
            raise
        # The next step will ask for its settings itself, and the refusal will fall on it.
        save(broker, replace(result, settings=NO_SETTINGS))


def request_settings(broker: Publisher, run: RunAddress, number: int, settings: StepSettings) -> str:
    """Publish a step-config request. If an earlier copy stands in for it, return what the broker did."""
    try:
        [published] = broker.publish([RequestSettings.of(run, number, settings)])
    except BrokerError as error:
        if error.status != 400:
            raise
        entries = broker.history(run.run_id)
        if entries is None:
            raise RunIsOver from error
        if not any(requested_step(entry) == number for entry in entries):
            raise
        return "refused"
    return "deduplicated" if published.deduplicated else ""
