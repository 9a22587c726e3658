"""A process parses only the new end of a long history, and that must never show."""

import json
from unittest import mock

import pytest

from tests.support.qstash import history, result, upstash
from workflow_app.execution import handlers

LONG = "x" * 20_000
FIRST, SECOND, THIRD = result(1, "step", LONG), result(2, "step", "b"), result(3, "step", "c")


@pytest.fixture(autouse=True)
def next_step(qstash, routes):
    """Each step joins the first letters of those before it. Gives the number and result of the next one."""

    def workflow(context):
        letters = []
        while True:
            letters.append(context.run("step", lambda: "".join(letters) or "-")[0])

    def deliver(*entries, **options):
        assert qstash.deliver(*entries, **options).status_code == 200
        step = qstash.messages[-1].json
        return step["stepId"], json.loads(step["out"])

    routes.serve(workflow, "flow")
    return deliver


@pytest.fixture
def parsed():
    """Gives the bytes that the last delivery parsed."""
    with mock.patch.object(handlers, "parse_entries", wraps=handlers.parse_entries) as parse:
        yield lambda: len(parse.call_args.args[0])


def test_only_the_new_end_is_parsed(next_step, parsed):
    next_step(FIRST)
    next_step(FIRST, SECOND)

    assert parsed() == len(json.dumps(history(FIRST, SECOND)[-1:])) + len(" ")


def test_the_oldest_run_is_forgotten_when_there_is_no_room(next_step, parsed):
    large = result(1, "step", "x" * (handlers.CACHE_BYTES // 2))
    old, new = upstash(workflow_runid="wfr_old"), upstash(workflow_runid="wfr_new")
    next_step(large, headers=old)
    next_step(large, headers=new)

    next_step(large, SECOND, headers=new)
    assert parsed() < 1000
    next_step(large, SECOND, headers=old)
    assert parsed() == len(json.dumps(history(large, SECOND)))


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ((FIRST, SECOND, THIRD), (4, "xbc")),
        ((FIRST, SECOND), (3, "xb")),
        ((FIRST,), (2, "x")),
        ((FIRST, result(2, "step", "z"), THIRD), (4, "xzc")),
    ],
    ids=["longer", "the same", "shorter", "different"],
)
def test_a_delivery_replays_its_own_history_whatever_came_before(next_step, entries, expected):
    assert next_step(FIRST, SECOND) == (3, "xb")

    assert next_step(*entries) == expected


def test_a_repeat_of_a_result_from_an_earlier_delivery_is_noticed(qstash, next_step):
    next_step(FIRST, SECOND)

    response = qstash.deliver(FIRST, SECOND, SECOND)

    assert (response.json()["finishCondition"], len(qstash.messages)) == ("duplicate", 1)


@pytest.mark.parametrize("end", [",]", ",{", ",1]", "]]"])
def test_a_damaged_end_is_refused_and_spoils_nothing(qstash, next_step, end):
    next_step(FIRST)

    response = qstash.deliver(body=(json.dumps(history(FIRST))[:-1] + end).encode())

    assert (response.json()["error"], len(qstash.messages)) == ("ProtocolError", 1)
    assert next_step(FIRST, SECOND) == (3, "xb")
