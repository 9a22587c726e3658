"""The admin under the theme django-unfold, which has templates and scripts of its own."""

import subprocess
import sys

from playwright.sync_api import expect

from tests.support.processes import ROOT

SETTINGS = "tests.browser.unfold_settings"


def test_all_runs_of_a_list_are_canceled_and_one_is_resumed(page, served, environment):
    code = (
        "from workflow_app import Client; "
        "Client().trigger_many('checkout', [{}] * 60, label='later', delay='1d')"
    )
    subprocess.run([sys.executable, "manage.py", "shell", "-c", code], cwd=ROOT, env=environment, check=True)
    page.goto(served["Admin"] + "?label=later")

    page.locator("#action-toggle").locator("visible=true").check()
    page.get_by_text("Select all 60 runs").click()
    page.locator("[name=action]").select_option("cancel")
    page.locator("[name=index]").click()
    page.get_by_role("button", name="Cancel runs").click()

    expect(page.locator("#tally")).to_contain_text("Finished. 60 canceled")
    page.get_by_role("link", name="Back to the runs").click()
    page.locator(".field-run a").first.click()
    page.get_by_role("link", name="Resume").click()
    expect(page.locator("#content h1")).to_have_text("Resume")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#story")).to_contain_text("Part 2 of 2")
