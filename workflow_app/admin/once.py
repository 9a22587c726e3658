"""Makes every form act once, and only on what its reader saw.

A form has a ticket: a random part, and the state that it was made for. The link to a confirmation carries
the ticket too, so that Back leads to the form that was sent, and not to a fresh one.
"""

import hashlib
import json
import secrets
from collections.abc import Callable
from time import monotonic, sleep
from typing import NamedTuple

from django.contrib import messages
from django.db import IntegrityError
from django.http import HttpRequest
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ..codecs import encryption
from ..exceptions import WorkflowError
from ..host import clock
from ..host.database import writing
from ..models import Receipt

# Seconds for which a second click waits for the first, and after which the first counts as cut off
PATIENCE, MAX_AGE = 20.0, 600.0
REPEATED = gettext_lazy("The form was sent again, which did nothing more.")


class Done(NamedTuple):
    """``message`` goes to the operator and to the admin's log."""

    message: str
    level: int = messages.SUCCESS
    # Where to go on: a run's id from an action, a URL from a view, or the rest of a job on many runs
    then: str = ""


class Stale(WorkflowError):
    """The form was made for a state that is over."""


def new_ticket(state: str = "") -> str:
    return f"{secrets.token_hex(8)}.{state}"


def ticket_of(request: HttpRequest, state: Callable[[], str | None] = str) -> str:
    return request.POST.get("ticket") or request.GET.get("ticket") or new_ticket(state() or "")


def once(request: HttpRequest, ticket: str, act: Callable[[], Done]) -> tuple[Done, bool]:
    """What ``act`` did with this ticket, and whether it did so just now. If it raises, the ticket is unused.

    A double click or a reload gets the first request's outcome. Any other use of the ticket is ``Stale``.
    """
    key, sent = _digest(request.user.pk, request.get_full_path(), ticket), _digest(*request.POST.lists())
    receipt, deadline = Receipt.objects.filter(key=key), monotonic() + PATIENCE
    # No transaction spans the action, since that would put the broker's call off until its commit.
    while not _claim(key):
        if out := receipt.values_list("out", flat=True).first():
            first_sent, *outcome = json.loads(encryption.unseal(out, "The form's outcome"))
            if first_sent != sent:
                raise Stale(_("Nothing was done, since this form has been sent before. %s") % outcome[0])
            return Done(*outcome), False
        if monotonic() > deadline:
            raise Stale(_("This form has been sent before, and has no answer yet. Look at what it has done."))
        sleep(0.05)
    try:
        done = act()
    except BaseException:
        with writing():
            receipt.delete()
        raise
    with writing():
        receipt.update(out=encryption.seal(json.dumps([sent, *done])))
    return done, True


def _claim(key: str) -> bool:
    try:
        with writing():
            Receipt.objects.filter(key=key, out="", created_at__lt=clock.now() - MAX_AGE).delete()
            Receipt.objects.create(key=key, created_at=clock.now())
    except IntegrityError:
        return False
    return True


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
