"""The inline worker as a test needs it: with stubs, without a network, and hiding no error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest import mock

from urllib3.connectionpool import HTTPConnectionPool
from urllib3.exceptions import HTTPError

from ..engine.queue.claims import Claim
from ..engine.worker.delivery import Delivered, OnStart, carry
from ..engine.worker.dispatcher import InlineWorker
from ..execution.broker import Publisher
from ..execution.steps.base import Step
from ..host.targets import bare_url
from ..models import EngineMessage
from ..protocol.reports import DeliveryReport
from ..protocol.requests import Kind, Request
from ..views import deliver
from .errors import WorkflowTestError
from .journal import Journal, called_step
from .stubs import Stubs
from .transactions import Savepoints


class SandboxWorker(InlineWorker):
    def __init__(self, stubs: Stubs, journal: Journal) -> None:
        super().__init__(self._deliver_here)
        self._stubs = stubs
        self._journal = journal
        self._executed: list[Step[Any]] = []
        # The engine would retry or log it, but the test must hear of it.
        self._problem: BaseException | None = None

    def deliver_due(self) -> Iterator[Delivered]:
        for delivered in super().deliver_due():
            problem, self._problem = self._problem, None
            if problem is not None:
                raise problem
            yield delivered

    def carry(self, claim: Claim) -> Delivered:
        self._executed = []
        if claim.run.path and claim.message.kind != EngineMessage.Kind.CALL:
            delivered = carry(claim, self._deliver_here)
        else:
            with self._offline(claim):
                delivered = carry(claim, self._deliver_here)
        self._journal.note(delivered, self._executed)
        return delivered

    def _deliver_here(
        self, path: str, request: Request, broker: Publisher, on_start: OnStart | None
    ) -> DeliveryReport:
        def substitute(step: Step[Any]) -> Step[Any]:
            self._executed.append(step)
            try:
                return self._stubs.replace(step, path)
            except Exception as error:
                self._problem = error
                raise

        savepoints = Savepoints()
        with self._noticing(), savepoints.opened():
            report = deliver(path, request, broker, on_start, substitute=substitute)
        if self._problem is None and (_is_verdict(report.exception) or request.kind is Kind.FAILURE_CALLBACK):
            self._problem = report.exception
        if savepoints.rolled_back and report.answer.ok:
            self._problem = _swallowed_database_error(report)
        try:
            savepoints.run_commit_callbacks()
        except BaseException as error:
            self._problem = error
        return report

    @contextmanager
    def _noticing(self) -> Iterator[None]:
        """Only an interrupt, or an error in setting up the view, gets out of a delivery."""
        try:
            yield
        except BaseException as error:
            self._problem = error
            raise

    @contextmanager
    def _offline(self, claim: Claim) -> Iterator[None]:
        """Blocks the layer below ``requests``, which leaves that to ``responses`` and its like."""

        def refuse(*args: object, **kwargs: object) -> NoReturn:
            call = self._journal.trace(claim.run).steps.get(called_step(claim.message))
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


def _is_verdict(error: BaseException | None) -> bool:
    """Whether it is meant to end the test, as pytest.fail() is, and not to fail an attempt."""
    return any(
        kind is WorkflowTestError or kind.__module__ == "_pytest.outcomes" for kind in type(error).__mro__
    )


def _swallowed_database_error(report: DeliveryReport) -> WorkflowTestError:
    where = f"Step {report.step.name!r}" if report.step else "The workflow"
    return WorkflowTestError(
        f"{where} went on after a failed query, which inside a test's transaction undoes its other writes. "
        "Put the query in transaction.atomic(), give the step atomic=True, or use a transactional test."
    )
