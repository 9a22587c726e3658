from dataclasses import asdict
from typing import Any

from django.core.management.base import CommandParser

from ...client import Client, reasons, schedules
from ...protocol.schedules import ScheduleStatus
from ..base import WorkflowCommand


class Command(WorkflowCommand):
    help = "List the schedules with their next ticks, send them to QStash, or steer one."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print one JSON object for each.")
        add = parser.add_mutually_exclusive_group().add_argument
        add(
            "--sync",
            action="store_true",
            help="Send the declared schedules to QStash, and remove those that the code no longer has.",
        )
        add("--run", metavar="NAME", help="Start a run of this schedule now, and print its id.")
        add("--pause", metavar="NAME", help="Drop this schedule's ticks until it is unpaused.")
        add("--unpause", metavar="NAME", help="Let this schedule go on with its next tick.")

    def handle(self, *args: Any, **options: Any) -> None:
        if (name := options["run"]) is not None:
            run_id = schedules.run_now(name)
            self.say_json({"run_id": run_id}) if options["json"] else self.say(run_id)
            self.note_missing_worker()
            return
        if options["sync"]:
            for verb, names in zip(("Sent to", "Removed from"), schedules.sync(), strict=True):
                if names:
                    self.note(f"{verb} QStash: {', '.join(names)}", str)
        name = options["unpause"] if options["pause"] is None else options["pause"]
        if name is not None:
            schedules.pause(name, is_paused=options["pause"] is not None)
        listed = [each for each in Client().schedules() if name in (None, each.name)]
        if options["json"]:
            for each in listed:
                self.say_json(asdict(each))
        elif listed:
            self._list(listed)
        else:
            self.say("There are no schedules. Give a WorkflowView `schedules`, or call Client().schedule().")

    def _list(self, listed: list[ScheduleStatus]) -> None:
        table = [("NAME", "WORKFLOW", "WHEN", "NEXT", "LAST RUN")]
        for each in listed:
            when = f"{each.cron} ({each.timezone})" if each.cron else reasons.schedule_rule(each)
            at = each.next_at
            upcoming = f"{at:%Y-%m-%d %H:%M:%S %Z}, {reasons.distance(at)}" if at else "paused"
            table.append((each.name, each.workflow, when, upcoming, each.last_run_id or "-"))
        self.say_table(table)
        for each in listed:
            if at := each.dropped_at:
                tick = f"the tick of {at:%Y-%m-%d %H:%M:%S %Z}"
                self.say(f"{each.name}: {tick} was dropped, since {each.dropped_because}.")
        if pending := [each.name for each in listed if each.pending]:
            self.note(f"{reasons.pending_schedules()} {', '.join(pending)}")
