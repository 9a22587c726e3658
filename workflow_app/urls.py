"""``include("workflow_app.urls")`` mounts the embedded engine's HTTP side."""

from django.urls import path

from .engine.api import hooks

app_name = "workflow_app"

urlpatterns = [
    path("v2/workflows/hooks/<owner>/<run_id>/<event_id>", hooks.webhook, name="webhook"),
]
