from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.db import DatabaseError

from ...exceptions import BrokerError
from ...protocol import headers as h
from ...records.recordings import BadExport, live_records
from ...records.replay import Check, Finding, Findings, Verdict
from ..base import WorkflowCommand, add_missing_headers
from ..inputs import find_exports, open_export

WOULD_BREAK, NOT_EXAMINED = 1, 2


class Command(WorkflowCommand):
    help = (
        "Replay every unfinished run against today's code, without executing a step. "
        "Exits 1 if any would break, and 2 if some could not be examined."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "exports",
            nargs="*",
            metavar="EXPORTS",
            help="Check these exported runs, or folders of them, instead.",
        )
        add_missing_headers(parser)

    def execute(self, *args: Any, **options: Any) -> str | None:
        self._check = Check()
        try:
            return super().execute(*args, **options)
        except (CommandError, DatabaseError) as error:
            # Whatever else stops the check must not read as a verdict on the code.
            code = WOULD_BREAK if self._check.count(Verdict.BREAKS) else NOT_EXAMINED
            raise CommandError(str(error), returncode=code) from error

    def handle(self, *args: Any, exports: list[str], **options: Any) -> None:
        check, shown = self._check, options["verbosity"] > 0
        check.headers = h.check_headers(dict(options["header"]))
        try:
            if exports:
                for name in self.progress("file", find_exports(exports), shown=shown):
                    self._examine_file(name)
            else:
                with self.progress("run", total=live_records().count(), shown=shown) as bar:
                    check.examine_live_runs(bar.update)
        except BrokerError as error:
            if not check.count(Verdict.BREAKS):
                raise
            self.note(f"The check was cut short, but what it had found stands. {error}")
        for workflow, findings in sorted(check.workflows.items()):
            self._show(workflow, findings)
        if broken := check.count(Verdict.BREAKS):
            raise CommandError(
                f"{_runs(broken)} would break. If a step changed, undo that or use context.patched()."
            )
        if unexamined := check.count(Verdict.UNEXAMINED):
            raise CommandError(f"{_runs(unexamined)} could not be examined.")
        self.say(f"{_runs(check.count(Verdict.SAFE))} checked. None would break.", self.style.SUCCESS)

    def _examine_file(self, name: str) -> None:
        try:
            self._check.examine(open_export(name), name)
        except BadExport as error:
            self._check.note("(unreadable files)", name, Finding(Verdict.UNEXAMINED, str(error)))

    def _show(self, workflow: str, findings: Findings) -> None:
        counts = ", ".join(
            f"{findings.counts[each]:,} {each.value}" for each in Verdict if findings.counts[each]
        )
        self.say(f"{workflow}: {counts}", self.style.MIGRATE_HEADING)
        for problem in findings.problems.values():
            verdict = problem.finding.verdict
            style = self.style.ERROR if verdict is Verdict.BREAKS else self.style.WARNING
            rest = problem.count - len(problem.examples)
            examples = ", ".join(problem.examples) + (f" and {rest:,} more" if rest else "")
            self.say(f"  {_runs(problem.count)} {verdict.value}: {examples}", style)
            self.say(f"    {problem.finding.message}")


def _runs(count: int) -> str:
    return f"{count:,} run{'' if count == 1 else 's'}"
