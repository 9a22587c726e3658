from typing import Any

from django.core.management.base import CommandParser

from ...client import Client
from ..base import WorkflowCommand


class Command(WorkflowCommand):
    help = "Resume a failed run from the step that failed, and print the new run's id."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("run_id", type=str.strip)
        parser.add_argument("--restart", action="store_true", help="Start again from the first step instead.")

    def handle(self, *args: Any, run_id: str, restart: bool, **options: Any) -> None:
        self.say(Client().restart(run_id) if restart else Client().resume(run_id))
