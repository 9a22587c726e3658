import pytest

from tests.manual.pages import ROOT
from workflow_app import NonRetryableError, UnsupportedFeature, WorkflowView, checks, steps
from workflow_app.execution.broker import TITLES, Feature

REFUSAL = "QStash does not support workers. It delivers to your web server"


def test_the_manual_has_the_same_table():
    section = (ROOT / "docs" / "qstash.md").read_text().split("## Features by broker")[1].split("\n## ")[0]
    lines = [line.replace("`", "") for line in section.splitlines() if line.startswith("| ")]
    head, *rows = [[cell.strip() for cell in line[1:-1].split("|")] for line in lines]
    assert head[1:-1] == list(TITLES.values())
    assert sorted(rows) == sorted(
        [each.wording, *("yes" if name in each.brokers else "no" for name in TITLES), each.way_round]
        for each in Feature
    )


def test_a_refusal_names_the_feature_and_the_way_round(settings):
    settings.WORKFLOW = {"BROKER": "embedded"}
    Feature.WORKERS.require()
    settings.WORKFLOW = {"BROKER": "qstash"}
    with pytest.raises(UnsupportedFeature, match=REFUSAL) as caught:
        Feature.WORKERS.require()
    assert isinstance(caught.value, NonRetryableError)


def test_the_test_kit_refuses_what_the_configured_broker_lacks_and_does_not_retry(
    settings, workflows, routes
):
    attempts = []

    @routes.serve
    class Needy(WorkflowView):
        def workflow(self, context):
            context.run("use", lambda: attempts.append(1) or Feature.WORKERS.require())

    settings.WORKFLOW = {"BROKER": "qstash"}
    with pytest.raises(UnsupportedFeature, match=REFUSAL):
        workflows.run(Needy)
    assert attempts == [1]


def test_a_check_reports_run_defaults_that_the_broker_lacks(settings, routes):
    @routes.serve
    class Needy(WorkflowView):
        def workflow(self, context):
            pass

        def run_defaults(self):
            Feature.WORKERS.require()

    settings.WORKFLOW = {"BROKER": "qstash"}
    [problem] = checks.check_workflows()
    assert (problem.id, REFUSAL in problem.msg) == ("workflow_app.E011", True)


@pytest.mark.parametrize("method", ["HEAD", "options"])
def test_a_call_with_a_method_that_qstash_lacks_is_refused_before_its_group_begins(
    method, settings, workflows, routes
):
    executed = []

    @routes.serve
    class Probes(WorkflowView):
        def workflow(self, context):
            probe = steps.Call("probe", url="https://other.example/", method=method)
            context.parallel(steps.Run("first", lambda: executed.append(1)), probe)

    settings.WORKFLOW = {"BROKER": "qstash"}
    with pytest.raises(UnsupportedFeature, match="QStash does not support calls with HEAD or OPTIONS"):
        workflows.run(Probes)
    assert executed == []
