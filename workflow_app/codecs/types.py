"""Checks a value against its declared type, and rebuilds it from JSON, with pydantic."""

import dataclasses
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Set
from datetime import datetime
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from django.utils.functional import Promise

from ..exceptions import InvalidValue, UsageError, WrongType
from ..protocol import values
from ..protocol.values import Path, at

if TYPE_CHECKING:
    from pydantic_core import SchemaValidator

SHOWN_PROBLEMS = 5
INSTALL = 'pip install "django-workflow-app[typed]"'

_NUMBERS = (int, float, Decimal)
# JSON would turn these into text.
_KEYS = (int, float, bool, type(None))
_TELL_APART = "Give each class of the union a Literal field that tells them apart"

Schema = dict[str, Any]


class Codec(ABC):
    """How the values of one declaration become JSON and come back. ``what`` names the value in an error."""

    @abstractmethod
    def write(self, value: object, what: str, encode: Callable[[object], str]) -> str: ...

    @abstractmethod
    def read(self, data: str | bytes | None, what: str) -> Any: ...

    def receive(self, data: str | bytes | None, what: str) -> Any:
        return self.read(data, what)


class DeclaredType(Codec):
    def __init__(self, declared: Any) -> None:
        is_class = isinstance(declared, type) and not hasattr(declared, "__args__")
        self._name = declared.__name__ if is_class else repr(declared)
        try:
            from pydantic import PydanticUserError, TypeAdapter
        except ImportError:
            raise UsageError(f"A declared type, such as {self._name}, needs pydantic: {INSTALL}") from None
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(declared)
        except PydanticUserError as error:
            reason = error.message.splitlines()[0]
            raise UsageError(f"{self._name} cannot be the type of a value. {reason}") from None

    def write(self, value: object, what: str, encode: Callable[[object], str]) -> str:
        """The value as JSON. It is refused unless it would be read back unchanged."""
        text, rebuilt = self._round_trip(value, what, encode)
        # Plain data may leave out a field whose default is new each time. Replays need the same one.
        if isinstance(value, dict | list) and next(self._changes(rebuilt, self.read(text, what)), None):
            text, _ = self._round_trip(rebuilt, what, encode)
        return text

    def read(self, data: str | bytes | None, what: str) -> Any:
        return self._validate(self._validator, data, what)

    def receive(self, data: str | bytes | None, what: str) -> Any:
        """Read data whose writer did not know this type. It is refused if it fits two classes of a union."""
        value = self.read(data, what)
        if self._reversed is not self._validator:
            other = self._validate(self._reversed, data, what)
            for path, first, second in self._changes(value, other):
                if _fields(first) is not None and _class(first) is not _class(second):
                    names = f"{type(first).__name__} and {type(second).__name__}"
                    raise self._misfit(what, at(path, f"It fits both {names}. {_TELL_APART}"))
        return value

    def _round_trip(self, value: object, what: str, encode: Callable[[object], str]) -> tuple[str, Any]:
        try:
            plain = self._adapter.dump_python(
                value, mode="json", by_alias=True, round_trip=True, warnings=False, fallback=_text_or_none
            )
        except (TypeError, ValueError) as error:
            raise self._misfit(what, str(error)) from None
        try:
            text = encode(plain)
        except InvalidValue:
            # The encoder does not say which field holds an infinity.
            self._check(plain, json.loads(json.dumps(plain), parse_constant=lambda _: None), what)
            raise
        rebuilt = self.read(text, what)
        self._check(value, rebuilt, what)
        return text, rebuilt

    def _check(self, sent: object, rebuilt: object, what: str) -> None:
        for path, before, after in self._changes(sent, rebuilt, is_input=True):
            raise self._misfit(what, at(path, _describe(before, after)))

    def _changes(
        self, sent: Any, back: Any, path: Path = (), *, is_input: bool = False
    ) -> Iterator[tuple[Path, Any, Any]]:
        """Where two values differ. Plain JSON in an input may be converted, but not inside an instance."""
        if isinstance(sent, Promise):
            sent = str(sent)
        # Only a class that the type does not name, as TextChoices under ``str``, may become its base.
        is_lost = isinstance(sent, Enum | tuple) and type(sent) is not type(back)
        if is_lost and repr(type(sent)) in self._spelled_out:
            yield path, sent, back
        elif (pairs := _pairs(sent, back, is_input)) is not None:
            is_input = is_input and _fields(sent) is None
            for key, before, after in pairs:
                yield from self._changes(before, after, (*path, key), is_input=is_input)
        elif not (_is_same(sent, back) or (is_input and _is_converted(sent, back))):
            yield path, sent, back

    def _validate(self, validator: "SchemaValidator", data: str | bytes | None, what: str) -> Any:
        from pydantic import ValidationError

        try:
            try:
                return validator.validate_json(data or "null", by_alias=True)
            except ValidationError as error:
                if error.errors()[0]["type"] != "json_invalid":
                    raise
                # Text from outside, or JSON that only Python reads, such as a lone surrogate
                return validator.validate_python(values.decode(data), by_alias=True)
        except ValidationError as error:
            problems = [at(each["loc"], each["msg"]) for each in error.errors()[:SHOWN_PROBLEMS]]
            raise self._misfit(what, "; ".join(problems)) from None

    @cached_property
    def _schema(self) -> Any:
        self._adapter.rebuild()  # a model may have put off building its schema
        return self._adapter.core_schema

    @cached_property
    def _spelled_out(self) -> str:
        return repr(self._schema)

    @cached_property
    def _validator(self) -> Any:
        schema = _edited(self._schema, _read_as_written)
        return self._adapter.validator if schema == self._schema else _build(schema)

    @cached_property
    def _reversed(self) -> Any:
        """Of the members of a union that fit equally well, pydantic takes the first. This takes the last."""
        schema = _edited(self._schema, _reverse_union)
        return self._validator if schema == self._schema else _build(_edited(schema, _read_as_written))

    def _misfit(self, what: str, problem: str) -> WrongType:
        return WrongType(f"{what} does not fit {self._name}. {problem}.")


def of(declared: Any) -> Codec:
    if isinstance(declared, Codec):
        return declared
    try:
        hash(declared)
    except TypeError:  # as Annotated[...] may be
        return DeclaredType(declared)
    # int | float equals float | int, but does not validate alike.
    return _remembered(declared, "" if isinstance(declared, type) else repr(declared))


@lru_cache(maxsize=1024)
def _remembered(declared: Any, spelling: str) -> DeclaredType:
    return DeclaredType(declared)


def _edited(schema: Any, edit: Callable[[Schema], Schema]) -> Any:
    if type(schema) in (list, tuple):
        return type(schema)(_edited(each, edit) for each in schema)
    if type(schema) is not dict:
        return schema
    # A default is a user's value, whatever it looks like.
    is_default = schema.get("type") == "default"
    return edit({k: v if is_default and k == "default" else _edited(v, edit) for k, v in schema.items()})


def _read_as_written(schema: Schema) -> Schema:
    """Let each field also be read under the name that it is written under."""
    if schema.get("type") in ("model-fields", "typed-dict"):
        return {**schema, "fields": {name: _with_alias(name, f) for name, f in schema["fields"].items()}}
    return _with_alias(schema["name"], schema) if schema.get("type") == "dataclass-field" else schema


def _with_alias(name: str, field: Schema) -> Schema:
    read, written = field.get("validation_alias") or name, field.get("serialization_alias") or name
    # An alias is a key, a path, or a list of paths.
    paths = [[read]] if isinstance(read, str) else read if isinstance(read[0], list) else [read]
    return field if [written] in paths else {**field, "validation_alias": [*paths, [written]]}


def _reverse_union(schema: Schema) -> Schema:
    is_open = schema.get("type") == "union" and schema.get("mode") != "left_to_right"
    return {**schema, "choices": schema["choices"][::-1]} if is_open else schema


def _build(schema: Any) -> "SchemaValidator":
    from pydantic_core import SchemaValidator

    # Otherwise each model's own validator would be used in place of its edited schema.
    return SchemaValidator(schema, _use_prebuilt=False)


def _text_or_none(value: object) -> str | None:
    """For what pydantic cannot write. ``None`` is then refused under its field's name."""
    return str(value) if isinstance(value, Promise) else None


def _class(value: object) -> Any:
    """``Page[int]`` is a ``Page``, as it is for pydantic's own comparison."""
    return getattr(value, "__pydantic_generic_metadata__", {}).get("origin") or type(value)


def _fields(value: Any) -> dict[str, Any] | None:
    """What a model or a dataclass holds."""
    if values.is_model(value):
        own = {name: vars(value).get(name) for name in type(value).model_fields}
        return {**own, **(value.model_extra or {}), **(value.__pydantic_private__ or {})}
    if dataclasses.is_dataclass(type(value)):
        return {
            f.name: getattr(value, f.name, None) for f in dataclasses.fields(value) if f.init or f.compare
        }
    return None


def _pairs(sent: Any, back: Any, is_input: bool) -> list[tuple[object, Any, Any]] | None:
    """Each part of a value beside what became of it, or ``None`` if they are compared as wholes."""
    after = _fields(back)
    if (before := _fields(sent)) is not None:
        return _by_key(before, after) if after is not None and _class(sent) is _class(back) else None
    if is_input and getattr(back, "__pydantic_root_model__", False):
        return [("root", sent, back.root)]
    if isinstance(sent, Mapping) and after is not None and is_input:
        aliases = {f.alias: name for name, f in getattr(type(back), "model_fields", {}).items()}
        # Which other keys a class ignores is up to that class.
        names = {key: name for key in sent if (name := aliases.get(key, key)) in after}
        return [(key, sent[key], after[name]) for key, name in names.items()]
    if isinstance(sent, Mapping) and isinstance(back, Mapping):
        if len(sent) != len(back) or any(key not in back and type(key) in _KEYS for key in sent):
            return _by_key(sent, back)
        # Keys that have been converted are still in their order. Others may not be, as in a TypedDict.
        keys = {key: key for key in back}
        others = [keys[key] for key in sent] if sent.keys() == keys.keys() else back
        return [
            (key, before, after)
            for key, other in zip(sent, others, strict=True)
            for before, after in ((key, other), (sent[key], back[other]))
        ]
    if isinstance(sent, Set) and isinstance(back, Set) and sent == back:
        members = {each: each for each in back}
        return [(index, each, members[each]) for index, each in enumerate(sent)]
    is_alike = isinstance(sent, type(back)) or (is_input and type(sent) is list)
    if is_alike and isinstance(sent, list | tuple) and isinstance(back, list | tuple):
        return list(zip(range(len(sent)), sent, back, strict=True)) if len(sent) == len(back) else None
    return None


def _by_key(sent: Mapping[Any, Any], back: Mapping[Any, Any]) -> list[tuple[object, Any, Any]]:
    return [(key, value, back.get(key, dataclasses.MISSING)) for key, value in sent.items()]


def _is_same(sent: Any, back: Any) -> bool:
    kind: Any = type(sent)
    if isinstance(sent, datetime) and isinstance(back, datetime):
        # In the hour that a clock repeats, a time equals none of another zone.
        return sent == back or sent.isoformat() == back.isoformat()
    if kind is type(back) and kind.__eq__ is object.__eq__ and not isinstance(sent, Enum):
        return True  # no two instances of such a class are equal
    is_alike = isinstance(sent, type(back)) or (kind in _NUMBERS and type(back) in _NUMBERS)
    return is_alike and _fields(sent) is None and bool(sent == back)


def _is_converted(sent: object, back: object) -> bool:
    """Whether plain JSON has been parsed, as text into a date. A whole number must not be rounded."""
    if back is dataclasses.MISSING or (type(sent) is int and type(back) is float and abs(sent) > 2**53):
        return False
    if isinstance(sent, float):
        return math.isfinite(sent)
    return sent is None or type(sent) in (str, int, bool, list, dict)


def _describe(sent: Any, back: Any) -> str:
    """It quotes no value, since that may be a secret."""
    if problem := values.why_unwritable(sent):
        return problem
    if back is dataclasses.MISSING:
        return "It would be lost. Declare it, or leave it out. An undeclared key must be text"
    if _class(sent) is _class(back):
        return "It would come back with another value. Let it be written and read as it is"
    hint = "Declare its own class, or convert it first"
    if _fields(sent) is not None and _fields(back) is not None and not isinstance(sent, type(back)):
        hint = _TELL_APART
    return f"This {type(sent).__name__} would come back as {type(back).__name__}. {hint}"
