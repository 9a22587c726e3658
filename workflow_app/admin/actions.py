"""What an operator can do to a run. Each action goes to the broker, and the records follow."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from django import forms
from django.contrib import messages
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..client import Client, lineage
from ..client.reasons import conditions, is_undoing, not_woken
from ..engine.runs.successors import RerunPoints, can_take_cancel_back
from ..exceptions import BrokerError
from ..execution.broker import Feature, broker_class, get_broker
from ..host import clock
from ..models import EngineRun, RunStep, WorkflowRun
from ..models.records import LIVE_STATES, to_datetime
from ..protocol import values
from ..protocol.commands import Care
from ..protocol.headers import read_count
from ..protocol.history import MAP, WAIT, History
from ..protocol.results import PARTLY_UNDONE, UNDONE
from ..records.pruning import is_same
from ..records.refresh import note_answer, refresh
from .once import Done, Stale
from .pages import FAULTS, Runs, engine_row, isolated

# With more steps than this, a name is typed rather than chosen.
MAX_CHOICES = 200
# Descendants that the confirmation of a cancel lists
MAX_NAMED = 10


class Action(ABC):
    # Also names its permission, as in cancel_workflowrun
    name: str
    title: Any
    consequence: Any
    # The other runs that it has canceled
    canceled: Sequence[WorkflowRun] = ()

    def __init__(self, run: WorkflowRun) -> None:
        self.run = run
        # The state that its form was made for
        self.seen = ""

    @property
    def state(self) -> str:
        """What its form depends on."""
        return ""

    @classmethod
    def url_name(cls) -> str:
        return cls.name

    @classmethod
    def candidates(cls, runs: Runs) -> Runs:
        """The runs that a bulk action selects. ``is_possible`` checks each again in its turn."""
        return runs

    def is_possible(self) -> bool:
        return True

    def form(self, data: Any = None) -> forms.Form:
        return forms.Form(data)

    @abstractmethod
    def perform(self, fields: dict[str, Any]) -> Done: ...

    @cached_property
    def row(self) -> EngineRun | None:
        return engine_row(self.run)

    @property
    def owes_undos(self) -> bool:
        return self.run.state == WorkflowRun.State.FAILED and bool(self.row and self.row.owes_undos)

    def _asking_for_force(self, form: forms.Form) -> forms.Form:
        if self.owes_undos:
            hint = _("It has failed in a saga. To execute the undos instead, resume or cancel it.")
            form.fields["force"] = forms.BooleanField(label=_("Leave its undos undone"), help_text=hint)
        return form

    def _is_newest(self) -> bool:
        """The broker is given only an id, and takes the newest run that has it."""
        newer = WorkflowRun.objects.filter(run_id=self.run.run_id, created_at__gt=self.run.created_at)
        return not newer.exists()


class Family:
    """The other live runs that a cancel concerns."""

    def __init__(self, run: WorkflowRun) -> None:
        live = WorkflowRun.objects.filter(state__in=LIVE_STATES).only("run_id", "workflow", "state")
        descendants = lineage.live_descendants([run.run_id])
        self.count, self.unnamed = len(descendants), len(descendants[MAX_NAMED:])
        self.named = live.filter(run_id__in=descendants[:MAX_NAMED]).order_by("id")
        # On QStash a map is a group, whose children go on.
        maps = RunStep.objects.filter(run=run, kind=MAP, ended_at__isnull=True)
        self.cancels_map_children = Feature.LARGE_MAPS.is_active and maps.exists()
        # The run that waits for this one is its parent, or the run that has resumed its parent.
        first_message = WorkflowRun.objects.filter(pk=run.parent_id or 0).values("first_message_id")
        is_parent = Q(pk=run.parent_id) | Q(origin=run.parent_id, first_message_id__in=first_message)
        self.parent = live.filter(is_parent).first() if run.parent_id else None

    @property
    def when_parent_wakes(self) -> object:
        steps = list(RunStep.objects.filter(run=self.parent, ended_at=None).only("kind", "in_race")[:2])
        if any(step.in_race for step in steps):
            return _("The parent wakes as soon as this run has ended, which decides its race.")
        if any(step.kind == MAP for step in steps):
            return _("The parent wakes once the other children of its map have ended too.")
        if len(steps) > 1:
            return _("The parent wakes once the other steps of its group have ended too.")
        return _("The parent wakes as soon as this run has ended.")


class ChildrenForm(forms.Form):
    children = forms.BooleanField(label=_("Cancel the live runs below it too"), required=False)


class Cancel(Action):
    name, title = "cancel", _("Cancel run")
    consequence = _(
        "No further step will start. A step that is running is not interrupted, and on_failure is not "
        "called. On the embedded engine a saga is undone, and a run that has none to undo can be resumed."
    )

    @classmethod
    def candidates(cls, runs: Runs) -> Runs:
        return runs.filter(state__in=LIVE_STATES)

    @cached_property
    def family(self) -> Family:
        return Family(self.run)

    def is_possible(self) -> bool:
        may_end = not self.run.has_ended or self.owes_undos
        return may_end and self._is_newest() and not is_undoing(self.run.run_id)

    def form(self, data: Any = None) -> forms.Form:
        # A ticked box counts even if the children that the page showed have ended since.
        return ChildrenForm(data) if self.family.count or "children" in (data or ()) else forms.Form(data)

    def perform(self, fields: dict[str, Any]) -> Done:
        below = lineage.live_descendants([self.run.run_id])
        if not Client().cancel(self.run.run_id):
            refresh(self.run)
            return Done(gettext("The run had ended already, so nothing was canceled."), messages.WARNING)
        message, level = gettext("Canceled the run."), messages.SUCCESS
        if fields.get("children"):
            if problem := cancel_children([self.run.run_id]):
                message, level = f"{message} {problem}", messages.WARNING
            else:
                message = gettext("Canceled the run, and the live runs below it.")
        self.canceled = canceled_among(below)
        run_id = lineage.successors([self.run.run_id]).get(self.run.run_id, "")
        if is_undoing(run_id or self.run.run_id):
            message += " " + gettext("It ends once its saga is undone.")
        return Done(message, level, run_id)


class Pause(Action):
    name, title, done_message = "pause", _("Pause"), _("Paused the run.")
    consequence = _("No further step of the run, or of its map's children, starts. A running step finishes.")
    # The run's conditions in which it applies
    applies_in: tuple[str | None, ...] = (None, "awaits_key")

    @classmethod
    def url_name(cls) -> str:
        """The page of flow control has the plain names."""
        return f"{cls.name}_run"

    def is_possible(self) -> bool:
        run_id, is_live = self.run.run_id, Feature.RUN_PAUSES.is_active and not self.run.has_ended
        return is_live and conditions([run_id]).get(run_id) in self.applies_in and self._is_newest()

    def perform(self, fields: dict[str, Any]) -> Done:
        getattr(Client(), self.name)(run_id=self.run.run_id)
        return Done(str(self.done_message))


class Unpause(Pause):
    name, title, done_message = "unpause", _("Unpause"), _("Unpaused the run.")
    consequence = _("The run, and its map's children, go on from where they stand.")
    applies_in = ("run_paused",)


def canceled_among(run_ids: list[str]) -> list[WorkflowRun]:
    """The newest records of those that are canceled, or are executing their undos."""
    undoing = {run_id for run_id, condition in conditions(run_ids).items() if condition == "canceling"}
    newest = lineage.newest_states(run_ids).values()
    return [run for run in newest if run.state == WorkflowRun.State.CANCELED or run.run_id in undoing]


def cancel_children(run_ids: list[str]) -> str:
    """A failure is returned as a sentence, since the parents have been canceled all the same."""
    try:
        Client().cancel(*run_ids, children=True)
    except FAULTS as error:
        return gettext("Some children may still be live. %s") % error
    return ""


class FailedRunAction(Action):
    """Applies to a failed run that nobody has retried or discarded."""

    @classmethod
    def candidates(cls, runs: Runs) -> Runs:
        successors = WorkflowRun.objects.filter(origin=OuterRef("pk"))
        return runs.filter(~Exists(successors), state=WorkflowRun.State.FAILED, is_discarded=False)

    def is_possible(self) -> bool:
        own = WorkflowRun.objects.filter(pk=self.run.pk)
        return self.run.state == WorkflowRun.State.FAILED and self.candidates(own).exists()


class Retry(FailedRunAction):
    # Takes the new run's id
    done_message: Any

    def is_possible(self) -> bool:
        return super().is_possible() and self._is_newest()

    def perform(self, fields: dict[str, Any]) -> Done:
        # The records may have missed a newer run of the id, which the client would retry if it failed.
        for failed in Client().failed(self.run.run_id):
            if self.run.created_ms and (failed.address.created_ms or 0) > self.run.created_ms:
                raise BrokerError(gettext("This run is not retried, since a newer run has its id."))
        run_id = getattr(Client(), self.name)(self.run.run_id, **fields)
        return Done(self.done_message % run_id, then=run_id)


class Resume(Retry):
    name, title, done_message = "resume", _("Resume"), _("Resumed as %s.")
    consequence = _("A new run goes on from where this one stopped. Steps that succeeded do not run again.")

    @classmethod
    def candidates(cls, runs: Runs) -> Runs:
        if not broker_class().is_local:
            return (
                super().candidates(runs).exclude(Q(error__endswith=UNDONE) | Q(error__endswith=PARTLY_UNDONE))
            )
        rows = EngineRun.objects.filter(run_id=OuterRef("run_id"), created_ms=OuterRef("created_ms"))
        return super().candidates(runs).exclude(Exists(rows.filter(care=Care.UNDONE)))

    def is_possible(self) -> bool:
        if self.run.state == WorkflowRun.State.CANCELED:
            return bool(self.row and can_take_cancel_back(self.row)) and self._is_newest()
        return super().is_possible()


class Restart(Retry):
    name, title, done_message = "restart", _("Restart"), _("Restarted as %s.")
    consequence = _("A new run starts with the same payload. Every step runs again, with its side effects.")

    def form(self, data: Any = None) -> forms.Form:
        return self._asking_for_force(forms.Form(data))


class Discard(FailedRunAction):
    """Possible even if a newer run has the id, since nothing else takes a run off the page of failures."""

    name, title = "discard", _("Discard")
    consequence = _("The run is given up. It stays in the list, and can no longer be resumed or restarted.")

    def form(self, data: Any = None) -> forms.Form:
        return self._asking_for_force(forms.Form(data))

    def perform(self, fields: dict[str, Any]) -> Done:
        # The client's discard would take the newest failed run of the id, so this run's entry is looked up.
        # If the broker has none, the run was discarded elsewhere, and only its record is behind.
        failed = Client().failed(self.run.run_id)
        if dlq_ids := [each.dlq_id for each in failed if is_same(each, self.run)]:
            get_broker().discard(dlq_ids, **fields)
        WorkflowRun.objects.filter(pk=self.run.pk).update(is_discarded=True)
        return Done(gettext("Discarded the run."))


class RerunForm(forms.Form):
    def __init__(self, data: Any, names: list[str]) -> None:
        super().__init__(data)
        label, hint = _("From the step"), _("For a member of a group, the whole group runs again.")
        if not names:
            hint = _(
                "No step will do. Its name must occur once, and no result before it may have been undone."
            )
        choices = [(name, isolated(name)) for name in ["", *names]]
        self.fields["step"] = (
            forms.CharField(label=label, help_text=hint, strip=False)
            if len(names) > MAX_CHOICES
            else forms.ChoiceField(label=label, help_text=hint, choices=choices)
        )


class Rerun(Action):
    name, title = "rerun", _("Rerun from a step")
    consequence = _(
        "A new run starts with the results from before that step. The step and all after it run again, "
        "with their side effects and with new idempotency keys."
    )

    @property
    def state(self) -> str:
        return str(WorkflowRun.objects.filter(origin=self.run).count())

    def is_possible(self) -> bool:
        run_id = self.run.run_id
        is_last_part = self.row and self._is_newest() and not lineage.successors([run_id])
        return bool(self.run.has_ended and self.run.step_count and is_last_part)

    def form(self, data: Any = None) -> forms.Form:
        return self._asking_for_force(RerunForm(data, RerunPoints(self.row).names if self.row else []))

    def perform(self, fields: dict[str, Any]) -> Done:
        if self.seen != self.state:
            raise Stale(gettext("Another run was just made from this one. Look at that first."))
        run_id = Client().rerun(self.run.run_id, from_step=fields["step"], force=fields.get("force", False))
        message = gettext("Rerun from the step “%(step)s” as %(id)s.")
        return Done(message % {"step": isolated(fields["step"]), "id": run_id}, then=run_id)


class EventForm(forms.Form):
    event = forms.ChoiceField(
        label=_("Event"), error_messages={"invalid_choice": _("The run now waits for another event.")}
    )
    data_text = forms.CharField(
        label=_("Data"),
        required=False,
        widget=forms.Textarea({"rows": 6, "spellcheck": "false"}),
        help_text=_('JSON, such as {"approved": true}. Leave it empty to send none.'),
    )

    def __init__(self, data: Any, waits: list[RunStep]) -> None:
        super().__init__(data)
        field: Any = self.fields["event"]
        text = gettext("%(event)s, for %(step)s")
        first = {wait.subject: wait for wait in reversed(waits)}
        field.choices = [
            (event, text % {"event": isolated(event), "step": _name(wait)})
            for event, wait in sorted(first.items(), key=lambda item: item[1].number)
        ]

    def clean_data_text(self) -> Any:
        text = self.cleaned_data["data_text"].removeprefix("\ufeff")
        try:
            return values.loads(text) if text else None
        except ValueError as error:
            message = gettext("This is not valid JSON: %s. Text needs double quotes.") % error
            raise forms.ValidationError(message) from None


class Notify(Action):
    """Sends an event to the very wait that the operator saw, and never to a later one."""

    name, title = "notify", _("Send event")
    consequence = _("The run stops waiting, and goes on with this data. No other run gets the event.")

    @property
    def state(self) -> str:
        """The first and the last open wait. Only the members of one group wait together."""
        numbers = list(self._waits.filter(state=RunStep.State.WAITING).values_list("number", flat=True))
        return f"{numbers[0]}-{numbers[-1]}" if numbers else ""

    def is_possible(self) -> bool:
        return bool(self.state) and self._is_newest() and not is_undoing(self.run.run_id)

    def form(self, data: Any = None) -> forms.Form:
        return EventForm(data, self._seen_waits)

    def perform(self, fields: dict[str, Any]) -> Done:
        # The messages leave the event's data out, since they go to the admin's log, which others may read.
        run, wait = self.run, next(each for each in self._seen_waits if each.subject == fields["event"])
        words = {"event": isolated(wait.subject), "step": _name(wait)}
        if self._is_open(wait):
            # Two operators at once both get this far, so the key lets only one of their events through.
            key = f"admin:{run.pk}:{wait.number}" if Feature.EVENT_KEYS.is_active else None
            woken = Client().notify(wait.subject, fields["data_text"], run_id=run.run_id, idempotency_key=key)
            if woken:
                note_answer(run, wait.number)
            if woken is not None and woken.errors:
                raise BrokerError(not_woken(woken))
            if woken:
                return Done(gettext("Sent the event “%(event)s” to %(step)s.") % words)
            if woken is None or woken.outcome not in ("duplicate", "ended"):
                refresh(run)
                message = gettext(
                    "The run was no longer waiting for “%(event)s”. The event is kept for its next wait."
                )
                return Done(message % words, messages.WARNING)
        refresh(run)
        raise Stale(gettext("The wait of %(step)s was over already, so nothing was sent.") % words)

    @property
    def _waits(self) -> QuerySet[RunStep]:
        return RunStep.objects.filter(run=self.run, kind=WAIT).exclude(subject="").defer("output_json")

    @property
    def _seen_waits(self) -> list[RunStep]:
        """Those that are still open come first."""
        first, _dash, last = self.seen.partition("-")
        waits = list(self._waits.filter(number__range=(read_count(first) or 0, read_count(last) or 0)))
        return sorted(waits, key=lambda wait: wait.state != RunStep.State.WAITING)

    def _is_open(self, wait: RunStep) -> bool:
        deadline = wait.deadline(self.run)
        if wait.state != RunStep.State.WAITING or (deadline and deadline <= to_datetime(clock.now())):
            return False
        # The records hear of an answer only with the next delivery, so the broker is asked too.
        return not History(get_broker().history(self.run.run_id) or ()).result(wait.number)


def _name(step: RunStep) -> str:
    return gettext("step %(number)d, “%(name)s”") % {"number": step.number, "name": isolated(step.name)}


class Refresh(Action):
    name, title = "refresh", _("Refresh from broker")
    consequence = _("The record is corrected to what the broker knows. The run itself does not change.")

    def perform(self, fields: dict[str, Any]) -> Done:
        if refresh(self.run):
            return Done(gettext("Refreshed the record from the broker."))
        return Done(gettext("The broker has no log of this run."), messages.WARNING)


ACTIONS: list[type[Action]] = [Resume, Restart, Rerun, Discard, Notify, Unpause, Pause, Cancel, Refresh]
