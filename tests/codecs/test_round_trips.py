"""A value that goes through a declared type or a model comes back as it was, or is refused."""

import enum
import json
from collections import defaultdict, deque
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from math import inf, nan
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from django.db.models import TextChoices
from django.utils.safestring import mark_safe
from django.utils.translation import gettext_lazy
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    Json,
    RootModel,
    SecretBytes,
    SecretStr,
    computed_field,
    field_serializer,
    model_serializer,
)
from typing_extensions import TypedDict

from tests.behaviour.helpers import Work, one_step
from tests.support.third_party import Reply

T = TypeVar("T")


@dataclass
class Approved:
    reference: str


@dataclass
class Declined:
    reference: str


@dataclass
class Flagged(Approved):
    reason: str


@dataclass
class Refund:
    reference: str
    kind: Literal["refund"] = "refund"


@dataclass
class Counted:
    count: int = field(init=False, default=0)

    def add(self):
        self.count += 1
        return self


@dataclass(eq=False)
class Price:
    net: Decimal


class Point(NamedTuple):
    x: int


class Status(TextChoices):
    NEW = "new"


class Level(enum.IntEnum):
    LOW = 1


class Sizes(TypedDict):
    small: int
    large: int


class Box(BaseModel, Generic[T]):
    content: T


class Answer(BaseModel):
    answer: Approved | Declined


class Parcel(BaseModel):
    model_config = ConfigDict(populate_by_name=True, extra="forbid")
    grams: int = Field(0, validation_alias="weight_g", serialization_alias="weightInGrams")
    city: str = Field("", validation_alias=AliasPath("address", "city"))
    zip: str = Field("", validation_alias=AliasChoices("postcode", "plz"))
    note: str = Field("", serialization_alias="Note")


class User(BaseModel):
    name: str
    token: str = Field("", exclude=True)


class Admin(User):
    level: int


class Team(BaseModel):
    lead: User


class Login(BaseModel):
    password: SecretStr


class OpenLogin(Login):
    @field_serializer("password")
    def reveal(self, password):
        return password.get_secret_value()


class Session(BaseModel):
    _cursor: int = 0

    def moved(self):
        self._cursor = 1
        return self


class Ticket(BaseModel):
    id: UUID = Field(default_factory=uuid4)


class Tree(BaseModel):
    model_config = ConfigDict(defer_build=True, extra="allow")
    children: list["Tree"] = Field([], serialization_alias="nodes")

    @computed_field
    @property
    def size(self) -> int:
        return len(self.children)


class Renamed(BaseModel):
    name: str

    @model_serializer
    def write(self):
        return {"title": self.name}


PARCEL = Parcel(grams=750, city="Graz", zip="8010", note="fragile")
LAZY = gettext_lazy("Import finished")
REPEATED_HOUR = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Vienna"))


def round_trip(site, declared, value):
    seen = []

    def flow(context):
        seen.append(context.run("step", lambda: value, returns=declared))

    assert site.run(site.serve(flow)).error in (None, "")
    return seen[-1]


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        (Approved | Declined, Approved("a")),
        (Approved | Refund, Refund("a")),
        (Approved | Flagged, Flagged("a", "b")),
        (Parcel, PARCEL),
        (Box[list[Parcel]], Box[list[Parcel]](content=[PARCEL])),
        (Tree, Tree(children=[Tree(color="red")])),
        (User, User(name="a")),
        (OpenLogin, OpenLogin(password="made-up")),
        (Sizes, {"large": 2, "small": 1}),
        (Point, Point(1)),
        (Status, Status.NEW),
        (dict[Level, frozenset[timedelta]], {Level.LOW: frozenset([timedelta(1)])}),
        (deque[int], deque([1])),
        (Box[Json[Any]], Box[Json[Any]](content="[1]")),
        (HttpUrl, HttpUrl("https://example.com/")),
        (bytes, b"text"),
    ],
)
def test_a_value_comes_back_equal_and_of_its_class(site, declared, value):
    back = round_trip(site, declared, value)
    assert (back, type(back)) == (value, type(value))


@pytest.mark.parametrize(
    ("declared", "value", "expected"),
    [
        (str, LAZY, "Import finished"),
        (dict[str, str | None], {LAZY: LAZY}, {"Import finished": "Import finished"}),
        (Approved, Approved(LAZY), Approved("Import finished")),
        (Approved, Approved(Status.NEW), Approved("new")),
        (str, mark_safe("a"), "a"),
        (float, 1, 1.0),
        (dict[str, int], defaultdict(int, a=1), {"a": 1}),
        (Box[int], Box(content=1), Box[int](content=1)),
        (dict[int, tuple[Decimal, ...]], {"1": ["1.5", 2]}, {1: (Decimal("1.5"), Decimal(2))}),
        (Parcel, {"weight_g": 5}, Parcel(grams=5)),
        (Login, {"password": "made-up", "other": 1}, Login(password="made-up")),
        (None, Box[Any](content=Decimal(1)), {"content": "1"}),
        (None, Renamed(name="a"), {"title": "a"}),
        (None, User(name="a"), {"name": "a"}),
        (None, OpenLogin(password="made-up"), {"password": "made-up"}),
    ],
)
def test_plain_data_is_parsed_and_what_stands_for_it_is_accepted(site, declared, value, expected):
    back = round_trip(site, declared, value)
    assert (back, type(back)) == (expected, type(expected))


def test_a_value_that_equals_nothing_is_compared_by_what_it_holds(site):
    price, at = round_trip(site, tuple[Price, datetime], (Price(Decimal(1)), REPEATED_HOUR))
    assert (price.net, at.timestamp()) == (1, REPEATED_HOUR.timestamp())


@pytest.mark.parametrize(
    ("declared", "value", "words"),
    [
        (Approved | Declined, Declined("a"), "This Declined would come back as Approved. Give each"),
        (Answer, Answer(answer=Declined("a")), "answer: This Declined"),
        (Answer, {"answer": Declined("a")}, "answer: This Declined"),
        (list[Approved], [Flagged("a", "b")], "0: This Flagged would come back as Approved"),
        (Team, Team(lead=Admin(name="a", level=1)), "lead: This Admin"),
        (User, User(name="a", token="made-up"), "token: It would come back with another value"),
        (Counted, Counted().add(), "count: "),
        (Session, Session().moved(), "_cursor: "),
        (Sizes, {"small": 1, "large": 2, "huge": 3}, "huge: It would be lost"),
        (int | Level, Level.LOW, "This Level would come back as int"),
        (Annotated[tuple[int] | Point, Field(union_mode="left_to_right")], Point(1), "This Point would"),
        (float, 2**53 + 1, "This int would come back as float"),
        (dict, {"at": Decimal(1)}, "at: This Decimal would come back as str"),
        (dict, {"pair": (1, 2)}, "pair: This tuple would come back as list"),
        (dict, {1: "a"}, "1: It would be lost"),
        (dict, {"it": object()}, "it: This object"),
        (RootModel[dict], {"loss": inf}, "loss: It is inf"),
        (dict, {"loss": inf}, "loss: It is inf"),
        (dict[str, float], {"loss": nan}, "loss: It is nan"),
        (Box[Annotated[int, AfterValidator(lambda n: n + 1)]], Box(content=1), "content: "),
        (Login, Login(password="made-up"), "password: It is a secret"),
        (dict, {"key": SecretBytes(b"made-up")}, "key: It is a secret"),
        (None, Login(password="made-up"), "password: It is a secret"),
        (None, [RootModel[list[Login]]([Login(password="made-up")])], "0.password: It is a secret"),
        (None, Box[dict](content={"loss": -inf}), "content.loss: It is -inf"),
        (None, User(name="a", token="made-up"), "token: It would be lost"),
        (None, Team(lead=Admin(name="a", level=1)), "lead.level: It would be lost"),
    ],
)
def test_a_value_that_would_change_is_refused_at_once_by_its_field(site, declared, value, words):
    work = Work(value)
    log = site.run(one_step(site, work, returns=declared))
    assert (log.state, work.calls) == ("failed", 1)
    assert words in log.error
    assert "made-up" not in log.error


def test_a_default_that_is_new_each_time_is_the_same_on_every_replay(either_site):
    seen = []

    def flow(context):
        seen.append(context.request_payload.id)
        context.sleep("pause", 60)

    either_site.run(either_site.serve(flow, payload_type=Ticket), {})
    assert len(seen) > len(set(seen)) == 1


def receivers(site, declared, value):
    """Runs that get the value from a sender who does not know the declared type."""
    child = site.serve(lambda context: context.run("step", lambda: value), "child")
    waiter = site.serve(lambda c: c.wait_for_event("e", "go", returns=declared).event_data == value, "waiter")
    parent = site.serve(lambda c: c.invoke("child", child, returns=declared).body == value, "parent")
    run_id = site.start(waiter)
    site.client.notify("go", value, run_id=run_id)
    return [site.finish(run_id), site.run(parent)]


@pytest.mark.parametrize(
    ("declared", "value"), [(Parcel, PARCEL), (Approved | Flagged, Flagged("a", "b")), (int | float, 1)]
)
def test_an_event_and_a_childs_result_come_back(site, declared, value):
    assert [log.result for log in receivers(site, declared, value)] == [True, True]


@pytest.mark.parametrize(
    ("declared", "value"), [(Approved | Declined, Declined("a")), (Answer, Answer(answer=Declined("a")))]
)
def test_an_event_or_a_childs_result_that_fits_two_classes_is_refused(site, declared, value):
    for log in receivers(site, declared, value):
        assert "It fits both Approved and Declined" in log.error


def test_a_call_may_leave_out_a_field_but_sends_no_asterisks(site, third_party):
    url = third_party.url("/", Reply(200, b""))

    def flow(context):
        context.call("user", url=url, method="POST", body=User(name="a", token="made-up"))
        context.call("login", url=url, method="POST", body=Login(password="made-up"))

    assert "password: It is a secret" in site.run(site.serve(flow)).error
    assert [json.loads(request.body) for request in third_party.received] == [{"name": "a"}]
