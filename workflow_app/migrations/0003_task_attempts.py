import time
import uuid
from typing import Any

from django.core.management.base import CommandError
from django.db import migrations, models

import workflow_app.models.base


def _has_engine(schema_editor: Any) -> bool:
    return bool(schema_editor.connection.features.supports_partial_indexes)


def refuse_live_workers(apps: Any, schema_editor: Any) -> None:
    if not _has_engine(schema_editor):
        return
    workers = apps.get_model("workflow_app", "EngineWorker").objects.using(schema_editor.connection.alias)
    if names := [f"{each.host}:{each.pid}" for each in workers.filter(alive_until__gt=time.time())]:
        raise CommandError(
            f"Stop the workers of the earlier release first, and then migrate again: {', '.join(names)}. "
            "One that was killed counts as stopped once its LEASE has run out."
        )


def line_up_held_messages(apps: Any, schema_editor: Any) -> None:
    """Release 0.1 had a state for the messages that a key holds back, where there are now lines."""
    if not _has_engine(schema_editor):
        return
    runs, messages, lines, backlogs, records = (
        apps.get_model("workflow_app", name).objects.using(schema_editor.connection.alias)
        for name in ("EngineRun", "EngineMessage", "EngineLine", "EngineBacklog", "WorkflowRun")
    )
    run = runs.filter(id=models.OuterRef("run"))
    held = messages.filter(state="held").annotate(url=models.Subquery(run.values("url")))
    for key, lane, url in list(held.values_list("flow_key", "lane", "url").distinct()):
        alike, name = held.filter(flow_key=key, lane=lane, url=url), uuid.uuid4().hex
        run_id = runs.get(id=alike.values_list("run", flat=True)[0]).run_id
        workflow = (records.filter(run_id=run_id).values_list("workflow", flat=True).first() or url)[:200]
        place = {"lane": lane, "queue": "default"}
        names = {"id": name, "name": name, "workflow": workflow, "fairness_key": workflow}
        lines.create(**names, **place, priority=0, keys=key, held_by=key, since="")
        backlogs.update_or_create({"wake_at": 0}, {"wake_at": 0, "id": name}, key=key, **place)
        alike.update(state="queued", line=name)


def move_task_attempts(apps: Any, schema_editor: Any) -> None:
    if not _has_engine(schema_editor):
        return
    is_sqlite = schema_editor.connection.vendor == "sqlite"
    attempts = (
        "SELECT out FROM workflow_app_receipt WHERE run_id = workflow_app_enginerun.run_id "
        "AND substr(key, 1, 5) = 'task-' ORDER BY key"
    )
    joined = f"SELECT '[' || {'group_concat' if is_sqlite else 'string_agg'}(out, ',') || ']'"
    with schema_editor.connection.cursor() as cursor:
        cursor.execute(
            f"UPDATE workflow_app_enginerun SET attempts = ({joined} FROM ({attempts}) AS each) "
            "WHERE run_id IN (SELECT run_id FROM workflow_app_receipt WHERE substr(key, 1, 5) = 'task-')"
        )
        if cursor.rowcount:
            cursor.execute("DELETE FROM workflow_app_receipt WHERE substr(key, 1, 5) = 'task-'")
            _copy_to_retries(apps, schema_editor.connection.alias)
            _move_to_claims(apps, schema_editor.connection.alias)


def _copy_to_retries(apps: Any, alias: str) -> None:
    """The attempts of a run that retries a task were kept under the first run's id."""
    runs = apps.get_model("workflow_app", "EngineRun").objects.using(alias)
    records = apps.get_model("workflow_app", "WorkflowRun").objects.using(alias)
    tasks = runs.filter(path__startswith="/.tasks/")
    resumed = tasks.exclude(resumed_as="").annotate(
        successor=models.Subquery(runs.filter(id=models.OuterRef("resumed_as")).values("run_id"))
    )
    retried = records.filter(path__startswith="/.tasks/", origin__isnull=False)
    origins = {
        **dict(retried.values_list("run_id", "origin__run_id")),
        **dict(resumed.values_list("successor", "run_id")),
    }
    for run_id, first in origins.items():
        while first in origins:
            first = origins[first]
        attempts = tasks.filter(run_id=first).values_list("attempts", flat=True).first()
        tasks.filter(run_id=run_id, attempts__isnull=True).update(attempts=attempts)


def _move_to_claims(apps: Any, alias: str) -> None:
    """An attempt that is still in flight belongs to its message."""
    runs = apps.get_model("workflow_app", "EngineRun").objects.using(alias)
    messages = apps.get_model("workflow_app", "EngineMessage").objects.using(alias)
    claims = messages.filter(state="leased", kind="delivery", position=0)
    for run in runs.filter(id__in=claims.values("run"), attempts__isnull=False):
        *earlier, last = run.attempts
        if not last["traceback"]:
            claims.filter(run=run.id).update(worker=last["worker_id"], claimed_at=last["started_at"])
            runs.filter(id=run.id).update(attempts=earlier)


def drop_pattern_indexes(apps: Any, schema_editor: Any) -> None:
    """Django adds one for LIKE to each key of text. No query needs these, and every run pays for them."""
    if schema_editor.connection.vendor == "postgresql":
        for name in ("enginerun_id_70a8af19", "enginemessage_id_e2967f43"):
            schema_editor.execute(f"DROP INDEX IF EXISTS workflow_app_{name}_like")


class Migration(migrations.Migration):
    dependencies = [
        ("workflow_app", "0002_queues"),
    ]

    operations = [
        migrations.RunPython(refuse_live_workers, migrations.RunPython.noop),
        migrations.AddField("enginerun", "attempts", workflow_app.models.base.JSONText(null=True)),
        migrations.AddField("enginemessage", "worker", models.CharField(max_length=64, null=True)),
        migrations.AddField("enginemessage", "claimed_at", models.FloatField(null=True)),
        migrations.RemoveIndex("enginekey", "workflow_key_wake"),
        migrations.RemoveField("enginekey", "has_backlog"),
        migrations.RemoveField("enginekey", "wake_at"),
        # The models no longer need these columns' defaults. To drop them, SQLite would copy each table.
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField("enginekey", "is_paused", models.BooleanField(default=False)),
                migrations.AlterField("enginemessage", "line", models.CharField(default="", max_length=32)),
                migrations.AlterField("enginerun", "care", models.SmallIntegerField(default=0)),
                migrations.AlterField(
                    "enginerun", "fairness_key", models.CharField(default="", max_length=255)
                ),
                migrations.AlterField("engineworker", "problem", models.TextField(default="")),
                migrations.AlterField("engineworker", "queues", models.TextField(default="default")),
                migrations.AlterField("runstep", "in_race", models.BooleanField(default=False)),
                migrations.AlterField(
                    "workflowrun",
                    "is_discarded",
                    models.BooleanField(default=False, verbose_name="discarded"),
                ),
            ]
        ),
        migrations.RunPython(drop_pattern_indexes, migrations.RunPython.noop),
        migrations.RunPython(line_up_held_messages, migrations.RunPython.noop),
        migrations.RunPython(move_task_attempts, migrations.RunPython.noop),
    ]
