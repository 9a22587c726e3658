from django.contrib.auth.decorators import permission_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.http import require_http_methods

from workflow_app import Client

from .models import Order
from .workflows import LARGE_ORDER, REVIEW_EVENT


@require_http_methods(["GET", "POST"])
@permission_required("shop.review_order")
def review_order(request: HttpRequest, pk: int) -> HttpResponse:
    """Only a logged-in POST decides. A bare link would be followed by the first mail scanner to see it."""
    order = get_object_or_404(Order, pk=pk, total__gte=LARGE_ORDER)
    approved = None
    if request.method == "POST":
        approved = request.POST.get("decision") == "approve"
        Client().notify(REVIEW_EVENT, {"approved": approved}, run_id=order.run_id)
    return render(request, "shop/review_order.html", {"title": order, "order": order, "approved": approved})
