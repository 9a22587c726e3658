"""The app's tables and files as JSON. Plain SQL reads and writes the rows, so no model changes a value."""

import gzip
import json
import os
from pathlib import Path

from django.conf import settings
from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader

from .tools import HOUR, START, configure, manage

APP = "workflow_app"
quote = connection.ops.quote_name


def save(folder, **notes):
    [(_, migration)] = MigrationLoader(connection).graph.leaf_nodes(APP)
    tables = {}
    with transaction.atomic(), connection.cursor() as cursor:
        for table in connection.introspection.table_names():
            if table.startswith(APP):
                cursor.execute(f"SELECT * FROM {quote(table)}")
                tables[table] = [[column[0] for column in cursor.description], *cursor.fetchall()]
    files = {str(path): path.read_bytes().hex() for path in Path("values").rglob("*") if path.is_file()}
    saved = {"migration": migration, "tables": tables, "files": files, "settings": settings.WORKFLOW}
    text = json.dumps(saved | notes, default=str)
    _file(folder).write_bytes(gzip.compress(text.encode(), mtime=0))


def restore(folder):
    """Build the release's tables, fill them and migrate them. Return what was saved."""
    saved = json.loads(gzip.decompress(_file(folder).read_bytes()))
    configure(**saved.get("settings", {}))
    for name, content in saved.get("files", {}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(bytes.fromhex(content))
        # The file is old enough to be pruned, so only the references to it keep it.
        os.utime(name, (START - 1000 * HOUR,) * 2)
    manage("migrate", APP, saved["migration"])
    models = MigrationLoader(connection).project_state((APP, saved["migration"])).apps.get_models()
    with transaction.atomic(), connection.cursor() as cursor:
        for table, (columns, *rows) in saved["tables"].items():
            names, places = ", ".join(map(quote, columns)), ", ".join(["%s"] * len(columns))
            cursor.executemany(f"INSERT INTO {quote(table)} ({names}) VALUES ({places})", rows)
        for statement in connection.ops.sequence_reset_sql(no_style(), models):
            cursor.execute(statement)
    manage("migrate")
    return saved


def _file(folder):
    return folder / f"{connection.vendor}.json.gz"
