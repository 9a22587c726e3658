"""What a failed attempt leaves in the log, and that it leaves nothing in memory."""

import gc
import logging
import traceback
import weakref

import pytest

from tests.behaviour.helpers import one_step
from tests.support.qstash import mocked


def test_the_log_has_the_exception_with_its_stack(site, caplog):
    def charge():
        raise OSError("100% down")

    run_id = site.run(one_step(site, charge), retries=0).run_id

    [record] = caplog.records
    kind, error, stack = record.exc_info
    assert (kind, error, traceback.extract_tb(stack)[-1].name) == (OSError, record.exception, "charge")
    assert record.getMessage() == f"flow {run_id}: step work failed, attempt 1, the last. OSError: 100% down"


def test_failures_share_a_template_only_if_they_share_a_cause(site, caplog):
    @site.serve
    def flow(context):
        step, key = context.request_payload
        context.run(step, lambda: {"zero": 0}[key] ** -1)

    for payload in (["5%s", "a"], ["5%s", "b"], ["5%s", "zero"], ["other", "a"]):
        site.run(flow, payload, retries=0)

    first, same, other_type, other_step = (record.msg for record in caplog.records)
    assert first == same
    assert len({first, other_type, other_step}) == 3
    assert "step 5%s failed" in caplog.records[0].getMessage()


class Large:
    pass


def plain(large):
    raise OSError("down")


def chained(large):
    try:
        plain(large)
    except OSError as error:
        kept = error
    raise ValueError("wrapped") from kept


def on_the_exception(large):
    try:
        plain(large)
    except OSError as error:
        wrapper = ValueError(error, large)
    raise wrapper


WORKFLOWS = {
    "step": lambda c, work: c.run("work", work),
    "atomic": lambda c, work: c.run("work", work, atomic=True),
    "before a step": lambda c, work: work(),
    "after a step": lambda c, work: [c.run("first", int), work()],
}


@pytest.fixture
def no_collector(monkeypatch):
    # pytest's own handlers keep each record, and with it the stack.
    monkeypatch.setattr(logging.getLogger("workflow_app"), "callHandlers", logging.Formatter().format)
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("broker", ["embedded", "qstash"])
@pytest.mark.parametrize("fail", [plain, chained, on_the_exception])
@pytest.mark.parametrize("place", WORKFLOWS)
def test_a_failed_attempts_locals_are_freed_at_once(site, settings, no_collector, place, fail, broker):
    references = []

    @site.serve
    def flow(context):
        large = Large()
        references.append(weakref.ref(large))
        WORKFLOWS[place](context, lambda: fail(large))

    if broker == "qstash":
        with mocked(settings) as qstash:
            qstash.deliver()
    else:
        site.run(flow, retries=1)

    assert {reference() for reference in references} == {None}


def test_an_errors_text_cannot_forge_a_line_of_the_log_or_move_a_cursor(site, caplog):
    def work():
        raise OSError("half \ud83d\x1b[2J\nERROR forged")

    site.run(one_step(site, work), retries=0)

    assert "OSError: half \\ud83d\\x1b[2J" in caplog.text.splitlines()[-2]
    assert all(line.isprintable() and not line.startswith("ERROR forged") for line in caplog.text.split("\n"))
