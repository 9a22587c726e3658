"""One handler for each kind of request."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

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
from ..protocol.names import run_id_of_message
from ..protocol.options import RunOptions
from ..protocol.reports import DeliveryReport, RunEnded, RunState
from ..protocol.requests import Kind, Request
from ..protocol.settings import NO_SETTINGS
from ..protocol.wire import Callback
from . import around
from .context import WorkflowContext
from .executor import Environment, Executor
from .outcomes import Fail, Outcome, Reject, RunIsOver, save
from .runner import DryRun, Runner
from .steps.call import call_out

if TYPE_CHECKING:
    from ..views import WorkflowView

    View = WorkflowView[Any, Any]

# Bytes of request bodies: the least that is worth keeping, and the most that is kept in all
MIN_BYTES = 16 * 1024
CACHE_BYTES = 4 * 1024 * 1024

_recent = RecentHistories(CACHE_BYTES)


def handle(view: "View", request: Request, environment: Environment) -> DeliveryReport:
    """Answer a verified request, and give the report of the last delivery that the call made.

    Whatever is raised, even an interrupt, becomes the answer.
    """
    environment.report = DeliveryReport(request, clock.now())
    outside = is_delivering.set(True)
    try:
        answer = _HANDLERS[request.kind](view, request, environment)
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


def _delivery(view: "View", request: Request, environment: Environment) -> Answer:
    if (version := request.version) != h.PROTOCOL_VERSION:
        raise ProtocolError(
            f"The request has protocol version {version!r:.20}, but this app speaks {h.PROTOCOL_VERSION!r}."
        )
    history = _history(request, environment)
    history.check()
    if history.is_repeat:
        return answers.handled(request.run.run_id, "duplicate")
    executor = Executor(history, environment, allow_empty=view.allow_empty)
    context = WorkflowContext(request, None, executor)

    def run() -> Outcome:
        if refusal := _parse(view, context, history.first.data):
            return refusal
        executor.hand_out(context.request_payload)
        return executor.run(partial(view.workflow, context), view.result_type)

    return around.delivery(context, run).conclude(environment.broker, environment.report)


def _call_result(view: "View", request: Request, environment: Environment) -> Answer:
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


def _start(view: "View", request: Request, environment: Environment) -> Answer:
    if is_trigger := request.kind is Kind.TRIGGER:
        payload = _history(request, environment).first.data
        request.history = None  # the run's real history begins with the start published here
        # The trigger's settings come back as the effective configuration. Retries may be the count so far.
        settings = replace(request.configuration, retries=None)
    else:
        request.run = replace(request.run, run_id=run_id_of_message(request.message_id))
        payload, settings = request.body, NO_SETTINGS
    values.check_size(len(payload), "The payload", conf.MAX_MESSAGE_SIZE)
    dry_run = partial(_refusal, view, request, payload)
    if refusal := around.delivery(WorkflowContext(request, None, DryRun()), dry_run):
        return refusal.conclude(environment.broker, environment.report)
    headers = {name: value for name, value in h.users_own(request.headers).items() if value}
    content_type = headers.pop(h.CONTENT_TYPE, h.JSON)
    options = RunOptions(settings, headers, request.labels).over(view.run_defaults())
    options = encryption.seal_options(replace(options, headers=encryption.open_headers(options.headers)))
    payload = payload if chain.is_stored_form(payload) else chain.wrap(payload, "payload")
    run = RunAddress(request.run.run_id, request.url)
    environment.broker.publish([StartRun(run, payload, options, None, content_type, is_trigger)])
    return answers.handled(request.run.run_id, "started")


def _failure_callback(view: "View", request: Request, environment: Environment) -> Answer:
    report, callback = environment.report, Callback.parse(request.body)
    request.run = replace(request.run, run_id=request.run.run_id or callback.run_id)
    if not request.retried:
        report.ending = RunEnded(request.run, clock.now(), RunState.FAILED, error=str(callback.answer.error))
        if not (request.reports_limit or callback.answer.is_final or callback.answer.is_signalled):
            report.exhausted = callback.answer.error.step
    if not view.handles_failure:
        return Answer(200)
    if callback.answer.is_rejection and not view.allow_empty:  # a dry run would only repeat it
        return Reject().conclude(environment.broker, report)
    context, payload = WorkflowContext[Any](request, None, Runner()), callback.source_body

    def call() -> Answer:
        try:
            # First without the view's type, so that on_failure can see a payload which that type refuses
            context.request_payload = chain.read(payload, "The payload", "payload")
            if refusal := _parse(view, context, payload):
                raise refusal.error
            if isinstance(_refusal(view, request, payload), Reject):
                return Reject().conclude(environment.broker, report)
        except BaseException as error:
            # The same error is likely to have failed the run, and on_failure must still be called.
            errors.drop_frames(error)
        message, stack = map(encryption.reveal, (callback.failure.message, callback.failure.stack))
        result = view.on_failure(context, replace(callback.failure, message=message, stack=stack))
        return Answer(200, result=chain.write(result, "The result of on_failure", None))

    return around.delivery(context, call)


def _refusal(view: "View", request: Request, payload: bytes) -> Outcome | None:
    """None if the workflow reaches a step in a dry run, or needs none."""
    if view.allow_empty:
        return None
    context = WorkflowContext(request, None, runner := DryRun())
    if refusal := _parse(view, context, payload):
        return refusal
    try:
        view.workflow(context)
    except BaseException:
        if not runner.reached_step:
            raise
    return None if runner.reached_step else Reject()


def _parse(view: "View", context: WorkflowContext, payload: bytes) -> Fail | None:
    """Give the context its payload. One that is refused would be so on every attempt."""
    try:
        data = chain.read(payload, "The payload", "payload", view.payload_type)
        context.request_payload = view.parse_payload(data)
    except Exception as error:
        # By name, since each library of validators has a ValidationError of its own
        if {"ValueError", "TypeError", "ValidationError"} & {kind.__name__ for kind in type(error).__mro__}:
            return Fail(error, final=True)
        raise
    return None


def _history(request: Request, environment: Environment) -> History:
    run_id, body = request.run.run_id, request.body
    if not run_id:
        raise ProtocolError("The request has no Upstash-Workflow-RunId header.")
    if request.history is None:
        request.history = _parse_history(run_id, body) if body else _fetch_history(request, environment)
    return request.history


def _parse_history(run_id: str, body: bytes) -> History:
    """A body that repeats its run's last one, byte for byte, is parsed only from where that ended."""
    history = None
    if (kept := _recent.take(run_id)) and body.startswith(kept.beginning):
        with suppress(ProtocolError):  # parsing it whole will say where the fault is
            kept.history.extend(parse_entries(b"[" + body[len(kept.beginning) :]))
            history = kept.history
    history = history or History(parse_entries(body))
    # Take this delivery's part first: once the history is kept, another thread may extend it.
    delivered = history.until(history.length)
    if MIN_BYTES <= len(body) <= CACHE_BYTES:
        _recent.keep(run_id, Kept(history, len(body), body.rstrip().removesuffix(b"]") + b","))
    return delivered


def _fetch_history(request: Request, environment: Environment) -> History:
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


_HANDLERS = {
    Kind.DELIVERY: _delivery,
    Kind.CALL_RESULT: _call_result,
    Kind.TRIGGER: _start,
    Kind.PLAIN_START: _start,
    Kind.FAILURE_CALLBACK: _failure_callback,
}
