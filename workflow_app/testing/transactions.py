"""Makes a delivery inside a test's transaction, which never commits, behave like one outside any."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from django.db import DatabaseError, connections, transaction

from ..host.database import after_commit, in_callers_transaction


def _test_connections() -> list[Any]:
    opened = connections.all(initialized_only=True)
    return [each for each in opened if each.in_atomic_block and not in_callers_transaction(each)]


class Savepoints:
    """Keeps a failed query from breaking the test's transaction, so that its step can be retried."""

    def __init__(self) -> None:
        self.rolled_back = False
        self._earlier_callbacks = [(each, len(each.run_on_commit)) for each in _test_connections()]

    @contextmanager
    def opened(self) -> Iterator[None]:
        with ExitStack() as stack:
            for database, _ in self._earlier_callbacks:
                stack.enter_context(self._savepoint(database))
            yield

    def run_commit_callbacks(self) -> None:
        """Run the ``on_commit`` callbacks of this delivery, and those that they register in turn."""
        for database, earlier in self._earlier_callbacks:
            while len(database.run_on_commit) > earlier:
                _, callback, robust = database.run_on_commit.pop(earlier)
                with suppress(*([Exception] if robust else [])):
                    callback()

    @contextmanager
    def _savepoint(self, database: Any) -> Iterator[None]:
        block: Any = transaction.atomic(database.alias)
        block._from_testcase = True  # so that it counts as no transaction, to Django and to the app
        try:
            with block:
                yield
                self.rolled_back |= database.needs_rollback
        except DatabaseError:  # PostgreSQL refuses the release after a failed query, and Django rolls back
            self.rolled_back = True


def send_deferred() -> None:
    """Carry out the triggers and events that wait for a commit which has, as far as a test goes, happened."""
    for database in _test_connections():
        for index, (savepoints, callback, robust) in enumerate(database.run_on_commit):
            if isinstance(callback, partial) and callback.func is after_commit:
                # Replaced, not removed: captureOnCommitCallbacks remembers a position in this list.
                database.run_on_commit[index] = (savepoints, lambda: None, robust)
                callback()
