import time

from django.contrib.auth.models import Group

from workflow_app import WorkflowView


class Floods(WorkflowView):
    def workflow(self, context):
        began = context.run("begin", time.time)
        context.run("emit", lambda: any(context.emit("token ") for _ in range(context.request_payload)))
        return context.run("end", time.time) - began


class Ticks(WorkflowView):
    def workflow(self, context):
        def tick():
            for _ in range(context.request_payload):
                context.emit(time.time())
                time.sleep(0.02)

        context.run("tick", tick)


class Fills(WorkflowView):
    def workflow(self, context):
        # A workflow that changes its payload in a step is replayed after each, as after a slow one.
        payload = context.request_payload
        fill = (lambda rows: payload.append(None)) if payload is not None else len
        return context.batches("fill", Group.objects.all(), fill, size=1, atomic=True)
