"""Steps as values, for ``context.parallel`` and ``context.race``, and the types of their results."""

from .execution.context import RaceResult
from .execution.steps.base import Step
from .execution.steps.call import Call, CallResult
from .execution.steps.children import Invoke, InvokeResult
from .execution.steps.events import (
    CreateWebhook,
    EventResult,
    Notify,
    WaitForEvent,
    WaitForWebhook,
    Webhook,
    WebhookRequest,
    WebhookResult,
)
from .execution.steps.run import Run
from .execution.steps.sleep import Sleep, SleepUntil

__all__ = [
    "Call",
    "CallResult",
    "CreateWebhook",
    "EventResult",
    "Invoke",
    "InvokeResult",
    "Notify",
    "RaceResult",
    "Run",
    "Sleep",
    "SleepUntil",
    "Step",
    "WaitForEvent",
    "WaitForWebhook",
    "Webhook",
    "WebhookRequest",
    "WebhookResult",
]
