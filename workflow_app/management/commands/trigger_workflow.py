import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, cast

from django.core.management.base import CommandError, CommandParser

from ...client import Client
from ...client.lineage import successors
from ...exceptions import BrokerError
from ...execution.broker import Feature
from ...execution.listings import FailedAttempt, RunLog
from ...host import targets
from ...host.database import callers_transactions, connection
from ...protocol import values
from ...protocol.durations import format_duration
from ...protocol.names import RunId
from ...protocol.options import Debounce, Exclusive
from ...protocol.reports import RunState
from ...protocol.settings import FlowControl
from ..base import DURATION, WorkflowCommand, accept_any_order, argument, header, moment
from ..inputs import parse_json, read_payloads
from ..watching import StepNews, watch

_SETTINGS = ("retries", "retry_delay", "queue", "priority", "fairness_key")
_PASSED_ON = (*_SETTINGS, "label", "delay", "not_before", "unique_for", "run_timeout", "expires")


class Command(WorkflowCommand):
    help = "Start runs of a workflow."

    def add_arguments(self, parser: CommandParser) -> None:
        accept_any_order(parser)
        add = parser.add_argument
        add(
            "target",
            nargs="?",
            type=str.strip,
            help="The name or dotted path of a workflow or job, or a URL.",
        )
        add("payload", nargs="?", help="The payload, as JSON.")
        add("--payload-file", metavar="FILE", help="One JSON value, or JSON Lines: a run each. - is stdin.")
        add("--run-id", type=str.strip, help="The run's id. While it is live, no second run starts.")
        add("--wait", action="store_true", help="Show steps as they finish, and exit 0 only on success.")
        add("--timeout", **DURATION, help="Give --wait up after this.")
        add("--json", action="store_true", help="Print one JSON object for each run.")
        add("--label", type=str.strip, action="append", help="A label to find the run by. Can be repeated.")
        add("--header", type=argument(header), action="append", help="'Name: value'. Can be repeated.")
        add("--delay", **DURATION, help="Start after this, such as 10m.")
        add("--not-before", type=argument(moment), metavar="WHEN", help="An ISO 8601 time, or Unix seconds.")
        add("--unique-for", **DURATION, help="Keep --run-id taken this long, also once the run has ended.")
        add("--run-timeout", **DURATION, help="Fail the run if it has not ended after this.")
        add("--expires", **DURATION, help="Cancel the run if it has not begun after this.")
        add("--debounce-key", type=str.strip, metavar="KEY", help="Triggers with this key make one run.")
        add("--debounce", **DURATION, help="It starts once the key has been quiet for this long.")
        add("--max-wait", **DURATION, help="Or this long after the key's first trigger.")
        add("--exclusive", type=str.strip, metavar="KEY", help="One run at a time has this key.")
        add("--if-busy", choices=["queue", "skip", "replace"], help="If another has it (default: queue).")
        add("--retries", type=int, metavar="N", help="Retries for each step that has none of its own.")
        add(
            "--retry-delay", metavar="DELAY", help="Such as 30s, or '1000 * pow(2, retried)' in milliseconds."
        )
        add("--queue", type=str.strip, help="The queue of each step that has none of its own.")
        add("--priority", type=int, metavar="N", help="From -100 to 100. Higher goes first.")
        add("--fairness-key", type=str.strip, metavar="KEY", help="Runs with different keys take turns.")
        add("--flow-key", "--flow-control-key", type=str.strip, metavar="KEY", help="The flow-control key.")
        add("--parallelism", type=int, default=0, metavar="N", help="Deliveries at once under the key.")
        add("--rate", type=int, default=0, metavar="N", help="Deliveries that start under the key a period.")
        add("--period", **DURATION, help="Of the rate. By default 1s.")

    def handle(self, *args: Any, **options: Any) -> None:
        _check_usage(options)
        payloads, flow_control, client = _payloads(options), _flow_control(options), Client()
        run_id, key = options["run_id"], options["exclusive"]
        try:
            earlier = None if run_id is None else next(client.logs(run_id), None)
        except BrokerError:  # QStash keeps its logs apart, and only waiting depends on them
            if options["wait"]:
                raise
            earlier = None
        with self.progress("run", total=len(payloads)) as bar:
            run_ids = client.trigger_many(
                options["target"],
                payloads,
                run_ids=None if run_id is None else [run_id],
                headers=dict(options["header"] or []),
                flow_control=flow_control,
                debounce=_debounce(options),
                exclusive=None if key is None else Exclusive(key, options["if_busy"] or "queue"),
                progress=bar.update,
                **{name: options[name] for name in _PASSED_ON},
            )
        if options["payload_file"] and len(payloads) == 1 and isinstance(payloads[0], list):
            self.note("The file's list is the payload of one run. For a run each, write one value a line.")
        run_ids = list(dict.fromkeys(run_ids))
        was_live = earlier is not None and earlier.state is RunState.RUNNING
        # QStash may drop a trigger whose id has just ended, but that run's result is not the one wanted.
        was_taken = was_live or (cast(RunId, run_ids[0]).created is False and Feature.UNIQUE_FOR.is_active)
        if was_live:
            self.note(f"{run_ids[0]} is live already, so no second run starts.")
        elif was_taken and options["debounce_key"]:
            self.note(f"{run_ids[0]} has yet to start, and takes the new payload.")
        elif was_taken and options["if_busy"] == "skip" and run_id is None:
            self.note(f"{run_ids[0]} has the key {key}, so no second run starts.")
        elif was_taken:
            self.note(f"The id {run_ids[0]} is taken, so no second run starts.")
            newest = successors(run_ids)
            run_ids = [newest.get(each, each) for each in run_ids]
        if options["wait"]:
            self._wait(run_ids, None if was_taken else earlier, options["timeout"], as_json=options["json"])
            return
        for run_id in run_ids:
            self.say_json({"run_id": run_id}) if options["json"] else self.say(run_id)
        if not (options["json"] or was_taken):
            self.note_missing_worker()

    def _wait(
        self, run_ids: list[str], earlier: RunLog | None, timeout: float | None, *, as_json: bool
    ) -> None:
        shows_steps = len(run_ids) == 1 and not as_json
        if shows_steps:
            self.say(f"Following {run_ids[0]}")
        endings: list[RunState] = []
        try:
            with (
                self.progress("run", total=len(run_ids), shown=len(run_ids) > 1) as bar,
                _failures_shown_once(run_ids),
                closing(watch(run_ids, ignoring=earlier, timeout=timeout)) as watched,
            ):
                for _, news in watched:
                    if isinstance(news, RunLog):
                        endings.append(news.state)
                        bar.clear()
                        self._show_run(news, as_json=as_json)
                        bar.update()
                    elif shows_steps:
                        self._show_step(news)
        except (KeyboardInterrupt, TimeoutError, BrokerError) as cause:
            left = run_ids[0] if len(run_ids) == 1 else f"{len(run_ids) - len(endings)} runs"
            on_worker = " while a worker runs" if Feature.WORKERS.is_active else ""
            why = f" after {format_duration(timeout or 0)}" if isinstance(cause, TimeoutError) else ""
            message = f"Stopped waiting{why}. {left} will go on{on_worker}, unless cancel_workflow is used."
            raise CommandError(
                values.printable(f"{message} {cause}".strip()),
                returncode=130 if isinstance(cause, KeyboardInterrupt) else 1,
            ) from None
        if unsuccessful := len(endings) - endings.count(RunState.SUCCEEDED):
            subject = "The run" if len(run_ids) == 1 else f"{unsuccessful} of {len(run_ids)} runs"
            hint = " retry_workflow resumes a failed run." if RunState.FAILED in endings else ""
            raise CommandError(f"{subject} did not succeed.{hint}")

    def _show_step(self, news: StepNews | FailedAttempt) -> None:
        if isinstance(news, StepNews):
            self.say(f"  {news}")
        else:
            then = "" if news.is_last else " (will be retried)"
            self.say(f"  failed    {news.step or 'outside a step'}: {news.message}{then}", self.style.WARNING)
        self.stdout.flush()  # a pipe would hold it back until the run has ended

    def _show_run(self, log: RunLog, *, as_json: bool) -> None:
        if as_json:
            self.say_json(
                {"run_id": log.run_id, "state": log.state, "result": log.result, "error": log.error}
            )
        elif log.state is RunState.SUCCEEDED:
            self.say(f"{log.run_id} succeeded: {values.dumps(log.result)}", self.style.SUCCESS)
        else:
            self.say(f"{log.run_id} {log.state}" + (f": {log.error}" if log.error else ""), self.style.ERROR)
        self.stdout.flush()


def _check_usage(options: dict[str, Any]) -> None:
    if not options["target"]:
        names = ", ".join(targets.names()) or "none"
        raise CommandError(f"Name the workflow to trigger. Known workflows: {names}.")
    if options["delay"] is not None and options["not_before"] is not None:
        raise CommandError("Give --delay or --not-before, not both.")
    if options["if_busy"] and options["exclusive"] is None:
        raise CommandError("--if-busy is about a key. Name it with --exclusive.")
    if options["timeout"] is not None and not options["wait"]:
        raise CommandError("--timeout limits --wait. Add that, or leave it out.")
    in_transaction = bool(callers_transactions())
    in_transaction |= Feature.LOCAL_RUNS.is_active and connection().in_atomic_block
    if options["wait"] and in_transaction:
        raise CommandError(
            "--wait cannot be used inside a transaction, since the run starts only when that commits. "
            "In a test, use workflow_app.testing."
        )


def _payloads(options: dict[str, Any]) -> list[Any]:
    text, name = options["payload"], options["payload_file"]
    if name is None:
        if text and text.strip().lower().endswith((".json", ".jsonl", ".ndjson")):
            raise CommandError(f"The payload looks like a file's name. Write --payload-file {text!r}.")
        return [None if text is None else parse_json(text, "The payload")]
    if text is not None:
        raise CommandError("Give a payload or --payload-file, not both.")
    payloads = read_payloads(name)
    if options["run_id"] is not None and len(payloads) > 1:
        raise CommandError(f"--run-id names one run, but {name} holds {len(payloads)} payloads.")
    return payloads


def _flow_control(options: dict[str, Any]) -> FlowControl | None:
    if options["flow_key"] is not None:
        if not (options["parallelism"] or options["rate"]):
            raise CommandError("--flow-key limits nothing by itself. Add --parallelism or --rate.")
        period = 1 if options["period"] is None else options["period"]
        return FlowControl(options["flow_key"], options["parallelism"], options["rate"], period)
    if options["parallelism"] or options["rate"] or options["period"] is not None:
        raise CommandError("--parallelism, --rate and --period limit a key. Name it with --flow-key.")
    return None


def _debounce(options: dict[str, Any]) -> Debounce | None:
    key, period, max_wait = options["debounce_key"], options["debounce"], options["max_wait"]
    if key is None and period is None and max_wait is None:
        return None
    if key is None or period is None:
        raise CommandError("--debounce-key and --debounce go together, and --max-wait with them.")
    return Debounce(key, period, max_wait)


@contextmanager
def _failures_shown_once(run_ids: list[str]) -> Iterator[None]:
    """Where logging is not set up, print only the errors that the command does not, such as a child's."""
    logger, handler, own = logging.getLogger("workflow_app"), logging.StreamHandler(), set(run_ids)
    handler.addFilter(
        lambda record: getattr(record, "run_id", None) not in own or "on_failure" in record.getMessage()
    )
    if not logger.hasHandlers():
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
