import re

import pytest
from playwright.sync_api import expect

from tests.support.processes import eventually

STATES = ["queued", "running", "sleeping", "waiting", "succeeded", "failed", "canceled"]


def open_run(page, served, query):
    """The oldest match, which is a sample whatever other tests have started."""
    page.goto(f"{served['Admin']}?{query}")
    page.locator("#result_list tbody th a").last.click()
    expect(page.locator("#run-state")).to_be_visible()


def reload_until(page, state):
    eventually(lambda: page.reload() and page.locator("#run-state").inner_text() == state)


def test_the_list_has_runs_in_every_state_and_finds_one_by_its_payload(page):
    for state in STATES:
        page.locator(f".wf-tallies .wf-{state}").click()
        page.wait_for_url(f"**/?state={state}")
        assert set(page.locator(".field-state_badge .wf-badge:first-child").all_inner_texts()) == {state}

    page.locator("#changelist-filter").get_by_role("link", name="Clear all filters").click()
    page.locator("#searchbar").fill("1000000")
    page.keyboard.press("Enter")

    expect(page.locator("#result_list tbody tr")).to_have_count(1)
    expect(page.locator("#result_list")).to_contain_text("There are not 1000000")


def test_a_run_unfolds_to_its_attempts_stacks_and_replay_command(page, served):
    open_run(page, served, "label=card-flaky")
    charge = page.locator("#step-2")
    expect(charge.locator("rect.wf-bar-failed")).to_have_count(2)
    expect(charge.get_by_text("Attempt 3")).to_be_hidden()

    charge.locator("summary").first.click()
    charge.locator(".wf-stack summary").first.click()
    charge.get_by_role("button", name="Copy").first.click()

    expect(charge.get_by_text("Attempt 3")).to_be_visible()
    expect(charge.locator("pre").first).to_be_visible()
    expect(charge.get_by_role("button", name="Copied")).to_be_visible()
    assert re.fullmatch(
        r"python manage.py replay_delivery \d+", page.evaluate("navigator.clipboard.readText()")
    )
    page.locator("#payload summary").click()
    expect(page.locator("#payload").get_by_text('"teapot"')).to_be_hidden()


def test_an_undone_run_shows_its_undos_and_is_restarted_after_a_confirmation(page, served):
    open_run(page, served, "label=card-broken")
    reload_until(page, "failed")
    expect(page.locator("#status")).to_contain_text("Its saga was undone")
    expect(page.locator(".wf-step summary.wf-step-line small").last).to_have_text("undo")
    page.locator("#step-4 summary").first.click()
    expect(page.get_by_text("an undo, since step 'charge' failed").last).to_be_visible()
    expect(page.get_by_role("link", name="Resume")).to_have_count(0)

    page.get_by_role("link", name="Restart").click()
    page.get_by_role("button", name="Restart").click()

    expect(page.locator(".messagelist")).to_contain_text("Restarted as wfr_")
    page.locator("#story").get_by_role("link", name="checkout").first.click()
    expect(page.locator("#story")).to_contain_text("Part 1 of 2")


def test_a_waiting_run_is_sent_its_event_and_finishes(page, served):
    open_run(page, served, "label=large-order&state=waiting")

    page.get_by_role("link", name="Send event").click()
    page.get_by_label("Data").fill('{"approved": true}')
    page.get_by_role("button", name="Send event").click()

    expect(page.locator(".messagelist")).to_contain_text("Sent the event")
    reload_until(page, "succeeded")
    expect(page.locator("#result")).to_contain_text('"shipped"')


@pytest.mark.parametrize("width", [360, 800, 1400])
def test_no_page_is_wider_than_the_window(page, served, width):
    page.set_viewport_size({"width": width, "height": 800})
    open_run(page, served, "label=card-broken")
    run_url = page.url

    for url in (
        served["Admin"],
        f"{served['Admin']}flow-control/",
        run_url,
        run_url.replace("change", "refresh"),
    ):
        page.goto(url)
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width, url


def test_the_list_shows_whole_ids_and_all_columns_on_a_laptop(page):
    page.set_viewport_size({"width": 1280, "height": 800})

    is_cut = "found => found.some(each => each.scrollWidth > each.clientWidth)"

    assert not page.locator(".results, .field-run, .field-run a").evaluate_all(is_cut)


@pytest.mark.parametrize("width", [390, 1280])
def test_long_names_are_whole_and_ticks_are_apart(page, served, width):
    page.set_viewport_size({"width": width, "height": 800})
    open_run(page, served, "label=card-broken")
    name = page.locator("#step-1 .wf-step-name > span").last
    name.evaluate("name => name.textContent = 'reconcile_the_ledger_'.repeat(8)")

    edges = page.locator(".wf-ticks span").evaluate_all(
        """ticks => ticks.filter(tick => getComputedStyle(tick).visibility == "visible").flatMap(tick => {
            tick.textContent = "23 h 59 min";
            const text = document.createRange();
            text.selectNodeContents(tick);
            return [text.getBoundingClientRect().left, text.getBoundingClientRect().right];
        })"""
    )

    assert len(edges) >= 6
    assert edges == sorted(edges)
    assert name.evaluate("name => name.scrollWidth <= name.clientWidth")


def test_a_large_order_is_reached_from_the_sidebar_and_decided_once(page):
    page.locator("#nav-sidebar").get_by_role("link", name="Orders").click()
    page.get_by_role("link", name="Review").first.click()
    stale = page.context.new_page()
    stale.goto(page.url)

    page.get_by_role("button", name="Approve").click()
    expect(page.locator(".messagelist")).to_contain_text("You approved this order.")
    stale.get_by_role("button", name="Reject").click()

    expect(stale.locator(".messagelist")).to_contain_text("your decision changed nothing")
