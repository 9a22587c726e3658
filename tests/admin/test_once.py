"""Every form acts once, and only on what its reader saw: under a double click, Back, and in an old tab."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.contrib.admin.models import LogEntry
from django.db import connection

from tests.records.scenes import serve_fragile
from workflow_app import Client
from workflow_app.admin import once
from workflow_app.models import Receipt, WorkflowRun
from workflow_app.records.pruning import prune

from .conftest import Operator


def two_waits(context):
    first, second = context.request_payload
    return [
        context.wait_for_event("first", first).event_data,
        context.wait_for_event("second", second).event_data,
    ]


def test_after_back_the_form_names_its_step_and_is_refused(either_site, operator):
    site = either_site
    run_id = site.start(site.serve(two_waits), ["approve", "approve"])
    url = operator.run(run_id).link("/notify/")
    operator.send(operator.follow(url), event="approve", data_text="1")
    site.settle()

    back = operator.follow(url)
    refused = operator.send(back, event="approve", data_text="2")
    site.settle()

    assert back.text("select") == "approve, for step 1, “first”"
    assert "Nothing was done, since this form has been sent before. Sent the event" in refused.text()
    assert refused.text("select") == "approve, for step 2, “second”"
    assert site.log(run_id).state == "running"


def test_a_form_from_an_old_tab_comes_back_with_its_data_for_the_open_wait(either_site, operator):
    site = either_site
    run_id = site.start(site.serve(two_waits), ["paid", "shipped"])
    old = operator.open("notify", run_id)
    site.client.notify("paid", 1)
    site.settle()

    refused = operator.send(old, event="paid", data_text="2")

    assert "The wait of step 1, “first” was over already" in refused.text()
    assert (refused.text("textarea"), refused.text("select")) == ("2", "shipped, for step 2, “second”")
    operator.send(refused, event="shipped", data_text="2")
    assert site.finish(run_id).result == [1, 2]


def test_a_limit_is_set_once_for_each_form(site, operator):
    form = operator.follow(f"{operator.url('limit')}?key=mail")

    pages = [operator.send(form, parallelism=number) for number in (3, 3, 5)]

    assert [each.parallelism for each in site.client.flow_keys()] == [3]
    assert ["did nothing more" in page.text() for page in pages] == [False, True, False]
    operator.send(pages[2], parallelism=5)
    assert ([each.parallelism for each in site.client.flow_keys()], LogEntry.objects.count()) == ([5], 2)


@pytest.mark.parametrize("is_answered", [True, False])
def test_a_second_click_waits_for_the_first(
    either_site, transactional_db, operator, monkeypatch, is_answered
):
    run_id = either_site.start(serve_fragile(either_site)[0])
    form, restart, has_begun, is_waiting = operator.open("restart", run_id), Client.restart, *events()
    others = [Operator(operator.user) for _ in range(2)]

    def slow(*args, **kwargs):
        has_begun.set()
        assert is_waiting.wait(30)
        return restart(*args, **kwargs)

    def click(each):
        try:
            return each.send(form)
        finally:
            connection.close()

    monkeypatch.setattr(Client, "restart", slow)
    if is_answered:
        monkeypatch.setattr(once, "sleep", lambda _: is_waiting.set())
    else:
        monkeypatch.setattr(once, "PATIENCE", 0)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(click, others[0])
        assert has_begun.wait(30)
        second = pool.submit(click, others[1]).result()
        is_waiting.set()

    assert "Restarted as" in first.result().text()
    assert ("Restarted as" if is_answered else "has no answer yet") in second.text()
    assert (WorkflowRun.objects.count(), LogEntry.objects.count()) == (2, 1)


def events():
    return threading.Event(), threading.Event()


def test_what_a_form_leaves_is_pruned(either_site, operator):
    operator.confirm("refresh", either_site.start(either_site.serve(two_waits), ["a", "b"]))
    assert Receipt.objects.count() == 1
    either_site.now += 120

    prune(60)

    assert not Receipt.objects.exists()
