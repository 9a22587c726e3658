"""Tells idle workers that there is work. It is only a hint: behind it, workers poll."""

import logging
import selectors
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.db import Error

from ...conf import conf
from ...host.database import connection, pooler_mode

logger = logging.getLogger("workflow_app")

CHANNEL = "workflow_app"
# Seconds
POLL_WITH_HINTS = 0.1
POLL_WITHOUT_HINTS = 0.025
SQLITE_WATCH = 0.015
# A process sends no second hint so soon, so a worker that gets one looks again after this.
HINT_INTERVAL = 0.005

_next_hint = 0.0


def has_hints() -> bool:
    return connection().vendor == "sqlite" or _notifies()


def poll_interval() -> float:
    return POLL_WITH_HINTS if has_hints() else POLL_WITHOUT_HINTS


def send_hint() -> None:
    """Call it after the commit: a commit that notifies takes one lock for all of PostgreSQL.

    On SQLite the commit itself is the hint.
    """
    global _next_hint
    if time.monotonic() >= _next_hint and _notifies():
        _next_hint = time.monotonic() + HINT_INTERVAL
        # The work has committed, and a worker will find it without the hint.
        with suppress(Error), connection().cursor() as cursor:
            cursor.execute(f"NOTIFY {CHANNEL}")


def listen(wake: Callable[[], None], stopped: threading.Event) -> None:
    """Call ``wake`` for each hint, until ``stopped`` is set, if hints can arrive. It needs its own thread."""
    database: Any = connection()
    watch = _watch_commits if database.vendor == "sqlite" else _watch_notifications
    while not stopped.is_set():
        try:
            database.ensure_connection()
            watch(database, wake, stopped)
            return
        except (Error, OSError, database.Database.Error) as error:
            logger.debug("Not listening for hints: %s", error)
            stopped.wait(1)
        finally:
            database.close()


def _notifies() -> bool:
    database: Any = connection()
    return bool(database.vendor == "postgresql" and database.Database.__name__ == "psycopg")


def _watch_notifications(database: Any, wake: Callable[[], None], stopped: threading.Event) -> None:
    database.connection.add_notify_handler(lambda _: wake())
    with selectors.DefaultSelector() as selector, database.cursor() as cursor:
        # LISTEN would stay on a server connection that other clients share, and send them our hints.
        if pooler_mode(database.alias, cursor) not in (None, "session"):
            return
        selector.register(database.connection, selectors.EVENT_READ)
        cursor.execute(f"LISTEN {CHANNEL}")
        heard = time.monotonic()
        while not stopped.is_set():
            # The driver reads notifications along with a reply. No reply shows that the connection is silent.
            if (is_hinted := selector.select(0.25)) or time.monotonic() - heard > conf.LEASE:
                cursor.execute("")
                heard = time.monotonic()
            if is_hinted and not selector.select(HINT_INTERVAL):
                wake()


def _watch_commits(database: Any, wake: Callable[[], None], stopped: threading.Event) -> None:
    """SQLite cannot notify, but it takes microseconds to say whether anyone has committed."""
    seen = None
    while not stopped.is_set():
        version = database.connection.execute("PRAGMA data_version").fetchall()
        if version != seen:
            seen = version
            wake()
        time.sleep(SQLITE_WATCH)
