import asyncio
import threading

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.contrib.auth.models import Group
from django.db import connections

from workflow_app import steps

from .helpers import one_step


def test_steps_share_one_event_loop(site):
    loops = []

    async def fetch(value="fetched"):
        await asyncio.sleep(0)
        loops.append(asyncio.get_running_loop())
        return value

    @site.serve
    def flow(context):
        return [context.run("one", fetch), *context.parallel(steps.Run("two", lambda: fetch(2)))]

    assert site.run(flow).result == site.run(flow).result == ["fetched", 2]
    assert len(set(loops)) == 1


def test_the_async_orm_uses_the_steps_connection(site):
    Group.objects.create(name="before")

    async def work():
        await Group.objects.acreate(name="inside")
        return [group.name async for group in Group.objects.order_by("name")]

    assert site.run(one_step(site, work)).result == ["before", "inside"]


@pytest.mark.parametrize("error", [OSError, SystemExit, asyncio.CancelledError])
def test_what_it_raises_is_retried_and_spares_the_loop(site, error):
    errors = [error()]

    async def work():
        if errors:
            raise errors.pop()
        return "done"

    assert site.run(one_step(site, work)).result == "done"


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt])
def test_an_exit_in_a_child_task_reaches_only_who_awaits_it(site, error):
    async def give_up():
        raise error

    async def work():
        [raised] = await asyncio.gather(give_up(), return_exceptions=True)
        return type(raised).__name__

    assert site.run(one_step(site, work)).result == error.__name__


def test_a_helper_task_makes_blocking_calls_after_its_step_and_keeps_no_connection(site):
    helpers, go_on = [], asyncio.Event()

    def connect():
        connections["default"].ensure_connection()
        return connections["default"]

    async def helper():
        await go_on.wait()
        wrapper = await sync_to_async(connect)()
        # A database in memory is never closed.
        return wrapper.connection is None or wrapper.is_in_memory_db()

    async def launch():
        helpers.append(asyncio.create_task(helper()))

    async def collect():
        go_on.set()
        return await helpers[0]

    @site.serve
    def flow(context):
        context.run("launch", launch)
        return context.run("collect", collect, retries=0)

    assert site.run(flow).result is True


def test_a_helper_task_of_nested_async_code_uses_the_steps_thread(site):
    go_on = asyncio.Event()

    async def helper():
        await go_on.wait()
        return await sync_to_async(threading.get_ident)()

    async def launch():
        return asyncio.create_task(helper())

    async def work():
        task = await sync_to_async(lambda: async_to_sync(launch)())()
        go_on.set()
        return await task == await sync_to_async(threading.get_ident)()

    assert site.run(one_step(site, work)).result is True


def test_it_cannot_be_atomic(site):
    assert "cannot be atomic=True" in site.run(one_step(site, lambda: asyncio.sleep(0), atomic=True)).error


def test_a_missing_await_is_refused(site):
    async def work():
        return asyncio.sleep(0)

    assert "no `await` missing" in site.run(one_step(site, work)).error
