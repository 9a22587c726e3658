"""Apart from the workflows, which the last release must be able to import too."""

from workflow_app import job

from . import measuring


@job
def nothing(count):
    return measuring.note_task(count)
