"""Users' values as JSON, and users' text made safe to store and to print."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime, time
from enum import Enum
from functools import partial
from itertools import accumulate
from typing import Any, NoReturn

from django.core.serializers.json import DjangoJSONEncoder

from ..exceptions import InvalidValue

MAX_DEPTH = 200

# The keys that lead to a part of a value
Path = tuple[object, ...]

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_NOT_BRACKETS = re.compile(r"[^\[\]{}]+")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Lossy(ValueError):
    """A model's JSON lacks something that the model holds."""


class _Encoder(DjangoJSONEncoder):
    may_omit_fields = False

    def default(self, o: Any) -> Any:
        if dataclasses.is_dataclass(o) and not isinstance(o, type):
            return {field.name: getattr(o, field.name) for field in dataclasses.fields(o)}
        if isinstance(o, Enum):
            return o.value
        if is_model(o):
            dump = partial(o.model_dump, mode="json", warnings=False)
            for problem in self._losses(o, dump(by_alias=False), ()):
                raise _Lossy(f"{type(o).__name__}. {problem}")
            return dump(by_alias=True)
        if isinstance(o, datetime | time) and o.microsecond % 1000:
            # Django spells it to the millisecond.
            text: str = super().default(o)
            return text.replace(f".{o.microsecond // 1000:03}", f".{o.microsecond:06}", 1)
        return dict(o) if isinstance(o, Mapping) else super().default(o)

    def _losses(self, value: Any, written: Any, path: Path) -> Iterator[str]:
        """What pydantic has masked, made null or left out."""
        if written in (None, "**********") or isinstance(written, float):
            if problem := why_unwritable(value):
                yield at(path, problem)
        elif getattr(value, "__pydantic_root_model__", False):
            yield from self._losses(value.root, written, path)
        elif isinstance(written, dict) and (is_model(value) or dataclasses.is_dataclass(value)):
            for name, held in _given_fields(value):
                if name in written:
                    yield from self._losses(held, written[name], (*path, name))
                elif not (self.may_omit_fields or _writes_itself(value)):
                    yield at((*path, name), "It would be lost. Let it be written, or pass model_dump()")
        elif isinstance(value, Mapping) and isinstance(written, dict):
            for (key, held), part in zip(value.items(), written.values(), strict=False):
                yield from self._losses(held, part, (*path, key))
        elif isinstance(value, Collection) and isinstance(written, list):
            for index, (held, part) in enumerate(zip(value, written, strict=False)):
                yield from self._losses(held, part, (*path, index))


class _EncoderForOthers(_Encoder):
    """For a call's body. It is never read back, so a model may leave fields out of it."""

    may_omit_fields = True


def is_model(value: object) -> bool:
    return hasattr(type(value), "__pydantic_serializer__") and hasattr(value, "model_dump")


def why_unwritable(value: object) -> str:
    if hasattr(value, "get_secret_value"):
        return "It is a secret, which would be written as asterisks. Declare it as str"
    if isinstance(value, float) and not math.isfinite(value):
        return f"It is {value}, which JSON does not have. Use None or text"
    return ""


def at(path: Path, problem: str) -> str:
    return f"{'.'.join(map(str, path))}: {problem}" if path else problem


def _given_fields(value: Any) -> list[tuple[str, Any]]:
    """The fields of a model or a dataclass, but for those that only hold their default."""
    if is_model(value):
        defaults = {name: field.default for name, field in type(value).model_fields.items()}
        held = {**{name: vars(value).get(name) for name in defaults}, **(value.model_extra or {})}
        return [(name, each) for name, each in held.items() if each is not defaults.get(name)]
    return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]


def _writes_itself(value: Any) -> bool:
    return is_model(value) and bool(value.__pydantic_decorators__.model_serializers)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _float_or_text(text: str) -> float | str:
    """1e999 would become infinity, which could never be written again."""
    number = float(text)
    return text if math.isinf(number) else number


_encode = _Encoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
for_others = _EncoderForOthers(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
_decoder = json.JSONDecoder(parse_constant=_refuse_constant)
_value_decoder = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=_float_or_text)


def dumps(value: object, encoder: Callable[[object], str] = _encode) -> str:
    """Compact JSON that is always valid UTF-8: a lone surrogate stays an escape."""
    text = encoder(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def loads(text: str | bytes, decoder: json.JSONDecoder = _decoder) -> Any:
    """Strict JSON. Every way to fail is a ``ValueError``."""
    if not isinstance(text, str):
        text = text.decode()
    try:
        # A replay reads every result again. For a small one, ``decode``'s wrapping costs more than the scan.
        value, end = decoder.scan_once(text, 0)  # type: ignore[attr-defined]
        if end == len(text):
            return value
    except (StopIteration, RecursionError):
        pass
    try:
        return decoder.decode(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def load_first(text: str, start: int) -> tuple[Any, int]:
    """The JSON value that begins at ``start``, and where it ends."""
    try:
        return _decoder.raw_decode(text, start)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def encode(
    value: object,
    what: str,
    limit: int,
    setting: str = "MAX_MESSAGE_SIZE",
    encoder: Callable[[object], str] = _encode,
) -> str:
    """A user's value as JSON of at most ``limit`` bytes. ``what`` names it in an error."""
    try:
        text = dumps(value, encoder)
    except RecursionError:
        raise _too_deep(what) from None
    except _Lossy as error:
        raise InvalidValue(f"{what} has a model that cannot be written: {error}.") from None
    except (TypeError, ValueError) as error:
        raise InvalidValue(f"{what} is not JSON: {error}. Use plain data, such as an id.") from None
    check_size(len(text) if text.isascii() else len(text.encode()), what, limit, setting)
    if len(text) > MAX_DEPTH and _depth(text) > MAX_DEPTH:
        raise _too_deep(what)
    return text


def decode(data: str | bytes | None) -> Any:
    """A user's value read back: JSON, else the text as it is, else the bytes. Nothing is ``None``."""
    if not data:
        return None
    try:
        text = data if isinstance(data, str) else data.decode()
    except UnicodeDecodeError:
        return data
    try:
        return loads(text, _value_decoder)
    except ValueError:
        return text


def check_size(size: int, what: str, limit: int, setting: str = "MAX_MESSAGE_SIZE") -> None:
    if size > limit:
        raise InvalidValue(
            f"{what} is {size:,} bytes, above the limit of {limit:,} ({setting}). "
            "Store large data elsewhere and pass a reference."
        )


def history_too_large(limit: int) -> InvalidValue:
    return InvalidValue(
        f"The run's history is above the limit of {limit:,} bytes (MAX_HISTORY_SIZE). "
        "Return less from its steps, or move part of the work to child runs."
    )


def storable(text: str) -> str:
    """Text that every database accepts: NUL and lone surrogates become visible escapes."""
    text = text.replace("\x00", "\\x00")
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def printable(text: object) -> str:
    """One line that cannot move a terminal's cursor or forge a line of a log."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def _depth(text: str) -> int:
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    brackets = _NOT_BRACKETS.sub("", outside_strings)
    return max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0)


def _too_deep(what: str) -> InvalidValue:
    return InvalidValue(f"{what} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
