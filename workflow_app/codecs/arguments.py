"""A call of a job as its run's payload.

A single argument that is plain JSON is the payload itself. Any other call is an object with ``@args``,
perhaps ``@kwargs``, and in ``@types`` the path and the kind of each value that JSON lacks.
"""

import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from django.db.models import Model, QuerySet
from django.utils.dateparse import parse_duration
from django.utils.duration import duration_iso_string
from django.utils.functional import Promise

from ..exceptions import InvalidValue, WrongType
from ..protocol import values
from ..protocol.values import Path, at
from . import types

_SCALARS = (str, int, float, type(None))


def _write_datetime(moment: datetime) -> str:
    zone = getattr(moment.tzinfo, "key", None)
    return f"{moment.isoformat()} {zone}" if zone else moment.isoformat()


def _read_datetime(text: str) -> datetime:
    moment, _, zone = text.partition(" ") if "T" in text else (text, "", "")
    read = datetime.fromisoformat(moment.replace("Z", "+00:00"))
    return read.astimezone(ZoneInfo(zone)) if zone else read


# How each is written and read. A datetime is a date too, so it comes first.
_KINDS: dict[type, tuple[Callable[[Any], str], Callable[[Any], Any]]] = {
    datetime: (_write_datetime, _read_datetime),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (duration_iso_string, parse_duration),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    **{kind.__name__: read for kind, (_, read) in _KINDS.items()},
}
# The kind of an argument that its annotation rebuilds
_ANNOTATED = "annotated"


class Arguments(NamedTuple):
    args: list[Any]
    kwargs: dict[str, Any]


class _NeedsAnnotation(WrongType):
    pass


class Signature(types.Codec):
    """Stands where a workflow has its ``payload_type``."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._signature = function, inspect.signature(function)
        self._call = f"{function.__name__}()"

    def write(self, value: object, what: str, encode: Callable[[object], str]) -> str:
        """Any value but ``Arguments`` is the one argument, unless it is ``None``."""
        args, kwargs = value if isinstance(value, Arguments) else ([] if value is None else [value], {})
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise WrongType(f"The arguments do not fit {self._call}: {error}.") from None
        marks: list[Any] = []
        args = [self._store(each, index, marks, encode) for index, each in enumerate(args)]
        kwargs = {name: self._store(each, name, marks, encode) for name, each in kwargs.items()}
        if not (kwargs or marks) and (not args or (len(args) == 1 and _stands_alone(args[0]))):
            return encode(args[0] if args else None)
        extras = {name: each for name, each in (("@kwargs", kwargs), ("@types", marks)) if each}
        return encode({"@args": args, **extras})

    def read(self, data: str | bytes | None, what: str) -> Arguments:
        call = values.decode(data)
        if call is None:
            return Arguments([], {})
        if _stands_alone(call):  # perhaps from outside, where nobody knew the annotation
            return Arguments([self._rebuild(call, 0) if self._names_a_class(0) else call], {})
        try:
            args, kwargs = list(call["@args"]), dict(call.get("@kwargs", {}))
            for (key, *rest), kind in call.get("@types", ()):
                holder: Any = kwargs if isinstance(key, str) else args
                for inner in rest:
                    holder, key = holder[key], inner
                value = holder[key]
                holder[key] = self._rebuild(value, key) if kind == _ANNOTATED else _READERS[kind](value)
        except (LookupError, ArithmeticError, AttributeError) as error:
            raise InvalidValue(f"{what} is not a call of {self._call}: {error!r:.200}") from None
        return Arguments(args, kwargs)

    def by_name(self, call: object) -> object:
        """A stored call for people to read: each argument under the name of its parameter."""
        if _stands_alone(call):
            call = {"@args": [call]}
        with suppress(TypeError, LookupError):  # the function has changed since
            return self._signature.bind(*call["@args"], **call.get("@kwargs", {})).arguments  # type: ignore[index, attr-defined]
        return call

    def _store(self, value: object, key: int | str, marks: list[Any], encode: Callable[[object], str]) -> Any:
        annotation, own = self._annotation(key), list[Any]()
        try:
            if type(value) is str and isinstance(annotation, type) and annotation in _KINDS:
                value = self._parsed(value, annotation, key)
            plain = self._plain(value, (key,), own)
            if not self._names_a_class(key):
                marks += own
                return plain
        except _NeedsAnnotation:
            if annotation in (None, Any, object):
                raise
        marks.append([[key], _ANNOTATED])
        return values.loads(types.of(annotation).write(value, self._describe(key), encode))

    def _parsed(self, text: str, kind: type, key: int | str) -> object:
        """Text, as from a command line."""
        with suppress(ValueError, ArithmeticError):
            if (value := _KINDS[kind][1](text)) is not None:
                return value
        raise WrongType(f"{self._describe(key)} is annotated as {kind.__name__}, which its text is not.")

    def _plain(self, value: Any, path: Path, marks: list[Any]) -> Any:
        if isinstance(value, Model | QuerySet):
            problem = f"It is a {type(value).__name__}. Pass primary keys, and let the job load the rows."
            raise WrongType(f"{self._describe(path[0])} cannot be stored. {at(path[1:], problem)}")
        if isinstance(value, _SCALARS) or len(path) > values.MAX_DEPTH:  # the encoder refuses the latter
            return value
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: self._plain(each, (*path, key), marks) for key, each in value.items()}
        if isinstance(value, list | tuple):
            items = [self._plain(each, (*path, index), marks) for index, each in enumerate(value)]
            marks += [] if isinstance(value, list) else [[path, "tuple"]]
            return items
        if isinstance(value, Promise):
            return str(value)
        for kind, (write, _) in _KINDS.items():
            if isinstance(value, kind):
                marks.append([path, kind.__name__])
                return write(value)
        name = "dict whose keys are not all text" if isinstance(value, dict) else type(value).__name__
        problem = f"It is a {name}. Convert it, or annotate the parameter and {types.INSTALL}"
        raise _NeedsAnnotation(f"{self._describe(path[0])} cannot be stored. {at(path[1:], problem)}")

    def _rebuild(self, value: object, key: Any) -> Any:
        return types.of(self._annotation(key)).read(values.dumps(value), self._describe(key))

    def _describe(self, key: object) -> str:
        return f"The argument {self._parameter(key) or key!r} of {self._call}"

    def _parameter(self, key: object) -> str | None:
        names, rest = self._places[isinstance(key, str)]
        return names.get(key, rest)

    def _annotation(self, key: object) -> Any:
        return self._annotations.get(self._parameter(key))

    def _names_a_class(self, key: object) -> bool:
        return self._parameter(key) in self._with_classes

    @cached_property
    def _places(self) -> tuple[tuple[dict[object, str], str | None], ...]:
        """By position, and then by keyword: the parameters' names, and the one that takes the rest."""
        kinds = {name: each.kind for name, each in self._signature.parameters.items()}
        rests = {kind: name for name, kind in kinds.items()}
        kind = inspect.Parameter
        positional = [name for name in kinds if kinds[name] < kind.VAR_POSITIONAL]
        keywords = [name for name in kinds if kinds[name] in (kind.POSITIONAL_OR_KEYWORD, kind.KEYWORD_ONLY)]
        return (
            (dict(enumerate(positional)), rests.get(kind.VAR_POSITIONAL)),
            ({name: name for name in keywords}, rests.get(kind.VAR_KEYWORD)),
        )

    @cached_property
    def _annotations(self) -> dict[str | None, Any]:
        """One by one, since some may name what is imported only for type checkers."""
        found: dict[str | None, Any] = {}
        names = getattr(inspect.unwrap(self._function), "__globals__", {})
        for name, parameter in self._signature.parameters.items():
            if parameter.annotation is not parameter.empty:
                with suppress(NameError, AttributeError, TypeError):
                    holder = type("", (), {"__annotations__": {name: parameter.annotation}})
                    found[name] = typing.get_type_hints(holder, names, include_extras=True)[name]
        return found

    @cached_property
    def _with_classes(self) -> set[str | None]:
        return {name for name, annotation in self._annotations.items() if _has_class(annotation)}


def _stands_alone(value: object) -> bool:
    return value is not None and not (isinstance(value, dict) and "@args" in value)


def _has_class(annotation: Any) -> bool:
    """Whether even plain JSON is to be rebuilt."""
    has_fields = any(
        hasattr(annotation, name) for name in ("model_fields", "_fields", "__dataclass_fields__")
    )
    return (
        has_fields or isinstance(annotation, type(Enum)) or any(map(_has_class, typing.get_args(annotation)))
    )
