import io

import pytest
from django.core.checks import run_checks
from django.core.management import call_command
from django.db import connections

from workflow_app import WorkflowView
from workflow_app.models import WorkflowRun

EMBEDDED = {"BROKER": "embedded", "KEEP": "30d"}
QSTASH = {
    "BROKER": "qstash",
    "KEEP": None,
    "QSTASH_TOKEN": "token",
    "CURRENT_SIGNING_KEY": "key",
    "BASE_URL": "https://shop.example.com",
}


def problems():
    found = run_checks(tags=["workflow_app"], include_deployment_checks=True)
    return {each.id.removeprefix("workflow_app."): str(each) for each in found}


@pytest.fixture
def database(settings, monkeypatch):
    settings.WORKFLOW = EMBEDDED

    def pretend(vendor, **options):
        monkeypatch.setattr(connections["default"], "vendor", vendor)
        monkeypatch.setitem(connections["default"].settings_dict, "OPTIONS", options)

    return pretend


@pytest.mark.parametrize(
    "given",
    [
        EMBEDDED,
        QSTASH,
        {**EMBEDDED, "API_TOKEN": "x" * 32},
        {**QSTASH, "QSTASH_URL": "http://127.0.0.1:8080", "BASE_URL": "http://localhost:8000"},
    ],
)
def test_sound_settings_pass(settings, given):
    settings.WORKFLOW = given
    assert problems() == {}


@pytest.mark.parametrize(
    ("given", "number", "advice"),
    [
        (None, "E001", "must be a dict"),
        ({"base_url": ""}, "E002", "Did you mean 'BASE_URL'?"),
        ({"UPSTASH_WORKFLOW_URL": ""}, "E002", "Did you mean 'BASE_URL'?"),
        ({7: ""}, "E002", "The keys are BROKER, "),
        ({"DATABASE": "replica"}, "E003", "'replica' is not in DATABASES"),
        ({**QSTASH, "QSTASH_TOKEN": " "}, "E004", "QSTASH_TOKEN"),
        ({**QSTASH, "BASE_URL": None}, "E005", "UPSTASH_WORKFLOW_URL"),
        ({**QSTASH, "CURRENT_SIGNING_KEY": ""}, "E006", "QSTASH_CURRENT_SIGNING_KEY"),
        ({"KEEP": 60}, "W003", "'embedded' only by"),
        ({"BROKER": "embedded"}, "W007", "to None if you mean"),
        ({"KEEP": "a month"}, "E003", "not a duration"),
        ({**QSTASH, "BROKER": None}, "W003", "'qstash' only by"),
        *[
            ({**QSTASH, "BASE_URL": f"http://{host}"}, "W004", "public address")
            for host in ("localhost:8000", "127.0.0.1", "[::1]", "10.0.0.5", "web", "app.internal")
        ],
        ({**EMBEDDED, "API_TOKEN": "short"}, "W005", "at least 32"),
    ],
)
def test_a_bad_setting_gives_one_message(settings, given, number, advice):
    settings.WORKFLOW = given
    assert list(problems()) == [number]
    assert advice in problems()[number]


@pytest.mark.parametrize(
    ("given", "numbers"), [(EMBEDDED, ["E007"]), (QSTASH, []), ({**QSTASH, "API_TOKEN": "x" * 32}, ["E007"])]
)
def test_only_the_engine_minds_mysql(database, settings, given, numbers):
    database("mysql")
    settings.WORKFLOW = given
    assert list(problems()) == numbers


@pytest.mark.django_db
def test_a_router_must_let_the_tables_in_unless_they_are_within_reach(settings):
    class Router:
        def allow_migrate(self, db, app_label, **hints):
            return app_label != "workflow_app"

    settings.WORKFLOW, settings.DATABASE_ROUTERS = EMBEDDED, [Router()]
    assert run_checks(tags=["workflow_app"]) == []
    assert "E008" in problems()

    with connections["default"].cursor() as cursor:
        cursor.execute(f"ALTER TABLE {WorkflowRun._meta.db_table} RENAME TO elsewhere")
    assert [each.id for each in run_checks(tags=["workflow_app"])] == ["workflow_app.E008"]


@pytest.mark.parametrize(
    ("given", "apps", "numbers"),
    [
        (EMBEDDED, ["shop"], []),
        (EMBEDDED, ["workflow_app"], ["E012"]),
        (EMBEDDED, ["workflow_app.apps.WorkflowAppConfig"], ["E012"]),
        (QSTASH, ["workflow_app"], []),
    ],
)
def test_the_engine_cannot_be_an_app_of_each_tenant(settings, given, apps, numbers):
    settings.WORKFLOW, settings.TENANT_APPS = given, apps
    assert list(problems()) == numbers

    settings.TENANT_APPS, settings.HAS_MULTI_TYPE_TENANTS = [], True
    settings.TENANT_TYPES = {"public": {"APPS": ["workflow_app"]}, "shop": {"APPS": apps}}
    assert list(problems()) == numbers


async def coroutine(self, context): ...


def generator(self, context):
    yield


@pytest.mark.parametrize(
    ("attributes", "number"),
    [
        ({}, "E009"),
        ({"workflow": coroutine}, "E010"),
        ({"workflow": generator}, "E010"),
        ({"workflow": lambda self, context: None, "retry_delay": 1000}, "E011"),
    ],
)
def test_a_workflow_that_cannot_run_is_named(routes, settings, attributes, number):
    settings.WORKFLOW = EMBEDDED
    routes.serve(type("Faulty", (WorkflowView,), attributes))
    assert list(problems()) == [number]
    assert "Faulty" in problems()[number]


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({}, ["W001"]),
        ({"transaction_mode": "immediate"}, ["W002"]),
        ({"transaction_mode": "EXCLUSIVE", "init_command": "pragma journal_mode = wal;"}, []),
    ],
)
def test_sqlite_must_be_set_up_to_share(database, options, numbers):
    database("sqlite", **options)
    assert list(problems()) == numbers


@pytest.mark.parametrize(
    ("pool", "size"), [(True, 4), ({"min_size": 9}, 9), ({"min_size": 2, "max_size": 23}, 23)]
)
def test_a_pool_must_have_a_connection_for_each_step(database, pool, size):
    database("postgresql", pool=pool)
    assert f"has {size} connections" in problems()["W006"]
    assert "{'max_size': 24}" in problems()["W006"]

    database("postgresql", pool={"max_size": 24})
    assert problems() == {}


@pytest.mark.parametrize("deploy", [False, True])
def test_warnings_appear_only_with_deploy(deploy):
    out = io.StringIO()
    call_command("check", tags=["workflow_app"], deploy=deploy, stdout=out, stderr=out)
    assert ("workflow_app.W003" in out.getvalue()) is deploy
