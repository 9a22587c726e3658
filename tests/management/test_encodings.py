"""A stream that lacks a character gets its escape, and the command goes on."""

import io

import pytest
from django.core.management import call_command

from workflow_app import Client

pytestmark = pytest.mark.django_db(transaction=True)


def output(encoding, *arguments):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    call_command(*arguments, stdout=stream, stderr=stream, no_color=True)
    return stream.buffer.getvalue().decode(encoding)


@pytest.fixture
def greet(routes):
    routes.serve(lambda context: [context.run("Zoë 李", lambda: "Zoë 李"), context.run("last", int)], "greet")


@pytest.mark.parametrize(
    ("encoding", "name"), [("ascii", r"Zo\xeb \u674e"), ("cp1252", r"Zoë \u674e"), ("utf-8", "Zoë 李")]
)
def test_a_run_is_followed_to_its_end_and_shown(greet, encoding, name):
    followed = output(encoding, "trigger_workflow", "greet", "--run-id=one", "--wait")
    assert f'wfr_one succeeded: ["{name}",0]' in followed
    assert name in output(encoding, "replay_delivery", "--run=one")

    heading, first, last = output(encoding, "workflow_runs", "one").splitlines()[-3:]
    assert name in first
    assert heading.index("KIND") == first.index("Run") == last.index("Run")


def test_an_argument_that_is_repeated_is_escaped_too(greet):
    run_id = Client().trigger("greet")
    assert r"'Zo\xeb'" in output("ascii", "notify_workflow", "Zoë", f"--run-id={run_id}")
