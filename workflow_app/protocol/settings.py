"""Step settings and flow control: as values, and as headers."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from . import expressions
from . import headers as h
from .durations import Duration, format_duration, to_seconds
from .names import check_token

MAX_PERIOD = 7 * 86400
MAX_COUNT = 2**31 - 1


def _check_count(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value <= MAX_COUNT:
        raise ValueError(f"{what} must be a whole number from 0 to {MAX_COUNT:,}, not {value!r:.80}.")
    return value


@dataclass(frozen=True, init=False)
class FlowControl:
    """Among all deliveries under ``key``: ``parallelism`` at once, and ``rate`` starts in a ``period``."""

    key: str
    parallelism: int
    rate: int
    period: int

    def __init__(self, key: str, parallelism: int = 0, rate: int = 0, period: Duration = 1) -> None:
        seconds = to_seconds(period)
        if not 1 <= seconds <= MAX_PERIOD or not math.isclose(seconds, round(seconds)):
            raise ValueError(f"period must be whole seconds, from 1 second to 7 days, not {period!r}.")
        object.__setattr__(self, "key", check_token(key, "flow-control key"))
        object.__setattr__(self, "parallelism", _check_count(parallelism, "parallelism"))
        object.__setattr__(self, "rate", _check_count(rate, "rate"))
        object.__setattr__(self, "period", round(seconds))
        if not (parallelism or rate):
            raise ValueError(f"FlowControl({key!r}) limits nothing. Give it a parallelism, a rate or both.")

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
        raise ValueError(f"{value!r:.80} is not a flow-control value like 'rate=10, period=1m'.")
    return FlowControl(key.strip(), parallelism, rate, period)


@dataclass(frozen=True)
class StepSettings:
    """How the broker delivers a step. A field left at ``None`` is inherited from the run."""

    flow_control: FlowControl | None = None
    retries: int | None = None
    retry_delay: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.flow_control, FlowControl | None):
            raise ValueError(f"flow_control must be a FlowControl, not {self.flow_control!r:.80}.")
        if self.retries is not None:
            _check_count(self.retries, "retries")
        if self.retry_delay is not None:
            if not isinstance(self.retry_delay, str):
                raise ValueError(
                    f"retry_delay must be milliseconds as text, like '1000', not {self.retry_delay!r:.80}."
                )
            object.__setattr__(self, "retry_delay", self.retry_delay.strip() or None)
            if self.retry_delay:
                expressions.parse(self.retry_delay)

    def __bool__(self) -> bool:
        return self.flow_control is not None or self.retries is not None or self.retry_delay is not None

    @property
    def flow_key(self) -> str:
        return self.flow_control.key if self.flow_control else ""

    def over(self, defaults: "StepSettings") -> "StepSettings":
        """These settings, with ``defaults`` for the fields that they leave unset."""
        if not (self and defaults):
            return self or defaults
        return StepSettings(
            self.flow_control or defaults.flow_control,
            defaults.retries if self.retries is None else self.retries,
            self.retry_delay or defaults.retry_delay,
        )


NO_SETTINGS = StepSettings()


class Configuration(NamedTuple):
    """The effective configuration: what the broker says that it applied to a delivery."""

    flow_control: FlowControl | None = None
    retries: int | None = None
    retry_delay: str | None = None


def settings_headers(settings: StepSettings | Configuration) -> h.Headers:
    headers = {}
    if settings.flow_control:
        headers[h.FLOW_CONTROL_KEY] = settings.flow_control.key
        headers[h.FLOW_CONTROL_VALUE] = settings.flow_control.value
    if settings.retries is not None:
        headers[h.RETRIES] = str(settings.retries)
    if settings.retry_delay:
        headers[h.RETRY_DELAY] = settings.retry_delay
    return headers


def read_settings(headers: h.Headers) -> StepSettings:
    """The settings that a message asks for. Raises ``ValueError`` for any that is malformed."""
    names = (h.FLOW_CONTROL_KEY, h.FLOW_CONTROL_VALUE, h.RETRIES, h.RETRY_DELAY)
    return _parse_settings(*map(headers.get, names))


@lru_cache(maxsize=1024)
def _parse_settings(
    key: str | None, value: str | None, retries: str | None, delay: str | None
) -> StepSettings:
    if retries is not None and h.read_count(retries) is None:
        raise ValueError(f"retries must be a whole number, not {retries!r:.80}.")
    flow_control = parse_flow_control(key or "", value or "") if key or value else None
    return StepSettings(flow_control, h.read_count(retries), delay)


def read_configuration(headers: h.Headers) -> Configuration:
    """A field that cannot be read counts as not reported: it must not keep a run from going on."""
    flow_control = None
    if key := headers.get(h.FLOW_CONTROL_KEY):
        with suppress(ValueError):
            flow_control = parse_flow_control(key, headers.get(h.FLOW_CONTROL_VALUE, ""))
    delay = headers.get(h.RETRY_DELAY, "").strip()
    return Configuration(flow_control, h.read_count(headers.get(h.RETRIES)), delay or None)


def describe(settings: StepSettings | Configuration) -> str:
    fields = [(name, getattr(settings, name)) for name in Configuration._fields]
    return ", ".join(f"{name}={value}" for name, value in fields if value is not None) or "nothing"
