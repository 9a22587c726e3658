"""What a test uses: the tester, the runs that it hands out, and a test case that has one."""

import math
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from django.test import RequestFactory, TestCase

from ..client import Client
from ..codecs import chain
from ..conf import conf
from ..engine.api import operations
from ..engine.runs.events import OWNER
from ..engine.store.histories import load_history
from ..host import targets
from ..host.targets import Target, declared_type, workflow_name
from ..models import EngineRun, StreamChunk
from ..protocol.durations import Duration, to_seconds, to_timestamp
from ..protocol.names import Key, check_step_name, full_run_id
from ..protocol.reports import RunState, live_state
from ..steps import Webhook
from .driver import Driver, send_deferred
from .journal import Step
from .stubs import Stub, WorkflowTestError, as_body

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ..protocol.options import TriggerOptions


class Run:
    """A run, as a test steers and reads it. Its attributes are read on use, so they are never stale."""

    def __init__(self, driver: Driver, row: EngineRun) -> None:
        self._driver = driver
        self._created_ms = row.created_ms
        self._id = row.run_id
        self._workflow = workflow_name(row.url)

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self._workflow}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other._row().id == self._row().id

    def __hash__(self) -> int:
        return hash(self._id)

    @property
    def id(self) -> str:
        return self._id

    @property
    def state(self) -> str:
        """``queued``, ``running``, ``sleeping``, ``waiting``, ``paused``, or how it has ended."""
        row = self._row()
        if not row.is_live:
            return row.state
        if row.is_paused:
            return str(RunState.PAUSED)
        pending = {step.state for step in self.steps} - {"succeeded", "failed", "canceled"}
        state = live_state(pending)
        return str(RunState.QUEUED if state is RunState.RUNNING and not self.requests else state)

    @property
    def payload(self) -> Any:
        """The JSON that it was started with, before ``parse_payload``."""
        return chain.read(load_history(self._row()).first.data, "The payload", "payload")

    @property
    def result(self) -> Any:
        """What the workflow returned. Reading it raises unless the run has succeeded."""
        row = self._row()
        if row.state == RunState.SUCCEEDED:
            return chain.read(row.result, "The result", "result", declared_type(row.url, "result_type"))
        if (error := self.error) is not None:
            raise error
        raise WorkflowTestError(f"There is no result. {self._describe()}")

    @property
    def error(self) -> BaseException | None:
        """The exception that failed the run."""
        row = self._row()
        return self._driver.error(row) if row.state == RunState.FAILED else None

    @property
    def steps(self) -> list[Step]:
        """The steps that have begun, in the order that the workflow declares them."""
        return self._driver.journal.steps(self._row())

    @property
    def stream(self) -> list[Any]:
        """The values that its steps have emitted so far, without those of failed attempts."""
        chunks = StreamChunk.objects.filter(stream=self._row().identity).order_by("last_offset")
        return [value for each in chunks for value in chain.read(each.values_json, "The stream", None) or ()]

    @property
    def children(self) -> list["Run"]:
        """The runs that it has invoked, oldest first."""
        rows = EngineRun.objects.filter(parent=self._row().id).exclude(state=RunState.CONTINUED.value)
        return [Run(self._driver, row) for row in rows.order_by("id")]

    @property
    def requests(self) -> int:
        """How many requests it has cost, counted at the workflow's endpoint."""
        return self._driver.journal.trace(self._row()).requests

    @property
    def warnings(self) -> list[str]:
        return [*self._driver.journal.trace(self._row()).warnings]

    def step(self, name: str) -> Step:
        """The step of that name, or the latest of several."""
        for step in reversed(self.steps):
            if step.name == name:
                return step
        raise WorkflowTestError(f"Step {name!r} has not begun. {self._describe()}")

    def finish(self) -> "Run":
        """Let time pass until the run has ended. A wait that nobody answers times out."""
        self._driver.drive(math.inf, until=lambda: not self._row().is_live)
        if self._row().is_live:
            raise WorkflowTestError(f"Nothing is left that could end the run. {self._describe()}")
        if (error := self.error) is not None:
            raise error
        return self

    def advance_to(self, step: str) -> "Run":
        """Let time pass until a step of that name has begun. No step after it is executed."""

        def has_begun() -> bool:
            begun = self._driver.journal.trace(self._row()).steps.values()
            return any(each.report.name == step for each in begun)

        def has_result() -> bool:
            """The run's next delivery would go past the step. A sleep has its result from the start."""
            states = ("succeeded", "failed", "canceled", "sleeping")
            return has_begun() and any(each.name == step and each.state in states for each in self.steps)

        self._driver.drive(math.inf, lambda: has_begun() or not self._row().is_live, stop_at_once=has_result)
        self.step(step)
        return self

    def notify(self, event_id: Key, event_data: Any = None, *, idempotency_key: Key | None = None) -> "Run":
        """Send the run an event, which is kept if it comes early, and deliver what is then due."""
        self._check_open(f"event {event_id!r}")
        Client().notify(event_id, event_data, run_id=self.id, idempotency_key=idempotency_key)
        self._driver.drive()
        return self

    def send_webhook(
        self, step: str, body: Any = None, *, method: str = "POST", headers: Mapping[str, str] | None = None
    ) -> "Run":
        """Send a request to the webhook that ``step`` created, and deliver what is then due.

        A ``str`` or ``bytes`` body is sent as it is, anything else as JSON.
        """
        self._check_open("webhook request")
        webhook = self.step(step).result
        if not isinstance(webhook, Webhook):
            raise WorkflowTestError(f"Step {step!r} created no webhook. Name the create_webhook() step.")
        request = RequestFactory().generic(
            method, webhook.url, as_body(body), "application/json", headers=dict(headers or {})
        )
        response = operations.webhook(request, OWNER, self.id, webhook.event_id)
        if response.status_code != 200:
            raise WorkflowTestError(f"The webhook answered {response.status_code}: {response.text}")
        self._driver.drive()
        return self

    def _row(self) -> EngineRun:
        """The engine's row for the run's newest generation."""
        rows = EngineRun.objects.filter(run_id=self._id, created_ms__gte=self._created_ms)
        return rows.exclude(state=RunState.CONTINUED.value).earliest("created_ms")

    def _check_open(self, what: str) -> None:
        self._driver.check_active()
        if not self._row().is_open:
            raise WorkflowTestError(f"The {what} comes too late. {self._describe()}")

    def _describe(self) -> str:
        steps = ", ".join(f"{step.name!r} {step.state}" for step in self.steps[-10:]) or "none"
        return f"The state of run {self.id} of {self._workflow} is {self.state!r}. Its last steps: {steps}."


class WorkflowTester:
    """Inside its ``with`` block, runs go to the embedded engine and time stands still until it is told.

    Whichever method is delivering when a run fails for good raises the run's own exception.
    """

    def __init__(self) -> None:
        self._driver = Driver()

    def __enter__(self) -> "WorkflowTester":
        self._driver.activate()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._driver.deactivate()
        if kind is None:
            self._driver.stubs.check_used()

    @property
    def now(self) -> datetime:
        """The virtual time, in UTC. Set it to begin a test at a certain moment."""
        return datetime.fromtimestamp(self._driver.now, timezone.utc)

    @now.setter
    def now(self, moment: datetime) -> None:
        self._driver.now = to_timestamp(moment)

    @property
    def max_deliveries(self) -> int:
        """How many deliveries one call may make before its workflows count as running away."""
        return self._driver.max_deliveries

    @max_deliveries.setter
    def max_deliveries(self, limit: int) -> None:
        self._driver.max_deliveries = limit

    @property
    def runs(self) -> list[Run]:
        """The runs that were triggered, by the test or by the code under test, oldest first."""
        send_deferred()
        rows = EngineRun.objects.filter(parent="", is_plain=False).exclude(state="continued").order_by("id")
        return [Run(self._driver, row) for row in rows]

    def get(self, run_id: Key) -> Run:
        """The newest run of that id."""
        send_deferred()
        row = EngineRun.objects.filter(run_id=full_run_id(run_id)).order_by("created_ms").last()
        if row is None:
            raise WorkflowTestError(
                f"No run has the id {run_id!r}. If transaction.on_commit() triggers it, "
                "use Django's captureOnCommitCallbacks(execute=True)."
            )
        return self.get(Client().status(run_id).run_id) if row.state == row.ALIAS else Run(self._driver, row)

    def run(self, target: Target, payload: Any = None, **options: "Unpack[TriggerOptions]") -> Run:
        """Trigger a run, and let time pass until it has ended. The options are those of ``trigger``."""
        return self.start(target, payload, **options).finish()

    def start(self, target: Target, payload: Any = None, **options: "Unpack[TriggerOptions]") -> Run:
        """Trigger a run, and take it as far as it goes without time passing."""
        self._driver.check_active()
        run = self.get(Client().trigger(target, payload, **options))
        self._driver.drive()
        return run

    def advance(self, duration: Duration = 0, *, ticks: bool = True) -> None:
        """Let time pass for all runs, and let schedules tick. Without a duration, only do what is due."""
        advance = self._driver.drive_with_ticks if ticks else self._driver.drive
        advance(to_seconds(duration))

    def notify(
        self, event_id: Key, event_data: Any = None, *, idempotency_key: Key | None = None
    ) -> list[Run]:
        """Send an event to all who wait for it, deliver what is then due, and return who it woke."""
        self._driver.drive()
        waiters = Client().notify(event_id, event_data, idempotency_key=idempotency_key)
        woken = [self.get(waiter.run_id) for waiter in waiters or []]
        self._driver.drive()
        return woken

    def stub(
        self,
        step: str,
        *,
        returns: Any = None,
        raises: BaseException | type[BaseException] | None = None,
        times: int | None = None,
        workflow: Target | None = None,
        optional: bool = False,
    ) -> None:
        """Have the steps of that name return or raise this instead of doing their work.

        Stubs with ``times`` are used up first, in the order given. Then the latest without applies, or else
        the real step. The test fails if no step uses a stub that is not ``optional``.
        """
        if raises is not None and returns is not None:
            raise ValueError("Give returns= or raises=, not both.")
        kind = raises if isinstance(raises, type) else type(raises)
        if raises is not None and not issubclass(kind, BaseException):
            raise ValueError(f"raises= takes an exception or its class, not {raises!r:.80}.")
        if times is not None and (type(times) is not int or times < 1):
            raise ValueError(f"times= must be a whole number above 0, not {times!r:.80}.")
        path = None
        if workflow is not None:
            url = targets.resolve(workflow)[0]
            path = (targets.local_path(url) or url).partition("?")[0]
        self._driver.stubs.add(Stub(check_step_name(step), returns, raises, times, path, optional))


class WorkflowTestCase(TestCase):
    """A ``TestCase`` with a fresh ``self.workflows`` for each test. It mixes with other test cases."""

    workflows: WorkflowTester

    @classmethod
    def setUpClass(cls) -> None:
        # A run that setUpTestData triggers must not reach QStash either.
        embedded = conf.forcing_embedded()
        embedded.__enter__()
        cls.addClassCleanup(embedded.__exit__, None, None, None)
        super().setUpClass()

    def setUp(self) -> None:
        self.workflows = WorkflowTester().__enter__()
        self.addCleanup(self.workflows.__exit__, None, None, None)
        super().setUp()
