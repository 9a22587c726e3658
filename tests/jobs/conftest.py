import pytest

from workflow_app.host import declarations

_before = set(declarations.registered)
from . import declared  # noqa: E402

_OWN = [declarations.registered.pop(name) for name in set(declarations.registered) - _before]


@pytest.fixture(autouse=True)
def calls(_declarations):
    for each in _OWN:
        declarations.register(each)
    declared.calls.clear()
    return declared.calls


@pytest.fixture
def declare():
    """Applies a decorator to a function of a test, as if that stood at the top of its module."""

    def declare(decorator, function):
        function.__qualname__ = function.__name__
        return decorator(function)

    return declare
