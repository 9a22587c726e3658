"""What only some brokers can do. Code asks for a feature here, and never for a broker's name."""

from dataclasses import replace
from enum import Enum
from typing import Any, TypeVar

from ..conf import EMBEDDED, QSTASH, conf
from ..exceptions import UnsupportedFeature
from ..protocol.options import RunOptions
from ..protocol.schedules import Ticks
from ..protocol.settings import StepSettings

T = TypeVar("T", StepSettings, RunOptions)

TITLES = {EMBEDDED: "The embedded engine", QSTASH: "QStash"}


class Feature(Enum):
    """Each is its wording, the way round it, and the brokers that have it. docs/reference.md lists them."""

    WORKERS = "workers", "It delivers to your web server: a worker only sends the outbox.", EMBEDDED
    LOCAL_RUNS = "finding runs in the project's database", "Turn RECORD on, to use the records.", EMBEDDED
    HOSTED_WEBHOOKS = "webhooks at the broker's own address", "Include workflow_app.urls.", QSTASH
    HEAD_AND_OPTIONS = "calls with HEAD or OPTIONS", "Send the request from a step of your own.", EMBEDDED
    TIMEOUT = "timeouts on steps", "Give the timeout to whatever the step waits for.", EMBEDDED
    QUEUE = "queues", "Leave the queue out, or serve the workflow at another address.", EMBEDDED
    PRIORITY = "priority", "", EMBEDDED
    FAIRNESS_KEY = "fairness keys", "", EMBEDDED
    SEVERAL_LIMITS = "several limits on one step", "Give the step one FlowControl.", EMBEDDED
    PAUSES = "pausing a queue or a workflow", "Pause a flow-control key.", EMBEDDED
    RACE = "races", "Wait for one event, whose data says what happened, with a timeout.", EMBEDDED
    LARGE_MAPS = "maps of more than 1,000 children", "Give each child several items.", EMBEDDED
    MAP_PARALLELISM = "parallelism on a map", "Give the map flow_control instead.", EMBEDDED
    CONTINUE_AS_NEW = "continue_as_new", "Trigger a new run from the last step.", EMBEDDED
    DEBOUNCE = (
        "debouncing",
        "Trigger with a delay and a run_id, and read the newest data in a step.",
        EMBEDDED,
    )
    UNIQUE_FOR = "unique_for", "Keep the ids that you have handled in a table of your own.", EMBEDDED
    RUN_TIMEOUT = "run_timeout", "Give the run's waits and calls timeouts of their own.", EMBEDDED
    EVENT_KEYS = "idempotency keys on events", "Give each wait an event id of its own.", EMBEDDED
    RERUN = "rerunning from a step", "Resume or restart a failed run, or trigger a new one.", EMBEDDED
    INTERVALS = "schedules with every", "Give a cron expression.", EMBEDDED
    DAYS_BY_POSITION = (
        "L and # in cron",
        "Tick on every day that could match, and check context.scheduled_for.",
        EMBEDDED,
    )
    QUEUED_TICKS = "schedules that queue their ticks", "Let them skip or allow an overlap.", EMBEDDED
    TASKS = "django.tasks", "Write the task as a workflow of one step.", EMBEDDED

    def __init__(self, wording: str, way_round: str, *brokers: str) -> None:
        self.wording = wording
        self.way_round = way_round
        self.brokers = brokers

    @property
    def is_active(self) -> bool:
        """Whether the broker in use has it. Under the test kit, that is the engine."""
        return conf.broker in self.brokers

    @property
    def is_configured(self) -> bool:
        """Whether the broker that the settings name has it, also under the test kit."""
        return conf.configured_broker in self.brokers

    def require(self) -> None:
        """Asks the configured broker, so that a test fails where production would."""
        if not self.is_configured:
            title = TITLES[conf.configured_broker]
            raise UnsupportedFeature(f"{title} does not support {self.wording}. {self.way_round}")


def require_ticks(ticks: Ticks) -> None:
    if ticks.cron is None:
        Feature.INTERVALS.require()
        return
    _, _, day, _, weekday = ticks.cron.upper().split()
    if {"L", "#"} & set(day + weekday):
        Feature.DAYS_BY_POSITION.require()


def usable(value: T) -> T:
    """Settings or options, if the broker has the features that are named after their fields.

    A feature without a way round it is only a hint, which a broker that lacks it goes without.
    """
    if isinstance(value, StepSettings) and len(value.flow_controls) > 1:
        Feature.SEVERAL_LIMITS.require()
    changes: dict[str, Any] = {}
    for name, given in value.given.items():
        feature = Feature.__members__.get(name.upper())
        if isinstance(given, StepSettings):
            changes[name] = usable(given)
        elif feature and feature.way_round:
            feature.require()
        elif feature and not feature.is_active:
            changes[name] = None
    return replace(value, **changes) if changes else value
