"""Durable workflows for Django."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

__all__ = [
    "BrokerError",
    "Client",
    "Debounce",
    "Failure",
    "FlowControl",
    "Middleware",
    "NonRetryableError",
    "RaceResult",
    "RetryAfterError",
    "RunCanceled",
    "RunFailed",
    "RunId",
    "RunNotFound",
    "RunStatus",
    "Saga",
    "Schedule",
    "ScheduleStatus",
    "StepFailed",
    "StepSettings",
    "StepTimeout",
    "UndoFailed",
    "UnreadableValue",
    "UnsupportedFeature",
    "WorkflowContext",
    "WorkflowError",
    "WorkflowView",
    "steps",
]

if TYPE_CHECKING:
    from . import steps
    from .client import Client
    from .exceptions import (
        BrokerError,
        NonRetryableError,
        RetryAfterError,
        RunCanceled,
        RunFailed,
        RunNotFound,
        StepFailed,
        StepTimeout,
        UndoFailed,
        UnreadableValue,
        UnsupportedFeature,
        WorkflowError,
    )
    from .execution.context import WorkflowContext
    from .execution.listings import RunStatus
    from .execution.saga import Saga
    from .execution.steps.race import RaceResult
    from .middleware import Middleware
    from .protocol.names import RunId
    from .protocol.options import Debounce
    from .protocol.schedules import Schedule, ScheduleStatus
    from .protocol.settings import FlowControl, StepSettings
    from .protocol.wire import Failure
    from .views import WorkflowView
else:
    _HOMES = {
        "Client": ".client",
        "Debounce": ".protocol.options",
        "Failure": ".protocol.wire",
        "FlowControl": ".protocol.settings",
        "RunId": ".protocol.names",
        "Middleware": ".middleware",
        "RunStatus": ".execution.listings",
        "RaceResult": ".execution.steps.race",
        "Saga": ".execution.saga",
        "Schedule": ".protocol.schedules",
        "ScheduleStatus": ".protocol.schedules",
        "StepSettings": ".protocol.settings",
        "WorkflowContext": ".execution.context",
        "WorkflowView": ".views",
    }

    # Django imports this package before its registry is ready, so exports load on first use.
    def __getattr__(name):
        if name == "steps":
            return import_module(".steps", __name__)
        if name in __all__:
            return getattr(import_module(_HOMES.get(name, ".exceptions"), __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
