"""The words for people: why a live run stands where it does, and how times, limits and schedules read."""

import math
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache, cached_property
from typing import NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db.models import Case, Q, When
from django.utils import timezone
from django.utils.translation import gettext as _

from ..exceptions import BrokerError
from ..execution.broker import broker_class, get_broker
from ..execution.listings import FlowKey, RunLog, Woken
from ..host import clock
from ..models import EngineLine, EngineMessage, RunStep, WorkflowRun
from ..models.engine import served_queues
from ..protocol.commands import Care
from ..protocol.durations import format_duration, spell
from ..protocol.history import CALL, EVENT_WAITS, INVOKE, MAP, SLEEPS, WAIT, WAIT_FOR_WEBHOOK
from ..protocol.reports import RunState, StepState
from ..protocol.schedules import ScheduleStatus, Ticks
from ..protocol.settings import DEFAULT_QUEUE
from .lineage import live_on_engine

Kind, State = EngineMessage.Kind, EngineMessage.State


class Reason(NamedTuple):
    # Of a delivery that is due: no_worker, paused, busy_key, deduplicated, refused or undelivered.
    # Otherwise executing, retrying, delayed, sleeping, waiting, or one of the run's ``conditions``.
    cause: str
    text: str
    # The flow-control key that holds it back
    key: str = ""


class OpenStep(NamedTuple):
    """A step that has no result yet, as a log or a record knows it."""

    name: str
    kind: str
    state: StepState
    event_id: str = ""
    deadline: float | None = None
    failed_attempts: int = 0


class Reasons:
    """For one look at some runs: it asks for the workers and for each key and line at most once."""

    def __init__(self) -> None:
        self._keys: dict[str, FlowKey | None] = {}
        self._line = cache(lambda name: EngineLine.objects.filter(name=name).first())
        self._has_workers = broker_class().is_local

    def of(
        self, run_id: str, record: WorkflowRun | None, log: RunLog | None = None, step: OpenStep | None = None
    ) -> Reason:
        """Without ``step``, it does not name the step that sleeps or waits."""
        if not self._has_workers:
            return self._on_qstash(record, log, step)
        cause, text, key = self._on_engine(run_id, record, step)
        condition = conditions([run_id]).get(run_id)
        if condition == "canceling":
            text = _("It is canceled, and ends once its saga is undone. %s") % text
        elif condition == "timed_out":
            text = _("It has run out of time, and ends once its saga is undone. %s") % text
        elif condition == "run_paused":
            is_finishing = cause == "executing"
            rest = (
                _("A step that had begun is finishing.")
                if is_finishing
                else _("No step starts until it is unpaused.")
            )
            cause, text = condition, _("It is paused. %s") % rest
        elif condition:
            cause, text = condition, _("It waits for the run that has its exclusive key to end.")
        return Reason(cause, text, key)

    def of_record(self, record: WorkflowRun, open_steps: Iterable[RunStep]) -> Reason:
        """The same from the records, with no need to read the run's history."""
        return self.of(record.run_id, record, step=_foremost(_recorded(step, record) for step in open_steps))

    def holdup(self, record: WorkflowRun | None, message: EngineMessage | None = None) -> Reason:
        """Why a delivery that is due has not started."""
        key, queue = record.flow_key if record else "", None
        if message and not message.is_clean_up:
            key, queue = message.flow_key or "", message.settings.queue or DEFAULT_QUEUE
            if line := message.state == State.QUEUED and self._line(message.line):
                key, queue = line.held_by or key, line.queue
        if paused := self._pause(key):
            return Reason("paused", paused, "" if ":" in key else key)
        if self.lacks_worker:
            return Reason("no_worker", _("No worker is alive. Start one with “manage.py workflow_worker”."))
        if self.only_draining:
            text = _("Every worker is shutting down, and takes no new step. Start another with “%s”.")
            return Reason("no_worker", text % "manage.py workflow_worker")
        if queue and queue not in self._served:
            text = _("No worker serves the queue “%(queue)s”. Start one with “--queues %(queue)s”.")
            return Reason("no_worker", text % {"queue": queue})
        if record and record.stall == "deduplicated":
            text = _("The broker deduplicated its step-config request, and the earlier copy has not arrived.")
            return Reason(record.stall, text)
        if record and record.stall == "refused":
            text = _("The broker refused its step-config request, and the earlier copy has not arrived.")
            return Reason(record.stall, text)
        if (known := self._key(key)) and (known.backlog or 0 < known.parallelism <= known.running):
            return Reason("busy_key", busy_key(known), key)
        if self._has_workers:
            return Reason("undelivered", _("Workers are alive, but none has taken it: they may all be busy."))
        text = _(
            "QStash's delivery has not been seen. Check BASE_URL, the signing keys and the web server's log."
        )
        return Reason("undelivered", text)

    @property
    def lacks_worker(self) -> bool:
        return self._has_workers and not self._served

    @property
    def only_draining(self) -> bool:
        """A worker that drains serves no queue."""
        return self._has_workers and self._served == {""}

    def _on_engine(self, run_id: str, record: WorkflowRun | None, step: OpenStep | None) -> Reason:
        run = live_on_engine().filter(run_id=run_id).only("deadline").first()
        if run is None:
            return Reason("executing", _("It has just ended."))
        now = clock.now()
        # One query, since a worker may take a message between two. A lease that has run out is a due message.
        is_leased = Q(state=State.LEASED, due__gt=now)
        messages = EngineMessage.objects.filter(is_leased | Q(due__lte=now) | ~Q(kind__in=Kind.INTERNAL))
        message = (
            messages.filter(run=run.id).order_by(Case(When(is_leased, then=0), default=1), "due").first()
        )
        reason = self._of_message(message, record, step, now)
        due = message.due if message and not (step and step.deadline) else step and step.deadline
        if run.deadline and reason.cause != "executing" and now < run.deadline < (due or math.inf):
            text = _("%(reason)s But its run_timeout ends the run in %(left)s.")
            return reason._replace(text=text % {"reason": reason.text, "left": _time_until(run.deadline)})
        return reason

    def _of_message(
        self, message: EngineMessage | None, record: WorkflowRun | None, step: OpenStep | None, now: float
    ) -> Reason:
        if message is None:
            return _waiting(step, step.deadline if step else None)
        if message.state == State.LEASED and message.due > now:
            if message.kind == Kind.SLOT:
                return Reason("executing", _("A step that has timed out is still running."))
            if message.kind == Kind.CALL:
                return Reason("waiting", _("It waits for the answer to a call."))
            return Reason("executing", _("A worker is executing it."))
        if message.due <= now:
            return self.holdup(record, message)
        if message.retried:
            return _retrying(message.retried, message.due)
        if message.handed_back_at is not None:
            return Reason("no_worker", _("The workers that have tried it lack its code, or a connection."))
        if message.position == 0:
            return _delayed(message.due)
        # The message is a sleep's, which says nothing of a wait beside it.
        return _waiting(step, step.deadline if step and step.state is StepState.WAITING else message.due)

    def _on_qstash(self, record: WorkflowRun | None, log: RunLog | None, step: OpenStep | None) -> Reason:
        due = record.due_at.timestamp() if record and record.due_at else None
        is_due = due is not None and due <= clock.now()
        # A delivery that is only on its way is no cause for alarm, until the run is overdue.
        if record and is_due and (holdup := self.holdup(record)).cause != "undelivered":
            return holdup
        if log and log.failed_attempts:
            return _retrying(len(log.failed_attempts), due)
        if step and step.failed_attempts:
            return _retrying(step.failed_attempts, due)
        if step and step.state in (StepState.SLEEPING, StepState.WAITING):
            return _waiting(step, step.deadline or due)
        if record and due and record.state == RunState.QUEUED:
            return _delayed(due)
        if log and not log.awaits_delivery:
            return _waiting(None, None)
        return Reason("executing", _("QStash is delivering it, or is about to."))

    def _pause(self, key: str) -> str:
        kind, colon, name = key.partition(":")
        if colon:
            text = _("The queue “%s” is paused.") if kind == "queue" else _("The workflow “%s” is paused.")
            return text % name
        known = self._key(key)
        return _("The flow-control key “%s” is paused.") % key if known and known.is_paused else ""

    def _key(self, name: str) -> FlowKey | None:
        if name and name not in self._keys:
            self._keys[name] = None
            with suppress(BrokerError, ImproperlyConfigured):
                self._keys.update((key.key, key) for key in get_broker().flow_keys(name))
        return self._keys.get(name)

    @cached_property
    def _served(self) -> set[str]:
        return served_queues()


def conditions(run_ids: Iterable[str]) -> dict[str, str]:
    """What the records do not show of live runs: canceling, timed_out, run_paused or awaits_key."""
    special = Q(care__gte=Care.STOPPING) | Q(is_paused=True) | Q(awaits_key=True)
    found = {}
    for run in (
        live_on_engine().filter(special, run_id__in=run_ids).only("run_id", "care", "deadline", "is_paused")
    ):
        if run.care >= Care.STOPPING:
            found[run.run_id] = "timed_out" if clock.now() >= (run.deadline or math.inf) else "canceling"
        else:
            found[run.run_id] = "run_paused" if run.is_paused else "awaits_key"
    return found


def is_undoing(run_id: str) -> bool:
    """Whether the run is canceled or has timed out, and stays live until its sagas are undone."""
    return conditions([run_id]).get(run_id) in ("canceling", "timed_out")


def open_step(log: RunLog) -> OpenStep | None:
    return _foremost(
        OpenStep(step.name, step.kind, state, step.event_id, step.deadline)
        for step in log.steps
        if (state := step.pending_state)
    )


def _foremost(steps: Iterable[OpenStep]) -> OpenStep | None:
    """The step to name. A sleep ends by itself, so a step that is open beside it matters more."""
    return min(steps, key=lambda step: (step.state is StepState.SLEEPING, step.deadline or 0), default=None)


def _recorded(step: RunStep, run: WorkflowRun) -> OpenStep:
    due = step.deadline(run) if step.kind in EVENT_WAITS else None
    failures = step.attempts if step.state == StepState.RETRYING else 0
    deadline = due.timestamp() if due else None
    return OpenStep(step.name, step.kind, StepState(step.state), step.subject, deadline, failures)


def _delayed(due: float) -> Reason:
    return Reason("delayed", _("It starts in %s.") % _time_until(due))


def _retrying(attempts: int, due: float | None) -> Reason:
    text = _("Attempt %(number)d failed, and the next is due in %(left)s.")
    if due is None:
        text = _("Attempt %(number)d failed, and another will follow.")
    return Reason("retrying", text % {"number": attempts, "left": _time_until(due or 0)})


def _waiting(step: OpenStep | None, due: float | None) -> Reason:
    if step is None:
        return Reason("waiting", _("It waits for an event, a timer or a child run."))
    # A webhook's event id is its secret, and a call's URL may hold one.
    what = {
        **dict.fromkeys(SLEEPS, _("Step “%(step)s” sleeps")),
        WAIT: _("Step “%(step)s” waits for the event “%(event)s”"),
        WAIT_FOR_WEBHOOK: _("Step “%(step)s” waits for a request to its webhook"),
        CALL: _("Step “%(step)s” waits for the answer to its call"),
        MAP: _("Step “%(step)s” waits for its child runs"),
        INVOKE: _("Step “%(step)s” waits for its child run"),
    }.get(step.kind, _("Step “%(step)s” waits")) % {"step": step.name, "event": step.event_id}
    sleeps = step.state is StepState.SLEEPING
    if due:
        until = _("%(what)s for another %(left)s") if sleeps else _("%(what)s, for up to %(left)s more")
        what = until % {"what": what, "left": _time_until(due)}
    return Reason("sleeping" if sleeps else "waiting", f"{what}.")


def _time_until(due: float) -> str:
    return length(timedelta(seconds=due - clock.now()))


def length(duration: timedelta) -> str:
    return spell(duration.total_seconds())


def distance(moment: datetime) -> str:
    seconds = moment.timestamp() - clock.now()
    text = length(timedelta(seconds=max(round(abs(seconds)), 1)))
    return _("in %s") % text if seconds > 0 else _("%s ago") % text


def local_time(moment: datetime) -> datetime:
    """Without ``USE_TZ``, it is local already."""
    return timezone.localtime(moment) if timezone.is_aware(moment) else moment


def limits(parallelism: int, rate: int, period: int) -> str:
    at_once = _("%(count)d at once") % {"count": parallelism}
    starts = _("%(count)d per %(period)s") % {"count": rate, "period": format_duration(period)}
    return ", ".join(text for text, limit in ((at_once, parallelism), (starts, rate)) if limit)


def busy_key(key: FlowKey) -> str:
    return _(
        "The flow-control key “%(key)s” is busy: it allows %(limits)s, "
        "with %(running)d running and %(backlog)d held back."
    ) % {**vars(key), "limits": limits(key.parallelism, key.rate, key.period)}


def not_woken(woken: Woken) -> str:
    causes = "; ".join(f"{run_id} ({error})" for run_id, error in woken.errors.items())
    return _("The broker could not wake %s.") % causes


def schedule_rule(schedule: ScheduleStatus) -> str:
    if schedule.every:
        return _("Every %s") % length(timedelta(seconds=schedule.every))
    return Ticks(schedule.cron, None, schedule.timezone).in_words()


def pending_schedules() -> str:
    """What comes before the names of schedules whose change is not in force."""
    if broker_class().is_local:
        return _("Not in force until a worker starts with this code:")
    return _("Changed in the code, but not at QStash until “manage.py workflow_schedules --sync”:")
