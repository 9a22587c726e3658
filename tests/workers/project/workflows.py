"""Workflows whose steps visit the test's desk, and go on when the test lets them."""

import ctypes
import os
import signal
import subprocess
import time
from functools import partial

from django.conf import settings
from django.db import connection, transaction

from workflow_app import FlowControl, StepSettings, WorkflowView, steps

from ..desk import visit
from .models import Write


class Visiting(WorkflowView):
    """The payload has the desk's address and, for the step under test, perhaps a key with its limits."""

    retry_delay = "0"

    def workflow(self, context):
        self.payload = context.request_payload
        self.context = context
        return self.steps(context)

    def visit(self, place="step"):
        return visit(self.payload["desk"], place, self.context.workflow_run_id, self.context.retried)

    def settings(self, suffix=""):
        if key := self.payload.get("key"):
            return StepSettings(FlowControl(key + suffix, **self.payload.get("limits", {"parallelism": 1})))
        return None


class OneStep(Visiting):
    def steps(self, context):
        return context.run("step", self.visit, self.settings())


class Quick(Visiting):
    def steps(self, context):
        return context.run("quick", os.getpid)


class Greets(Visiting):
    def steps(self, context):
        context.run("greet", lambda: context.logger.info("Hello"))


class After(Visiting):
    """The step under test follows a step of another kind."""

    def steps(self, context):
        before = {
            "nothing": lambda: None,
            "run": lambda: context.run("run", int),
            "sleep": lambda: context.sleep("sleep", 0),
            "group": lambda: context.parallel(steps.Run("left", int), steps.Run("right", int)),
            "call": lambda: context.call("call", url=f"{self.payload['desk']}/third-party"),
            "invoke": lambda: context.invoke("invoke", Quick, {}),
            "wait": lambda: context.wait_for_event("wait", context.workflow_run_id),
        }
        before[self.payload["after"]]()
        return context.run("step", self.visit, self.settings())


class TwoKeys(Visiting):
    def steps(self, context):
        members = [steps.Run(key, partial(self.visit, key), self.settings(key)) for key in "aaabbb"]
        return context.parallel(*members)


class ThenSleeps(Visiting):
    def steps(self, context):
        context.run("step", self.visit, self.settings())
        context.sleep("sleep", "1h")


class Calls(Visiting):
    def steps(self, context):
        return context.call("call", url=f"{self.payload['desk']}/third-party").status


class Fails(Visiting):
    def steps(self, context):
        context.run("charge", self.fail)

    def fail(self):
        raise ConnectionError("The bank is closed.\nCome back \x1b[31mtomorrow.")


class Kills(Visiting):
    def steps(self, context):
        context.run("step", lambda: os.kill(os.getpid(), signal.SIGKILL))


class KillsLater(Visiting):
    def steps(self, context):
        context.run("step", lambda: os.kill(self.visit("kill"), signal.SIGKILL))


class HoldsTheGil(Visiting):
    def steps(self, context):
        return context.run("step", self.hold, self.settings())

    def hold(self):
        self.visit("gil")
        ctypes.PyDLL(None).sleep(self.payload["seconds"])
        return os.getpid()


class Grows(Visiting):
    def steps(self, context):
        return context.run("step", lambda: len(b"x" * self.payload["megabytes"] * 2**20) and os.getpid())


class Patched(Visiting):
    """Its second release has a step more."""

    def steps(self, context):
        context.run("first", int)
        if getattr(settings, "RELEASE", 1) > 1 and context.patched("more"):
            context.run("more", int)
        context.sleep("pause", 0.1)
        return context.run("step", self.visit)


class Writes(Visiting):
    """It visits before, inside and right after the transaction of an atomic step."""

    def steps(self, context):
        self.visit("before")
        return context.run("write", self.write, atomic=True)

    def write(self):
        Write.objects.create(run_id=self.context.workflow_run_id)
        transaction.on_commit(partial(self.visit, "committed"))
        return self.visit("inside")


class Counts(Visiting):
    """Each of its steps reads and then writes, which SQLite's default transactions cannot do side by side."""

    def steps(self, context):
        return [context.run("count", self.count, atomic=True) for _ in range(3)]

    def count(self):
        earlier = Write.objects.count()
        Write.objects.create(run_id=self.context.workflow_run_id)
        return earlier


class ReadsIsolation(Visiting):
    def steps(self, context):
        self.visit("before")
        return context.run("read", self.read, atomic=True)

    def read(self):
        self.visit("inside")
        with connection.cursor() as cursor:
            cursor.execute("SHOW transaction_isolation")
            return cursor.fetchone()[0]


class Waits(Visiting):
    def steps(self, context):
        context.wait_for_event("wait", self.payload["event"])


class Converts(Visiting):
    """Its step starts a program that never ends, and leaves others behind that do."""

    def steps(self, context):
        context.run("step", self.convert, timeout=self.payload.get("timeout"))

    def convert(self):
        program = subprocess.Popen(["sleep", "120"])
        visit(self.payload["desk"], "program", str(program.pid), 0)
        program.wait()


class LeavesHelpers(Visiting):
    def steps(self, context):
        context.run("step", self.render)

    def render(self):
        helper = int(subprocess.check_output(["sh", "-c", "true & echo $!"]))
        while os.path.exists(f"/proc/{helper}"):  # as a zombie does
            time.sleep(0.01)
