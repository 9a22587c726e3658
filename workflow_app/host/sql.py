"""Sends the SQL that every run pays for, on which the ORM would spend longer than the database.

Rows are model instances all the same, and everything off the hot path uses the ORM. A list of values or a
batch of rows is one JSON parameter, so a statement's text is constant and SQLite's limit on variables is far.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache, cached_property, lru_cache
from itertools import count
from operator import itemgetter
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from django.db import Error, models
from django.db.models.base import ModelState

from .database import NOT_PREPARED, connection, pooler_mode, sqlstate, writing

M = TypeVar("M", bound=models.Model)
Receiver = Callable[[list[Any]], object]

to_json = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":"), default=datetime.isoformat
).encode

# A prepared plan is kept, so it must not be the scan that suits a table while that is still empty.
_PLANNING = (
    "SET plan_cache_mode = force_generic_plan; "
    "SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off; "
)
_PLANNED = ("SELECT", "WITH", "INSERT", "UPDATE", "DELETE")
# PostgreSQL reads '0' as a number or as false.
_CONSTANTS = {None: "NULL", "": "''", 0: "'0'", 1: "'1'", "{}": "'{}'", "[]": "'[]'"}
# For each of the driver's connections that prepares statements: how to execute each of them
_prepared: WeakKeyDictionary[Any, dict[str, str] | None] = WeakKeyDictionary()
_names = map("workflow_app_{}".format, count())
# A connection of the project's prepares a trigger's inserts only after so many triggers.
MANY_TRIGGERS = 100
_triggers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def build(model: type[M], **values: Any) -> M:
    """As ``model(**values)``, in a fraction of the time. Fields go by their attribute names."""
    constants, factories = _defaults(model)
    row = model.__new__(model)
    row.__dict__ = {**constants, **values, "_state": ModelState()}
    for name, factory in factories:
        if name not in values:
            row.__dict__[name] = factory()
    return row


@cache
def _defaults(model: type[models.Model]) -> tuple[dict[str, Any], list[tuple[str, Callable[[], Any]]]]:
    fields = model._meta.concrete_fields
    factories = [(field.attname, field.default) for field in fields if field.has_default()]
    constants = {field.attname: field.get_default() for field in fields}
    return constants, [(name, factory) for name, factory in factories if callable(factory)]


class Columns:
    """Some of a model's fields, in a fixed order, and how their values are read and written."""

    def __init__(self, model: type[models.Model], names: tuple[str, ...]) -> None:
        by_name: dict[str, Any] = {field.attname: field for field in model._meta.concrete_fields}
        self.model, self.names = model, names or tuple(by_name)
        self.fields = [by_name[name] for name in self.names]
        self._texts = [field for field in self.fields if hasattr(field, "load_all")]
        self.values_of = itemgetter(*self.names)
        self.preparers = [(self.fields.index(field), field.get_prep_value) for field in self._texts]
        self._times = [field.attname for field in self.fields if isinstance(field, models.DateTimeField)]

    def quoted(self) -> list[str]:
        return [connection().ops.quote_name(field.column) for field in self.fields]

    def read(self, table: list[Any], database: Any) -> list[Any]:
        rows = [dict(zip(self.names, values, strict=True), _state=ModelState()) for values in table]
        for field in self._texts if rows else ():
            name = field.attname
            for values, value in zip(rows, field.load_all(map(itemgetter(name), rows)), strict=True):
                values[name] = value
        # Only PostgreSQL's driver knows the time zone of what it reads.
        for name in self._times if database.vendor != "postgresql" else ():
            for values in rows:
                values[name] = values[name] and values[name].replace(tzinfo=database.timezone)
        instances, alias = [], database.alias
        for values in rows:
            instances.append(instance := object.__new__(self.model))
            instance.__dict__ = values
            values["_state"].__dict__ = {"db": alias, "adding": False}
        return instances

    def write(self, instances: Sequence[models.Model], database: Any) -> dict[str, Sequence[Any]]:
        """By column. Most columns of a batch have the same value in each row, and then hold only that."""
        table = zip(*map(self.values_of, map(vars, instances)), strict=True)
        written: dict[str, Sequence[Any]] = {
            name: values[:1] if values.count(values[0]) == len(values) else values
            for name, values in zip(self.names, table, strict=True)
        }
        for field in self._texts:
            written[field.attname] = list(map(field.get_prep_value, written[field.attname]))
        for name in self._times if database.vendor != "postgresql" else ():
            written[name] = list(map(database.ops.adapt_datetimefield_value, written[name]))
        return written


columns = cache(Columns)


class SQL:
    """A parameter after ``IN`` is a list or a set of ids, keys or numbers.

    A round trip costs PostgreSQL more than most statements, so those given ``later`` share the next one.
    """

    def __init__(self) -> None:
        database: Any = connection()
        self._database = database
        self.vendor: str = database.vendor
        # psycopg2 would give only the last statement's rows, and a bound statement cannot hold several.
        is_psycopg = database.Database.__name__ == "psycopg"
        self._can_gather = is_psycopg and not database.features.uses_server_side_binding
        self._prepares = getattr(database, "prepares_statements", False)
        self._gathers = self._prepares_inserts = False
        self._unsent: list[tuple[str, Receiver | None]] = []
        self._parameters: list[Any] = []

    def select(
        self, model: type[M], clauses: str, *parameters: Any, only: tuple[str, ...] = (), later: bool = False
    ) -> list[M]:
        """The instances that ``clauses``, from WHERE on, find. The list is filled once it has been sent."""
        rows = self._instances(model, only, f"{_select(self.vendor, model, only)} {clauses}", parameters)
        if not later:
            self.send()
        return rows

    def read(self, statement: str, *parameters: Any, later: bool = False) -> list[Any]:
        table: list[Any] = []
        self._add(statement, parameters, table.extend)
        if not later:
            self.send()
        return table

    def returning(self, model: type[M], statement: str, *parameters: Any) -> list[M]:
        """As ``select`` with ``later``, the instances that an UPDATE leaves on PostgreSQL."""
        changed = f"WITH changed AS ({statement} RETURNING {model._meta.db_table}.*)"
        return self._instances(
            model, (), f"{changed} {_select(self.vendor, model, (), 'changed')}", parameters
        )

    def execute(self, statement: str, *parameters: Any, later: bool = False) -> None:
        self._add(statement, parameters)
        if not (later or self._gathers):
            self.send()

    def insert(self, rows: Sequence[M], *, with_ids: bool = False, if_absent: bool = False) -> None:
        """``with_ids`` sets each row's automatic primary key, and needs a transaction."""
        if not rows:
            return
        statement, given = _insert(self.vendor, type(rows[0]))
        if len(rows) == 1 and not (with_ids or if_absent or self._prepares) and self.vendor == "postgresql":
            self._insert_one(statement.partition(" SELECT ")[0], given, rows[0])
            return
        if not with_ids:
            self._write(statement + " ON CONFLICT DO NOTHING" * if_absent, given, rows)
            return
        if self.vendor == "postgresql":
            pks = self.read(f"{statement} RETURNING id", *self._documents(given, rows))
        elif self.vendor == "sqlite":
            # The transaction is the only writer, so its ids are consecutive.
            self._write(statement, given, rows)
            [(last,)] = self.read("SELECT last_insert_rowid()")
            pks = [(pk,) for pk in range(last - len(rows) + 1, last + 1)]
        else:
            pks = []
            for row in rows:
                self._write(statement, given, [row])
                pks += self.read("SELECT LAST_INSERT_ID()")
        for row, (pk,) in zip(rows, pks, strict=True):
            vars(row)["id"] = pk

    def update(self, rows: Sequence[M], names: tuple[str, ...]) -> None:
        if rows:
            statement, given = _update(self.vendor, type(rows[0]), names)
            self._write(statement, given, rows)

    def alone(self) -> bool:
        """Whether the next round trip can be a whole transaction. If so, that is READ COMMITTED."""
        if can := self._can_gather and not self._database.in_atomic_block and self._database.get_autocommit():
            self._add("SET TRANSACTION ISOLATION LEVEL READ COMMITTED", ())
        return bool(can)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Send the block's writes with its next read, or at its end. The ORM would overtake them."""
        gathered, self._gathers = self._gathers, True
        try:
            yield
        finally:
            self._gathers = gathered
        if not gathered:
            self.send()

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For a block that only writes: all or nothing, and on PostgreSQL in one round trip."""
        if not self._can_gather:
            with writing():
                yield
            return
        raw, is_alone = self._cursor.cursor.connection, self._database.get_autocommit()
        _triggers[raw] = number = _triggers.get(raw, 0) + 1
        self._prepares_inserts = number > MANY_TRIGGERS
        try:
            with self.together():
                if not is_alone:
                    self._add("SAVEPOINT workflow_app", ())
                yield
                if not is_alone:
                    self._add("RELEASE workflow_app", ())
        except Error as error:
            if sqlstate(error) == NOT_PREPARED:  # the project has reset the session
                forget_prepared(raw)
            if not is_alone:
                with suppress(Error):
                    self.execute("ROLLBACK TO workflow_app")
            raise

    def send(self) -> None:
        if not self._unsent:
            return
        unsent, parameters, self._unsent, self._parameters = self._unsent, self._parameters, [], []
        statements, cursor = [statement for statement, _ in unsent], self._cursor
        if self._prepares or self._prepares_inserts:
            statements = _as_prepared(statements, cursor, is_own=self._prepares)
        cursor.execute(";".join(statements), parameters)
        while unsent and not unsent[-1][1]:
            unsent.pop()
        for index, (_, receive) in enumerate(unsent):
            if index:
                cursor.cursor.nextset()
            if receive:
                receive(cursor.cursor.fetchall())

    @cached_property
    def _cursor(self) -> Any:
        return self._database.cursor()

    def _instances(
        self, model: type[M], only: tuple[str, ...], statement: str, values: Sequence[Any]
    ) -> list[M]:
        rows: list[M] = []
        read = columns(model, only).read
        self._add(statement, values, lambda table: rows.extend(read(table, self._database) if table else ()))
        return rows

    def _add(self, statement: str, parameters: Sequence[Any], receive: Receiver | None = None) -> None:
        values = []
        for value in parameters:
            if not isinstance(value, list | set):
                values.append(value)
            elif self.vendor == "sqlite":
                values.append(to_json(list(value)))
            elif self.vendor == "postgresql":  # without control characters, an array is spelled as in JSON
                values.append(f"{{{to_json(list(value))[1:-1]}}}")
            else:
                values.append(tuple(value) or (None,))
        statement = _in_dialect(statement, self.vendor)
        if self._can_gather:
            self._unsent.append((statement, receive))
            self._parameters += values
            return
        with self._database.cursor() as cursor:
            cursor.execute(statement, values)
            if receive:
                receive(cursor.fetchall())

    def _write(self, statement: str, given: Columns, rows: Sequence[M]) -> None:
        if self.vendor == "postgresql":
            self.execute(statement, *self._documents(given, rows))
            return
        table = [
            values * (len(rows) // len(values))
            for values in map(list, given.write(rows, self._database).values())
        ]
        with self._database.cursor() as cursor:
            cursor.executemany(statement, list(zip(*table, strict=True)))

    def _insert_one(self, statement: str, given: Columns, row: models.Model) -> None:
        """A statement that is planned each time is quickest as plain VALUES, with few parameters."""
        values = list(given.values_of(vars(row)))
        for index, prepare in given.preparers:
            values[index] = prepare(values[index])
        marks = ",".join([_CONSTANTS.get(value, "%s") for value in values])
        self.execute(f"{statement} VALUES ({marks})", *[value for value in values if value not in _CONSTANTS])

    def _documents(self, given: Columns, rows: Sequence[M]) -> tuple[str, str]:
        """What all the rows have in common, and what each of them adds."""
        written = given.write(rows, self._database)
        common = {name: values[0] for name, values in written.items() if len(values) == 1}
        if not (names := [name for name in written if name not in common]):
            return to_json(common), str([{}] * len(rows))
        table = zip(*map(written.__getitem__, names), strict=True)
        return to_json(common), to_json([dict(zip(names, values, strict=True)) for values in table])


def given_rows(vendor: str, **types: str) -> str:
    """A SELECT that gives the rows of one parameter, which is a JSON list of objects with these keys."""
    if vendor == "postgresql":
        typed = ", ".join(f'"{name}" {kind}' for name, kind in types.items())
        return f"SELECT * FROM json_to_recordset(%s) AS given({typed})"
    values = ", ".join(f"json_extract(value, '$.{name}') AS \"{name}\"" for name in types)
    return f"SELECT {values} FROM json_each(%s)"


def forget_prepared(raw: Any) -> None:
    _prepared.pop(raw, None)
    _triggers.pop(raw, None)


def _as_prepared(statements: list[str], wrapper: Any, *, is_own: bool) -> list[str]:
    """Planning takes PostgreSQL longer than executing most of these statements.

    On a connection that is not the worker's own, it sets nothing, and prepares only what needs no plan.
    """
    # The driver's cursor leaves the project's count of queries as it is. Django's has the worker's deadline.
    cursor = wrapper if is_own else wrapper.cursor
    raw = wrapper.cursor.connection
    if raw not in _prepared:
        # What is prepared or set would stay on a server connection that other clients share.
        with wrapper.db.wrap_database_errors:
            _prepared[raw] = None if pooler_mode(wrapper.db.alias, cursor) else {}
    if (known := _prepared[raw]) is None:
        return statements
    for statement in [each for each in statements if each not in known]:
        if statement.lstrip().startswith(_PLANNED) if is_own else ") VALUES (" in statement:
            name, length = next(_names), statement.count("%s")
            numbered = statement % tuple(f"${number + 1}" for number in range(length))
            # By itself, since a PREPARE outlasts an error in a later statement. A SET does not.
            with wrapper.db.wrap_database_errors:
                cursor.execute(f"{_PLANNING * is_own}PREPARE {name} AS {numbered}")
            known[statement] = f"EXECUTE {name}" + (f"({', '.join(['%s'] * length)})" if length else "")
    return list(map(known.get, statements, statements))


@lru_cache(maxsize=1024)
def _in_dialect(statement: str, vendor: str) -> str:
    if vendor == "sqlite":  # it has one lock for everything, which the transaction holds already
        statement = statement.replace(" FOR UPDATE", "").replace(" SKIP LOCKED", "")
        return statement.replace(" IN %s", " IN (SELECT value FROM json_each(%s))")
    return statement.replace(" IN %s", " = ANY(%s)") if vendor == "postgresql" else statement


@cache
def _select(vendor: str, model: type[models.Model], only: tuple[str, ...], source: str = "") -> str:
    return f"SELECT {', '.join(columns(model, only).quoted())} FROM {source or model._meta.db_table}"


@cache
def _insert(vendor: str, model: type[models.Model]) -> tuple[str, Columns]:
    fields = model._meta.concrete_fields
    given = columns(model, tuple(each.attname for each in fields if not isinstance(each, models.AutoField)))
    source = _batch(given) if vendor == "postgresql" else f"VALUES ({', '.join(['%s'] * len(given.names))})"
    return f"INSERT INTO {model._meta.db_table} ({', '.join(given.quoted())}) {source}", given


@cache
def _update(vendor: str, model: type[models.Model], names: tuple[str, ...]) -> tuple[str, Columns]:
    given = columns(model, (*names, model._meta.pk.attname))
    table, (*changed, pk) = model._meta.db_table, given.quoted()
    if vendor != "postgresql":
        return f"UPDATE {table} SET {', '.join(f'{name} = %s' for name in changed)} WHERE {pk} = %s", given
    changes = ", ".join(f"{name} = batch.{name}" for name in changed)
    # The planner cannot count a batch's rows. Given their keys, it looks them up rather than scan the table.
    keys = f"{table}.{pk} = batch.{pk} AND {table}.{pk} = ANY(ARRAY(SELECT {pk} FROM batch))"
    return f"WITH batch AS ({_batch(given)}) UPDATE {table} SET {changes} FROM batch WHERE {keys}", given


def _batch(given: Columns) -> str:
    common = f"json_populate_record(NULL::{given.model._meta.db_table}, %s)"
    return f"SELECT {', '.join(given.quoted())} FROM json_populate_recordset({common}, %s)"
