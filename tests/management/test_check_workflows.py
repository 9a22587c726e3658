import responses

from tests.support.replaying import manage, steps_named
from workflow_app.execution.broker import get_broker
from workflow_app.models import WorkflowRun
from workflow_app.protocol.history import write_entries


def test_the_shops_waiting_and_queued_runs_are_safe(site):
    site.start("checkout", {"product": "samovar"})
    site.client.trigger("checkout")

    assert manage("check_workflows") == (0, "checkout: 2 safe\n2 runs checked. None would break.\n", "")


def test_the_report_is_by_workflow_and_a_break_exits_1_whatever_else_was_found(site):
    for name in ("gone", "intact"):
        site.serve(steps_named("wait"), name)
    for number in range(5):
        site.start("gone", run_id=str(number))
    site.start("intact")
    WorkflowRun.objects.filter(run_id=site.start("intact", run_id="lost")).delete()
    assert manage("check_workflows")[::2] == (2, "1 run could not be examined.")

    site.remove("gone")
    output = manage("check_workflows")

    assert (output.code, output.error[:19]) == (1, "5 runs would break.")
    assert output.text.splitlines() == [
        "gone: 5 would break",
        "  5 runs would break: wfr_0, wfr_1, wfr_2 and 2 more",
        "    No workflow is at /flows/gone/ any more. Keep its URL until its runs end.",
        "intact: 1 safe, 1 could not be examined",
        "  1 run could not be examined: wfr_lost",
        "    It has no record: that was deleted, or RECORD was off.",
    ]


def test_a_header_can_be_supplied(site):
    site.serve(lambda context: context.headers["X-Token"] == "a" and context.sleep("nap", "1d"), "flow")
    site.start("flow", headers={"X-Token": "a"})

    assert manage("check_workflows").code == 2
    assert manage("check_workflows", "--header", "X-Token: a").code == 0


def test_with_record_off_it_exits_2(site):
    site.configure(RECORD=False)

    output = manage("check_workflows")

    assert output.code == 2
    assert "WORKFLOW['RECORD'] is off" in output.error


@responses.activate
def test_a_broker_that_refuses_is_no_verdict_on_the_code_and_undoes_none(site, capsys):
    first = site.client.trigger(site.serve(steps_named("a"), "flow"))
    history = write_entries(get_broker().history(first))
    run_id = site.client.trigger("checkout")
    site.configure(QSTASH_URL="https://qstash.test", QSTASH_TOKEN="expired", BASE_URL="https://shop.test")
    responses.get(f"https://qstash.test/v2/workflows/runs/{first}", json=history)
    responses.get(f"https://qstash.test/v2/workflows/runs/{run_id}", status=401, json={"error": "bad token"})

    assert manage("check_workflows") == (2, "", "QStash answered 401: bad token")

    site.remove("flow")
    assert manage("check_workflows").code == 1
    assert "cut short" in capsys.readouterr().err


def test_a_folder_of_exports_is_checked_without_the_database(site, tmp_path, django_assert_num_queries):
    site.serve(steps_named("a", "wait"), "flow")
    (tmp_path / "old").mkdir()
    for name, run_id in (("old/ended.JSON", site.run("flow").run_id), ("waiting.json", site.start("flow"))):
        (tmp_path / name).write_text(manage("export_workflow_run", run_id).text, encoding="utf-16")
    (tmp_path / "README.txt").write_text("Runs that must keep working")
    (tmp_path / "._waiting.json").write_bytes(b"\x00\x05\x16\x07")

    with django_assert_num_queries(0):
        assert manage("check_workflows", tmp_path)[:2] == (
            0,
            "flow: 2 safe\n2 runs checked. None would break.\n",
        )

        (tmp_path / "cut.json").write_text("{")
        output = manage("check_workflows", tmp_path)
        assert output.code == 2
        assert "cut.json is damaged or cut short" in output.text
        assert "flow: 2 safe" in output.text

        site.serve(steps_named("a"), "flow")
        output = manage("check_workflows", tmp_path / "waiting.json")
        assert output.code == 1
        assert f"1 run would break: {tmp_path / 'waiting.json'}" in output.text


def test_a_folder_that_is_empty_or_missing_does_not_pass(tmp_path):
    empty, missing = manage("check_workflows", tmp_path), manage("check_workflows", tmp_path / "typo")

    assert (empty.code, missing.code) == (2, 2)
    assert "holds no .json file" in empty.error
    assert "typo cannot be read" in missing.text
