import json

from tests.support.replaying import manage, steps_named


def test_the_output_is_the_newest_run_of_that_id_and_nothing_else(site):
    site.run(site.serve(steps_named("old"), "flow"), run_id="nightly")
    site.run(site.serve(steps_named("new"), "flow"), run_id="nightly")

    document = json.loads(manage("export_workflow_run", "nightly").text)

    assert (document["format"], document["version"], document["run_id"]) == (
        "workflow_app.run",
        1,
        "wfr_nightly",
    )
    assert [delivery["step_name"] for delivery in document["deliveries"]] == ["new", ""]


def test_a_run_without_a_record_gets_an_error_and_no_output(db):
    output = manage("export_workflow_run", "gone")

    assert (output.code, output.text) == (1, "")
    assert output.error == "Run wfr_gone is not in the records. It may have been pruned, or RECORD was off."
