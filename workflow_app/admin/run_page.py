"""The page of one run. It takes a fixed number of queries, and never reads a large value whole."""

from bisect import bisect_left
from collections import defaultdict
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import cached_property
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

from django import forms
from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db.models import Case, Count, Exists, F, OuterRef, Q, QuerySet, When
from django.db.models.functions import Left, Length
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..client import lineage, reasons, streams
from ..client.reasons import Reason
from ..codecs.arguments import Signature
from ..execution.broker import Feature
from ..host import clock, targets
from ..host.sql import SQL
from ..models import (
    Delivery,
    EngineMessage,
    RunProgress,
    RunStep,
    StepConfigDecision,
    StreamChunk,
    WorkflowRun,
)
from ..models.records import to_datetime
from ..protocol import history, results, values
from ..protocol.answers import MAX_ERROR_LENGTH
from ..protocol.messages import RunAddress
from ..protocol.names import schedule_key
from ..protocol.settings import StepSettings
from ..records.listing import Watchdog
from ..records.updates import TOO_LATE
from . import story
from .actions import ACTIONS, Action
from .once import Done, new_ticket
from .pages import (
    LINK_COLUMNS,
    Reader,
    RunPages,
    cleaned,
    ends_of,
    engine_row,
    isolated,
    json_tree,
    label_links,
    log_cancels,
    moment,
    state_badge,
    visible,
)
from .settings import DecisionRow, RunSettings
from .timeline import MAX_ERROR, MAX_STACK, PHASES, DeliveryRow, Scale, StepRow, Value, idle_calls

Run, Step = WorkflowRun.State, RunStep.State
Decided = StepConfigDecision.Action

STEPS_A_PAGE = 100
MAX_ATTEMPTS = 1000
MAX_DECISIONS = 200
MAX_ROWS = 50
MAX_CHUNKS = 500
# How many steps, and how many children, are named above the timeline
MAX_NAMED = 5
# Characters of one value, and of all the outputs on a page, that are shown in place
MAX_VALUE = 20_000
MAX_OUTPUTS = 200_000
# More characters than the records keep of a stack, so that none are left out
WHOLE_STACK = MAX_ERROR_LENGTH + 100

_TIMED = (Step.WAITING, Step.SLEEPING)
_RUNS = WorkflowRun._meta.db_table
_ORIGINS = f"""
    WITH RECURSIVE earlier (id, origin_id, first_message_id) AS (
        SELECT id, origin_id, first_message_id FROM {_RUNS} WHERE id = %s
        UNION SELECT run.id, run.origin_id, run.first_message_id
        FROM earlier JOIN {_RUNS} run ON run.id = earlier.origin_id
    ) SELECT id, first_message_id FROM earlier"""


def _preview(name: str, size: int = MAX_VALUE) -> dict[str, Any]:
    return {f"{name}_start": Left(f"{name}_json", size), f"{name}_size": Length(f"{name}_json")}


def _origins(run: WorkflowRun) -> dict[int, str | None]:
    """The records that it was made from, at any distance, with the ids of their first messages."""
    return dict(SQL().read(_ORIGINS, run.origin_id)) if run.origin_id else {}


class RunPage:
    """What the template reads. ``run`` has only the start of its payload, result and error."""

    def __init__(self, run: Any, page_number: str | None, reader: Reader) -> None:
        self.run, self._reader = run, reader
        run.error_text = reader.excerpt(run, "error", MAX_ERROR)
        self.row = row = engine_row(run)
        self.settings, self.parts = RunSettings(run, row), story.parts(run, row)
        run.deadline = to_datetime(row.deadline) if row and row.deadline else None
        self.deadline = run.deadline and moment(run.deadline)
        self.expires = row and row.expires and not run.started_at and moment(to_datetime(row.expires))
        # The records whose children this one may have taken over, and those of them that it resumes
        origins = _origins(run)
        run.kin = [run.pk, *origins]
        self.resumed = [
            run.pk,
            *(pk for pk, first in origins.items() if first and first == run.first_message_id),
        ]
        self.now = to_datetime(clock.now())
        self.payload = Value("payload", "payload", run.payload_start, run.payload_size, reader)
        signature = targets.declared_type(run.url, "payload_type")
        if isinstance(signature, Signature) and self.payload.size and not self.payload.is_cut:
            self.arguments = json_tree(
                values.loads(values.dumps(signature.by_name(values.decode(self.payload.start))))
            )
        self.result = Value("result", "result", run.result_start, run.result_size, reader)
        self.created, self.took = moment(run.created_at), reasons.length(run.duration)
        self.due = moment(run.due_at) if run.due_at else ""
        self.current_step = isolated(run.current_step)
        has_failed = Q(~Exists(WorkflowRun.objects.filter(origin=OuterRef("pk"))), state=Run.FAILED)
        children = WorkflowRun.objects.filter(parent__in=self.resumed)
        self.child_count, self.failed_children = children.count(), children.filter(has_failed).count()
        self.children_query = f"parent{'__in' * bool(self.resumed[1:])}={','.join(map(str, self.resumed))}"
        self.costs = Delivery.objects.filter(run=run).aggregate(
            requests=Count("id"), extra=Count("id", filter=Q(outcome="settings-requested"))
        )

        self._watchdog = Watchdog()
        self.overdue = self._watchdog.examine([run]).get(run.run_id)
        self.lateness = reasons.length(self.overdue.lateness) if self.overdue else ""
        self.knows_calls = Feature.LOCAL_RUNS.is_active
        self._calls = idle_calls(run) if self.knows_calls and not run.has_ended else {}

        self._batches_since, hidden = self._fold_batches()
        shown = [n for n in range(1, run.step_count + 1) if n not in hidden]
        previews = _preview("output", min(MAX_VALUE, MAX_OUTPUTS // max(min(len(shown), STEPS_A_PAGE), 1)))
        self._steps = RunStep.objects.filter(run=run).defer("output_json").annotate(**previews)
        # It opens at the step that needs a look, or else at the latest.
        first = [each.row for each in self.failures] or self.pending
        place = bisect_left(shown, first[0].step.number if first else run.step_count)
        paginator = Paginator(shown, STEPS_A_PAGE)
        self.page = paginator.get_page(page_number or place // STEPS_A_PAGE + 1)
        self.page_numbers = paginator.get_elided_page_range(self.page.number)
        self.numbers = list(self.page)

        drawn = [each for row in self.rows for each in row.stretches]
        self.scale = scale = Scale(drawn, run.created_at)
        for each in self.rows:
            each.bars, each.cuts = list(map(scale.bar, each.stretches)), scale.cuts_in(each.stretches)
        phases = {each.phase for each in drawn}
        self.legend = [(phase, title) for phase, title in PHASES.items() if phase in phases]

    def _fold_batches(self) -> tuple[dict[int, datetime], set[int]]:
        """A batch stands for those before it, unless one needed another attempt. Returns when the first of
        those was queued, by the number of the one that is shown, and the numbers of the others."""
        steps = RunStep.objects.filter(run=self.run).annotate(start=Left("output_json", 20))
        batches = steps.filter(start__startswith=results.BATCH).order_by("number")
        since, hidden, attempts = dict[int, datetime](), set[int](), dict[int, int]()
        for number, start, queued_at, attempts[number] in batches.values_list(
            "number", "start", "queued_at", "attempts"
        ):
            is_folded = not start.startswith(f"{results.BATCH}:1,") and attempts.get(number - 1, 2) <= 1
            since[number] = since.pop(number - 1) if is_folded else queued_at
            hidden.update([number - 1] * is_folded)
        return since, hidden

    @cached_property
    def stream(self) -> dict[str, Any]:
        """Its end, with the texts that a step has emitted in a row joined."""
        key = streams.key_of(RunAddress(self.run.run_id, "", self.run.created_ms))
        chunks = StreamChunk.objects.filter(stream=key, values_json__isnull=False).order_by("-last_offset")
        parts: list[tuple[str, str]] = []
        size, is_cut = 0, False
        for step, text in chunks.values_list("step", "values_json")[: MAX_CHUNKS + 1].iterator(10):
            if is_cut := size > MAX_VALUE or len(parts) == MAX_CHUNKS:
                break
            emitted = values.decode(self._reader.value(text or "", history.RUN))
            emitted = emitted if isinstance(emitted, list) else [f"{emitted}\n"]
            text = "".join(each if isinstance(each, str) else f"{values.dumps(each)}\n" for each in emitted)
            parts.insert(0, (step, text[-MAX_VALUE:]))
            size += len(text)
        joined = [
            (isolated(step), visible("".join(x for _step, x in some)))
            for step, some in groupby(parts, itemgetter(0))
        ]
        return {"parts": joined, "is_cut": is_cut or size > MAX_VALUE}

    @cached_property
    def pending(self) -> list[StepRow]:
        """The first open steps, with the wait that times out first and the sleep that ends first."""
        if not self.run.open_step_count:
            return []
        steps = self._steps.filter(ended_at=None)
        order = (
            Case(When(state=Step.RETRYING, then=0), When(state=Step.SLEEPING, then=2), default=1),
            "number",
        )
        numbers = steps.values_list("number", flat=True)
        soonest = (numbers.filter(state=x).exclude(due_at=None).order_by("due_at").first() for x in _TIMED)
        named = list(dict.fromkeys([*filter(None, soonest), *numbers.order_by(*order)[:MAX_NAMED]]))
        return self._rows(steps.filter(number__in=named[:MAX_NAMED]).order_by(*order))

    @property
    def more_pending(self) -> int:
        return int(self.run.open_step_count) - len(self.pending)

    @cached_property
    def reason(self) -> Reason:
        """Why the run stands still, in the words of ``Client.status``."""
        steps = [copy(row.step) for row in self.pending]
        for step in steps:
            step.name, step.subject = isolated(step.name), isolated(step.subject)
        return self._watchdog.reasons.of_record(self.run, steps)

    @cached_property
    def progress(self) -> dict[str, Any]:
        """The reported progress: for a bar if it is ``done`` of ``total``, and else as a tree."""
        kept = RunProgress.of(RunAddress(self.run.run_id, "", self.run.created_ms))
        if kept is None:
            return {}
        value = values.decode(self._reader.value(kept.value_json, history.RUN))
        match value:
            case {"done": int(done), "total": int(total), **rest} if not rest and 0 <= done <= total:
                return {"step": kept.step and isolated(kept.step), "done": done, "total": total}
        return {"step": kept.step and isolated(kept.step), "tree": json_tree(value)}

    @cached_property
    def rows(self) -> list[StepRow]:
        rows = self._rows(self._steps.filter(number__in=self.numbers))
        steps, done = RunStep.objects.filter(run=self.run), 0
        if rows:  # count the members of the first group that are on earlier pages
            number, size = rows[0].step.number, rows[0].step.group_size
            done = steps.filter(number__lt=number, group_size=size).count() % size
        winners = set(steps.filter(in_race=True, state=Step.SUCCEEDED).values_list("number", flat=True))
        for row in rows:
            number, size = row.step.number, row.step.group_size
            row.batches_since = self._batches_since.get(number)
            row.has_winner = row.step.in_race and not winners.isdisjoint(
                range(number - done, number - done + size)
            )
            if size > 1:
                row.place = "first" if done == 0 else "last" if done == size - 1 else "inner"
            done = (done + 1) % size
        return rows

    @cached_property
    def steps_at_end(self) -> list[StepRow]:
        """The steps that were executing when the run ended."""
        if self.run.state not in (Run.FAILED, Run.CANCELED):
            return []
        late = Delivery.objects.filter(run=self.run, outcome=TOO_LATE).values("step_number")
        steps = self._steps.filter(Q(state=Step.RUNNING) | Q(state=Step.SUCCEEDED, number__in=late))
        return self._rows(steps[:MAX_NAMED])

    @cached_property
    def failures(self) -> list[story.Failure]:
        if self.run.state != Run.FAILED:
            return []
        of_child = Q(kind=history.INVOKE, output_json__contains='"isFailed":true')
        of_map = Q(kind=history.MAP) & ~Q(output_json="") & ~Q(output_json__contains='"failed":0,')
        failed = self._steps.filter(Q(state=Step.FAILED) | of_child | of_map)
        latest = failed.order_by(Case(When(name=self.run.current_step, then=0), default=1), "-number")
        rows = sorted(self._rows(latest[:MAX_ROWS], WHOLE_STACK), key=attrgetter("step.number"))
        return story.failures(self.run, rows)

    @cached_property
    def last_failure(self) -> DeliveryRow | None:
        """The attempt that raised the run's error. A run that timed out has none."""
        failed = self._deliveries(WHOLE_STACK).filter(status__gte=300, error=F("run__error"))
        delivery = self.run.error_size and failed.exclude(kind="failure_callback").order_by("id").last()
        return DeliveryRow(delivery, self._reader, WHOLE_STACK) if delivery else None

    @property
    def has_other_error(self) -> bool:
        """Whether the run's error says more than its failed steps do."""
        shown = [each.attempt.error for each in self.failures[:MAX_NAMED] if each.attempt]
        return self.run.error_text not in shown

    @property
    def failure_heading(self) -> object:
        """For a run that no step has failed."""
        if self.current_step:
            return _("The run failed at step “%s”.") % self.current_step
        if (name := RunStep.objects.filter(run=self.run).values_list("name", flat=True).last()) is None:
            return _("The run failed before its first step.")
        if self.last_failure and self.last_failure.stack:
            return _("The run failed after step “%s”, outside any step.") % isolated(name)
        return _("The run failed after step “%s”.") % isolated(name)

    @cached_property
    def exclusive(self) -> dict[str, Any]:
        """Its key, and the run that has it, if this one waits."""
        row = self.row
        if not (row and row.exclusive_key) or row.exclusive_key.startswith(schedule_key("")):
            return {}
        records = WorkflowRun.objects.filter(run_id__in=lineage.live_with_key(row.exclusive_key, holds=True))
        others = records.exclude(run_id=row.run_id).only(*LINK_COLUMNS)
        holder = row.is_live and row.awaits_key and others.order_by("id").last()
        return {"key": row.exclusive_key, "holder": holder}

    @cached_property
    def other_requests(self) -> list[DeliveryRow]:
        latest = self._deliveries().filter(step_number__isnull=True).order_by("-id")[:MAX_ROWS]
        return [DeliveryRow(delivery, self._reader) for delivery in reversed(list(latest))]

    @cached_property
    def decisions(self) -> list[DecisionRow]:
        """If there are too many: those that went wrong, and then those of this page's steps."""
        went_wrong = When(action__in=[Decided.WARN, Decided.FAIL], then=0)
        weight = Case(went_wrong, When(step_number__in=self.numbers, then=1), default=2)
        made = StepConfigDecision.objects.filter(run=self.run).order_by(weight, "id")[:MAX_DECISIONS]
        content = attrgetter("step_number", "action", "route", "wanted", "effective")
        alike = groupby(sorted(made, key=attrgetter("step_number", "pk")), content)
        return [DecisionRow(first, 1 + len(others)) for _content, (first, *others) in alike]

    @property
    def more_decisions(self) -> int:
        shown = sum(each.times for each in self.decisions)
        return StepConfigDecision.objects.filter(run=self.run).count() - shown

    @cached_property
    def relatives(self) -> dict[str, list[WorkflowRun]]:
        run, runs = self.run, WorkflowRun.objects.only(*LINK_COLUMNS).order_by("id")
        children = list(runs.filter(parent__in=self.resumed)[:MAX_NAMED])
        # A rerun is a run of its own, and so no part of the story.
        others = runs.exclude(pk__in=[part.record.pk for part in self.parts])
        return {
            "parents": list(runs.filter(pk=run.parent_id or 0)),
            "origins": list(others.filter(pk=run.origin_id or 0)),
            "reruns": list(others.filter(origin=run)[:MAX_ROWS]),
            "children": children if self.child_count <= MAX_NAMED else [],
        }

    def _deliveries(self, stack_limit: int = MAX_STACK) -> QuerySet[Delivery]:
        return (
            Delivery.objects.filter(run=self.run)
            .defer("body", "error", "stack")
            .annotate(**ends_of("error", MAX_ERROR), **ends_of("stack", stack_limit))
        )

    def _rows(self, steps: QuerySet[RunStep], stack_limit: int = MAX_STACK) -> list[StepRow]:
        run = self.run
        rows = [StepRow(step, run, self._calls.get(step.number), self.now, self._reader) for step in steps]
        run_ids = [step.subject for step in steps if step.kind == history.INVOKE]
        started = WorkflowRun.objects.filter(parent__in=run.kin, run_id__in=run_ids)
        children = {child.run_id: child for child in started.only(*LINK_COLUMNS).order_by("id")}
        numbers, deliveries = [step.number for step in steps], defaultdict(list)
        latest = self._deliveries(stack_limit).filter(step_number__in=numbers).order_by("-id")[:MAX_ATTEMPTS]
        for delivery in sorted(latest, key=attrgetter("started_at", "pk")):
            deliveries[delivery.step_number].append(DeliveryRow(delivery, self._reader, stack_limit))
        decisions = StepConfigDecision.objects.filter(run=run, step_number__in=numbers)
        own = dict(decisions.exclude(action=Decided.WARN).values_list("step_number", "wanted"))
        for row in rows:
            row.child = children.get(row.step.subject)
            row.take_requests(deliveries[row.step.number], self.settings.of)
            if applied := row.applied or self._settings_in_flight(row.step):
                row.settings = self.settings.describe(applied, own.get(row.step.number, ()))
        return rows

    def _settings_in_flight(self, step: RunStep) -> StepSettings | None:
        """A step's first attempt has no record until it ends, so the engine is asked."""
        if not (self.row and (step.kind, step.group_size, step.ended_at) == (history.RUN, 1, None)):
            return None
        message = EngineMessage.objects.filter(run=self.row.id, kind=EngineMessage.Kind.DELIVERY).last()
        return message.settings if message else None


class SingleRunPages(RunPages):
    """The page of a run, its whole values, and the confirmation of each action on it."""

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        if request.method == "POST":
            raise PermissionDenied
        run = self._run(request, object_id)
        reader = Reader(request)
        headers = {name: reader.text(value) for name, value in run.headers.items() if name != "content-type"}
        offered = [kind(run) for kind in ACTIONS if self.has_action_permission(request, kind.name, run)]
        context = {
            "title": run.run_id,
            "run": run,
            "labels": label_links(run.labels, self._url("changelist")),
            "headers": json_tree(headers) if headers else "",
            "page": RunPage(run, request.GET.get("page"), reader),
            "actions": [
                (each, f"{self._url(each.url_name(), run.pk)}?ticket={new_ticket(each.state)}")
                for each in offered
                if each.is_possible()
            ],
            **(extra_context or {}),
        }
        return self._render(request, "run", **context)

    def value_view(self, request: HttpRequest, object_id: str, name: str) -> HttpResponse:
        """A whole payload, result or step output."""
        run = self._run(request, object_id)
        if name.isdecimal():
            step = get_object_or_404(RunStep, run=run, number=name)
            stored, kind = step.output_json, step.kind
        else:
            stored, kind = getattr(run, f"{name}_json"), name
        text = Reader(request).value(stored, kind, fetch=True)
        headers = {"X-Content-Type-Options": "nosniff"}
        return HttpResponse(text, content_type="application/json; charset=utf-8", headers=headers)

    def action_view(self, request: HttpRequest, object_id: int, kind: type[Action]) -> HttpResponse:
        run = self._run(request, str(object_id))
        if not self.has_action_permission(request, kind.name, run):
            raise PermissionDenied
        action, back_url = kind(run), self._url("change", run.pk)
        too_late = gettext("“%(action)s” no longer applies to this run.") % {"action": action.title}
        if request.method != "POST" and not action.is_possible():
            return self._redirect(request, too_late, messages.WARNING, "change", run.pk)

        def make_form(data: Any, seen: str) -> forms.Form:
            action.seen = seen
            return action.form(data)

        def act(form: forms.Form) -> Done:
            if not action.is_possible():
                return Done(too_late, messages.WARNING, back_url)
            done = action.perform(cleaned(form))
            self.log_change(request, run, done.message)
            log_cancels(request, action.canceled)
            successor = WorkflowRun.objects.filter(run_id=done.then).only("id").last()
            return done._replace(then=self._url("change", (successor or run).pk))

        def state() -> str | None:
            now = kind(self._run(request, str(object_id)))
            return now.state if now.is_possible() else None

        context = {"title": action.title, "run": run, "action": action, "back_url": back_url}
        return self._confirmation(request, make_form, act, state, **context)

    def _run(self, request: HttpRequest, object_id: str) -> Any:
        previews = _preview("payload") | _preview("result") | ends_of("error", MAX_ERROR)
        run, runs = None, self.get_queryset(request).defer("payload_json", "result_json", "error")
        with suppress(ValueError):
            run = runs.annotate(**previews).filter(pk=object_id).first()
        if not self.has_view_permission(request, run):
            raise PermissionDenied
        if run is None:
            raise Http404(gettext("This run has no record. It may have been pruned."))
        run.condition = None if run.has_ended else reasons.conditions([run.run_id]).get(run.run_id)
        run.badge = state_badge(run)
        return run
