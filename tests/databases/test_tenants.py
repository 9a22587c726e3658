"""The real django-tenants, with the middleware that the manual gives for it."""

import pytest

from tests.support.processes import Deployment, database_settings
from workflow_app import Client

SHARED = ["django_tenants", "django.contrib.contenttypes", "tests.databases.tenants", "workflow_app"]
OF_EACH_TENANT = ["tests.workers.project"]

# The tenants' app has no migrations, so its table is made here.
CREATE_TENANTS = """
from django.db import connection
for name in ("acme", "globex"):
    with Customer.objects.create(schema_name=name), connection.schema_editor() as editor:
        editor.create_model(Write)
"""


@pytest.fixture
def project(server, request):
    with Deployment(database_settings(server.create_database(request.node.name[:60]))) as project:
        database = {**project.settings["DATABASES"]["default"], "CONN_MAX_AGE": 60}
        project.settings.update(
            DATABASES={"default": {**database, "ENGINE": "django_tenants.postgresql_backend"}},
            DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
            INSTALLED_APPS=SHARED + OF_EACH_TENANT,
            SHARED_APPS=SHARED,
            TENANT_APPS=OF_EACH_TENANT,
            TENANT_MODEL="tenants.Customer",
            TENANT_DOMAIN_MODEL="tenants.Domain",
            TENANT_LIMIT_SET_CALLS=True,
            DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
            ROOT_URLCONF="tests.databases.tenants.urls",
        )
        project.configure(MIDDLEWARE=["tests.databases.tenants.urls.Schema"])
        yield project


def test_tenants_are_migrated_and_one_worker_serves_each_in_its_schema(project):
    project.manage("migrate_schemas", "--shared", "--run-syncdb")
    project.manage("shell", "--command", CREATE_TENANTS)
    assert "globex" in project.manage("migrate_schemas")

    for run_id, schema in enumerate(["acme", "globex"]):
        project.manage("tenant_command", "trigger_workflow", "parent", f"--run-id={run_id}", "-s", schema)
    project.manage("workflow_worker", "--burst", "--concurrency=1")

    assert sorted(log.result for log in Client().logs() if "parent" in log.url) == [
        "acme has 1",
        "globex has 1",
    ]


def test_a_check_refuses_the_app_as_a_tenants_own(project):
    project.settings.update(SHARED_APPS=SHARED[:-1], TENANT_APPS=[*OF_EACH_TENANT, "workflow_app"])

    output = project.manage("check", status=1)

    assert "(workflow_app.E008)" in output
    assert "(workflow_app.E012)" in output
