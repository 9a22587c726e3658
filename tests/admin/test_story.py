"""A run's page says what is so: its failure, its waits, its settings, and what it is part of."""

import pytest
from django.db import connection

from tests.records.scenes import approval, failing, record, serve_fragile, with_a_worker
from workflow_app import Backoff, Exclusive, FlowControl, NonRetryableError, job, steps
from workflow_app.admin import run_page
from workflow_app.models import EngineMessage, StepConfigDecision


def broken(message):
    def attempt():
        raise NonRetryableError(message)

    return attempt


def listed_step(operator, run_id):
    [run] = operator.list(q=run_id).response.context["cl"].result_list
    return run.current_step


@pytest.mark.parametrize("catch", [(), NonRetryableError])
def test_a_saga_names_the_step_that_failed_with_its_own_stack_and_then_the_undo(either_site, operator, catch):
    @either_site.serve
    def flow(context):
        with context.saga() as saga:
            context.run("reserve", list)
            saga.undo("release", broken("warehouse closed"), catch=catch)
            context.run("charge", broken("card stolen"), catch=catch)

    run_id = either_site.run(flow).run_id

    status = operator.run(run_id).text("#status")
    first, _, rest = status.partition("Undo “release” failed too.")
    assert first.startswith("Step “charge” failed. NonRetryableError: card stolen")
    assert ("raise NonRetryableError(message)" in first, "warehouse closed" in rest) == (True, True)
    assert listed_step(operator, run_id) == ("charge" if catch else "release")


def test_two_members_that_fail_are_both_named_and_the_cause_first(either_site, operator):
    @either_site.serve
    def flow(context):
        members = [("a", list), ("b", broken("one")), ("c", broken("two"))]
        context.parallel(*(steps.Run(*each, catch=NonRetryableError) for each in members))

    run_id = either_site.run(flow).run_id

    status = operator.run(run_id).text("#status")
    assert (status.startswith("Step “b” failed."), "Step “c” failed too." in status) == (True, True)
    assert listed_step(operator, run_id) == "b"


def test_a_child_that_fails_its_parent_is_named(either_site, operator):
    child = either_site.serve(lambda context: context.run("pack", broken("no box")), "child")

    @either_site.serve
    def flow(context):
        if context.invoke("ship", child, run_id="child").is_failed:
            raise NonRetryableError("not shipped")

    run_id = either_site.run(flow).run_id

    status = operator.run(run_id).text("#status")
    assert status.startswith("The child of step “ship” failed. child wfr_child failed")
    assert "The run ended with this error: NonRetryableError: not shipped" in status
    assert listed_step(operator, run_id) == "ship"


def test_a_failure_that_the_workflow_got_over_is_not_blamed(site, operator):
    @site.serve
    def flow(context):
        with pytest.raises(Exception, match="first"):
            context.run("optional", broken("first"), catch=NonRetryableError)
        context.run("fine", list)
        raise NonRetryableError("second")

    assert operator.run(site.run(flow).run_id).text("#status").startswith("The run failed after step “fine”")


def test_a_sleep_past_the_runs_deadline_promises_no_waking(site, operator):
    run_id = site.start(site.serve(lambda context: context.sleep("nap", "3d"), "flow"), run_timeout="45s")

    page = operator.run(run_id)

    assert "But its run_timeout ends the run in 45 s." in page.text("#reason")
    assert "nap: sleeping. The run times out first" in page.text("#status")
    assert ("It wakes" in page.text(), "Must end by" in page.text()) == (False, True)

    site.now += 600  # and no worker has noticed
    assert "The run times out first" in operator.run(run_id).text("#status")


def test_each_step_shows_what_applied_and_who_set_it(either_site, operator):
    def flow(context):
        context.run("inherits", failing(9))

    limit = FlowControl("mail", rate=5)
    view = either_site.serve(flow, retry_delay=Backoff("1s", jitter=False))
    run_id = either_site.start(view, retries=6, flow_control=limit)

    page = operator.run(run_id)

    assert "attempt 1 of 7 failed" in page.text("#status")
    for part in ("#step-1", "#inherited"):
        assert "flow control: mail (5 per 1s) (the trigger) retries: 6 (the trigger)" in page.text(part)
        assert "retry delay: 1 s, 2 s, 4 s, … (the class)" in page.text(part)
    assert "Attempt 1 of 7" in page.text("#step-1")


def test_a_step_that_was_cut_off_shows_its_own_settings(site, operator):
    @site.serve
    def flow(context):
        context.run("first", list)
        context.run("slow", overrun, timeout="90s", retries=0, retry_delay="500")

    def overrun():
        site.now += 100

    run_id = site.run(flow).run_id
    # A worker that is killed at the timeout reports no decision.
    StepConfigDecision.objects.all().delete()

    step = operator.run(run_id).text("#step-2")
    assert "retries: 0 (the step) retry delay: 500 ms (the step) timeout: 1 min 30 s (the step)" in step
    assert "Attempt 1 of 1" in step


@job(retries=1)
def send_invoice(invoice_id, *, copy=False):
    pass


def test_a_job_shows_its_arguments_by_name(site, operator):
    run_id = send_invoice.enqueue(7, copy=True)
    site.settle()

    page = operator.run(run_id)

    assert page.text("#payload") == 'Arguments { 2 keys }"invoice_id": 7"copy": true}'
    assert "retries: 1 (the decorator)" in page.text("#step-1")


@pytest.mark.parametrize("in_saga", [False, True])
def test_nobody_loses_a_race_that_is_canceled(site, operator, in_saga):
    def race(context):
        context.race(steps.WaitForEvent("answer", "answered"), steps.Sleep("deadline", 60))

    @site.serve
    def flow(context):
        race(context)
        with context.saga() as saga:
            if in_saga:
                saga.undo("release", list)
            race(context)

    run_id = site.start(flow)
    site.client.notify("answered")
    site.settle()
    site.client.cancel(run_id)
    site.settle()

    page = operator.run(run_id)
    assert ["lost the race" in page.text(f"#step-{n}") for n in range(1, 5)] == [False, True, False, False]


def test_the_earliest_deadline_is_shown_among_many_open_steps(either_site, operator):
    def flow(context):
        context.parallel(
            *(steps.WaitForEvent(f"wait {n}", f"event-{n}", timeout=600 - n * 60) for n in range(9))
        )

    status = operator.run(either_site.start(either_site.serve(flow))).text("#status")

    assert "Step “wait 8” waits for the event “event-8”, for up to 2 min more." in status
    assert "4 more steps are open" in status


def test_a_live_map_tells_of_its_failures(either_site, operator):
    @either_site.serve
    def child(context):
        return context.run("work", broken("no")) if context.request_payload else approval(context)

    flow = either_site.serve(lambda context: context.map("all", child, [0, 1, 1]), "flow")
    page = operator.run(either_site.start(flow))

    assert "2 of its children have failed." in page.text("#status")
    assert len(operator.follow(page.link("state=failed")).run_ids) == 2


def test_the_link_leads_to_the_limit_that_holds_the_step(site, operator):
    limits = [FlowControl("roomy", 9), FlowControl("narrow", rate=1, period="1h")]
    site.serve(lambda context: context.run("send", list, flow_control=limits), "flow")
    with_a_worker(site)

    _, held = site.start("flow"), site.start("flow")

    assert operator.run(held).link("flow-control/?").endswith("?q=narrow")


def test_a_resumed_run_that_a_worker_takes_while_the_page_is_made_is_executing(site, operator):
    resumed = site.client.resume(site.start(serve_fragile(site)[0]))
    with_a_worker(site)
    reasons = []
    # The worker's claim commits before each of the page's looks at the queue in turn.
    for turn in range(5):
        looks = iter(range(99))
        EngineMessage.objects.update(state="ready", due=site.now, lease="")

        def claim(execute, sql, *rest, looks=looks, turn=turn):
            if sql.startswith("SELECT") and "enginemessage" in sql and next(looks) == turn:
                EngineMessage.objects.update(state="leased", due=site.now + 30, lease="other")
            return execute(sql, *rest)

        with connection.execute_wrapper(claim):
            reasons.append(operator.run(resumed).text("#reason"))

    assert {each.split()[0] for each in reasons} == {"A", "Workers"}


def test_resumes_and_restarts_read_as_one_story(either_site, operator):
    site = either_site
    first = site.start(site.serve(lambda c: [c.run("a", list), c.run("b", broken("no"))], "flow"))
    second = site.client.resume(first)
    site.settle()
    third = site.client.restart(second)
    site.settle()

    page = operator.run(second)

    assert page.text("#story") == (
        f"Part 2 of 3 Go to the newest started flow {first} failed "
        f"resumed flow {second} failed restarted flow {third} failed"
    )
    assert page.links.count(operator.url("change", third)) == 2


def test_a_long_story_shows_its_ends_and_the_neighbours(site, operator):
    site.run(
        site.serve(lambda c: c.request_payload == 20 or c.continue_as_new(c.request_payload + 1), "flow"), 1
    )
    tenth = type(record(site.reports[0].request.run.run_id)).objects.order_by("id")[9]

    page = operator.follow(f"{operator.url('changelist')}{tenth.pk}/change/")

    assert [int(each["value"]) for tag, each in page.tags if tag == "li" and "value" in each] == [
        1,
        *range(7, 14),
        20,
    ]


def test_a_run_that_waits_for_its_exclusive_key_names_the_holder(site, operator):
    site.serve(approval)
    holder, waiting = (site.start("approval", exclusive=Exclusive("account 7")) for _ in range(2))
    site.start("approval", exclusive=Exclusive("account 8"))

    page = operator.run(waiting)

    assert page.text("#exclusive") == f"Exclusive keyaccount 7 held by approval {holder} waiting"
    assert operator.follow(page.link("exclusive=")).run_ids == [waiting, holder]


def test_a_failed_group_opens_at_the_member_that_failed(site, operator, monkeypatch):
    monkeypatch.setattr(run_page, "STEPS_A_PAGE", 3)
    members = [steps.Run(f"member {n}", broken("no") if n == 5 else list) for n in range(1, 10)]

    page = operator.run(site.run(site.serve(lambda context: context.parallel(*members), "flow")).run_id)

    assert "Steps 4 to 6 of 9" in page.text("#timeline")


def test_the_confirmation_shows_a_paused_run_as_paused(site, operator):
    site.client.pause(run_id=(run_id := site.start(site.serve(approval))))

    assert f"{run_id} paused" in operator.open("unpause_run", run_id).text()
