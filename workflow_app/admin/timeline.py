"""A run's timeline: a row for each step, the stretches of its time, and a scale to draw them on."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from django.db.models import OuterRef, Subquery
from django.utils.http import urlencode
from django.utils.safestring import SafeString
from django.utils.translation import gettext_lazy as _

from ..client.reasons import length
from ..codecs import files
from ..engine.store.formats import called_step
from ..execution.steps.batches import Place
from ..host import clock
from ..models import Delivery, EngineLine, EngineMessage, EngineRun, RunStep, WorkflowRun
from ..models.records import to_datetime
from ..protocol import history, values
from ..protocol.settings import StepSettings
from ..records.updates import TOO_LATE
from .pages import Reader, isolated, json_tree, moment, visible

State = RunStep.State

KINDS = {
    history.RUN: "",
    history.SLEEP_FOR: _("sleep"),
    history.SLEEP_UNTIL: _("sleep"),
    history.CALL: _("call"),
    history.WAIT: _("event"),
    history.NOTIFY: _("notify"),
    history.CREATE_WEBHOOK: _("webhook"),
    history.WAIT_FOR_WEBHOOK: _("webhook"),
    history.INVOKE: _("child"),
    history.MAP: _("map"),
    history.CONTINUE: _("continued"),
}
# By a delivery's outcome, or else its kind
PURPOSES = {
    "started": _("Started the run"),
    "group-planned": _("Planned a group"),
    "race-started": _("Started a race"),
    "nothing-to-do": _("Left the run to another delivery"),
    "duplicate": _("Ignored a repeat"),
    "settings-requested": _("Asked for its settings"),
    "step-sent": _("Handed it to the broker"),
    "call-will-be-retried": _("Heard that a call will be retried"),
    "call-result-published": _("Passed on a call's answer"),
    "finished": _("Finished the run"),
    "canceled": _("Canceled the run"),
    TOO_LATE: _("Found the run over"),
    "failure_callback": _("Failure callback"),
}
_CALL_STATUS = re.compile(r'\{"status": ?(\d+)')
PHASES = {
    "queued": _("queued"),
    "running": _("running"),
    "failed": _("failed attempt"),
    "retrying": _("waiting to retry"),
    "sleeping": _("sleeping"),
    "waiting": _("waiting"),
}

# A stretch is drawn shorter if it lasts LONG_SECONDS, and LONG_FACTOR times all shorter ones together.
LONG_SECONDS = 10
LONG_FACTOR = 6
# In percent of the width, so that an instant stays visible
MIN_WIDTH = 0.4
# Characters that are shown of an error, and of its stack
MAX_ERROR = 1000
MAX_STACK = 6000


class Stretch(NamedTuple):
    phase: str
    start: datetime
    end: datetime


class Bar(NamedTuple):
    """``x`` and ``width`` are percentages, as text that no locale changes."""

    phase: str
    x: str
    width: str
    title: str


def stretches(step: RunStep, attempts: Sequence[Delivery], now: datetime) -> list[Stretch]:
    end = max(step.ended_at or now, step.queued_at)
    # Each phase with its end. A member of a group sleeps before its delivery, not after it.
    marks: list[tuple[str, datetime]] = []
    sleeps_first = step.kind in history.SLEEPS and step.group_size > 1
    phase = "queued"
    if sleeps_first:
        marks.append(("sleeping", step.due_at or end))
    for attempt in attempts:
        succeeded = attempt.status < 300
        marks += [(phase, attempt.started_at), ("running" if succeeded else "failed", attempt.ended_at)]
        phase = "queued" if succeeded else "retrying"
    if step.state == State.RUNNING:  # also if it was still running when its run ended
        marks += [(phase, step.started_at or end), ("running", end)]
    elif attempts and step.state == State.FAILED:  # also if the failure was caught, and answered with 200
        marks[-1] = ("failed", end)
    elif phase == "retrying" or sleeps_first:
        marks.append((phase, end))
    elif step.kind in history.SLEEPS and step.state != State.QUEUED:
        marks += [("sleeping", step.due_at or end), ("queued", end)]
    elif step.kind in history.WAITS and step.state != State.QUEUED:
        marks.append(("waiting", end))
    elif not attempts:
        marks.append(("running" if step.state == State.SUCCEEDED else "queued", end))

    found, start = [], step.queued_at
    for phase, until in marks:
        until = max(start, min(until, end))
        if until > start or phase in ("running", "failed"):
            found.append(Stretch(phase, start, until))
        start = until
    return found or [Stretch(marks[-1][0], start, start)]


class Scale:
    """A linear time axis that shortens stretches which would hide the rest, such as a day's sleep."""

    def __init__(self, drawn: Iterable[Stretch], origin: datetime) -> None:
        self._origin = origin
        self._moments = sorted({moment for each in drawn for moment in (each.start, each.end)}) or [origin]
        gaps = [(end - start).total_seconds() for start, end in pairwise(self._moments)]
        # Gaps of ``limit`` seconds or more are shortened to half of all shorter gaps together.
        limit, total = math.inf, 0.0
        for gap in sorted(gaps):
            if total and gap >= max(LONG_SECONDS, LONG_FACTOR * total):
                limit = gap
                break
            total += gap
        self._is_cut = [gap >= limit for gap in gaps]
        self.has_cuts = any(self._is_cut)
        places = [0.0, *accumulate(total / 2 if gap >= limit else gap for gap in gaps)]
        self._places = [100 * place / (places[-1] or 1) for place in places]
        self._place_of = dict(zip(self._moments, self._places, strict=True))

    def bar(self, stretch: Stretch) -> Bar:
        left = min(self._place_of[stretch.start], 100 - MIN_WIDTH)
        width = max(self._place_of[stretch.end] - left, MIN_WIDTH)
        title = f"{PHASES[stretch.phase]}: {length(stretch.end - stretch.start)}"
        return Bar(stretch.phase, f"{left:.2f}%", f"{width:.2f}%", title)

    def cuts_in(self, drawn: Sequence[Stretch]) -> list[str]:
        """The middle of each shortened stretch that a step's bar crosses."""
        first, last = (bisect_right(self._moments, at) - 1 for at in (drawn[0].start, drawn[-1].end))
        places = self._places
        return [f"{(places[i] + places[i + 1]) / 2:.2f}%" for i in range(first, last) if self._is_cut[i]]

    @property
    def ticks(self) -> list[str]:
        """The time since the run's creation at each quarter of the width. A repeat is left blank."""
        first, *inner, last = (length(self._moment_at(at) - self._origin) for at in range(0, 101, 25))
        inner = ["" if tick in (before, last) else tick for before, tick in pairwise([first, *inner])]
        return [first, *inner, last]

    def _moment_at(self, place: float) -> datetime:
        index = bisect_right(self._places, place) - 1
        if index == len(self._places) - 1:
            return self._moments[-1]
        share = (place - self._places[index]) / (self._places[index + 1] - self._places[index])
        return self._moments[index] + share * (self._moments[index + 1] - self._moments[index])


class Call(NamedTuple):
    """A call whose request is queued, or waits for a retry."""

    state: str
    failed_attempts: int
    due: datetime
    # The flow-control key that holds it back
    key: str


def idle_calls(run: WorkflowRun) -> dict[int, Call]:
    """By the number of their step. No delivery reports on a call's request, so the engine is asked."""
    live = EngineRun.objects.filter(run_id=run.run_id, ended_at__isnull=True).values("id")
    messages = EngineMessage.objects.filter(run__in=live, kind=EngineMessage.Kind.CALL, lease="")
    holder = EngineLine.objects.filter(name=OuterRef("line")).values("held_by")[:1]
    calls = {}
    for details, retried, due, held_by in messages.values_list("details", "retried", "due", Subquery(holder)):
        if step := called_step(details):
            is_due = due <= clock.now()
            # A paused queue or workflow is a key too, with a colon in its name.
            key = held_by if is_due and held_by and ":" not in held_by else ""
            state = State.QUEUED if is_due else State.RETRYING
            calls[step.number] = Call(state, retried, to_datetime(due), key)
    return calls


class Value:
    """A payload, result or output as JSON, or the start of a large one. ``name`` is for ``value_view``."""

    def __init__(self, name: str, kind: str, start: str, size: int, reader: Reader) -> None:
        if reference := files.read_reference(start.encode(), None):
            size = reference.size
        elif size == len(start):
            start = reader.value(start, kind)
            size = len(start)
        self.name, self.start, self.size = name, start, size
        self.is_cut = size > len(start)
        self.opening = visible(start[:1000])

    @property
    def tree(self) -> SafeString:
        return json_tree(values.decode(self.start))


class DeliveryRow:
    def __init__(self, delivery: Any, reader: Reader, stack_limit: int = MAX_STACK) -> None:
        self.delivery = delivery
        self.error = reader.excerpt(delivery, "error", MAX_ERROR)
        self.stack = reader.excerpt(delivery, "stack", stack_limit)
        self.when, self.took = moment(delivery.started_at), length(delivery.ended_at - delivery.started_at)
        self.command = f"python manage.py replay_delivery {delivery.pk}"
        self.asked = delivery.outcome == "settings-requested"
        # How many attempts its step may have, if that is known
        self.limit = 0

    @property
    def purpose(self) -> object:
        delivery = self.delivery
        if delivery.step_number and not (self.asked or delivery.outcome == "step-sent"):
            numbers = {"number": delivery.retried + 1, "limit": self.limit}
            return (_("Attempt %(number)d of %(limit)d") if self.limit else _("Attempt %(number)d")) % numbers
        return PURPOSES.get(delivery.outcome or delivery.kind) or delivery.outcome or _("Delivery")


class StepRow:
    """A step on the page. ``call`` says where the request of an open call is, if the broker can tell."""

    def __init__(self, step: Any, run: Any, call: Call | None, now: datetime, reader: Reader) -> None:
        self.step, self.run, self.call, self.now = step, run, call, now
        self.requests: list[DeliveryRow] = []
        # The settings of its last attempt, and each of them in words
        self.applied: StepSettings | None = None
        self.settings: list[tuple[object, str, object]] = []
        self.has_winner = False
        self.child: WorkflowRun | None = None
        self.bars: list[Bar] = []
        self.cuts: list[str] = []
        # first, inner or last, in a group
        self.place = ""
        # Of a batch: when the first of those that it stands for was queued
        self.batches_since: datetime | None = None
        self.batch = Place.of(step.output_start) if step.output_size == len(step.output_start) else None
        self.name, self.subject = isolated(step.name), isolated(step.subject)
        self.output = Value(str(step.number), step.kind, step.output_start, step.output_size, reader)
        # Of the ``Run`` steps, only an undo has a subject, which says why it was needed.
        self.is_undo = step.kind == history.RUN and bool(step.subject)
        is_unattempted = step.state == State.SUCCEEDED and not step.attempts
        self.is_carried_over = run.origin_id and is_unattempted and step.ended_at == step.queued_at
        self._was_cut_short = run.state in (WorkflowRun.State.FAILED, WorkflowRun.State.CANCELED)
        # The fields of a result that the broker has made, such as a child's ``isFailed``
        is_readable = step.kind in history.WAITS and not self.output.is_cut
        fields = values.decode(self.output.start) if is_readable else None
        self._fields: dict[str, Any] = fields if isinstance(fields, dict) else {}

    def take_requests(
        self, requests: list[DeliveryRow], settings_of: Callable[[Delivery], StepSettings]
    ) -> None:
        self.requests, lost = requests, 0
        for request in [each for each in requests if self.step.kind == history.RUN and not each.asked]:
            self.applied = settings_of(request.delivery)
            # An attempt that was lost with its worker has used up no retry.
            request.limit = max((self.applied.retries or 0) + 1 + lost, request.delivery.retried + 1)
            lost += bool(self.applied.retries) and request.error.startswith("WorkerLost:")
        # A failure that the workflow was given is in the step's result.
        match values.decode(self.output.start) if self.step.state == State.FAILED and requests else None:
            case {"$stepFailed": {"type": kind, "message": message}} if not requests[-1].error:
                requests[-1].error = visible(f"{kind}: {message}"[:MAX_ERROR])

    @property
    def took(self) -> str:
        return length((self.step.ended_at or self.now) - (self.batches_since or self.step.queued_at))

    @cached_property
    def state(self) -> tuple[str, object]:
        """The step's colour and label. A child that failed shows as failed, though its step succeeded."""
        step, ending = self.step, self._fields
        if step.state == State.RUNNING and step.ended_at:
            return "warning", _("outcome unknown")
        if self.call and self.call.key:
            return "queued", _("held")
        state = self.call.state if self.call else step.state
        # The records hear that a wait or a sleep was canceled only with the first undo.
        if self.run.condition in ("canceling", "timed_out") and state in (State.WAITING, State.SLEEPING):
            state = State.CANCELED
        if step.kind in (history.INVOKE, history.MAP):
            if ending.get("isFailed") or ending.get("failed"):
                state = State.FAILED
            elif ending.get("isCanceled") or ending.get("canceled"):
                state = State.CANCELED
        return state, State(state).label

    @property
    def tags(self) -> list[object]:
        step, count = self.step, self.children.get("count")
        kind = _("undo") if self.is_undo else KINDS.get(step.kind, step.kind)
        ends = self.children.get("ends", ())
        timed_out = step.kind in history.EVENT_WAITS and self._fields.get("timeout") is True
        tags = [
            f"×{step.attempts}" if step.attempts > 1 else "",
            f"{kind} ×{count:,}" if count else kind,
            *(f"{n:,} {label}" for state, label, n in ends if state != State.SUCCEEDED),
            _("batch %s") % f"{self.batch.batches:,}" if self.batch else "",
            _("timed out") if timed_out else "",
            self._part_in_race if step.in_race else _("parallel") if self.place else "",
        ]
        return [tag for tag in tags if tag]

    @property
    def completed_too_late(self) -> bool:
        is_late = any(request.delivery.outcome == TOO_LATE for request in self.requests)
        return self._was_cut_short and is_late and self.step.state == State.SUCCEEDED

    @property
    def answer(self) -> str:
        """The status of a call's last answer."""
        found = _CALL_STATUS.match(self.output.start) if self.step.kind == history.CALL else None
        return found[1] if found else ""

    @cached_property
    def children(self) -> dict[str, Any]:
        """A map's children: their count, the list's query for them, and their ends unless all succeeded."""
        count, _space, prefix = self.step.subject.partition(" ")
        if self.step.kind != history.MAP or not prefix:
            return {}
        parents = ",".join(map(str, self.run.kin))
        ends = [
            (state, State(state).label, n) for state, n in self._fields.items() if n and state in State.values
        ]
        query = urlencode({"parent__in": parents, "run_id__startswith": prefix})
        return {"count": int(count), "query": query, "ends": [] if self.state[0] == State.SUCCEEDED else ends}

    @property
    def due(self) -> tuple[str, str] | None:
        """In how long its sleep, its wait or its pause before a retry ends, and when that is."""
        due = self.call.due if self.call else self.step.due_at
        if (
            self.state[0] == State.CANCELED
            or self.outlasts_run
            or (self.step.in_race and due != self.step.deadline(self.run))
        ):
            return None
        return (length(due - self.now), moment(due)) if due and due > self.now else None

    @property
    def outlasts_run(self) -> bool:
        due, deadline = self.call.due if self.call else self.step.due_at, self.run.deadline
        if not (due and deadline) or self.state[0] == State.RUNNING:
            return False
        return bool(due > deadline and not (self.is_undo and deadline <= self.now))

    @cached_property
    def stretches(self) -> list[Stretch]:
        attempts = [request.delivery for request in self.requests if not request.asked]
        since, own = self.batches_since, stretches(self.step, attempts, self.now)
        return [Stretch("running", since, own[0].start), *own] if since and since < own[0].start else own

    @property
    def _part_in_race(self) -> object:
        step = self.step
        if step.state == State.SUCCEEDED:
            return _("won the race")
        return _("lost the race") if self.has_winner else _("race")
