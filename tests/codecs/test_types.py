import enum
import sys
from dataclasses import dataclass
from datetime import datetime, timezone
from decimal import Decimal
from typing import Generic, TypeVar
from uuid import UUID

import pytest
from django.core.management import CommandError, call_command
from pydantic import BaseModel, Field, SecretStr
from typing_extensions import TypedDict

from tests.behaviour.helpers import Work, one_step
from tests.manual.test_pages import examples
from workflow_app import Schedule, UnreadableValue, WorkflowView, steps
from workflow_app.checks import check_values
from workflow_app.testing import WorkflowTester

T = TypeVar("T")


class Color(enum.Enum):
    RED = "red"


@dataclass
class Line:
    price: Decimal
    at: datetime


class Order(BaseModel):
    order_id: UUID = Field(alias="orderId")
    color: Color


class Sizes(TypedDict):
    sizes: set[int]


class Login(BaseModel):
    password: SecretStr


LINE = Line(Decimal("19.990"), datetime(2030, 1, 2, 3, 4, 5, 678901, timezone.utc))
ORDER = Order(orderId=UUID(int=7), color=Color.RED)
VALUES = [
    (Line, LINE),
    (Order, ORDER),
    (Sizes, {"sizes": {1, 2}}),
    (Color, Color.RED),
    (dict[UUID, tuple[Line, ...]], {UUID(int=1): (LINE,)}),
    (Decimal | None, None),
    (dict[str, Decimal], {"$stepFailed": Decimal(1)}),
]


class Echo(WorkflowView[Line, Line]):
    def workflow(self, context):
        return context.run("echo", lambda: context.request_payload, returns=Line)


def test_declared_values_come_back_equal_on_every_pass(either_site):
    seen = []

    def flow(context):
        for index, (declared, value) in enumerate(VALUES):
            seen.append((context.run(f"step {index}", lambda v=value: v, returns=declared), value))

    assert either_site.run(either_site.serve(flow)).state == "succeeded"
    assert len(seen) > len(VALUES)
    assert all(got == value and type(got) is type(value) for got, value in seen)


def test_events_children_and_groups_are_typed(either_site):
    site, seen = either_site, []
    site.serve(Echo)

    def flow(context):
        event = context.wait_for_event("event", "line", returns=Line).event_data
        late = context.wait_for_event("late", "never", timeout=1, returns=Line).event_data
        child = context.invoke("child", Echo, event, returns=Line).body
        [item] = context.map("map", Echo, [child], returns=Line)
        run, invoked = context.parallel(
            steps.Run("a", lambda: LINE, returns=Line), steps.Invoke("b", Echo, LINE, returns=Line)
        )
        seen[:] = [late, event, child, item.body, run, invoked.body]

    run_id = site.start(site.serve(flow))
    site.client.notify("line", LINE, run_id=run_id)
    assert site.finish(run_id).state == "succeeded"
    assert seen == [None, *[LINE] * 5]


def test_the_result_is_typed_and_the_wire_is_plain(either_site):
    log = either_site.run(either_site.serve(Echo), {"price": "19.990", "at": LINE.at.isoformat()})
    assert log.result == {"price": "19.990", "at": "2030-01-02T03:04:05.678901Z"}
    assert either_site.client.result(log.run_id) == LINE


def test_models_and_enums_need_no_declaration(site):
    log = site.run(one_step(site, lambda: [ORDER, Color.RED]))
    assert log.result == [{"orderId": str(UUID(int=7)), "color": "red"}, "red"]


def test_a_bad_payload_is_refused_by_the_name_of_its_field(site):
    site.serve(Echo)
    with pytest.raises(ValueError, match=r"The payload does not fit Line\. price: "):
        site.client.trigger_many(Echo, [LINE, {"price": "dear", "at": LINE.at}])
    with pytest.raises(ValueError, match="price: Field required"):
        site.client.schedule("nightly", Echo, Schedule("0 0 * * *", payload={}))
    assert list(site.client.logs()) == []


@pytest.mark.parametrize(
    ("declared", "value", "words"),
    [
        (Line, {"price": 1}, "at: Field required"),
        (Line, object(), "does not fit"),
        (Login, Login(password="x"), "secret"),
    ],
)
def test_a_result_that_does_not_fit_is_not_retried_or_caught(site, declared, value, words):
    work = Work(value)
    log = site.run(one_step(site, work, returns=declared, catch=Exception))
    assert (log.state, work.calls) == ("failed", 1)
    assert words in log.error


def test_a_value_that_no_longer_fits_is_foreseen_fails_its_run_and_can_be_resumed(either_site, capsys):
    site, work = either_site, Work(LINE)

    def deploy(declared):
        def flow(context):
            try:
                context.run("line", work, returns=declared)
            except Exception:
                return "swallowed"
            context.sleep("pause", 60)
            return "done"

        return site.serve(flow)

    run_id = site.start(deploy(Line))
    deploy(Order)
    with pytest.raises(CommandError):
        call_command("check_workflows")
    assert "orderId: Field required" in capsys.readouterr().out
    assert "step 'line' does not fit Order. orderId: Field required" in site.finish(run_id).error
    deploy(Line)
    assert (site.finish(site.client.resume(run_id)).result, work.calls) == ("done", 1)


def test_the_test_kit_gives_typed_results_and_shows_a_step_that_does_not_fit(db, routes):
    routes.serve(Echo)
    flow = routes.serve(lambda context: context.wait_for_event("line", "line", returns=Line), "flow")
    with WorkflowTester() as tester:
        assert tester.start(Echo, LINE).result == LINE
        run = tester.start(flow)
        with pytest.raises(UnreadableValue, match="price: Field required"):
            run.notify("line", {})
        assert isinstance(run.step("line").error, UnreadableValue)


def test_the_types_are_inherited_and_pass_through_generic_classes():
    class Base(WorkflowView[T, Color], Generic[T]):
        pass

    class Filled(Base[Line]):
        pass

    class Child(Filled):
        result_type = Order

    class PayloadOnly(WorkflowView[list[Line]]):
        pass

    found = [(view.payload_type, view.result_type) for view in (Base, Filled, Child, PayloadOnly)]
    assert found == [(None, Color), (Line, Color), (Line, Order), (list[Line], None)]


def test_the_types_are_kept_where_django_stubs_ext_has_patched_view(monkeypatch):
    monkeypatch.setattr("django.views.View.__class_getitem__", classmethod(lambda cls, _: cls), raising=False)

    class Typed(WorkflowView[Line, Color]):
        pass

    assert (Typed.payload_type, Typed.result_type) == (Line, Color)


def test_checks_name_a_bad_type_and_a_missing_library(routes, monkeypatch):
    routes.serve(lambda context: None, "flow", payload_type=Work)
    assert [problem.id for problem in check_values()] == ["workflow_app.E042"]
    monkeypatch.setitem(sys.modules, "pydantic", None)
    [problem] = check_values()
    assert (problem.id, "pydantic" in problem.msg) == ("workflow_app.E041", True)


def test_the_manuals_example(site):
    page = examples("values")
    run_id = site.start(site.serve(page["Bill"]), page["Invoice"](1, Decimal(100)))
    assert site.client.result(run_id, timeout=0) == page["Receipt"](Decimal(119))
