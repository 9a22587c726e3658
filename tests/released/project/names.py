"""The Python interface: what can be imported, called and queried. ``documented`` picks from these facts."""

import inspect
import sys
from importlib import import_module

from django.db import models

import workflow_app
from workflow_app import steps, testing

ELSEWHERE = {
    "admin": ["WorkflowRunAdmin"],
    "models": ["WorkflowRun", "RunStep", "Delivery", "StepConfigDecision"],
    "signals": ["run_started", "step_ended", "run_ended", "run_warning"],
    "tasks": ["WorkflowBackend"],
}
BASES = {"Step", "View", "ModelAdmin", "TestCase"}
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def describe():
    exports = {module.__name__: module.__all__ for module in (workflow_app, steps, testing)}
    exports |= {f"workflow_app.{module}": names for module, names in ELSEWHERE.items()}
    facts = dict(exports)
    for module, names in exports.items():
        for name in names:
            value, path = getattr(import_module(module), name), f"{module}.{name}"
            if _is_subclass(value, models.Model):
                facts |= _model(path, value)
            elif inspect.isclass(value):
                facts |= _class(path, value)
    return facts


def _is_subclass(value, parent):
    return inspect.isclass(value) and issubclass(value, parent)


def _ancestors(kind):
    public = [each for each in kind.__mro__[1:] if issubclass(each, Exception) or each.__name__ in BASES]
    return [f"subclass of {each.__name__}" for each in public]


def _class(path, kind):
    members = _members(kind)
    facts = {path: [*_ancestors(kind), *members]}
    if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        facts[path].append("is frozen")
    constructor = kind.__new__ if issubclass(kind, tuple) else kind.__init__
    if inspect.isfunction(constructor):
        facts[f"{path}()"] = parameters(constructor)
    for name in members:
        member = inspect.getattr_static(kind, name, None)
        if inspect.isfunction(function := getattr(member, "__func__", member)):
            facts[f"{path}.{name}()"] = parameters(function)
        elif isinstance(member, property) and member.fset:
            facts[path].append(f"{name} can be set")
        elif kind is workflow_app.WorkflowView:
            facts[path].append(f"{name} = {member!r}")
    return facts


def _members(kind):
    if kind.__name__ == "WorkflowBackend" or "subclass of Step" in _ancestors(kind):
        return []
    if kind.__name__ == "WorkflowRunAdmin":
        return ["get_queryset", "has_action_permission"]
    own = [each for each in kind.__mro__ if each.__module__.startswith("workflow_app")]
    names = {name for each in own for name in [*vars(each), *inspect.get_annotations(each)]}
    return [name for name in names if not name.startswith("_")]


def parameters(function):
    facts = []
    for position, parameter in enumerate(list(inspect.signature(function).parameters.values())[1:]):
        name = parameter.name
        if parameter.kind is parameter.VAR_POSITIONAL:
            facts.append(f"any number from position {position}")
        elif parameter.kind is parameter.VAR_KEYWORD:
            for option in _options(parameter):
                facts += [f"{option} by keyword", f"{option} = None"]
        else:
            if parameter.kind in _POSITIONAL:
                facts.append(f"{name} at position {position}")
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                facts.append(f"{name} by keyword")
            is_needed = parameter.default is parameter.empty
            facts.append(f"needs {name}" if is_needed else f"{name} = {parameter.default!r}")
    return facts


def _options(parameter):
    """The keys of ``**options: Unpack[Options]``, whose type may be imported for type checkers alone."""
    annotation = str(parameter.annotation)
    if "Unpack[" not in annotation:
        return []
    name = annotation.rstrip("]").rpartition("[")[2].rpartition(".")[2]
    modules = [module for path, module in sys.modules.items() if path.startswith("workflow_app.")]
    return next(vars(module)[name] for module in modules if name in vars(module)).__annotations__


def _model(path, model):
    options = model._meta
    facts = {
        path: [f"permission {name}" for name in [*options.default_permissions, *dict(options.permissions)]]
    }
    for field in options.get_fields():
        if field.is_relation and field.related_model.__name__ not in ELSEWHERE["models"]:
            continue
        kind = field.related_model.__name__ if field.is_relation else field.get_internal_type()
        choices = [f"{field.name} may be {value}" for value, _ in getattr(field, "choices", None) or []]
        facts[path] += [f"{field.name}: {kind}", *choices]
    return facts
