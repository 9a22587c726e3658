"""The threads in which a worker runs users' code."""

import threading
from collections.abc import Callable
from contextvars import Context
from queue import SimpleQueue
from typing import Any, TypeVar

from django.conf import settings
from django.db import connections
from django.urls import set_script_prefix

from ...middleware import untraced
from . import thread_locals

T = TypeVar("T")

# A function, and what is to be called with its result. None ends the thread.
Job = tuple[Callable[[], Any], Callable[[Any], object]] | None


def in_new_context(function: Callable[[], T]) -> T:
    """With no context variable set, which is where Django keeps the language, time zone and URLconf too."""

    def call() -> T:
        if settings.FORCE_SCRIPT_NAME:
            set_script_prefix(settings.FORCE_SCRIPT_NAME)
        with untraced():
            return function()

    return Context().run(call)


class Threads:
    """It grows on demand. Its threads are daemons: a hung step must not keep the process alive."""

    def __init__(self, name: str, *, keeps_locals: bool = False) -> None:
        self._name = name
        self._keeps_locals = keeps_locals
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, function: Callable[[], T], then: Callable[[T], object]) -> None:
        self._jobs.put((function, then))
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def close(self) -> None:
        """End each thread as soon as it is idle."""
        self._jobs.put(None)

    def _serve(self) -> None:
        connections.all(initialized_only=True)  # they are in a local too, but a session clears that
        has_used_locals = thread_locals.watch()
        while job := self._jobs.get():
            function, then = job
            result = in_new_context(function)
            if not self._keeps_locals and has_used_locals():
                then(result)
                return
            self._idle.release()
            then(result)
            del job, function, then, result  # an idle thread must not keep a history alive
        self.close()
