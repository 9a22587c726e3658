from typing import Any

from django.core.management.base import CommandParser

from ...protocol.durations import to_seconds
from ...records.pruning import prune
from ..base import WorkflowCommand, argument


class Command(WorkflowCommand):
    help = "Delete ended runs from the records, the engine and the receipts. Workers can keep running."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--older-than",
            required=True,
            type=argument(to_seconds),
            metavar="DURATION",
            help="How long ago a run must have ended, such as 30d or 12h. A bare number is seconds.",
        )
        parser.add_argument(
            "--include-resumable",
            action="store_true",
            help="Also delete failed runs that could still be resumed.",
        )
        parser.add_argument("--dry-run", action="store_true", help="Count, and delete nothing.")

    def handle(
        self, *args: Any, older_than: float, include_resumable: bool, dry_run: bool, **options: Any
    ) -> None:
        with self.progress("row", shown=options["verbosity"] > 0) as bar:
            deleted = prune(
                older_than, include_resumable=include_resumable, dry_run=dry_run, progress=bar.update
            )
        if options["verbosity"]:
            self.say("Would delete:" if dry_run else "Deleted:")
            for name, count in deleted.items():
                self.say(f"  {name}: {count:,}")
