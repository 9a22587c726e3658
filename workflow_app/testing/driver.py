"""The worker that a test drives: on a virtual clock, with stubs, without a network, and hiding no error.

A test's transaction never commits, so the driver also makes each delivery behave like one outside of any.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import datetime, tzinfo
from functools import partial
from typing import Any, ClassVar, NoReturn
from unittest import mock

from django.db import DatabaseError, connections, transaction
from urllib3.connectionpool import HTTPConnectionPool
from urllib3.exceptions import HTTPError

from ..client import lineage
from ..client.definitions import declared
from ..client.status import Wait
from ..codecs.encryption import reveal
from ..conf import conf
from ..engine.queue.claims import Claim
from ..engine.store.formats import last_answer
from ..engine.worker.delivery import Delivered, OnStart
from ..engine.worker.dispatcher import InlineWorker
from ..engine.worker.ticker import Ticker
from ..exceptions import WorkflowError
from ..execution import listeners
from ..execution.broker import Publisher
from ..execution.steps.base import Step
from ..host import clock
from ..host.database import after_commit, in_callers_transaction
from ..host.targets import bare_url, workflow_name
from ..models import EngineMessage, EngineRun
from ..protocol.reports import DeliveryReport, RunState
from ..protocol.requests import Kind, Request
from ..views import deliver
from .journal import Journal, called_step
from .stubs import Stubs, WorkflowTestError

MAX_DELIVERIES = 1000
# Seconds. Three sleeps of 0.1 must be over after 0.3, whatever floats make of the sum.
_ROUNDING = 1e-4


class Driver(InlineWorker):
    # That of the ``WorkflowTester`` which is in use
    active: ClassVar["Driver | None"] = None

    def __init__(self) -> None:
        super().__init__(self._deliver_with_stubs)
        # Rounded up, so that what the test has already saved lies in the past
        self.now = float(math.ceil(clock.now()))
        self.stubs = Stubs()
        self.journal = Journal()
        self.max_deliveries = MAX_DELIVERIES
        self._ticker = Ticker({})
        self._patches = ExitStack()
        self._is_active = False
        # The rows of the failed runs that the test has been told of
        self._raised: set[str] = set()
        # The id of the run that ``Client.result`` waits for
        self._awaited = ""
        # The steps that the delivery in flight has reached
        self._executed: list[Step[Any]] = []
        # An error that the engine would retry or log, but that the test must hear of
        self._problem: BaseException | None = None

    def __getstate__(self) -> dict[str, Any]:
        """``test --parallel`` pickles a failed subtest, with any tester or run that its test case holds."""
        return {"_is_active": False}

    def activate(self) -> None:
        enter = self._patches.enter_context
        enter(conf.forcing_embedded())
        enter(clock.replaced(lambda: self.now))
        # Patching timezone.now would miss the fields and modules that already hold that function.
        enter(mock.patch("django.utils.timezone.datetime", _Datetime))
        enter(mock.patch.object(Driver, "active", self))
        enter(mock.patch.object(Wait, "drive", self.wait_for))
        # Where logging is not set up, each attempt that a test fails on purpose would be printed.
        logger, handler = logging.getLogger("workflow_app"), logging.NullHandler()
        logger.addHandler(handler)
        self._patches.callback(logger.removeHandler, handler)
        self._is_active = True

    def activate_eagerly(self) -> None:
        """On the real clock, and for one trigger, to which earlier failures are no news."""
        self._raised = {run.id for run in self._new_failures()}
        self._is_active, self.now = True, clock.now()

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
            due_now = self.deliver_due()
            # A run's failure is raised only after its on_failure, so deliveries go on until that has run.
            while not stop_at_once() or self._new_failures():
                if (delivered := next(due_now, None)) is None:
                    break
                problem, self._problem = self._problem, None
                if problem is not None:
                    raise problem
                self._count(delivered, deliveries)
            else:
                return
            if failures := self._new_failures():
                self._raised.update(run.id for run in failures)
                raise self.error(failures[0])
            if until():
                return
            due = self.next_due()
            if due is None or due > end + _ROUNDING:
                break
            self.now = max(self.now, due)
        if end < math.inf:
            self.now = max(self.now, end)

    def drive_with_ticks(self, seconds: float) -> None:
        self.check_active()
        # If the test has changed the schedules in the code, treat that as a deploy.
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
        run_id = lineage.successors([run_id]).get(run_id, run_id)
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

    def carry(self, claim: Claim) -> Delivered:
        self._executed = []
        is_local = claim.run.path and claim.message.kind != EngineMessage.Kind.CALL
        with nullcontext() if is_local else self._offline(claim):
            delivered = super().carry(claim)
        self.journal.note(delivered, self._executed)
        return delivered

    def _deliver_with_stubs(
        self, path: str, request: Request, broker: Publisher, on_start: OnStart | None
    ) -> DeliveryReport:
        def substitute(step: Step[Any]) -> Step[Any]:
            self._executed.append(step)
            with self._noting_problem():
                return self.stubs.replace(step, path)

        earlier_callbacks = {database: len(database.run_on_commit) for database in _test_connections()}
        rolled_back: list[str] = []
        # Only an interrupt, or an error in setting up the view, gets out of a delivery.
        with self._noting_problem(), ExitStack() as savepoints:
            for database in earlier_callbacks:
                savepoints.enter_context(_savepoint(database, rolled_back))
            report = deliver(path, request, broker, on_start, substitute=substitute)
        if self._problem is None and (_ends_test(report.exception) or request.kind is Kind.FAILURE_CALLBACK):
            self._problem = report.exception
        if rolled_back and report.answer.ok:
            where = f"Step {report.step.name!r}" if report.step else "The workflow"
            self._problem = WorkflowTestError(
                f"{where} went on after a failed query, which inside a test's transaction undoes its other "
                "writes. Put the query in transaction.atomic(), give the step atomic=True, or use a "
                "transactional test."
            )
        with suppress(BaseException), self._noting_problem():
            for database, earlier in earlier_callbacks.items():
                _run_commit_callbacks(database, earlier)
        return report

    @contextmanager
    def _noting_problem(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._problem = error
            raise

    @contextmanager
    def _offline(self, claim: Claim) -> Iterator[None]:
        """Blocks the layer below ``requests``, which leaves that to ``responses`` and its like."""

        def refuse(*args: object, **kwargs: object) -> NoReturn:
            call = self.journal.trace(claim.run).steps.get(called_step(claim.message))
            if call:
                what = f"Step {call.report.name!r} would send {call.report.subject}"
                fix = f"stub it: workflows.stub({call.report.name!r}, returns=...)"
            else:
                what = f"Run {claim.run.run_id} would be delivered to {bare_url(claim.run.url)}"
                fix = "stub the step that invokes it"
            self._problem = WorkflowTestError(
                f"{what} over the network. Answer it with `responses`, or {fix}."
            )
            raise HTTPError

        with mock.patch.object(HTTPConnectionPool, "urlopen", refuse):
            yield


def _ends_test(error: BaseException | None) -> bool:
    """Whether the error is meant to end the test, as pytest.fail() is, and not to fail an attempt."""
    return any(
        kind is WorkflowTestError or kind.__module__ == "_pytest.outcomes" for kind in type(error).__mro__
    )


def _test_connections() -> list[Any]:
    opened = connections.all(initialized_only=True)
    return [each for each in opened if each.in_atomic_block and not in_callers_transaction(each)]


@contextmanager
def _savepoint(database: Any, rolled_back: list[str]) -> Iterator[None]:
    """Keep a failed query from breaking the test's transaction, so that its step can be retried."""
    block: Any = transaction.atomic(database.alias)
    block._from_testcase = True  # so that it counts as no transaction, to Django and to the app
    try:
        with block:
            yield
            if database.needs_rollback:
                rolled_back.append(database.alias)
    except DatabaseError:  # PostgreSQL refuses the release after a failed query, and Django rolls back
        rolled_back.append(database.alias)


def _run_commit_callbacks(database: Any, earlier: int) -> None:
    """Run all but the ``earlier`` first ``on_commit`` callbacks, and those that they register in turn."""
    while len(database.run_on_commit) > earlier:
        _, callback, robust = database.run_on_commit.pop(earlier)
        with suppress(*([Exception] if robust else [])):
            callback()


def send_deferred() -> None:
    """Send the triggers and events that wait for the test's transaction, which will never commit."""
    for database in _test_connections():
        for index, (savepoints, callback, robust) in enumerate(database.run_on_commit):
            if isinstance(callback, partial) and callback.func is after_commit:
                # Replaced, not removed: captureOnCommitCallbacks remembers a position in this list.
                database.run_on_commit[index] = (savepoints, lambda: None, robust)
                callback()


class _AsDatetime(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, datetime)

    def __call__(cls, *args: Any, **kwargs: Any) -> datetime:
        return datetime(*args, **kwargs)


class _Datetime(datetime, metaclass=_AsDatetime):
    @classmethod
    def now(cls, tz: tzinfo | None = None) -> Any:
        return datetime.fromtimestamp(clock.now(), tz)
