"""One project with a second alias, a router, ``USE_TZ`` off and a custom user model."""

import json

import pytest

from project import settings as demo
from tests.support.processes import PATIENCE, Deployment, database_settings

APP = "tests.workers.unusual"
CONTRIB = ["admin", "auth", "contenttypes", "sessions", "messages"]


@pytest.fixture(scope="module")
def seen(deploy, database, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unusual")
    databases = {alias: database_settings(f"sqlite:///{folder / alias}") for alias in ("default", "replica")}
    settings = {
        "INSTALLED_APPS": [*(f"django.contrib.{app}" for app in CONTRIB), "workflow_app", APP],
        "MIGRATION_MODULES": dict.fromkeys(CONTRIB),
        "MIDDLEWARE": demo.MIDDLEWARE,
        "TEMPLATES": demo.TEMPLATES,
        "ALLOWED_HOSTS": ["testserver"],
        "STATIC_URL": "static/",
        "DATABASES": {**databases, "workflows": database},
        "DATABASE_ROUTERS": [f"{APP}.routers.Router"],
        "WORKFLOW": {"DATABASE": "workflows"},
        "USE_TZ": False,
        "TIME_ZONE": "Asia/Kathmandu",
        "AUTH_USER_MODEL": "unusual.Member",
    }
    with deploy(), Deployment(database, f"{APP}.urls", **settings) as project:
        output = project.manage("shell", "--no-imports", "-c", f"from {APP}.tour import tour; tour()")
    assert len(output.splitlines()) == 1, output
    return json.loads(output)


def test_runs_and_their_records_live_on_the_second_alias_whatever_the_router_says(seen):
    assert seen["result"] == ["hello", "world"]
    assert seen["steps"] == ["greet", "pause", "name"]
    assert [table for table in seen["tables"] if table.startswith("workflow_app")] == []


def test_a_trigger_follows_the_callers_transaction_on_either_alias(seen):
    assert seen["states"] == {"wfr_greeted": "succeeded", "wfr_waiting": "waiting"}


def test_without_use_tz_records_are_in_local_time(seen):
    assert 0 <= seen["age"] < PATIENCE


def test_a_custom_user_sees_the_runs_in_the_admin(seen):
    assert ["wfr_greeted" in page for page in seen["pages"]] == [True, True]
