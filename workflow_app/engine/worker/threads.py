"""The threads in which a worker runs users' code."""

import ctypes
import gc
import threading
import weakref
from collections.abc import Callable
from contextvars import Context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from django.conf import settings
from django.db import connections
from django.urls import set_script_prefix

from ...middleware import call_untraced

T = TypeVar("T")

# A function, and what is to be called with its result. None ends the thread.
Job = tuple[Callable[[], Any], Callable[[Any], object]] | None


def in_new_context(function: Callable[..., T], *arguments: Any) -> T:
    """With no context variable set, which is where Django keeps the language, time zone and URLconf too."""
    context = Context()
    if prefix := settings.FORCE_SCRIPT_NAME:
        context.run(set_script_prefix, prefix)
    return context.run(call_untraced, function, *arguments)


class Threads:
    """It grows on demand. Its threads are daemons: a hung step must not keep the process alive.

    Only a thread's end can clear a ``threading.local``. A new thread for every job would cost a third of the
    throughput, so one that has used none is kept.
    """

    def __init__(self, name: str, *, keeps_locals: bool = False) -> None:
        self._name = name
        self._keeps_locals = keeps_locals
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        # An item for each thread that is idle. A semaphore would be slower.
        self._idle: list[None] = []
        self._watches: dict[int, Callable[[], bool]] = {}

    def submit(self, function: Callable[[], T], then: Callable[[T], object]) -> None:
        self._jobs.put((function, then))
        try:
            self._idle.pop()
        except IndexError:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def has_used_locals(self) -> bool:
        """Of the calling thread, which must be one of these."""
        return self._watches[threading.get_ident()]()

    def close(self) -> None:
        """End each thread as soon as it is idle."""
        self._jobs.put(None)

    def _serve(self) -> None:
        connections.all(initialized_only=True)  # they are in a local too, but a session clears that
        self._watches[threading.get_ident()] = has_used_locals = _watch_locals()
        while job := self._jobs.get():
            function, then = job
            result = in_new_context(function)
            if not self._keeps_locals and has_used_locals():
                del self._watches[threading.get_ident()]
                then(result)
                return
            self._idle.append(None)
            then(result)
            del job, function, then, result  # an idle thread must not keep a history alive
        self.close()


def _watch_locals() -> Callable[[], bool]:
    """Give a function that says whether this thread has since used a local that was new to it.

    Python has no public way to ask. Where this way does not work, every thread counts as used.
    """
    try:
        count = _counter()
        before = count()
        sample = threading.local()
        is_reliable = count() == before + 1
        del sample
    except Exception:
        is_reliable = False
    return lambda: not is_reliable or count() != before


def _counter() -> Callable[[], int]:
    sample = threading.local()
    # From Python 3.12.5, each local has a set of weak references to a token of each thread that used it.
    for each in gc.get_referents(sample):
        if isinstance(each, set):
            [reference] = each
            return partial(weakref.getweakrefcount, reference())
    # Before that, each has a key in the thread's own dictionary.
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))()
    state = ctypes.cast(address, ctypes.py_object).value
    return lambda: " ".join(map(str, state)).count("local.")
