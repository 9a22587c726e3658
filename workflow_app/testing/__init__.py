"""Tests workflows on the real engine and a virtual clock. See docs/testing.md."""

from .cases import WorkflowTestCase
from .errors import WorkflowTestError
from .journal import Attempt, Step
from .runs import Run
from .tester import WorkflowTester

__all__ = ["Attempt", "Run", "Step", "WorkflowTestCase", "WorkflowTestError", "WorkflowTester"]
