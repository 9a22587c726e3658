import pdb
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from django.core.management.base import CommandError, CommandParser

from ...codecs import chain, encryption
from ...exceptions import DivergenceError
from ...models import StepConfigDecision
from ...protocol import headers as h
from ...protocol.decision import Action
from ...protocol.reports import DeliveryReport
from ...protocol.requests import Kind
from ...records.recordings import RecordedDelivery, Recording, load_delivery, load_run
from ...records.replay import NOT_YET_MADE, Replay, Treatment, replay, shorten, users_traceback, with_location
from ..base import WorkflowCommand, add_missing_headers, argument, positive
from ..inputs import open_export

Line = tuple[str, str]

SHOWN_STEPS = 8
SHOWN_ERROR_LENGTH = 1000

_ACTIONS = {
    Action.EXECUTE: "executes",
    Action.ASK: "asks for its settings",
    Action.WARN: "executes with a warning",
    Action.FAIL: "fails in strict mode",
}


class Command(WorkflowCommand):
    help = (
        "Replay recorded deliveries with today's code. Nothing is published, and no step's function is "
        "called unless you ask. Exits 1 if the code diverges."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("id", nargs="?", type=str.strip, help="A delivery's id, or its message's.")
        parser.add_argument("--run", metavar="RUN_ID", type=str.strip, help="All deliveries of a run.")
        parser.add_argument("--file", help="All deliveries of an exported run. - is standard input.")
        parser.add_argument(
            "--only", metavar="ID", type=argument(positive), help="One delivery of the run or the file."
        )
        parser.add_argument(
            "--execute",
            action="store_true",
            help="Call the function of the step that each delivery reaches, with its real side effects.",
        )
        parser.add_argument("--pdb", action="store_true", help="Open the debugger at an exception.")
        add_missing_headers(parser)

    def handle(self, *args: Any, execute: bool, **options: Any) -> None:
        recording = _choose(options["id"], options["run"], options["file"], options["only"])
        replays = replay(recording, execute=execute, headers=h.check_headers(dict(options["header"])))
        self.say(f"Run {recording.run_id} of {recording.workflow}, {recording.state}")
        if execute:
            self.say("Steps are executed for real, and flow control does not apply.", self.style.WARNING)
        diverged = total = 0
        for each in replays:
            self.say("")
            self.say(_heading(each.delivery), self.style.MIGRATE_HEADING)
            for label, text in narrate(each):
                self.say(f"  {label:<15}{text}", self.style.ERROR if label == "Diverges" else None)
            total, diverged = total + 1, diverged + each.diverges
            if options["pdb"] and each.report and (error := each.report.exception) and error.__traceback__:
                pdb.post_mortem(error.__traceback__)
        self.say("")
        deliveries = f"{total:,} {'delivery' if total == 1 else 'deliveries'}"
        if diverged:
            raise CommandError(f"Today's code diverges in {diverged:,} of {deliveries}.")
        self.say(f"{deliveries} replayed without divergence. Nothing was published.", self.style.SUCCESS)


def _choose(delivery_id: str | None, run_id: str | None, file: str | None, only: int | None) -> Recording:
    if sum(map(bool, (delivery_id, run_id, file))) != 1:
        raise CommandError("Give one of a delivery's ID, --run RUN_ID and --file FILE.")
    recording = open_export(file) if file else load_run(run_id) if run_id else load_delivery(str(delivery_id))
    if only is None:
        return recording
    if chosen := [delivery for delivery in recording.deliveries if delivery.id == only]:
        return replace(recording, deliveries=chosen)
    raise CommandError(f"Run {recording.run_id} has no delivery {only}. Leave --only out to see them all.")


def _heading(delivery: RecordedDelivery) -> str:
    if delivery is NOT_YET_MADE:
        return "First delivery, not made yet"
    kind = "" if delivery.kind == Kind.DELIVERY else f" ({delivery.kind.replace('_', ' ')})"
    attempt = f", attempt {delivery.retried + 1}" if delivery.retried else ""
    return f"Delivery {delivery.id}{kind}{attempt}, {delivery.started_at}"


def narrate(replay: Replay) -> Iterator[Line]:
    """Labelled lines on what today's code does, beside what happened at the time."""
    report = replay.report
    if names := [repr(step.name) for step in replay.replayed]:
        if len(names) > SHOWN_STEPS + 1:
            names = [f"{len(names) - SHOWN_STEPS:,} earlier steps", *names[-SHOWN_STEPS:]]
        yield "Replayed", ", ".join(names)
    if report and (step := report.step):
        group = f" in a group of {step.group_size}" if step.group_size > 1 else ""
        reached = f"step {step.number}, {step.kind} {step.name!r}{group}"
        yield "Reached", with_location(reached, replay.location)
    if report and (decision := report.decision):
        differs = f"It wants {decision.wanted}, but has {decision.effective}."
        detail = differs if decision.differing else f"It has what it wants: {decision.wanted}."
        yield "Settings", f"The step {_ACTIONS[decision.action]}. {detail}"
    if replay.treatment is not Treatment.NONE:
        is_callback = replay.delivery.kind == Kind.FAILURE_CALLBACK
        yield "on_failure" if is_callback else "Function", replay.treatment.value
    if report:
        yield from _outcome(replay, report)
    if replay.remark:
        yield "Note", replay.remark
    if replay.delivery is not NOT_YET_MADE:
        yield "At the time", _at_the_time(replay.delivery)


def _outcome(replay: Replay, report: DeliveryReport) -> Iterator[Line]:
    error = report.exception
    if report.step and report.step.out is not None:
        yield "Result", shorten(chain.opened(report.step.out))
    if isinstance(error, DivergenceError):
        yield "Diverges", with_location(f"at step {error.position}", error.location)
        yield "  expected", error.expected
        yield "  found", error.found
    elif not report.answer.ok:
        label = "Diverges" if replay.diverges else "Raises"
        yield label, shorten(encryption.reveal(str(report.answer.error)), SHOWN_ERROR_LENGTH)
        if error:
            yield from (("", line) for line in users_traceback(error))
    for index, text in enumerate(replay.would_publish):
        yield "" if index else "Would publish", text
    if report.answer.ok and not replay.would_publish:
        is_unknown = replay.treatment is Treatment.SKIPPED
        yield "Would publish", "its result, if it returned one" if is_unknown else "nothing"


def _at_the_time(delivery: RecordedDelivery) -> str:
    parts = []
    if delivery.step_number:
        parts.append(f"reached step {delivery.step_number}, {delivery.step_name!r}")
    if delivery.decision in StepConfigDecision.Action.values:
        parts.append(str(StepConfigDecision.Action(delivery.decision).label))
    detail = shorten(encryption.reveal(delivery.error), SHOWN_ERROR_LENGTH) or delivery.outcome.replace(
        "-", " "
    )
    return "; ".join([*parts, f"answered {delivery.status}" + (f", {detail}" if detail else "")])
