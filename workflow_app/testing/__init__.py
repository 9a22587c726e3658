"""Tests workflows on the real engine and a virtual clock. See docs/testing.md."""

from .errors import WorkflowTestError
from .journal import Attempt, Step
from .tester import Run, WorkflowTestCase, WorkflowTester

__all__ = ["Attempt", "Run", "Step", "WorkflowTestCase", "WorkflowTestError", "WorkflowTester"]
