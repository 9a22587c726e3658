import subprocess
import sys

import pytest
from django.core.management import call_command

import workflow_app


def test_every_export_loads_before_django_is_set_up():
    code = "import sys; from workflow_app import *; assert 'workflow_app.models' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, env={})


def test_a_name_that_is_no_export_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Workflow"):
        workflow_app.Workflow  # noqa: B018


def test_no_migration_is_missing(db):
    call_command("makemigrations", check=True, dry_run=True, verbosity=0)
