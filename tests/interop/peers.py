"""The official SDKs, each in a process of its own that uses the site's engine as its QStash."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests

from ..support.over_http import CURRENT_KEY, NEXT_KEY, TOKEN

JAVASCRIPT = Path(__file__).parent / "javascript"
PYTHON = Path(__file__).parent / "python"
TIMEOUT = 30


class ClientError(Exception):
    """An SDK's client raised."""


class Peer:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def flow(self, name):
        return f"{self.url}/flows/{name}"

    def client(self, method, *args):
        """Call a method of the SDK's own client."""
        response = requests.post(f"{self.url}/client", json={"method": method, "args": args}, timeout=TIMEOUT)
        if not response.ok:
            raise ClientError(response.text)
        return response.json()

    @property
    def notes(self):
        return self._seen()["notes"]

    def requests(self, run_id=None):
        """How many requests have reached its workflows: for one run, or in all."""
        return sum(run_id in (None, each) for each in self._seen()["requests"])

    def _seen(self):
        return requests.get(f"{self.url}/seen", timeout=TIMEOUT).json()


@contextmanager
def started(command, site):
    # Nothing else of this environment, which may name a proxy or a real account
    environment = {
        "PATH": os.environ["PATH"],
        "QSTASH_URL": site.api_url,
        "QSTASH_TOKEN": TOKEN,
        "QSTASH_CURRENT_SIGNING_KEY": CURRENT_KEY,
        "QSTASH_NEXT_SIGNING_KEY": NEXT_KEY,
        "UPSTASH_DISABLE_TELEMETRY": "1",
    }
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            port = process.stdout.readline()
            assert port, f"{command[-1]} did not start"
            yield Peer(int(port))
        finally:
            process.kill()


def install_javascript():
    """Install what the lock file pins, and return the command that serves the workflows."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.fail("These tests need Node.js 20 or newer, with npm.", pytrace=False)
    npm = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
    _install(JAVASCRIPT / "package-lock.json", JAVASCRIPT / "node_modules", npm)
    return ["node", JAVASCRIPT / "server.mjs"]


def install_python():
    """Install what requirements.txt pins, and return the command that serves the workflows."""
    pins, environment = PYTHON / "requirements.txt", PYTHON / ".venv-sdk"
    python = environment / "bin" / "python"
    create = [sys.executable, "-m", "venv", "--clear", environment]
    _install(pins, environment, create, [python, "-m", "pip", "install", "--quiet", "-r", pins])
    return [python, PYTHON / "server.py"]


def _install(pins, folder, *commands):
    """Run the commands, unless ``folder`` was installed from these pins already."""
    stamp = folder / ".installed"
    if not stamp.exists() or stamp.read_bytes() != pins.read_bytes():
        for command in commands:
            subprocess.run(command, cwd=pins.parent, check=True)
        stamp.write_bytes(pins.read_bytes())
