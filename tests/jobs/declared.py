"""Jobs, and views that have no URL. Only this folder's tests see them."""

import asyncio
from dataclasses import dataclass
from enum import Enum
from uuid import UUID

from workflow_app import Backoff, WorkflowView, current_context, job

calls = []


@dataclass
class Parcel:
    weight: int


class Speed(Enum):
    FAST = "fast"


@job
def note(*args, **kwargs):
    calls.append((args, kwargs))
    return len(args)


@job
def invoice(invoice_id, *, copy=False):
    return [invoice_id, copy]


@job
def ship(parcel: Parcel, *speeds: Speed, order: UUID | None = None, carrier: "Unimported" = None):  # noqa: F821
    calls.append((parcel, *speeds, order, carrier))


@job
def find(order: UUID):
    return order.hex


@job(name="mail.flaky", retries=2, retry_on=OSError, retry_delay=Backoff("10s", max="15s"))
def flaky(error):
    calls.append(current_context().retried)
    raise {"os": ConnectionError, "value": ValueError}[error]("no")


@job
async def nap(value):
    await asyncio.sleep(0)
    return [value, current_context().workflow_run_id]


@job
def chain(depth):
    calls.append(depth)
    if depth:
        chain.enqueue(depth - 1)


class Unmounted(WorkflowView):
    def workflow(self, context):
        context.sleep("pause", 60)
        return context.run("work", lambda: "done")


class Named(Unmounted):
    workflow_name = "named"


def plain():
    calls.append("plain")
