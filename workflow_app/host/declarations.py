"""Finds the jobs, tasks and workflows that are known by a name, and so need no URL."""

import logging
import re
import sys
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from django.apps import apps
from django.utils.module_loading import module_has_submodule

from ..protocol.errors import BadArgument
from ..protocol.values import printable

logger = logging.getLogger("workflow_app")

MODULES = ("workflows", "jobs", "tasks")

_NAME = re.compile(r"\w[\w.:-]{0,149}")

# The jobs, and the views that set ``workflow_name``, by their dotted paths
registered: dict[str, Any] = {}
# It changes with them, for whoever caches what follows from them.
version = 0


class Found(NamedTuple):
    # What the apps' modules hold at their top level: views with a ``workflow``, and this app's tasks
    declared: list[Any]
    # By module
    errors: dict[str, Exception]


def register(declared: Any) -> None:
    global version
    name = name_of(declared)
    if not _NAME.fullmatch(name):
        raise BadArgument(f"{name!r:.200} cannot name a workflow. Use up to 150 letters, digits and . : _ -")
    registered[dotted_path(declared)], version = declared, version + 1


def is_view(value: object) -> bool:
    # Recognized by a method, since this module cannot import the views, which import it.
    return isinstance(value, type) and hasattr(value, "has_workflow")


def is_task(value: object) -> bool:
    return hasattr(type(value), "enqueue") and hasattr(type(value), "module_path")


def dotted_path(declared: Any) -> str:
    return (
        str(declared.module_path) if is_task(declared) else f"{declared.__module__}.{declared.__qualname__}"
    )


def own_name(declared: Any) -> str | None:
    """A subclass does not inherit it."""
    name = vars(declared).get("workflow_name")
    return name if isinstance(name, str) else None


def name_of(declared: Any) -> str:
    return own_name(declared) or dotted_path(declared)


def find(name: str) -> Any:
    """The job or the view of that name. The name may come from a stored row, so nothing else is returned."""
    discover()
    for declared in list(registered.values()):
        if own_name(declared) == name:
            return declared
    module, _, attribute = name.rpartition(".")
    if name in registered or not (module and may_import(module)):
        return registered.get(name)
    try:
        found = getattr(import_module(module), attribute, None)
    except Exception as error:  # the caller may be a worker's loop, which one bad module must not stop
        if not (isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")):
            logger.warning("%s cannot be imported: %s", printable(module), printable(repr(error)))
        return None
    return registered.get(name) or (found if is_view(found) and found.has_workflow() else None)  # type: ignore[union-attr]


def may_import(module: str) -> bool:
    """Importing one of the others could be enough to start a program."""
    parts = module.split(".")
    return all(parts) and parts[0] not in sys.stdlib_module_names and "__main__" not in parts


def discover() -> Found:
    return _discover(tuple(apps.app_configs.values()))


@lru_cache(maxsize=4)
def _discover(configs: tuple[Any, ...]) -> Found:
    declared, errors = {}, {}
    for config in configs:
        for name in MODULES if config.name != "workflow_app" else ():
            try:
                module = module_has_submodule(config.module, name) and import_module(f"{config.name}.{name}")
            except Exception as error:
                errors[f"{config.name}.{name}"] = error
                continue
            # By type alone, since a look at a lazy object's attributes would evaluate it
            for value in list(vars(module).values()) if module else ():
                is_workflow = issubclass(type(value), type) and is_view(value) and value.has_workflow()
                if is_workflow or (is_task(value) and hasattr(type(value), "options")):
                    declared[id(value)] = value
    return Found(list(declared.values()), errors)
