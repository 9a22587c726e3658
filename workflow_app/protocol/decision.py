"""Whether a step with settings may execute in the delivery at hand."""

from dataclasses import dataclass
from enum import Enum

from .settings import Configuration, StepSettings, describe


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
    effective: Configuration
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
            f"Step {step!r} wants {describe(self.wanted)}, but its delivery has {describe(self.effective)}. "
            f"Not applied: {', '.join(self.differing)}. {cause}"
        )


def differences(wanted: StepSettings, effective: Configuration) -> tuple[str, ...]:
    """The fields that the step sets and the delivery lacks."""
    differs = {
        "flow_control": wanted.flow_control not in (None, effective.flow_control),
        "retries": effective.retries is not None and wanted.retries not in (None, effective.retries),
        "retry_delay": wanted.retry_delay not in (None, effective.retry_delay),
    }
    return tuple(field for field, is_different in differs.items() if is_different)


def decide(
    wanted: StepSettings,
    effective: Configuration,
    *,
    marker: bool,
    requested: bool,
    member: bool,
    strict: bool,
) -> Decision:
    """``requested``: the own entry is a step-config request. ``member``: the step is in a group."""
    differing = differences(wanted, effective)
    already_asked = member or requested or (marker and not strict)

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
