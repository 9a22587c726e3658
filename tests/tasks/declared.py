import asyncio
import os
import signal

from asgiref.sync import sync_to_async
from django.utils import translation

from tests.workers.desk import visit
from workflow_app import NonRetryableError
from workflow_app.tasks.api import task

calls = []


@task
def echo(*args, **kwargs):
    calls.append(args)
    return (args, kwargs)


@task
def language():
    return translation.get_language()


@task(priority=5)
async def double(number):
    return await sync_to_async(lambda: 2 * number)()


@task(takes_context=True)
def flaky(context, failures):
    stored = context.task_result.task.get_result(context.task_result.id)
    calls.append((context.attempt, len(context.task_result.errors), stored.status))
    if context.attempt <= failures:
        raise KeyError(f"attempt {context.attempt} \0")
    return context.task_result.id


@task
def misbehave(how):
    calls.append(how)
    if how == "exit":
        raise SystemExit(1)
    if how == "refuse":
        raise NonRetryableError("no")
    return {"object": ValueError(), "nan": float("nan")}[how]


@task(takes_context=True)
def crash(context):
    if context.attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return context.attempt


@task
def kill():
    os.kill(os.getpid(), signal.SIGKILL)


@task
def linger(desk):
    visit(desk, "step", "", 0)


@task
async def hang():
    print("hanging", flush=True)
    try:
        await asyncio.Event().wait()
    finally:
        print("no longer waiting", flush=True)


def plain():
    calls.append("plain")
