"""The tutorial and then each recipe, in one new project, from the wheel."""

import configparser
import html
import re
import shlex
import signal

import pytest
import requests
import yaml

from ..manual.pages import DOCS, RECIPES, TUTORIAL, blocks
from ..manual.walk import LOGIN, Reader
from ..support.postgres import free_port
from ..support.processes import PATIENCE, eventually

DEPLOYING = DOCS / "deploying.md"


@pytest.fixture(scope="module")
def reader(wheel, new_environment, tmp_path_factory):
    with Reader(tmp_path_factory.mktemp("project"), new_environment(), wheel) as reader:
        reader.follow(TUTORIAL)
        yield reader


@pytest.fixture
def browser():
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        yield session


def test_the_admin_shows_what_the_tutorial_says(reader, browser):
    [path] = re.findall(r"<http://127.0.0.1:8000(/.*?)>", TUTORIAL.read_text())
    url = f"http://{reader.address}{path}"
    login = browser.get(url, timeout=PATIENCE)
    browser.post(login.url, {**LOGIN, "csrfmiddlewaretoken": browser.cookies["csrftoken"]}, timeout=PATIENCE)

    def text(address):
        return html.unescape(re.sub(r"<[^>]*>", "", browser.get(address, timeout=PATIENCE).text))

    def pages():
        numbers = set(re.findall(rf'href="{path}(\d+)/', browser.get(url, timeout=PATIENCE).text))
        return [text(f"{url}{number}/") for number in numbers]

    eventually(lambda: any(re.search(r'"paid":\s*2', page) for page in pages()))
    assert any(all(word in page for word in ("renew-all", '"unpaid"', "take back")) for page in pages())


@pytest.mark.parametrize("page", [page for page in RECIPES if page != DEPLOYING], ids=lambda page: page.stem)
def test_a_recipe_works_word_for_word(reader, page):
    reader.follow(page)


@pytest.fixture(scope="module")
def deployed(reader):
    reader.follow(DEPLOYING)


def check_worker(reader, browser, command, probes):
    port = str(free_port())
    worker = reader.start(command.replace("9464", port).replace("0.0.0.0", "127.0.0.1"))
    worker.says("Metrics and probes are served")
    for path in probes:
        eventually(lambda path=path: browser.get(f"http://127.0.0.1:{port}{path}", timeout=PATIENCE).ok)
    worker.send_signal(signal.SIGTERM)
    assert worker.exit_status() == 0, worker.output


@pytest.mark.usefixtures("deployed")
def test_the_commands_of_the_systemd_units_work(reader, browser):
    def command(text):
        unit = configparser.ConfigParser()
        unit.read_string(text)
        return unit["Service"]["ExecStart"].replace("/srv/mysite/.venv/bin", str(reader.programs))

    [worker] = [text for language, text in blocks(DEPLOYING) if language == "ini"]
    check_worker(reader, browser, command(worker), ["/readyz", "/metrics"])


@pytest.mark.usefixtures("deployed")
def test_the_commands_and_probes_of_the_manifests_work(reader, browser):
    [text] = [text for language, text in blocks(DEPLOYING) if language == "yaml"]
    deployment = yaml.safe_load(text)
    [worker] = deployment["spec"]["template"]["spec"]["containers"]
    probes = [worker[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]

    assert all(f"--metrics-port={probe['port']}" in worker["args"] for probe in probes)
    command = shlex.join(worker["command"] + worker["args"])
    check_worker(reader, browser, command, [probe["path"] for probe in probes])
