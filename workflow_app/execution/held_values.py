"""Notices a step that changes the payload or an earlier result in place, which no replay would repeat."""

import gc
import io
import pickle
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

_IMMUTABLE = {str, bytes, int, float, bool, type(None)}
_CODE = (type, FunctionType, ModuleType)


class Snapshot(pickle.Pickler):
    """The state of some values, read without running any of their code.

    Its memo keeps their parts alive, so no other object can come to have the same ``id``.
    """

    def __init__(self, values: list[Any]) -> None:
        super().__init__(file := io.BytesIO())
        try:
            self.dump(values)
            self.state: object = file.getvalue()
        except RecursionError:
            self.state = object()  # equal to no other

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        parts = () if issubclass(type(value), _CODE) else gc.get_referents(value)
        return list, (), None, iter([id(value), *parts])


class HeldValues:
    """The mutable values that a workflow was given, for as long as it holds them or any part of them."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._limit = 2

    def add(self, value: object) -> None:
        if type(value) not in _IMMUTABLE:
            self._values.append(value)
            if len(self._values) > self._limit:
                self._drop_unused()
                self._limit = 2 * len(self._values) + 1

    def snapshot(self) -> Snapshot | None:
        return Snapshot(self._values) if self._values else None

    def have_changed(self, since: Snapshot) -> bool:
        return Snapshot(self._values).state != since.state

    def _drop_unused(self) -> None:
        """Else a long run would keep every result in memory, and compare them all at every step."""
        level, used = self._values, dict[int, Any]()
        self._values = []
        while level:
            level.append(object())  # nothing but the list refers to it
            counts = list(map(sys.getrefcount, level))
            used |= {id(each): each for each, count in zip(level, counts, strict=True) if count > counts[-1]}
            level = _mutable(gc.get_referents(*[each for each in level if id(each) not in used]))
        self._values = list(used.values())


def _mutable(parts: Iterable[Any]) -> list[Any]:
    return list({id(each): each for each in parts if type(each) not in _IMMUTABLE}.values())
