from django.contrib import admin
from django.urls import path

from workflow_app import FlowControl, WorkflowView


class Greet(WorkflowView):
    def workflow(self, context):
        limit = FlowControl("greetings", parallelism=1)
        greeting = context.run("greet", lambda: "hello", atomic=True, flow_control=limit)
        context.sleep("pause", 0)
        return [greeting, context.wait_for_event("name", "name").event_data]


urlpatterns = [path("greet/", Greet.as_view()), path("admin/", admin.site.urls)]
