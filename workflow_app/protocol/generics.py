"""What annotations need and Python 3.10 lacks: ``Unpack``, and type variables with defaults."""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import typing_extensions
    from typing_extensions import Unpack as Unpack

    Value = typing_extensions.TypeVar("Value", default=Any, covariant=True)
    Payload = typing_extensions.TypeVar("Payload", default=Any)
    Result = typing_extensions.TypeVar("Result", default=object)
else:
    Unpack = None  # annotations that use it are quoted
    Value = TypeVar("Value", covariant=True)
    Payload = TypeVar("Payload")
    Result = TypeVar("Result")
