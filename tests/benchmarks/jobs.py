"""The job that the group `tasks` compares with a task."""

from workflow_app import job

from . import measuring


@job
def nothing(count):
    return measuring.note_task(count)
