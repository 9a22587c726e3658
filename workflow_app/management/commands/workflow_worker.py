import argparse
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from django.conf import settings
from django.core.management.base import CommandError, CommandParser, SystemCheckError
from django.db import Error, connections
from django.utils import autoreload

from ...checks import missing_library, small_pools
from ...client import sending
from ...client.definitions import declared
from ...conf import conf
from ...engine.worker.loop import DEFAULT_CONCURRENCY, Worker
from ...engine.worker.supervisor import VARIABLE, Channel, Supervisor
from ...execution.broker import Feature
from ...host import targets
from ...middleware import untraced
from ...models.engine import live_workers
from ...protocol.names import check_token
from ...protocol.settings import DEFAULT_QUEUE
from ...records.keeping import keeping
from ...signals import worker_started, worker_stopped
from ...views import deliver
from ..base import COUNT, WorkflowCommand, argument, positive, require_tables

logger = logging.getLogger("workflow_app")

LOOPBACK = "127.0.0.1"
# The options that a supervisor passes on to its workers
_PASSED_ON = ("concurrency", "queues", "max_memory", "metrics_port", "verbosity", "burst", "skip_checks")


class Command(WorkflowCommand):
    help = (
        "Deliver the embedded engine's messages, and send what is left in the outbox. "
        "One signal lets the steps in flight finish; a second exits."
    )
    # The checks import the URLconf, whose errors must not end the reloader, so ``_prepare`` runs them.
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add(
            "--concurrency",
            **COUNT,
            default=DEFAULT_CONCURRENCY,
            help="Steps at once, and as many outbound calls beside them (default: %(default)s).",
        )
        add(
            "--queues",
            type=argument(_queues),
            default=DEFAULT_QUEUE,
            metavar="A,B",
            help="The queues to serve, with commas between them (default: %(default)s).",
        )
        add(
            "--processes",
            type=argument(_processes),
            metavar="N",
            help="Supervise N workers, and replace any that dies, hangs or grows too large (default: 1, but "
            "0 with --burst or --reload). With 0, this process is the worker.",
        )
        add(
            "--max-memory",
            type=argument(positive),
            metavar="MB",
            help="Replace a worker once it has used so much memory.",
        )
        add("--burst", action="store_true", help="Exit when nothing is due, in flight or held back.")
        add(
            "--reload",
            action=argparse.BooleanOptionalAction,
            help="Restart when code changes (default: with DEBUG, in a terminal).",
        )
        add(
            "--probe",
            action="store_true",
            help="Only check: exit 0 if a worker on this host is alive, else 1.",
        )
        add(
            "--metrics-port",
            type=argument(_port),
            metavar="N",
            help="Serve /metrics, /healthz and /readyz on this port. With 0, a free one is chosen.",
        )
        add("--metrics-host", metavar="H", help=f"The address for them (default: {LOOPBACK}).")
        add("--skip-checks", action="store_true", help="Skip system checks.")

    @untraced()
    def handle(self, *args: Any, **options: Any) -> None:
        with _logging_to_terminal(options["verbosity"]):
            self._handle(options)

    def _handle(self, options: dict[str, Any]) -> None:
        if not (Feature.WORKERS.is_active or conf.API_TOKEN):
            self._send_outbox(options)
            return
        if options["probe"]:
            self._probe()
            return
        # The variable is removed, so that a command that a step runs is not mistaken for this worker
        variable = os.environ.pop(VARIABLE, None)
        if not variable and (count := self._count_processes(options)):
            self._supervise(count, options)
            return
        channel = Channel(variable, options["max_memory"]) if variable else None
        queues = _queues(options["queues"]).split(",")
        worker = Worker(
            deliver,
            options["concurrency"],
            queues=queues,
            worker_id=channel.worker_id if channel else "",
            counts=_wants_metrics(options),
        )
        if options["burst"]:
            worker.stop_when_idle()
        if channel:
            channel.attach(worker)
            self._run(worker, options, channel.working())
            return
        if _reloads(options):
            self._run_with_reloader(worker, options)
        else:
            with self._serving_metrics(worker, options):
                self._run(worker, options, nullcontext())

    def _send_outbox(self, options: dict[str, Any]) -> None:
        """QStash delivers to the web server, so a worker has only the outbox to send."""
        if options["probe"] or options["processes"] or options["max_memory"] or _wants_metrics(options):
            raise CommandError(
                "On QStash a worker only sends the outbox, so --metrics-port, --probe, --processes and "
                "--max-memory do not apply. Watch it with `workflow_runs --overdue`."
            )
        if not options["skip_checks"]:
            self.check()
        require_tables()
        stopped = threading.Event()
        with _on_first_signal(stopped.set, signal.SIGINT, signal.SIGTERM), _signalling():
            if options["burst"]:
                if not sending.send_left(also_early=True, should_stop=stopped.is_set):
                    raise CommandError("Some of the outbox could not be sent, and will be tried again.")
                return
            self._announce(f"Worker {os.getpid()} is running. On QStash it only sends the outbox.", options)
            with keeping():
                while not stopped.wait(sending.MIN_PAUSE):
                    try:
                        sending.send_left(should_stop=stopped.is_set)
                    except Error as error:
                        self.note(f"The database failed; trying again: {error}")
                        connections.close_all()

    def _probe(self) -> None:
        workers = live_workers().filter(host=socket.gethostname())
        if not workers:
            raise CommandError("No worker on this host has reached the database within a lease.")
        if not (workers := workers.exclude(queues="")):
            raise CommandError("Every worker on this host is shutting down, and takes no new step.")
        problems = [
            f"Worker {worker} needs a restart: {worker.problem}." for worker in workers if worker.problem
        ]
        if len(problems) == len(workers):
            raise CommandError(" ".join(problems))
        self.say(f"Alive: {', '.join(str(worker) for worker in workers if not worker.problem)}")
        for problem in problems:
            self.note(problem)

    def _count_processes(self, options: dict[str, Any]) -> int:
        if options["processes"] == 0 and options["max_memory"]:
            raise CommandError("--max-memory needs a supervisor. Leave out --processes 0.")
        if options["processes"] is not None or options["max_memory"]:
            return 1 if options["processes"] is None else int(options["processes"])
        # A program that calls the command may have settings that no new process would get.
        is_possible = os.name == "posix" and self._called_from_command_line  # type: ignore[attr-defined]
        return int(is_possible and Feature.WORKERS.is_active and not (options["burst"] or _reloads(options)))

    def _supervise(self, count: int, options: dict[str, Any]) -> None:
        if options["reload"]:
            raise CommandError("--reload works without --processes and --max-memory only.")
        if os.name != "posix":
            raise CommandError(
                "--processes and --max-memory need Linux or macOS. Start several workers instead."
            )
        is_asked_for = bool(options["processes"] or options["max_memory"])
        supervisor = Supervisor(
            *self._worker_command(options), count, burst=options["burst"], is_patient=is_asked_for
        )
        with (
            _on_first_signal(partial(self._drain, supervisor), signal.SIGINT, signal.SIGTERM),
            self._serving_metrics(supervisor, options),
        ):
            if not supervisor.run():
                raise CommandError("A worker could not run. Its error is above.")

    def _worker_command(self, options: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
        """A worker's arguments and environment: this process's if possible, as manage.py may do setup."""
        if self._called_from_command_line:  # type: ignore[attr-defined]
            return list(map(str, autoreload.get_child_arguments())), dict(os.environ)
        command = [sys.executable, "-m", "django", "workflow_worker"]
        for name in _PASSED_ON:
            if (value := options[name]) is not None and value is not False:
                command += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return command, {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}

    def _prepare(self, worker: Worker, options: dict[str, Any]) -> None:
        if not options["skip_checks"]:
            self.check()
            for warning in small_pools(options["concurrency"]):
                if not warning.is_silenced():
                    self.note(f"{warning.msg} {warning.hint}")
        worker.wait_for_database(require_tables)
        connections.close_all()

    def _work(self, worker: Worker, options: dict[str, Any]) -> None:
        serves = "" if options["queues"] == DEFAULT_QUEUE else f" It serves {options['queues']}."
        running = f"Worker {os.getpid()} is running, with up to {options['concurrency']} steps at once."
        self._announce(running + serves, options)
        logger.info("Queues: %s", options["queues"].replace(",", ", "))
        logger.info("Workflows found in apps and URLs: %s", ", ".join(targets.names()) or "none")
        logger.info("Schedules in the code: %s", ", ".join(sorted(declared())) or "none")
        with keeping(is_wanted=not options["burst"]):
            worker.run()

    def _drain(self, worker: Worker | Supervisor) -> None:
        worker.stop()
        self.stderr.write("Finishing the steps in flight. Signal again to exit at once.", str)

    def _run(self, worker: Worker, options: dict[str, Any], working: AbstractContextManager[None]) -> None:
        drain = partial(self._drain, worker)
        # The loop gets a thread of its own, so that signals are handled while it waits for the database.
        with _on_first_signal(drain, signal.SIGINT, signal.SIGTERM), ThreadPoolExecutor(1) as thread:
            self._prepare(worker, options)
            with _signalling(), working:
                loop = thread.submit(self._work, worker, options)
                while not loop.done():
                    wait([loop], timeout=0.2)
                loop.result()

    def _run_with_reloader(self, worker: Worker, options: dict[str, Any]) -> None:
        working = threading.Lock()

        def work() -> None:
            with working, self._serving_metrics(worker, options):
                self._prepare(worker, options)
                with _signalling():
                    self._work(worker, options)

        # Ctrl-C reaches the reloader's two processes, and the outer one would kill the inner.
        is_outer = os.environ.get(autoreload.DJANGO_AUTORELOAD_ENV) != "true"
        try:
            with _on_first_signal(lambda: None, signal.SIGINT) if is_outer else nullcontext():
                autoreload.run_with_reloader(work)
        finally:
            # Steps in flight finish on the old code. Cutting them off would cost each an attempt.
            if working.locked():
                self._drain(worker)
                working.acquire()

    @contextmanager
    def _serving_metrics(self, watched: Worker | Supervisor, options: dict[str, Any]) -> Iterator[None]:
        if not _wants_metrics(options):
            yield
            return
        if missing := missing_library("prometheus", "--metrics-port"):
            raise SystemCheckError(str(missing))
        from ...contrib.prometheus import Server  # here, since it needs the extra

        host, port = options["metrics_host"] or LOOPBACK, options["metrics_port"]
        try:
            server = Server(watched, host, port)
        except (OSError, TypeError) as error:  # the latter for a host name that cannot be encoded
            raise CommandError(
                f"Metrics cannot be served at {host}, port {port}: {error}. "
                "Choose another --metrics-port or --metrics-host."
            ) from None
        with server:
            port = server.server_address[1]
            self._announce(f"Metrics and probes are served at {host}, port {port}.", options)
            yield

    def _announce(self, text: str, options: dict[str, Any]) -> None:
        if options["verbosity"]:
            self.say(text)
            self.stdout.flush()  # a pipe would hold the line back until the worker exits


def _reloads(options: dict[str, Any]) -> bool:
    in_development = settings.DEBUG and sys.stdin is not None and sys.stdin.isatty()
    return not options["burst"] and bool(in_development if options["reload"] is None else options["reload"])


def _processes(text: str) -> int:
    return 0 if text == "0" else positive(text)


def _wants_metrics(options: dict[str, Any]) -> bool:
    if options["metrics_port"] is None and options["metrics_host"]:
        raise CommandError("--metrics-host needs --metrics-port.")
    return options["metrics_port"] is not None


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError(f"{text!r} is not a port, which is a whole number up to 65535.")
    return int(text)


def _queues(text: str) -> str:
    return ",".join(dict.fromkeys(check_token(name.strip(), "queue name") for name in text.split(",")))


@contextmanager
def _signalling() -> Iterator[None]:
    """A worker whose set-up has failed must not take steps, so that error is not caught."""
    worker_started.send(None)
    connections.close_all()
    try:
        yield
    finally:
        worker_stopped.send_robust(None)


@contextmanager
def _logging_to_terminal(verbosity: int) -> Iterator[None]:
    """Unless the project's LOGGING says where the app's lines go."""
    handler, level = logging.StreamHandler(), logger.level
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    if verbosity and not logger.hasHandlers():
        logger.addHandler(handler)
        logger.setLevel(level or (logging.INFO if verbosity == 1 else logging.DEBUG))
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def _on_first_signal(react: Callable[[], None], *numbers: int) -> Iterator[None]:
    """Any further signal ends the process at once."""

    def first(*_: object) -> None:
        for number in previous:
            signal.signal(number, lambda number, _: os._exit(128 + number))
        react()

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, first) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
