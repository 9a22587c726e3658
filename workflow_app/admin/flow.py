"""The page on what decides when work starts: keys, queues, pauses and workers."""

from typing import Any, NamedTuple

from django import forms
from django.contrib import messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.db.models import Count
from django.http import Http404, HttpRequest, HttpResponse
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..client import Client, reasons
from ..execution.broker import Feature
from ..execution.listings import FlowKey
from ..host import clock
from ..models import EngineMessage, WorkflowRun
from ..models.engine import live_workers
from ..protocol.durations import format_duration
from ..protocol.settings import check_period
from ..protocol.values import storable
from .once import Done
from .pages import FAULTS, RunPages, cleaned, latest_changes, paginate

KEYS_A_PAGE = 50
SUBJECTS = {"key": _("the key “%s”"), "queue": _("the queue “%s”"), "workflow": _("the workflow “%s”")}


class Control(NamedTuple):
    """What an operator can do to a flow-control key, a queue or a workflow."""

    # The first word of its permission, as in pause_workflowrun
    permission: str
    title: Any
    question: Any
    consequence: Any


CONTROLS = {
    "pause": Control(
        "pause",
        _("Pause"),
        _("Pause %s?"),
        _("Nothing new starts there until it is unpaused. Running steps finish, and nothing is lost."),
    ),
    "unpause": Control(
        "pause",
        _("Unpause"),
        _("Unpause %s?"),
        _("What has been held back starts, as fast as the limits and the workers allow."),
    ),
    "limit": Control(
        "limit",
        _("Set limit"),
        _("Set a limit on %s?"),
        _("It overrides the code's limit until it is reset. A limit that you leave empty stays as it is."),
    ),
    "reset": Control(
        "limit", _("Reset limit"), _("Reset the limits of %s?"), _("The limits in the code apply again.")
    ),
}


class LimitForm(forms.Form):
    parallelism = forms.IntegerField(label=_("At once"), required=False, min_value=1)
    rate = forms.IntegerField(label=_("Starts in a period"), required=False, min_value=1)
    period = forms.CharField(label=_("Period"), required=False, help_text=_("Such as 1s, 10m or 1h."))

    def __init__(self, data: Any, name: str) -> None:
        super().__init__(data)
        self._current = key = next((key for key in Client().flow_keys(name) if key.key == name), None)
        # The limits in force are placeholders, so that only what the operator types is overridden.
        if key:
            now = {"parallelism": key.parallelism, "rate": key.rate, "period": format_duration(key.period)}
            for field, limit in now.items():
                self.fields[field].widget.attrs["placeholder"] = limit or gettext("no limit")

    def clean_period(self) -> Any:
        """A new rate without a period keeps the key's period."""
        current = (self._current and self._current.period) or 1
        return self.cleaned_data["period"] or (current if self.cleaned_data.get("rate") else None)


class FlowPages(RunPages):
    def flow_control_view(self, request: HttpRequest) -> HttpResponse:
        self._require(request)
        client, term, error = Client(), request.GET.get("q", "").strip(), ""
        keys: list[FlowKey] = []
        try:
            keys = client.flow_keys(storable(term))
        except FAULTS as fault:
            error = str(fault)
        keys.sort(key=lambda key: (-key.backlog, not key.is_paused, key.key))
        page = paginate(request, keys, KEYS_A_PAGE)
        return self._render(
            request,
            "flow_control",
            title=_("Flow control"),
            page=page,
            keys=[(key, format_duration(key.period)) for key in page],
            term=term,
            error=error,
            queues=[(queue, reasons.length(queue.age)) for queue in client.queues()],
            paused_workflows=client.paused_workflows(),
            workers=_workers() if Feature.WORKERS.is_active else None,
            may_pause=self._may(request, "pause"),
            may_limit=self._may(request, "limit"),
            changes=latest_changes(WorkflowRun, object_id=None),
        )

    def control_view(self, request: HttpRequest, name: str) -> HttpResponse:
        control = CONTROLS[name]
        self._require(request, control.permission)
        named = {kind: storable(request.GET[kind]) for kind in SUBJECTS if request.GET.get(kind)}
        takes_any = control.permission == "pause" and Feature.PAUSES.is_active
        if len(named) != 1 or not (takes_any or "key" in named):
            raise Http404(gettext("Choose a key, a queue or a workflow on the page “Flow control”."))
        [(kind, target)] = named.items()

        def act(form: forms.Form) -> Done:
            message = _apply(name, kind, target, cleaned(form))
            user: Any = request.user
            # The entry has no object's id, since a key, a queue or a workflow has no row.
            LogEntry.objects.create(
                user_id=user.pk,
                content_type=get_content_type_for_model(WorkflowRun),
                object_repr=message[:200],
                action_flag=CHANGE,
                change_message=message,
            )
            return Done(message, then=back_url)

        def make_form(data: Any, _state: str) -> forms.Form:
            return LimitForm(data, target) if name == "limit" else forms.Form(data)

        title, back_url = control.question % (SUBJECTS[kind] % target), self._url("flow_control")
        try:
            return self._confirmation(request, make_form, act, title=title, action=control, back_url=back_url)
        except FAULTS as error:
            return self._redirect(request, error, messages.ERROR, "flow_control")


def _apply(control: str, kind: str, target: str, fields: dict[str, Any]) -> str:
    """Returns the message for the operator and for the admin's log."""
    subject = SUBJECTS[kind] % target
    if control == "pause":
        Client().pause(**{kind: target})
        return _("Paused %s.") % subject
    if control == "unpause":
        Client().unpause(**{kind: target})
        return _("Unpaused %s.") % subject
    if control == "reset":
        Client().reset_limit(target)
        return _("Reset the limits of %s.") % subject
    Client().set_limit(target, **fields)
    period = check_period(fields["period"] or 1)
    limits = reasons.limits(fields["parallelism"] or 0, fields["rate"] or 0, period)
    return _("Limited %(subject)s to %(limits)s.") % {"subject": subject, "limits": limits}


def _workers() -> list[dict[str, Any]]:
    leased = EngineMessage.objects.filter(state=EngineMessage.State.LEASED, due__gt=clock.now())
    leases = list(leased.values_list("lease").annotate(Count("id")))
    return [
        {
            "worker": worker,
            "queues": [queue for queue in worker.queues.split(",") if queue],
            "busy": sum(count for lease, count in leases if lease.startswith(worker.id)),
        }
        for worker in live_workers().order_by("host", "pid")
    ]
