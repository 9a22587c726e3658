import asyncio

import pytest

from workflow_app.tasks.api import task

seen = []


@pytest.fixture(autouse=True)
def _backends(settings):
    seen.clear()
    backend = "workflow_app.tasks.WorkflowBackend"
    settings.TASKS = {"default": {"BACKEND": backend, "OPTIONS": {"retries": 0}}}


@task
async def note_loop():
    seen.append(asyncio.get_running_loop())


def test_async_tasks_share_the_loop_of_async_steps(site):
    site.run(site.serve(lambda context: context.run("note", note_loop.func), "flow"))
    for _ in range(2):
        site.finish(note_loop.enqueue().id)

    assert seen == [seen[0]] * 3
