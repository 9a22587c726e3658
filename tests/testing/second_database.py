"""Run by Django's own runner, from test_environment.py."""

from django.db import transaction

from project.shop.models import Order
from project.shop.workflows import Checkout
from workflow_app.models import WorkflowRun
from workflow_app.testing import WorkflowTestCase


class SecondDatabaseTests(WorkflowTestCase):
    databases = {"default", "flows"}

    @classmethod
    def setUpTestData(cls):
        cls.early_id = Checkout.trigger({"card": "declined"})

    def test_a_checkout_spans_both_databases(self):
        run = self.workflows.run(Checkout, {"card": "flaky"})

        assert Order.objects.get(run_id=run.id).status == "shipped"
        assert WorkflowRun.objects.using("flows").filter(run_id=run.id).exists()
        assert not WorkflowRun.objects.using("default").exists()

    def test_a_run_from_the_class_data_is_on_the_engine(self):
        assert self.workflows.get(self.early_id).finish().result["status"] == "declined"

    def test_a_trigger_counts_if_its_transaction_on_the_other_database_commits(self):
        with transaction.atomic():
            kept = Checkout.trigger()
        with transaction.atomic():
            Checkout.trigger()
            transaction.set_rollback(True)

        assert [run.id for run in self.workflows.runs] == [self.early_id, kept]
