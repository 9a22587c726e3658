from typing import Any

from django.contrib import messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.contrib.auth.decorators import permission_required
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods

from workflow_app import Client

from .models import Order
from .workflows import LARGE_ORDER, REVIEW_EVENT

DECISIONS = {"approve": "approved", "reject": "rejected"}


@require_http_methods(["GET", "POST"])
@permission_required("shop.review_order")
def review_order(request: HttpRequest, pk: int) -> HttpResponse:
    """Only a logged-in POST decides. A bare link would be followed by the first mail scanner to see it."""
    order = get_object_or_404(Order, pk=pk, total__gte=LARGE_ORDER)
    is_in_review = order.run_id in [waiter.run_id for waiter in Client().waiters(REVIEW_EVENT)]
    status = 200
    if (decision := request.POST.get("decision")) in DECISIONS:
        if _decide(request.user, order, decision, is_in_review=is_in_review):
            messages.success(request, f"You {DECISIONS[decision]} this order.")
        else:
            messages.warning(request, "This order was not in review, so your decision changed nothing.")
        return redirect(request.path)
    if request.method == "POST":
        messages.error(request, "Choose to approve or to reject the order.")
        status = 400
    context = {"title": order, "order": order, "is_in_review": is_in_review}
    return render(request, "shop/review_order.html", context, status=status)


@transaction.atomic
def _decide(user: Any, order: Order, decision: str, *, is_in_review: bool) -> bool:
    """Whether this is the decision that stands. Under the order's lock, a second click finds the first."""
    orders, note = Order.objects.filter(pk=order.pk), f"{DECISIONS[decision].capitalize()} the order."
    orders.select_for_update().get()
    history = LogEntry.objects.filter(content_type=get_content_type_for_model(order), object_id=order.pk)
    if earlier := history.first():
        return (earlier.user_id, earlier.change_message) == (user.pk, note)
    event = {"approved": decision == "approve"}
    # QStash is told after the commit, and so gives no answer here.
    if not is_in_review or Client().notify(REVIEW_EVENT, event, run_id=order.run_id) == []:
        return False
    LogEntry.objects.log_actions(user.pk, orders, CHANGE, note)
    return True
