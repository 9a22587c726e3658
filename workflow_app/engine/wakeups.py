"""Tells idle workers that there is work. It is only a hint: behind it, workers poll."""

import logging
import select
import threading
from collections.abc import Callable
from typing import Any

from django.db import Error

from ..database import connection

logger = logging.getLogger("workflow_app")

CHANNEL = "workflow_app"
# Seconds. SQLite cannot notify, but asking it costs microseconds.
POLL_WITH_HINTS = 0.1
POLL_WITHOUT_HINTS = 0.0125


def has_hints() -> bool:
    database: Any = connection()
    return bool(database.vendor == "postgresql" and database.Database.__name__ == "psycopg")


def poll_interval() -> float:
    return POLL_WITH_HINTS if has_hints() else POLL_WITHOUT_HINTS


def send_hint() -> None:
    """It goes out when the transaction commits."""
    if has_hints():
        with connection().cursor() as cursor:
            cursor.execute(f"NOTIFY {CHANNEL}")


def listen(wake: Callable[[], None], stopped: threading.Event) -> None:
    """Call ``wake`` for each hint, until ``stopped`` is set. It needs a thread of its own."""
    database = connection()
    while not stopped.is_set():
        try:
            with database.cursor() as cursor:
                database.connection.add_notify_handler(lambda _: wake())
                cursor.execute(f"LISTEN {CHANNEL}")
                while not stopped.is_set():
                    if select.select([database.connection], [], [], 0.25)[0]:
                        cursor.execute("")  # the driver reads notifications along with a reply
        except (Error, OSError, database.Database.Error) as error:  # type: ignore[attr-defined]
            logger.debug("Not listening for hints: %s", error)
            stopped.wait(1)
        finally:
            database.close()
