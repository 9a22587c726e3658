"""``WorkflowView``, and the two ways in which a request reaches it: over HTTP, and from the engine."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import NoneType
from typing import Any, Generic, TypeVar, get_args, get_origin

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpHeaders, HttpRequest, HttpResponse, HttpResponseBase, QueryDict
from django.utils.encoding import escape_uri_path, iri_to_uri
from django.utils.functional import SimpleLazyObject
from django.views import View

from .client import Client
from .codecs import encryption
from .conf import conf
from .exceptions import InvalidValue, SignatureError, UnknownWorkflow
from .execution import listeners
from .execution.broker import Publisher, get_broker, usable
from .execution.context import WorkflowContext
from .execution.emitting import Store
from .execution.executor import Environment, Substitute
from .execution.handlers import handle
from .execution.listeners import log_and_release
from .execution.progress import Progressed, Watcher
from .host import clock, declarations, targets
from .host.database import connection
from .host.machine_views import machine_view, read_body
from .host.stopping import current_stop
from .protocol import answers, signatures, values, wire
from .protocol import headers as h
from .protocol.answers import Answer
from .protocol.durations import Duration
from .protocol.generics import Payload, Result, Unpack
from .protocol.names import RunId
from .protocol.options import RunOptions, TriggerOptions, ViewOptions
from .protocol.reports import DeliveryReport, Report, StepStarted
from .protocol.requests import Kind, Request
from .protocol.retries import RetryDelay
from .protocol.schedules import SCHEDULE_NAME, Schedule
from .protocol.settings import Limits
from .protocol.wire import Failure

logger = logging.getLogger("workflow_app")

_REGION = "upstash-region"

# A quick step is over before anyone could look, so only a slow one costs a transaction to record its start.
_slow_steps = Watcher[StepStarted](listeners.record)


class WorkflowView(View, Generic[Payload, Result]):
    """Subclass it, and write ``workflow``. To give it a URL, add ``as_view()`` to the URLconf."""

    http_method_names = ["post"]

    # What it is known as, wherever its code moves. A subclass does not inherit it.
    workflow_name: str | None = None
    is_gateway = False

    # Defaults for the runs that this app starts. The caller's values win, field by field.
    retries: int | None = None
    retry_delay: RetryDelay | None = None
    flow_control: Limits | None = None
    queue: str | None = None
    priority: int | None = None
    run_timeout: Duration | None = None
    # Whether a run that returns before its first step succeeds. Otherwise it is rejected.
    allow_empty: bool = False
    schedules: Sequence[Schedule] = ()
    # What the payload and the result are checked against and rebuilt as. WorkflowView[P, R] sets them too.
    payload_type: Any = None
    result_type: Any = None

    def __class_getitem__(cls, types: Any) -> Any:
        """The result's type may be left out."""
        if cls is WorkflowView and not isinstance(types, tuple):
            types = (types, Any)
        # Skip View: django-stubs-ext gives it a __class_getitem__ that drops the types.
        return super(View, cls).__class_getitem__(types)  # type: ignore[misc]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, declared in zip(("payload_type", "result_type"), _given_types(cls), strict=False):
            if not (
                name in vars(cls) or isinstance(declared, TypeVar) or declared in (Any, object, NoneType)
            ):
                setattr(cls, name, declared)
        if declarations.own_name(cls) is not None:
            declarations.register(cls)

    @classmethod
    def has_workflow(cls) -> bool:
        """Whether it is a workflow of the project's, and no base."""
        return cls.workflow is not WorkflowView.workflow and not cls.__module__.startswith("workflow_app.")

    def workflow(self, context: WorkflowContext[Payload]) -> Result:
        """Declare the steps. It is replayed for each of them, so side effects belong inside steps."""
        raise NotImplementedError(f"{type(self).__name__} must define workflow(self, context).")

    def on_failure(self, context: WorkflowContext, failure: Failure) -> object:
        """Called once a run has failed for good."""
        return None

    def parse_payload(self, data: Any) -> Any:
        """Turn the decoded JSON into ``context.request_payload``."""
        return data

    @classmethod
    def trigger(cls, payload: Payload | None = None, **options: "Unpack[TriggerOptions]") -> RunId:
        """Start a run, and return its id. The options are those of ``Client.trigger``."""
        return Client().trigger(cls, payload, **options)

    @classmethod
    async def atrigger(cls, payload: Payload | None = None, **options: "Unpack[TriggerOptions]") -> RunId:
        return await sync_to_async(cls.trigger)(payload, **options)

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Callable[..., HttpResponseBase]:
        return machine_view(super().as_view(**initkwargs))

    def run_defaults(self) -> RunOptions:
        options = {name: getattr(self, name) for name in ViewOptions.__annotations__}
        return usable(RunOptions.of(options, ViewOptions))

    @property
    def handles_failure(self) -> bool:
        return getattr(self.on_failure, "__func__", None) is not WorkflowView.on_failure

    def post(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            answer = self._answer(_verified(request))
        except SignatureError as error:
            logger.warning(
                "Refused a request to %s: %s", values.printable(request.path), values.printable(error)
            )
            answer = answers.refused(401, "SignatureError", str(error))
        except InvalidValue as error:
            answer = answers.failed(error)
        except ImproperlyConfigured as error:
            logger.error("%s", error)
            answer = answers.refused(500, "ImproperlyConfigured", "The app is not configured. See its log.")
        status, headers, body = wire.write_answer(answer)
        return HttpResponse(body, status=status, headers=headers)

    def _answer(self, request: Request) -> Answer:
        broker = get_broker(request.headers.get(_REGION, ""))
        if request.kind is Kind.PLAIN_START and SCHEDULE_NAME in request.headers:
            from .client import schedules  # here, so that a models module can import a workflow

            return schedules.answer_tick(request, broker)
        request.reports_limit = broker.reports_endings  # the broker that reports endings is the engine
        request.view_retries = self.retries
        # Another thread could not see the rows of a transaction around the request, such as a test's.
        is_visible = conf.RECORD and not connection().in_atomic_block
        on_start = partial(_slow_steps.add, id(request)) if is_visible else None
        environment = Environment(
            broker, _once, on_start, None, _keep_progress, _streams, connection().in_atomic_block
        )
        try:
            report = handle(self, request, environment)
        finally:
            _slow_steps.remove(id(request))
        is_interrupted = _is_interrupted(report)
        log_and_release(report)
        reports: list[Report] = [report]
        if report.ending and not broker.reports_endings:
            reports.append(report.ending)
        listeners.record(reports)
        listeners.announce(reports)
        if is_interrupted:
            raise KeyboardInterrupt
        return report.answer


def _given_types(view: Any) -> tuple[Any, ...]:
    """What a class gives to ``WorkflowView[...]``, also through generic classes in between."""
    for base in vars(view).get("__orig_bases__", ()):
        origin: Any = get_origin(base)
        if origin is WorkflowView:
            return get_args(base)
        if isinstance(origin, type) and issubclass(origin, WorkflowView):
            given = dict(zip(vars(origin)["__parameters__"], get_args(base), strict=True))
            return tuple(given[each] if isinstance(each, TypeVar) else Any for each in _given_types(origin))
    return ()


class Gateway(WorkflowView):
    """Where QStash reaches what has no URL. Only a signed request gets as far as a look for the name."""

    is_gateway = True

    def _answer(self, request: Request) -> Answer:
        if not (endpoint := targets.named(self.kwargs["name"])):
            return answers.failed(_unknown(targets.named_path(self.kwargs["name"])))
        view: WorkflowView = endpoint.view_class(**endpoint.initkwargs)
        view.setup(self.request)
        return view._answer(request)


def _unknown(path: str) -> UnknownWorkflow:
    if name := targets.name_in(path):
        return UnknownWorkflow(
            f"No job or workflow is named {name}. Give it that name, in a module that an app's "
            "workflows, jobs or tasks module imports, and resume the run."
        )
    return UnknownWorkflow(f"No workflow is at {path} any more. Restore its URL, and resume the run.")


def _is_interrupted(report: DeliveryReport) -> bool:
    """Ctrl-C reaches only the main thread. Anywhere else it is an exception like any other."""
    return (
        type(report.exception) is KeyboardInterrupt and threading.current_thread() is threading.main_thread()
    )


def _verified(request: HttpRequest) -> Request:
    # Never from the Host header, which the sender chooses
    url = conf.base_url + escape_uri_path(request.path_info)
    if query := request.META.get("QUERY_STRING"):
        url += f"?{iri_to_uri(query)}"
    headers = h.lowered(request.headers)
    keys = conf.account(headers.get(_REGION, "")).signing_keys
    digest = signatures.verify_token(headers.get(h.SIGNATURE, ""), keys, url)
    limit = conf.MAX_HISTORY_SIZE
    body = read_body(request, limit)
    if body is None:
        raise values.history_too_large(limit)
    signatures.verify_body(digest, body)
    # The workflow may look at self.request.
    sealed = {name: value for name, value in headers.items() if encryption.MARK in value}
    request.META.update(HttpHeaders.to_wsgi_names(encryption.show_headers(sealed)))
    del request.headers
    return wire.read_request(url, headers, body)


def deliver(
    path: str,
    request: Request,
    broker: Publisher,
    on_start: Callable[[StepStarted], None] | None = None,
    *,
    substitute: Substitute | None = None,
) -> DeliveryReport:
    """Answer a request in this process, with the workflow at ``path``: no socket and no middleware.

    A test or a replay gives ``substitute``. It gets the exception in the report, and nothing is logged.
    """
    endpoint = targets.endpoint_at(path)
    if endpoint is None:
        error = _unknown(path)
        return DeliveryReport(request, clock.now(), clock.now(), answers.failed(error), error, type(error))
    view = endpoint.view_class(**endpoint.initkwargs)
    view.setup(SimpleLazyObject(lambda: _as_http_request(path, request)), *endpoint.args, **endpoint.kwargs)
    environment = Environment(broker, _once, on_start, substitute)
    if not broker.is_dry_run:
        environment.keep_progress, environment.streams = _keep_progress, _streams
        environment.writes_inline = current_stop.get() is None  # only a worker's threads have one
    report = handle(view, request, environment)
    if not substitute:
        log_and_release(report)
    elif _is_interrupted(report):
        raise KeyboardInterrupt
    return report


def _as_http_request(path: str, request: Request) -> HttpRequest:
    http = HttpRequest()
    path, _, query = path.partition("?")
    http.method, http.path, http.path_info = "POST", path, path
    http.META = {
        "QUERY_STRING": query,
        **HttpHeaders.to_wsgi_names(encryption.show_headers(wire.request_headers(request))),
    }
    http.GET = QueryDict(query)
    return http


def _once(key: str, run_id: str, function: Callable[[], str]) -> str:
    from .models import Receipt  # here, so that a models module can import a workflow

    return Receipt.once(key, run_id, function)


def _streams() -> Store:
    from .client import streams

    return streams


def _keep_progress(progressed: Progressed) -> None:
    from .models import RunProgress

    RunProgress.keep(*progressed)
