"""Pausing a run, taking a cancel back, and exclusive keys."""

import pytest
from django.contrib.auth.models import Group

from tests.behaviour.helpers import Work, one_step
from tests.support.replaying import manage
from workflow_app import BrokerError, Client, Exclusive, RunNotFound, UnsupportedFeature, steps
from workflow_app.engine.runs import children, chores
from workflow_app.models import EngineTurn, WorkflowRun
from workflow_app.testing import WorkflowTester

ROOM = {"steps": 5, "calls": 5}


@pytest.fixture
def log():
    return []


@pytest.fixture
def napping(site, log):
    def napping(context):
        name = context.request_payload
        context.run("begin", lambda: log.append(f"{name} begins"))
        context.sleep("nap", 10)
        return context.run("end", lambda: log.append(f"{name} ends") or name)

    return site.serve(napping)


@pytest.fixture
def mapping(site, napping, monkeypatch):
    monkeypatch.setattr(children, "BATCH_LENGTH", 2)
    monkeypatch.setattr(chores, "MAX_LOCKED", 3)
    return site.serve(
        lambda c: [
            each.body for each in c.map("all", napping, ["a", "b", "c", "d", "e", "f"], parallelism=5)
        ],
        "mapping",
    )


class TestPause:
    def test_no_step_starts_until_it_is_unpaused(self, site, napping, log):
        run_id = site.start(napping, "a")
        site.client.pause(run_id=run_id)
        site.advance(3600)

        status = site.client.status(run_id)
        assert (status.state, status.paused, log) == ("paused", True, ["a begins"])
        assert status.reason == "It is paused. No step starts until it is unpaused."
        assert "No run is overdue" in manage("workflow_runs", "--overdue").text
        site.client.unpause(run_id=run_id)
        assert site.finish(run_id).result == "a"

    def test_a_step_in_flight_finishes_and_events_are_taken(self, site):
        @site.serve
        def flow(context):
            context.run("pause", lambda: Client().pause(run_id=context.workflow_run_id))
            return context.wait_for_event("hear", "go").event_data

        run_id = site.start(flow)
        assert (site.log(run_id).steps[0].state, site.client.notify("go", 7, run_id=run_id).outcome) == (
            "succeeded",
            "kept",
        )
        site.client.unpause(run_id=run_id)
        assert site.finish(run_id).result == 7

    def test_the_children_of_its_map_pause_with_it(self, site, mapping, log):
        run_id = site.start(mapping)
        manage("workflow_flow", "pause", "--run", run_id)
        site.advance(3600)

        assert len(log) == 5
        manage("workflow_flow", "unpause", "--run", run_id)
        assert (site.finish(run_id).result, len(log)) == (list("abcdef"), 12)

    def test_only_a_live_run_can_be_paused(self, site, napping):
        with pytest.raises(RunNotFound):
            site.client.pause(run_id="nobody")
        with pytest.raises(BrokerError, match="has ended"):
            site.client.pause(run_id=site.run(napping).run_id)

    def test_the_admin_pauses_and_unpauses(self, site, napping, admin_client):
        run_id = site.start(napping)
        page = f"/admin/workflow_app/workflowrun/{WorkflowRun.objects.get().pk}"

        assert ">paused</span>" in admin_client.post(f"{page}/pause/", follow=True).text
        assert "no longer applies" in admin_client.post(f"{page}/pause/", follow=True).text
        admin_client.post(f"{page}/unpause/")
        assert site.client.status(run_id).state == "sleeping"

    def test_the_test_kit_shows_it(self, site, napping):
        with WorkflowTester() as workflows:
            run = workflows.start(napping)
            Client().pause(run_id=run.id)
            workflows.advance("1h")
            assert run.state == "paused"

    def test_a_paused_workflows_canceled_run_takes_all_its_children_along(self, site, mapping, log):
        run_id = site.client.trigger(mapping)
        site.client.pause(workflow="napping")
        site.settle()
        site.client.pause(workflow=mapping)

        site.client.cancel(run_id)
        site.client.unpause(workflow="napping")
        site.advance(3600)

        assert (log, list(site.client.logs(state="running"))) == ([], [])

    @pytest.mark.parametrize("obstacle", ["workflow", "queue", "run_id", "unserved"])
    def test_a_run_that_cannot_go_on_fails_on_time(self, site, napping, obstacle):
        run_id = site.client.trigger(napping, queue="far", run_timeout="1m")
        if obstacle == "unserved":
            site.worker.dispatcher._queues = ["default"]
        else:
            site.client.pause(**{obstacle: {"workflow": napping, "queue": "far", "run_id": run_id}[obstacle]})
        site.advance(60)

        assert site.log(run_id).error.startswith("RunTimeout")


class TestResumingACanceledRun:
    def test_a_step_that_committed_after_the_cancel_does_not_commit_again(self, site):
        flow = one_step(site, lambda: Group.objects.create(name="once").name, atomic=True)
        run_id = site.client.trigger(flow)
        [claim] = site.worker.dispatcher.dispatch([], ROOM).claims
        site.client.cancel(run_id)
        site.worker.dispatcher.dispatch([site.worker.carry(claim)], {})

        assert site.finish(manage("retry_workflow", run_id).text.split()[0]).result == "once"
        assert (Group.objects.count(), site.client.result(run_id)) == (1, "once")

    @pytest.mark.parametrize("in_saga", [False, True])
    def test_it_goes_on_where_it_stood(self, site, napping, log, in_saga):
        def members(context):
            return context.parallel(
                steps.Sleep("nap", 100), steps.WaitForEvent("hear", "go"), steps.Invoke("child", napping, "c")
            )

        @site.serve
        def flow(context):
            if not in_saga:
                _, event, child = members(context)
            else:
                with context.saga():
                    _, event, child = members(context)
            return [event.event_data, child.body, context.wait_for_event("early", "kept").event_data]

        run_id, began = site.start(flow), site.now
        site.client.notify("kept", "early", run_id=run_id)
        site.client.cancel(run_id)
        site.advance(50)
        assert site.client.status(run_id).state == "canceled"

        resumed = site.client.resume(run_id)
        site.client.notify("go", "late", run_id=run_id)

        assert site.finish(resumed).result == ["late", "c", "early"]
        assert (site.log(resumed).ended_at.timestamp() - began, log) == (100, ["c begins", "c ends"])

    @pytest.mark.parametrize("settles", [True, False])
    def test_the_children_of_its_map_go_on_too(self, site, mapping, log, settles):
        run_id = site.start(mapping)
        for _ in range(2):
            site.client.cancel(run_id)
            site.advance(1) if settles else None
            site.client.resume(run_id)
            site.settle()
        site.finish(run_id)

        assert (site.client.result(run_id), len(log)) == (list("abcdef"), 12)

    def test_it_is_refused_once_an_undo_has_begun(self, site):
        @site.serve
        def flow(context):
            with context.saga() as saga:
                saga.undo("undo", Work())
                context.sleep("nap", 10)

        run_id = site.start(flow)
        site.client.cancel(run_id)
        site.settle()

        with pytest.raises(BrokerError, match="its undos have begun"):
            site.client.resume(run_id)

    def test_the_admin_offers_it_once(self, site, napping, admin_client):
        run_id = site.start(napping, "a")
        site.client.cancel(run_id)
        url = f"/admin/workflow_app/workflowrun/{WorkflowRun.objects.get().pk}/resume/"

        assert ["Resumed as" in admin_client.post(url, follow=True).text for _ in range(2)] == [True, False]


class TestExclusive:
    def test_runs_wait_in_order_across_workflows_and_sleeps(self, site, napping, log):
        other = one_step(site, lambda: log.append("other"))
        run_ids = [
            site.start(flow, name, exclusive=Exclusive("key"))
            for flow, name in [(napping, "a"), (other, None), (napping, "b"), (napping, "c")]
        ]
        assert "exclusive key" in site.client.status(run_ids[1]).reason
        site.client.cancel(run_ids[2])
        site.finish(run_ids[0])

        assert log == ["a begins", "a ends", "other", "c begins", "c ends"]
        assert not EngineTurn.objects.exists()

    def test_skip_returns_the_live_run(self, site, napping):
        first, second = (napping.trigger(exclusive=Exclusive(7, "skip")) for _ in range(2))

        assert (second, first.created, second.created) == (first, True, False)
        site.finish(first)
        assert napping.trigger(exclusive=Exclusive(7, "skip")).created

    def test_replace_starts_once_the_step_in_flight_has_ended(self, site, napping, log):
        old = napping.trigger("old", exclusive=Exclusive("key"))
        [claim] = site.worker.dispatcher.dispatch([], ROOM).claims
        new = site.start(napping, "new", exclusive=Exclusive("key", "replace"))
        assert (site.log(old).state, log) == ("canceled", [])

        site.worker.dispatcher.dispatch([site.worker.carry(claim)], {})

        assert (site.finish(new).result, log) == ("new", ["old begins", "new begins", "new ends"])

    @pytest.mark.parametrize("retry", ["resume", "restart"])
    @pytest.mark.parametrize("is_canceled_again", [False, True])
    def test_nothing_overlaps_a_step_from_before_a_retry(self, site, napping, log, retry, is_canceled_again):
        old = napping.trigger("old", exclusive=Exclusive("key"), run_timeout=20)
        [claim] = site.worker.dispatcher.dispatch([], ROOM).claims
        site.advance(21)
        retried = getattr(site.client, retry)(old)
        other = site.start(napping, "other", exclusive=Exclusive("key"))
        assert "exclusive key" in site.client.status(retried).reason
        if is_canceled_again:
            site.client.cancel(retried)
        site.advance(1)
        assert log == []

        site.worker.dispatcher.dispatch([site.worker.carry(claim)], {})
        site.finish(other)

        again = [] if is_canceled_again else ["old begins", "old ends"]
        assert log[-2 - len(again) :] == [*again, "other begins", "other ends"]
        assert not EngineTurn.objects.exists()

    def test_a_cancel_that_is_taken_back_waits_for_the_step_in_flight(self, site, napping, log):
        old = napping.trigger("old", exclusive=Exclusive("key"))
        [claim] = site.worker.dispatcher.dispatch([], ROOM).claims
        site.client.cancel(old)
        resumed = site.client.resume(old)
        site.advance(1)
        assert log == []

        site.worker.dispatcher.dispatch([site.worker.carry(claim)], {})

        assert site.finish(resumed).result == "old"

    def test_replace_starts_once_the_undos_have_ended(self, site, napping, log):
        undo = Work(failures=1)

        @site.serve
        def old(context):
            with context.saga() as saga:
                saga.undo("undo", lambda: undo() or log.append("undone"))
                context.sleep("nap", "1d")

        site.start(old, exclusive=Exclusive("key"))
        site.run(napping, "new", exclusive=Exclusive("key", "replace"))

        assert log == ["undone", "new begins", "new ends"]

    @pytest.mark.parametrize("retry", ["resume", "restart", "rerun"])
    def test_a_failed_run_gives_its_key_up_and_waits_for_it_again(self, site, napping, log, retry):
        work = Work(failures=1)
        flow = one_step(site, lambda: work() or log.append("retried"), retries=0)
        failed = site.start(flow, exclusive=Exclusive("key"))
        site.start(napping, "a", exclusive=Exclusive("key"))

        site.finish(
            getattr(site.client, retry)(failed, **({"from_step": "work"} if retry == "rerun" else {}))
        )

        assert log == ["a begins", "a ends", "retried"]

    def test_a_run_keeps_its_key_through_generations(self, site, napping, log):
        @site.serve
        def endless(context):
            context.sleep("nap", 5)
            context.run("turn", lambda: log.append("turn"))
            return context.request_payload or context.continue_as_new(True)

        endless.trigger(exclusive=Exclusive("key"))
        site.run(napping, "a", exclusive=Exclusive("key"))

        assert log == ["turn", "turn", "a begins", "a ends"]

    def test_the_command_takes_it(self, site, napping):
        arguments = ("trigger_workflow", "napping", "--exclusive", "key", "--if-busy", "skip")
        assert manage(*arguments).text == manage(*arguments).text != ""

    def test_mistakes_and_qstash_are_refused(self, qstash):
        with pytest.raises(ValueError, match="if_busy must be"):
            Exclusive("key", "wait")
        with pytest.raises(ValueError, match="takes an Exclusive"):
            Client().trigger("https://shop.test/flow/", exclusive="key")
        with pytest.raises(UnsupportedFeature):
            Client().trigger("https://shop.test/flow/", exclusive=Exclusive("key"))
        with pytest.raises(UnsupportedFeature):
            Client().pause(run_id="any")
