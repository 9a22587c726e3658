import threading
from unittest import mock

import pytest
from asgiref.sync import sync_to_async
from django.contrib.auth.models import Group
from django.db import connections

pytest.importorskip("pydantic_ai")

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelRetry
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.exceptions import UserError
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from tests.manual.pages import DOCS, blocks
from workflow_app import FlowControl, StepSettings, current_context
from workflow_app.contrib.pydantic_ai import Durable, run_agent
from workflow_app.engine.runs import successors


def assistant(requests, **options):
    """It calls its tool twice, and then answers. Its first answer breaks off."""

    async def stream(messages, info):
        requests.append(current_context().flow_control)
        if len(messages) < 5:
            yield {0: DeltaToolCall("count", "{}")}
            return
        yield "There "
        if len(requests) == 3:
            raise ConnectionError
        yield f"are {messages[-1].parts[0].content}."

    agent = Agent(FunctionModel(stream_function=stream), name="clerk", capabilities=[Durable(**options)])

    @agent.tool_plain
    def count() -> int:
        assert (current_context().retries, threading.current_thread()) == (7, threading.main_thread())
        if len(requests) == 1:
            raise ModelRetry("Ask again.")
        return Group.objects.count()

    return agent


def test_each_request_and_tool_call_is_a_step_with_its_settings_and_text_is_emitted(workflows, routes):
    limit, requests = FlowControl("model", rate=1, period="1m"), []
    agent = assistant(requests, model=StepSettings(limit), tools={"count": StepSettings(retries=7)})
    Group.objects.create(name="seen only in this transaction")

    run = workflows.run(routes.serve(lambda context: run_agent(context, agent, "How many?").output, "flow"))

    assert (run.result, run.stream, requests) == ("There are 1.", ["There ", "are 1."], [limit] * 4)
    assert ["count" in step.name for step in run.steps] == [False, True, False, True, False]


def test_the_manuals_example_works(workflows, routes):
    page = {"__name__": "docs.pydantic_ai"}
    exec(dict(blocks(DOCS / "agent-loop.md"))["py"], page)
    run = workflows.run(routes.serve(page["Ask"]), "Where is my order?")
    assert "arrived broken" in run.result
    assert "".join(run.stream) == run.result


def test_a_tool_can_wait_for_approval(workflows, routes):
    agent = Agent("test", name="clerk", output_type=[str, DeferredToolRequests], capabilities=[Durable()])
    refunds = []
    agent.tool_plain(lambda: refunds.append(None) or "refunded", name="refund", requires_approval=True)

    def flow(context):
        asked = run_agent(context, agent, "Refund it.")
        decision = context.wait_for_event("decision", "approval").event_data
        results = DeferredToolResults(
            approvals={call.tool_call_id: decision for call in asked.output.approvals}
        )
        return run_agent(
            context, agent, message_history=asked.all_messages(), deferred_tool_results=results
        ).output

    run = workflows.start(routes.serve(flow))
    assert (run.state, refunds) == ("waiting", [])
    assert "refunded" in run.notify("approval", True).result
    assert refunds == [None]


def test_an_agent_without_the_capability_is_refused(site):
    flow = site.serve(lambda context: run_agent(context, Agent("test"), "Hello"), "flow")
    assert "capabilities=[Durable()]" in site.run(flow).error


class Engine:
    name = "workflow_app"

    def __init__(self, site):
        self.site, self.output = site, None

    def durability(self):
        return Durable()

    async def run(self, agent, prompt):
        def flow(context):
            try:
                self.output = run_agent(context, agent, prompt).output
            except UserError as error:
                self.output = error
            context.run("end", int)

        self.prefix = f"{agent.name}."
        return await self._finish(lambda: self.site.start(self.site.serve(flow), retries=0))

    async def recover(self, run, *, after=None):
        def rerun():
            number = (len(run.units) if after is None else after) + 1
            with mock.patch.object(successors.RerunPoints, "find", return_value=number):  # names repeat
                return self.site.client.rerun(run.id, from_step="end")

        return await self._finish(rerun)

    @sync_to_async
    def _finish(self, start):
        try:
            log = self.site.finish(start())
        finally:
            connections.close_all()
        units = [step.name.removeprefix(self.prefix) for step in log.steps if step.name != "end"]
        return EngineRun(log.run_id, RuntimeError(log.error) if log.error else self.output, units)


@pytest.mark.slow
@pytest.mark.django_db(transaction=True)
class TestConformance(DurableEngineSuite):
    def marks(self, name):
        reason = "A model's error fails its step, so the agent never sees it."
        return [pytest.mark.xfail(reason=reason, strict=True)] if name == "ModelFallback" else []

    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, site):
        return Engine(site)
