"""Deletes the files of large values that nothing refers to any more.

A reference is copied to wherever its value goes: to a parent, a rerun, the outbox or a waiter. So no list of
owners is kept, and the tables are searched instead.
"""

import re
from binascii import a2b_base64
from collections.abc import Iterator
from contextlib import suppress

from django.apps import apps
from django.db import models, reset_queries

from ..brokers import get_broker
from ..brokers.features import Feature
from ..brokers.results import RunFilter
from ..codecs import files
from ..conf import conf
from ..engine.pruning import Retention, has_tables
from ..host import clock
from ..models import EngineEntry, RecordedEntry, WorkflowRun
from ..reporting.reports import RunState

BATCH_LENGTH = 200

# No shorter one could hold a reference.
_BASE64 = re.compile("[A-Za-z0-9+/]{180,}={0,2}")


class StoredFiles:
    """Made before anything is pruned, so that it knows which files the pruned runs had."""

    def __init__(self, retention: Retention) -> None:
        self._retention = retention
        # Without records, nothing lists every run that QStash still has.
        self._files = sorted(files.listing()) if Feature.LOCAL_RUNS.is_active or conf.RECORD else []
        self._published = _in_use() if self._files else set()

    def prune(self) -> Iterator[int]:
        if not self._files:
            return
        in_use = self._published if self._retention.dry_run else _in_use()
        for name, path in self._files:
            if name not in in_use and self._is_spent(name, path):
                if not self._retention.dry_run:
                    files.storage().delete(path)
                yield 1

    def _is_spent(self, name: str, path: str) -> bool:
        # One that nothing has referred to may belong to an attempt or a transaction that is still going.
        before = min(self._retention.cutoff, clock.now() - conf.DELIVERY_TIMEOUT)
        if name.startswith("event") and not Feature.LOCAL_RUNS.is_active:
            # QStash keeps an event for a run that has not waited yet, and does not list it.
            oldest = WorkflowRun.objects.order_by("created_at").values_list("created_at", flat=True).first()
            before = min(before, oldest.timestamp()) if oldest else before
        elif name in self._published:
            return True
        try:
            return files.storage().get_modified_time(path).timestamp() < before
        except Exception as error:
            if files.is_missing(path, error):  # another prune was quicker
                return False
            raise


def _in_use() -> set[str]:
    # A reference moves from the other tables into a history or a run's record, so those are searched last.
    tables = sorted(
        apps.get_app_config("workflow_app").get_models(),
        key=lambda model: model in (EngineEntry, RecordedEntry, WorkflowRun),
    )
    names = {name for model in tables for text in _texts(model) for name in _names_in(text)}
    if not Feature.LOCAL_RUNS.is_active:  # the records are only a cache
        for state in (RunState.RUNNING, RunState.FAILED):
            for log in get_broker().logs(RunFilter(state=state)):
                stored = [log.stored_payload, *(step.entry.out or "" for step in log.steps)]
                names.update(name for text in stored for name in _names_in(text))
    return names


def _texts(model: type[models.Model]) -> Iterator[str]:
    columns = [
        f.name for f in model._meta.concrete_fields if isinstance(f, models.TextField | models.JSONField)
    ]
    if not columns or (model._meta.required_db_features and not has_tables()):
        return
    rows = model._default_manager.order_by("pk").values_list("pk", *columns)
    batch = list(rows[:BATCH_LENGTH])
    while batch:
        yield from (str(value) for row in batch for value in row[1:])
        reset_queries()
        batch = list(rows.filter(pk__gt=batch[-1][0])[:BATCH_LENGTH])


def _names_in(text: str) -> Iterator[str]:
    """An entry is in base64, and an event's data inside it is so again."""
    yield from files.NAME.findall(text)
    for encoded in _BASE64.findall(text):
        with suppress(ValueError):
            yield from _names_in(a2b_base64(encoded).decode())
