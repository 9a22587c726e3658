"""Sites behind a real WSGI server on loopback. Their tests need ``transactional_db``."""

import io
import json
import socket
import sys
import threading
from base64 import b64encode
from contextlib import contextmanager, suppress
from itertools import islice
from types import SimpleNamespace
from unittest import mock

from django.core.handlers.wsgi import WSGIHandler
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler

from workflow_app.engine import broker  # noqa: F401  (loaded, so that it can be silenced)
from workflow_app.engine.worker import delivery
from workflow_app.execution import listeners
from workflow_app.host import clock
from workflow_app.protocol.reports import DeliveryReport

from .site import MAX_DELIVERIES, Site

TOKEN = b64encode(json.dumps({"UserID": "tests", "Password": "only-for-the-tests"}).encode()).decode()
CURRENT_KEY = "sig_the_current_key_only_for_the_tests"
NEXT_KEY = "sig_the_next_key_and_only_for_the_tests"
API_PATH = "/workflow"


class Handler(WSGIRequestHandler):
    disable_nagle_algorithm = True

    def get_environ(self):
        environ = super().get_environ()
        # As production servers do: they keep the path as it was sent, and make up no content type.
        environ["RAW_URI"] = self.path
        if "content-type" not in self.headers:
            del environ["CONTENT_TYPE"]
        return environ

    def log_message(self, *args):
        pass


class Server(ThreadedWSGIServer):
    """Leaves no thread behind that could still hold a database connection."""

    daemon_threads = False
    request_queue_size = 128

    def __init__(self, application):
        super().__init__(("127.0.0.1", 0), Handler)
        self.set_app(application)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._sockets = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def process_request(self, request, client_address):
        self._sockets.append(request)
        super().process_request(request, client_address)


class ServedSite(Site):
    """The embedded engine with its API on, for other processes to use."""

    def __init__(self, settings):
        super().__init__(settings)
        self._django = WSGIHandler()
        # How many histories an endpoint has fetched
        self.fetches = 0

    @classmethod
    @contextmanager
    def running(cls, settings):
        site = cls(settings)
        with Server(site.application) as server, clock.replaced(lambda: site.now), site.connected(server.url):
            yield site

    @contextmanager
    def connected(self, url):
        self.url, self.api_url = url, url + API_PATH
        self.configure(
            BASE_URL=url, API_TOKEN=TOKEN, CURRENT_SIGNING_KEY=CURRENT_KEY, NEXT_SIGNING_KEY=NEXT_KEY
        )
        yield

    def application(self, environ, start_response):
        is_history = environ["PATH_INFO"].startswith(f"{API_PATH}/v2/workflows/runs/")
        self.fetches += is_history and environ["REQUEST_METHOD"] == "GET"
        return self._django(environ, start_response)


class SiteOverHttp(ServedSite):
    """The project uses its QStash broker, and the engine plays QStash: everything crosses a socket."""

    # A run's first deliveries bring their history, and its later ones have to fetch it.
    inline_history = 400

    @contextmanager
    def connected(self, url):
        with (
            super().connected(url),
            mock.patch.object(delivery, "MAX_INLINE_HISTORY", self.inline_history),
            _silent_engine(),
        ):
            self.configure(BROKER="qstash", QSTASH_URL=self.api_url, QSTASH_TOKEN=TOKEN)
            listeners.reported.connect(self._keep_reports)
            try:
                yield
            finally:
                listeners.reported.disconnect(self._keep_reports)

    def settle(self):
        count = sum(1 for _ in islice(self.worker.deliver_due(), MAX_DELIVERIES))
        assert count < MAX_DELIVERIES, "the engine does not come to rest"

    def _keep_reports(self, reports, **_):
        self.reports += [report for report in reports if isinstance(report, DeliveryReport)]


class SiteWithoutStepSettings(SiteOverHttp):
    """Its server ignores WF_StepConfig, reports no configuration, and gives the retry count as Retries."""

    def application(self, environ, start_response):
        if environ["PATH_INFO"].startswith(f"{API_PATH}/v2/"):
            body = environ["wsgi.input"].read().replace(b",WF_StepConfig", b"")
            environ.update({"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))})
        elif "HTTP_UPSTASH_RETRIED" in environ:
            for name in ("FLOW_CONTROL_KEY", "FLOW_CONTROL_VALUE", "RETRY_DELAY"):
                environ.pop(f"HTTP_UPSTASH_{name}", None)
            environ["HTTP_UPSTASH_RETRIES"] = environ["HTTP_UPSTASH_RETRIED"]
        return super().application(environ, start_response)


@contextmanager
def _silent_engine():
    """QStash writes no records and sends no signals, so neither may the engine that plays it."""
    silent = SimpleNamespace(**{**vars(listeners), "record": _ignore, "announce": _ignore})
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("workflow_app.engine.") and getattr(module, "listeners", None) is listeners
    ]
    try:
        for module in modules:
            module.listeners = silent
        yield
    finally:
        for module in modules:
            module.listeners = listeners


def _ignore(reports):
    pass
