"""The tables, and the means to read and write their rows quickly. Nothing here knows a broker."""

from .common import OutboxItem, Receipt, RunProgress, WorkflowSchedule
from .engine import (
    EngineBacklog,
    EngineEntry,
    EngineEvent,
    EngineGuard,
    EngineKey,
    EngineLine,
    EngineMap,
    EngineMapItem,
    EngineMessage,
    EngineRun,
    EngineWorker,
)
from .records import Delivery, RecordedEntry, RunLabel, RunStep, StepConfigDecision, WorkflowRun

__all__ = [
    "Delivery",
    "EngineBacklog",
    "EngineEntry",
    "EngineEvent",
    "EngineGuard",
    "EngineKey",
    "EngineLine",
    "EngineMap",
    "EngineMapItem",
    "EngineMessage",
    "EngineRun",
    "EngineWorker",
    "OutboxItem",
    "Receipt",
    "RecordedEntry",
    "RunLabel",
    "RunProgress",
    "RunStep",
    "StepConfigDecision",
    "WorkflowRun",
    "WorkflowSchedule",
]
