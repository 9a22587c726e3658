"""The page of one run. It takes a fixed number of queries, and never reads a large value whole."""

from collections import defaultdict
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import cached_property
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db.models import Case, Count, F, Q, QuerySet, When
from django.db.models.functions import Left, Length
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ..client import reasons, streams
from ..client.reasons import Reason
from ..execution.broker import Feature
from ..host import clock
from ..host.sql import SQL
from ..models import Delivery, RunProgress, RunStep, StepConfigDecision, StreamChunk, WorkflowRun
from ..models.records import to_datetime
from ..protocol import history, results, values
from ..protocol.answers import MAX_ERROR_LENGTH
from ..protocol.messages import RunAddress
from ..records.listing import Watchdog
from ..records.updates import TOO_LATE
from .actions import ACTIONS, Action
from .pages import (
    FAULTS,
    Reader,
    RunPages,
    ends_of,
    isolated,
    json_tree,
    label_links,
    moment,
    state_badge,
    visible,
)
from .timeline import MAX_ERROR, MAX_STACK, PHASES, DeliveryRow, Scale, StepRow, Value, idle_calls

Run, Step = WorkflowRun.State, RunStep.State
Decided, Route = StepConfigDecision.Action, StepConfigDecision.Route

STEPS_A_PAGE = 200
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

_RUNS = WorkflowRun._meta.db_table
_ORIGINS = f"""
    WITH RECURSIVE earlier (id, origin_id, first_message_id) AS (
        SELECT id, origin_id, first_message_id FROM {_RUNS} WHERE id = %s
        UNION SELECT run.id, run.origin_id, run.first_message_id
        FROM earlier JOIN {_RUNS} run ON run.id = earlier.origin_id
    ) SELECT id, first_message_id FROM earlier"""
_LINK_COLUMNS = ("run_id", "state", "workflow", "parent", "origin")
_SETTING_NAMES = {
    "flow_control": _("flow control"),
    "retries": _("retries"),
    "retry_delay": _("retry delay"),
    "timeout": _("timeout in seconds"),
    "queue": _("queue"),
    "priority": _("priority"),
}
_IN_FORCE = {
    Route.RESULT: _("Ran with its settings, which came on the previous step's result."),
    Route.PLAN: _("Ran with its settings, which came on its plan step."),
    Route.REQUEST: _("Ran with its settings, which came by a step-config request."),
    Route.RUN: _("Ran with its settings, which match the run's."),
}
_NOT_IN_FORCE = {
    Decided.ASK: _("Its delivery differed in %(fields)s, so it sent a step-config request and waited."),
    Decided.WARN: _("Ran with a warning: its delivery differed in %(fields)s."),
    Decided.FAIL: _("Was kept from running by STRICT_STEP_SETTINGS: its delivery differed in %(fields)s."),
}
_CAUSES = {
    True: _("The broker had applied a step's settings, so they may have changed since they were sent."),
    False: _("The broker did not apply the step's settings: it may lack support for them."),
}
_FIRST_STEP = _("A run's first delivery has the run's settings, since no result comes before it.")
_NOT_CARRIED = _(
    "Nothing could carry them: the step follows a call, child, wait, race or group, or its run was resumed."
)


def _preview(name: str, size: int = MAX_VALUE) -> dict[str, Any]:
    return {f"{name}_start": Left(f"{name}_json", size), f"{name}_size": Length(f"{name}_json")}


def _origins(run: WorkflowRun) -> dict[int, str | None]:
    """The records that it was made from, at any distance, with the ids of their first messages."""
    return dict(SQL().read(_ORIGINS, run.origin_id)) if run.origin_id else {}


class DecisionRow:
    """A settings decision in plain sentences. ``times`` attempts in a row have made the same one."""

    def __init__(self, decision: StepConfigDecision, times: int) -> None:
        self.decision, self.times, self.step_name = decision, times, isolated(decision.step_name)
        effective, differing = decision.effective, decision.differing.split(",")
        self.settings = [
            (_SETTING_NAMES.get(name, name), _spell(wanted), _spell(effective.get(name)), name in differing)
            for name, wanted in sorted(decision.wanted.items())
        ]

    @property
    def sentence(self) -> str:
        decision = self.decision
        if decision.action == Decided.EXECUTE:
            return str(_IN_FORCE[Route(decision.route)])
        fields = ", ".join(str(_SETTING_NAMES.get(name, name)) for name in decision.differing.split(","))
        sentence = _NOT_IN_FORCE[Decided(decision.action)] % {"fields": fields}
        if decision.action == Decided.ASK and not decision.marker:
            return f"{sentence} {_FIRST_STEP if decision.step_number == 1 else _NOT_CARRIED}"
        return f"{sentence} {_CAUSES[decision.marker]}"


def _spell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_spell, value))
    if isinstance(value, dict):
        return f"{value['key']} ({reasons.limits(value['parallelism'], value['rate'], value['period'])})"
    return str(_("none") if value is None else value)


class RunPage:
    """What the template reads. ``run`` has only the start of its payload, result and error."""

    def __init__(self, run: Any, page_number: str | None, reader: Reader) -> None:
        self.run, self._reader = run, reader
        run.error_text = reader.excerpt(run, "error", MAX_ERROR)
        run.condition = None if run.has_ended else reasons.conditions([run.run_id]).get(run.run_id)
        self.badge = state_badge(run)
        # The records whose children this one may have taken over, and those of them that it resumes
        origins = _origins(run)
        run.kin = [run.pk, *origins]
        self.resumed = [
            run.pk,
            *(pk for pk, first in origins.items() if first and first == run.first_message_id),
        ]
        self.now = to_datetime(clock.now())
        self.payload = Value("payload", "payload", run.payload_start, run.payload_size, reader)
        self.result = Value("result", "result", run.result_start, run.result_size, reader)
        self.created, self.took = moment(run.created_at), reasons.length(run.duration)
        self.due = moment(run.due_at) if run.due_at else ""
        self.current_step = isolated(run.current_step)
        self.child_count = WorkflowRun.objects.filter(parent__in=self.resumed).count()
        self.costs = Delivery.objects.filter(run=run).aggregate(
            requests=Count("id"), extra=Count("id", filter=Q(outcome="settings-requested"))
        )

        self._watchdog = Watchdog()
        self.overdue = self._watchdog.examine([run]).get(run.run_id)
        self.lateness = reasons.length(self.overdue.lateness) if self.overdue else ""
        self.knows_calls = Feature.LOCAL_RUNS.is_active
        self._calls = idle_calls(run) if self.knows_calls and not run.has_ended else {}

        # The last page comes first, since a run's latest steps are those that need a look.
        self._batches_since, hidden = self._fold_batches()
        paginator = Paginator([n for n in range(1, run.step_count + 1) if n not in hidden], STEPS_A_PAGE)
        self.page = paginator.get_page(page_number or paginator.num_pages)
        self.page_numbers = paginator.get_elided_page_range(self.page.number)
        self.numbers = list(self.page)
        previews = _preview("output", min(MAX_VALUE, MAX_OUTPUTS // max(len(self.page), 1)))
        self._steps = RunStep.objects.filter(run=run).defer("output_json").annotate(**previews)

        drawn = [each for row in self.rows for each in row.stretches]
        self.scale = scale = Scale(drawn, run.created_at)
        for row in self.rows:
            row.bars, row.cuts = list(map(scale.bar, row.stretches)), scale.cuts_in(row.stretches)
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
        sleeps_last = Case(When(state=Step.SLEEPING, then=1), default=0)
        return self._rows(self._steps.filter(ended_at=None).order_by(sleeps_last, "number")[:MAX_NAMED])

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
        requests = defaultdict(list)
        latest = self._deliveries().filter(step_number__in=self.numbers).order_by("-id")[:MAX_ATTEMPTS]
        for delivery in sorted(latest, key=lambda each: (each.started_at, each.pk)):
            requests[delivery.step_number].append(DeliveryRow(delivery, self._reader))
        rows = self._rows(self._steps.filter(number__in=self.numbers))
        done = 0
        if rows:  # count the members of the first group that are on earlier pages
            number, size = rows[0].step.number, rows[0].step.group_size
            done = RunStep.objects.filter(run=self.run, number__lt=number, group_size=size).count() % size
        for row in rows:
            row.requests, row.batches_since = (
                requests[row.step.number],
                self._batches_since.get(row.step.number),
            )
            if (size := row.step.group_size) > 1:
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
    def last_failure(self) -> DeliveryRow | None:
        """The attempt that raised the run's error. A run that timed out has none."""
        failed = self._deliveries(WHOLE_STACK).filter(status__gte=300, error=F("run__error"))
        delivery = self.run.error_size and failed.exclude(kind="failure_callback").order_by("id").last()
        return DeliveryRow(delivery, self._reader, WHOLE_STACK) if delivery else None

    @property
    def failure_heading(self) -> object:
        attempt: Any = self.last_failure and self.last_failure.delivery
        if attempt and attempt.step_name:
            times = attempt.retried + 1
            text = ngettext("Step “%(name)s” failed.", "Step “%(name)s” failed %(times)d times.", times)
            return text % {"name": isolated(attempt.step_name), "times": times}
        if self.current_step:
            return _("The run failed at step “%s”.") % self.current_step
        names = RunStep.objects.filter(run=self.run).values_list("name", flat=True)
        if self.run.error_text.startswith("StepFailed:") and (name := names.filter(state=Step.FAILED).last()):
            return _("Step “%s” failed, and with it the run.") % isolated(name)
        if (name := names.last()) is None:
            return _("The run failed before its first step.")
        if self.last_failure and self.last_failure.stack:
            return _("The run failed after step “%s”, outside any step.") % isolated(name)
        return _("The run failed after step “%s”.") % isolated(name)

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
        run, runs = self.run, WorkflowRun.objects.only(*_LINK_COLUMNS).order_by("id")
        same_id = runs.filter(run_id=run.run_id)
        earlier, later = same_id.filter(id__lt=run.pk).reverse(), same_id.filter(id__gt=run.pk)
        children = list(runs.filter(parent__in=self.resumed)[:MAX_NAMED])
        sources = runs.in_bulk([pk for pk in (run.parent_id, run.origin_id) if pk])
        return {
            "parents": [sources[run.parent_id]] if run.parent_id in sources else [],
            "origins": [sources[run.origin_id]] if run.origin_id in sources else [],
            "successors": list(runs.filter(origin=run)[:MAX_ROWS]),
            "predecessors": [other for other in earlier[:1] if other.state == Run.CONTINUED],
            "continuations": list(later[:1]) if run.state == Run.CONTINUED else [],
            "children": children if self.child_count <= MAX_NAMED else [],
        }

    def _deliveries(self, stack_limit: int = MAX_STACK) -> QuerySet[Delivery]:
        return (
            Delivery.objects.filter(run=self.run)
            .defer("headers", "body", "error", "stack")
            .annotate(**ends_of("error", MAX_ERROR), **ends_of("stack", stack_limit))
        )

    def _rows(self, steps: QuerySet[RunStep]) -> list[StepRow]:
        run = self.run
        rows = [StepRow(step, run, self._calls.get(step.number), self.now, self._reader) for step in steps]
        run_ids = [step.subject for step in steps if step.kind == history.INVOKE]
        started = WorkflowRun.objects.filter(parent__in=run.kin, run_id__in=run_ids)
        children = {child.run_id: child for child in started.only(*_LINK_COLUMNS).order_by("id")}
        for row in rows:
            row.child = children.get(row.step.subject)
        return rows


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
            "actions": [(each, self._url(each.url_name(), run.pk)) for each in offered if each.is_possible()],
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
        action = kind(run)
        if not action.is_possible():
            message = _("“%(action)s” no longer applies to this run.") % {"action": action.title}
            return self._redirect(request, message, messages.WARNING, "change", run.pk)
        form = action.form(request.POST if request.method == "POST" else None)
        if form.is_valid():
            try:
                done = action.perform(form.cleaned_data)
            except FAULTS as error:
                form.add_error(None, str(error))
            else:
                self.log_change(request, run, done.message)
                successor = WorkflowRun.objects.filter(run_id=done.run_id).only("id").last()
                return self._redirect(request, done.message, done.level, "change", (successor or run).pk)
        context = {"run": run, "action": action, "form": form, "back_url": self._url("change", run.pk)}
        return self._render(request, "confirm", title=action.title, **context)

    def _run(self, request: HttpRequest, object_id: str) -> Any:
        previews = _preview("payload") | _preview("result") | ends_of("error", MAX_ERROR)
        run, runs = None, self.get_queryset(request).defer("payload_json", "result_json", "error")
        with suppress(ValueError):
            run = runs.annotate(**previews).filter(pk=object_id).first()
        if not self.has_view_permission(request, run):
            raise PermissionDenied
        if run is None:
            raise Http404(gettext("This run has no record. It may have been pruned."))
        return run
