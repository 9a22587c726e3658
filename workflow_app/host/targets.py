"""Finds this project's workflows, and turns a target into a URL."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property, lru_cache
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

from django.conf import settings
from django.urls import NoReverseMatch, Resolver404, URLResolver, get_resolver, get_script_prefix, reverse
from django.utils import translation
from django.utils.encoding import iri_to_uri
from django.utils.module_loading import import_string
from django.utils.regex_helper import normalize

from ..conf import QSTASH, conf
from ..exceptions import UnknownWorkflow
from ..protocol.names import check_url
from ..protocol.options import RunOptions
from . import declarations
from .declarations import is_view


class Enqueueable(Protocol):
    """A job or a task."""

    @property
    def enqueue(self) -> Any: ...


# A WorkflowView subclass, a job or a task; its name or dotted path; a path in the URLconf; or a full URL
Target = type[Any] | Enqueueable | str

# What has no URL has a path all the same, so that its runs are like any other. But no URLconf serves these.
TASKS, NAMED = "/.tasks/", "/.workflows/"
LISTED_NAMES = 20

# The paths that live runs have and the URLconf may have lost, with the names of their views
_former_paths: dict[str, str] = {}


@dataclass(frozen=True)
class Endpoint:
    """A ``WorkflowView`` at its path, which is ``None`` if its pattern takes arguments."""

    view_class: type[Any]
    initkwargs: dict[str, Any]
    url_name: str | None
    path: str | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def declared(self) -> Any:
        return self.initkwargs.get("job", self.view_class)

    @property
    def dotted_path(self) -> str:
        return self.initkwargs.get("task_name") or declarations.dotted_path(self.declared)

    @cached_property
    def name(self) -> str:
        return declarations.own_name(self.declared) or self.url_name or self.dotted_path

    @cached_property
    def view_name(self) -> str | None:
        """Under which its runs can go on if it loses its URL."""
        is_alike = self.initkwargs or self.args or self.kwargs or (self.path or "").startswith(NAMED)
        return None if is_alike else declarations.name_of(self.view_class)

    def attribute(self, name: str) -> Any:
        return self.initkwargs.get(name, getattr(self.view_class, name))


def endpoints() -> list[Endpoint]:
    """Those with a URL, and then the jobs, the tasks and the views that set ``workflow_name``."""
    mounted, found = _mounted(), declarations.discover()
    classes = {each.view_class for each in mounted}
    named = [_endpoint_of(each) for each in list(declarations.registered.values()) if each not in classes]
    for task in found.declared:
        if not is_view(task) and (endpoint := _task_endpoint(task.module_path)):
            named.append(replace(endpoint, initkwargs={**endpoint.initkwargs, "schedules": task.schedules}))
    return [*mounted, *named]


def unlisted() -> list[Endpoint]:
    """The apps' other views. They can be triggered too, but may as well be bases, or retired."""
    listed = {each.view_class for each in endpoints()}
    return [
        _endpoint_of(each)
        for each in declarations.discover().declared
        if is_view(each) and each not in listed
    ]


def names() -> list[str]:
    return sorted({each.name for each in (*endpoints(), *unlisted())})


def endpoint_at(path: str) -> Endpoint | None:
    """The workflow that serves a path of this project. A query is ignored."""
    if name := task_name(path):
        return _task_endpoint(name)
    path = path.partition("?")[0]
    if name := name_in(path):
        return named(name)
    if found := _endpoint_at(get_resolver(), path) if _has_urls() else None:
        return named(found.kwargs["name"]) if found.attribute("is_gateway") else found
    return named(_former_paths[path]) if path in _former_paths else None


def remember(path: str, view_name: str | None) -> None:
    """A stored run names its view, which serves the run's path if the URLconf has lost that."""
    if view_name:
        _former_paths[path.partition("?")[0]] = view_name


def name_in(path: str) -> str:
    """The name that a path stands for, or nothing."""
    return unquote(path.removeprefix(NAMED).rstrip("/")) if path.startswith(NAMED) else ""


def named(name: str) -> Endpoint | None:
    """By its dotted path, or its ``workflow_name``."""
    with suppress(LookupError):
        return _named(name, get_resolver() if _has_urls() else None, declarations.version)
    return None


def named_path(name: str) -> str:
    return iri_to_uri(f"{NAMED}{name}/")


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
    if job := getattr(target, "view_initkwargs", {}).get("job"):
        return url_of(named_path(job.name)), target.run_defaults()  # type: ignore[union-attr]
    if isinstance(target, str) and "://" in target:
        url = iri_to_uri(check_url(target))
    elif isinstance(target, str) and target.startswith("/") and (found := _without_prefix(target)):
        url = url_of(found)
    else:
        url = url_of(_path_of(target))
    endpoint = _local_endpoint(url)
    return url, endpoint.view_class(**endpoint.initkwargs).run_defaults() if endpoint else RunOptions()


def url_of(path: str) -> str:
    if conf.broker == QSTASH and (name := name_in(path)):
        try:
            path = "/" + reverse("workflow_app:named", args=[name]).removeprefix(get_script_prefix())
        except NoReverseMatch:
            raise UnknownWorkflow(
                f"QStash cannot reach {name}, which has no URL. Add this to urlpatterns: "
                'path("workflow/", include("workflow_app.urls")).'
            ) from None
    return conf.base_url + path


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
    known = endpoints() if isinstance(target, str) else _mounted()
    return [x for x in known if target in (x.name, x.url_name or x.name, x.view_class, x.dotted_path)]


def _path_of(target: Target) -> str:
    imported: Any = target
    if not (found := _named_by(target)) and isinstance(target, str):
        with suppress(ImportError, TypeError, ValueError):
            imported = import_string(target)
    if not found and declarations.is_task(imported):
        return task_path(imported.module_path)
    found = found or [each for each in _mounted() if each.view_class is imported]
    for endpoint in found:
        if endpoint.path is not None:
            return endpoint.path
    if found:
        raise UnknownWorkflow(f"The URL of {found[0].name} takes arguments. Give its path, from reverse().")
    if is_view(imported) or hasattr(imported, "view_initkwargs"):
        if declarations.find(name := declarations.name_of(imported)) is imported:
            return named_path(name)
        raise UnknownWorkflow(
            f"No worker could find {imported.__name__}, which has no URL. "
            "Define it at the top of a module, with a method workflow()."
        )
    raise UnknownWorkflow(f"{target!r:.200} is not a workflow. {_hint(str(target))}")


def _hint(unknown: str) -> str:
    if not (known := names()):
        return "There is none: declare a @job, or add a WorkflowView to urlpatterns."
    last_part = unknown.rpartition(".")[2].lower()
    close = get_close_matches(last_part, {name.rpartition(".")[2].lower() for name in known}, 5, 0.7)
    if close := [name for name in known if name.rpartition(".")[2].lower() in close]:
        return f"Did you mean {' or '.join(close[:LISTED_NAMES])}?"
    more = f", and {len(known) - LISTED_NAMES} more" if len(known) > LISTED_NAMES else ""
    return f"Known workflows: {', '.join(known[:LISTED_NAMES])}{more}."


def _has_urls() -> bool:
    return bool(getattr(settings, "ROOT_URLCONF", None))


def _mounted() -> Sequence[Endpoint]:
    return _endpoints(get_resolver()) if _has_urls() else ()


@lru_cache(maxsize=4096)
def _named(name: str, *_: object) -> Endpoint:
    """It raises, since a miss must not be cached."""
    if (declared := declarations.find(name)) is None:
        raise LookupError
    mounted = (
        each for each in _mounted() if each.view_class is declared and each.path and not each.initkwargs
    )
    return next(mounted, None) or _endpoint_of(declared)


def _endpoint_of(declared: Any) -> Endpoint:
    view_class, initkwargs = (
        (declared, {}) if is_view(declared) else (declared.view_class, declared.view_initkwargs)
    )
    return Endpoint(view_class, initkwargs, None, named_path(declarations.name_of(declared)), (), {})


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
    if not is_view(getattr(view, "view_class", None)):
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
        elif is_view(getattr(view, "view_class", None)) and not view.view_class.is_gateway:
            url_name = namespace + pattern.name if pattern.name else None
            # Unlike reverse(), this needs no name and adds no script prefix.
            paths = ("/" + iri_to_uri(text) for text, arguments in normalize(regex) if not arguments)
            yield Endpoint(view.view_class, view.view_initkwargs, url_name, next(paths, None), (), {})
