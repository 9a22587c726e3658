from django.apps import AppConfig
from django.core import checks
from django.utils.translation import gettext_lazy as _


class WorkflowAppConfig(AppConfig):
    name = "workflow_app"
    verbose_name = _("Workflows")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from .checks import check_app, check_deployment
        from .execution import listeners
        from .records.writer import write, write_queued

        listeners.reported.connect(write)
        listeners.queued.connect(write_queued)
        checks.register(check_app, "workflow_app")
        checks.register(check_deployment, "workflow_app", deploy=True)
