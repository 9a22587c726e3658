"""A project whose workflows a test defines on the spot, run by the real engine on a virtual clock."""

import time
from itertools import islice
from types import ModuleType

from django.urls import clear_url_caches, include, path

from workflow_app import Client, WorkflowView
from workflow_app.engine.worker.dispatcher import InlineWorker
from workflow_app.views import deliver

MAX_DELIVERIES = 5000


class Routes:
    """A URLconf that grows and changes, as deploys would change it."""

    def __init__(self, settings):
        self._settings = settings
        self._views = {}
        self._mount()

    def serve(self, workflow, name=None, **attributes):
        """Mount a WorkflowView, or a function of the context, at /flows/NAME/. Usable as a decorator."""
        name = name or workflow.__name__.lower()
        if not isinstance(workflow, type):
            workflow = type(name, (WorkflowView,), {"workflow": staticmethod(workflow), **attributes})
        self._views[name] = workflow
        self._mount()
        return workflow

    def remove(self, name):
        del self._views[name]
        self._mount()

    def _mount(self):
        urlconf = ModuleType("urls")
        urlconf.urlpatterns = [
            *(path(f"flows/{name}/", view.as_view(), name=name) for name, view in self._views.items()),
            path("", include("project.urls")),
        ]
        self._settings.ROOT_URLCONF = urlconf
        clear_url_caches()


class Site(Routes):
    def __init__(self, settings):
        super().__init__(settings)
        self.now = float(int(time.time()))
        self.worker = InlineWorker(deliver)
        # Of each request that reached a workflow
        self.reports = []

    @property
    def client(self):
        return Client()

    def configure(self, **values):
        self._settings.WORKFLOW = {**self._settings.WORKFLOW, **values}

    def settle(self):
        """Deliver all that is due now."""
        for count, delivered in enumerate(islice(self.worker.deliver_due(), MAX_DELIVERIES), 1):
            assert count < MAX_DELIVERIES, "the engine does not come to rest"
            if delivered.report:
                self.reports.append(delivered.report)

    def advance(self, seconds):
        """Let time pass, delivering each message when it is due."""
        end = self.now + seconds
        self.settle()
        while (due := self.worker.next_due()) is not None and due <= end:
            self.now = max(self.now, due)
            self.settle()
        self.now = end

    def finish(self, run_id):
        """Let time pass until nothing is left to do, and return the run's log."""
        self.settle()
        while (due := self.worker.next_due()) is not None:
            self.now = max(self.now, due)
            self.settle()
        return self.log(run_id)

    def start(self, workflow, payload=None, **options):
        """Trigger a run, and take it as far as it goes without time passing."""
        run_id = self.client.trigger(workflow, payload, **options)
        self.settle()
        return run_id

    def run(self, workflow, payload=None, **options):
        return self.finish(self.start(workflow, payload, **options))

    def log(self, run_id):
        return next(self.client.logs(run_id))

    def requests(self, run_id):
        """How many requests the run has cost, counted at the endpoint."""
        return sum(report.request.run.run_id == run_id for report in self.reports)
