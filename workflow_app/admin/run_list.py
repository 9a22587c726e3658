"""The list of runs, with its search and its filters. Each query is bounded, so old runs do not slow it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.paginator import Paginator
from django.db import DataError
from django.db.models import Case, Exists, OuterRef, Q, When
from django.db.models.expressions import RawSQL
from django.db.models.functions import Left
from django.http import HttpRequest, HttpResponse
from django.utils.formats import number_format
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..client import reasons
from ..client.lineage import live_with_key
from ..codecs import encryption
from ..conf import conf
from ..execution.broker import Feature
from ..host import clock, targets
from ..models import EngineLine, EngineMessage, EngineRun, RunLabel, RunStep, WorkflowRun
from ..models.records import LIVE_STATES, to_datetime
from ..protocol import values
from ..protocol.history import CALL
from ..protocol.names import RUN_PREFIX
from ..protocol.values import storable
from ..records.listing import Watchdog
from .pages import RunPages, Runs, among, day_and_time, isolated, label_links, state_badge, visible
from .summaries import END_STATES, LastDay, group_failures, whole_duration

# Runs are counted up to this number, and more are shown with a plus.
MAX_COUNT = 10_000
# How many of the newest runs are searched for a part of an id, a label or a payload
SEARCH_DEPTH = 20_000
# Letters of a word that go into a regular expression, whose size a database limits
MAX_WORD_LENGTH = 200
# A filter's choices are drawn from this many of the newest rows.
SAMPLE = 1000
MAX_LABELS = 10
MAX_SLOWEST = 50
DAY = 86400

State = WorkflowRun.State
Choices = Iterable[tuple[str, Any]]

_COLUMNS = (
    *("run_id", "workflow", "state", "current_step", "labels", "warning_count"),
    *("created_at", "ended_at", "is_discarded", "due_at", "flow_key", "stall"),
)
_LINES, _MESSAGES, _RUNS, _RECORDS = (
    model._meta.db_table for model in (EngineLine, EngineMessage, EngineRun, WorkflowRun)
)
# The records of the runs whose messages make up a key's backlog
_HELD = f"""
    SELECT record.id FROM {_RUNS} run
    JOIN {_RECORDS} record ON record.run_id = run.run_id AND record.created_ms = run.created_ms
    WHERE run.id IN (
        SELECT run FROM {_MESSAGES}
        WHERE state = 'queued' AND line IN (SELECT name FROM {_LINES} WHERE held_by = %s)
    )
"""


def bounded_count(runs: Runs) -> int:
    return runs.order_by().values("pk")[: MAX_COUNT + 1].count()


def count_text(number: int) -> str:
    text = number_format(min(number, MAX_COUNT), use_l10n=True, force_grouping=True)
    return f"{text}+" if number > MAX_COUNT else text


def _contains(column: str, word: str) -> Q:
    """SQLite, and PostgreSQL in the C locale, ignore case only in ASCII, so other words need a pattern."""
    if word.isascii():
        return Q((f"{column}__icontains", word))
    spellings = (sorted({letter, letter.lower(), letter.upper()}) for letter in word[:MAX_WORD_LENGTH])
    return Q((f"{column}__regex", "".join(f"(?:{'|'.join(map(re.escape, each))})" for each in spellings)))


class BoundedPaginator(Paginator):  # type: ignore[type-arg]
    @cached_property
    def count(self) -> int:
        return bounded_count(self.object_list)  # type: ignore[arg-type]


@contextmanager
def _checked_lookups() -> Iterator[None]:
    """The admin passes any field in the URL on, also with a value that the database cannot hold."""
    try:
        yield
    except (DataError, OverflowError, ValueError) as error:
        raise IncorrectLookupParameters from error


class RunList(ChangeList):
    def get_queryset(self, *args: Any, **kwargs: Any) -> Any:
        with _checked_lookups():
            return super().get_queryset(*args, **kwargs)

    def get_results(self, request: HttpRequest) -> None:
        self.queryset = self.queryset.only(*_COLUMNS).annotate(error_start=Left("error", 200))
        if conf.ENCRYPTION_KEYS:
            self.search_help_text = gettext(
                "A whole run id or label is found anywhere; a part of one among the newest 20,000 runs "
                "that match the filters. Payloads are encrypted, and cannot be searched."
            )
        with _checked_lookups():
            super().get_results(request)
        if not (self.query or self.get_filters_params()):
            self.full_result_count = self.result_count
        self.count_text = count_text(self.result_count)
        self.page_numbers = self.paginator.get_elided_page_range(self.page_num)

        watchdog, runs = Watchdog(), self.root_queryset
        page: list[Any] = list(self.result_list)
        late = watchdog.examine(page)
        conditions = reasons.conditions([run.run_id for run in page])
        successors = dict(runs.filter(origin__in=page).order_by("id").values_list("origin", "id"))
        for run in page:
            run.overdue, run.successor = (
                None if run.has_ended else late.get(run.run_id),
                successors.get(run.pk),
            )
            run.condition = None if run.has_ended else conditions.get(run.run_id)

        states = {state: title for state, title in State.choices if state != State.CONTINUED}
        counts = {state: bounded_count(runs.filter(state=state)) for state in states}
        has_live = any(counts[state] for state in LIVE_STATES)
        self.lacks_worker = has_live and watchdog.reasons.lacks_worker
        self.only_draining = has_live and watchdog.reasons.only_draining
        links = [(state, title, f"state={state}", counts[state]) for state, title in states.items()]
        is_counted = not self.query and self.get_filters_params() == {"attention": ["overdue"]}
        overdue = self.result_count if is_counted else bounded_count(watchdog.overdue(runs))
        links.append(("overdue", _("overdue"), "attention=overdue", overdue))
        self.state_links = [(*link, count, count_text(count)) for *link, count in links]


class RunFilter(admin.SimpleListFilter):
    offered: Choices = ()

    def narrow(self, runs: Runs, value: str) -> Runs:
        return runs.filter(**{str(self.parameter_name): value})

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        choices = dict(self.offered)
        if value := self.value():
            choices.setdefault(value, value)
        return list(choices.items())

    def queryset(self, request: HttpRequest, queryset: Runs) -> Runs:
        value = self.value()
        return self.narrow(queryset, storable(value)) if value else queryset


class StateFilter(RunFilter):
    title, parameter_name = _("state"), "state"
    offered = State.choices


class AttentionFilter(RunFilter):
    title, parameter_name = _("attention"), "attention"
    offered = [("overdue", _("overdue")), ("warnings", _("has warnings"))]

    def narrow(self, runs: Runs, value: str) -> Runs:
        if value == "overdue":
            return Watchdog().overdue(runs)
        if value == "warnings":
            # As a subquery it is read from its index, not by walking the table in the list's order.
            return runs.filter(pk__in=WorkflowRun.objects.filter(warning_count__gt=0).values("pk"))
        raise IncorrectLookupParameters


class WorkflowFilter(RunFilter):
    title, parameter_name = _("workflow"), "workflow"

    @cached_property
    def offered(self) -> Choices:  # type: ignore[override]
        recent = WorkflowRun.objects.order_by("-id").values_list("workflow", flat=True)[:SAMPLE]
        return [(name, name) for name in sorted({*recent, *(each.name for each in targets.endpoints())})]


class LabelFilter(RunFilter):
    title, parameter_name = _("label"), "label"

    @cached_property
    def offered(self) -> Choices:  # type: ignore[override]
        recent = Counter(RunLabel.objects.order_by("-id").values_list("name", flat=True)[:SAMPLE])
        return sorted((name, name) for name, _count in recent.most_common(MAX_LABELS))

    def narrow(self, runs: Runs, value: str) -> Runs:
        return runs.filter(pk__in=RunLabel.objects.filter(name=value).values("run"))


class CreatedFilter(RunFilter):
    title, parameter_name = _("date"), "created"

    # The lookup, and how many seconds ago
    periods = {
        "hour": (_("past hour"), "gte", 3600),
        "day": (_("past 24 hours"), "gte", DAY),
        "week": (_("past 7 days"), "gte", 7 * DAY),
        "month": (_("past 30 days"), "gte", 30 * DAY),
        "older": (_("older"), "lt", 30 * DAY),
    }
    offered = [(name, period[0]) for name, period in periods.items()]

    def narrow(self, runs: Runs, value: str) -> Runs:
        if value not in self.periods:
            raise IncorrectLookupParameters
        _title, lookup, seconds = self.periods[value]
        return runs.filter(**{f"created_at__{lookup}": to_datetime(clock.now() - seconds)})


class KeyFilter(RunFilter):
    title, parameter_name = _("key that holds it back"), "key"

    def narrow(self, runs: Runs, value: str) -> Runs:
        if Feature.LOCAL_RUNS.is_active:
            return runs.filter(pk__in=RawSQL(_HELD, [value]))
        # QStash does not say what it holds. These runs have work under the key that is due and has not begun.
        state, is_due = RunStep.State, Q(due_at__lte=to_datetime(clock.now()))
        steps = RunStep.objects.filter(run=OuterRef("pk"), ended_at__isnull=True, flow_key=value)
        unstarted = (is_due & Q(state__in=[state.QUEUED, state.RETRYING])) | Q(kind=CALL)
        undelivered = Q(is_due, ~Exists(steps.filter(state=state.RUNNING)), flow_key=value)
        return runs.filter(Q(Exists(steps.filter(unstarted))) | undelivered, state__in=LIVE_STATES)


class ExclusiveFilter(RunFilter):
    title, parameter_name = _("exclusive key"), "exclusive"

    def narrow(self, runs: Runs, value: str) -> Runs:
        return runs.filter(run_id__in=live_with_key(value), state__in=LIVE_STATES)


class EndedFilter(RunFilter):
    title, parameter_name = _("end"), "ended"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        self._all, self._state = model_admin.get_queryset(request), request.GET.get("state")
        title = _("slowest of the past 24 hours") if self.value() == "slowest" else _("past 24 hours")
        return [(value, title)] if (value := self.value()) else []

    def narrow(self, runs: Runs, value: str) -> Runs:
        if value not in ("day", "slowest"):
            raise IncorrectLookupParameters
        day = LastDay(self._all, [state for state in END_STATES if self._state in (None, state)])
        runs = runs.filter(Q(Q(pk__in=[]), *day.conditions.values(), _connector=Q.OR))
        if value == "day":
            return runs
        slowest = runs.order_by(whole_duration().desc()).values_list("pk", flat=True)[:MAX_SLOWEST]
        return runs.filter(among(slowest))


class FailureFilter(RunFilter):
    title, parameter_name = _("failure"), "failure"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        if not (value := self.value()):
            return []
        self._pks: list[int] = []
        for cause, pks in group_failures(model_admin.get_queryset(request), value).items():
            if cause.digest == value:
                self._pks = pks
                return [(value, " › ".join(isolated(part) for part in cause if part))]
        return [(value, _("one that has been dealt with"))]

    def narrow(self, runs: Runs, value: str) -> Runs:
        return runs.filter(among(self._pks))


class RunListPages(RunPages):
    list_display = ("run", "state_badge", "workflow_name", "step", "created")
    list_filter = (
        *(StateFilter, AttentionFilter, WorkflowFilter, LabelFilter, CreatedFilter),
        # Only the links of other pages offer these.
        *(EndedFilter, KeyFilter, ExclusiveFilter, FailureFilter),
    )
    list_per_page = 50
    search_fields = ("run_id",)
    search_help_text = _(
        "A whole run id or label is found anywhere; a part of one, or of a payload, "
        "among the newest 20,000 runs that match the filters."
    )
    ordering = ("-id",)
    # Each of these would read the whole table.
    sortable_by = ()
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    paginator = BoundedPaginator

    def get_ordering(self, request: HttpRequest) -> Any:
        return [whole_duration().desc()] if request.GET.get("ended") == "slowest" else self.ordering

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[RunList]:
        return RunList

    def get_search_results(self, request: HttpRequest, queryset: Runs, search_term: str) -> tuple[Runs, bool]:
        """A whole id or label is found among all runs, and comes first. A part must be in a recent run."""
        if not (term := storable(search_term.strip())):
            return queryset, False
        newest = queryset.order_by("-id").values_list("id", flat=True)
        recent = newest.filter(id__gt=newest[SEARCH_DEPTH : SEARCH_DEPTH + 1].first() or 0)
        for word in term.split()[:10]:
            in_payload = (
                Q()
                if conf.ENCRYPTION_KEYS
                else _contains("payload_json", word) | _contains("payload_json", values.dumps(word)[1:-1])
            )
            recent = recent.filter(_contains("run_id", word) | _contains("labels", word) | in_payload)
        has_id = Q(run_id__in=[term, RUN_PREFIX + term])
        has_label = Q(id__in=RunLabel.objects.filter(name=term).values("run"))
        matches = [
            list(each[: MAX_COUNT + 1]) for each in (newest.filter(has_id), newest.filter(has_label), recent)
        ]
        found = queryset.filter(among(pk for each in matches for pk in each))
        if not (matches[0] or matches[1]):
            return found, False
        return found.order_by(Case(When(has_id, then=0), When(has_label, then=1), default=2), "-id"), False

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        context = {"title": _("Runs"), "records": conf.RECORD, **(extra_context or {})}
        return super().changelist_view(request, context)

    @admin.display(description=_("run"))
    def run(self, run: WorkflowRun) -> str:
        return run.run_id

    @admin.display(description=_("state"))
    def state_badge(self, run: Any) -> str:
        badges = [
            state_badge(run),
            run.overdue and ("overdue", _("overdue")),
            run.warning_count and ("warning", _("warning")),
            run.is_discarded and ("canceled", _("discarded")),
        ]
        html = format_html_join(" ", '<span class="wf-badge wf-{}">{}</span>', filter(None, badges))
        if run.successor:
            url = self._url("change", run.successor)
            html += format_html(' <a class="wf-label" href="{}">{} ›</a>', url, _("retried"))
        return html

    @admin.display(description=_("workflow"))
    def workflow_name(self, run: WorkflowRun) -> str:
        return run.workflow

    @admin.display(description=_("step and labels"))
    def step(self, run: Any) -> str:
        return format_html(
            '<div>{0}</div><div class="wf-quiet wf-cut" title="{1}">{1}</div>'
            '<div class="wf-quiet">{3}</div><div>{2}</div>',
            isolated(run.current_step),
            visible(encryption.hide(run.error_start)),
            label_links(run.labels),
            run.overdue.reason if run.overdue else "",
        )

    @admin.display(description=_("created"))
    def created(self, run: WorkflowRun) -> str:
        took = _("took %s") if run.has_ended else _("%s ago")
        return format_html(
            '<span>{}</span> <span>{}</span> <div class="wf-quiet">{}</div>',
            *day_and_time(run.created_at),
            took % reasons.length(run.duration),
        )
