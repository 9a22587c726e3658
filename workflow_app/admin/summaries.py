"""The pages that sum runs up: by workflow and hour, and by the cause of their failure."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from typing import Any, NamedTuple

from django.db.models import (
    Case,
    Count,
    Expression,
    FloatField,
    Func,
    Max,
    OuterRef,
    Q,
    Subquery,
    Sum,
    Value,
    When,
)
from django.db.models.functions import Coalesce, Floor, Left
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext as _

from ..client import Client, reasons
from ..codecs import encryption
from ..conf import conf
from ..execution.broker import Feature
from ..host import clock, targets
from ..models import WorkflowRun
from ..models.records import LIVE_STATES, to_datetime
from ..records.listing import Watchdog
from .actions import Discard, FailedRunAction, Restart, Resume
from .pages import Reader, RunPages, Runs, isolated, moment, paginate, visible, whole_if_sealed

State = WorkflowRun.State
END_STATES = [State.SUCCEEDED, State.FAILED, State.CANCELED, State.CONTINUED]
ROWS_A_PAGE = 25
HOURS = 24
# How many of the newest runs in each end state the overview looks at. No index says when a run ended.
OVERVIEW_DEPTH = 30_000
# How many of the newest failed runs are grouped, and how many characters of their errors are compared
FAILURES_DEPTH = 10_000
COMPARED_LENGTH = 200
# A chart's height, and the distance from one column to the next, in its own units
HEIGHT = 40
PITCH = 10

_CHART = (
    '<svg class="wf-chart wf-{}" viewBox="0 0 {} {}" preserveAspectRatio="none" role="img" '
    'aria-label="{}">{}</svg>'
)
_COLUMN = (
    '<g><title>{1}</title><rect x="{0}" width="8" height="100%" class="wf-backdrop"></rect>'
    '<rect x="{0}" y="{2}" width="8" height="{3}"></rect>'
    '<rect x="{0}" y="{4}" width="8" height="{5}" class="wf-failed"></rect></g>'
)
# A word with a digit is an id or an amount, and differs from run to run. An HTTP status is a cause.
_VARYING = re.compile(
    r"\b(?:((?i:status|http|code|error|answered|returned)\W{1,3}[45]\d\d\b|[45]\d\d [A-Z])"
    r"|[^\W\d]*\d\w*(?:[-.:]\w*\d\w*)*)"
)
# Taken out first, which is quick, so that errors with the same words are looked at only once
_LONG_NUMBER = re.compile("[0-9]{4,}")


class Seconds(Func):
    """The first time minus the second. On SQLite, Django would subtract them in Python, row by row."""

    output_field = FloatField()
    template, arg_joiner = "date_part('epoch', %(expressions)s)", " - "

    def as_sqlite(self, compiler: Any, connection: Any, **_: Any) -> Any:
        template = "((julianday(%(expressions)s)) * 86400)"
        return self.as_sql(compiler, connection, template=template, arg_joiner=") - julianday(")

    def as_mysql(self, compiler: Any, connection: Any, **_: Any) -> Any:
        template = "(TIMESTAMPDIFF(MICROSECOND, %(expressions)s) / -1e6)"
        return self.as_sql(compiler, connection, template=template, arg_joiner=", ")


def whole_duration() -> Expression:
    """In seconds. A run that has continued as new is timed from the creation of its first generation."""
    continued = WorkflowRun.objects.filter(state=State.CONTINUED)
    names = set(continued.order_by("-id").values_list("workflow", flat=True)[:OVERVIEW_DEPTH])
    same_id = WorkflowRun.objects.filter(run_id=OuterRef("run_id"), id__lte=OuterRef("id"))
    # An id may have been another run's before, which has ended in another way.
    ended = WorkflowRun.objects.filter(run_id=OuterRef("run_id"), id__lt=OuterRef(OuterRef("id")))
    earlier_end = ended.exclude(state=State.CONTINUED).order_by("-created_ms").values("id")[:1]
    first = (
        same_id.filter(id__gt=Coalesce(Subquery(earlier_end), 0))
        .order_by("created_ms")
        .values("created_at")[:1]
    )
    start = Case(When(workflow__in=names, then=Subquery(first)), default="created_at")
    return Seconds("ended_at", start if names else "created_at")


class LastDay:
    """The runs that have ended in the last 24 hours."""

    def __init__(self, runs: Runs, states: Sequence[State] = END_STATES) -> None:
        self.now = clock.now()
        self.start = to_datetime(self.now - HOURS * 3600)
        # The states in which more runs than OVERVIEW_DEPTH may have ended
        self.cut: list[str] = []
        self.conditions: dict[State, Q] = {}
        for state in states:
            pks = runs.filter(state=state).order_by("-id").values_list("pk", flat=True)
            beyond = pks[OVERVIEW_DEPTH : OVERVIEW_DEPTH + 1].first() or 0
            if runs.filter(pk=beyond, ended_at__gte=self.start).exists():
                self.cut.append(state)
            self.conditions[state] = Q(state=state, pk__gt=beyond, ended_at__gte=self.start)


@dataclass
class Hour:
    start: datetime
    ended: int = 0
    failed: int = 0
    succeeded: int = 0
    # The total duration of the runs that succeeded
    seconds: float = 0

    @property
    def mean(self) -> float:
        return self.seconds / self.succeeded if self.succeeded else 0

    @property
    def name(self) -> str:
        return _("The hour from %s") % f"{reasons.local_time(self.start):%H:%M %Z}".strip()


@dataclass
class Summary:
    name: str
    counts: Counter[str] = field(default_factory=Counter)
    hours: dict[int, Hour] = field(default_factory=dict)
    # The longest duration of a run that succeeded, in seconds
    slowest: float = 0

    @property
    def live(self) -> list[tuple[State, int]]:
        return [(state, self.counts[state]) for state in LIVE_STATES if self.counts[state]]

    @property
    def ended(self) -> list[tuple[State, int]]:
        return [(state, self.counts[state]) for state in END_STATES if self.counts[state]]

    @property
    def durations(self) -> dict[str, str]:
        if not (count := self.counts[State.SUCCEEDED]):
            return {}
        seconds = {"mean": sum(hour.seconds for hour in self.hours.values()) / count, "longest": self.slowest}
        return {name: reasons.length(timedelta(seconds=each)) for name, each in seconds.items()}

    @property
    def ended_chart(self) -> str:
        text = _("%(hour)s: %(ended)d ended, %(failed)d failed")
        columns = {
            place: (text % {**vars(hour), "hour": hour.name}, hour.ended, hour.failed)
            for place, hour in self.hours.items()
        }
        return _chart(columns, "queued", _("Runs that ended and failed, by the hour"))

    @property
    def duration_chart(self) -> str:
        columns = {
            place: (f"{hour.name}: {reasons.length(timedelta(seconds=hour.mean))}", hour.mean, 0)
            for place, hour in self.hours.items()
            if hour.succeeded
        }
        return _chart(columns, "running", _("Mean duration, by the hour"))


def _chart(columns: Mapping[int, tuple[str, float, float]], hue: str, title: str) -> str:
    """A bar chart as SVG. Each hour's column has a title, a value, and the part of the value that is red."""
    most, drawn = max(value for _title, value, _red in columns.values()), []
    for place, (text, *parts) in sorted(columns.items()):
        # At least 3 high, so that one failure among thousands of runs still shows
        whole, red = (max(round(HEIGHT * part / most), 3) if part > 0 else 0 for part in parts)
        drawn.append((place * PITCH + 1, text, HEIGHT - whole, whole, HEIGHT - red, red))
    return format_html(_CHART, hue, HOURS * PITCH, HEIGHT, title, format_html_join("", _COLUMN, drawn))


def summarize(runs: Runs, day: LastDay, names: list[str]) -> list[Summary]:
    """Sum up the named workflows and any other with runs. Those in trouble come first, idle ones last."""
    summaries = {name: Summary(name) for name in names}
    runs = runs.order_by()
    live = runs.filter(state__in=LIVE_STATES).values_list("workflow", "state").annotate(Count("pk"))
    for name, state, count in live:
        summaries.setdefault(name, Summary(name)).counts[state] = count
    late = Watchdog().overdue(runs).values_list("workflow").annotate(Count("pk"))
    for name, count in late:
        summaries.setdefault(name, Summary(name)).counts["overdue"] = count
    hourly = runs.annotate(place=Floor((Seconds("ended_at", Value(day.start)) + 0.0005) / 3600))
    for state, condition in day.conditions.items():
        took = whole_duration() if state == State.SUCCEEDED else Value(0)
        grouped = hourly.filter(condition).values_list("workflow", "place")
        for name, place, count, seconds, slowest in grouped.annotate(n=Count("*"), s=Sum(took), m=Max(took)):
            summary = summaries.setdefault(name, Summary(name))
            place = min(max(int(place), 0), HOURS - 1)
            hour = summary.hours.setdefault(place, Hour(to_datetime(day.now - (HOURS - place) * 3600)))
            summary.counts[state] += count
            hour.ended += count
            if state == State.FAILED:
                hour.failed += count
            elif state == State.SUCCEEDED:
                hour.succeeded, hour.seconds = hour.succeeded + count, hour.seconds + seconds
                summary.slowest = max(summary.slowest, slowest)
    return sorted(
        summaries.values(),
        key=lambda each: (-each.counts[State.FAILED] - each.counts["overdue"], not each.counts, each.name),
    )


class Cause(NamedTuple):
    workflow: str
    step: str
    error: str

    @property
    def digest(self) -> str:
        """Stands for the cause in a URL, which must not carry an error's text into logs."""
        return _hash(self.workflow) + _hash(tuple(self))


def _hash(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def group_failures(runs: Runs, digest: str = "") -> dict[Cause, list[int]]:
    """The failed runs that nobody has dealt with: the largest group first, and in each the newest run.

    With a cause's ``digest``, only its workflow's errors are compared.
    """
    newest = FailedRunAction.candidates(runs).order_by("-id")[:FAILURES_DEPTH]
    failures = newest.values_list("pk", "workflow", "current_step", Left("error", COMPARED_LENGTH))

    @cache
    def general(text: str) -> str:
        """The first line without what varies. Encrypted errors all differ, so only their type is kept."""
        return _VARYING.sub(lambda match: match[1] or "…", encryption.hide(text.partition("\n")[0]))

    is_wanted = cache(lambda workflow: not digest or digest.startswith(_hash(workflow)))
    groups = defaultdict(list)
    for pk, workflow, step, error in failures:
        if is_wanted(workflow):
            groups[workflow, general(step), general(_LONG_NUMBER.sub("0", error))].append(pk)
    return {Cause(*cause): pks for cause, pks in sorted(groups.items(), key=lambda group: -len(group[1]))}


class SummaryPages(RunPages):
    def overview_view(self, request: HttpRequest) -> HttpResponse:
        self._require(request)
        runs, paused = self.get_queryset(request), Client().paused_workflows()
        day, names = LastDay(runs), [*(each.name for each in targets.endpoints()), *paused]
        return self._render(
            request,
            "overview",
            title=_("Overview"),
            page=paginate(request, summarize(runs, day, names), ROWS_A_PAGE),
            cut=day.cut,
            depth=OVERVIEW_DEPTH,
            paused=paused,
            may_pause=Feature.PAUSES.is_active and self._may(request, "pause"),
            records=conf.RECORD,
        )

    def failures_view(self, request: HttpRequest) -> HttpResponse:
        self._require(request)
        runs, reader = self.get_queryset(request), Reader(request)
        groups = group_failures(runs)
        page = paginate(request, list(groups.items()), ROWS_A_PAGE)
        examples = (
            runs.only("run_id", "created_at")
            .annotate(error_start=whole_if_sealed("error", Left("error", COMPARED_LENGTH + 1)))
            .in_bulk([pk for _cause, pks in page for pk in (pks[0], pks[-1])])
        )
        resumable = set(Resume.candidates(runs.filter(pk__in=examples)).values_list("pk", flat=True))
        kinds = [kind for kind in (Resume, Restart, Discard) if self._may(request, kind.name)]
        rows = [
            {
                "cause": cause,
                "step": isolated(cause.step),
                "count": len(pks),
                "newest": newest,
                "error": visible(reader.text(newest.error_start)),
                "times": [moment(run.created_at) for run in (newest, oldest)],
                "actions": [
                    (kind.name, kind.title) for kind in kinds if kind is not Resume or pks[0] in resumable
                ],
            }
            for cause, pks in page
            # Pruning may have deleted one of the two just now.
            if (newest := examples.get(pks[0])) and (oldest := examples.get(pks[-1]))
        ]
        return self._render(
            request,
            "failures",
            title=_("Failures"),
            page=page,
            rows=rows,
            is_cut=sum(map(len, groups.values())) == FAILURES_DEPTH,
            depth=FAILURES_DEPTH,
            may_act=bool(kinds),
            records=conf.RECORD,
        )
