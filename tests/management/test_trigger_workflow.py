import codecs
import io
import json
import sys

import pytest
from django.db import connection

from workflow_app import FlowControl
from workflow_app.management import base

from .commandline import Terminal, manage

LINES = '{"name": "théière ☕"}\n{"name": "a\u2028b"}\n'
PAYLOADS = [{"name": "théière ☕"}, {"name": "a\u2028b"}]


@pytest.fixture(autouse=True)
def echo(routes):
    @routes.serve
    def echo(context):
        return context.run("look", lambda: [context.labels, context.headers.get("x-tenant")])


@pytest.fixture
def from_file(tmp_path):
    def trigger(content, *options, **streams):
        file = tmp_path / "payloads.jsonl"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return manage("trigger_workflow", "echo", "--payload-file", file, *options, **streams)

    return trigger


def test_it_prints_the_id_alone_and_notes_that_no_worker_runs(workflows):
    status, out, err = manage("trigger_workflow", "echo", '{"a": 1}')

    [run] = workflows.runs
    assert (status, out, run.payload) == (0, f"{run.id}\n", {"a": 1})
    assert "manage.py workflow_worker" in err


def test_every_option_reaches_the_run_in_any_order(workflows):
    began = workflows.now
    options = "--run-id mine --label a --label b --delay 10m --retries 0 --retry-delay 5 --json"
    limits = "--flow-key k --parallelism 2 --rate 3 --period 1m"

    finished = manage(
        "trigger_workflow", "echo", *options.split(), "7", *limits.split(), "--header", "X-Tenant: b"
    )

    assert finished == (0, '{"run_id": "wfr_mine"}\n', "")
    run = workflows.get("mine").finish()
    assert (run.payload, run.result) == (7, [["a", "b"], "b"])
    settings = run.step("look").settings
    assert (settings.flow_control, settings.retries, settings.retry_delay) == (
        FlowControl("k", 2, 3, 60),
        0,
        "5",
    )
    assert (workflows.now - began).total_seconds() == 600


@pytest.mark.parametrize("when", ["2100-01-01T09:00+09:00", "2100-01-01 01:00", " 4102444800 "])
def test_a_start_time_may_have_a_zone_or_be_local_or_unix_seconds(workflows, settings, when):
    settings.TIME_ZONE = "Europe/Berlin"
    manage("trigger_workflow", "echo", "--not-before", when)
    workflows.runs[0].finish()
    assert workflows.now.isoformat() == "2100-01-01T00:00:00+00:00"


def test_the_id_of_a_live_run_starts_no_second_one_and_says_so(workflows):
    manage("trigger_workflow", "echo", "1", "--run-id", "once")
    status, _, err = manage("trigger_workflow", "echo", "2", "--run-id", "once")

    assert (status, [run.payload for run in workflows.runs]) == (0, [1])
    assert "wfr_once is live already" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the workflow to trigger. Known workflows: checkout, echo, "),
        (["ecko"], "'ecko' is not a workflow. Did you mean echo?"),
        (["\x1b[2J"], r"'\x1b[2J' is not a workflow"),
        (["echo", "{'a': 1}"], "at line 1, column 2. Text needs double quotes"),
        (["echo", "{“a”: 1}"], "U+201C LEFT DOUBLE QUOTATION MARK"),
        (["echo", "NaN"], "NaN is not JSON"),
        (["echo", "[" * 5000 + "]" * 5000], "nested more than 200 levels"),
        (["echo", "orders.jsonl"], "--payload-file 'orders.jsonl'"),
        (["echo", "1", "--payload-file", "-"], "not both"),
        (["echo", "--payload-file", "no/such.json"], "no/such.json cannot be read"),
        (["echo", "--run-id", "a:b"], "'a:b' is not a valid run id"),
        (["echo", "--delay", "soon"], "--delay: 'soon' is not a duration"),
        (["echo", "--not-before", "1/2/2030"], "--not-before: '1/2/2030' is not a time"),
        (["echo", "--delay", "1", "--not-before", "1"], "--delay or --not-before"),
        (["echo", "--header", "tenant"], "'Name: value'"),
        (["echo", "--period", "1m"], "Name it with --flow-key"),
        (["echo", "--flow-key", "k"], "Add --parallelism or --rate"),
        (["echo", "--wait"], "inside a transaction"),
    ],
)
def test_a_mistake_is_named_and_starts_no_run(workflows, arguments, message):
    status, out, err = manage("trigger_workflow", *arguments)

    assert message in err
    assert (bool(status), out, workflows.runs) == (True, "", [])


def test_missing_tables_point_to_migrate(db):
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE workflow_app_enginerun RENAME TO elsewhere")
        cursor.execute("DELETE FROM django_migrations WHERE app = 'workflow_app'")
    assert "Run `manage.py migrate`" in manage("trigger_workflow", "echo").err


class TestPayloadFile:
    @pytest.mark.parametrize(
        "content",
        [
            LINES,
            LINES.rstrip(),
            codecs.BOM_UTF8 + LINES.replace("\n", "\r\n").encode(),
            LINES.replace("\n", "\r"),
            LINES.replace("\n", "\r\n").encode("utf-16"),
            LINES.encode("utf-16-be"),
            "\n" + LINES.replace("\n", " \n\n\t"),
            b"".join(f"{json.dumps(each)}\n".encode("utf-8-sig") for each in PAYLOADS),
            "\n".join(json.dumps(each, indent=2) for each in PAYLOADS),
        ],
        ids=["clean", "no-eol", "bom-crlf", "cr", "powershell", "utf-16-be", "blanks", "joined", "indented"],
    )
    def test_however_it_was_saved_it_gives_the_same_runs(self, workflows, from_file, content):
        status, out, _ = from_file(content, "--json")

        assert status == 0
        assert [workflows.get(json.loads(line)["run_id"]).payload for line in out.splitlines()] == PAYLOADS

    def test_a_dash_reads_standard_input(self, workflows, monkeypatch):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LINES.encode("utf-16"))))
        manage("trigger_workflow", "echo", "--payload-file", "-")
        assert [run.payload for run in workflows.runs] == PAYLOADS

    def test_a_list_is_one_payload_and_a_note_says_so(self, workflows, from_file):
        assert "one value a line" in from_file("[1, 2]").err
        assert [run.payload for run in workflows.runs] == [[1, 2]]

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            ('1\r\n\r\n{"a" 1}\r\n', "at line 3, column 6"),
            ('1\n{"a": 1\n{"a": 2}', "in the value that begins at line 2"),
            ('{"a": 1},\n{"a": 2}', "one value a line"),
            ('1\n{"a": 1,}', "comma"),
            ("// orders\n1", "no comments"),
            ("1\n2\nNaN", "NaN is not JSON, in the value at line 3"),
            ("1\n1e999", "The payload at line 2"),
            (f'1\n\n"{"x" * 100}"', "The payload at line 3"),
            ('1\n"é"'.encode("cp1252"), "at line 2. Save it as UTF-8"),
            (" \n", "is empty"),
        ],
    )
    def test_a_fault_names_its_line_and_starts_no_run(self, workflows, from_file, settings, content, message):
        settings.WORKFLOW = {"MAX_MESSAGE_SIZE": 100}
        status, _, err = from_file(content)

        assert message in err
        assert (status, workflows.runs) == (1, [])

    def test_one_id_cannot_name_several_runs(self, workflows, from_file):
        assert "holds 2 payloads" in from_file(LINES, "--run-id", "one").err
        assert workflows.runs == []

    def test_progress_is_shown_only_in_a_terminal(self, db, from_file, monkeypatch):
        monkeypatch.setattr(base, "PROGRESS_DELAY", 0)
        shown, piped = from_file(LINES, "--json", stderr=Terminal), from_file(LINES, "--json")

        assert "0/2" in shown.err
        assert "0/2" not in shown.out
        assert piped.err == ""
