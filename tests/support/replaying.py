"""What the tests of replay, export, checking and pruning share."""

import inspect
from io import StringIO
from typing import NamedTuple

from django.apps import apps
from django.core.management import CommandError, call_command

DAY = 86400


class Output(NamedTuple):
    code: int
    text: str
    error: str


def manage(*arguments):
    stdout = StringIO()
    try:
        call_command(*map(str, arguments), stdout=stdout)
    except CommandError as error:
        return Output(error.returncode, stdout.getvalue(), str(error))
    return Output(0, stdout.getvalue(), "")


def all_rows():
    """Every row of the app's tables, to see that none has changed."""
    models = apps.get_app_config("workflow_app").get_models()
    return {model.__name__: sorted(map(repr, model.objects.values_list())) for model in models}


def line_of(function, text):
    """``file:line`` of the line of ``function`` that holds ``text``."""
    lines, first = inspect.getsourcelines(function)
    [offset] = [index for index, line in enumerate(lines) if text in line]
    return f"{inspect.getsourcefile(function)}:{first + offset}"


def steps_named(*names):
    """A workflow of plain steps that waits where a name is "wait", and sleeps where it is "sleep"."""

    def workflow(context):
        for name in names:
            if name == "wait":
                context.wait_for_event(name, "go", timeout="300d")
            elif name == "sleep":
                context.sleep(name, "300d")
            else:
                context.run(name, lambda name=name: name.upper())

    return workflow


def fail():
    raise RuntimeError("The provider is down.")
