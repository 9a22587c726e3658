from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView

from .shop import reports, restocking, views, workflows

urlpatterns = [
    path("", RedirectView.as_view(url="admin/workflow_app/workflowrun/")),
    path("admin/", admin.site.urls),
    path("orders/<int:pk>/review/", views.review_order, name="review-order"),
    path("workflows/checkout/", workflows.Checkout.as_view(), name="checkout"),
    path("workflows/shipping/", workflows.Shipping.as_view(), name="shipping"),
    path("workflows/restock/", restocking.Restock.as_view(), name="restock"),
    path("workflows/nightly-report/", reports.NightlyReport.as_view(), name="nightly-report"),
    path("workflow/", include("workflow_app.urls")),
]
