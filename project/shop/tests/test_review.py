"""The review of a large order, tested with Django's ``TestCase`` and test client."""

from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.urls import reverse

from workflow_app import Client
from workflow_app.testing import WorkflowTestCase

from ..models import ChargeAttempt, Order, Product
from ..orders import Cart
from ..workflows import Checkout


class ReviewTests(WorkflowTestCase):
    @classmethod
    def setUpTestData(cls):
        Product.objects.create(name="urn", price=2000, stock=1)
        cls.reviewer = User.objects.create_user("reviewer")
        cls.reviewer.user_permissions.add(Permission.objects.get(codename="review_order"))

    def setUp(self):
        super().setUp()
        self.checkout = self.workflows.start(Checkout, {"product": "urn"})
        self.url = reverse("review-order", args=[Order.objects.get().pk])

    def test_an_approved_order_is_shipped(self):
        self.client.force_login(self.reviewer)

        self.client.post(self.url, {"decision": "approve"})

        assert self.checkout.finish().result["status"] == "shipped"

    def test_a_rejected_order_is_never_charged(self):
        self.client.force_login(self.reviewer)

        self.client.post(self.url, {"decision": "reject"})

        assert self.checkout.finish().result["status"] == "rejected"
        assert not ChargeAttempt.objects.exists()

    def decide(self, decision):
        self.client.force_login(self.reviewer)
        return self.client.post(self.url, {"decision": decision}, follow=True)

    def test_a_second_decision_is_refused(self):
        self.assertContains(self.decide("approve"), "You approved this order.")

        self.assertContains(self.decide("reject"), "so your decision changed nothing")
        assert self.checkout.finish().result["status"] == "shipped"
        self.assertContains(self.decide("reject"), "The order is shipped")

    def test_a_double_click_decides_once_and_the_history_says_who_did(self):
        for _ in range(2):
            self.assertContains(self.decide("approve"), "You approved this order.")

        entry = LogEntry.objects.get(object_id=Order.objects.get().pk)
        assert (entry.user, entry.change_message) == (self.reviewer, "Approved the order.")

    def test_a_decision_after_the_deadline_is_refused(self):
        self.checkout.finish()

        page = self.decide("approve")

        self.assertContains(page, "so your decision changed nothing")
        self.assertContains(page, "The order is rejected")
        self.assertNotContains(page, "Approve")

    def test_a_decision_after_a_cancel_is_refused(self):
        Client().cancel(Order.objects.get().run_id)
        self.workflows.advance()

        page = self.decide("approve")

        self.assertContains(page, "so your decision changed nothing")
        self.assertContains(page, "The order is canceled")

    def test_a_post_without_a_decision_decides_nothing(self):
        self.client.force_login(self.reviewer)

        self.assertContains(self.client.post(self.url), "Choose", status_code=400)

        self.workflows.advance()
        assert self.checkout.state == "waiting"

    def test_the_list_of_orders_leads_to_the_review_and_to_the_runs(self):
        self.client.force_login(User.objects.create_superuser("admin"))
        run_id = Checkout.place(Cart())
        self.workflows.advance()
        label = f"order-{Order.objects.get(run_id=run_id).reference}"

        page = self.client.get(reverse("admin:shop_order_changelist"))

        self.assertContains(page, self.url, 1)
        self.assertContains(page, f"?q={label}")
        assert run_id in [log.run_id for log in Client().logs(label=label)]

    def test_following_the_link_decides_nothing(self):
        self.client.force_login(self.reviewer)

        self.assertContains(self.client.get(self.url, {"decision": "approve"}), "Approve")

        self.workflows.advance()
        assert self.checkout.state == "waiting"

    def test_a_stranger_cannot_approve(self):
        self.client.post(self.url, {"decision": "approve"})

        self.workflows.advance()
        assert self.checkout.state == "waiting"
