"""Tests workflows on the real engine and a virtual clock. See docs/testing.md."""

from .journal import Attempt, Step
from .stubs import WorkflowTestError
from .tester import Run, WorkflowTestCase, WorkflowTester

__all__ = ["Attempt", "Run", "Step", "WorkflowTestCase", "WorkflowTestError", "WorkflowTester"]
