"""Workflows for what passes from a step to the code after it."""

from django.db import connection

from .models import Write
from .untidy import change_state, state
from .workflows import Visiting


class SlowAfterStep(Visiting):
    def steps(self, context):
        def charge():
            Write.objects.create(run_id=context.workflow_run_id)

        context.run("charge", charge, timeout=context.request_payload.get("timeout"))
        self.visit()
        return context.run("ship", lambda: "shipped")


class UntidyThenCurious(Visiting):
    def steps(self, context):
        if context.request_payload.get("sets_up"):
            connection.tenant = "bob"
        return [
            context.run("before", state),
            context.run("change", change_state),
            context.run("after", state),
        ]


class ManySteps(Visiting):
    def steps(self, context):
        for _ in range(self.payload["steps"]):
            context.run("step", int)
