"""Walks a history in step with the workflow, and notices where the two diverge."""

import hashlib
import traceback
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..exceptions import DivergenceError
from ..protocol import values
from ..protocol.history import RUN, STEP_CONFIG, History, StepEntry
from .steps.base import Step

PATCH_PREFIX = "patch:"

_PACKAGE = str(Path(__file__).parent)


class Cursor:
    def __init__(self, history: History) -> None:
        self.history = history
        # Of the step that the workflow declares next
        self.number = 1
        self._skipped_patch: StepEntry | None = None
        # How often each name occurs among the results before that number
        self._names, self._counted_to = Counter[str](), 1

    def take(self, name: str, kind: str) -> StepEntry | None:
        """Move past the next step if it is this one, alone and with a result: all that most replays do."""
        entry = self.history.result(self.number)
        if entry and entry.name != name:
            self._skip_retired_patches(name)
            entry = self.history.result(self.number)
        if entry and entry.name == name and entry.kind == kind and entry.group_size == 1:
            self.number += 1
            return entry
        return None

    def match(self, steps: Sequence[Step[Any]]) -> list[StepEntry | None]:
        """Each step's result, if it has one. Raises if the history holds other steps in their place."""
        self._skip_retired_patches(steps[0].name)
        for number, step in enumerate(steps, self.number):
            if entry := self._recorded(number):
                _check(entry, step, len(steps))
        return [self.history.result(number) for number in range(self.number, self.number + len(steps))]

    def check_newest_patch(self, step: Step[Any]) -> None:
        """Raises if the history ends in a patch that was skipped. It may be not retired, but new."""
        patch = self._skipped_patch
        if patch and patch.number == self.number - 1 and not self._recorded(self.number):
            found = _describe(step.name, step.kind, 1, in_race=False)
            raise DivergenceError(patch.number, _describe_entry(patch), found, workflow_line())

    def check_members(self, steps: Sequence[Step[Any]], start: int) -> None:
        """As ``match`` does, for a group that has been matched up to the entry at ``start``."""
        for entry in self.history.steps(start):
            if 0 <= (index := entry.number - self.number) < len(steps):
                _check(entry, steps[index], len(steps))

    def next_kind(self, name: str) -> str | None:
        entry = self._recorded(self.number)
        return entry.kind if entry and entry.name == name else None

    @property
    def was_here(self) -> bool:
        """Whether an earlier pass has reached the next step: to record it, or to ask for its settings."""
        return self._recorded(self.number) is not None or self.history.own.call_type == STEP_CONFIG

    @property
    def is_at_end(self) -> bool:
        """Whether the workflow has gone past every step that the history has."""
        return self.number > self.history.last_number

    def passed_before(self, marker: str) -> bool:
        """Whether the run went past this point without recording the patch's marker."""
        number = self.number
        while (entry := self._recorded(number)) and _is_marker(entry):
            if entry.name == marker:
                return False
            number += 1
        return self._recorded(self.number) is not None

    def check_finished(self) -> None:
        self._skip_retired_patches(None)
        if entry := self._recorded(self.number):
            raise DivergenceError(self.number, _describe_entry(entry), "the end of the workflow")

    def idempotency_key(self, name: str, earlier_members: Sequence[Step[Any]]) -> str:
        """By name and occurrence, not by number: a step added before this one does not change it."""
        self._count_names()
        occurrence = self._names[name] + sum(step.name == name for step in earlier_members)
        identity = values.dumps([self.history.first.message_id, name, occurrence])
        return hashlib.sha256(identity.encode()).hexdigest()[:32]

    def skip(self, name: str, count: int) -> None:
        """Move past so many results of that name, without a look at each."""
        self._count_names()
        self._names[name] += count
        self.number = self._counted_to = self.number + count

    def _count_names(self) -> None:
        earlier = map(self.history.result, range(self._counted_to, self.number))
        self._names.update(step.name for step in earlier if step)
        self._counted_to = self.number

    def _recorded(self, number: int) -> StepEntry | None:
        return self.history.result(number) or self.history.plan(number)

    def _skip_retired_patches(self, wanted: str | None) -> None:
        while (entry := self._recorded(self.number)) and _is_marker(entry) and entry.name != wanted:
            self.number, self._skipped_patch = self.number + 1, entry


def _check(entry: StepEntry, step: Step[Any], group_size: int) -> None:
    found = (step.name, step.kind, group_size, step.in_race)
    if (entry.name, entry.kind, entry.group_size, entry.in_race) != found:
        raise DivergenceError(entry.number, _describe_entry(entry), _describe(*found), workflow_line())


def _is_marker(entry: StepEntry) -> bool:
    return entry.kind == RUN and entry.group_size == 1 and entry.name.startswith(PATCH_PREFIX)


def _describe(name: str, kind: str, group_size: int, in_race: bool) -> str:
    group = "race" if in_race else "group"
    return f"{kind} {name!r}" + (f" in a {group} of {group_size}" if group_size > 1 else "")


def _describe_entry(entry: StepEntry) -> str:
    return _describe(entry.name, entry.kind, entry.group_size, entry.in_race)


def workflow_line() -> str:
    """Where the user's code declared the step in hand."""
    frames = reversed(traceback.extract_stack())
    return next((f"{f.filename}:{f.lineno}" for f in frames if not f.filename.startswith(_PACKAGE)), "")
