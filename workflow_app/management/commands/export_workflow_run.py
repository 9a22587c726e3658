from typing import Any

from django.core.management.base import CommandParser

from ...records.recordings import decrypted, load_run, write_export
from ..base import WorkflowCommand


class Command(WorkflowCommand):
    help = "Write a run's deliveries to standard output, for replay_delivery --file and check_workflows."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("run_id", type=str.strip)
        parser.add_argument(
            "--decrypt", action="store_true", help="Write encrypted and large values out in plain text."
        )

    def handle(self, *args: Any, run_id: str, decrypt: bool, **options: Any) -> None:
        recording = load_run(run_id)
        self.stdout.write(write_export(decrypted(recording) if decrypt else recording))
