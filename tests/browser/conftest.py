"""The demo as ``make serve`` runs it, in headless Chromium."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import ROOT, Process

BROWSERS = ("chromium", "chromium-browser", "google-chrome")

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("serve")


@pytest.fixture(scope="module")
def environment(folder, request):
    return {
        **os.environ,
        "DATABASE_URL": f"sqlite:///{folder}/db.sqlite3",
        "DJANGO_SETTINGS_MODULE": getattr(request.module, "SETTINGS", "project.settings"),
    }


@pytest.fixture(scope="module")
def served(folder, environment):
    """What the command prints, by its label. Each module has its own samples to use up."""
    manage = [sys.executable, "manage.py"]
    subprocess.run([*manage, "migrate", "--verbosity", "0"], cwd=ROOT, env=environment, check=True)
    # With SIGINT ignored, as in a script's background job
    serve = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *manage, "serve", "--port", "0"]
    process = Process(serve, folder / "log", cwd=ROOT, env=environment)
    try:
        process.says("Step 'charge' failed with ProviderUnavailable")  # the last of the samples to fail
        yield dict(re.findall(r"^(Admin|Username|Password): +(\S+)", process.output, re.MULTILINE))
        process.press_ctrl_c()
        assert process.exit_status() == 0, process.output
        # Only the attempts that fail on purpose have a stack.
        stacks = re.findall(r"^(.*)\nTraceback", process.output, re.MULTILINE)
        assert [line for line in stacks if not re.search(r" wfr_\w+: .* failed, attempt", line)] == []
    finally:
        process.destroy()


@pytest.fixture(scope="module")
def chromium():
    # Without one on PATH, Playwright takes its own: `playwright install chromium`.
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@pytest.fixture
def page(served, chromium):
    """The run list, logged in. A script's error, or a missing or outside asset, fails the test."""
    faults = []
    context = chromium.new_context(permissions=["clipboard-read", "clipboard-write"])
    page = context.new_page()
    origin = served["Admin"].partition("/admin/")[0]
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
    page.on(
        "response", lambda reply: reply.status < 400 or "favicon" in reply.url or faults.append(reply.url)
    )
    page.goto(served["Admin"])
    page.get_by_label("Username").fill(served["Username"])
    page.get_by_label("Password").fill(served["Password"])
    page.get_by_label("Password").press("Enter")
    expect(page.locator("#result_list")).to_be_visible()
    yield page
    context.close()
    assert faults == []
