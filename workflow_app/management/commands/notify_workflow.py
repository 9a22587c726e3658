from typing import Any

from django.core.management.base import CommandError, CommandParser

from ...client import Client
from ...client.reasons import not_woken
from ...exceptions import BrokerError
from ...protocol import values
from ...protocol.names import full_run_id
from ...protocol.reports import RunState
from ..base import WorkflowCommand, accept_any_order
from ..inputs import parse_json


class Command(WorkflowCommand):
    help = "Send an event to the runs that wait for it."

    def add_arguments(self, parser: CommandParser) -> None:
        accept_any_order(parser)
        parser.add_argument("event", type=str.strip, help="The event's id.")
        parser.add_argument("data", nargs="?", help="The event's data, as JSON.")
        parser.add_argument(
            "--run-id", type=str.strip, help="Send it to this run, and keep it until that waits."
        )
        parser.add_argument("--idempotency-key", metavar="KEY", help="A run takes one event with this key.")

    def handle(self, *args: Any, event: str, data: str | None, run_id: str | None, **options: Any) -> None:
        client = Client()
        event_data = None if data is None else parse_json(data, "The event's data")
        if run_id is not None:
            run_id = self._check_run(client, full_run_id(run_id))
        woken = client.notify(event, event_data, run_id=run_id, idempotency_key=options["idempotency_key"])
        if woken is None:
            self.say(f"The event {event!r} is sent when the transaction commits.")
            return
        for waiter in woken:
            self.say(f"Woke {waiter.run_id}")
        if woken.errors:
            raise CommandError(values.printable(not_woken(woken)))
        if woken.outcome == "ended":
            raise CommandError(f"Run {run_id} has ended, and takes no more events.")
        if woken.outcome == "duplicate":
            self.say("Dropped, since an event with that key came before.")
        elif run_id and not woken:
            self.say(f"{run_id} is not waiting for {event!r} yet. The event is kept for it.")
        elif not woken:
            self.say(f"Nobody was waiting for {event!r}, so it is lost. Use --run-id to keep it for a run.")
        else:
            self.note_missing_worker()

    def _check_run(self, client: Client, run_id: str) -> str:
        try:
            log = next(client.logs(run_id), None)
        except BrokerError:  # QStash keeps its logs apart, and an event must not depend on them
            return run_id
        if log is None:
            self.note(f"No run {run_id} is known yet. Check the id.")
        elif log.state in (RunState.SUCCEEDED, RunState.CANCELED):
            raise CommandError(f"Run {run_id} has ended ({log.state}), and takes no more events.")
        elif log.state is RunState.FAILED:
            self.note(f"Run {run_id} has failed. It gets the event only if it is resumed.")
        return run_id
