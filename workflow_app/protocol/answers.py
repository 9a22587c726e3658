"""What an endpoint answers, and what the answer asks of the broker."""

import math
from contextlib import suppress
from typing import NamedTuple

from ..exceptions import BrokerError, NonRetryableError, RetryAfterError
from . import errors, values
from .durations import to_seconds
from .headers import Headers

REJECTED = 400
NON_RETRYABLE = 489
QUOTA_EXCEEDED = 412
MAX_ERROR_LENGTH = 20_000


class ErrorDetails(NamedTuple):
    type: str = ""
    message: str = ""
    stack: str = ""
    step: str | None = None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.type else self.message


class Response(NamedTuple):
    status: int
    headers: Headers
    body: bytes


class Answer(NamedTuple):
    status: int
    error: ErrorDetails = ErrorDetails()
    # Whether another attempt is forbidden, or would be turned down as this one was
    is_final: bool = False
    retry_after: int | None = None
    # True if the failed step needs no further ``step_ended`` signal. The failure callback repeats this flag.
    is_signalled: bool = False
    # For a request that was handled: its run, and what was done
    run_id: str = ""
    outcome: str = ""
    # For a failure callback: what ``on_failure`` returned, as JSON. Empty if the view has no ``on_failure``.
    result: str = ""
    # The response that this answer was read from, if it came over HTTP
    response: Response | None = None

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_rejection(self) -> bool:
        """Whether a workflow, and not a proxy in front of it, has turned the request down."""
        return self.status == REJECTED and self.is_final


def handled(run_id: str, outcome: str) -> Answer:
    return Answer(200, run_id=run_id, outcome=outcome)


def refused(status: int, error: str, message: str, step: str | None = None) -> Answer:
    """An error that has no stack, or whose stack the sender must not see."""
    return Answer(status, ErrorDetails(error, message, "", step), status in (NON_RETRYABLE, REJECTED))


def failed(error: BaseException, step: str | None = None, *, final: bool = False) -> Answer:
    status, retry_after = 500, None
    with suppress(Exception):  # a user's subclass may lack the attributes
        over_quota = isinstance(error, BrokerError) and error.status == QUOTA_EXCEEDED
        final = final or over_quota or isinstance(error, NonRetryableError)
        # Each replay would declare its steps with the same arguments. A step's own code may do better.
        final = final or (step is None and errors.is_bad_argument(error))
        if isinstance(error, RetryAfterError) and not final:
            status, retry_after = 429, math.ceil(to_seconds(error.retry_after))
    message, stack = _shorten(errors.message_of(error)), _shorten(errors.stack_of(error))
    details = ErrorDetails(type(error).__name__, message, stack, step)
    return Answer(NON_RETRYABLE if final else status, details, final, retry_after)


def _shorten(text: str) -> str:
    text, half = values.storable(text), MAX_ERROR_LENGTH // 2 - 25
    if len(text) <= MAX_ERROR_LENGTH:
        return text
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters not kept …] {text[-half:]}"
