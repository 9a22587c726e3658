import os
import re
import shlex
import subprocess
import sys

import pytest
import responses
from django.core.management import get_commands, load_command_class

import workflow_app
from project.shop.models import Product

from .pages import CHANGELOG, PAGES, README, RECIPES, ROOT, TUTORIAL, blocks, prose, python_code


def examples(name):
    namespace = {"__name__": f"docs.{name}"}
    exec(python_code(ROOT / "docs" / f"{name}.md"), namespace)
    return namespace


@pytest.mark.slow
def test_every_example_runs_and_its_tests_pass(tmp_path):
    for page in set(PAGES) - {TUTORIAL, *RECIPES}:
        (tmp_path / f"test_{page.stem.replace('-', '_')}.py").write_text(python_code(page))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-c",
        ROOT / "setup.cfg",
        "-p",
        "no:cacheprovider",
        tmp_path,
    ]
    # Its own database: the one that this test run uses may be in use.
    environment = {name: value for name, value in os.environ.items() if name != "DATABASE_URL"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", [README, CHANGELOG, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", [README, CHANGELOG, *PAGES], ids=lambda page: page.name)
def test_the_apps_commands_take_the_arguments_that_are_shown(page):
    text = "\n".join(text for language, text in blocks(page) if language in ("console", "sh"))
    for name, arguments in re.findall(r"python manage\.py (\w+)([^|>\n]*)", text):
        if get_commands().get(name) == "workflow_app":
            parser = load_command_class("workflow_app", name).create_parser("", name)
            assert parser.parse_known_args(shlex.split(arguments, comments=True))[1] == []


def test_the_changelog_has_a_section_for_this_version():
    assert f"\n## {workflow_app.__version__}\n" in CHANGELOG.read_text()


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"](docs/{page.name}) |" not in README.read_text()] == []


class TestWritingWorkflows:
    @pytest.fixture
    def page(self, site):
        page = examples("workflows")
        for name in ("Welcome", "Purchase", "Approval", "Export", "Onboarding"):
            site.serve(page[name])
        return page

    def test_a_declined_purchase_is_compensated(self, site, page):
        Product.objects.create(name="kettle", price=1, stock=1)
        assert site.run("purchase", {"product": "kettle", "card": "declined"}).result == "Insufficient funds."
        assert site.run("purchase", {"product": "kettle"}).result == "paid"

    def test_an_approval_gets_its_event(self, site, page):
        run_id = site.start("approval")
        site.client.notify("approved", "yes", run_id=run_id)
        assert site.finish(run_id).result == "yes"

    def test_an_export_gets_its_callback(self, site, page, client, capsys):
        run_id = site.start("export")
        client.post(capsys.readouterr().out.split()[-1], "ready", content_type="text/plain")
        assert site.finish(run_id).result == "ready"

    @responses.activate
    def test_onboarding_calls_and_invokes(self, site, page):
        responses.post("https://crm.example/people", status=201)
        assert site.run("onboarding", {"name": "Zoë"}).result == {"crm": 201, "welcomed": True}


def test_the_step_settings_example_needs_no_extra_request(site):
    log = site.run(site.serve(examples("step-settings")["Order"]))
    assert (log.state, site.requests(log.run_id)) == ("succeeded", 1 + 2 + 2 * 2)
