"""Awaits async steps and tasks on one event loop for each process, so that they can share an async client."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from asgiref.sync import AsyncToSync, SyncToAsync, async_to_sync
from django.db import connections

from ..host.stopping import Stop

# Seconds between two looks at whether a step should stop
_POLL = 0.05

_lock = threading.Lock()
# By process id, since a fork does not inherit the loop's thread
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def wait_for(awaitable: Awaitable[Any], stop: Stop) -> Any:
    """Block until it has ended. Once ``stop`` is set it is canceled, and still waited for."""
    # Pretend that the loop has called this thread, so that the async ORM uses this thread's connections.
    caller = vars(SyncToAsync.threadlocal)
    before = {**caller}
    caller.update(main_event_loop=loop(), main_event_loop_pid=os.getpid(), task_context=None)
    try:
        outcome = async_to_sync(_watch)(awaitable, stop)
    finally:
        caller.clear()
        caller.update(before)
    if outcome.pop():
        raise outcome.pop()
    return outcome.pop()


class _BlockingCalls:
    """Where a step's ``sync_to_async`` calls go: to its thread, and to a spare one once it has ended."""

    def __init__(self, step_thread: Executor) -> None:
        self._step_thread = step_thread
        # The thread starts on first use, and ends with the last task that the step left behind.
        self._spare_thread = ThreadPoolExecutor(1, "workflow-async-helper")

    def __getattr__(self, name: str) -> Any:
        # A nested async_to_sync reaches into the executor that it found.
        return getattr(self._step_thread, name)

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        try:
            return self._step_thread.submit(function, *args)
        except RuntimeError:  # the step has ended
            return self._spare_thread.submit(_call_and_disconnect, partial(function, *args))


def _call_and_disconnect(function: Callable[[], Any]) -> Any:
    try:
        return function()
    finally:
        connections.close_all()


async def _watch(awaitable: Awaitable[Any], stop: Stop) -> list[Any]:
    AsyncToSync.executors.current = _BlockingCalls(AsyncToSync.executors.current)
    task = asyncio.create_task(_outcome(awaitable))
    while not (await asyncio.wait([task], timeout=_POLL))[0]:
        if stop.is_set:
            task.cancel()
            break
    return await task


async def _outcome(awaitable: Awaitable[Any]) -> list[Any]:
    """The value or exception, and whether it was raised, since asyncio would replace a ``CancelledError``."""
    try:
        return [await awaitable, False]
    except BaseException as error:
        return [error, True]


def loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if (pid := os.getpid()) not in _loops:
            _loops[pid] = new = asyncio.new_event_loop()
            threading.Thread(
                target=Context().run, args=[_keep_running, new], name="workflow-async", daemon=True
            ).start()
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), new).result()  # until it is running
        return _loops[pid]


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    while not loop.is_closed():
        # A step that raises one of these gets it back, but asyncio also stops the loop, which others need.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
