"""The demo's pages for long work, with a web server and a supervised worker."""

import os
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from project.shop.watched import ANSWER
from tests.support.postgres import free_port
from tests.support.processes import ROOT, Process


@pytest.fixture(scope="module")
def site(folder, environment):
    manage, address = [sys.executable, "manage.py"], f"127.0.0.1:{free_port()}"
    options = {"cwd": ROOT, "env": {**environment, "DJANGO_SUPERUSER_PASSWORD": "x", "PYTHONUNBUFFERED": "1"}}
    for command in (
        ["migrate", "-v", "0"],
        ["createsuperuser", "--noinput", "--username=a", "--email=a@example.com"],
    ):
        subprocess.run([*manage, *command], check=True, **options)
    server = Process([*manage, "runserver", address, "--noreload"], folder / "server", **options)
    worker = Process([*manage, "workflow_worker"], folder / "worker", **options)
    try:
        server.says("Quit the server")
        yield f"http://{address}", worker
    finally:
        server.destroy()
        worker.destroy()


@pytest.fixture
def start(site, chromium):
    def start(name):
        page.goto(f"{site[0]}/{name}/")
        page.fill("[name=username]", "a")
        page.fill("[name=password]", "x")
        page.click("[type=submit]")
        page.click("text=Start a new one")
        return page

    page = chromium.new_page()
    yield start
    page.close()


def test_an_answer_ends_up_right_after_a_reload_and_a_killed_worker(site, start):
    page = start("answer")
    expect(page.locator("#text")).to_contain_text("Warm the pot")
    page.reload()
    expect(page.locator("#text")).to_contain_text("each cup")

    os.kill(site[1].worker_pids(1)[-1], signal.SIGKILL)

    expect(page.locator("#state")).to_have_text("succeeded")
    assert "WorkerLost" in site[1].output
    assert page.text_content("#text") == f"{ANSWER} "


def test_a_backfills_bar_moves_and_it_can_be_paused_and_canceled(start):
    page = start("backfill")
    expect(page.locator("#count")).to_contain_text("00 of 20000")
    page.click("text=Pause")
    expect(page.locator("#state")).to_have_text("paused")
    expect(page.locator("#count")).to_contain_text("00 of 20000")
    before = page.text_content("#count")

    page.click("text=Go on")
    expect(page.locator("#count")).to_contain_text("00 of 20000")
    expect(page.locator("#count")).not_to_have_text(before)
    page.click("text=Cancel")

    expect(page.locator("#state")).to_have_text("canceled")
