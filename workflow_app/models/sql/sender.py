"""Sends statements: one by one or, on PostgreSQL, several in a round trip."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

Receiver = Callable[[list[Any]], object]


class Sender:
    """A round trip costs PostgreSQL more than most of the statements that it carries."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        # psycopg2 would give only the last statement's rows.
        self._can_gather = connection.vendor == "postgresql" and connection.Database.__name__ == "psycopg"
        self._gathers = False
        self._unsent: list[tuple[str, Receiver | None]] = []

    @contextmanager
    def together(self) -> Iterator[None]:
        gathered, self._gathers = self._gathers, True
        try:
            yield
        except BaseException:
            self._unsent = []
            raise
        finally:
            self._gathers = gathered
        if not gathered:
            self.send()

    def add(self, statement: str, parameters: Sequence[Any], receive: Receiver | None = None) -> None:
        """Have it sent with the next statement at the latest. ``receive`` then gets its rows."""
        if self._can_gather:
            self._unsent.append((self._connection.ops.compose_sql(statement, parameters), receive))
            return
        with self._connection.cursor() as cursor:
            cursor.execute(statement, parameters)
            if receive:
                receive(cursor.fetchall())

    def write(self, statement: str, parameters: Sequence[Any]) -> None:
        self.add(statement, parameters)
        if not self._gathers:
            self.send()

    def read(self, statement: str, parameters: Sequence[Any]) -> list[Any]:
        rows: list[Any] = []
        self.add(statement, parameters, rows.extend)
        self.send()
        return rows

    def send(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent:
            with self._connection.cursor() as cursor:
                cursor.execute(";".join(statement for statement, _ in unsent))
                for _, receive in unsent:
                    if receive:
                        receive(cursor.fetchall())
                    cursor.nextset()
