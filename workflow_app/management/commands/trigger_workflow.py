import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from django.core.management.base import CommandError, CommandParser
from django.utils import timezone
from django.utils.dateparse import parse_datetime
from django.utils.text import Truncator

from ...brokers.results import FailedAttempt, RunLog, StepLog
from ...client import Client
from ...conf import EMBEDDED, conf
from ...engine.leases import live_workers
from ...protocol import values
from ...protocol.durations import to_seconds
from ...protocol.settings import FlowControl
from ...reports import RunState
from ..base import WorkflowCommand, argument, header
from ..payloads import parse_json, read_payloads
from ..watching import watch

PREVIEW_LENGTH = 100


class Command(WorkflowCommand):
    help = "Start runs of a workflow."

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("target", type=str.strip, help="The workflow's URL name or dotted path, or a full URL.")
        add("payload", nargs="?", help="The payload, as JSON.")
        add(
            "--payload-file", metavar="FILE", help="One JSON value, or JSON Lines for a run each. - is stdin."
        )
        add("--run-id", type=str.strip, help="The run's id. While it is live, no second run starts.")
        add("--wait", action="store_true", help="Show steps as they finish, and exit 0 only on success.")
        add("--json", action="store_true", help="Print one JSON object for each run.")
        add("--label", type=str.strip, action="append", help="A label to find the run by. Can be repeated.")
        add(
            "--header",
            type=argument(header),
            action="append",
            default=[],
            help="'Name: value'. Can be repeated.",
        )
        add(
            "--delay",
            type=argument(to_seconds),
            metavar="DURATION",
            help="Start after this long, such as 10m.",
        )
        add("--not-before", type=argument(_moment), metavar="WHEN", help="An ISO 8601 time, or Unix seconds.")
        add("--retries", type=int, help="Retries for each step that has none of its own.")
        add("--retry-delay", metavar="EXPRESSION", help="In milliseconds, such as '1000 * pow(2, retried)'.")
        add(
            "--flow-key",
            "--flow-control-key",
            type=str.strip,
            metavar="KEY",
            help="The run's flow-control key.",
        )
        add("--parallelism", type=int, default=0, help="Deliveries at once under the key.")
        add("--rate", type=int, default=0, help="Deliveries that may start under the key in each period.")
        add("--period", type=argument(to_seconds), default=1, metavar="DURATION", help="By default 1s.")

    def handle(self, *args: Any, **options: Any) -> None:
        payloads = _payloads(options)
        with self.progress("run", len(payloads)) as bar:
            run_ids = Client().trigger_many(
                options["target"],
                payloads,
                run_ids=None if options["run_id"] is None else [options["run_id"]],
                headers=dict(options["header"]),
                flow_control=_flow_control(options),
                progress=bar.update,
                **{
                    name: options[name] for name in ("label", "delay", "not_before", "retries", "retry_delay")
                },
            )
        if options["wait"]:
            self._wait(run_ids, as_json=options["json"])
            return
        for run_id in run_ids:
            self.say_json({"run_id": run_id}) if options["json"] else self.say(run_id)
        if conf.broker == EMBEDDED and not options["json"] and not live_workers().exists():
            self.stderr.write("Queued, but no worker is running. Start one: manage.py workflow_worker", str)

    def _wait(self, run_ids: list[str], *, as_json: bool) -> None:
        shows_steps = len(run_ids) == 1 and not as_json
        if shows_steps:
            self.say(f"Started {run_ids[0]}")
        unsuccessful = 0
        with self.progress("run", len(run_ids), shown=len(run_ids) > 1) as bar, _failures_shown_once():
            for _, news in watch(run_ids):
                if isinstance(news, RunLog):
                    unsuccessful += news.state is not RunState.SUCCEEDED
                    bar.clear()
                    self._show_run(news, as_json=as_json)
                    bar.update()
                elif shows_steps:
                    self._show_step(news)
        if unsuccessful:
            subject = "The run" if len(run_ids) == 1 else f"{unsuccessful} of {len(run_ids)} runs"
            raise CommandError(f"{subject} did not succeed.")

    def _show_step(self, news: StepLog | FailedAttempt) -> None:
        if isinstance(news, StepLog):
            output = "" if news.output is None else f": {_preview(news.output)}"
            self.say(f"  done    {news.name}{output}")
        else:
            self.say(f"  failed  {news.step or 'outside a step'}: {news.message}", self.style.WARNING)

    def _show_run(self, log: RunLog, *, as_json: bool) -> None:
        if as_json:
            self.say_json(
                {"run_id": log.run_id, "state": log.state, "result": log.result, "error": log.error}
            )
        elif log.state is RunState.SUCCEEDED:
            self.say(f"{log.run_id} succeeded: {values.dumps(log.result)}", self.style.SUCCESS)
        else:
            self.say(f"{log.run_id} {log.state}" + (f": {log.error}" if log.error else ""), self.style.ERROR)


def _payloads(options: dict[str, Any]) -> list[Any]:
    text, name = options["payload"], options["payload_file"]
    if name is None:
        return [None if text is None else parse_json(text, "The payload")]
    if text is not None:
        raise CommandError("Give a payload or --payload-file, not both.")
    payloads = read_payloads(name)
    if options["run_id"] is not None and len(payloads) > 1:
        raise CommandError(f"--run-id names one run, but {name} holds {len(payloads)} payloads.")
    return payloads


def _flow_control(options: dict[str, Any]) -> FlowControl | None:
    if options["flow_key"] is not None:
        return FlowControl(options["flow_key"], options["parallelism"], options["rate"], options["period"])
    if options["parallelism"] or options["rate"]:
        raise CommandError("--parallelism and --rate limit a key. Name it with --flow-key.")
    return None


def _moment(text: str) -> datetime | float:
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    if moment := parse_datetime(text):
        return moment if timezone.is_aware(moment) else timezone.make_aware(moment)
    raise ValueError(f"{text!r} is not a time. Write it as 2030-01-31T09:00+01:00, or in Unix seconds.")


def _preview(value: object) -> str:
    return Truncator(values.dumps(value)).chars(PREVIEW_LENGTH)


@contextmanager
def _failures_shown_once() -> Iterator[None]:
    """Failed attempts are shown anyway. Where logging is not set up, keep it from printing them again."""
    logger, handler = logging.getLogger("workflow_app"), logging.StreamHandler()
    handler.addFilter(lambda record: not hasattr(record, "exception"))
    if not logger.hasHandlers():
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
