"""All that can be chosen about a new run. Each option is declared once, and each caller takes a set."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, TypedDict

from ..exceptions import InvalidValue
from . import headers as h
from .durations import Duration, Moment, to_seconds, to_timestamp
from .errors import BadArgument, UnknownOption
from .messages import AT_ONCE, Timing
from .names import Key, check_labels, check_text_key, check_token
from .retries import RetryDelay
from .settings import NO_SETTINGS, Limits, StepSettings


@dataclass(frozen=True, init=False)
class Debounce:
    """Triggers with one key make one run, once there has been none for ``period``, or after ``max_wait``."""

    key: str
    period: Duration
    max_wait: Duration | None = None

    def __init__(self, key: Key, period: Duration, max_wait: Duration | None = None) -> None:
        object.__setattr__(self, "key", check_token(key, "debounce key"))
        # In seconds, so that two spellings are equal
        object.__setattr__(self, "period", _length(period or 0, "A debounce's period"))
        object.__setattr__(self, "max_wait", _length(max_wait, "max_wait"))


@dataclass(frozen=True, init=False)
class Exclusive:
    """One run at a time has the key. While another has it, a trigger queues, is skipped, or replaces that."""

    key: str
    if_busy: str

    def __init__(self, key: Key, if_busy: Literal["queue", "skip", "replace"] = "queue") -> None:
        if if_busy not in ("queue", "skip", "replace"):
            raise BadArgument(f"if_busy must be 'queue', 'skip' or 'replace', not {if_busy!r:.80}.")
        vars(self).update(key=check_text_key(key, "exclusive key"), if_busy=if_busy)


class SettingOptions(TypedDict, total=False):
    """The fields of ``StepSettings`` that a run has too. ``resume`` and ``restart`` take these."""

    flow_control: Limits | None
    retries: int | None
    retry_delay: RetryDelay | None
    queue: str | None
    priority: int | None


class ViewOptions(SettingOptions, total=False):
    """A view has these as attributes, which are the defaults of its runs."""

    run_timeout: Duration | None


class ChildOptions(ViewOptions, total=False):
    headers: Mapping[str, str] | None
    label: Key | Iterable[Key] | None
    fairness_key: Key | None


class ScheduleOptions(ChildOptions, total=False):
    delay: Duration | None
    expires: Duration | datetime | None


class StartOptions(ScheduleOptions, total=False):
    not_before: Moment | None
    debounce: Debounce | None
    unique_for: Duration | None
    exclusive: Exclusive | None


class TriggerOptions(StartOptions, total=False):
    run_id: Key | None


@dataclass(frozen=True)
class RunOptions:
    """An empty field is left to the defaults."""

    # What the run's steps inherit
    settings: StepSettings = NO_SETTINGS
    # Repeated on every request of the run
    headers: h.Headers = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    timing: Timing = AT_ONCE
    # Runs with different keys take turns
    fairness_key: str | None = None
    debounce: Debounce | None = None
    exclusive: Exclusive | None = None
    # The schedule that starts it, if that keeps its runs apart
    schedule: str | None = None
    # Seconds from when the run is due to start: for which its id stays taken, and within which it must end
    unique_for: float | None = None
    run_timeout: float | None = None
    # It is canceled if it has not begun so many seconds after it is due, or else by that moment.
    expires: float | None = None
    expires_at: float | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any], accepted: type) -> "RunOptions":
        """Check a user's keyword arguments, for a caller that takes one of the sets above."""
        names = accepted.__annotations__
        given = {name: value for name, value in options.items() if value is not None}
        if unknown := sorted(given.keys() - names):
            raise UnknownOption(f"{unknown[0]}= is not an option here. Choose from {', '.join(names)}.")
        timing = Timing(
            to_seconds(given["delay"]) if "delay" in given else None,
            to_timestamp(given["not_before"]) if "not_before" in given else None,
        )
        debounce, fairness_key = given.get("debounce"), given.get("fairness_key")
        if not isinstance(debounce, Debounce | None):
            raise BadArgument(f"debounce= takes a Debounce(key, period), not {debounce!r:.80}.")
        if not isinstance(exclusive := given.get("exclusive"), Exclusive | None):
            raise BadArgument(f"exclusive= takes an Exclusive(key), not {exclusive!r:.80}.")
        if debounce and timing:
            raise BadArgument("A debounced run starts when its key is quiet. Leave out delay or not_before.")
        is_moment = isinstance(expires := given.get("expires"), datetime)
        return cls(
            settings=StepSettings(**{name: given.get(name) for name in SettingOptions.__annotations__}),
            headers=check_run_headers(given.get("headers")),
            labels=check_labels(given.get("label")),
            timing=timing,
            fairness_key=None if fairness_key is None else check_text_key(fairness_key, "fairness key"),
            debounce=debounce,
            exclusive=exclusive,
            unique_for=_length(given.get("unique_for"), "unique_for"),
            run_timeout=_length(given.get("run_timeout"), "run_timeout"),
            expires=None if is_moment else _length(expires, "expires"),
            expires_at=to_timestamp(given["expires"]) if is_moment else None,
        )

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}

    def expiry(self, due: float) -> float | None:
        return self.expires_at or (self.expires and due + self.expires)

    def over(self, defaults: "RunOptions") -> "RunOptions":
        return replace(defaults, **{**self.given, "settings": self.settings.over(defaults.settings)})


def _length(duration: Duration | None, what: str) -> float | None:
    seconds = None if duration is None else to_seconds(duration)
    if seconds == 0:
        raise BadArgument(f"{what} must be longer than 0.")
    return seconds


def check_run_headers(headers: Any) -> h.Headers:
    """Headers that a user gave for a run, if all of them will reach it."""
    checked = h.check_headers(headers)
    own = h.users_own(checked)
    for name, value in checked.items():
        if name.startswith((h.PREFIX, h.CARRIED)) or (
            name == h.CONTENT_TYPE and not value.startswith(h.JSON)
        ):
            raise InvalidValue(f"The header {name!r} belongs to the protocol. Choose another name.")
        if name not in own:
            raise InvalidValue(
                f"The header {name!r} is one that servers and proxies set, so it would not reach the run. "
                "Choose another name, or put its value in the payload."
            )
    return checked
