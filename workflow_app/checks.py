"""System checks. Their ids are stable, and docs/reference.md lists them."""

import inspect
import ipaddress
from collections.abc import Iterator
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from typing import Any
from urllib.parse import urlsplit

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.core.exceptions import ImproperlyConfigured
from django.core.files.storage import InvalidStorageError
from django.db import DatabaseError, connections, router, transaction

from .client import definitions
from .codecs import files, types
from .conf import KEYS, REGIONS, Conf, conf, given_settings, has_token
from .engine.worker.loop import DEFAULT_CONCURRENCY
from .exceptions import UnknownWorkflow, UnsupportedFeature, UsageError
from .execution.broker import Feature
from .host import declarations, targets
from .host.database import connection
from .host.targets import Endpoint
from .middleware import key_of, load
from .views import WorkflowView

MIN_TOKEN_LENGTH = 32
# psycopg_pool's default
DEFAULT_POOL_SIZE = 4
_OF_A_STEP = "Give it to a step, or write the workflow as a @job."
MISTAKEN_ATTRIBUTES = {
    "schedule": "Write schedules = [Schedule(...)].",
    "retry": "Write retries.",
    "max_retries": "Write retries.",
    "timeout": f"For the whole run, write run_timeout. {_OF_A_STEP}",
    "retry_on": _OF_A_STEP,
    "expires": "Give it to trigger().",
}
# The library that each extra installs
LIBRARIES = {"opentelemetry": "opentelemetry-api", "prometheus": "prometheus-client", "sentry": "sentry-sdk"}


def problem(code: str, message: object, hint: str | None = None, subject: str | None = None) -> CheckMessage:
    """An error or a warning, as the code's letter says."""
    kind = Error if code.startswith("E") else Warning
    return kind(str(message), hint, subject, f"workflow_app.{code}")


def check_app(**_: Any) -> list[CheckMessage]:
    # The other checks read the settings, so they wait until those are valid.
    return check_settings() or [
        *check_qstash(),
        *check_regions(),
        *check_database(),
        *check_router(deploy=False),
        *check_names(),
        *check_workflows(),
        *check_values(),
        *check_schedules(),
        *check_middleware(),
    ]


def check_deployment(**_: Any) -> list[CheckMessage]:
    if check_settings():
        return []
    of_workers = [*check_sqlite(), *small_pools(DEFAULT_CONCURRENCY)] if Feature.WORKERS.is_active else []
    return [*check_router(deploy=True), *of_workers, *check_production(), *check_keep(), *check_eager()]


def check_settings() -> list[CheckMessage]:
    try:
        given = given_settings()
    except ImproperlyConfigured as error:
        return [problem("E001", error, "Write WORKFLOW = {...}, or leave it out.")]
    problems = []
    for key in sorted(map(str, given.keys() - KEYS)):
        close = [name for name in KEYS if vars(Conf)[name].variable == key]
        close = close or get_close_matches(key.upper(), KEYS, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(KEYS)}."
        problems.append(problem("E002", f"WORKFLOW has the unknown key {key!r}.", hint))
    for key in KEYS:
        try:
            getattr(conf, key)
        except ImproperlyConfigured as error:
            problems.append(problem("E003", error))
    return problems


def check_qstash() -> Iterator[CheckMessage]:
    if Feature.LOCAL_RUNS.is_active:
        return
    needs = [
        (conf.QSTASH_TOKEN, "a token", "QSTASH_TOKEN", "QSTASH_TOKEN", "E004"),
        (conf.BASE_URL, "this project's public address", "BASE_URL", "UPSTASH_WORKFLOW_URL", "E005"),
        (conf.signing_keys, "a signing key", "CURRENT_SIGNING_KEY", "QSTASH_CURRENT_SIGNING_KEY", "E006"),
    ]
    for value, what, key, variable, code in needs:
        if not value:
            hint = f"Set WORKFLOW[{key!r}], or the environment variable {variable}."
            yield problem(code, f"QStash needs {what}.", hint)


def check_regions() -> list[CheckMessage]:
    if conf.BROKER and Feature.LOCAL_RUNS.is_configured:
        return []
    home, token = conf.QSTASH_REGION, conf.QSTASH_TOKEN
    if not token and (home or any(map(has_token, REGIONS))):
        hint = f"Set {home}_QSTASH_TOKEN." if home else f"Set QSTASH_REGION to {' or '.join(REGIONS)}."
        return [problem("W020", "QStash's regional variables are incomplete.", hint)]
    try:
        keyless = [region for region, account in conf.other_accounts.items() if not account.signing_keys]
    except ImproperlyConfigured as error:
        return [problem("E003", error)]
    message = "Deliveries from {0} are refused, since it has a token but no signing key."
    hint = "Set {0}_QSTASH_CURRENT_SIGNING_KEY and {0}_QSTASH_NEXT_SIGNING_KEY."
    return [problem("W021", message.format(region), hint.format(region)) for region in keyless]


def check_database() -> Iterator[CheckMessage]:
    if not (Feature.LOCAL_RUNS.is_active or conf.API_TOKEN):
        return
    if (vendor := connection().vendor) not in ("sqlite", "postgresql"):
        message = f"The embedded engine needs SQLite or PostgreSQL, but {conf.DATABASE!r} is {vendor}."
        yield problem("E007", message, "Use QStash, or name another database in WORKFLOW['DATABASE'].")
    tenant_apps = list(getattr(settings, "TENANT_APPS", ()))
    if getattr(settings, "HAS_MULTI_TYPE_TENANTS", False):
        public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
        kinds = getattr(settings, "TENANT_TYPES", {})
        tenant_apps = [app for name, kind in kinds.items() if name != public for app in kind["APPS"]]
    if any(app.partition(".")[0] == "workflow_app" for app in tenant_apps):
        message = "Each tenant would keep its runs in its own schema, where no worker looks."
        hint = "List workflow_app among the shared apps only, and drop its tables from the tenants' schemas."
        yield problem("E012", message, hint)


def check_router(*, deploy: bool) -> Iterator[CheckMessage]:
    """A router for tenants refuses the app in each tenant's schema, from where its tables can still be read.

    So that commands work there, only ``check --deploy`` reports a refusal while the tables are readable.
    """
    alias = conf.DATABASE
    if not router.allow_migrate(alias, "workflow_app") and _can_read_tables(alias) == deploy:
        yield problem(
            "E008",
            f"A database router keeps the app's tables out of {alias!r}.",
            "Let allow_migrate() accept workflow_app there, or change WORKFLOW['DATABASE']. "
            "With django-tenants, list the app in SHARED_APPS, and migrate the public schema first.",
        )


def _can_read_tables(alias: str) -> bool:
    try:
        with transaction.atomic(alias):
            for model in apps.get_app_config("workflow_app").get_models():
                list(model._base_manager.using(alias).order_by().values_list()[:1])
    except DatabaseError:
        return False
    return True


def check_names() -> Iterator[CheckMessage]:
    for module, error in declarations.discover().errors.items():
        message = f"It cannot be imported, so no worker has what it defines: {type(error).__name__}: {error}"
        yield problem("W008", message, None, module)
    owners: dict[str, Endpoint] = {}
    for endpoint in targets.endpoints():
        other = owners.setdefault(endpoint.name, endpoint)
        # Two views may share a URL name, as Django allows.
        if (
            other.dotted_path != endpoint.dotted_path
            and not other.url_name == endpoint.url_name == other.name
        ):
            message = f"It has the name {endpoint.name!r}, and so has {other.dotted_path}."
            yield problem("E013", message, "Give each a name of its own.", endpoint.dotted_path)
    for endpoint in [each for each in targets.unlisted() if each.attribute("schedules")]:
        message, hint = "It has schedules, which never tick.", "Give it a workflow_name, or a URL."
        yield problem("W009", message, hint, endpoint.dotted_path)
    for view in {each.view_class: None for each in (*targets.endpoints(), *targets.unlisted())}:
        for name, hint in MISTAKEN_ATTRIBUTES.items():
            value = inspect.getattr_static(view, name, None)
            if value is not None and (
                isinstance(value, type) or not (callable(value) or hasattr(value, "__get__"))
            ):
                yield problem(
                    "W010", f"Its attribute {name!r} has no effect.", hint, declarations.dotted_path(view)
                )
    if without_url := [each for each in targets.endpoints() if (each.path or "").startswith(targets.NAMED)]:
        try:
            targets.url_of(without_url[0].path or "")
        except UnknownWorkflow as error:
            yield problem("W011", error)
        except ImproperlyConfigured:  # check_qstash reports it
            pass


def check_workflows() -> Iterator[CheckMessage]:
    for endpoint in _without_tasks():
        method, name = endpoint.view_class.workflow, endpoint.dotted_path
        if method is WorkflowView.workflow:
            yield problem("E009", "It has no workflow.", "Define workflow(self, context).", name)
        elif inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
            hint = "Write it without `async` and `yield`."
            yield problem("E010", "workflow() must be a plain method.", hint, name)
        try:
            endpoint.view_class(**endpoint.initkwargs).run_defaults()
        except (ValueError, UnsupportedFeature) as error:
            yield problem("E011", f"Its run defaults are not valid: {error}", None, name)


def _without_tasks() -> list[Endpoint]:
    """Their backend checks those."""
    return [each for each in targets.endpoints() if not targets.is_task(each.path or "")]


def check_values() -> Iterator[CheckMessage]:
    if conf.ENCRYPTION_KEYS and not find_spec("cryptography"):
        hint = 'pip install "django-workflow-app[encryption]"'
        yield problem("E040", "WORKFLOW['ENCRYPTION_KEYS'] needs the library cryptography.", hint)
    for endpoint, name in product(_without_tasks(), ("payload_type", "result_type")):
        declared, subject = endpoint.attribute(name), endpoint.dotted_path
        if isinstance(declared, types.Codec):
            continue
        if declared is not None and not find_spec("pydantic"):
            yield problem("E041", f"Its {name} needs the library pydantic.", types.INSTALL, subject)
        elif declared is not None:
            try:
                types.of(declared)
            except UsageError as error:
                yield problem("E042", f"Its {name} is not valid: {error}", None, subject)
    try:
        if conf.LARGE_VALUE_STORAGE:
            files.storage()
    except InvalidStorageError as error:
        hint = "Name an entry of STORAGES, and install the library of its backend."
        yield problem("E043", f"WORKFLOW['LARGE_VALUE_STORAGE']: {error}", hint)
    if conf.LARGE_VALUE_STORAGE and conf.LARGE_VALUE_SIZE > conf.MAX_MESSAGE_SIZE // 2:
        message = "WORKFLOW['LARGE_VALUE_SIZE'] is so high that a value below it may not fit in a message."
        yield problem("E044", message, "Keep it at or below half of MAX_MESSAGE_SIZE.")


def check_schedules() -> Iterator[CheckMessage]:
    # Under QStash without BASE_URL no workflow has an address, which check_qstash reports.
    for endpoint, found in (
        definitions.declarations() if Feature.LOCAL_RUNS.is_active or conf.BASE_URL else []
    ):
        if isinstance(found, Exception):
            yield problem("E030", found, None, endpoint.dotted_path)


def missing_library(extra: str, user: str) -> CheckMessage | None:
    try:
        import_module(f"workflow_app.contrib.{extra}")
    except ImportError:
        hint = f"Install it: pip install 'django-workflow-app[{extra}]'"
        return problem("E050", f"{user} needs the library {LIBRARIES[extra]}.", hint)
    return None


def check_middleware() -> Iterator[CheckMessage]:
    keys: dict[str, str] = {}
    for path in conf.MIDDLEWARE:
        extra = path.rpartition(".")[0].removeprefix("workflow_app.contrib.")
        if extra in LIBRARIES and (missing := missing_library(extra, path)):
            yield missing
            continue
        try:
            key = key_of(load(path))
        except Exception as error:
            hint = "Give the dotted path of a subclass of workflow_app.Middleware that takes no arguments."
            yield problem("E051", f"The middleware {path!r} cannot be loaded: {error}", hint)
            continue
        if key in keys:
            message = f"The middleware {keys[key]!r} and {path!r} would both carry their values as {key!r}."
            yield problem("E052", message, "Remove one, or rename its class.")
        keys[key] = path


def check_sqlite() -> Iterator[CheckMessage]:
    if (database := connection()).vendor != "sqlite":
        return
    options, where = database.settings_dict["OPTIONS"], f"DATABASES[{database.alias!r}]['OPTIONS']"
    wal = "'init_command': 'PRAGMA journal_mode=WAL'"
    if str(options.get("transaction_mode")).upper() not in ("IMMEDIATE", "EXCLUSIVE"):
        message = "Beside a worker, your own transactions on SQLite can fail with 'database is locked'."
        yield problem("W001", message, f"Set {where} to {{'transaction_mode': 'IMMEDIATE', {wal}}}.")
    elif "wal" not in options.get("init_command", "").lower():
        message = "Without WAL, a worker's writes to SQLite block every reader."
        yield problem("W002", message, f"Add {wal} to {where}.")


def small_pools(concurrency: int) -> Iterator[CheckMessage]:
    for alias, database in connections.settings.items():
        pool = database["OPTIONS"].get("pool")
        sizes = pool if isinstance(pool, dict) else {}
        if pool and (size := sizes.get("max_size") or sizes.get("min_size", DEFAULT_POOL_SIZE)) < concurrency:
            yield problem(
                "W006",
                f"The pool of {alias!r} has {size} connections for a worker's {concurrency} steps. "
                "A step that waits too long for one fails its attempt.",
                f"Set DATABASES[{alias!r}]['OPTIONS']['pool'] to {{'max_size': {concurrency}}}, "
                f"or run workers with --concurrency {size}.",
            )


def check_production() -> Iterator[CheckMessage]:
    if not conf.BROKER:
        message = f"The broker is {conf.broker!r} only by the presence or absence of QSTASH_TOKEN."
        hint = "Set WORKFLOW['BROKER'], so that a stray or missing variable cannot send runs elsewhere."
        yield problem("W003", message, hint)
    is_called_by_qstash = conf.BASE_URL and not Feature.WORKERS.is_active
    if is_called_by_qstash and _is_private(conf.BASE_URL) and not _is_private(conf.QSTASH_URL):
        hint = "Set WORKFLOW['BASE_URL'] to this project's public address."
        yield problem("W004", f"QStash cannot reach {conf.BASE_URL}.", hint)
    if 0 < len(conf.API_TOKEN) < MIN_TOKEN_LENGTH:
        hint = f"Use at least {MIN_TOKEN_LENGTH} random characters."
        yield problem("W005", "WORKFLOW['API_TOKEN'] is short enough to guess.", hint)


def check_keep() -> Iterator[CheckMessage]:
    if "KEEP" not in given_settings():
        hint = "Set it to a duration such as '30d', or to None if you mean to keep everything."
        yield problem("W007", "WORKFLOW['KEEP'] is not set, so ended runs are kept for ever.", hint)


def check_eager() -> Iterator[CheckMessage]:
    if conf.EAGER:
        message = "WORKFLOW['EAGER'] makes each trigger do the work itself, with the test kit."
        yield problem("E014", message, "Set it only in the settings of your tests.")


def _is_private(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal"))
