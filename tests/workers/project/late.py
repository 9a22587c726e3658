"""A step whose function is called only once the test lets it."""

import time
from contextlib import contextmanager

from workflow_app.middleware import Middleware

from ..desk import visit
from .workflows import Visiting


class Detour(Middleware):
    @contextmanager
    def around_step(self, context, name):
        visit(context.request_payload["desk"], "detour", context.workflow_run_id, context.retried)
        yield


class TellsTime(Visiting):
    def steps(self, context):
        return context.run("step", time.monotonic, self.settings())
