"""A group of which only the first member to end counts."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

from ...exceptions import UsageError
from ..broker import Feature
from .base import WITHDRAWN, Step
from .events import WaitStep


@dataclass(frozen=True)
class RaceResult:
    """The member that ended first, its place among the members, and what it returned."""

    name: str
    index: int
    result: Any


def as_members(steps: Sequence[Step[Any]]) -> list[Step[Any]]:
    Feature.RACE.require()
    if not steps:
        raise UsageError("race() needs at least one step, or nothing could end it.")
    members, event_ids = [], set()
    for step in steps:
        _check(step)
        if isinstance(step, WaitStep):
            if step.event_id in event_ids:
                raise UsageError(
                    f"Step {step.name!r} waits for the same event as another in its race. Drop one."
                )
            event_ids.add(step.event_id)
        members.append(member := copy(step))
        # One that has no rival is an ordinary step.
        member.in_race = len(steps) > 1
    return members


def winner(members: Sequence[Step[Any]], results: Sequence[Any]) -> RaceResult:
    index = next(index for index, result in enumerate(results) if result is not WITHDRAWN)
    return RaceResult(members[index].name, index, results[index])


def _check(step: object) -> None:
    if not isinstance(step, Step):
        raise UsageError(
            f"race() takes steps such as steps.Sleep(name, duration), not {type(step).__name__}. "
            "Unpack a list with *."
        )
    if type(step).contender is Step.contender:
        raise UsageError(
            f"Step {step.name!r} is a {type(step).__name__}, which cannot be withdrawn if it loses a race. "
            "Move it to a workflow of its own, and race steps.Invoke() of that."
        )
