"""Today's code takes over the database and the exports that each release left."""

from functools import cache
from uuid import uuid4

import pytest
from django.conf import settings

from .project.workflows import LARGE
from .running import RELEASES, run_script

pytestmark = pytest.mark.slow

ENDED = ("succeeded", "failed", "canceled")
DECLINED = "NonRetryableError: The card was declined."
SHIPPED = [201, [{"to": "Köln"}, "key"]]
# For each run that succeeds: what its workflow's middle part gives, and the functions left to call
ENDINGS = {
    "queued": (["seven", ["a", "b"], 1], ["first", "last"]),
    "delayed": ([None, [], 3], ["first", "last"]),
    "running": ("limited done", ["limited", "last"]),
    "held-by-slots": ("limited done", ["limited", "last"]),
    "held-by-rate": ("rated done", ["rated", "last"]),
    "retrying": ("flaky done", ["flaky", "last"]),
    "retuned": ("flaky done", ["flaky", "last"]),
    "sleeping": (["2026-01-05", "1.50", "чай 🫖\0", "caught", "KeyError", "'card'", True], ["last"]),
    "waiting": (["broadcast", False], ["last"]),
    "timing-out": ([None, True], ["last"]),
    "unconsumed": (["kept", False], ["last"]),
    "unborn": (["kept", False], ["first", "last"]),
    "webhook": (["POST", "paid"], ["last"]),
    "group": (["quick done", "flaky done", "for one run"], ["flaky", "last"]),
    "call-retrying": (SHIPPED, ["last"]),
    "call-in-flight": (SHIPPED, ["last"]),
    "child": (["for the child", False], ["last"]),
    "parent": (["first done", ["for the child", False], "last done"], ["last"]),
    "crashed": ("charge done", ["last"]),
    "succeeded": ([None, ["done"], 3], []),
    "rate-spent": ("rated done", []),
}
# For each run that does not succeed: how its error begins, or None if it is canceled; and the functions left
OTHER_ENDINGS = {"canceled": (None, []), "refused": (DECLINED, [])}

# The runs that release 0.2.0 was the first to store
PLAIN = [None, [], 3]
CARRIED = [f"{LARGE}result", f"{LARGE}event", "seven"]
UNDONE = f"StepFailed: Step 'refuse' failed with {DECLINED}"
ENDINGS_SINCE_0_2 = {
    "configured": (["seven", ["a", "b"], "de", 5, "7000", "own", 4], ["last"]),
    "unique": (PLAIN, []),
    "keyed": (["first click", "click-2 again"], ["last"]),
    "saga": ("booked", ["last"]),
    "racing": (["event", 0, "late"], ["last"]),
    "race-to-time-out": (["deadline", 1, None], ["last"]),
    "raced": (["event", 0, "early"], ["last"]),
    "map": (["quick-item", "failed", "item-3", "item-4", "item-5"], ["last"]),
    "resumed-twice": ("to the first id", ["last"]),
    "large": (CARRIED, ["last"]),
    "encrypted": ENDINGS["sleeping"],
    "encrypted-large": (CARRIED, ["last"]),
    "paused-key": (PLAIN, ["first", "last"]),
    "paused-queue": (PLAIN, ["first", "last"]),
    "paused-workflow": (None, ["first", "last"]),
}
OTHER_ENDINGS_SINCE_0_2 = {
    "doomed": ("KeyError: 'card'", ["broken", "broken"]),
    "unreported": (DECLINED, []),
    "overdue": ("RunTimeout", []),
    "saga-to-fail": (UNDONE, ["undo hotel", "undo flight"]),
    "saga-to-cancel": (None, ["undo hotel", "undo flight"]),
    "half-undone": (UNDONE, ["undo flight"]),
    "half-canceled": (None, ["undo flight"]),
    "undone": (UNDONE, []),
    "racing-child": (None, []),
    "race-to-time-out-child": (None, []),
    "raced-child": (None, []),
    "encrypted-refused": (DECLINED, []),
}
DOWN, BOUNCED = "builtins.ConnectionError", "tests.released.project.tasks.Bounced"
LOST, CANCELED = "workflow_app.exceptions.WorkflowError", "workflow_app.exceptions.RunCanceled"
# For each task: its status and its attempts as stored, the same at its end, and its errors at its end
TASKS = {
    "task-delayed": ("READY", 0, "SUCCESSFUL", 1, []),
    "task-canceled": ("FAILED", 0, "FAILED", 0, [CANCELED]),
    "task-succeeded": ("SUCCESSFUL", 1, "SUCCESSFUL", 1, []),
    "task-recovered": ("SUCCESSFUL", 2, "SUCCESSFUL", 2, [DOWN]),
    "task-retrying": ("READY", 2, "SUCCESSFUL", 4, [DOWN, BOUNCED, BOUNCED]),
    "task-failed": ("FAILED", 2, "FAILED", 2, [DOWN, BOUNCED]),
    "task-to-resume": ("FAILED", 2, "SUCCESSFUL", 3, [DOWN, BOUNCED]),
    "task-resumed": ("SUCCESSFUL", 2, "SUCCESSFUL", 2, [DOWN]),
    "task-encrypted": ("READY", 2, "SUCCESSFUL", 3, [DOWN, BOUNCED]),
    "task-running": ("RUNNING", 1, "SUCCESSFUL", 2, [LOST]),
    "task-lost": ("RUNNING", 1, "FAILED", 1, [LOST]),
}
since_0_2 = pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name, indirect=True)


@pytest.fixture(scope="module")
def empty_database():
    """Makes databases on the suite's PostgreSQL server, if it has one."""
    suite = settings.DATABASES["default"]
    if not suite["ENGINE"].endswith("postgresql"):
        yield lambda: None
        return
    import psycopg

    address = {key.lower(): suite[key] for key in ("HOST", "PORT", "USER", "PASSWORD") if suite[key]}
    names = []
    with psycopg.connect(dbname="postgres", autocommit=True, **address) as server:

        def make():
            names.append(f"test_released_{uuid4().hex}")
            server.execute(f"CREATE DATABASE {names[-1]}")
            return {**suite, "NAME": names[-1]}

        yield make
        for name in names:
            server.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def upgrade(empty_database):
    return cache(lambda release: run_script("upgrade", release, empty_database()))


@pytest.fixture
def seen(release, upgrade):
    return upgrade(release)


@pytest.fixture
def is_first(release):
    return release.name == "0.1.0"


def states(runs):
    return {name: run["state"] for name, run in runs.items()}


def called(seen, name):
    return [step for payload, step, _ in seen["executed"] if payload == name]


def test_the_migration_leaves_each_run_as_it_stood(seen, is_first):
    assert states(seen["before"]) == seen["saved"]["states"]
    backlogs = {key: backlog for key, backlog in seen["keys_before"].items() if backlog}
    assert backlogs == {"hourly": 1, "slots": 1} | ({} if is_first else {"stopped": 1})


def test_each_run_ends_with_its_result_and_repeats_no_finished_step(seen, is_first):
    expected = ENDINGS if is_first else ENDINGS | ENDINGS_SINCE_0_2
    assert {name: (*seen["endings"][name], called(seen, name)) for name in expected} == {
        name: ("succeeded", ["first done", middle, "last done"], left)
        for name, (middle, left) in expected.items()
    }
    assert set(seen["keys_after"].values()) == {0}
    assert set(states(seen["after"]).values()) == set(ENDED)


def test_the_other_runs_fail_or_are_canceled_after_their_undos(seen, is_first):
    for name, (error, left) in (OTHER_ENDINGS | ({} if is_first else OTHER_ENDINGS_SINCE_0_2)).items():
        state, message = seen["endings"][name]
        assert (name, state, called(seen, name)) == (name, "failed" if error else "canceled", left)
        assert message.startswith(error) if error else message is None


def test_runs_that_had_ended_stay_so(seen):
    ended = {name: state for name, state in seen["saved"]["states"].items() if state in ENDED}
    assert ended.items() <= states(seen["after"]).items()
    assert seen["after"]["receipt"]["error"] == "ConnectionError: The provider is down."


def test_a_failure_callback_is_called_once_with_the_headers_of_its_run(seen, is_first):
    expected = [
        ["doomed", "broken", "seven"],
        ["half-undone", None],
        ["overdue", None],
        ["saga-to-fail", None],
        ["unreported", "refuse", "The card was declined."],
    ]
    assert sorted(seen["failures"]) == ([] if is_first else expected)


def test_sleeps_waits_queues_and_pauses_still_hold_their_runs(seen, is_first):
    held = {"sleeping", "timing-out"}
    if not is_first:
        held |= {"encrypted", "race-to-time-out", "race-to-time-out-child"}
        held |= {"configured", "paused-key", "paused-queue", "paused-workflow"}
    assert {run_id.removeprefix("wfr_") for run_id in seen["live_after_four_hours"]} == held


@since_0_2
def test_pauses_and_overridden_limits_are_still_listed(seen):
    assert seen["paused"] == {
        "keys": {"stopped": 2},
        "queues": ["stopped"],
        "workflows": ["shelved"],
        "schedules": {"daily": [False, "wfr_daily-20260105T100000Z"], "paused": [True, None]},
    }


@since_0_2
def test_a_schedule_goes_on_with_its_next_tick(seen):
    assert {name: ending for name, ending in seen["endings"].items() if "-2026" in name} == {
        "daily-20260105T090000Z": ["succeeded", ["daily", "2026-01-05T10:00:00+01:00", ["ticked"]]],
        "daily-20260105T100000Z": ["succeeded", ["daily", "2026-01-05T11:00:00+01:00", ["ticked"]]],
    }


@since_0_2
def test_an_events_idempotency_key_and_a_unique_id_are_still_taken(seen):
    assert seen["clicks"] == ["duplicate", "woke"]
    assert seen["unique_created"] is False


@since_0_2
def test_a_debounced_run_takes_the_payload_of_a_later_trigger(seen):
    run_id = seen["saved"]["ids"]["debounced"]
    assert seen["debounced_as"] == run_id
    assert seen["after"][run_id.removeprefix("wfr_")]["result"][1] == [None, ["first"], 3]
    assert (called(seen, "replaced"), called(seen, "debounced")) == ([], ["first", "last"])


@since_0_2
def test_a_map_starts_only_the_children_that_are_left(seen):
    assert seen["map_progress"] == {"done": 2, "total": 5}
    assert [name for name, step, _ in seen["executed"] if step == "begin"] == ["item-5"]


@since_0_2
def test_a_later_generation_goes_on_with_its_payload_and_headers(seen):
    assert seen["endings"]["generation"] == ["succeeded", [["one", "two", "three"], "seven"]]


@since_0_2
def test_a_run_whose_saga_was_undone_cannot_be_resumed(seen):
    assert "its saga was undone" in seen["resuming_undone"]


@since_0_2
@pytest.mark.parametrize("name", TASKS)
def test_a_tasks_result_is_what_the_release_gave(seen, name):
    result = seen["tasks_before"][name]
    assert (result["status"], result["attempts"]) == TASKS[name][:2]
    assert result == seen["saved"]["tasks"][name]


@since_0_2
@pytest.mark.parametrize("name", TASKS)
def test_a_task_adds_its_new_attempts_to_the_stored_ones(seen, name):
    stored, result = seen["saved"]["tasks"][name], seen["tasks_after"][name]
    _, earlier, status, attempts, errors = TASKS[name]
    assert (result["status"], result["attempts"]) == (status, attempts)
    assert called(seen, name) == [f"attempt {number + 1}" for number in range(earlier, attempts)]
    assert result["return_value"] == ({"sent": name, "attempt": attempts} if status == "SUCCESSFUL" else None)

    assert [path for path, _ in result["errors"]] == errors
    for number, (path, traceback) in enumerate(result["errors"], 1):
        if path in (DOWN, BOUNCED):
            assert traceback.startswith("Traceback (most recent call last):")
            assert traceback.endswith(f": Attempt {number} at {name} failed.\n")
    for field in ("errors", "worker_ids"):
        assert result[field][: len(stored[field])] == stored[field]
    for field in ("id", "call", "using", "enqueued_at"):
        assert result[field] == stored[field]

    if earlier:
        assert result["started_at"] == stored["started_at"]
    if attempts > earlier:
        assert result["enqueued_at"] + 1800 < result["last_attempted_at"] <= result["finished_at"]
    elif stored["finished_at"]:
        assert result == stored


def test_a_resumed_run_takes_the_result_of_an_atomic_step_from_its_receipt(seen):
    assert seen["after"][seen["resumed_as"]]["result"] == ["first done", "charge done", "last done"]
    assert called(seen, "receipt") == ["last"]


def test_a_step_that_is_tried_again_keeps_its_idempotency_key(seen, is_first):
    before = {(name, step): key for name, step, key in seen["saved"]["executed"]}
    again = {(name, step): key for name, step, key in seen["executed"] if (name, step) in before}
    undoing = set() if is_first else {"half-undone", "half-canceled"}
    assert {name for name, _ in again} == {"running", "retrying", "retuned", "group", *undoing}
    assert again.items() <= before.items()


def test_the_records_follow_the_runs_and_can_be_pruned(seen):
    assert seen["records"] == {f"wfr_{name}": state for name, state in states(seen["after"]).items()}
    assert seen["after_pruning"] == {}


@pytest.mark.parametrize("when", ["before", "after"])
def test_each_admin_page_opens(seen, when):
    pages = seen[f"pages_{when}"]
    assert {name: status for name, (status, _) in pages.items() if status != 200} == {}
    assert {"flow-control", "history", "resume", "restart", "refresh"} <= pages.keys()
    assert when == "after" or {"cancel", "notify"} <= pages.keys()
    for name in seen[when]:
        assert f"wfr_{name}" in pages["list"][1] + pages["rest of the list"][1]
        assert f"wfr_{name}" in pages[f"wfr_{name}"][1]
    assert "The card was declined." in pages["wfr_refused"][1]
    assert pages["value 1"][1] == '"first done"'


def test_records_and_exports_replay(seen):
    for kind in ("replays", "replays_after", "export_replays", "new_export_replays"):
        assert {name: text for name, text in seen[kind].items() if "without divergence" not in text} == {}
    assert "Replayed       'first', 'values', 'caught'" in seen["new_export_replays"]["sleeping"]
    assert "the run's end, with the result" in seen["export_replays"]["succeeded"]
    assert "Replayed       'first', 'values', 'caught'" in seen["export_replays"]["sleeping"]
    live = [state for state in seen["saved"]["states"].values() if state not in ENDED]
    assert f"{len(live)} runs checked. None would break." in seen["check"]
    assert f"{len(seen['export_replays'])} runs checked. None would break." in seen["export_check"]
