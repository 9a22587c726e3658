"""A schedule that has been checked, and those that the code declares."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any, get_args

from django.conf import settings

from ..codecs import chain, encryption
from ..conf import conf
from ..exceptions import BrokerError, UnsupportedFeature
from ..execution.broker import Feature, broker_class, require_ticks, usable
from ..host import targets
from ..host.targets import Endpoint, Target
from ..middleware import carrying
from ..protocol.commands import StartRun
from ..protocol.durations import to_seconds
from ..protocol.messages import RunAddress, Timing
from ..protocol.names import RUN_PREFIX, as_text
from ..protocol.options import RunOptions, ScheduleOptions, TriggerOptions
from ..protocol.schedules import SCHEDULED_FOR, Overlap, Schedule, Ticks
from ..protocol.settings import load_settings, store_settings

# It leaves room for the tick in a run's id.
MAX_NAME_LENGTH = 160

_NAME = re.compile(rf"[A-Za-z0-9._-]{{1,{MAX_NAME_LENGTH}}}")
_OF_ONE_RUN = TriggerOptions.__annotations__.keys() - ScheduleOptions.__annotations__


@dataclass(frozen=True)
class Definition:
    name: str
    # The workflow's path in this project, which is then found whatever BASE_URL becomes
    path: str
    ticks: Ticks
    # As it is stored
    payload: str
    overlap: Overlap
    catch_up: float | None
    options: RunOptions

    @classmethod
    def of(cls, name: str, target: Target, schedule: Schedule, *, carries: bool = False) -> "Definition":
        """If it ``carries``, each of its runs gets what middleware carries here and now."""
        with naming(check_name(name)):
            if not isinstance(schedule, Schedule):
                raise ValueError(f"{schedule!r:.80} is not a Schedule. Write Schedule('30 2 * * *').")
            ticks = Ticks.of(schedule, settings.TIME_ZONE)
            if schedule.overlap not in get_args(Overlap):
                raise ValueError(f"overlap must be 'skip', 'allow' or 'queue', not {schedule.overlap!r:.80}.")
            for option in schedule.options:
                if option in _OF_ONE_RUN:
                    raise ValueError(f"{option}= is about a single run. Leave it out.")
            if isinstance(schedule.options.get("expires"), datetime):
                raise ValueError("expires= takes a duration here, since it is for every run.")
            require_ticks(ticks)
            if schedule.overlap == "queue":
                Feature.QUEUED_TICKS.require()
            url = targets.resolve(target)[0]
            if not (path := targets.local_path(url)):
                bare_url = targets.bare_url(url)
                raise ValueError(f"{bare_url} is no workflow of this project. Schedule one that invokes it.")
            payload_type = targets.declared_type(url, "payload_type")
            payload = chain.write(schedule.payload, "The payload", None, payload_type)
            options = usable(RunOptions.of(schedule.options, ScheduleOptions))
            options = encryption.seal_options(carrying(options, is_lasting=True) if carries else options)
            catch_up = None if schedule.catch_up is None else to_seconds(schedule.catch_up)
            return cls(name, path, ticks, payload, schedule.overlap, catch_up, options)

    @classmethod
    def load(cls, name: str, stored: dict[str, Any]) -> "Definition":
        options = RunOptions(
            settings=load_settings(stored["settings"]), timing=Timing(stored["delay"]), **stored["options"]
        )
        ticks = Ticks(*stored["ticks"])
        return cls(
            name, stored["path"], ticks, stored["payload"], stored["overlap"], stored["catch_up"], options
        )

    @property
    def stored(self) -> dict[str, Any]:
        given = self.options.given
        return {
            "path": self.path,
            "ticks": list(self.ticks),
            "payload": self.payload,
            "overlap": self.overlap,
            "catch_up": self.catch_up,
            "settings": dict(store_settings(self.options.settings)),
            "delay": self.options.timing.delay,
            "options": {name: given[name] for name in given if name not in ("settings", "timing")},
        }

    def is_stored_as(self, stored: dict[str, Any] | None) -> bool:
        ours, theirs = (
            encryption.comparable(json.dumps(each, sort_keys=True)) for each in (self.stored, stored)
        )
        return ours == theirs

    @property
    def url(self) -> str:
        return conf.base_url + self.path

    def run_id(self, tick: float) -> str:
        moment = datetime.fromtimestamp(tick, timezone.utc)
        fraction = f".{moment:%f}"[:4] if moment.microsecond else ""
        return f"{RUN_PREFIX}{self.name}-{moment:%Y%m%dT%H%M%S}{fraction}Z"

    def start(self, tick: float, run_id: str = "") -> StartRun:
        """The command that starts a tick's run, with the workflow's defaults of today."""
        url, defaults = targets.resolve(self.path)
        headers = {**self.options.headers, SCHEDULED_FOR: self.ticks.local(tick).isoformat()}
        keeps_apart = self.overlap != "allow" and broker_class().is_local
        options = replace(self.options, headers=headers, schedule=self.name if keeps_apart else None)
        options = options.over(defaults)
        return StartRun(RunAddress(run_id or self.run_id(tick), url), self.payload.encode(), options)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Whatever is wrong in the block is raised under the schedule's name."""
    try:
        yield
    except (BrokerError, UnsupportedFeature, ValueError) as error:
        error.args = (f"Schedule {name!r}: {error}",)
        raise


def check_name(name: object) -> str:
    if isinstance(name, str) and _NAME.fullmatch(name):
        return name
    raise ValueError(
        f"{name!r:.80} is not a valid name for a schedule. "
        f"Use 1 to {MAX_NAME_LENGTH} ASCII letters, digits, dots, hyphens and underscores."
    )


def declared(*, strict: bool = False) -> dict[str, Definition]:
    """Those with a mistake are left to the system checks, unless it is ``strict``."""
    definitions = {}
    for _, found in declarations():
        if isinstance(found, Definition):
            definitions[found.name] = found
        elif strict:
            raise found
    return definitions


def declarations() -> Iterator[tuple[Endpoint, Definition | Exception]]:
    """Each schedule in the project's code, or what is wrong with it."""
    classes, names = set[type](), set[str]()
    for endpoint in targets.endpoints():
        schedules = endpoint.initkwargs.get("schedules")
        if schedules is None:
            # A class that has two URLs ticks at the first.
            schedules = () if endpoint.view_class in classes else endpoint.view_class.schedules
            classes.add(endpoint.view_class)
        if not isinstance(schedules, list | tuple):
            yield endpoint, ValueError(f"schedules must be a list, not {type(schedules).__name__}.")
            continue
        for name, schedule in _named(endpoint, schedules):
            try:
                definition = Definition.of(name, endpoint.path or endpoint.view_class, schedule)
                if name in names:
                    raise ValueError(f"Schedule {name!r}: Another has this name. Give each its own name=.")
            except (ValueError, UnsupportedFeature) as error:
                yield endpoint, error
            else:
                names.add(name)
                yield endpoint, definition


def _named(endpoint: Endpoint, schedules: list[Any] | tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    workflow = re.sub(r"[^A-Za-z0-9._-]", ".", endpoint.name)[-MAX_NAME_LENGTH + 10 :]
    unnamed = 0
    for schedule in schedules:
        if (name := getattr(schedule, "name", None)) is None:
            unnamed += 1
            name = workflow if unnamed == 1 else f"{workflow}-{unnamed}"
        yield as_text(name), schedule
