"""Run by Django's own runner, from test_environment.py. Each test has a subtest that fails."""

from project.shop.workflows import Checkout
from workflow_app.testing import WorkflowTestCase


class Plain(WorkflowTestCase):
    def test_sizes(self):
        for size in (1, 2):
            with self.subTest(size=size):
                assert size < 2


class HoldingARun(WorkflowTestCase):
    databases = "__all__"

    def test_state(self):
        self.checkout = self.workflows.run(Checkout, run_id="kept")
        with self.subTest(run=self.checkout):
            assert self.checkout.state == "failed"
