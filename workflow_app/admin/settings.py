"""The settings on a run's page: which applied to each step, who set them, and how they reached the broker."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from django.utils.translation import gettext_lazy as _

from ..client import reasons
from ..execution.broker import broker_class
from ..host import targets
from ..models import Delivery, EngineRun, StepConfigDecision, WorkflowRun
from ..protocol.durations import spell
from ..protocol.retries import DEFAULT_RETRIES, evaluate
from ..protocol.settings import NO_SETTINGS, StepSettings, load_settings
from ..protocol.wire import read_marker
from .pages import FAULTS, isolated

Decided, Route = StepConfigDecision.Action, StepConfigDecision.Route

_NAMES = {
    "flow_control": _("flow control"),
    "retries": _("retries"),
    "retry_delay": _("retry delay"),
    "timeout": _("timeout"),
    "queue": _("queue"),
    "priority": _("priority"),
}
_IN_FORCE = {
    Route.RESULT: _("Ran with its settings, which came on the previous step's result."),
    Route.PLAN: _("Ran with its settings, which came on its plan step."),
    Route.REQUEST: _("Ran with its settings, which came by a step-config request."),
    Route.RUN: _("Ran with its settings, which match the run's."),
}
_NOT_IN_FORCE = {
    Decided.ASK: _("Its delivery differed in %(fields)s, so it sent a step-config request and waited."),
    Decided.WARN: _("Ran with a warning: its delivery differed in %(fields)s."),
    Decided.FAIL: _("Was kept from running by STRICT_STEP_SETTINGS: its delivery differed in %(fields)s."),
}
_CAUSES = {
    True: _("The broker had applied a step's settings, so they may have changed since they were sent."),
    False: _("The broker did not apply the step's settings: it may lack support for them."),
}
_FIRST_STEP = _("A run's first delivery has the run's settings, since no result comes before it.")
_NOT_CARRIED = _(
    "Nothing could carry them: the step follows a call, child, wait, race or group, or its run was resumed."
)


class RunSettings:
    """What a run's steps inherit. ``row`` is the engine's own, if it has one."""

    def __init__(self, run: WorkflowRun, row: EngineRun | None) -> None:
        first = Delivery.objects.filter(run=run, kind="delivery").only("headers").order_by("id").first()
        self._inherited = row.settings if row else load_settings(first.headers) if first else NO_SETTINGS
        if not row and self._inherited.retries == DEFAULT_RETRIES:
            self._inherited = replace(self._inherited, retries=None)
        is_task = targets.is_task(run.path)
        self._defaults = StepSettings(retries=0 if is_task else DEFAULT_RETRIES)
        self._declared, self._declarer = NO_SETTINGS, _("the class")
        with suppress(*FAULTS):
            if endpoint := targets.endpoint_at(run.path):
                self._declared = endpoint.view_class(**endpoint.initkwargs).run_defaults().settings
                self._declarer = (
                    _("the decorator") if is_task or "job" in endpoint.initkwargs else _("the class")
                )
        self.is_known = bool(row or first)

    @property
    def listed(self) -> list[tuple[object, str, object]]:
        return self.describe(self._inherited, ())

    def of(self, delivery: Delivery) -> StepSettings:
        """What the broker applied. It reports retries for any task, and QStash may give the count so far."""
        applied = load_settings(delivery.headers)
        is_doubtful = not broker_class().is_local and applied.retries == delivery.retried
        if not read_marker(delivery.headers) and (is_doubtful or self._defaults.retries == 0):
            retries = self._inherited.retries or self._declared.retries
            applied = replace(applied, retries=retries)
        return applied.over(self._defaults)

    def describe(self, applied: StepSettings, own: Any) -> list[tuple[object, str, object]]:
        """Each setting's name, its value and who set it. The step itself has asked for those in ``own``."""
        inherited, applied = self._inherited.over(self._defaults).given, applied.over(self._defaults)
        described: list[tuple[object, str, object]] = []
        for name, value in applied.given.items():
            if name in own or value != inherited.get(name):
                source: object = _("the step")
            elif value == self._declared.given.get(name):
                source = self._declarer
            else:
                source = _("the trigger") if name in self._inherited.given else _("the default")
            described.append((_NAMES[name], _spell(name, value), source))
        return described


class DecisionRow:
    """A settings decision in plain sentences. ``times`` attempts in a row have made the same one."""

    def __init__(self, decision: StepConfigDecision, times: int) -> None:
        self.decision, self.times, self.step_name = decision, times, isolated(decision.step_name)
        effective, differing = decision.effective, decision.differing.split(",")
        self.settings = [
            (
                _NAMES.get(name, name),
                _spell(name, wanted),
                _spell(name, effective.get(name)),
                name in differing,
            )
            for name, wanted in sorted(decision.wanted.items())
        ]

    @property
    def sentence(self) -> str:
        decision = self.decision
        if decision.action == Decided.EXECUTE:
            return str(_IN_FORCE[Route(decision.route)])
        fields = ", ".join(str(_NAMES.get(name, name)) for name in decision.differing.split(","))
        sentence = _NOT_IN_FORCE[Decided(decision.action)] % {"fields": fields}
        if decision.action == Decided.ASK and not decision.marker:
            return f"{sentence} {_FIRST_STEP if decision.step_number == 1 else _NOT_CARRIED}"
        return f"{sentence} {_CAUSES[decision.marker]}"


def _spell(name: str, value: Any) -> str:
    if value is None:
        return str(_("none"))
    if isinstance(value, list | tuple):
        return ", ".join(_spell(name, each) for each in value)
    if name == "flow_control":
        limit = value if isinstance(value, dict) else asdict(value)
        return f"{limit['key']} ({reasons.limits(limit['parallelism'], limit['rate'], limit['period'])})"
    if name == "retry_delay":
        delays = [spell((evaluate(value, retried) or 0) / 1000) for retried in range(3)]
        return f"{', '.join(delays)}, …" if "retried" in value else delays[0]
    return spell(value) if name == "timeout" else str(value)
