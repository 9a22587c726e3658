"""Sets the project up for one scenario: empty tables, one workflow, a virtual clock and no network."""

import logging
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from unittest import mock

import responses
from django.apps import apps
from django.contrib.auth.models import Group
from django.db import connection, transaction
from django.test import override_settings
from django.urls import include, path

from workflow_app.engine.runs import children
from workflow_app.host import clock
from workflow_app.protocol import history
from workflow_app.records import writer

from .faults import Crash
from .workers import LEASE
from .workflow import CARRIER, Actor, carrier

_URLCONF = ModuleType("urls")
_URLCONF.urlpatterns = [
    path("actor/", Actor.as_view(), name="actor"),
    path("workflow/", include("workflow_app.urls")),
]
# Commits are real, but need not survive a power cut.
_NO_SYNC = {"sqlite": "PRAGMA synchronous = OFF", "postgresql": "SET synchronous_commit = off"}


class Listener(logging.Handler):
    """The app only logs some of its own errors, such as a failure to write the records."""

    def __init__(self, journal):
        super().__init__()
        self._journal = journal

    def emit(self, record):
        is_failed_attempt = hasattr(record, "step")
        if record.exc_info and record.exc_info[0] is not Crash and not is_failed_attempt:
            self._journal.complaints.append(self.format(record))


@contextmanager
def stage(journal, now, *, groups_are_large):
    with connection.cursor() as cursor:
        cursor.execute(_NO_SYNC[connection.vendor])
        with transaction.atomic():
            for model in (Group, *apps.get_app_config("workflow_app").get_models()):
                cursor.execute(f"DELETE FROM {model._meta.db_table}")
    with (
        override_settings(ROOT_URLCONF=_URLCONF, MIDDLEWARE=[], WORKFLOW={"LEASE": LEASE}),
        mock.patch.object(Actor, "journal", journal),
        mock.patch.object(children, "BATCH_LENGTH", 2),
        mock.patch.object(history, "LARGE_GROUP", 2 if groups_are_large else history.LARGE_GROUP),
        mock.patch.object(writer, "FEW", 1 if groups_are_large else writer.FEW),
        mock.patch.multiple(logging.getLogger("workflow_app"), handlers=[Listener(journal)], propagate=False),
        mock.patch.object(logging.getLogger("django.request"), "disabled", True),
        responses.RequestsMock(assert_all_requests_are_fired=False) as network,
        clock.replaced(now),
    ):
        network.add_callback("POST", CARRIER, partial(carrier, journal))
        yield
