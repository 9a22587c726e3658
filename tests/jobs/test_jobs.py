from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from unittest import mock
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group
from django.core.checks import run_checks
from django.core.mail.message import EmailAlternative
from django.db import transaction

from project.mailer.jobs import send
from tests.management.commandline import manage
from workflow_app import (
    Backoff,
    Client,
    FlowControl,
    Schedule,
    StepTimeout,
    UnsupportedFeature,
    current_context,
    job,
)
from workflow_app.models import Delivery, WorkflowRun

from .declared import Parcel, Speed, chain, find, flaky, invoice, nap, note, ship

VALUES = [
    UUID(int=7),
    Decimal("1.10"),
    date(2030, 1, 2),
    time(3, 4, 5, 6),
    timedelta(days=-1, microseconds=7),
    datetime(2030, 1, 2, 3, 4, 5, 6),
    datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    {"deep": [(1, Decimal(2))], "@args": None},
    {"@args": [1], "@kwargs": {"admin": True}},
    None,
    "",
]


def test_a_job_is_a_function_and_a_run_of_one_step(either_site):
    assert invoice(7) == [7, False]
    log = either_site.finish(invoice.enqueue(7, copy=True))
    assert (log.result, [step.name for step in log.steps]) == ([7, True], ["invoice"])
    assert WorkflowRun.objects.get().workflow == "tests.jobs.declared.invoice"


def test_an_async_job_has_its_context(either_site):
    run_id = async_to_sync(nap.aenqueue)("zz")
    assert either_site.finish(run_id).result == ["zz", run_id]
    assert current_context() is None


def test_it_is_a_target_like_any_other(either_site):
    @either_site.serve
    def flow(context):
        assert current_context() is None
        one = context.invoke("one", invoice, {"@args": []})
        return [each.body for each in [one, *context.map("all", invoice, [1, 2])]]

    assert either_site.run(flow).result == [[{"@args": []}, False], [1, False], [2, False]]
    assert either_site.run("tests.jobs.declared.note").result == 0


@pytest.mark.parametrize(("error", "attempts"), [("os", [0, 1, 2]), ("value", [0])])
def test_only_the_named_exceptions_are_retried(either_site, calls, error, attempts):
    assert (either_site.finish(flaky.enqueue(error)).state, calls) == ("failed", attempts)


def test_using_wins_and_leaves_the_job_as_it_was(site, calls):
    began = site.now
    site.finish(flaky.using(retries=9).using(retries=1, delay="1m").enqueue("os"))
    assert (calls, site.now - began) == ([0, 1], 70)
    site.finish(flaky.enqueue("os"))
    assert (len(calls), site.now - began) == (5, 70 + 10 + 15)


@pytest.mark.parametrize("value", VALUES, ids=repr)
def test_an_argument_arrives_as_it_was_sent(site, calls, value):
    note.enqueue(value)
    note.enqueue(1, value, self=value)
    site.settle()
    assert repr(calls) == repr([((value,), {}), ((1, value), {"self": value})])


def test_a_named_tuple_without_an_annotation_arrives_as_a_plain_one(site, calls):
    site.run(note, [EmailAlternative("<p>", "text/html")])
    assert calls == [(([("<p>", "text/html")],), {})]


def test_an_annotation_rebuilds_other_types(site, calls):
    order = uuid4()
    ship.enqueue(Parcel(2), Speed.FAST, order=order, carrier="post")
    site.run(ship, {"weight": 3})
    assert calls == [(Parcel(2), Speed.FAST, order, "post"), (Parcel(3), None, None)]
    assert site.run(find, str(order)).result == order.hex


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: invoice.enqueue(), "do not fit invoice.*missing"),
        (lambda: invoice.enqueue(1, copies=2), "unexpected keyword argument 'copies'"),
        (lambda: invoice.enqueue([Group()]), "'invoice_id' of invoice.* 0: It is a Group. Pass primary keys"),
        (lambda: invoice.enqueue({1, 2}), "It is a set. Convert it, or annotate"),
        (lambda: invoice.enqueue({1: 2}), "keys are not all text"),
        (lambda: invoice.enqueue(float("nan")), "not JSON"),
        (lambda: ship.enqueue({"weight": "heavy"}), "does not fit Parcel. weight"),
        (lambda: find.enqueue("7"), "annotated as UUID"),
        (lambda: invoice.using(countdown=5), "countdown= is not an option"),
        (lambda: invoice.using(atomic=True), "Give it to @job"),
        (lambda: Client().trigger(invoice.using(delay=1), 1), "is for enqueue"),
        (lambda: Client().trigger("invoise"), "Did you mean tests.jobs.declared.invoice?"),
        (lambda: job(lambda: None), "at the top of a module"),
        (lambda: job("name"), "options as keywords"),
        (lambda: job(max_retries=1)(invoice.function), "max_retries= is not an option"),
        (lambda: job(retry_on="OSError")(invoice.function), "subclasses of Exception"),
        (lambda: job(retry_delay=30)(invoice.function), "with its unit"),
        (lambda: job(name="a/b")(invoice.function), "cannot name a workflow"),
        (lambda: job(atomic=True)(nap.function), "is async"),
        (lambda: job(expires=datetime.now(timezone.utc))(nap.function), "takes a duration"),
        (lambda: Backoff("1m", max="1s"), "must grow"),
        (lambda: Backoff("1s", factor=0.5), "factor must be from 1"),
    ],
)
def test_bad_input_is_refused_at_the_call(site, call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call()
    assert not WorkflowRun.objects.exists()


def test_it_commits_with_the_callers_transaction(site, calls):
    with transaction.atomic():
        note.enqueue(1)
        transaction.set_rollback(True)
    site.settle()
    assert calls == []


def test_an_atomic_job_that_fails_writes_nothing(site, declare):
    def add():
        Group.objects.create(name="half")
        raise ValueError

    site.run(declare(job(atomic=True, retries=0), add))
    assert not Group.objects.exists()


def test_a_timeout_holds_in_the_first_delivery_and_is_refused_on_qstash(workflows, declare, settings):
    def slow():
        workflows.now += timedelta(seconds=30)

    slow = declare(job(timeout="20s", retries=0), slow)
    assert workflows.get(slow.using(timeout="1m").enqueue()).finish().requests == 2
    with pytest.raises(StepTimeout):
        workflows.run(slow)
    settings.WORKFLOW = {"BROKER": "qstash"}
    with pytest.raises(UnsupportedFeature, match="timeouts"):
        slow.enqueue()


def test_its_schedules_tick(workflows, declare):
    def clean_up():
        return current_context().scheduled_for.minute

    declare(job(name="clean-up", schedules=[Schedule("7 * * * *", expires="5m")]), clean_up)
    workflows.advance("2h")
    assert [run.result for run in workflows.runs if "clean-up" in run.id] == [7, 7]


def test_enqueue_can_be_patched_also_behind_using():
    with mock.patch("tests.jobs.declared.invoice.enqueue") as enqueue:
        invoice.enqueue(1)
        invoice.using(delay="1m").enqueue(2)
    assert enqueue.call_args_list == [mock.call(1), mock.call(2)]


def test_it_is_replayed_and_exported(site, calls, tmp_path):
    run_id = flaky.enqueue("value")
    site.finish(run_id)
    assert "ValueError" in manage("export_workflow_run", run_id).out
    assert "ValueError: no" in "".join(
        manage("replay_delivery", Delivery.objects.earliest("id").pk, "--execute")[1:]
    )


def test_an_app_with_no_urls_ships_one(workflows, mailoutbox):
    send.enqueue("a@example.com", "Hello")
    workflows.advance()
    assert [each.subject for each in mailoutbox] == ["Hello"]


class TestEager:
    @pytest.fixture(autouse=True)
    def _eager(self, db, settings):
        settings.WORKFLOW = {"EAGER": True}

    def test_a_trigger_does_all_that_is_due(self, calls):
        with transaction.atomic():
            chain.enqueue(2)
            assert calls == [2, 1, 0]
        note.using(delay="1h").enqueue()
        assert len(calls) == 3

    def test_it_raises_the_last_attempts_failure_once(self, calls):
        with pytest.raises(ConnectionError):
            flaky.enqueue("os")
        assert calls == [0, 1, 2]
        assert Client().result(invoice.enqueue(1)) == [1, False]

    def test_it_does_not_wait_for_a_rate(self, calls):
        Client().trigger_many(note, range(5), flow_control=FlowControl("k", rate=2, period="1h"))
        assert len(calls) == 5

    def test_the_test_kits_stubs_apply(self, workflows):
        workflows.stub("invoice", returns="stubbed")
        assert workflows.get(invoice.enqueue(1)).result == "stubbed"

    def test_a_deploy_refuses_it(self):
        assert "workflow_app.E014" in [each.id for each in run_checks(include_deployment_checks=True)]
