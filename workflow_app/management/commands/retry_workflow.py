from typing import Any

from django.core.management.base import CommandError, CommandParser

from ...client import Client
from ...exceptions import BrokerError
from ...protocol.names import full_run_id
from ...reports import RunState
from ..base import WorkflowCommand
from ..watching import NO_WORKER, lacks_worker


class Command(WorkflowCommand):
    help = "Resume a failed run from the step that failed, and print the new run's id."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("run_id", type=str.strip, help="The failed run's id.")
        parser.add_argument("--restart", action="store_true", help="Start again from the first step instead.")

    def handle(self, *args: Any, run_id: str, restart: bool, **options: Any) -> None:
        client = Client()
        try:
            self.say(client.restart(run_id) if restart else client.resume(run_id))
        except BrokerError as error:
            if error.status != 404:
                raise
            raise CommandError(_why_not(client, full_run_id(run_id))) from error
        if lacks_worker():
            self.note(NO_WORKER)


def _why_not(client: Client, run_id: str) -> str:
    log = next(client.logs(run_id), None)
    if log is None:
        return f"No run has the id {run_id}. `manage.py workflow_runs --state failed` lists the failed ones."
    if log.state is RunState.FAILED:
        return f"Run {run_id} was retried or discarded already. A retry goes on under a new id."
    return f"Only a failed run can be retried, and the state of {run_id} is '{log.state}'."
