"""notify_workflow, cancel_workflow and retry_workflow on the embedded engine."""

import pytest

from workflow_app import NonRetryableError

from .commandline import manage


@pytest.fixture
def flow(routes):
    @routes.serve
    def flow(context):
        context.run("first", lambda: 1)
        context.run("second", lambda: 2)
        return context.wait_for_event("wait", "go").event_data

    return flow


@pytest.fixture
def failed(workflows, flow):
    workflows.stub("second", raises=NonRetryableError("no"), times=1)
    with pytest.raises(NonRetryableError):
        workflows.start(flow, run_id="failed")


class TestNotify:
    def test_a_broadcast_names_who_it_woke(self, workflows, flow):
        runs = [workflows.start(flow), workflows.start(flow)]

        status, out, _ = manage("notify_workflow", "go", '{"ok": "да"}')

        assert (status, out.splitlines()) == (0, [f"Woke {run.id}" for run in runs])
        assert [run.finish().result for run in runs] == [{"ok": "да"}] * 2

    def test_a_broadcast_that_woke_nobody_says_so(self, db):
        assert "Nobody was waiting for 'go'" in manage("notify_workflow", "go").out

    def test_an_early_event_is_kept_for_its_run(self, workflows, flow):
        flow.trigger(run_id="early")
        assert "kept" in manage("notify_workflow", "go", "--run-id", "early", "5").out
        assert workflows.get("early").finish().result == 5

    def test_an_unknown_or_a_failed_run_gets_a_note(self, failed):
        assert "No run wfr_typo is known" in manage("notify_workflow", "go", "--run-id", "typo").err
        assert "only if it is resumed" in manage("notify_workflow", "go", "--run-id", "failed").err

    def test_a_run_that_has_ended_is_an_error(self, workflows, flow):
        status, _, err = manage("notify_workflow", "go", "--run-id", workflows.run(flow).id)
        assert (status, "has ended (succeeded)" in err) == (1, True)

    def test_bad_data_sends_nothing(self, workflows, flow):
        run = workflows.start(flow)
        status, _, err = manage("notify_workflow", "go", "yes")
        workflows.advance()
        assert (status, run.state) == (1, "waiting")
        assert "Text needs double quotes" in err


class TestCancel:
    def test_it_cancels_what_it_can_and_names_the_rest(self, workflows, flow):
        named, other = workflows.start(flow, run_id="a"), workflows.start(flow)

        status, out, err = manage("cancel_workflow", "typo", " a", "wfr_a")

        assert (status, out, named.state, other.state) == (1, "Canceled wfr_a\n", "canceled", "waiting")
        assert err.endswith(": wfr_typo\n")

    def test_a_malformed_id_cancels_none(self, workflows, flow):
        run = workflows.start(flow)
        assert "not a valid run id" in manage("cancel_workflow", run.id, "a,b").err
        assert run.state == "waiting"


class TestRetry:
    @pytest.mark.parametrize(("options", "attempts"), [([], [0, 1]), (["--restart"], [1, 1])])
    def test_it_prints_the_new_runs_id(self, workflows, failed, options, attempts):
        status, out, _ = manage("retry_workflow", "failed", *options)

        run = workflows.get(out.strip()).advance_to("wait")
        assert (status, [len(step.attempts) for step in run.steps[:2]]) == (0, attempts)

    def test_it_says_why_a_run_cannot_be_retried(self, failed):
        live = manage("retry_workflow", "failed").out.strip()

        assert "retried or discarded already" in manage("retry_workflow", "failed").err
        assert f"the state of {live} is 'running'" in manage("retry_workflow", live).err
        assert "No run has the id wfr_typo" in manage("retry_workflow", "typo").err


def test_an_old_failure_is_not_retried_once_a_newer_run_has_its_id(site):
    flow = site.serve(lambda context: context.run("divide", lambda: 1 / context.request_payload), "flow")
    assert [site.run(flow, number, run_id="reused").state for number in (0, 1)] == ["failed", "succeeded"]

    assert "the state of wfr_reused is 'succeeded'" in manage("retry_workflow", "reused").err
    assert len(list(site.client.logs())) == 2
