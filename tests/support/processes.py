"""Real processes of a small project, which this process can trigger and watch."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import dj_database_url
from django.db import connections
from django.db.utils import ConnectionHandler
from django.test import override_settings

ROOT = Path(__file__).resolve().parents[2]
# Seconds. Only a test that fails waits this long.
PATIENCE = 60


def eventually(condition, timeout=PATIENCE):
    """Wait until the condition gives a true value, and return it."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while not (value := condition()):
        assert time.monotonic() < deadline, f"It has not happened within {timeout} s."
        # Most conditions are queries, which would take the CPU from the processes that are awaited.
        time.sleep(pause := min(2 * pause, 0.05))
    return value


def is_gone(pid):
    """A zombie counts: an orphan stays one where nothing reaps it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def database_settings(url):
    """As the manual recommends them."""
    database = dj_database_url.parse(url)
    if url.startswith("sqlite"):
        options = {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL", "timeout": 60}
        database["OPTIONS"] = options
    return database


@contextmanager
def default_database(database):
    """Make it this thread's default database."""
    previous = connections["default"]
    connections["default"] = ConnectionHandler({"default": dict(database)})["default"]
    try:
        yield
    finally:
        connections["default"].close()
        connections["default"] = previous


class Process(subprocess.Popen):
    """It has a process group of its own, as a command in a terminal has."""

    def __init__(self, command, log, **options):
        self._log = log
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            super().__init__(command, start_new_session=True, **streams, **options)

    @property
    def output(self):
        return self._log.read_text()

    def lines(self, containing):
        return [line for line in self.output.splitlines() if containing in line]

    def says(self, text, times=1):
        with suppress(AssertionError):  # The one below shows the output.
            eventually(lambda: self.poll() is not None or len(self.lines(text)) >= times)
        assert len(self.lines(text)) >= times, self.output

    def exit_status(self):
        return self.wait(PATIENCE)

    def freeze(self):
        self.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self.send_signal(signal.SIGCONT)

    def press_ctrl_c(self):
        os.killpg(self.pid, signal.SIGINT)

    def worker_pids(self, count):
        """Wait until a supervisor has started so many workers."""
        self.says("is running", count)
        return [int(pid) for pid in re.findall(r"Worker (\d+) is running", self.output)]

    def destroy(self):
        if self.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self.wait()


class Deployment:
    """Settings in a folder, and the processes that were started with them. Leaving it ends them."""

    def __init__(self, database, urlconf="tests.workers.project.urls", **settings):
        self.processes = []
        # Code that each process executes with its settings
        self.startup_code = ""
        # A program that starts each process
        self.prefix = []
        self.settings = {
            "SECRET_KEY": "only-for-tests",
            "INSTALLED_APPS": ["workflow_app", "tests.workers.project"],
            "ROOT_URLCONF": urlconf,
            "DATABASES": {"default": database},
            "WORKFLOW": {},
            **settings,
        }

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(tempfile.mkdtemp(prefix="workflow-deployment-"))
            stack.callback(shutil.rmtree, self.folder)
            stack.enter_context(default_database(self.settings["DATABASES"]["default"]))
            stack.enter_context(override_settings(ROOT_URLCONF=self.settings["ROOT_URLCONF"], WORKFLOW={}))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        with self._stack:
            for process in self.processes:
                process.destroy()

    def configure(self, **values):
        """Change ``WORKFLOW`` for the processes that start from now on."""
        self.settings["WORKFLOW"] = {**self.settings["WORKFLOW"], **values}

    def start(self, *arguments):
        """Start a management command."""
        name = f"settings_{len(self.processes)}"
        lines = [f"{key} = {value!r}\n" for key, value in self.settings.items()]
        (self.folder / f"{name}.py").write_text("".join(lines) + self.startup_code)
        environment = {
            **{key: value for key, value in os.environ.items() if not key.startswith(("QSTASH", "UPSTASH"))},
            "DJANGO_SETTINGS_MODULE": name,
            "PYTHONPATH": os.pathsep.join([str(self.folder), str(ROOT)]),
            "PYTHONUNBUFFERED": "1",
        }
        command = [*self.prefix, sys.executable, "-m", "django", *map(str, arguments)]
        process = Process(command, self.folder / f"{name}.log", env=environment, cwd=self.folder)
        self.processes.append(process)
        return process

    def manage(self, *arguments, status=0):
        """Run a management command, and return its output."""
        process = self.start(*arguments)
        assert process.exit_status() == status, process.output
        return process.output

    def migrate(self, *arguments):
        self.manage("migrate", "--run-syncdb", *arguments)

    def workers(self, count, *arguments):
        """Single processes, unless the arguments ask for a supervisor."""
        if not {"--processes", "--max-memory"} & set(arguments):
            arguments = (*arguments, "--processes", 0)
        workers = [self.start("workflow_worker", *arguments) for _ in range(count)]
        for worker in workers:
            worker.says("is running")
        return workers

    def worker(self, *arguments):
        return self.workers(1, *arguments)[0]
