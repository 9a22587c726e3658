from typing import Any

from django.core.management.base import CommandError, CommandParser

from ...client import Client
from ...protocol.names import full_run_id
from ..base import BulkCommand


class Command(BulkCommand):
    help = "Cancel live runs. A step in flight finishes, but its result is dropped. A saga is undone first."
    participle = "canceled"

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "run_ids", nargs="*", type=str.strip, metavar="RUN_ID", help="The prefix wfr_ is optional."
        )
        parser.add_argument("--force", action="store_true", help="End at once, without executing undos.")
        parser.add_argument("--children", action="store_true", help="Cancel all their descendants too.")
        self.add_bulk_arguments(parser, "live")

    def handle(self, *args: Any, run_ids: list[str], force: bool, children: bool, **options: Any) -> None:
        client, not_live = Client(), []
        if self.is_bulk(bool(run_ids), options):
            self._cancel_all(client, options, force=force, children=children)
        for run_id in dict.fromkeys([full_run_id(each) for each in run_ids]):
            if client.cancel(run_id, children=children, force=force):
                self.say(f"Canceled {run_id}")
            else:
                not_live.append(run_id)
        if not_live:
            raise CommandError(f"Not canceled, as no live run has that id: {', '.join(not_live)}")

    def _cancel_all(self, client: Client, options: dict[str, Any], *, force: bool, children: bool) -> None:
        handled = []

        def cancel(run_id: str) -> str | None:
            was_live = client.cancel(run_id, force=force)
            handled.append(run_id)
            return f"Canceled {run_id}" if was_live else None

        live = client.logs(state="running", **self.selection(options))
        try:
            self.act_on_all((log.run_id for log in live), cancel, dry_run=options["dry_run"])
        finally:
            if children and handled:
                client.cancel(*handled, children=True, force=force)
