"""What type checkers infer. It is not run, but checked by `make lint`."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from typing_extensions import assert_type

from workflow_app import WorkflowContext, WorkflowView, steps


@dataclass
class Invoice:
    net: Decimal


async def count() -> int:
    return 1


async def price() -> Decimal:
    return Decimal(1)


class Bill(WorkflowView[Invoice, Decimal]):
    def workflow(self, context: WorkflowContext[Invoice]) -> Decimal:
        invoice = assert_type(context.request_payload, Invoice)
        assert_type(context.run("a", lambda: invoice, returns=Invoice, retries=1), Invoice)
        assert_type(context.run("a", lambda: [invoice], returns=list[Invoice]), list[Invoice])
        context.run("a", lambda: invoice, returns=Invoice | None)
        assert_type(context.wait_for_event("a", "a", returns=Invoice).event_data, Invoice | None)
        assert_type(context.invoke("a", Bill, invoice, returns=Decimal).body, Decimal)
        assert_type(context.map("a", Bill, [invoice], returns=Decimal)[0].body, Decimal)
        context.invoke("a", "bill", {"net": 1})
        context.invoke("a", Untyped, {"net": 1})
        context.invoke("a", Bill, {"net": 1})  # type: ignore[misc]
        context.map("a", Bill, [1])  # type: ignore[misc]
        steps.Invoke("a", Bill, invoice)
        steps.Invoke("a", Bill, 1)  # type: ignore[misc]
        if invoice.net:
            context.continue_as_new(1)  # type: ignore[arg-type]
        return context.run("a", price, returns=Decimal)


class Untyped(WorkflowView):
    def workflow(self, context: WorkflowContext) -> None:
        assert_type(context.request_payload, Any)
        assert_type(context.run("a", lambda: Decimal(1)), str)
        assert_type(context.run("a", price), str)
        assert_type(context.run("a", datetime.now), str)
        assert_type(context.run("a", lambda: Invoice(Decimal(1))), Any)
        assert_type(context.run("a", lambda: [Decimal(1)]), Any)
        assert_type(context.run("a", lambda: (1, 2)), Any)
        assert_type(context.run("a", lambda: 1), int)
        assert_type(context.run("a", count), int)
        assert_type(context.run("a", lambda: ["a"]), list[str])
        assert_type(context.run("a", lambda: {"a": 1}), dict[str, int])
        assert_type(context.invoke("a", Bill).body, Any)


Bill.trigger(Invoice(Decimal(1)))
Bill.trigger({"net": 1})  # type: ignore[arg-type]
Untyped.trigger({"net": 1})
