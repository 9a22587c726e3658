from typing import Any

from django.core.management.base import CommandError, CommandParser

from ...engine.pruning import count_owing
from ...records.pruning import prune
from ..base import DURATION, WorkflowCommand


class Command(WorkflowCommand):
    help = "Delete ended runs from the records, the engine and the receipts. Workers can keep running."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        age = "How long ago a run must have ended, such as 30d or 12h. A bare number is seconds."
        add("--older-than", required=True, **DURATION, help=age)
        add(
            "--include-resumable",
            action="store_true",
            help="Also delete failed runs that could still be resumed, and what failed to leave the outbox.",
        )
        add("--force", action="store_true", help="With that, also those whose undos are still to do.")
        add("--dry-run", action="store_true", help="Count, and delete nothing.")

    def handle(self, *args: Any, older_than: float, dry_run: bool, **options: Any) -> None:
        resumable, force = options["include_resumable"], options["force"]
        if force and not resumable:
            raise CommandError("--force goes with --include-resumable.")
        with self.progress("row", shown=options["verbosity"] > 0) as bar:
            deleted = prune(
                older_than, include_resumable=resumable, force=force, dry_run=dry_run, progress=bar.update
            )
        if options["verbosity"]:
            self.say("Would delete:" if dry_run else "Deleted:")
            for name, count in deleted.items():
                self.say(f"  {name}: {count:,}")
        if resumable and not force and (count := count_owing(older_than)):
            self.note(
                f"Kept, since their undos are still to do: {count:,} failed runs. Cancel each to execute "
                "them, or add --force."
            )
