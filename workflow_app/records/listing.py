"""Runs as the commands show them: each one's log with its record, and whether it is overdue."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice

from django.db.models import Exists, Max, OuterRef, Q, QuerySet

from ..client import Client
from ..client.lineage import live_on_engine
from ..client.reasons import Reasons, conditions
from ..client.sending import BATCH_LENGTH
from ..conf import conf
from ..exceptions import RunNotFound
from ..execution.broker import Feature
from ..execution.listings import RunLog
from ..host import clock, targets
from ..host.database import chunks
from ..models import EngineMessage, EngineRun, WorkflowRun
from ..models.records import LIVE_STATES, to_datetime
from ..protocol.names import full_run_id
from ..protocol.reports import RunState
from .redaction import without_credentials
from .refresh import reconcile, refresh

State = EngineMessage.State

# Seconds that a delivery may be late
GRACE = 60.0
# A log holds its run's whole history, so few are read at a time.
PAGE_SIZE = 25


@dataclass(frozen=True)
class Overdue:
    since: datetime
    # As Reasons.holdup gives it
    cause: str
    reason: str

    @property
    def lateness(self) -> timedelta:
        return to_datetime(clock.now()) - self.since


class Watchdog:
    """Looks at runs as they are now. It asks the broker only if it must."""

    def __init__(self, grace: float = GRACE) -> None:
        self._cutoff = clock.now() - grace
        self.reasons = Reasons()
        # A leased message is due when its lease runs out, so a step that is still running is not late.
        states = [State.READY, State.QUEUED, State.LEASED]
        self._late_messages = EngineMessage.objects.filter(state__in=states, due__lt=self._cutoff)

    def overdue(self, runs: QuerySet[WorkflowRun]) -> QuerySet[WorkflowRun]:
        cutoff = to_datetime(self._cutoff)
        children = WorkflowRun.objects.filter(parent=OuterRef("pk"))
        # A run that waits for a child has no due time until the child has ended.
        waiting = WorkflowRun.objects.filter(state=WorkflowRun.State.WAITING, due_at=None)
        unheard = waiting.filter(Exists(children), ~Exists(children.exclude(ended_at__lt=cutoff)))
        is_late = Q(due_at__lt=cutoff) | Q(pk__in=unheard.values("pk"))
        held = live_on_engine().filter(Q(is_paused=True) | Q(awaits_key=True)).values("run_id")
        is_late &= ~Q(run_id__in=held)
        return runs.filter(is_late | Q(run_id__in=self.late_on_engine()), state__in=LIVE_STATES)

    def late_on_engine(self) -> "QuerySet[EngineRun, str]":
        """The ids of the runs with a late message. Records miss an event that no worker has delivered."""
        runs = live_on_engine().filter(id__in=self._late_messages.values("run"), is_plain=False)
        return runs.values_list("run_id", flat=True)

    def examine(self, runs: Iterable[WorkflowRun]) -> dict[str, Overdue]:
        """Those that are overdue, by run id. The runs need not be saved."""
        live = [run for run in runs if run.state in LIVE_STATES]
        messages = self._messages_of(live)
        waiting = [run.pk for run in live if run.pk and run.state == WorkflowRun.State.WAITING]
        ends = self._ends_of_children(waiting)
        found, special = {}, conditions([run.run_id for run in live])
        for run in live:
            message = messages.get(run.run_id)
            if not message and special.get(run.run_id) in ("run_paused", "awaits_key"):
                continue
            due = to_datetime(message.due) if message else run.due_at or ends.get(run.pk)
            if due and due < to_datetime(self._cutoff):
                found[run.run_id] = Overdue(due, *self.reasons.holdup(run, message)[:2])
        return found

    def _messages_of(self, runs: list[WorkflowRun]) -> dict[str, EngineMessage]:
        """Each run's oldest late message."""
        live = live_on_engine().filter(run_id__in=[run.run_id for run in runs])
        run_ids = dict(live.values_list("id", "run_id"))
        late = self._late_messages.filter(run__in=run_ids).order_by("-due")
        return {run_ids[message.run]: message for message in late.defer("details", "errors")}

    def _ends_of_children(self, pks: list[int]) -> dict[int, datetime]:
        """When the last child of each run ended, if all of them have."""
        children = WorkflowRun.objects.filter(parent__in=pks)
        done = children.exclude(parent__in=children.filter(ended_at__isnull=True).values("parent"))
        return dict(done.values_list("parent").annotate(Max("ended_at")))


@dataclass(frozen=True)
class Listed:
    log: RunLog
    record: WorkflowRun
    overdue: Overdue | None


def find_run(run_id: str, grace: float = GRACE) -> Listed:
    """The newest run of that id."""
    for listed in _listed(islice(Client().logs(run_id), 1), Watchdog(grace)):
        return listed
    raise RunNotFound(full_run_id(run_id))


def list_runs(
    *, state: str | None = None, workflow: str | None = None, overdue: bool = False, grace: float = GRACE
) -> Iterator[Listed]:
    """Newest first."""
    watchdog = Watchdog(grace)
    if overdue:
        logs = _suspects(watchdog, workflow)
    else:
        coarse_state = RunState.RUNNING if state in LIVE_STATES else state
        logs = Client().logs(workflow=workflow, state=coarse_state, page_size=PAGE_SIZE)
    for listed in _listed(logs, watchdog):
        if state in (None, listed.record.state) and (listed.overdue or not overdue):
            yield listed


def _listed(logs: Iterator[RunLog], watchdog: Watchdog) -> Iterator[Listed]:
    for page in chunks(logs, PAGE_SIZE):
        records = reconcile(page)
        overdue = watchdog.examine(records)
        for log, record in zip(page, records, strict=True):
            late = None if record.has_ended else overdue.get(record.run_id)
            yield Listed(without_credentials(log), record, late)


def _suspects(watchdog: Watchdog, workflow: str | None) -> Iterator[RunLog]:
    """The logs of the runs that seem overdue. Some may have ended without their records hearing of it."""
    if not conf.RECORD:
        Feature.LOCAL_RUNS.require()
    records = watchdog.overdue(WorkflowRun.objects.order_by("-id"))
    run_ids: list[str] = list(records.values_list("run_id", flat=True)) if conf.RECORD else []
    run_ids += watchdog.late_on_engine().order_by("-id")
    name = targets.workflow_name(targets.resolve(workflow)[0]) if workflow else None
    for batch in chunks(dict.fromkeys(run_ids), BATCH_LENGTH):
        unknown = set(batch)
        for log in Client().logs(batch, page_size=PAGE_SIZE):
            unknown.discard(log.run_id)
            if name in (None, targets.workflow_name(log.url)):
                yield log
        for record in records.filter(run_id__in=unknown):
            refresh(record)
