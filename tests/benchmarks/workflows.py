import time

import django
from django.urls import path

from workflow_app import FlowControl, StepSettings, WorkflowView, steps

from . import measuring

if django.VERSION < (6,):
    from django_tasks import task
else:
    from django.tasks import task

LOOSE = StepSettings(FlowControl("loose", parallelism=1000))
TWO_LOOSE = StepSettings([FlowControl("loose", parallelism=1000), FlowControl("fast", rate=100_000)])
FIVE = StepSettings(FlowControl("five", parallelism=5))


class Count(WorkflowView):
    settings = None

    def workflow(self, context):
        total = 0
        for number in range(context.request_payload):
            total += context.run("step", lambda: number, self.settings)  # noqa: B023
        return total


class Slow(WorkflowView):
    def workflow(self, context):
        def wait():
            began = time.time()
            time.sleep(0.1)
            return [began, time.time()]

        return context.run("step", wait, FIVE)


class Spread(WorkflowView):
    def workflow(self, context):
        children, parallelism = context.request_payload
        results = context.map("all", "count", [1] * children, parallelism=parallelism)
        return sum(result.body == 0 for result in results)


class Runs(WorkflowView):
    def workflow(self, context):
        members = (steps.Run(f"member {n}", lambda n=n: n) for n in range(context.request_payload))
        return context.parallel(*members)


class Invokes(WorkflowView):
    def workflow(self, context):
        members = (steps.Invoke(f"member {n}", "echo", n) for n in range(context.request_payload))
        return [result.body for result in context.parallel(*members)]


class Echo(WorkflowView):
    def workflow(self, context):
        return context.run("step", lambda: context.request_payload)


class Agent(WorkflowView):
    def workflow(self, context):
        done, turns, every = context.request_payload
        done += sum(context.run("turn", lambda: 1) for _ in range(every))
        return done if done >= turns else context.continue_as_new([done, turns, every])


@task
def nothing(count):
    return measuring.note_task(count)


urlpatterns = [
    path("runs", Runs.as_view(), name="group-of-Run"),
    path("invokes", Invokes.as_view(), name="group-of-Invoke"),
    path("echo", Echo.as_view(), name="echo"),
    path("spread", Spread.as_view(), name="spread"),
    path("agent", Agent.as_view(), name="agent"),
    path("count", Count.as_view(), name="count"),
    path("limited", Count.as_view(settings=LOOSE), name="limited"),
    path("narrow", Count.as_view(settings=FIVE), name="narrow"),
    path("twice", Count.as_view(settings=TWO_LOOSE), name="twice"),
    path("slow", Slow.as_view(), name="slow"),
]
