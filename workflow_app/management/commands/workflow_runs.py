from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.utils.text import Truncator

from ...client import Client, sending
from ...client.reasons import conditions, length, local_time
from ...client.status import of_log
from ...models import WorkflowRun
from ...models.records import to_datetime
from ...records.listing import GRACE, Listed, find_run, list_runs
from ..base import COUNT, DURATION, WorkflowCommand
from ..watching import preview

TABLE_LENGTH = 50
COLUMNS = ("RUN", "STATE", "WORKFLOW", "CREATED", "DURATION", "DETAIL")
# A broker cannot be asked for finished generations alone.
STATES = [state for state in WorkflowRun.State.values if state != WorkflowRun.State.CONTINUED]
STEP_FIELDS = ("number", "name", "kind", "state", "output", "created_at")


class Command(WorkflowCommand):
    help = "List runs, newest first, or show one. Their state comes from the broker."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("run_id", nargs="?", type=str.strip, help="Show this run, with its steps.")
        add("--state", type=str.lower, choices=STATES)
        add("--workflow", metavar="TARGET", type=str.strip, help="A URL name, a dotted path or a URL.")
        add("--overdue", action="store_true", help="Only overdue runs. Exit 1 if there are any.")
        grace = "How late a delivery may be before its run is overdue (default: %(default)d s)."
        add("--grace", **DURATION, default=GRACE, help=grace)
        add("--limit", **COUNT, help=f"At most this many (default: {TABLE_LENGTH}, or all with --json).")
        add("--stream", action="store_true", help="Print what the run emits until it ends, an event a line.")
        add("--json", action="store_true", help="Print one JSON object a line.")

    def handle(self, *args: Any, run_id: str | None, **options: Any) -> None:
        if options["stream"]:
            self._follow(run_id)
            return
        # The outbox comes first, since a broker that refuses triggers may fail to list its runs too.
        is_stuck = options["overdue"] and run_id is None and self._note_outbox(options["grace"])
        if run_id is None:
            runs = list_runs(**{name: options[name] for name in ("state", "workflow", "overdue", "grace")})
        elif options["state"] or options["workflow"]:
            raise CommandError("Give a run id, or --state and --workflow to list runs, not both.")
        else:
            runs = iter([find_run(run_id, options["grace"])])

        if options["json"]:
            overdue = 0
            for run in islice(runs, options["limit"]):
                self.say_json(_as_json(run, with_steps=run_id is not None))
                overdue += bool(run.overdue)
        else:
            shown = self._show(next(runs)) if run_id else self._list(runs, options)
            overdue = sum(bool(run.overdue) for run in shown)
        if overdue and options["overdue"]:
            raise CommandError("Runs are overdue." if overdue > 1 else "A run is overdue.")
        if is_stuck:
            raise CommandError("The outbox holds what the broker lacks. `workflow_worker --burst` sends it.")

    def _follow(self, run_id: str | None) -> None:
        if run_id is None:
            raise CommandError("--stream is about one run. Give its id.")
        for event in Client().stream(run_id):
            self.say_json(vars(event))
            self.stdout.flush()

    def _note_outbox(self, grace: float) -> bool:
        stuck = list(sending.stuck(grace)[:TABLE_LENGTH])
        for item in stuck:
            since, error = _time(to_datetime(item.created_at)), item.error or "Nobody has tried to send it."
            self.note(f"{item} is in the outbox since {since}. {error}")
        return bool(stuck)

    def _list(self, runs: Iterator[Listed], options: dict[str, Any]) -> list[Listed]:
        shown = list(islice(runs, options["limit"] or TABLE_LENGTH))
        if not shown:
            self.say("No run is overdue." if options["overdue"] else "No runs found.")
            return shown
        self.say_table([COLUMNS, *map(_row, shown)])
        if next(runs, None):
            self.note(f"These are the newest {len(shown)}. Use --limit for more.", str)
        return shown

    def _show(self, run: Listed) -> list[Listed]:
        log, record, status = run.log, run.record, of_log(run.log, run.record)
        facts = {
            "Run": log.run_id,
            "Workflow": record.workflow,
            "State": status.state if status.paused else record.state,
            "Overdue": run.overdue and _detail(run),
            "Reason": not run.overdue and status.reason,
            "Step": record.current_step,
            "Progress": preview(status.progress),
            "Due": record.due_at and _time(record.due_at),
            "Labels": ", ".join(log.labels),
            "Parent": log.parent_id,
            "Retried as": record.pk and ", ".join(record.successors.values_list("run_id", flat=True)),
            "Created": _time(record.created_at),
            "Duration": length(record.duration),
            "Payload": preview(log.payload),
            "Result": preview(log.result),
            "Error": log.error,
        }
        self.say_table([(f"{name}:", value) for name, value in facts.items() if value])
        if log.steps:
            self.say("")
            rows = [
                (step.number, step.name, step.kind, step.pending_state or step.state, preview(step.output))
                for step in log.steps
            ]
            self.say_table([("STEP", "NAME", "KIND", "STATE", "OUTPUT"), *rows])
        for attempt in log.failed_attempts:
            self.say(f"An attempt of {attempt.step or 'its delivery'} failed: {attempt.message}")
        return [run]


def _row(run: Listed) -> tuple[object, ...]:
    record = run.record
    when = (_time(record.created_at), length(record.duration))
    is_paused = not record.has_ended and conditions([record.run_id]).get(record.run_id) == "run_paused"
    return (record.run_id, "paused" if is_paused else record.state, record.workflow, *when, _detail(run))


def _detail(run: Listed) -> str:
    if run.overdue:
        return f"{length(run.overdue.lateness)} late. {run.overdue.reason}"
    return Truncator(run.log.error or run.record.current_step).chars(80)


def _as_json(run: Listed, *, with_steps: bool) -> dict[str, Any]:
    log, record = run.log, run.record
    fields = {
        "run_id": log.run_id,
        "state": record.state,
        "result": log.result,
        "error": log.error,
        "workflow": record.workflow,
        "labels": log.labels,
        "current_step": record.current_step or None,
        "created_at": log.created_at,
        "ended_at": log.ended_at,
        "overdue": run.overdue and vars(run.overdue),
    }
    if with_steps:
        steps = [{name: getattr(step, name) for name in STEP_FIELDS} for step in log.steps]
        status = of_log(log, record)
        fields.update(reason=status.reason, progress=status.progress, paused=status.paused)
        fields.update(payload=log.payload, steps=steps, failed_attempts=list(map(vars, log.failed_attempts)))
    return fields


def _time(moment: datetime) -> str:
    return f"{local_time(moment):%Y-%m-%d %H:%M:%S}"
