"""Makes a Pydantic AI agent durable: each request to its model and each call of a tool is a step.

The agent's own code runs on the shared event loop, anew in each replay. It hands each unit of work to the
workflow's thread, and waits for the step's result.
"""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from asgiref.sync import AsyncToSync
from pydantic_ai import Agent, AgentRunResult, RunContext
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    EventStreamHandlerId,
    JournalCallableOperationBackend,
    RoleBasedOperationConfig,
    is_non_retryable,
)
from pydantic_ai.messages import AgentStreamEvent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta

from ..exceptions import NonRetryableError, UsageError
from ..execution import awaiting
from ..execution.around import current_context
from ..execution.context import WorkflowContext
from ..protocol.settings import NO_SETTINGS, StepSettings

T = TypeVar("T")


class _Unit(NamedTuple):
    name: str
    body: Callable[[], Awaitable[object]]
    settings: StepSettings
    variables: Context
    result: Future[object]


# Set in the tasks of an agent that a workflow drives. ``None`` in it says that the agent has ended.
_units: ContextVar["SimpleQueue[_Unit | None]"] = ContextVar("units")
_is_in_step = ContextVar("is_in_step", default=False)


class _Backend(JournalCallableOperationBackend[StepSettings]):
    # Whether the handler of events only emits text, and so needs no steps of its own
    ignores_events = False

    async def execute(
        self, *, operation_id: Any, name: str, body: Any, cache_key: Any, config: StepSettings
    ) -> object:
        if _is_in_step.get() or (self.ignores_events and isinstance(operation_id, EventStreamHandlerId)):
            return await body()
        unit = _Unit(name.replace("__", "."), body, config, copy_context(), Future())
        _units.get().put(unit)
        return await asyncio.wrap_future(unit.result)


class Durable(BaseDurabilityCapability[Any]):
    """The capability that an agent needs for ``run_agent``. Outside a workflow it changes nothing."""

    engine_spec = DurabilityEngineSpec(
        engine_name="workflow_app",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=JSON_CODEC,
        serialization_failure=lambda error: NonRetryableError(str(error)),
        sequential_tools_in_durable_context=True,
        steps_identified_by_start_order=True,
    )

    def __init__(
        self,
        *,
        model: StepSettings = NO_SETTINGS,
        tools: Mapping[str, StepSettings] | None = None,
        emit_text: bool = True,
        **options: Any,
    ) -> None:
        self._emits = emit_text and not options.get("event_stream_handler")
        super().__init__(**{**options, "event_stream_handler": _emit_text} if self._emits else options)
        self._settings = RoleBasedOperationConfig(
            model=model,
            event=NO_SETTINGS,
            capability=NO_SETTINGS,
            tool=NO_SETTINGS,
            resolve_tool=lambda _id, _tool, name: (tools or {}).get(name, NO_SETTINGS),
        )

    @property
    def in_durable_context(self) -> bool:
        return _units.get(None) is not None

    def get_durable_operation_backend(self) -> _Backend:
        backend = _Backend(
            agent_name=self.name, default_model_id=self.default_model_id, config=self._settings
        )
        backend.ignores_events = self._emits
        return backend


async def _emit_text(_: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
    context = current_context()
    async for event in events:
        match event:
            case (
                PartStartEvent(part=TextPart(content=text))
                | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
            ):
                if context and text:
                    context.emit(text)


def run_agent(
    context: WorkflowContext[Any], agent: Agent[Any, T], prompt: Any = None, **options: Any
) -> AgentRunResult[T]:
    """As ``agent.run_sync``, with its arguments, but in the steps of a workflow."""
    if Durable.from_agent(agent) is None:
        raise UsageError("run_agent() needs an agent that has capabilities=[Durable()].")
    units: SimpleQueue[_Unit | None] = SimpleQueue()

    async def drive() -> AgentRunResult[T]:
        _units.set(units)
        try:
            return await agent.run(prompt, **options)
        finally:
            units.put(None)

    running = asyncio.run_coroutine_threadsafe(drive(), awaiting.loop())
    unit = None
    try:
        while unit := units.get():
            if unit.result.set_running_or_notify_cancel():
                unit.result.set_result(context.run(unit.name, partial(_perform, unit), unit.settings))
    except BaseException:
        # The workflow pauses or fails, which the agent must not take for an error of its own.
        running.cancel()
        while unit:
            with suppress(InvalidStateError):
                unit.result.set_exception(asyncio.CancelledError())
            unit = units.get()
        raise
    return running.result()


async def _perform(unit: _Unit) -> object:
    _is_in_step.set(True)
    own = copy_context()
    for variable, value in unit.variables.items():
        if variable not in own:
            variable.set(value)
    try:
        # A blocking tool gets the step's thread, with its database connections.
        with Agent.using_thread_executor(AsyncToSync.executors.current):
            return await unit.body()
    except Exception as error:
        if is_non_retryable(error):
            raise NonRetryableError(f"{type(error).__name__}: {error}") from error
        raise
