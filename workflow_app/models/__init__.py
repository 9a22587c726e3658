"""The tables. Nothing here knows a broker."""

from .common import Duty as Duty
from .common import OutboxItem as OutboxItem
from .common import Receipt as Receipt
from .common import RunProgress as RunProgress
from .common import Stream as Stream
from .common import StreamChunk as StreamChunk
from .common import WorkflowSchedule as WorkflowSchedule
from .engine import EngineBacklog as EngineBacklog
from .engine import EngineEntry as EngineEntry
from .engine import EngineEvent as EngineEvent
from .engine import EngineGuard as EngineGuard
from .engine import EngineKey as EngineKey
from .engine import EngineLine as EngineLine
from .engine import EngineMap as EngineMap
from .engine import EngineMapItem as EngineMapItem
from .engine import EngineMessage as EngineMessage
from .engine import EngineRun as EngineRun
from .engine import EngineTurn as EngineTurn
from .engine import EngineWorker as EngineWorker
from .records import Delivery as Delivery
from .records import RecordedEntry as RecordedEntry
from .records import RunLabel as RunLabel
from .records import RunStep as RunStep
from .records import StepConfigDecision as StepConfigDecision
from .records import WorkflowRun as WorkflowRun
