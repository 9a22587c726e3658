from .engine import EngineEntry, EngineEvent, EngineKey, EngineMessage, EngineRun, EngineWorker
from .receipts import Receipt
from .records import Delivery, RecordedEntry, RunLabel, RunStep, StepConfigDecision, WorkflowRun

__all__ = [
    "Delivery",
    "EngineEntry",
    "EngineEvent",
    "EngineKey",
    "EngineMessage",
    "EngineRun",
    "EngineWorker",
    "Receipt",
    "RecordedEntry",
    "RunLabel",
    "RunStep",
    "StepConfigDecision",
    "WorkflowRun",
]
