"""What execution is handed from outside."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..brokers.base import Publisher
from ..reporting.progress import Progressed
from ..reporting.reports import DeliveryReport, StepStarted
from .steps.base import Receipts, Step

Substitute = Callable[[Step[Any]], Step[Any]]


@dataclass(slots=True)
class Environment:
    broker: Publisher
    once: Receipts
    # Told just before a step's function is called
    on_start: Callable[[StepStarted], None] | None = None
    # Gives the step to execute in place of the declared one, for tests and replays
    substitute: Substitute | None = None
    keep_progress: Callable[[Progressed], None] = lambda progressed: None
    # Of the delivery in hand. A call that goes on makes a new one for each.
    report: DeliveryReport = field(init=False)
