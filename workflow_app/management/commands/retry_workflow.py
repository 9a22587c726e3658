from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.core.management.base import CommandError, CommandParser

from ...client import Client
from ...exceptions import BrokerError, WorkflowError
from ...execution.broker import Feature
from ...protocol.names import full_run_id
from ...protocol.reports import RunState
from ..base import BulkCommand


class Command(BulkCommand):
    help = "Resume a failed or canceled run from where it stopped, and print its new id."
    participle = "retried"
    narrowing = (*BulkCommand.narrowing, "error")

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("run_id", nargs="?", type=str.strip, help="The run's id.")
        add = parser.add_mutually_exclusive_group().add_argument
        add("--restart", action="store_true", help="Start again from the first step instead.")
        add("--from-step", metavar="NAME", help="Go on from this step instead. The run need not have failed.")
        force = "With either of those: pass over the undos that the run has still to do."
        parser.add_argument("--force", action="store_true", help=force)
        self.add_bulk_arguments(parser, "failed")
        parser.add_argument("--error", metavar="TEXT", help="Only those whose error's message contains this.")

    def handle(self, *args: Any, run_id: str | None, from_step: str | None, **options: Any) -> None:
        client, force = Client(), options["force"]
        if force and not (options["restart"] or from_step is not None):
            raise CommandError("--force goes with --restart or --from-step.")
        retry: Callable[[str], str] = (
            partial(client.restart, force=force) if options["restart"] else client.resume
        )
        if from_step is not None:
            Feature.RERUN.require()
            retry = partial(client.rerun, from_step=from_step, force=force)
        if self.is_bulk(run_id is not None, options):
            if not self._retry_all(retry, options):
                return
        elif run_id is not None:
            self.say(
                retry(run_id)
                if from_step is not None
                else self._retry_failed(retry, run_id, resumes=not options["restart"])
            )
        self.note_missing_worker()

    def _retry_all(self, retry: Callable[[str], str], options: dict[str, Any]) -> int:
        text = (options["error"] or "").casefold()
        failed = Client().failed(**self.selection(options))
        run_ids = (run.run_id for run in failed if text in run.message.casefold())

        def retry_one(run_id: str) -> str:
            try:
                return f"{run_id} goes on as {retry(run_id)}"
            except ValueError as error:  # this run lacks the step, but the next may have it
                raise WorkflowError(str(error)) from error

        return self.act_on_all(run_ids, retry_one, dry_run=options["dry_run"])

    def _retry_failed(self, retry: Callable[[str], str], run_id: str, *, resumes: bool) -> str:
        # An id means its newest run, which may have done the work of an older one that failed.
        log, has_looked = None, False
        with suppress(BrokerError):  # QStash keeps its logs apart, and a retry must not depend on them
            log, has_looked = next(Client().logs(run_id), None), True
        may_resume = log and log.state is RunState.CANCELED and resumes and Feature.RUN_PAUSES.is_active
        if log and log.state is not RunState.FAILED and not may_resume:
            raise CommandError(
                f"Only a failed run can be retried, and the state of {log.run_id} is '{log.state}'."
            )
        try:
            return retry(run_id)
        except BrokerError as error:
            if error.status != 404 or not has_looked:
                raise
            if log is None:
                hint = "`manage.py workflow_runs --state failed` lists the failed ones."
                raise CommandError(f"No run has the id {full_run_id(run_id)}. {hint}") from error
            hint = "A retry goes on under a new id."
            raise CommandError(f"Run {log.run_id} was retried or discarded already. {hint}") from error
