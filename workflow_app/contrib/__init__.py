"""OpenTelemetry, Sentry and Prometheus. Each module needs the extra of its name, and is imported on use."""

from ..execution.context import WorkflowContext
from ..host.targets import workflow_name


def step_attributes(context: WorkflowContext, name: str) -> dict[str, str | int]:
    """The attributes of an attempt's span."""
    return {
        "workflow.name": workflow_name(context.url),
        "workflow.run_id": context.workflow_run_id,
        "workflow.step": name,
        "workflow.attempt": context.retried + 1,
    }
