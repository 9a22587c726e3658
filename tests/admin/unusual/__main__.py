"""Walks the admin with naive times, German numbers, its own user model and site, and two databases."""

import re
from types import ModuleType

import django
from django.conf import settings

from project import settings as demo

urls = ModuleType("urls")
settings.configure(
    **{name: getattr(demo, name) for name in ("SECRET_KEY", "MIDDLEWARE", "TEMPLATES", "STATIC_URL")},
    ALLOWED_HOSTS=["testserver"],
    AUTH_USER_MODEL="unusual.Person",
    DATABASES={
        alias: {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"} for alias in ("default", "flows")
    },
    INSTALLED_APPS=[*(app for app in demo.INSTALLED_APPS if app != "project.shop"), __package__],
    LANGUAGE_CODE="de",
    MIGRATION_MODULES=dict.fromkeys(["admin", "auth", "contenttypes", "sessions", "workflow_app"]),
    ROOT_URLCONF=urls,
    TIME_ZONE="Asia/Kolkata",
    USE_THOUSAND_SEPARATOR=True,
    USE_TZ=False,
    WORKFLOW={"DATABASE": "flows"},
)
django.setup()


class OwnDatabase:
    def allow_migrate(self, alias, app_label, **_):
        return (alias == "flows") == (app_label == "workflow_app")


def walk():
    from django.contrib import admin
    from django.contrib.admin.models import LogEntry
    from django.core.management import call_command
    from django.db import connections, router
    from django.test import Client
    from django.urls import path

    from workflow_app import WorkflowView
    from workflow_app.admin import WorkflowRunAdmin
    from workflow_app.engine.worker.dispatcher import InlineWorker
    from workflow_app.models import WorkflowRun
    from workflow_app.views import deliver

    from .models import Person

    class Approval(WorkflowView):
        def workflow(self, context):
            context.run("first", list, retries=1)
            context.wait_for_event("review", "reviewed")

    site = admin.AdminSite("office")
    site.register(WorkflowRun, WorkflowRunAdmin)
    urls.urlpatterns = [path("office/", site.urls), path("approval/", Approval.as_view())]
    router.routers = [OwnDatabase()]
    for alias in settings.DATABASES:
        call_command("migrate", database=alias, run_syncdb=True, verbosity=0)
    with connections["flows"].cursor() as cursor:  # ids that have a thousands separator
        cursor.execute("INSERT INTO sqlite_sequence VALUES ('workflow_app_workflowrun', 4999)")
        cursor.execute("INSERT INTO sqlite_sequence VALUES ('workflow_app_delivery', 4999)")
    Approval.trigger(label="vip")
    list(InlineWorker(deliver).deliver_due())

    browser = Client()
    browser.force_login(Person.objects.create(email="operator@example.com", is_superuser=True))

    def get(page):
        response = browser.get(f"/office/workflow_app/workflowrun/{page}")
        assert response.status_code == 200, page
        return response.content.decode()

    assert "/5000/change/" in get("?label=vip&created=hour&q=vip")
    assert "replay_delivery 5000" in get("5000/change/")
    assert re.search(r'<rect class="wf-bar-waiting" x="[\d.]+%" width="[\d.]+%"', get("5000/change/"))
    for page in ("flow-control/", "5000/notify/", "5000/value/1/", "?attention=overdue"):
        get(page)
    for page in ("failures/", "5000/cancel/", "?key=any", "flow-control/limit/?key=any"):
        get(page)
    for action in ("cancel", "refresh"):
        browser.post(f"/office/workflow_app/workflowrun/5000/{action}/")
    assert "Canceled the run." in get("5000/history/")
    assert re.search(r'<rect x="231" y="0" width="8" height="40">', get("overview/"))
    print(*(entry.change_message for entry in LogEntry.objects.order_by("id")), sep="\n")


walk()
