"""The app's only raw SQL: the few statements that every delivery pays for.

The ORM spends longer building such a statement than the database spends running it. Here each shape
is built once. Rows are ordinary model instances, and everything off the hot path uses the ORM.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, Literal, TypeVar

from django.db import models

from ..database import connection
from .base import JSONText

M = TypeVar("M", bound=models.Model)

Lock = Literal["", "wait", "skip"]
# A model, the field whose least value is wanted, and lookups
Least = tuple[type[models.Model], str, dict[str, Any]]

_OPERATORS = {"": "=", "ne": "<>", "lt": "<", "lte": "<=", "gt": ">", "gte": ">="}
_LOCKS = {"": "", "wait": " FOR UPDATE", "skip": " FOR UPDATE SKIP LOCKED"}
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


@cache
def _fields(model: type[models.Model], names: tuple[str, ...] = ()) -> list[Any]:
    """The named fields, or all, in the model's order."""
    return [field for field in model._meta.concrete_fields if not names or field.attname in names]


class SQL:
    """Lookups are spelled as in the ORM: exact, in, isnull, lt, lte, gt and gte, and also ne."""

    def __init__(self) -> None:
        self._connection = connection()
        self._is_postgresql = self._connection.vendor == "postgresql"
        self._dialect = _dialect(self._connection.vendor)

    def select(
        self,
        model: type[M],
        *,
        only: tuple[str, ...] = (),
        order: tuple[str, ...] = (),
        limit: int | None = None,
        lock: Lock = "",
        **lookups: Any,
    ) -> list[M]:
        shape, parameters = self._where(lookups)
        statement = self._dialect.select(model, only, shape, order, limit, lock)
        fields = _fields(model, only)
        names = [field.attname for field in fields]
        readers = [(index, read) for index, field in enumerate(fields) if (read := self._reader(field))]
        instances = []
        for row in map(list, self._fetch(statement, parameters)):
            for index, read in readers:
                row[index] = read(row[index])
            instances.append(model.from_db(self._connection.alias, names, row))
        return instances

    def count_by(self, model: type[models.Model], field: str, **lookups: Any) -> dict[Any, int]:
        shape, parameters = self._where(lookups)
        return dict(self._fetch(self._dialect.count_by(model, field, shape), parameters))

    def least(self, queries: Sequence[Least]) -> list[Any]:
        """The answers to several queries for a least value, in one round trip."""
        parts, parameters = [], []
        for model, field, lookups in queries:
            shape, own = self._where(lookups)
            parts.append(f"({self._dialect.select(model, (field,), shape, (field,), 1, '')})")
            parameters += own
        return list(self._fetch(f"SELECT {', '.join(parts)}", parameters)[0])

    def insert(self, rows: Sequence[M], *, with_ids: bool = False, if_absent: bool = False) -> None:
        """``with_ids`` sets each row's automatic primary key."""
        if not rows:
            return
        model = type(rows[0])
        fields = [field for field in _fields(model) if not isinstance(field, models.AutoField)]
        statement = self._dialect.insert(model, tuple(fields), if_absent)
        values = self._values(rows, fields)
        if not with_ids:
            self._write(statement, fields, values)
        elif self._is_postgresql:
            ids = self._fetch(f"{statement} RETURNING id", [self._document(fields, values)])
            for row, (pk,) in zip(rows, ids, strict=True):
                row.pk = pk
        else:
            with self._connection.cursor() as cursor:
                for row, parameters in zip(rows, values, strict=True):
                    cursor.execute(statement, parameters)
                    row.pk = cursor.lastrowid

    def update(self, rows: Sequence[M], names: tuple[str, ...]) -> None:
        if rows:
            model = type(rows[0])
            fields = [*_fields(model, names), model._meta.pk]
            self._write(self._dialect.update(model, names), fields, self._values(rows, fields))

    def set_unlocked(self, model: type[models.Model], field: str, value: Any, **lookups: Any) -> None:
        """Set a field in the matching rows that no other transaction holds."""
        shape, parameters = self._where(lookups)
        with self._connection.cursor() as cursor:
            cursor.execute(self._dialect.set_unlocked(model, field, shape), [value, *parameters])

    def delete(self, model: type[models.Model], **lookups: Any) -> None:
        shape, parameters = self._where(lookups)
        with self._connection.cursor() as cursor:
            cursor.execute(self._dialect.delete(model, shape), parameters)

    def _fetch(self, statement: str, parameters: Sequence[Any]) -> list[Any]:
        with self._connection.cursor() as cursor:
            cursor.execute(statement, parameters)
            return list(cursor.fetchall())

    def _write(self, statement: str, fields: list[Any], values: list[list[Any]]) -> None:
        with self._connection.cursor() as cursor:
            if self._is_postgresql:
                cursor.execute(statement, [self._document(fields, values)])
            else:
                cursor.executemany(statement, values)

    def _document(self, fields: list[Any], values: list[list[Any]]) -> str:
        """PostgreSQL takes a whole batch as one JSON parameter, far cheaper than one for each value."""
        columns = [field.column for field in fields]
        return _to_json([dict(zip(columns, row, strict=True)) for row in values])

    def _values(self, rows: Iterable[M], fields: list[Any]) -> list[list[Any]]:
        get = attrgetter(*(field.attname for field in fields))
        writers = [(index, write) for index, field in enumerate(fields) if (write := self._writer(field))]
        values = [list(get(row)) for row in rows]
        for row in values:
            for index, write in writers:
                row[index] = write(row[index])
        return values

    def _writer(self, field: Any) -> Callable[[Any], Any] | None:
        if isinstance(field, JSONText):
            return field.get_prep_value
        if isinstance(field, models.DateTimeField):
            return self._connection.ops.adapt_datetimefield_value
        return None

    def _reader(self, field: Any) -> Callable[[Any], Any] | None:
        if isinstance(field, JSONText):
            return field.from_db_value
        if isinstance(field, models.DateTimeField) and not self._is_postgresql:
            operations: Any = self._connection.ops
            if operations.get_db_converters(field.cached_col):
                return lambda value: operations.convert_datetimefield_value(value, None, self._connection)
        return None

    @staticmethod
    def _where(lookups: dict[str, Any]) -> tuple["Shape", list[Any]]:
        shape: list[tuple[str, int]] = []
        parameters: list[Any] = []
        for lookup, value in lookups.items():
            if lookup.endswith("__isnull"):
                shape.append((lookup, value))
            else:
                values = value if lookup.endswith("__in") else (value,)
                shape.append((lookup, len(values)))
                parameters.extend(values)
        return tuple(shape), parameters


# Each lookup with its number of values
Shape = tuple[tuple[str, int], ...]


class _Dialect:
    """The text of the statements, for one vendor."""

    def __init__(self, vendor: str) -> None:
        self._vendor = vendor
        for name in ("select", "count_by", "insert", "update", "delete"):
            setattr(self, name, lru_cache(maxsize=512)(getattr(self, name)))

    def select(
        self,
        model: type[models.Model],
        only: tuple[str, ...],
        shape: Shape,
        order: tuple[str, ...],
        limit: int | None,
        lock: Lock,
    ) -> str:
        statement = f"SELECT {self._columns(_fields(model, only))} {self._from(model, shape)}"
        if order:
            terms = (self._quote(name.lstrip("-")) + (" DESC" if name[0] == "-" else "") for name in order)
            statement += f" ORDER BY {', '.join(terms)}"
        if limit is not None:
            statement += f" LIMIT {limit:d}"
        # SQLite has one lock for the whole database, which the transaction holds already.
        return statement if self._vendor == "sqlite" else statement + _LOCKS[lock]

    def count_by(self, model: type[models.Model], field: str, shape: Shape) -> str:
        return f"SELECT {self._quote(field)}, COUNT(*) {self._from(model, shape)} GROUP BY 1"

    def insert(self, model: type[models.Model], fields: tuple[Any, ...], if_absent: bool) -> str:
        table, columns = self._quote(model._meta.db_table), self._columns(fields)
        if self._vendor == "postgresql":
            source = f"SELECT {columns} FROM {self._batch(fields)}"
        else:
            source = f"VALUES ({', '.join(['%s'] * len(fields))})"
        return f"INSERT INTO {table} ({columns}) {source}" + (" ON CONFLICT DO NOTHING" if if_absent else "")

    def update(self, model: type[models.Model], names: tuple[str, ...]) -> str:
        fields, key = _fields(model, names), model._meta.pk
        table, pk = self._quote(model._meta.db_table), self._columns([key])
        columns = [self._quote(field.column) for field in fields]
        if self._vendor != "postgresql":
            return f"UPDATE {table} SET {', '.join(f'{column} = %s' for column in columns)} WHERE {pk} = %s"
        changes = ", ".join(f"{column} = batch.{column}" for column in columns)
        return (
            f"UPDATE {table} SET {changes} FROM {self._batch([*fields, key])} WHERE {table}.{pk} = batch.{pk}"
        )

    def set_unlocked(self, model: type[models.Model], field: str, shape: Shape) -> str:
        ids = self.select(model, ("id",), shape, (), None, "skip")
        return f"UPDATE {self._quote(model._meta.db_table)} SET {self._quote(field)} = %s WHERE id IN ({ids})"

    def delete(self, model: type[models.Model], shape: Shape) -> str:
        return f"DELETE {self._from(model, shape)}"

    def _batch(self, fields: Sequence[Any]) -> str:
        types = ", ".join(
            f"{self._quote(field.column)} {field.cast_db_type(connection())}" for field in fields
        )
        return f"json_to_recordset(%s) AS batch({types})"

    def _from(self, model: type[models.Model], shape: Shape) -> str:
        conditions = " AND ".join(self._condition(lookup, count) for lookup, count in shape)
        return f"FROM {self._quote(model._meta.db_table)} WHERE {conditions}"

    def _condition(self, lookup: str, count: int) -> str:
        name, _, operator = lookup.partition("__")
        column = self._quote(name)
        if operator == "isnull":
            return f"{column} IS NULL" if count else f"{column} IS NOT NULL"
        if operator == "in":
            return f"{column} IN ({', '.join(['%s'] * count) or 'NULL'})"
        return f"{column} {_OPERATORS[operator]} %s"

    def _columns(self, fields: Iterable[Any]) -> str:
        return ", ".join(self._quote(field.column) for field in fields)

    def _quote(self, name: str) -> str:
        return f"`{name}`" if self._vendor == "mysql" else f'"{name}"'


_dialect = cache(_Dialect)
