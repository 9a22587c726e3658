import io
import traceback

import pytest

from tests.support.replaying import fail, line_of, manage, steps_named
from workflow_app.models import Delivery, WorkflowRun


def words(output):
    return [" ".join(line.split()) for line in output.text.splitlines()]


def test_a_delivery_of_the_shop_is_told_beside_what_happened(site):
    site.run("checkout", {"card": "flaky"})
    delivery = Delivery.objects.get(step_name="charge", retried=1)

    output = manage("replay_delivery", delivery.pk)

    lines = words(output)
    assert output.code == 0
    assert lines[2].startswith(f"Delivery {delivery.pk}, attempt 2, ")
    assert lines[3] == "Replayed 'reserve'"
    assert lines[4].startswith("Reached step 2, Run 'charge' (")
    assert lines[5].startswith("Settings The step executes. It has what it wants: flow_control=payments")
    assert lines[6:9] == [
        "Function not called",
        "Would publish its result, if it returned one",
        "At the time reached step 2, 'charge'; executed; answered 500, "
        "ProviderUnavailable: The payment provider answered 503.",
    ]
    assert ", attempt 3, " in manage("replay_delivery", delivery.message_id).text


def test_a_divergence_shows_expected_found_and_the_line_and_exits_1(site):
    site.run(site.serve(steps_named("a", "b"), "flow"), run_id="it")

    def renamed(context):
        context.run("a", fail)
        context.run("c", fail)

    site.serve(renamed, "flow")
    output = manage("replay_delivery", "--run", "it")

    assert (output.code, output.error) == (1, "Today's code diverges in 2 of 3 deliveries.")
    where = line_of(renamed, '"c"')
    assert words(output)[-6:-2] == [
        "Replayed 'a'",
        f"Diverges at step 2 ({where})",
        "expected Run 'b'",
        "found Run 'c'",
    ]


def test_execute_says_that_flow_control_does_not_apply_and_pdb_opens_at_the_exception(site, monkeypatch):
    opened = []
    monkeypatch.setattr("pdb.post_mortem", lambda tb: opened.append(traceback.extract_tb(tb)[-1].name))
    site.start(site.serve(lambda context: context.run("a", fail), "flow"), run_id="it")

    manage("replay_delivery", "--run", "it", "--pdb")
    output = manage("replay_delivery", "--run", "it", "--execute")
    assert opened == []
    assert output.code == 0
    assert "flow control does not apply" in output.text
    assert "Raises RuntimeError: The provider is down." in words(output)
    assert "in fail" in output.text
    assert "executor.py" not in output.text

    manage("replay_delivery", "--run", "it", "--execute", "--pdb")
    assert opened == ["fail"]


def test_a_header_is_supplied_as_it_is_written_in_http(site):
    site.serve(lambda context: context.headers["X-Token"] == "a=b" and context.run("a", int), "flow")
    site.run("flow", run_id="it", headers={"X-Token": "a=b"})

    assert (
        "do not keep the header x-token. Supply it with --header."
        in manage("replay_delivery", "--run", "it").text
    )
    assert manage("replay_delivery", "--run", "it", "--header", "X-Token: a=b").code == 0


def test_a_queued_run_shows_its_first_delivery(site):
    site.client.trigger("checkout", run_id="it")

    assert "First delivery, not made yet" in words(manage("replay_delivery", "--run", "it"))


def test_only_picks_one_delivery_and_a_long_history_is_cut_short(site):
    site.run(site.serve(steps_named(*"abcdefghijkl"), "flow"), run_id="it")

    output = manage("replay_delivery", "--run", "it", "--only", Delivery.objects.latest("id").pk)

    assert "Replayed 4 earlier steps, 'e', 'f', 'g', 'h', 'i', 'j', 'k', 'l'" in words(output)
    assert "1 delivery replayed" in output.text


def test_users_text_cannot_move_the_cursor(site):
    def shout():
        raise ValueError("\x1b[2J\rgone")

    site.start(site.serve(lambda context: context.run("a\x1b[1m\nb", shout), "flow"), run_id="it")

    assert not {"\x1b", "\r"} & set(manage("replay_delivery", "--run", "it", "--execute").text)


def test_a_file_replays_as_its_run_did_however_it_was_saved(
    site, tmp_path, monkeypatch, django_assert_num_queries
):
    site.run("checkout", run_id="it")
    expected, text = manage("replay_delivery", "--run", "it"), manage("export_workflow_run", "it").text
    WorkflowRun.objects.all().delete()
    file = tmp_path / "run.json"

    with django_assert_num_queries(0):
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            file.write_text(text, encoding=encoding, newline="\r\n")
            assert manage("replay_delivery", "--file", file) == expected
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        assert manage("replay_delivery", "--file", "-") == expected


def test_a_file_past_the_limit_is_refused_unread(settings, tmp_path):
    settings.WORKFLOW = {"MAX_HISTORY_SIZE": 10}
    (tmp_path / "dump.sql").write_bytes(b"\xff" * 81)

    assert "is above 80 bytes" in manage("replay_delivery", "--file", tmp_path / "dump.sql").error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Give one of"),
        (("1", "--run", "it"), "Give one of"),
        (("0",), "Delivery '0' is not in the records"),
        (("9" * 30,), "is not in the records"),
        (("wfr_it",), "For a run's id, use --run"),
        (("--run", "other"), "Run wfr_other is not in the records"),
        (("--run", "it", "--only", "7"), "has no delivery 7"),
        (("--run", "it", "--header", "nonsense"), "is not a header"),
        (("--file", "missing.json"), "missing.json cannot be read"),
    ],
)
def test_bad_arguments_get_a_clear_error(site, arguments, message):
    site.client.trigger("checkout", run_id="it")

    assert message in manage("replay_delivery", *arguments).error
