"""What a project sets up and calls by name: settings, system checks, commands and URLs."""

import argparse
import os
from unittest import mock

from django.core.checks import run_checks
from django.core.management import BaseCommand, get_commands, load_command_class
from django.db import connection
from django.test import override_settings
from django.urls import get_resolver, path

from workflow_app import WorkflowView
from workflow_app.conf import KEYS, conf

VARIABLES = [
    "QSTASH_URL",
    "QSTASH_TOKEN",
    "QSTASH_CURRENT_SIGNING_KEY",
    "QSTASH_NEXT_SIGNING_KEY",
    "UPSTASH_WORKFLOW_URL",
]


def describe():
    return {**_settings(), **_checks(), **_commands(), **_url_names()}


@override_settings(WORKFLOW={})
def _settings():
    facts = {f"setting {key}": [f"default {getattr(conf, key)!r}"] for key in KEYS}
    value = "https://example.invalid"
    for variable in VARIABLES:
        with mock.patch.dict(os.environ, {variable: value}):
            facts[f"variable {variable}"] = [f"sets {key}" for key in KEYS if getattr(conf, key) == value]
    return facts


class _Generator(WorkflowView):
    def workflow(self, context):
        yield


class _Router:
    def allow_migrate(self, database, app_label, **hints):
        return app_label != "workflow_app"


@override_settings(TASKS={})
def _checks():
    def given(**values):
        return override_settings(WORKFLOW={"BROKER": "embedded", **values})

    def serving(view):
        return override_settings(ROOT_URLCONF=(path("", view),))

    def sqlite(**options):
        return mock.patch.dict(connection.settings_dict, OPTIONS=options)

    qstash = {
        "BROKER": "qstash",
        "QSTASH_TOKEN": "t",
        "CURRENT_SIGNING_KEY": "k",
        "BASE_URL": "https://a.test",
    }
    faults = {
        "settings that are no dict": override_settings(WORKFLOW=[]),
        "an unknown key": given(NO_SUCH_KEY=1),
        "a bad value": given(LEASE="soon"),
        "QStash without a token": given(**qstash | {"QSTASH_TOKEN": ""}),
        "QStash without an address": given(**qstash | {"BASE_URL": ""}),
        "QStash without a signing key": given(**qstash | {"CURRENT_SIGNING_KEY": ""}),
        "QStash with a private address": given(**qstash | {"BASE_URL": "http://localhost"}),
        "an unsupported database": mock.patch.object(connection, "vendor", "oracle"),
        "a router that refuses the tables": override_settings(DATABASE_ROUTERS=[_Router()]),
        "a view without a workflow": serving(WorkflowView.as_view()),
        "a generator as a workflow": serving(_Generator.as_view()),
        "bad run defaults": serving(WorkflowView.as_view(retries=-1)),
        "SQLite without immediate transactions": sqlite(),
        "SQLite without WAL": sqlite(transaction_mode="IMMEDIATE"),
        "no named broker": override_settings(WORKFLOW={}),
        "a short token": given(API_TOKEN="short"),
    }
    facts = {}
    for name, fault in faults.items():
        with fault:
            ids = [message.id or "" for message in run_checks(include_deployment_checks=True)]
        facts[f"check of {name}"] = [each for each in ids if each.startswith("workflow_app.")]
    return facts


def _commands():
    inherited = {action.dest for action in BaseCommand().create_parser("", "")._actions}
    facts = {}
    for name in [name for name, app in get_commands().items() if app == "workflow_app"]:
        parser = load_command_class("workflow_app", name).create_parser("", name)
        actions = [action for action in parser._actions if action.dest not in inherited]
        positional = [action.dest for action in actions if not action.option_strings]
        facts[f"command {name}"] = [
            *(f"{dest} at position {position}" for position, dest in enumerate(positional)),
            *(fact for action in actions for fact in _argument(action)),
        ]
    return facts


def _argument(action):
    name = action.dest
    # call_command() takes an option by the name that it is stored under.
    for flag in action.option_strings:
        yield f"{flag} {'switches' if action.nargs == 0 else 'gives'} {name}"
    if action.required and action.nargs != "*":
        yield f"needs {name}"
    if action.nargs in ("*", "+") or isinstance(action, argparse._AppendAction):
        yield f"{name} takes many"
    if action.default not in (None, []):
        yield f"{name} = {action.default!r}"
    yield from (f"{name} may be {choice}" for choice in action.choices or [])


def _url_names():
    facts = {}
    for namespace in ("workflow_app", "admin"):
        prefix, resolver = get_resolver().namespace_dict[namespace]
        for name in resolver.reverse_dict:
            if isinstance(name, str) and "workflow_app" in namespace + name:
                forms = resolver.reverse_dict[name][0]
                facts[f"url {namespace}:{name}"] = [prefix + form for form, _ in forms]
    return facts
