"""Whether a step with settings may execute in the delivery at hand."""

from dataclasses import asdict, dataclass
from enum import Enum
from functools import lru_cache
from typing import Any

from .settings import DEFAULT_QUEUE, StepSettings


class Action(str, Enum):
    EXECUTE = "execute"
    ASK = "ask"
    WARN = "warn"
    FAIL = "fail"


class Route(str, Enum):
    """How a step's settings travel to the broker."""

    RESULT = "result"
    PLAN = "plan"
    REQUEST = "request"
    RUN = "run"


@dataclass(frozen=True, slots=True)
class Decision:
    wanted: StepSettings
    effective: StepSettings
    marker: bool
    differing: tuple[str, ...]
    action: Action
    route: Route

    def explain(self, step: str) -> str:
        """Why the step's settings are not in force."""
        cause = (
            "Its settings may have changed since the message was published."
            if self.marker
            else "The broker did not apply the step's settings: it may lack support for them."
        )
        return (
            f"Step {step!r} wants {self.wanted}, but its delivery has {self.effective}. "
            f"Not applied: {', '.join(self.differing)}. {cause}"
        )


@lru_cache(maxsize=1024)
def describe(decision: Decision) -> dict[str, Any]:
    """As it is recorded."""
    wanted, effective = (
        {name: value for name, value in asdict(settings).items() if value is not None}
        for settings in (decision.wanted, decision.effective)
    )
    return {
        "wanted": wanted,
        "effective": effective,
        "marker": decision.marker,
        "differing": ",".join(decision.differing),
        "action": decision.action.value,
        "route": decision.route.value,
    }


def differences(wanted: StepSettings, effective: StepSettings) -> tuple[str, ...]:
    """The fields that the step sets and the delivery lacks."""
    # A broker may apply retries without reporting them.
    applied = {"retries": wanted.retries, "queue": DEFAULT_QUEUE, "priority": 0, **effective.given}
    return tuple(name for name, value in wanted.given.items() if applied.get(name) != value)


@lru_cache(maxsize=1024)
def decide(
    wanted: StepSettings,
    effective: StepSettings,
    *,
    marker: bool,
    requested: bool,
    member: bool,
    strict: bool,
) -> Decision:
    """``requested``: the own entry is a step-config request. ``member``: the step is in a group."""
    differing = differences(wanted, effective)
    # Another queue's worker may lack what the step needs, so that is worth asking for again.
    already_asked = member or requested or (marker and not strict and "queue" not in differing)

    if not differing:
        action = Action.EXECUTE
    elif not already_asked:
        action = Action.ASK
    else:
        action = Action.FAIL if strict else Action.WARN

    if member:
        route = Route.PLAN
    elif requested or action is Action.ASK:
        route = Route.REQUEST
    else:
        route = Route.RESULT if marker else Route.RUN
    return Decision(wanted, effective, marker, differing, action, route)
