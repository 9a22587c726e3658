"""Finds this project's workflows in the URLconf, and turns a target into a URL."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urlsplit

from django.conf import settings
from django.urls import Resolver404, URLResolver, get_resolver, get_script_prefix
from django.utils import translation
from django.utils.encoding import iri_to_uri
from django.utils.module_loading import import_string
from django.utils.regex_helper import normalize

from ..conf import conf
from ..exceptions import UnknownWorkflow
from ..protocol.names import check_url
from ..protocol.options import RunOptions

# A WorkflowView subclass, its URL name, its dotted path, its path in the URLconf, or a full URL.
# A task's dotted path is one too.
Target = type[Any] | str

# Tasks have paths, so that they are runs like any other. But no URLconf serves these.
TASKS = "/.tasks/"


@dataclass(frozen=True)
class Endpoint:
    """A ``WorkflowView`` as the URLconf mounts it. ``path`` is ``None`` if its pattern takes arguments."""

    view_class: type[Any]
    initkwargs: dict[str, Any]
    url_name: str | None
    path: str | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def dotted_path(self) -> str:
        return f"{self.view_class.__module__}.{self.view_class.__qualname__}"

    @property
    def name(self) -> str:
        return self.url_name or self.dotted_path

    def attribute(self, name: str) -> Any:
        return self.initkwargs.get(name, getattr(self.view_class, name))


def endpoints() -> list[Endpoint]:
    return _endpoints(get_resolver()) if _has_urls() else []


def endpoint_at(path: str) -> Endpoint | None:
    """The workflow that serves a path of this project. A query is ignored."""
    if name := task_name(path):
        return _task_endpoint(name)
    return _endpoint_at(get_resolver(), path.partition("?")[0]) if _has_urls() else None


@lru_cache(maxsize=4096)
def task_path(name: str) -> str:
    return iri_to_uri(f"{TASKS}{name}/")


def is_task(url: str) -> bool:
    return TASKS in url


@lru_cache(maxsize=4096)
def task_name(path: str) -> str:
    """The dotted path of the task that a path stands for, or nothing."""
    return unquote(path.removeprefix(TASKS).rstrip("/")) if path.startswith(TASKS) else ""


def local_path(url: str) -> str | None:
    """The path and query of ``url``, if it is the address of one of this project's workflows."""
    path = url.removeprefix(conf.base_url)
    return path if path.startswith("/") and endpoint_at(path) else None


def declared_type(url: str, name: str) -> Any:
    """The ``payload_type`` or ``result_type`` of the workflow at ``url``, if it is this project's."""
    endpoint = _local_endpoint(url)
    return endpoint.attribute(name) if endpoint else None


def workflow_name(url: str) -> str:
    """What to call the workflow at ``url``: its name here, or the URL without secrets that it may hold."""
    endpoint = _local_endpoint(url)
    return endpoint.name if endpoint else bare_url(url)


def name_of(target: Target) -> str:
    """The name of a target's workflow, also if its URL takes arguments."""
    found = _named_by(target)
    return found[0].name if found else workflow_name(resolve(target)[0])


def bare_url(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def resolve(target: Target) -> tuple[str, RunOptions]:
    """The URL that a run of ``target`` is delivered to, and the workflow's defaults for its runs."""
    if isinstance(target, str) and "://" in target:
        url = iri_to_uri(check_url(target))
    elif isinstance(target, str) and target.startswith("/") and (found := _without_prefix(target)):
        url = conf.base_url + found
    else:
        url = conf.base_url + _path_of(target)
    endpoint = _local_endpoint(url)
    return url, endpoint.view_class(**endpoint.initkwargs).run_defaults() if endpoint else RunOptions()


def _local_endpoint(url: str) -> Endpoint | None:
    path = url.removeprefix(conf.base_url)
    return endpoint_at(path) if path.startswith("/") else None


def _without_prefix(path: str) -> str | None:
    """A workflow's path in the URLconf. ``reverse`` puts the script prefix before it."""
    for prefix in ("", get_script_prefix(), settings.FORCE_SCRIPT_NAME or ""):
        rest = iri_to_uri(path).removeprefix(iri_to_uri(prefix).rstrip("/"))
        if rest.startswith("/") and endpoint_at(rest):
            return rest
    return None


def _named_by(target: Target) -> list[Endpoint]:
    return [each for each in endpoints() if target in (each.name, each.view_class, each.dotted_path)]


def _path_of(target: Target) -> str:
    imported: Any = target
    if not (found := _named_by(target)) and isinstance(target, str):
        with suppress(ImportError, TypeError, ValueError):
            imported = import_string(target)
    if not found and hasattr(imported, "enqueue") and hasattr(imported, "module_path"):
        return task_path(imported.module_path)
    found = found or [each for each in endpoints() if each.view_class is imported]
    for endpoint in found:
        if endpoint.path is not None:
            return endpoint.path
    if found:
        raise UnknownWorkflow(f"The URL of {found[0].name} takes arguments. Give its path, from reverse().")
    if _is_workflow(imported):
        name = imported.__name__
        raise UnknownWorkflow(
            f"{name} has no URL. Add it to urlpatterns: "
            f'path("workflows/{name.lower()}/", {name}.as_view(), name="{name.lower()}").'
        )
    names = ", ".join(sorted({endpoint.name for endpoint in endpoints()}))
    hint = f"Known workflows: {names}." if names else "There is none: add a WorkflowView to urlpatterns."
    raise UnknownWorkflow(f"{target!r:.200} is not a workflow. {hint}")


def _has_urls() -> bool:
    return bool(getattr(settings, "ROOT_URLCONF", None))


def _is_workflow(view_class: object) -> bool:
    # Recognized by a method, since this module cannot import the views, which import it.
    return isinstance(view_class, type) and hasattr(view_class, "run_defaults")


@lru_cache(maxsize=4096)
def _task_endpoint(name: str) -> Endpoint | None:
    with suppress(ImportError):  # a worker that lacks django-tasks leaves the run to one that has it
        view_class = import_string("workflow_app.tasks.runs.TaskWorkflow")
        return Endpoint(view_class, {"task_name": name}, name, task_path(name), (), {})
    return None


@lru_cache(maxsize=4096)
def _endpoint_at(resolver: URLResolver, path: str) -> Endpoint | None:
    try:
        # Under i18n_patterns a path matches only in its own language, which no worker has activated.
        with translation.override(translation.get_language_from_path(path) or settings.LANGUAGE_CODE):
            match = resolver.resolve(unquote(path))
    except Resolver404:
        return None
    view: Any = match.func
    if not _is_workflow(getattr(view, "view_class", None)):
        return None
    url_name = match.view_name if match.url_name else None
    return Endpoint(view.view_class, view.view_initkwargs, url_name, path, match.args, match.kwargs)


@lru_cache(maxsize=8)
def _endpoints(resolver: URLResolver) -> list[Endpoint]:
    with translation.override(translation.get_supported_language_variant(settings.LANGUAGE_CODE)):
        return list(_walk(resolver, "", ""))


def _walk(resolver: URLResolver, namespace: str, prefix: str) -> Iterator[Endpoint]:
    for pattern in resolver.url_patterns:
        regex = prefix + pattern.pattern.regex.pattern.removeprefix("^")
        view: Any = pattern.callback
        if isinstance(pattern, URLResolver):
            inner = f"{namespace}{pattern.namespace}:" if pattern.namespace else namespace
            yield from _walk(pattern, inner, regex)
        elif _is_workflow(getattr(view, "view_class", None)):
            url_name = namespace + pattern.name if pattern.name else None
            # Unlike reverse(), this needs no name and adds no script prefix.
            paths = ("/" + iri_to_uri(text) for text, arguments in normalize(regex) if not arguments)
            yield Endpoint(view.view_class, view.view_initkwargs, url_name, next(paths, None), (), {})
