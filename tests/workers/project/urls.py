from django.conf import settings
from django.urls import path

from . import edges, grouped, late, observed, timed, untidy, watched, workflows  # noqa: F401
from .workflows import Visiting

urlpatterns = [
    path(f"{view.__name__.lower()}/", view.as_view(), name=view.__name__.lower())
    for view in Visiting.__subclasses__()
    if view.__name__ not in getattr(settings, "UNKNOWN_WORKFLOWS", ())
]
for name in getattr(settings, "UNKNOWN_WORKFLOWS", ()):
    delattr(workflows, name)  # or a run would find it without its URL
