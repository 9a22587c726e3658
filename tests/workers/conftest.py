"""These tests have a database of their own, of the kind that DATABASE_URL names."""

import os
from contextlib import ExitStack, contextmanager, nullcontext

import pytest
from django.apps import apps
from django.conf import settings
from django.db import connection

from tests.support.processes import Deployment, database_settings, default_database

from .desk import Desk
from .project.models import Write
from .runs import Runs


@contextmanager
def _postgresql_database():
    server = {**settings.DATABASES["default"], "NAME": "postgres"}
    name = f"test_workers_{os.getpid()}"

    def execute(statement):
        with default_database(server), connection.cursor() as cursor:
            cursor.execute(statement)

    execute(f"CREATE DATABASE {name}")
    try:
        yield {**server, "NAME": name}
    finally:
        execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(scope="session")
def database(django_db_blocker, tmp_path_factory):
    """Its settings. It is migrated."""
    if connection.vendor == "postgresql":
        made = _postgresql_database()
    else:
        made = nullcontext(database_settings(f"sqlite:///{tmp_path_factory.mktemp('workers')}/db.sqlite3"))
    with ExitStack() as stack:
        with django_db_blocker.unblock():
            database = stack.enter_context(made)
            with Deployment(database) as deployment:
                deployment.migrate()
        yield database
        with django_db_blocker.unblock():
            stack.close()


@pytest.fixture(scope="session")
def deploy(database, django_db_blocker):
    """Makes a deployment whose tables are empty."""

    @contextmanager
    def deploy():
        with django_db_blocker.unblock(), Deployment(database) as deployment:
            with connection.cursor() as cursor:
                for model in [*apps.get_app_config("workflow_app").get_models(), Write]:
                    cursor.execute(f"DELETE FROM {model._meta.db_table}")
            yield deployment
            for process in deployment.processes:
                print(process.output)  # shown if the test has failed

    return deploy


@pytest.fixture
def deployment(deploy):
    with deploy() as deployment:
        yield deployment


@pytest.fixture
def desk():
    with Desk() as desk:
        yield desk


@pytest.fixture
def runs(desk):
    return Runs(desk)
