"""Turns a claim into a request, and gets its answer: in this process, or over HTTP."""

import logging
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Protocol

from django.conf import settings

from ...codecs import chain, encryption
from ...conf import conf
from ...exceptions import DivergenceError, StepTimeout, UnknownWorkflow
from ...execution.broker import Published, Publisher
from ...host import clock, stopping
from ...host.database import NotAttempted, StepStillRunning
from ...host.targets import bare_url, is_task
from ...models import EngineMessage, EngineRun
from ...protocol import answers, values, wire
from ...protocol import headers as h
from ...protocol.answers import Answer
from ...protocol.commands import Buffered, Care, Control, EndRun, Publication, SaveStep, Wait
from ...protocol.history import write_entries
from ...protocol.messages import RunAddress
from ...protocol.reports import DeliveryReport, StepStarted, StepState
from ...protocol.requests import Kind as RequestKind
from ...protocol.requests import Request
from ...protocol.retries import DEFAULT_RETRIES
from ...protocol.settings import NO_SETTINGS, StepSettings
from ..broker import Engine
from ..queue.claims import Claim
from ..runs import intake, interruptions
from ..runs.attempts import Fault, cut_off
from ..store.formats import new_id
from . import outbound

logger = logging.getLogger("workflow_app")

Kind = EngineMessage.Kind

OnStart = Callable[[StepStarted], None]
# Answers a request with the workflow at a path of this project
Deliver = Callable[[str, Request, Publisher, OnStart | None], DeliveryReport]

# A larger history is left for the endpoint to fetch, if it can.
MAX_INLINE_HISTORY = 1024 * 1024

_DEFAULTS = StepSettings(retries=DEFAULT_RETRIES)
_BUFFERED = Published("")
_REQUEST_KINDS = {kind.value: kind for kind in RequestKind}


@dataclass(slots=True, eq=False)
class Delivered:
    """How an attempt at a claim went, for the dispatcher to settle."""

    claim: Claim
    answer: Answer
    report: DeliveryReport | None = None
    commands: list[Buffered] | None = None
    # Stands for the step's code, which is still running: for its limits, its undos and its exclusive key
    slot: Claim | None = None
    # Of a member of a large group: the numbers of the steps that its thread could execute next
    members: range = range(0)

    @property
    def fault(self) -> Fault | None:
        if self.answer.ok or self.commands is None or not self.report:
            return None
        error = self.answer.error
        if error.type == StepStillRunning.__name__:
            return Fault.TOO_EARLY
        if error.type == NotAttempted.__name__:
            return Fault.NO_CONNECTION
        # Inside a step, such an error is about some other run.
        lacks_code = error.type in (DivergenceError.__name__, UnknownWorkflow.__name__)
        return Fault.NO_CODE if lacks_code and not self.report.step else None

    @classmethod
    def from_outside(cls, claim: Claim, answer: Answer) -> "Delivered":
        """An attempt of which only the answer is known."""
        report = None
        if claim.message.kind not in (Kind.CALL, Kind.PLAIN, *Kind.INTERNAL):
            report = DeliveryReport(build_request(claim), claim.claimed_at, clock.now(), answer)
        return cls(claim, answer, report)

    @classmethod
    def of_result(cls, claim: Claim, started: StepStarted, result: SaveStep) -> "Delivered":
        """An attempt whose step has succeeded, and whose workflow hangs on its way to the next."""
        answer = answers.handled(claim.run.run_id, "step-published")
        report = DeliveryReport(started.request, started.started_at, clock.now(), answer)
        report.step = replace(started.step, state=StepState.SUCCEEDED)
        return cls(claim, answer, report, [result])

    @classmethod
    def timed_out(cls, claim: Claim, timeout: float, step: str | None) -> "Delivered":
        """An attempt that has outlasted its step's timeout, and has not returned."""
        answer = answers.refused(504, StepTimeout.__name__, str(stopping.timed_out(timeout)), step)
        return cls.still_running(claim, answer, claim.message.settings)

    @classmethod
    def still_running(cls, claim: Claim, answer: Answer, settings: StepSettings = NO_SETTINGS) -> "Delivered":
        """It goes on counting against the limits in ``settings``."""
        delivered, run = cls.from_outside(claim, answer), claim.run
        if run.care >= Care.UNDOES or run.exclusive_key or any(x.parallelism for x in settings.flow_controls):
            slot = copy(claim.message)
            slot.id, slot.kind, slot.lane = new_id("msg_"), Kind.SLOT, EngineMessage.Lane.STEPS
            slot.settings, slot.flow_key = settings, settings.flow_key or None
            delivered.slot = replace(claim, message=slot)
        return delivered


class Turn(Protocol):
    """The thread of a worker that lets a call of the workflow go on from one delivery to the next."""

    def is_connected(self) -> bool:
        """Whether the thread has a connection object, without which it can have no transaction."""

    def end_step(self, result: SaveStep | None) -> bool: ...

    def commit(self, delivered: Delivered) -> Claim | None:
        """Wait for the claim with which the call goes on. Without one, the attempt is handed in again."""


class Buffer(Engine):
    """The broker as a delivery in this process sees it. It checks each command at once, and keeps it.

    They commit together with the acknowledgement, so a crash can neither fork a run nor drop one. ``notify``
    is not kept back, since its step's result is who was woken.
    """

    def __init__(self, claim: Claim, turn: Turn | None = None) -> None:
        self.claim, self._turn = claim, turn
        self.commands: list[Buffered] = []
        # Under DEBUG, a workflow that keeps state outside its results fails on a laptop first.
        self.goes_on = turn is not None and not (conf.ALWAYS_REPLAY or settings.DEBUG)

    def open_transactions(self) -> int:
        return super().open_transactions() if not self._turn or self._turn.is_connected() else 0

    def begin_step(self) -> None:
        if self.claim.margin:
            self.claim.began_at = clock.now()

    def end_step(self, result: SaveStep | None) -> bool:
        return self._turn is not None and self._turn.end_step(result)

    def commit(self, report: DeliveryReport, members: range) -> Request | None:
        # The worker reads a member's report while this thread stays in the workflow, which may yet fail.
        handed_in = replace(report, step=copy(report.step)) if members else report
        delivered = Delivered(self.claim, report.answer, handed_in, self.commands, None, members)
        if not (claim := self._turn and self._turn.commit(delivered)):
            return None
        self.claim, self.commands = claim, []
        return build_request(claim, report.request.run)

    def publish(self, commands: Sequence[Publication]) -> list[Published]:
        if type(commands[0]) is not SaveStep:  # the step has checked its result
            intake.check(commands)
        self.commands += commands
        return [_BUFFERED] * len(commands)

    def wait(self, command: Wait) -> None:
        self.commands.append(command)

    def control(self, command: Control) -> None:
        self.commands.append(command)

    def finish(self, command: EndRun) -> bool:
        self.commands.append(command)
        return True


def carry(
    claim: Claim, deliver: Deliver, on_start: OnStart | None = None, turn: Turn | None = None
) -> Delivered:
    """Make one attempt, and one more for each claim that the ``turn`` goes on with. Returns the last.

    It never raises: a claim must always come back to be settled.
    """
    buffer = Buffer(claim, turn)
    try:
        return _attempt(buffer, deliver, on_start)
    except BaseException as error:
        logger.exception("Run %s: its message could not be delivered.", claim.run.run_id)
        return Delivered(buffer.claim, answers.failed(error))


def _attempt(buffer: Buffer, deliver: Deliver, on_start: OnStart | None) -> Delivered:
    claim = buffer.claim
    message, run = claim.message, claim.run
    # A timeout has nothing to deliver, and nor has a message that has outlived its run.
    if message.kind in Kind.INTERNAL or not message.is_wanted_by(run):
        return Delivered(claim, Answer(200))
    if late := interruptions.missed_deadline(run, claim.claimed_at):
        return Delivered(claim, late)
    if run.expires and interruptions.has_expired(run, message):
        return Delivered(claim, Answer(200))
    if message.kind == Kind.CALL or (message.kind == Kind.PLAIN and not run.path):
        return Delivered(claim, _send_as_it_is(claim))
    request = build_request(claim)
    if run.path and (message.kind != Kind.FAILURE_CALLBACK or run.failure_callback["url"] == run.url):
        report = deliver(run.path, request, buffer, on_start)
        return Delivered(buffer.claim, report.answer, report, buffer.commands)
    answer = outbound.send("POST", request.url, wire.request_headers(request), _body(claim, request))
    if message.kind != Kind.FAILURE_CALLBACK:
        answer = _judge(answer, request.url)
    return Delivered.from_outside(claim, answer)


def is_member(claim: Claim, run: EngineRun, members: range) -> bool:
    """Whether a call that stands at that run's group can take it. All else needs the checks of ``carry``."""
    if claim.run.id != run.id or claim.message.kind != Kind.DELIVERY or claim.is_suspect:
        return False
    own = claim.history.own_step
    if not (own and own.is_plan and own.number in members) or claim.history.is_repeat:
        return False
    run = claim.run
    return (
        run.is_live and run.care < Care.STOPPING and not interruptions.missed_deadline(run, claim.claimed_at)
    )


def build_request(claim: Claim, address: RunAddress | None = None) -> Request:
    message, run, history = claim.message, claim.run, claim.history
    if address is None:
        url = conf.base_url + run.path if run.path else run.url
        if message.kind == Kind.PLAIN:
            return wire.read_request(url, _plain_headers(claim), history.own.data)
        if message.kind == Kind.FAILURE_CALLBACK and run.failure_callback["url"] != run.url:
            url = run.failure_callback["url"]
        address = RunAddress(run.run_id, url, run.created_ms, wire.read_depth(run.headers))
    request = Request(
        _REQUEST_KINDS[message.kind],
        address,
        {**run.headers, h.CONTENT_TYPE: h.JSON},
        h.read_list(run.labels) if run.labels else [],
        history.own.message_id,
        message.retried,
        message.settings.over(_DEFAULTS),
        message.marker,
        lost=message.losses,
    )
    if message.kind == Kind.CALL_RESULT:
        request.headers = {**message.details, **request.headers}
        request.step, request.body = wire.read_called_step(message.details), history.own.data
    elif message.kind == Kind.FAILURE_CALLBACK:
        request.headers.update(h.forwarded(run.failure_callback["headers"]))
        request.message_id, request.body = message.id, _failure_body(claim)
    else:
        request.history, request.care = history, run.care
        request.can_be_handed_back = claim.can_be_handed_back
        if message.retried and (error := cut_off(message)):
            # It only concludes the last attempt.
            request.cut_off, request.retried = error, message.retried - 1
        if not message.position and is_task(run.path):
            request.is_once = message.settings.retries is None
            request.attempts = [*(run.attempts or ()), message.attempt]
    return request


def _plain_headers(claim: Claim) -> h.Headers:
    attempt = {h.MESSAGE_ID: claim.history.own.message_id, h.RETRIED: str(claim.message.retried)}
    return {**claim.message.details["headers"], **attempt}


def _failure_body(claim: Claim) -> bytes:
    run = claim.run
    fields = {
        **{name: run.failure[name] for name in ("status", "header", "body")},
        **claim.message.details,
        "url": run.url,
        "sourceBody": claim.history.first.body,
        "workflowRunId": run.run_id,
        "workflowCreatedAt": run.created_ms,
    }
    return values.dumps(fields).encode()


def _body(claim: Claim, request: Request) -> bytes:
    if request.history is None:
        return request.body
    if claim.run.size > MAX_INLINE_HISTORY and claim.run.fetches_history and conf.API_TOKEN:
        return b""
    return values.dumps(write_entries(request.history.entries())).encode()


def _send_as_it_is(claim: Claim) -> Answer:
    details, headers, body = claim.message.details, _plain_headers(claim), claim.history.own.data
    if claim.run.path:
        what = "The call's request"
        headers, body = encryption.open_headers(headers), chain.unwrap(body, what, None)
    return outbound.send(
        details["method"], details["url"], headers, body, timeout=details["timeout"], redirects=True
    )


def _judge(answer: Answer, url: str) -> Answer:
    """An answer that no workflow gave must fail the run and say so, not stall it."""
    headers = wire.write_answer(answer).headers
    if h.SDK_VERSION in headers or outbound.NO_ANSWER in headers or answer.status >= 500:
        return answer
    message = f"{bare_url(url)} is not a workflow: it answered {answer.status} without a workflow's headers."
    if location := headers.get("location"):
        message += f" It redirects to {location.partition('?')[0]:.200}."
    if answer.status < 400:
        return answers.refused(answers.NON_RETRYABLE, "NotAWorkflow", message)
    # A proxy may answer 404 or 429 for a workflow during a deploy, so these are retried.
    return answers.refused(answer.status, "NotAWorkflow", message) if answer.status in (404, 405) else answer
