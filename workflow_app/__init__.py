"""Durable workflows for Django."""

from importlib import import_module
from typing import TYPE_CHECKING

from .exceptions import BrokerError as BrokerError
from .exceptions import NonRetryableError as NonRetryableError
from .exceptions import RetryAfterError as RetryAfterError
from .exceptions import RunCanceled as RunCanceled
from .exceptions import RunFailed as RunFailed
from .exceptions import RunIdTaken as RunIdTaken
from .exceptions import RunNotFound as RunNotFound
from .exceptions import StepFailed as StepFailed
from .exceptions import StepTimeout as StepTimeout
from .exceptions import UndoFailed as UndoFailed
from .exceptions import UnreadableValue as UnreadableValue
from .exceptions import UnsupportedFeature as UnsupportedFeature
from .exceptions import WorkflowError as WorkflowError

__version__ = "0.2.0"

if TYPE_CHECKING:
    from . import steps as steps
    from .client import Client as Client
    from .events_view import RunEventsView as RunEventsView
    from .execution.around import current_context as current_context
    from .execution.context import RaceResult as RaceResult
    from .execution.context import WorkflowContext as WorkflowContext
    from .execution.listings import RunStatus as RunStatus
    from .execution.listings import StreamEvent as StreamEvent
    from .execution.saga import Saga as Saga
    from .jobs import Job as Job
    from .jobs import job as job
    from .middleware import Middleware as Middleware
    from .protocol.names import RunId as RunId
    from .protocol.options import Debounce as Debounce
    from .protocol.options import Exclusive as Exclusive
    from .protocol.retries import Backoff as Backoff
    from .protocol.schedules import Schedule as Schedule
    from .protocol.schedules import ScheduleStatus as ScheduleStatus
    from .protocol.settings import FlowControl as FlowControl
    from .protocol.settings import StepSettings as StepSettings
    from .protocol.wire import Failure as Failure
    from .views import WorkflowView as WorkflowView
else:
    _HOMES = {
        "Backoff": ".protocol.retries",
        "Client": ".client",
        "Debounce": ".protocol.options",
        "Exclusive": ".protocol.options",
        "Failure": ".protocol.wire",
        "FlowControl": ".protocol.settings",
        "Job": ".jobs",
        "Middleware": ".middleware",
        "RaceResult": ".execution.context",
        "RunEventsView": ".events_view",
        "RunId": ".protocol.names",
        "RunStatus": ".execution.listings",
        "Saga": ".execution.saga",
        "Schedule": ".protocol.schedules",
        "ScheduleStatus": ".protocol.schedules",
        "StepSettings": ".protocol.settings",
        "StreamEvent": ".execution.listings",
        "WorkflowContext": ".execution.context",
        "WorkflowView": ".views",
        "current_context": ".execution.around",
        "job": ".jobs",
    }
    __all__ = [*(name for name, each in globals().items() if isinstance(each, type)), *_HOMES, "steps"]

    # Django imports this package before its registry is ready, so these exports load on first use.
    def __getattr__(name):
        if name == "steps":
            return import_module(".steps", __name__)
        if name in _HOMES:
            return getattr(import_module(_HOMES[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
