"""Lets virtual time pass, and makes each delivery and each tick of a schedule when it is due."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime, tzinfo
from typing import Any
from unittest import mock

from ..client import lineage
from ..client.definitions import declared
from ..client.status import Wait
from ..codecs.encryption import reveal
from ..conf import conf
from ..engine.store.formats import last_answer
from ..engine.worker.delivery import Delivered
from ..engine.worker.ticker import Ticker
from ..exceptions import WorkflowError
from ..execution import listeners
from ..host import clock
from ..host.targets import workflow_name
from ..models import EngineRun
from ..protocol.reports import RunState
from .errors import WorkflowTestError
from .journal import Journal
from .stubs import Stubs
from .transactions import send_deferred
from .worker import SandboxWorker

MAX_DELIVERIES = 1000
# Seconds. Three sleeps of 0.1 must be over after 0.3, whatever floats make of the sum.
_ROUNDING = 1e-4


class Driver:
    def __init__(self) -> None:
        # Rounded up, so that what the test has already saved lies in the past
        self.now = float(math.ceil(clock.now()))
        self.stubs = Stubs()
        self.journal = Journal()
        self.max_deliveries = MAX_DELIVERIES
        self._worker = SandboxWorker(self.stubs, self.journal)
        self._ticker = Ticker({})
        self._patches = ExitStack()
        self._is_active = False
        # The rows of the failed runs that the test has been told of
        self._raised: set[str] = set()
        # The id of the run that ``Client.result`` waits for
        self._awaited = ""

    def __getstate__(self) -> dict[str, Any]:
        """``test --parallel`` pickles a failed subtest, with any tester or run that its test case holds."""
        return {"_is_active": False}

    def activate(self) -> None:
        enter = self._patches.enter_context
        enter(conf.forcing_embedded())
        enter(clock.replaced(lambda: self.now))
        # Not timezone.now itself, which fields hold as their default and modules import by name
        enter(mock.patch("django.utils.timezone.datetime", _Datetime))
        enter(mock.patch.object(Wait, "drive", self.wait_for))
        # Where logging is not set up, each attempt that a test fails on purpose would be printed.
        logger, handler = logging.getLogger("workflow_app"), logging.NullHandler()
        logger.addHandler(handler)
        self._patches.callback(logger.removeHandler, handler)
        self._is_active = True

    def deactivate(self) -> None:
        self._is_active = False
        self._patches.close()

    def check_active(self) -> None:
        if not self._is_active:
            raise WorkflowTestError("A WorkflowTester works only inside its `with` block.")

    def drive(
        self,
        seconds: float = 0,
        until: Callable[[], bool] = lambda: False,
        stop_at_once: Callable[[], bool] = lambda: False,
    ) -> None:
        """Deliver what is due, and go on for ``seconds`` or until nothing is left.

        ``until`` is asked whenever nothing is due, and ``stop_at_once`` before each delivery.
        """
        self.check_active()
        send_deferred()
        end = self.now + seconds
        deliveries: Counter[str] = Counter()
        while True:
            due_now = self._worker.deliver_due()
            # A failure is raised only after its on_failure, so nothing stops short of that.
            while not stop_at_once() or self._new_failures():
                if (delivered := next(due_now, None)) is None:
                    break
                self._count(delivered, deliveries)
            else:
                return
            if failures := self._new_failures():
                self._raised.update(run.id for run in failures)
                raise self.error(failures[0])
            if until():
                return
            due = self._worker.next_due()
            if due is None or due > end + _ROUNDING:
                break
            self.now = max(self.now, due)
        if end < math.inf:
            self.now = max(self.now, end)

    def drive_with_ticks(self, seconds: float) -> None:
        self.check_active()
        # A test that changes the code's schedules has deployed them.
        if (in_code := declared(strict=True)) != self._ticker.declared:
            self._ticker = Ticker(in_code)
        end, ticker = self.now + seconds, self._ticker

        def has_earlier_tick() -> bool:
            """A run may make a schedule that ticks before ``stop``, or end while a tick waits for it."""
            due = ticker.next_due()
            return due < stop or due <= self.now

        while True:
            while ticker.next_due() <= self.now:
                listeners.announce(ticker.turn().reports)
            stop = min(ticker.next_due(), end)
            self.drive(stop - self.now, until=has_earlier_tick)
            if not has_earlier_tick():
                self.now = max(self.now, stop)
                if self.now >= end and ticker.next_due() > self.now:
                    return

    def wait_for(self, run_id: str, seconds: float) -> None:
        """Let time pass for ``Client.result``, which raises the awaited run's failure itself."""
        self.check_active()
        send_deferred()
        run_id = lineage.successors([run_id], asks_engine=True).get(run_id, run_id)
        runs = EngineRun.objects.filter(run_id=run_id)
        self._awaited = run_id
        try:
            self.drive(seconds, until=lambda: not runs.filter(ended_at__isnull=True).exists())
        finally:
            self._raised.update(runs.filter(state=RunState.FAILED.value).values_list("id", flat=True))
            self._awaited = ""

    def error(self, run: EngineRun) -> BaseException:
        """What a failed run raised or, if the engine failed it, the reason as an exception."""
        exception = self.journal.trace(run).exception
        error = last_answer(run).error
        if exception is not None and type(exception).__name__ == error.type:
            return exception
        return WorkflowError(f"Run {run.run_id} failed: {reveal(str(error))}")

    def _count(self, delivered: Delivered, deliveries: Counter[str]) -> None:
        """Stop workflows that run away, and name their busiest steps."""
        report = delivered.report
        if report and report.step:
            deliveries[f"step {report.step.name!r} of {workflow_name(report.request.url)}"] += 1
        else:
            deliveries[""] += 1
        if deliveries.total() > self.max_deliveries:
            busiest = [f"{step} ({count:,} times)" for step, count in deliveries.most_common(4) if step]
            raise WorkflowTestError(
                f"The workflows have not come to rest after {self.max_deliveries:,} deliveries. Most were "
                f"for {', '.join(busiest[:3]) or 'no step'}. If a workflow is meant to go on for ever, "
                "use start() and advance(). If it is only long, raise workflows.max_deliveries."
            )

    def _new_failures(self) -> list[EngineRun]:
        """The failed runs that the test has yet to hear of. A child's failure is left to its parent."""
        failed = EngineRun.objects.filter(state=RunState.FAILED.value, parent="").order_by("id")
        return [run for run in failed if run.id not in self._raised and run.run_id != self._awaited]


class _AsDatetime(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, datetime)

    def __call__(cls, *args: Any, **kwargs: Any) -> datetime:
        return datetime(*args, **kwargs)


class _Datetime(datetime, metaclass=_AsDatetime):
    @classmethod
    def now(cls, tz: tzinfo | None = None) -> Any:
        return datetime.fromtimestamp(clock.now(), tz)
