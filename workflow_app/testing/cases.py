"""The kit for Django's own test runner."""

from django.test import TestCase

from ..conf import conf
from .tester import WorkflowTester


class WorkflowTestCase(TestCase):
    """A ``TestCase`` with a fresh ``self.workflows`` for each test. It mixes with other test cases."""

    workflows: WorkflowTester

    @classmethod
    def setUpClass(cls) -> None:
        # A run that setUpTestData triggers must not reach QStash either.
        embedded = conf.forcing_embedded()
        embedded.__enter__()
        cls.addClassCleanup(embedded.__exit__, None, None, None)
        super().setUpClass()

    def setUp(self) -> None:
        self.workflows = WorkflowTester().__enter__()
        self.addCleanup(self.workflows.__exit__, None, None, None)
        super().setUp()
