"""One handler for each kind of request."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from ..codecs import chain, encryption
from ..conf import conf
from ..exceptions import ProtocolError
from ..host import clock
from ..host.stopping import is_delivering
from ..protocol import answers, errors, values
from ..protocol import headers as h
from ..protocol.answers import Answer
from ..protocol.commands import SaveStep, StartRun
from ..protocol.history import History, Kept, RecentHistories, parse_entries
from ..protocol.messages import RunAddress, step_fields
from ..protocol.names import new_run_id
from ..protocol.options import RunOptions
from ..protocol.reports import DeliveryReport, RunEnded, RunState
from ..protocol.requests import Kind, Request
from ..protocol.settings import NO_SETTINGS
from ..protocol.wire import Callback, Failure
from . import around
from .context import WorkflowContext
from .executor import Environment, Executor
from .outcomes import Fail, Outcome, Reject, RunIsOver, save
from .runner import AfterFailure, DryRun
from .steps.call import call_out

# Bytes of request bodies: the least that is worth keeping, and the most that is kept in all
MIN_BYTES = 16 * 1024
CACHE_BYTES = 4 * 1024 * 1024

_recent = RecentHistories(CACHE_BYTES)


class Workflow(Protocol):
    allow_empty: bool
    payload_type: Any
    result_type: Any

    @property
    def handles_failure(self) -> bool: ...

    def workflow(self, context: WorkflowContext) -> object: ...

    def on_failure(self, context: WorkflowContext, failure: Failure) -> object: ...

    def parse_payload(self, data: Any) -> Any: ...

    def run_defaults(self) -> RunOptions: ...


def handle(workflow: Workflow, request: Request, environment: Environment) -> DeliveryReport:
    """Answer a verified request, and give the report of the last delivery that the call made.

    Whatever is raised, even an interrupt, becomes the answer.
    """
    environment.report = DeliveryReport(request, clock.now())
    outside = is_delivering.set(True)
    try:
        answer = _HANDLERS[request.kind](workflow, environment.report, environment)
    except RunIsOver:
        answer = answers.handled(request.run.run_id, "run-is-over")
    except BaseException as error:
        step = environment.report.step
        answer = Fail(error, step.name if step else None).conclude(environment.broker, environment.report)
    finally:
        is_delivering.reset(outside)
    report = environment.report
    report.answer = encryption.seal_answer(answer, report.exception)
    report.ended_at = report.ended_at or clock.now()
    return report


def _delivery(workflow: Workflow, report: DeliveryReport, environment: Environment) -> Answer:
    request = report.request
    if (version := request.version) != h.PROTOCOL_VERSION:
        raise ProtocolError(
            f"The request has protocol version {version!r:.20}, but this app speaks {h.PROTOCOL_VERSION!r}."
        )
    history = _history(request, environment)
    history.check()
    if history.is_repeat:
        return answers.handled(request.run.run_id, "duplicate")
    executor = Executor(history, environment, allow_empty=workflow.allow_empty)
    context = WorkflowContext(request, None, executor)

    def run() -> Outcome:
        if refusal := _parse(workflow, context, history.first.data):
            return refusal
        executor.hand_out(context.request_payload)
        return executor.run(partial(workflow.workflow, context), workflow.result_type)

    return around.outcome(context, run).conclude(environment.broker, environment.report)


def _call_result(workflow: Workflow, report: DeliveryReport, environment: Environment) -> Answer:
    request = report.request
    request.body = request.body or _history(request, environment).own.data
    callback = Callback.parse(chain.unwrap(request.body, "The call's response", None))
    if callback.will_be_retried:
        return answers.handled(request.run.run_id, "call-will-be-retried")
    if not (request.step and request.run.run_id):
        raise ProtocolError("The call result does not say which run and step it belongs to.")
    body = values.dumps({**step_fields(*request.step), "out": call_out(callback)}).encode()
    values.check_size(len(body), f"The response to step {request.step.name!r}", conf.MAX_MESSAGE_SIZE)
    save(environment.broker, SaveStep(request.run, body))
    return answers.handled(request.run.run_id, "call-result-published")


def _start(workflow: Workflow, report: DeliveryReport, environment: Environment) -> Answer:
    request = report.request
    if is_trigger := request.kind is Kind.TRIGGER:
        payload = _history(request, environment).first.data
        request.history = None  # the run's real history begins with the start published here
        # The trigger's settings come back as the effective configuration. Retries may be the count so far.
        settings = replace(request.configuration, retries=None)
    else:
        request.run = replace(request.run, run_id=new_run_id())
        payload, settings = request.body, NO_SETTINGS
    values.check_size(len(payload), "The payload", conf.MAX_MESSAGE_SIZE)
    dry_run = partial(_refusal, workflow, request, payload)
    if refusal := around.outcome(WorkflowContext(request, None, DryRun()), dry_run):
        return refusal.conclude(environment.broker, report)
    headers = {name: value for name, value in h.users_own(request.headers).items() if value}
    content_type = headers.pop(h.CONTENT_TYPE, h.JSON)
    options = RunOptions(settings, headers, request.labels).over(workflow.run_defaults())
    options = encryption.seal_options(replace(options, headers=encryption.open_headers(options.headers)))
    payload = payload if chain.is_stored_form(payload) else chain.wrap(payload, "payload")
    run = RunAddress(request.run.run_id, request.url)
    environment.broker.publish([StartRun(run, payload, options, None, content_type, is_trigger)])
    return answers.handled(request.run.run_id, "started")


def _failure_callback(workflow: Workflow, report: DeliveryReport, environment: Environment) -> Answer:
    request = report.request
    callback = Callback.parse(request.body)
    request.run = replace(request.run, run_id=request.run.run_id or callback.run_id)
    if not request.retried:
        report.ending = RunEnded(request.run, clock.now(), RunState.FAILED, error=str(callback.answer.error))
        if not (request.reports_limit or callback.answer.is_final or callback.answer.is_signalled):
            report.exhausted = callback.answer.error.step
    if not workflow.handles_failure:
        return Answer(200)
    if callback.answer.is_rejection and not workflow.allow_empty:  # a dry run would only repeat it
        return Reject().conclude(environment.broker, report)
    context = WorkflowContext[Any](request, None, AfterFailure())

    def call() -> Answer:
        try:
            # In two stages, so that a payload which is refused is at least opened
            context.request_payload = chain.read(callback.source_body, "The payload", "payload")
            context.request_payload = workflow.parse_payload(_read_payload(workflow, callback.source_body))
            if isinstance(_refusal(workflow, request, callback.source_body), Reject):
                return Reject().conclude(environment.broker, report)
        except BaseException as error:
            # It is likely what failed the run, and that is when on_failure is needed.
            errors.drop_frames(error)
        failure = callback.failure
        failure = replace(
            failure, message=encryption.reveal(failure.message), stack=encryption.reveal(failure.stack)
        )
        result = workflow.on_failure(context, failure)
        return Answer(200, result=chain.write(result, "The result of on_failure", None))

    return around.delivery(context, call)


def _refusal(workflow: Workflow, request: Request, payload: bytes) -> Outcome | None:
    """None if the workflow reaches a step in a dry run, or needs none."""
    if workflow.allow_empty:
        return None
    context = WorkflowContext(request, None, runner := DryRun())
    if refusal := _parse(workflow, context, payload):
        return refusal
    try:
        workflow.workflow(context)
    except BaseException:
        if not runner.reached_step:
            raise
    return None if runner.reached_step else Reject()


def _parse(workflow: Workflow, context: WorkflowContext, payload: bytes) -> Fail | None:
    """Give the context its payload. One that is refused would be so on every attempt."""
    try:
        context.request_payload = workflow.parse_payload(_read_payload(workflow, payload))
    except Exception as error:
        # By name, since each library of validators has a ValidationError of its own
        if {"ValueError", "TypeError", "ValidationError"} & {kind.__name__ for kind in type(error).__mro__}:
            return Fail(error, final=True)
        raise
    return None


def _read_payload(workflow: Workflow, payload: bytes) -> Any:
    return chain.read(payload, "The payload", "payload", workflow.payload_type)


def _history(request: Request, environment: Environment) -> History:
    if not request.run.run_id:
        raise ProtocolError("The request has no Upstash-Workflow-RunId header.")
    if request.history is None and request.body:
        request.history = _parse_history(request.run.run_id, request.body)
    elif request.history is None:
        request.history = _fetch(request, environment)
    return request.history


def _fetch(request: Request, environment: Environment) -> History:
    """A large history is not sent along. By now it may have grown past the delivered message."""
    entries = environment.broker.history(request.run.run_id)
    if entries is None:
        raise RunIsOver
    if sum(entry.size for entry in entries) > conf.MAX_HISTORY_SIZE:
        raise values.history_too_large(conf.MAX_HISTORY_SIZE)
    for length, entry in enumerate(entries, 1):
        if entry.message_id == request.message_id or len(entries) == 1:
            return History(entries[:length])
    raise ProtocolError(f"The run's history does not hold the delivered message {request.message_id!r}.")


_HANDLERS: dict[Kind, Callable[[Workflow, DeliveryReport, Environment], Answer]] = {
    Kind.DELIVERY: _delivery,
    Kind.CALL_RESULT: _call_result,
    Kind.TRIGGER: _start,
    Kind.PLAIN_START: _start,
    Kind.FAILURE_CALLBACK: _failure_callback,
}


def _parse_history(run_id: str, body: bytes) -> History:
    """A body that repeats its run's last one, byte for byte, is parsed only from where that ended."""
    history = _continued(_recent.take(run_id), body) or History(parse_entries(body))
    # Taken first: once it is kept, another thread may extend it.
    delivered = history.until(history.length)
    if MIN_BYTES <= len(body) <= CACHE_BYTES:
        _recent.keep(run_id, Kept(history, len(body), body.rstrip().removesuffix(b"]") + b","))
    return delivered


def _continued(kept: Kept | None, body: bytes) -> History | None:
    if kept and body.startswith(kept.beginning):
        with suppress(ProtocolError):  # parsing it whole will say where the fault is
            kept.history.extend(parse_entries(b"[" + body[len(kept.beginning) :]))
            return kept.history
    return None
