from decimal import Decimal
from typing import Any

from workflow_app import (
    Failure,
    FlowControl,
    NonRetryableError,
    StepFailed,
    StepSettings,
    WorkflowContext,
    WorkflowView,
    steps,
)

from . import orders, payments
from .models import Order
from .orders import Cart

# The provider allows three charges at once. No other step is held up by that.
PAYMENTS = StepSettings(flow_control=FlowControl("payments", parallelism=3), retries=5, retry_delay="500")
CARRIER = StepSettings(flow_control=FlowControl("carrier", rate=10, period="1s"))

LARGE_ORDER = Decimal(1000)
REVIEW_EVENT = "order-reviewed"


class Checkout(WorkflowView):
    def parse_payload(self, data: Any) -> Cart:
        try:
            return Cart(**(data or {}))
        except (TypeError, ValueError) as error:
            raise NonRetryableError(
                f"The payload must be a cart of product, quantity and card: {error}"
            ) from None

    def workflow(self, context: WorkflowContext) -> dict[str, Any]:
        cart = context.request_payload
        order = context.run("reserve", lambda: orders.reserve(cart, context.workflow_run_id), atomic=True)
        order_id = order["id"]

        def give_up(status: str) -> dict[str, Any]:
            context.run("release", lambda: orders.release(order_id, status), atomic=True)
            return {"order": order_id, "status": status}

        if Decimal(order["total"]) >= LARGE_ORDER:
            review = context.wait_for_event("review", REVIEW_EVENT, timeout="3d")
            if review.timeout or review.event_data != {"approved": True}:
                return give_up(Order.Status.REJECTED)

        try:
            context.run(
                "charge",
                lambda: payments.charge(order_id, cart.card, context.idempotency_key),
                PAYMENTS,
                catch=payments.CardDeclined,
            )
        except StepFailed:
            return give_up(Order.Status.DECLINED)

        context.run("confirm", lambda: orders.set_status(order_id, Order.Status.PAID))
        shipping = context.invoke("ship", Shipping, {"order": order_id}, label=f"order-{order_id}")
        if shipping.is_failed or shipping.is_canceled:
            return {"order": order_id, "status": Order.Status.PAID}
        return {"order": order_id, "status": Order.Status.SHIPPED, "tracking": shipping.body["tracking"]}

    def on_failure(self, context: WorkflowContext, failure: Failure) -> None:
        # The goods stay reserved, so that the run can be resumed.
        Order.objects.filter(run_id=context.workflow_run_id).update(status=Order.Status.STUCK)


class Shipping(WorkflowView):
    def workflow(self, context: WorkflowContext) -> dict[str, str]:
        order_id = context.request_payload["order"]
        tracking, _ = context.parallel(
            steps.Run("book carrier", lambda: orders.book_carrier(order_id), CARRIER),
            steps.Run("print label", lambda: orders.print_label(order_id)),
        )
        context.sleep("wait for pickup", "1s")
        context.run("mark shipped", lambda: orders.set_status(order_id, Order.Status.SHIPPED))
        return {"tracking": tracking}
