"""What the app's commands share: errors as one clear line, output that stays text, and ``--all``."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timezone
from functools import partial
from typing import Any, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser, OutputWrapper
from django.core.serializers.json import DjangoJSONEncoder
from django.db import DatabaseError
from django.db.migrations.recorder import MigrationRecorder
from django.utils.dateparse import parse_datetime
from django.utils.timezone import is_aware, make_aware
from tqdm import tqdm

from ..client.reasons import Reasons
from ..client.steering import Tally
from ..conf import conf
from ..exceptions import WorkflowError
from ..host import clock
from ..host.database import connection
from ..protocol import values
from ..protocol.durations import to_seconds

T = TypeVar("T")

# Seconds of work before a progress bar appears
PROGRESS_DELAY = 1.0
PAGE_SIZE = 100


class WorkflowCommand(BaseCommand):
    def execute(self, *args: Any, **options: Any) -> str | None:
        try:
            return super().execute(*args, **options)
        except (WorkflowError, ImproperlyConfigured, ValueError) as error:
            raise CommandError(values.printable(error)) from error
        except DatabaseError:
            require_tables()
            raise

    def say(self, text: object, style: Callable[[str], str] | None = None) -> None:
        self.stdout.write(_writable(text, self.stdout), style)

    def say_table(self, rows: Sequence[Sequence[object]]) -> None:
        cells = [[_writable(cell, self.stdout) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            self.say("  ".join(map(str.ljust, row, widths)).rstrip())

    def note(self, text: object, style: Callable[[str], str] | None = None) -> None:
        """Print one line for the reader, apart from the output that a script may be taking."""
        self.stderr.write(_writable(text, self.stderr), style or self.style.WARNING)

    def note_missing_worker(self) -> None:
        reasons = Reasons()
        if reasons.lacks_worker or reasons.only_draining:
            self.note("Queued, but no worker is running. Start one: manage.py workflow_worker")

    def say_json(self, value: object) -> None:
        # In ASCII, so that it is safe in a terminal and the same in every locale
        self.stdout.write(json.dumps(value, cls=DjangoJSONEncoder))

    def progress(self, unit: str, items: Any = None, *, total: int | None = None, shown: bool = True) -> Any:
        """A bar on standard error, if that is a terminal and the work takes a while."""
        hidden = not (shown and sys.stderr.isatty())
        return tqdm(items, total=total, unit=unit, delay=PROGRESS_DELAY, leave=False, disable=hidden)


class BulkCommand(WorkflowCommand):
    """Acts on the runs that it is given or, with ``--all``, on all that a filter selects."""

    # What it does to a run, as in "3 canceled"
    participle: str
    # The options that only --all takes
    narrowing: tuple[str, ...] = ("workflow", "label", "since", "dry_run")

    def add_bulk_arguments(self, parser: CommandParser, which: str) -> None:
        add = parser.add_argument
        add("--all", action="store_true", help=f"All {which} runs, or those that the next options select.")
        add("--workflow", metavar="TARGET", type=str.strip, help="A URL name, a dotted path or a URL.")
        add("--label", type=str.strip, action="append", help="Can be repeated, for runs with any of them.")
        add("--since", type=argument(_since), metavar="WHEN", help="Started since: 2h, or an ISO 8601 time.")
        add("--dry-run", action="store_true", help="List the runs, and change nothing.")

    def is_bulk(self, has_ids: bool, options: dict[str, Any]) -> bool:
        if options["all"] == has_ids:
            raise CommandError("Give a run's id or --all" + (", not both." if has_ids else "."))
        for name in self.narrowing:
            if has_ids and options[name] not in (None, False):
                raise CommandError(f"--{name.replace('_', '-')} goes with --all, not with a run's id.")
            # An unset variable in a script must not select everything.
            if options[name] == "":
                raise CommandError(f"--{name} is empty. Give it a value, or leave it out.")
        return not has_ids

    def selection(self, options: dict[str, Any]) -> dict[str, Any]:
        """The filter, as keywords for ``Client.logs`` and ``Client.failed``."""
        return {"page_size": PAGE_SIZE, **{name: options[name] for name in ("workflow", "label", "since")}}

    def act_on_all(self, selected: Iterable[str], act: Callable[[str], str | None], *, dry_run: bool) -> int:
        """``act`` returns the line to print, or ``None`` if it skips the run. Returns how many were done."""
        # All are listed first, so that a retry which fails again is not taken once more.
        run_ids = list(dict.fromkeys(reversed([*self.progress("run", selected)])))
        if dry_run:
            for run_id in run_ids:
                self.say(run_id)
            self.say(f"{len(run_ids):,} would be {self.participle}.")
            return 0
        tally = Tally()
        try:
            for run_id in (bar := self.progress("run", run_ids)):
                bar.clear()
                outcome = tally.attempt(partial(act, run_id))
                if isinstance(outcome, WorkflowError):
                    self.note(f"{run_id} was not {self.participle}: {outcome}")
                elif outcome:
                    self.say(outcome)
        finally:
            self.say(
                f"{tally.done:,} {self.participle}, {tally.skipped:,} skipped, {tally.failed:,} failed, "
                f"of {len(run_ids):,}."
            )
        if tally.failed:
            raise CommandError(f"{tally.failed:,} of {len(run_ids):,} runs could not be {self.participle}.")
        return tally.done


def _writable(text: object, stream: OutputWrapper) -> str:
    """One line, with escapes for the characters that would move the cursor or that the stream lacks."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return values.printable(text).encode(encoding, "backslashreplace").decode(encoding)


def require_tables() -> None:
    if not any(app == "workflow_app" for app, _ in MigrationRecorder(connection()).applied_migrations()):
        database = "" if conf.DATABASE == "default" else f" --database {conf.DATABASE}"
        raise CommandError(f"The app's tables are missing. Run `manage.py migrate{database}`.")


def accept_any_order(parser: CommandParser) -> None:
    """Before Python 3.12.7, an option ahead of an optional positional argument makes that unrecognized."""
    parser.parse_args = parser.parse_intermixed_args  # type: ignore[method-assign]


def add_missing_headers(parser: CommandParser) -> None:
    text = "'Name: value' of a header that the records do not keep. Repeatable."
    parser.add_argument("--header", action="append", default=[], type=argument(header), help=text)


def argument(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Make a parser's own message the one that argparse shows."""

    def parse_argument(text: str) -> T:
        try:
            return parse(text.strip())
        except ValueError as error:
            raise argparse.ArgumentTypeError(values.printable(error)) from None

    return parse_argument


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number above 0.")
    return int(text)


def header(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"([^:=\s]+)\s*[:=]\s*(.*)", text)
    if not match:
        raise ValueError(f"{text!r} is not a header. Write it as 'Name: value'.")
    return match[1], match[2]


def moment(text: str) -> datetime | float:
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    if moment := parse_datetime(text):
        return moment if is_aware(moment) else make_aware(moment)
    raise ValueError(f"{text!r} is not a time. Write it as 2030-01-31T09:00+01:00, or in Unix seconds.")


def _since(text: str) -> datetime:
    if text[-1:].lower() in ("d", "h", "m", "s"):
        return datetime.fromtimestamp(max(clock.now() - to_seconds(text), 0), timezone.utc)
    if text.isdecimal():  # it could mean seconds ago or Unix seconds, which select very different runs
        raise ValueError(f"{text!r} has no unit. Write it as 2h, or as 2030-01-31T09:00+01:00.")
    when = moment(text)
    return when if isinstance(when, datetime) else datetime.fromtimestamp(when, timezone.utc)


# Keywords for ``add_argument``
COUNT: dict[str, Any] = {"type": argument(positive), "metavar": "N"}
DURATION: dict[str, Any] = {"type": argument(to_seconds), "metavar": "DURATION"}
