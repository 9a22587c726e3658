"""Runs and schedules in the Django admin. Each module holds one page, with its views and its queries."""

from functools import partial

from django.contrib import admin
from django.urls import URLPattern, re_path

from ..models import WorkflowRun, WorkflowSchedule
from .actions import ACTIONS
from .bulk import BulkPages
from .flow import CONTROLS, FlowPages
from .run_list import RunListPages
from .run_page import SingleRunPages
from .schedules import WorkflowScheduleAdmin
from .summaries import SummaryPages

__all__ = ["WorkflowRunAdmin", "WorkflowScheduleAdmin"]


class WorkflowRunAdmin(RunListPages, SingleRunPages, BulkPages, FlowPages, SummaryPages):
    def get_urls(self) -> list[URLPattern]:
        value = r"^(?P<object_id>[0-9]+)/value/(?P<name>payload|result|[0-9]{1,9})/$"
        urls = [
            self._path("overview/", self.overview_view, "overview"),
            self._path("failures/", self.failures_view, "failures"),
            self._path("flow-control/", self.flow_control_view, "flow_control"),
            self._path("bulk/", self.bulk_view, "bulk"),
            self._path(value, self.value_view, "value", re_path),
        ]
        for name in CONTROLS:
            urls.append(self._path(f"flow-control/{name}/", partial(self.control_view, name=name), name))
        for kind in ACTIONS:
            view = partial(self.action_view, kind=kind)
            urls.append(self._path(f"<int:object_id>/{kind.name}/", view, kind.url_name()))
        return urls + super().get_urls()


admin.site.register(WorkflowRun, WorkflowRunAdmin)
admin.site.register(WorkflowSchedule, WorkflowScheduleAdmin)
