"""The base install has no optional library, and each extra works without the others."""

import configparser
import re

import pytest

from ..manual.pages import README, ROOT
from ..manual.walk import Reader

SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")
LIBRARIES = {
    extra: re.match(r"\s*([\w-]+)", requirement)[1]
    for extra, requirement in SETUP["options.extras_require"].items()
}

BRINGS = {"pydantic-ai": ["pydantic", "opentelemetry-api"]}

PREAMBLE = """
import io

from django.core.management import call_command
from django.urls import path

from mysite import urls
from workflow_app import Client, WorkflowView


def work(*options):
    output = io.StringIO()
    call_command("workflow_worker", "--burst", *options, stdout=output)
    return output.getvalue()


def run(workflow, **attributes):
    view = type("Trial", (WorkflowView,), {"workflow": staticmethod(workflow), **attributes})
    urls.urlpatterns.append(path("trial/", view.as_view(), name="trial"))
    run_id = Client().trigger("trial", "12.5")
    work()
    return Client().result(run_id, timeout=0)
"""

# For each extra: the settings that turn it on, and code that fails unless it has its effect
USES = {
    "encryption": (
        'WORKFLOW = {"ENCRYPTION_KEYS": ["A" * 43 + "="]}',
        """
from pathlib import Path
assert run(lambda context: context.run("step", lambda: "a secret")) == "a secret"
assert not any(b"a secret" in file.read_bytes() for file in Path().glob("db.sqlite3*"))
""",
    ),
    "typed": (
        "",
        """
from decimal import Decimal
double = lambda context: context.run("step", lambda: 2 * context.request_payload, returns=Decimal)
assert run(double, payload_type=Decimal, result_type=Decimal) == Decimal(25)
""",
    ),
    "opentelemetry": (
        'WORKFLOW = {"MIDDLEWARE": ["workflow_app.contrib.opentelemetry.Tracing"]}',
        """
from opentelemetry import baggage, context as tracing
tracing.attach(baggage.set_baggage("tenant", "7"))
assert run(lambda context: context.run("step", lambda: baggage.get_baggage("tenant"))) == "7"
""",
    ),
    "pydantic-ai": (
        "",
        """
from pydantic_ai import Agent
from workflow_app.contrib.pydantic_ai import Durable, run_agent
agent = Agent("test", name="trial", capabilities=[Durable()])
assert run(lambda context: run_agent(context, agent, "Hello").output).startswith("success")
""",
    ),
    "prometheus": ("", 'assert "Metrics and probes are served" in work("--metrics-port=0")'),
    "sentry": (
        "",
        """
import sentry_sdk
events = []
sentry_sdk.init(dsn="", before_send=lambda event, hint: events.append(event))
run(lambda context: context.run("step", lambda: 1 / context.retried, retry_delay="0"))
assert [event["tags"]["step"] for event in events] == ["step"], events
""",
    ),
    "tasks": (
        """
import django
INSTALLED_APPS += ["django_tasks"] if django.VERSION < (6,) else []
TASKS = {"default": {"BACKEND": "workflow_app.tasks.WorkflowBackend"}}
""",
        """
from trial_task import double
result = double.enqueue(21)
work()
result.refresh()
assert result.return_value == 42
""",
    ),
}

TASK = """
try:
    from django.tasks import task
except ImportError:
    from django_tasks import task


@task
def double(number):
    return 2 * number
"""


@pytest.fixture(scope="module")
def reader(wheel, new_environment, tmp_path_factory):
    reader = Reader(tmp_path_factory.mktemp("project"), new_environment(), wheel)
    reader.follow(README)
    (reader.folder / "trial_task.py").write_text(TASK)
    return reader


def installed(reader):
    listing = reader.shell("pip list --format freeze --disable-pip-version-check")
    return {name.lower().replace("_", "-") for name in re.findall(r"^(\S+)==", listing, re.MULTILINE)}


@pytest.fixture(scope="module")
def base(reader):
    return installed(reader)


def test_the_base_install_brings_no_optional_library(base):
    assert "django" in base
    assert base.isdisjoint([*LIBRARIES.values(), "psycopg"])


@pytest.mark.parametrize("extra", LIBRARIES)
def test_an_extra_works_by_itself(reader, base, extra):
    settings, code = USES[extra]
    (reader.folder / f"{extra}_settings.py").write_text(f"from mysite.settings import *\n{settings}")
    (reader.folder / "trial.py").write_text(PREAMBLE + code)

    reader.shell(f"pip install --no-compile '{reader.source}[{extra}]'")
    added = installed(reader) - base
    try:
        assert added.intersection(LIBRARIES.values()) == {LIBRARIES[extra], *BRINGS.get(extra, ())}
        reader.shell(f"python -B manage.py shell --settings {extra}_settings -c 'import trial'")
    finally:
        reader.shell(f"pip uninstall --yes {' '.join(added)}")
