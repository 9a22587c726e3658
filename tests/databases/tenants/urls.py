from django.db import connection
from django.urls import path

from tests.manual.pages import ROOT, python_code
from tests.workers.project.models import Write
from workflow_app import WorkflowView

exec(python_code(ROOT / "docs" / "middleware.md"), page := {})
Schema = page["Schema"]


class Child(WorkflowView):
    def workflow(self, context):
        return context.run("read", lambda: f"{connection.schema_name} has {Write.objects.count()}")


class Parent(WorkflowView):
    def workflow(self, context):
        context.run("write", lambda: Write.objects.create().pk, atomic=True)
        return context.invoke("child", Child).body


urlpatterns = [
    path("parent/", Parent.as_view(), name="parent"),
    path("child/", Child.as_view(), name="child"),
]
