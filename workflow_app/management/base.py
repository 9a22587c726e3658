"""What the app's commands share: errors as one clear line, and output that stays text."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, OutputWrapper
from django.core.serializers.json import DjangoJSONEncoder
from django.db import DatabaseError
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone
from django.utils.dateparse import parse_datetime
from tqdm import tqdm

from ..conf import conf
from ..exceptions import WorkflowError
from ..host.database import connection
from ..protocol import values
from ..status.reasons import Reasons

T = TypeVar("T")

# Seconds of work before a progress bar appears
PROGRESS_DELAY = 1.0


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

    def progress(self, unit: str, total: int | None = None, *, shown: bool = True) -> "tqdm[NoReturn]":
        """A bar on standard error, if that is a terminal and the work takes a while."""
        hidden = not (shown and sys.stderr.isatty())
        return tqdm(total=total, unit=unit, delay=PROGRESS_DELAY, leave=False, disable=hidden)


def _writable(text: object, stream: OutputWrapper) -> str:
    """One line, with escapes for the characters that would move the cursor or that the stream lacks."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return values.printable(text).encode(encoding, "backslashreplace").decode(encoding)


def require_tables() -> None:
    if not any(app == "workflow_app" for app, _ in MigrationRecorder(connection()).applied_migrations()):
        database = "" if conf.DATABASE == "default" else f" --database {conf.DATABASE}"
        raise CommandError(f"The app's tables are missing. Run `manage.py migrate{database}`.")


def accept_any_order(parser: argparse.ArgumentParser) -> None:
    """Before Python 3.12.7, an option ahead of an optional positional argument makes that unrecognized."""
    parser.parse_args = parser.parse_intermixed_args  # type: ignore[method-assign]


def add_missing_headers(parser: argparse.ArgumentParser) -> None:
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
        return moment if timezone.is_aware(moment) else timezone.make_aware(moment)
    raise ValueError(f"{text!r} is not a time. Write it as 2030-01-31T09:00+01:00, or in Unix seconds.")
