"""QStash in two regions, configured by variables alone."""

import pytest
from django.core.exceptions import ImproperlyConfigured

from tests.support.qstash import BASE_URL, MockQStash, history, sign, standing_in, to_bytes
from workflow_app import Client
from workflow_app.checks import check_qstash, check_regions, check_settings
from workflow_app.conf import conf

US, EU = "US_EAST_1", "EU_CENTRAL_1"
NAMES = ("URL", "TOKEN", "CURRENT_SIGNING_KEY", "NEXT_SIGNING_KEY")


def key(region):
    return f"sig_{region}".ljust(40, "k")


def set_variables(monkeypatch, region, prefix):
    given = (f"https://{region[:2].lower()}.example", f"token-{region}", key(region), key(f"next_{region}"))
    for name, value in zip(NAMES, given, strict=True):
        monkeypatch.setenv(f"{prefix}QSTASH_{name}", value)
    return MockQStash(*given[:2])


@pytest.fixture(params=[f"{EU}_", ""], ids=["prefixed", "the old region without a prefix"])
def regions(request, db, settings, monkeypatch):
    settings.WORKFLOW = {"BASE_URL": BASE_URL}
    monkeypatch.setenv("QSTASH_REGION", US)
    us, eu = set_variables(monkeypatch, US, f"{US}_"), set_variables(monkeypatch, EU, request.param)
    with standing_in(us, eu):
        yield us, eu


def test_new_runs_start_in_the_named_region(regions):
    Client().trigger("checkout")

    assert [region.calls for region in regions] == [["POST batch"], []]
    assert (conf.broker, check_settings(), [*check_qstash()], check_regions()) == ("qstash", [], [], [])


@pytest.mark.parametrize(
    ("header", "signer", "status", "published"),
    [
        ("EU-CENTRAL-1", EU, 200, [0, 1]),
        ("eu-central-1", f"next_{EU}", 200, [0, 1]),
        ("US-EAST-1", US, 200, [1, 0]),
        (None, US, 200, [1, 0]),
        ("MARS-1", US, 200, [1, 0]),
        ("EU-CENTRAL-1", US, 401, [0, 0]),
        (None, EU, 401, [0, 0]),
    ],
)
def test_a_deliverys_region_picks_the_keys_and_keeps_the_run(
    regions, routes, header, signer, status, published
):
    routes.serve(lambda context: context.run("work", list), "flow")
    signature = sign(f"{BASE_URL}/flows/flow/", to_bytes(history()), key(signer))

    response = regions[0].deliver(headers={"upstash-region": header, "upstash-signature": signature})

    assert (response.status_code, [len(region.messages) for region in regions]) == (status, published)


def test_listings_page_through_every_region(regions):
    us, eu = regions
    for region, run_id, cursor in [(us, "a", "1"), (us, "b", ""), (eu, "c", "2"), (eu, "d", "")]:
        region.reply("GET", {"runs": [{"workflowRunId": run_id}], "cursor": cursor})

    assert [log.run_id for log in Client().logs()] == list("abcd")
    assert [each.query.get("cursor") for each in us.requests + eu.requests] == [None, ["1"], None, ["2"]]


@pytest.mark.parametrize(
    ("operation", "call"), [("resume", "POST workflows/dlq/resume"), ("discard", "DELETE workflows/dlq")]
)
def test_a_failed_run_is_dealt_with_in_its_own_region(regions, operation, call):
    us, eu = regions
    eu.reply("GET dlq", {"messages": [{"workflowRunId": "wfr_a", "dlqId": "1-0"}]})
    eu.reply("POST", {"workflowRuns": [{"workflowRunId": "wfr_b"}]})

    getattr(Client(), operation)("a")

    assert (eu.calls[-1], {request.method for request in us.requests}) == (f"{call}?dlqIds=1-0", {"GET"})


def test_events_and_cancels_reach_a_run_in_the_other_region(regions):
    us, eu = regions
    us.reply("GET workflows/runs/", status=404)
    eu.reply("GET workflows/runs/", history())
    eu.reply("DELETE", {"cancelled": 1})

    Client().notify("paid", run_id="a")
    Client().notify("all")

    assert [[call for call in region.calls if "notify" in call] for region in regions] == [
        ["POST notify/all"],
        ["POST notify/wfr_a/paid", "POST notify/all"],
    ]
    assert Client().cancel("a") == 1


def test_a_regions_url_has_a_default_and_variables_without_a_prefix_still_serve(monkeypatch):
    monkeypatch.setenv("QSTASH_REGION", "us-east-1")
    monkeypatch.setenv("QSTASH_TOKEN", "plain")
    assert (conf.QSTASH_URL, conf.QSTASH_TOKEN, conf.other_accounts) == (
        "https://qstash.upstash.io",
        "plain",
        {},
    )

    monkeypatch.setenv(f"{US}_QSTASH_TOKEN", "regional")
    assert (conf.QSTASH_URL, conf.QSTASH_TOKEN) == ("https://qstash-us-east-1.upstash.io", "regional")


def test_a_token_for_the_wrong_region_does_not_mean_the_engine(monkeypatch):
    monkeypatch.setenv("QSTASH_REGION", US)
    set_variables(monkeypatch, EU, f"{EU}_")

    with pytest.raises(ImproperlyConfigured, match="needs a token"):
        Client().waiters("paid")


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"QSTASH_REGION": "MARS_1"}, "Set MARS_1_QSTASH_TOKEN"),
        ({"QSTASH_REGION": US}, f"Set {US}_QSTASH_TOKEN"),
        ({f"{US}_QSTASH_TOKEN": "a"}, "Set QSTASH_REGION"),
        (
            {"QSTASH_REGION": US, f"{US}_QSTASH_TOKEN": "a", f"{EU}_QSTASH_TOKEN": "b"},
            f"Set {EU}_QSTASH_CURRENT",
        ),
    ],
)
def test_a_check_names_the_variable_that_is_wrong_or_missing(monkeypatch, variables, advice):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    [problem] = check_settings() or check_regions()

    assert advice in str(problem)
