"""Runs in the Django admin. For another site: ``site.register(WorkflowRun, WorkflowRunAdmin)``."""

from django.contrib import admin

from ..models import WorkflowRun
from .runs import WorkflowRunAdmin

__all__ = ["WorkflowRunAdmin"]

admin.site.register(WorkflowRun, WorkflowRunAdmin)
