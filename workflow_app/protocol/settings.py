"""Step settings and flow control: as values, and as headers."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from . import headers as h
from . import retries
from .durations import Duration, format_duration, to_seconds
from .errors import BadArgument
from .names import Key, check_token
from .retries import RetryDelay

MAX_PERIOD = 7 * 86400
MAX_COUNT = 2**31 - 1
MAX_LIMITS = 5
MAX_PRIORITY = 100
DEFAULT_QUEUE = "default"

_OTHER_SETTINGS = "upstash-other-settings"


def check_count(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value <= MAX_COUNT:
        raise BadArgument(f"{what} must be a whole number from 0 to {MAX_COUNT:,}, not {value!r:.80}.")
    return value


def check_period(period: Duration) -> int:
    seconds = to_seconds(period)
    if not 1 <= seconds <= MAX_PERIOD or not math.isclose(seconds, round(seconds)):
        raise BadArgument(f"period must be whole seconds, from 1 second to 7 days, not {period!r}.")
    return round(seconds)


@dataclass(frozen=True, init=False)
class FlowControl:
    """Among all deliveries under ``key``: ``parallelism`` at once, and ``rate`` starts in a ``period``."""

    key: str
    parallelism: int
    rate: int
    period: int

    def __init__(self, key: Key, parallelism: int = 0, rate: int = 0, period: Duration = 1) -> None:
        object.__setattr__(self, "key", check_token(key, "flow-control key"))
        object.__setattr__(self, "parallelism", check_count(parallelism, "parallelism"))
        object.__setattr__(self, "rate", check_count(rate, "rate"))
        object.__setattr__(self, "period", check_period(period))
        if not (parallelism or rate):
            raise BadArgument(f"FlowControl({key!r}) limits nothing. Give it a parallelism, a rate or both.")

    def __str__(self) -> str:
        return f"{self.key} ({self.value})"

    @property
    def value(self) -> str:
        """The limits as a publisher spells them."""
        parts = [f"{name}={limit}" for name in ("parallelism", "rate") if (limit := getattr(self, name))]
        if self.period != 1:
            parts.append(f"period={format_duration(self.period)}")
        return ", ".join(parts)


@lru_cache(maxsize=1024)
def parse_flow_control(key: str, value: str) -> FlowControl:
    """Read any spelling of the limits: a publisher's or the broker's."""
    parts = {name.strip(): text for name, _, text in (part.partition("=") for part in h.read_list(value))}
    parallelism, rate = (h.read_count(parts.pop(name, "0")) for name in ("parallelism", "rate"))
    period = parts.pop("period", "1")
    if parts or parallelism is None or rate is None:
        raise BadArgument(f"{value!r:.80} is not a flow-control value like 'rate=10, period=1m'.")
    return FlowControl(key.strip(), parallelism, rate, period)


# Several are taken all together or not at all.
Limits = FlowControl | Sequence[FlowControl]


def _check_limits(given: object) -> Limits | None:
    """One limit stands alone, and several are a tuple."""
    limits: tuple[Any, ...] = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(each, FlowControl) for each in limits):
        raise BadArgument(f"flow_control must be a FlowControl, or a list of them, not {given!r:.80}.")
    if len(limits) > MAX_LIMITS:
        raise BadArgument(f"flow_control takes at most {MAX_LIMITS} limits, not {len(limits)}.")
    keys = [each.key for each in limits]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise BadArgument(
            f"flow_control has the key {twice[0]!r} twice. Give it one FlowControl with both limits."
        )
    return limits[0] if len(limits) == 1 else limits or None


def _check_priority(priority: object) -> None:
    if isinstance(priority, bool) or not isinstance(priority, int) or abs(priority) > MAX_PRIORITY:
        raise BadArgument(
            f"priority must be a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}, not {priority!r:.80}."
        )


class _Derived:
    """What each step asks of its settings. In slots, so that ``vars`` gives only the options."""

    __slots__ = ("delay_expression", "flow_controls", "flow_key", "flow_keys", "given", "timeout_seconds")

    # The fields that are set. Inheriting, comparing and storing go by this, not by a list.
    given: dict[str, Any]
    flow_controls: Sequence[FlowControl]
    flow_keys: list[str]
    # The first of them, or nothing
    flow_key: str
    timeout_seconds: float | None
    delay_expression: str | None


@dataclass(frozen=True)
class StepSettings(_Derived):
    """How the broker delivers a step. A field left at ``None`` is inherited from the run."""

    flow_control: Limits | None = None
    retries: int | None = None
    # It is kept as an expression.
    retry_delay: RetryDelay | None = None
    queue: str | None = None
    priority: int | None = None
    # For each attempt. It is kept as seconds.
    timeout: Duration | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.flow_control, FlowControl | None):
            object.__setattr__(self, "flow_control", _check_limits(self.flow_control))
        if self.queue is not None:
            object.__setattr__(self, "queue", check_token(self.queue, "queue name"))
        if self.priority is not None:
            _check_priority(self.priority)
        if self.timeout is not None:
            if not (seconds := to_seconds(self.timeout)):
                raise BadArgument("timeout must be longer than 0. For no timeout, leave it out.")
            object.__setattr__(self, "timeout", seconds)
        if self.retries is not None:
            check_count(self.retries, "retries")
        if self.retry_delay is not None:
            object.__setattr__(self, "retry_delay", retries.as_expression(self.retry_delay))
        limits = (
            (self.flow_control,) if isinstance(self.flow_control, FlowControl) else self.flow_control or ()
        )
        derive = partial(object.__setattr__, self)
        derive("given", {name: value for name, value in vars(self).items() if value is not None})
        derive("flow_controls", limits)
        derive("flow_keys", [each.key for each in limits])
        derive("flow_key", limits[0].key if limits else "")
        derive("timeout_seconds", self.timeout)
        derive("delay_expression", self.retry_delay)

    def __bool__(self) -> bool:
        return bool(self.given)

    def __str__(self) -> str:
        given = {**self.given, "flow_control": " and ".join(map(str, self.flow_controls))}
        return ", ".join(f"{name}={given[name]}" for name in self.given) or "nothing"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(vars(self).values())

    def over(self, defaults: "StepSettings") -> "StepSettings":
        """These settings, with ``defaults`` for the fields that they leave unset."""
        if self is NO_SETTINGS or defaults is NO_SETTINGS:
            return defaults if self is NO_SETTINGS else self
        return _merged(self, defaults)


NO_SETTINGS = StepSettings()


@lru_cache(maxsize=1024)
def _merged(own: StepSettings, defaults: StepSettings) -> StepSettings:
    return replace(defaults, **own.given)


def settings_headers(settings: StepSettings, *, as_reported: bool = False) -> h.Headers:
    """The fields that QStash knows, as a publisher spells them, or else as QStash reports them."""
    headers = {}
    for limits in settings.flow_controls[:1]:
        reported = (f"{name}={limit}" for name, limit in vars(limits).items() if limit and name != "key")
        headers[h.FLOW_CONTROL_KEY] = limits.key
        headers[h.FLOW_CONTROL_VALUE] = ",".join(reported) if as_reported else limits.value
    if settings.retries is not None:
        headers[h.RETRIES] = str(settings.retries)
    if settings.delay_expression:
        headers[h.RETRY_DELAY] = settings.delay_expression
    return headers


def read_settings(headers: h.Headers) -> StepSettings:
    """The settings that a message asks for. Raises ``ValueError`` for any that is malformed."""
    key, value, retries = map(headers.get, (h.FLOW_CONTROL_KEY, h.FLOW_CONTROL_VALUE, h.RETRIES))
    if retries is not None and h.read_count(retries) is None:
        raise BadArgument(f"retries must be a whole number, not {retries!r:.80}.")
    flow_control = parse_flow_control(key or "", value or "") if key or value else None
    return StepSettings(flow_control, h.read_count(retries), headers.get(h.RETRY_DELAY))


def read_configuration(headers: h.Headers) -> StepSettings:
    """A field that cannot be read counts as not reported: it must not keep a run from going on."""
    settings = NO_SETTINGS
    for names in ((h.FLOW_CONTROL_KEY, h.FLOW_CONTROL_VALUE), (h.RETRIES,), (h.RETRY_DELAY,)):
        with suppress(ValueError):
            reported = read_settings({name: headers[name] for name in names if name in headers})
            settings = reported.over(settings)
    return settings


@lru_cache(maxsize=1024)
def store_settings(settings: StepSettings, *, as_reported: bool = False) -> Mapping[str, str]:
    """As rows keep them: the fields that QStash knows under their headers' names, and the rest as JSON."""
    headers = settings_headers(settings, as_reported=as_reported)
    known = read_settings(headers).given
    rest = {name: value for name, value in settings.given.items() if known.get(name) != value}
    return {**headers, _OTHER_SETTINGS: json.dumps(rest, default=vars)} if rest else headers


def load_settings(stored: h.Headers) -> StepSettings:
    rest = json.loads(stored.get(_OTHER_SETTINGS, "{}"))
    if "flow_control" in rest:
        rest["flow_control"] = [FlowControl(**each) for each in rest["flow_control"]]
    return replace(read_configuration(stored), **rest)
