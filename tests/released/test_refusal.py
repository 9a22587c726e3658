"""A worker of an earlier release would misread the migrated rows."""

import time
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.core.management import CommandError
from django.db import connection

from workflow_app.models import EngineWorker

MIGRATION = import_module("workflow_app.migrations.0003_task_attempts").Migration


def test_the_migration_refuses_while_a_worker_is_alive(db):
    refuse, editor = MIGRATION.operations[0].code, SimpleNamespace(connection=connection)
    EngineWorker.objects.create(id="gone", host="old", pid=6, alive_until=time.time() - 1)
    refuse(apps, editor)

    EngineWorker.objects.create(id="alive", host="old", pid=7, alive_until=time.time() + 30)

    with pytest.raises(CommandError, match=r"Stop the workers .*: old:7\."):
        refuse(apps, editor)
