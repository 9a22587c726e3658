"""A request from the broker, apart from how it arrived."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from .answers import ErrorDetails
from .headers import PROTOCOL_VERSION, Headers
from .history import History
from .messages import RunAddress, StepAddress
from .retries import DEFAULT_RETRIES
from .settings import NO_SETTINGS, StepSettings


class Kind(str, Enum):
    FAILURE_CALLBACK = "failure_callback"
    CALL_RESULT = "call_result"
    TRIGGER = "trigger"
    PLAIN_START = "plain_start"
    DELIVERY = "delivery"


@dataclass(slots=True)
class Request:
    """The engine hands over a parsed ``history``. Over HTTP, it is read from ``body`` or fetched."""

    kind: Kind
    run: RunAddress
    # They include the headers that the run was started with.
    headers: Headers = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    message_id: str = ""
    retried: int = 0
    # How many attempts before this one were lost with their worker, and used up no retry
    lost: int = field(default=0, kw_only=True)
    # The effective configuration: what the broker says that it applied to this delivery
    configuration: StepSettings = NO_SETTINGS
    # Whether the broker says that the message had settings of its own
    marker: bool = False
    # For a call result: the step that made the call
    step: StepAddress | None = None
    body: bytes = b""
    history: History | None = None
    version: str = PROTOCOL_VERSION
    # Whether its sender is sure to give the limit as ``retries``. QStash may give the count so far.
    reports_limit: bool = True
    # The view's own limit, to count against where the broker may not report one
    view_retries: int | None = None
    # The run's ``Care``, from a broker that keeps one
    care: int | None = None
    # Why the last attempt gave no answer. The step is to fail with this, and not to execute again.
    cut_off: ErrorDetails | None = None
    # Whether the broker will offer it to other workers, at no cost, if this one's code diverges
    can_be_handed_back: bool = False
    # For a task: its attempts, with this one as the last
    attempts: Sequence[dict[str, Any]] = ()
    # Of a task whose retries nobody has set: it is tried again only if it asks for that, or is lost.
    is_once: bool = False
    # Of a task: whether anyone is to hear that this delivery has ended it well
    is_end_heard: bool = True

    @property
    def url(self) -> str:
        return self.run.url

    @property
    def attempt(self) -> int:
        """Its number, from 1."""
        return self.retried + self.lost + 1

    @property
    def is_last_attempt(self) -> bool:
        """Whether the broker is known to have no retry left."""
        return (self.reports_limit or self.marker) and self.retried == self.configuration.retries

    def has_no_retry_left(self, step_retries: int | None) -> bool:
        """By the broker's limit or, where that is in doubt, by the one that this app asked for."""
        reported = self.configuration.retries
        if reported is not None and (self.reports_limit or self.marker or reported != self.retried):
            return self.retried >= reported
        limit = DEFAULT_RETRIES if self.view_retries is None else self.view_retries
        if step_retries is not None:
            # A broker that lacks step settings stops at the run's limit.
            limit = step_retries if self.marker else min(step_retries, limit)
        return self.retried >= limit
