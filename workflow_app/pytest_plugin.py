"""The ``workflows`` fixture. pytest loads this module by itself, before Django is set up."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .testing import WorkflowTester


@pytest.fixture
def workflows(db: None) -> "Iterator[WorkflowTester]":
    """Runs workflows on a virtual clock, inside the test's transaction. It needs pytest-django."""
    from .testing import WorkflowTester

    with WorkflowTester() as tester:
        yield tester
