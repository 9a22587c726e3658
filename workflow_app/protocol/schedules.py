"""A schedule as users write it, and the moments at which it ticks."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from . import headers as h
from .durations import Duration, plain_number, to_seconds
from .generics import Unpack
from .names import Key
from .options import ScheduleOptions

Overlap = Literal["skip", "allow", "queue"]

# A header on each request of a tick's run. It lacks the protocol's prefix, so records and exports keep it.
SCHEDULED_FOR = "workflow-app-scheduled-for"
# A header on a tick that QStash delivers
SCHEDULE_NAME = "workflow-app-schedule"

# Seconds
MIN_INTERVAL = 0.1
MAX_CRON_LENGTH = 1000

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
# For each field of a cron expression: its values, and the names of the first ones
_FIELDS = (
    (range(60), ()),
    (range(24), ()),
    (range(1, 32), ()),
    (range(1, 13), _MONTHS),
    (range(7), _WEEKDAYS),
)
_RANGE = re.compile(r"(\w+)-(\w+)(?:/0*([1-9][0-9]*))?", re.ASCII)


@dataclass(frozen=True, init=False)
class Schedule:
    """When runs start by themselves, and with which payload and options.

    It is checked where its name is known: by the system checks, or by ``Client.schedule``.
    """

    cron: str | None
    every: Duration | None
    timezone: str | ZoneInfo | None
    payload: Any = field(hash=False)
    name: Key | None
    overlap: Overlap
    catch_up: Duration | None
    options: Mapping[str, Any] = field(hash=False)

    def __init__(
        self,
        cron: str | None = None,
        *,
        every: Duration | None = None,
        timezone: str | ZoneInfo | None = None,
        payload: Any = None,
        name: Key | None = None,
        overlap: Overlap = "skip",
        catch_up: Duration | None = None,
        **options: "Unpack[ScheduleOptions]",
    ) -> None:
        vars(self).update(cron=cron, every=every, timezone=timezone, payload=payload, name=name)
        vars(self).update(overlap=overlap, catch_up=catch_up, options=options)


@dataclass(frozen=True)
class ScheduleStatus:
    """A schedule and where it stands. Its moments are in its own time zone."""

    name: str
    workflow: str
    cron: str | None
    every: float | None
    timezone: str
    payload: Any
    overlap: str
    # Whether it is in the code, and not made at run time
    declared: bool
    # Whether the code's version has yet to reach a worker, or to be sent to QStash
    pending: bool
    paused: bool
    next_at: datetime | None
    last_at: datetime | None
    last_run_id: str | None
    # How many ticks wait for the last run to end
    waiting: int
    # The last tick that got no run, and why
    dropped_at: datetime | None = None
    dropped_because: str | None = None


class Ticks(NamedTuple):
    """The moments of a cron expression, or else the multiples of an interval. All are Unix seconds."""

    cron: str | None
    every: float | None
    timezone: str

    @classmethod
    def of(cls, schedule: Schedule, default_zone: str) -> "Ticks":
        zone = _check_zone(default_zone if schedule.timezone is None else schedule.timezone)
        if (schedule.cron is None) == (schedule.every is None):
            raise ValueError("Give it either a cron expression or every=.")
        if schedule.every is None:
            return cls(_check_cron(schedule.cron), None, zone)
        if (every := plain_number(to_seconds(schedule.every))) < MIN_INTERVAL:
            raise ValueError(f"every= must be at least {MIN_INTERVAL} seconds, not {schedule.every!r}.")
        return cls(None, every, zone)

    def local(self, moment: float) -> datetime:
        return datetime.fromtimestamp(moment, ZoneInfo(self.timezone))

    def after(self, moment: float) -> float:
        """The first tick that is later than ``moment``."""
        if self.every:
            return _multiple(self.every, moment, 1)
        return _cron_after(self, int(moment))

    def latest(self, moment: float) -> float:
        """The last tick that is no later than ``moment``."""
        if self.every:
            return _multiple(self.every, moment, 0)
        return _cron_latest(self, int(moment))

    @property
    def portable_cron(self) -> str:
        """With Sunday as 0, since not every cron knows it as 7."""
        *others, weekday = (self.cron or "").split()
        days = CronSim(self.cron or "", self.local(0)).weekdays
        if 7 in days and not weekday.startswith("*"):
            weekday = ",".join(str(day) for day in range(7) if day == 0 or day in days)
        return " ".join([*others, weekday])

    def in_words(self) -> str:
        return CronSim(self.cron, self.local(0)).explain() if self.cron else ""


def scheduled_for(headers: h.Headers) -> datetime | None:
    with suppress(ValueError):
        moment = datetime.fromisoformat(headers.get(SCHEDULED_FOR, ""))
        return moment if moment.tzinfo else None
    return None


def _multiple(every: float, moment: float, further: int) -> float:
    # In whole microseconds, so that a tick's own moment cannot round to the tick before it
    step = round(every * 1e6)
    return (round(moment * 1e6) // step + further) * step / 1e6


# cronsim compares local times, which repeat when the clocks go back. So its ticks are checked as timestamps.
@lru_cache(maxsize=1024)
def _cron_after(ticks: Ticks, moment: int) -> float:
    found = map(datetime.timestamp, CronSim(ticks.cron or "", ticks.local(moment)))
    return next(tick for tick in found if tick > moment)


@lru_cache(maxsize=1024)
def _cron_latest(ticks: Ticks, moment: int) -> float:
    found = map(datetime.timestamp, CronSim(ticks.cron or "", ticks.local(moment + 1), reverse=True))
    latest = next(tick for tick in found if tick <= moment)
    while (following := ticks.after(latest)) <= moment:
        latest = following
    return latest


def _check_cron(cron: object) -> str:
    """The expression in five fields, none of which has a range that wraps round."""
    problem = "it must have five fields"
    if isinstance(cron, str) and len(cron) > MAX_CRON_LENGTH:
        problem = f"it may have {MAX_CRON_LENGTH:,} characters"
    elif isinstance(cron, str) and len(fields := _SHORTHANDS.get(cron.strip().lower(), cron).split()) == 5:
        try:
            plain = " ".join(_unwrapped(field, *kind) for field, kind in zip(fields, _FIELDS, strict=True))
            next(CronSim(plain, datetime(2000, 1, 1)))
            return plain
        except CronSimError as error:
            problem = str(error).lower()
        except (StopIteration, ValueError):
            problem = "it matches no day"
    raise ValueError(
        f"{cron!r:.80} is not a cron expression: {problem}. "
        "Give the minute, hour, day, month and weekday, as in '30 2 * * *', or a word such as '@daily'."
    )


def _unwrapped(field: str, values: range, names: tuple[str, ...]) -> str:
    """A range that ends before it begins, such as ``22-2``, becomes a list. cronsim judges all else."""
    places = {str(value): place for place, value in enumerate(values)}
    places |= {name: place for place, name in enumerate(names)}
    if names is _WEEKDAYS:
        places["7"] = 7
    terms, wrapped = [], set[int]()
    for term in field.split(","):
        match = _RANGE.fullmatch(term.upper())
        ends = [places.get(end.lstrip("0") or "0", -1) for end in match.group(1, 2)] if match else []
        if match and ends[0] > ends[1] >= 0:
            wrapped.update([*values[ends[0] :], *values[: ends[1] + 1]][:: int(match[3] or 1)])
        else:
            terms.append(term)
    return ",".join([*terms, *map(str, sorted(wrapped))])


def _check_zone(zone: object) -> str:
    try:
        return ZoneInfo(str(zone)).key
    except (KeyError, OSError, ValueError):
        raise ValueError(f"{zone!r:.80} is not a time zone. Give a name like 'Europe/Berlin'.") from None
