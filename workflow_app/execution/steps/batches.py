"""``context.batches``: a step for each stretch of a table, by keyset."""

import inspect
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from django.db import router
from django.db.models import QuerySet

from ...codecs import encryption
from ...conf import conf
from ...exceptions import UsageError
from ...protocol import results, values
from ...protocol.history import RUN, StepEntry
from ..runner import Runner
from .run import Run, read_result


class Place(NamedTuple):
    """How far the batches have got. The default is before the first."""

    batches: int = 0
    done: int = 0
    total: int = 0
    # The last primary key as JSON, sealed, or nothing after the last batch
    cursor: str | None = None

    @classmethod
    def of(cls, out: str | None) -> "Place | None":
        return cls(*values.loads(out).values()) if out and out.startswith(results.BATCH) else None

    @property
    def out(self) -> str:
        """Only the cursor is encrypted, so that the admin can show the counts to anyone."""
        return values.dumps(dict(zip(("@batch", *self._fields[1:]), self, strict=True)))


class Batch(Run[Place]):
    def write(self, value: object) -> str:
        if not isinstance(value, Place):
            raise UsageError(
                f"The batches of {self.name!r} cannot have a stub's result. Give it only raises=."
            )
        return value.out

    def read(self, entry: StepEntry) -> Place:
        return _read(entry)


def _read(entry: StepEntry) -> Place:
    if place := Place.of(entry.out):
        return place
    read_result(entry, None)  # it raises a recorded failure
    raise UsageError(f"Step {entry.name!r} was recorded as a single step. Give the batches another name.")


class Batches:
    def __init__(
        self,
        name: str,
        rows: QuerySet[Any],
        function: Callable[[list[Any]], object],
        size: int,
        options: Mapping[str, Any],
    ) -> None:
        self._name, self._function, self._size, self._options = name, function, size, options
        if not isinstance(rows, QuerySet):
            raise self._misuse(f"a queryset, such as Model.objects.all(), not {type(rows).__name__}")
        if rows.query.is_sliced or rows.query.combinator:
            raise self._misuse("a queryset that can be filtered, so leave out its slice or union")
        if type(size) is not int or size < 1:
            raise self._misuse(f"a size= above 0, not {size!r:.80}")
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise self._misuse("a blocking function, which takes a list of rows")
        if options.get("atomic"):
            alias = rows._db or router.db_for_write(rows.model)  # type: ignore[attr-defined]
            if alias != conf.DATABASE:
                raise self._misuse(
                    f"rows in the database {conf.DATABASE!r} to be atomic=True, not in {alias!r}"
                )
            rows = rows.using(alias)  # a replica could still have rows that were handled
        self._rows = (rows if rows.query.standard_ordering else rows.reverse()).order_by("pk")

    def run(self, runner: Runner) -> int:
        place, first = self._skip_recorded(runner), runner.number
        while place.cursor or not place.batches:
            step = Batch(self._name, partial(self._handle, place, first), **self._options)
            [place] = runner.steps([step])
            runner.progress({"done": place.done, "total": place.total}, self._name)
        return place.done

    def _skip_recorded(self, runner: Runner) -> Place:
        """By bisection, or each replay would cost more than the one before."""

        def place_at(index: int) -> Place | None:
            entry = runner.peek(index)
            place = entry and entry.name == self._name and entry.kind == RUN and Place.of(entry.out)
            return place if place and place.batches == index + 1 else None

        count = bisect_left(range(conf.MAX_STEPS), True, key=lambda index: place_at(index) is None)
        # The last is left to be replayed as any step is.
        place = place_at(count - 2) if count > 1 else None
        runner.skip(self._name, count - 1 if place else 0)
        return place or Place()

    def _handle(self, place: Place, first_number: int) -> Place:
        rows, total = self._rows, place.total
        if place.cursor:
            rows = rows.filter(pk__gt=values.loads(encryption.unseal(place.cursor, "The batches' cursor")))
        else:
            total = self._count(conf.MAX_STEPS - first_number + 1)
        # Apart from the rows, which may lack their keys, and which the function may change
        keys = list(rows.values_list("pk", flat=True)[: self._size + 1])
        last = keys[: self._size][-1:]
        batch = list(rows.filter(pk__lte=last[0])) if last else []
        done, cursor = place.done + len(batch), None
        if len(keys) > self._size:
            cursor = encryption.seal(values.encode(last[0], "The primary key", conf.MAX_MESSAGE_SIZE))
        if batch:
            self._function(batch)
        return Place(place.batches + 1, done, max(total, done) if cursor else done, cursor)

    def _count(self, steps_left: int) -> int:
        if (total := self._rows.count()) > steps_left * self._size:
            raise self._misuse(
                f"a size= of at least {math.ceil(total / steps_left):,} for {total:,} rows, since the run "
                f"has {steps_left:,} steps left (MAX_STEPS)"
            )
        return total

    def _misuse(self, need: str) -> UsageError:
        return UsageError(f"The batches of {self._name!r} need {need}.")
