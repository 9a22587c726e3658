import base64
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any

from django.db import migrations, models
from django.db.models import Q
from django.db.models.functions import Substr

import workflow_app.models.base

UNDONE_TEXT = " Its saga was undone, so the run can be restarted, but not resumed."
UNDOES, UNDOING, UNDONE = 2, 4, 5
LAST_STEP = 2**31 - 1


def _chunks(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while chunk := list(islice(rest, 400)):
        yield chunk


class Tables:
    def __init__(self, apps: Any, alias: str) -> None:
        names = ("EngineRun", "EngineEntry", "EngineMessage", "EngineEvent", "EngineTurn", "EngineKey")
        self.runs, self.entries, self.messages, self.events, self.turns, self.keys = (
            apps.get_model("workflow_app", name).objects.using(alias) for name in names
        )
        self.records, self.steps, self.schedules = (
            apps.get_model("workflow_app", name).objects.using(alias)
            for name in ("WorkflowRun", "RunStep", "WorkflowSchedule")
        )


def move_rows(apps: Any, schema_editor: Any) -> None:
    """Only the rows that have something to move are written, so most runs are not."""
    if schema_editor.connection.features.supports_partial_indexes:
        tables = Tables(apps, schema_editor.connection.alias)
        identities = _join_rows(tables)
        _name_parents(tables, identities)
        _note_undoing(tables)
        _keep_starts(tables)
        _give_schedules_their_keys(tables)
        tables.events.filter(event_id__startswith="\t").update(key=Substr("event_id", 2), event_id="")
        for owner in set(tables.events.values_list("owner", flat=True)) & identities.keys():
            tables.events.filter(owner=owner).update(owner=identities[owner])
        # They leave their lines, which a pause may hold back.
        timers = tables.messages.filter(kind="wait", details={})
        timers.filter(state="queued").update(state="ready")
        timers.update(kind="deadline")
        cancels = tables.messages.filter(kind="chore", details__contains='"name":"cancel"')
        cancels.filter(state="queued").update(state="ready")
        cancels.update(lane="calls")


def _join_rows(tables: Tables) -> dict[str, str]:
    """Returns the identity of each row that is not the first of its run."""
    runs = tables.runs
    earlier = dict(runs.exclude(resumed_as="").values_list("resumed_as", "id"))
    for run_ids in _chunks(set(runs.filter(state="continued").values_list("run_id", flat=True))):
        rows = runs.filter(run_id__in=run_ids).order_by("run_id", "created_ms")
        for one, following in pairwise(rows.values_list("id", "run_id", "state").iterator()):
            if one[1:] == (following[1], "continued"):
                earlier[following[0]] = one[0]
    # Only the records knew of a restart. One row has one successor, and any other is a rerun.
    followed = set(earlier.values())
    retries = tables.records.filter(origin__state="failed", origin__is_discarded=False).order_by("id")
    for pair in retries.values_list("origin__run_id", "origin__created_ms", "run_id", "created_ms"):
        old, new = (
            runs.filter(run_id=run_id, created_ms=ms or 0).first() for run_id, ms in (pair[:2], pair[2:])
        )
        if old and new and old.id not in followed and not _shares_results(tables, old.id, new.id):
            earlier[new.id] = old.id
            followed.add(old.id)
    later, identities = {old: new for new, old in earlier.items()}, {}
    for first in later.keys() - earlier.keys():
        pks = [later[first]]
        while pks[-1] in later:
            pks.append(later[pks[-1]])
        identities.update(dict.fromkeys(pks, first))
        for some in _chunks(pks):
            runs.filter(id__in=some).update(first_id=first)
    return identities


def _shares_results(tables: Tables, old: str, new: str) -> bool:
    """As a rerun from a later step does."""
    second = tables.entries.filter(run=new, position=1).values("message_id")
    return bool(tables.entries.filter(run=old, message_id__in=second).exists())


def _name_parents(tables: Tables, identities: dict[str, str]) -> None:
    """Of the children that may go on, and of the rows that lead to them."""
    children = tables.runs.exclude(parent="").filter(parent_identity=None).values_list("id", "parent")
    rows = list(children.filter(Q(ended_at=None) | Q(dlq_id__isnull=False)))
    while rows:
        by_parent = defaultdict(list)
        for pk, parent in rows:
            by_parent[parent].append(pk)
        for parent, pks in by_parent.items():
            for some in _chunks(pks):
                tables.runs.filter(id__in=some).update(parent_identity=identities.get(parent, parent))
        rows = [row for some in _chunks(by_parent) for row in children.filter(id__in=some)]


def _note_undoing(tables: Tables) -> None:
    """Where a saga began was not kept, so a run that has undone one can be rerun only from its first step."""
    in_sagas = tables.runs.filter(care__gte=UNDOES)
    undone = set(in_sagas.filter(care__gte=UNDOING).values_list("id", flat=True))
    for pk, failure in in_sagas.filter(state="failed").values_list("id", "failure").iterator():
        body = base64.b64decode(failure["body"]).decode(errors="replace")
        if UNDONE_TEXT in body:
            in_sagas.filter(id=pk).update(care=UNDONE)
        if UNDONE_TEXT in body or json.dumps("UndoFailed") in body:
            undone.add(pk)
    for some in _chunks(undone):
        in_sagas.filter(id__in=some).update(undone=[[1, LAST_STEP]])
    # Of the records' steps that call a function, only an undo has a subject.
    undos = tables.steps.filter(kind="Run").exclude(subject="").order_by()
    last_undos = undos.values_list("run__run_id", "run__created_ms").annotate(models.Max("number"))
    for run_id, created_ms, last in last_undos if in_sagas.exists() else ():
        in_sagas.filter(run_id=run_id, created_ms=created_ms or 0, undone=None).update(undone=[[1, last]])


def _give_schedules_their_keys(tables: Tables) -> None:
    for name, run_id, definition in tables.schedules.exclude(last_run_id="").values_list(
        "name", "last_run_id", "definition"
    ):
        run = tables.runs.filter(run_id=run_id).order_by("created_ms").last()
        if run and definition.get("overlap") != "allow":
            identity, key = run.first_id or run.id, f"\tschedule {name}"
            rows = tables.runs.filter(Q(id=identity) | Q(first_id=identity))
            rows.update(exclusive_key=key)
            if rows.filter(ended_at=None).exists():
                tables.turns.create(id=identity, key=key, identity=identity, holds=True)


def _keep_starts(tables: Tables) -> None:
    """Those of a fixed window count from its beginning, as they did."""
    for key in tables.keys.filter(window_count__gt=0).iterator():
        if key.last_start + (key.pinned_period or key.period) > time.time():
            tables.keys.filter(key=key.key).update(
                starts=[[key.last_start, key.last_start, key.window_count]]
            )


def _index(name: str, *fields: str, **where: object) -> models.Index:
    return models.Index(fields=fields, name=name, condition=models.Q(**where) if where else None)


class Migration(migrations.Migration):
    dependencies = [("workflow_app", "0003_task_attempts")]

    operations = [
        migrations.AddField("enginerun", "first_id", models.CharField(max_length=40, null=True)),
        migrations.AddField("enginerun", "parent_identity", models.CharField(max_length=40, null=True)),
        migrations.AddField("enginerun", "exclusive_key", models.CharField(max_length=255, null=True)),
        migrations.AddField("enginerun", "awaits_key", models.BooleanField(null=True)),
        migrations.AddField("enginerun", "is_paused", models.BooleanField(null=True)),
        migrations.AddField("enginerun", "undone", workflow_app.models.base.JSONText(null=True)),
        migrations.AddField("enginerun", "suspended", workflow_app.models.base.JSONText(null=True)),
        migrations.AddField("engineevent", "key", models.CharField(max_length=255, null=True)),
        migrations.CreateModel(
            "EngineTurn",
            [
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                ("key", models.CharField(max_length=255)),
                ("identity", models.CharField(max_length=40)),
                ("holds", models.BooleanField(default=False)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "required_db_features": ["supports_partial_indexes"],
                "indexes": [
                    _index("workflow_turn_order", "key", "holds", "id"),
                    _index("workflow_turn_run", "identity"),
                ],
            },
        ),
        migrations.AddIndex(
            "enginerun", _index("workflow_run_rows", "first_id", "created_ms", "id", first_id__isnull=False)
        ),
        migrations.AddIndex(
            "enginerun",
            _index("workflow_run_children", "parent_identity", "ended_at", parent_identity__isnull=False),
        ),
        migrations.AddConstraint(
            "engineevent",
            models.UniqueConstraint(
                fields=["owner", "key"], condition=Q(key__isnull=False), name="workflow_event_key"
            ),
        ),
        migrations.AddField("enginerun", "expires", models.FloatField(null=True)),
        migrations.AddField("enginerun", "view", models.TextField(null=True)),
        migrations.RenameField("enginekey", "window_start", "last_start"),
        migrations.AddField("enginekey", "starts", workflow_app.models.base.JSONText(null=True)),
        migrations.AddField("enginekey", "reserved", workflow_app.models.base.JSONText(null=True)),
        migrations.AddField("workflowschedule", "dropped_at", models.FloatField(null=True)),
        migrations.AddField(
            "workflowschedule", "dropped_because", models.CharField(max_length=16, null=True)
        ),
        migrations.CreateModel(
            "Duty",
            [
                ("name", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("worker", models.CharField(max_length=32)),
                ("until", models.FloatField()),
            ],
            options={"abstract": False, "default_permissions": (), "base_manager_name": "objects"},
        ),
        migrations.CreateModel(
            name="Stream",
            fields=[
                ("key", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("run_id", models.CharField(max_length=255)),
                ("written_at", models.FloatField()),
                ("last_offset", models.BigIntegerField(default=0)),
                ("size", models.BigIntegerField(default=0)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["run_id"], name="workflow_stream_run")],
            },
        ),
        migrations.CreateModel(
            name="StreamChunk",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("stream", models.CharField(max_length=255)),
                ("first_offset", models.BigIntegerField()),
                ("last_offset", models.BigIntegerField()),
                ("step", models.TextField()),
                ("step_key", models.CharField(max_length=32)),
                ("attempt", models.CharField(max_length=32)),
                ("values_json", models.TextField(null=True)),
                ("is_open", models.BooleanField(default=False)),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(fields=["stream", "last_offset"], name="workflow_chunk_order"),
                    models.Index(fields=["step_key", "attempt"], name="workflow_chunk_step"),
                ],
            },
        ),
        migrations.RunPython(move_rows, migrations.RunPython.noop),
        migrations.RemoveField("enginerun", "resumed_as"),
        migrations.RemoveField("enginekey", "window_count"),
    ]
