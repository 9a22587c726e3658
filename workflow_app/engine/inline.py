"""Drives a dispatcher in the caller's own thread, one delivery at a time."""

from collections.abc import Iterator

from .. import clock, signals
from ..models import EngineMessage
from .courier import Deliver, Delivered, carry
from .dispatcher import Dispatcher

_LANES = (EngineMessage.Lane.STEPS, EngineMessage.Lane.CALLS)


class InlineWorker:
    def __init__(self, deliver: Deliver) -> None:
        self.dispatcher = Dispatcher()
        self._deliver = deliver

    def next_due(self) -> float | None:
        return self.dispatcher.next_due(dict.fromkeys(_LANES, 1))

    def deliver_due(self) -> Iterator[Delivered]:
        """Make every delivery that is due by the clock, and yield each once it is settled."""
        while (due := self.next_due()) is not None and due <= clock.now():
            for claim in self.dispatcher.dispatch([], dict.fromkeys(_LANES, 1)).claims:
                delivered = carry(claim, self._deliver)
                signals.announce(self.dispatcher.dispatch([delivered], {}).reports)
                yield delivered
