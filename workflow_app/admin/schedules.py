"""The admin's list of schedules, and its buttons."""

from typing import Any

from django.contrib import messages
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.http import urlencode
from django.utils.translation import gettext_lazy as _

from ..client import lineage, reasons, schedules
from ..client.reasons import Reasons
from ..models import WorkflowRun, WorkflowSchedule
from ..protocol.values import storable
from .once import Done, ticket_of
from .pages import FAULTS, Pages, latest_changes, paginate

# The permission that each button needs
_PERMISSIONS = {"pause": "pause", "unpause": "pause", "run": "run"}


class WorkflowScheduleAdmin(Pages):
    _model_name = "workflowschedule"
    list_per_page = 50

    def get_urls(self) -> list[URLPattern]:
        return [
            self._path("", self.changelist_view, "changelist"),
            # Where the admin's recent actions lead
            self._path("<str:name>/change/", self._find_view, "change"),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self._require(request)
        if request.method == "POST":
            return self._act(request, request.POST.get("action", ""), request.POST.get("name", ""))
        term = request.GET.get("q", "").strip()
        page = paginate(request, schedules.names(storable(term)), self.list_per_page)
        listed = schedules.statuses(list(page))
        runs = self._last_runs(request, [each.last_run_id for each in listed if each.last_run_id])
        rows = [
            {
                "schedule": each,
                "rule": reasons.schedule_rule(each),
                "next": each.next_at and reasons.distance(each.next_at),
                "last": each.last_at and reasons.distance(each.last_at),
                "run": runs.get(each.last_run_id or ""),
            }
            for each in listed
        ]
        context = {
            "title": _("Schedules"),
            "term": term,
            "page": page,
            "rows": rows,
            "pending": [each.name for each in listed if each.pending],
            "pending_text": reasons.pending_schedules(),
            "reasons": Reasons(),
            "may_pause": self._may(request, "pause"),
            "may_run": self._may(request, "run"),
            "changes": latest_changes(WorkflowSchedule),
            **(extra_context or {}),
        }
        return self._render(request, "list", **context)

    def _find_view(self, request: HttpRequest, name: str) -> HttpResponse:
        return HttpResponseRedirect(self._url("changelist") + "?" + urlencode({"q": unquote(name)}))

    def _act(self, request: HttpRequest, action: str, name: str) -> HttpResponse:
        if action not in _PERMISSIONS or not self._may(request, _PERMISSIONS[action]):
            raise PermissionDenied

        def act() -> Done:
            if action == "run":
                run_id = schedules.run_now(name)
                message = _("Started run %(id)s of “%(name)s”.") % {"id": run_id, "name": name}
            else:
                schedules.pause(name, is_paused=action == "pause")
                message = (_("Paused “%s”.") if action == "pause" else _("Unpaused “%s”.")) % name
            self.log_change(request, WorkflowSchedule(name), message)
            return Done(message, then=request.get_full_path())

        try:
            return self._act_once(request, f"{ticket_of(request)} {action} {name}", act)
        except FAULTS as error:
            self.message_user(request, str(error), messages.ERROR)
            return HttpResponseRedirect(request.get_full_path())

    def _last_runs(self, request: HttpRequest, run_ids: list[str]) -> dict[str, WorkflowRun]:
        """The records under which these runs have last gone on, for a user who may see runs."""
        site = self.admin_site
        if not (
            site.is_registered(WorkflowRun) and site.get_model_admin(WorkflowRun).has_view_permission(request)
        ):
            return {}
        newest = {run_id: run_id for run_id in run_ids} | lineage.successors(run_ids)
        found = lineage.newest_states(newest.values())
        return {run_id: found[each] for run_id, each in newest.items() if each in found}
