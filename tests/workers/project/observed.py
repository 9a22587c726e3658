"""Workflows that hand over what their worker's tracer and error tracker hold in memory."""

from .models import Write
from .workflows import Visiting

STARTUP_CODE = "from tests.workers.project import observers\n"


class Traced(Visiting):
    def steps(self, context):
        context.run("here", Write.objects.count)
        if self.payload.get("has_child"):
            context.invoke("child", Traced, {}, queue="other")


class Observations(Visiting):
    def steps(self, context):
        from . import observers

        return context.run("read", observers.read)
