from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView

from .shop import reports, restocking, views, watched, workflows

urlpatterns = [
    path("", RedirectView.as_view(url="admin/workflow_app/workflowrun/")),
    path("admin/", admin.site.urls),
    path("orders/<int:pk>/review/", views.review_order, name="review-order"),
    path("backfill/", watched.watch, {"name": "backfill"}),
    path("backfill/<run_id>/", watched.watch, {"name": "backfill"}, name="backfill-run"),
    path("answer/", watched.watch, {"name": "answer"}),
    path("answer/<run_id>/", watched.watch, {"name": "answer"}, name="answer-run"),
    path("runs/<run_id>/events/", watched.Events.as_view(), name="run-events"),
    path("workflows/checkout/", workflows.Checkout.as_view(), name="checkout"),
    path("workflows/shipping/", workflows.Shipping.as_view(), name="shipping"),
    path("workflows/restock/", restocking.Restock.as_view(), name="restock"),
    path("workflows/nightly-report/", reports.NightlyReport.as_view(), name="nightly-report"),
    path("workflow/", include("workflow_app.urls")),
]
