"""What every view that machines call has in common."""

from collections.abc import Callable
from typing import Any, TypeVar

from django.conf import settings
from django.db import transaction
from django.http import HttpRequest
from django.views.decorators.csrf import csrf_exempt

from ..protocol.headers import read_count

View = TypeVar("View", bound=Callable[..., Any])


def machine_view(view: View) -> View:
    """Opt out of CSRF, login and ``ATOMIC_REQUESTS``: the sender proves itself, and commits are ours."""
    view = csrf_exempt(view)
    view.login_required = False  # type: ignore[attr-defined]  # as login_not_required, without needing auth
    return non_atomic(view)


def non_atomic(view: View) -> View:
    """Opt out of ``ATOMIC_REQUESTS``, on every database."""
    for alias in settings.DATABASES:
        view = transaction.non_atomic_requests(using=alias)(view)
    return view


def read_body(request: HttpRequest, limit: int) -> bytes | None:
    """The body, past Django's limit on uploads but not past ours. ``None`` if it is too large."""
    if (read_count(request.headers.get("content-length")) or 0) > limit:
        return None
    body = request.read(limit + 1)
    return body if len(body) <= limit else None
