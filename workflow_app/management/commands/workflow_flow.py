from dataclasses import asdict
from typing import Any

from django.core.management.base import CommandError, CommandParser

from ...client import Client, reasons
from ...execution.listings import FlowKey, Queue
from ..base import DURATION, WorkflowCommand, accept_any_order

_TARGETS, _LIMITS = ("key", "queue", "workflow", "run"), ("parallelism", "rate", "period")


class Command(WorkflowCommand):
    help = "Show flow-control keys and queues, pause those, a workflow or a run, or override a key's limits."

    def add_arguments(self, parser: CommandParser) -> None:
        accept_any_order(parser)
        add = parser.add_argument
        add(
            "action", nargs="?", choices=["pause", "unpause", "limit", "reset"], help="Without one, it lists."
        )
        add("name", nargs="?", type=str.strip, metavar="KEY", help="The same as --key.")
        add("--key", type=str.strip, help="A flow-control key.")
        add("--queue", type=str.strip, help="The queue to pause or unpause.")
        add("--workflow", type=str.strip, metavar="TARGET", help="The workflow to pause or unpause.")
        add("--run", type=str.strip, metavar="RUN_ID", help="The run to pause or unpause.")
        add("--parallelism", type=int, metavar="N", help="For limit: deliveries at once.")
        add("--rate", type=int, metavar="N", help="For limit: deliveries that start in a period.")
        add("--period", **DURATION, help="For limit: the rate's period.")
        add("--json", action="store_true", help="List one JSON object a line.")

    def handle(self, *args: Any, **options: Any) -> None:
        if options["name"] is not None and options["key"] is not None:
            raise CommandError("Give the key once: by itself, or after --key.")
        options["key"] = options["key"] if options["name"] is None else options["name"]
        targets = {name: options[name] for name in _TARGETS if options[name] is not None}
        limits = {name: options[name] for name in _LIMITS if options[name] is not None}
        action = options["action"]
        if limits and action != "limit":
            raise CommandError("--parallelism, --rate and --period go with the action limit.")
        if action is None:
            if targets:
                raise CommandError("Say what to do with it: pause, unpause, limit or reset.")
            self._list(as_json=options["json"])
            return
        if action in ("limit", "reset") and list(targets) != ["key"]:
            raise CommandError(f"{action} takes a flow-control key, and no queue or workflow, nor a run.")
        if len(targets) != 1:
            raise CommandError("Give one of a key, --queue and --workflow, or --run.")
        [(kind, name)] = targets.items()
        self._note_if_unknown(kind, name)
        if action == "limit":
            Client().set_limit(name, **limits)
            self.say(f"The key {name} keeps that limit until you reset it.")
        elif action == "reset":
            Client().reset_limit(name)
            self.say(f"The key {name} has the limits of the code again.")
        else:
            (Client().pause if action == "pause" else Client().unpause)(
                **{"run_id" if kind == "run" else kind: name}
            )
            self.say(f"The {kind} {name} is {action}d.")

    def _note_if_unknown(self, kind: str, name: str) -> None:
        """In an incident, a misspelled name must not pass for a pause that works."""
        if kind == "key" and name not in [key.key for key in Client().flow_keys(name)]:
            self.note(f"No run or step has used the key {name} yet. Check its spelling.")
        if kind == "queue" and name not in [queue.name for queue in Client().queues()]:
            self.note(f"The queue {name} has no worker and nothing due. Check its spelling.")

    def _list(self, *, as_json: bool) -> None:
        client = Client()
        rows = [("key", asdict(key), _describe_key(key)) for key in client.flow_keys()]
        rows += [("queue", asdict(queue), _describe_queue(queue)) for queue in client.queues()]
        for name in client.paused_workflows():
            rows.append(("workflow", {"name": name, "is_paused": True}, f"{name}: paused"))
        for kind, fields, text in rows:
            self.say_json({"kind": kind, **fields}) if as_json else self.say(f"{kind} {text}")
        if not (rows or as_json):
            self.say("No key is in use, and nothing is waiting.")


def _describe_key(key: FlowKey) -> str:
    limits = reasons.limits(key.parallelism, key.rate, key.period) or "no limit"
    pinned = " (overridden)" if key.pinned else ""
    load = f"{key.running} running; {key.backlog} held back"
    return f"{key.key}: {'paused; ' * key.is_paused}{limits}{pinned}; {load}"


def _describe_queue(queue: Queue) -> str:
    age = f", the oldest for {reasons.length(queue.age)}" if queue.backlog else ""
    workers = f"{queue.workers or 'no'} worker{'s' * (queue.workers > 1)}"
    return f"{queue.name}: {'paused; ' * queue.is_paused}{workers}; {queue.backlog} waiting{age}"
