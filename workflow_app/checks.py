"""System checks. Their ids are stable, and docs/reference.md lists them."""

import inspect
import ipaddress
from collections.abc import Iterator
from difflib import get_close_matches
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning
from django.core.exceptions import ImproperlyConfigured
from django.core.files.storage import InvalidStorageError
from django.db import DatabaseError, connections, router, transaction

from .client.definitions import declarations
from .codecs import files, types
from .conf import KEYS, REGIONS, Conf, conf, given_settings, has_token
from .engine.worker.loop import DEFAULT_CONCURRENCY
from .exceptions import UnsupportedFeature, UsageError
from .execution.broker import Feature
from .host import targets
from .host.database import connection
from .middleware import key_of, load
from .views import WorkflowView

MIN_TOKEN_LENGTH = 32
# psycopg_pool's default
DEFAULT_POOL_SIZE = 4
# The library that each extra installs
LIBRARIES = {"opentelemetry": "opentelemetry-api", "prometheus": "prometheus-client", "sentry": "sentry-sdk"}


def check_app(**_: Any) -> list[CheckMessage]:
    # The other checks read the settings, so they wait until those are valid.
    return check_settings() or [
        *check_qstash(),
        *check_regions(),
        *check_database(),
        *check_router(deploy=False),
        *check_workflows(),
        *check_values(),
        *check_schedules(),
        *check_middleware(),
    ]


def check_deployment(**_: Any) -> list[CheckMessage]:
    if check_settings():
        return []
    of_workers = [*check_sqlite(), *small_pools(DEFAULT_CONCURRENCY)] if Feature.WORKERS.is_active else []
    return [*check_router(deploy=True), *of_workers, *check_production()]


def check_settings() -> list[CheckMessage]:
    try:
        given = given_settings()
    except ImproperlyConfigured as error:
        return [Error(str(error), "Write WORKFLOW = {...}, or leave it out.", id="workflow_app.E001")]
    problems: list[CheckMessage] = []
    for key in sorted(map(str, given.keys() - KEYS)):
        close = [name for name in KEYS if vars(Conf)[name].variable == key]
        close = close or get_close_matches(key.upper(), KEYS, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(KEYS)}."
        problems.append(Error(f"WORKFLOW has the unknown key {key!r}.", hint, id="workflow_app.E002"))
    for key in KEYS:
        try:
            getattr(conf, key)
        except ImproperlyConfigured as error:
            problems.append(Error(str(error), id="workflow_app.E003"))
    return problems


def check_qstash() -> Iterator[CheckMessage]:
    if Feature.LOCAL_RUNS.is_active:
        return
    needs = [
        (conf.QSTASH_TOKEN, "a token", "QSTASH_TOKEN", "QSTASH_TOKEN", "E004"),
        (conf.BASE_URL, "this project's public address", "BASE_URL", "UPSTASH_WORKFLOW_URL", "E005"),
        (conf.signing_keys, "a signing key", "CURRENT_SIGNING_KEY", "QSTASH_CURRENT_SIGNING_KEY", "E006"),
    ]
    for value, what, key, variable, number in needs:
        if not value:
            hint = f"Set WORKFLOW[{key!r}], or the environment variable {variable}."
            yield Error(f"QStash needs {what}.", hint, id=f"workflow_app.{number}")


def check_database() -> Iterator[CheckMessage]:
    database = connection()
    has_engine = Feature.LOCAL_RUNS.is_active or conf.API_TOKEN
    if has_engine and database.vendor not in ("sqlite", "postgresql"):
        yield Error(
            f"The embedded engine needs SQLite or PostgreSQL, but {database.alias!r} is {database.vendor}.",
            "Use QStash, or name another database in WORKFLOW['DATABASE'].",
            id="workflow_app.E007",
        )
    tenant_apps = list(getattr(settings, "TENANT_APPS", ()))
    if getattr(settings, "HAS_MULTI_TYPE_TENANTS", False):
        public = getattr(settings, "PUBLIC_SCHEMA_NAME", "public")
        kinds = getattr(settings, "TENANT_TYPES", {})
        tenant_apps = [app for name, kind in kinds.items() if name != public for app in kind["APPS"]]
    if has_engine and any(app.partition(".")[0] == "workflow_app" for app in tenant_apps):
        yield Error(
            "Each tenant would keep its runs in its own schema, where no worker looks.",
            "List workflow_app among the shared apps only, and drop its tables from the tenants' schemas.",
            id="workflow_app.E012",
        )


def check_router(*, deploy: bool) -> Iterator[CheckMessage]:
    """A router for tenants refuses the app in each tenant's schema, from where its tables can still be read.

    So that commands work there, only ``check --deploy`` reports a refusal while the tables are readable.
    """
    alias = conf.DATABASE
    if not router.allow_migrate(alias, "workflow_app") and _can_read_tables(alias) == deploy:
        yield Error(
            f"A database router keeps the app's tables out of {alias!r}.",
            "Let allow_migrate() accept workflow_app there, or change WORKFLOW['DATABASE']. "
            "With django-tenants, list the app in SHARED_APPS, and migrate the public schema first.",
            id="workflow_app.E008",
        )


def _can_read_tables(alias: str) -> bool:
    try:
        with transaction.atomic(alias):
            for model in apps.get_app_config("workflow_app").get_models():
                list(model._base_manager.using(alias).order_by().values_list()[:1])
    except DatabaseError:
        return False
    return True


def check_workflows() -> Iterator[CheckMessage]:
    for endpoint in targets.endpoints() if getattr(settings, "ROOT_URLCONF", None) else []:
        method, name = endpoint.view_class.workflow, endpoint.dotted_path
        if method is WorkflowView.workflow:
            yield Error("It has no workflow.", "Define workflow(self, context).", name, "workflow_app.E009")
        elif inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
            hint = "Write it without `async` and `yield`."
            yield Error("workflow() must be a plain method.", hint, name, "workflow_app.E010")
        try:
            endpoint.view_class(**endpoint.initkwargs).run_defaults()
        except (ValueError, UnsupportedFeature) as error:
            yield Error(f"Its run defaults are not valid: {error}", None, name, "workflow_app.E011")


def check_schedules() -> Iterator[CheckMessage]:
    # Under QStash without BASE_URL no workflow has an address, which check_qstash reports.
    for endpoint, found in declarations() if Feature.LOCAL_RUNS.is_active or conf.BASE_URL else []:
        if isinstance(found, Exception):
            yield Error(str(found), None, endpoint.dotted_path, "workflow_app.E030")


def missing_library(extra: str, user: str) -> Error | None:
    try:
        import_module(f"workflow_app.contrib.{extra}")
    except ImportError:
        hint = f"Install it: pip install 'django-workflow-app[{extra}]'"
        return Error(f"{user} needs the library {LIBRARIES[extra]}.", hint, id="workflow_app.E050")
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
            yield Error(f"The middleware {path!r} cannot be loaded: {error}", hint, id="workflow_app.E051")
            continue
        if key in keys:
            yield Error(
                f"The middleware {keys[key]!r} and {path!r} would both carry their values as {key!r}.",
                "Remove one, or rename its class.",
                id="workflow_app.E052",
            )
        keys[key] = path


def check_sqlite() -> Iterator[CheckMessage]:
    database = connection()
    if database.vendor != "sqlite":
        return
    options = database.settings_dict["OPTIONS"]
    if str(options.get("transaction_mode")).upper() not in ("IMMEDIATE", "EXCLUSIVE"):
        yield Warning(
            "Beside a worker, your own transactions on SQLite can fail with 'database is locked'.",
            f"Set DATABASES[{database.alias!r}]['OPTIONS'] to "
            "{'transaction_mode': 'IMMEDIATE', 'init_command': 'PRAGMA journal_mode=WAL'}.",
            id="workflow_app.W001",
        )
    elif "wal" not in options.get("init_command", "").lower():
        yield Warning(
            "Without WAL, a worker's writes to SQLite block every reader.",
            f"Add 'init_command': 'PRAGMA journal_mode=WAL' to DATABASES[{database.alias!r}]['OPTIONS'].",
            id="workflow_app.W002",
        )


def small_pools(concurrency: int) -> Iterator[CheckMessage]:
    for alias, database in connections.settings.items():
        if pool := database["OPTIONS"].get("pool"):
            sizes = {} if pool is True else pool
            size = sizes.get("max_size") or sizes.get("min_size", DEFAULT_POOL_SIZE)
            if size < concurrency:
                yield Warning(
                    f"The pool of {alias!r} has {size} connections for a worker's {concurrency} steps. "
                    "A step that waits too long for one fails its attempt.",
                    f"Set DATABASES[{alias!r}]['OPTIONS']['pool'] to {{'max_size': {concurrency}}}, "
                    f"or run workers with --concurrency {size}.",
                    id="workflow_app.W006",
                )


def check_production() -> Iterator[CheckMessage]:
    if not conf.BROKER:
        yield Warning(
            f"The broker is {conf.broker!r} only by the presence or absence of QSTASH_TOKEN.",
            "Set WORKFLOW['BROKER'], so that a stray or missing variable cannot send runs elsewhere.",
            id="workflow_app.W003",
        )
    if (
        not Feature.WORKERS.is_active
        and conf.BASE_URL
        and _is_private(conf.BASE_URL)
        and not _is_private(conf.QSTASH_URL)
    ):
        yield Warning(
            f"QStash cannot reach {conf.BASE_URL}.",
            "Set WORKFLOW['BASE_URL'] to this project's public address.",
            id="workflow_app.W004",
        )
    if 0 < len(conf.API_TOKEN) < MIN_TOKEN_LENGTH:
        yield Warning(
            "WORKFLOW['API_TOKEN'] is short enough to guess.",
            f"Use at least {MIN_TOKEN_LENGTH} random characters.",
            id="workflow_app.W005",
        )


def _is_private(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal"))


def check_values() -> Iterator[CheckMessage]:
    if conf.ENCRYPTION_KEYS and not find_spec("cryptography"):
        hint = 'pip install "django-workflow-app[encryption]"'
        yield Error(
            "WORKFLOW['ENCRYPTION_KEYS'] needs the library cryptography.", hint, id="workflow_app.E040"
        )
    for endpoint in targets.endpoints() if getattr(settings, "ROOT_URLCONF", None) else []:
        for name in ("payload_type", "result_type"):
            yield from _check_type(name, endpoint)
    try:
        if conf.LARGE_VALUE_STORAGE:
            files.storage()
    except InvalidStorageError as error:
        hint = "Name an entry of STORAGES, and install the library of its backend."
        yield Error(f"WORKFLOW['LARGE_VALUE_STORAGE']: {error}", hint, id="workflow_app.E043")
    if conf.LARGE_VALUE_STORAGE and conf.LARGE_VALUE_SIZE > conf.MAX_MESSAGE_SIZE // 2:
        hint = "Keep it at or below half of MAX_MESSAGE_SIZE."
        message = "WORKFLOW['LARGE_VALUE_SIZE'] is so high that a value below it may not fit in a message."
        yield Error(message, hint, id="workflow_app.E044")


def _check_type(name: str, endpoint: targets.Endpoint) -> Iterator[CheckMessage]:
    if (declared := endpoint.attribute(name)) is None:
        return
    if not find_spec("pydantic"):
        yield Error(
            f"Its {name} needs the library pydantic.",
            types.INSTALL,
            endpoint.dotted_path,
            "workflow_app.E041",
        )
        return
    try:
        types.of(declared)
    except UsageError as error:
        yield Error(f"Its {name} is not valid: {error}", None, endpoint.dotted_path, "workflow_app.E042")


def check_regions(**_: Any) -> list[CheckMessage]:
    try:
        if conf.BROKER and Feature.LOCAL_RUNS.is_configured:
            return []
        home, token = conf.QSTASH_REGION, conf.QSTASH_TOKEN
    except ImproperlyConfigured:  # the check of the settings reports it
        return []
    if not token and (home or any(map(has_token, REGIONS))):
        hint = f"Set {home}_QSTASH_TOKEN." if home else f"Set QSTASH_REGION to {' or '.join(REGIONS)}."
        return [Warning("QStash's regional variables are incomplete.", hint, id="workflow_app.W020")]
    try:
        keyless = [region for region, account in conf.other_accounts.items() if not account.signing_keys]
    except ImproperlyConfigured as error:
        return [Error(str(error), id="workflow_app.E003")]
    return [
        Warning(
            f"Deliveries from {region} are refused, since it has a token but no signing key.",
            f"Set {region}_QSTASH_CURRENT_SIGNING_KEY and {region}_QSTASH_NEXT_SIGNING_KEY.",
            id="workflow_app.W021",
        )
        for region in keyless
    ]
