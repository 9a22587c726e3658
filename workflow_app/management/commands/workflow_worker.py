import argparse
import os
import signal
import socket
import sys
import threading
from types import FrameType
from typing import Any

from django.conf import settings
from django.core.management.base import CommandError, CommandParser
from django.utils import autoreload

from ...conf import EMBEDDED, conf
from ...engine.leases import live_workers
from ...engine.worker import DEFAULT_CONCURRENCY, Worker
from ...views import deliver
from ..base import WorkflowCommand, argument, positive, require_tables


class Command(WorkflowCommand):
    help = (
        "Deliver the embedded engine's messages. One signal lets the steps in flight finish; a second exits."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add(
            "--concurrency",
            type=argument(positive),
            default=DEFAULT_CONCURRENCY,
            metavar="N",
            help="Steps at once, and as many outbound calls beside them (default: %(default)s).",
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

    def handle(self, *args: Any, **options: Any) -> None:
        if conf.broker != EMBEDDED and not conf.API_TOKEN:
            raise CommandError(
                "The broker is QStash, which delivers to your web server: no worker is needed."
            )
        require_tables()
        if options["probe"]:
            self._probe()
            return
        worker = Worker(deliver, options["concurrency"])
        if options["burst"]:
            worker.stop_when_idle()
        reloads = options["reload"]
        if reloads is None:
            reloads = settings.DEBUG and sys.stdin is not None and sys.stdin.isatty()
        # The loop gets a thread of its own, so that signals are handled while it waits for the database.
        loop = threading.Thread(target=self._work, args=(worker, options), daemon=True)
        self._crash: BaseException | None = None
        if reloads and not options["burst"]:
            self._run_with_reloader(worker, loop)
        else:
            self._run(worker, loop)
        if self._crash:
            raise self._crash

    def _probe(self) -> None:
        workers = live_workers().filter(host=socket.gethostname())
        if not workers:
            raise CommandError("No worker on this host has reached the database within a lease.")
        self.say(f"Alive: {', '.join(map(str, workers))}")

    def _work(self, worker: Worker, options: dict[str, Any]) -> None:
        if options["verbosity"]:
            self.say(f"Worker {os.getpid()} is running, with up to {options['concurrency']} steps at once.")
            self.stdout.flush()
        try:
            worker.run()
        except BaseException as error:
            self._crash = error

    def _run(self, worker: Worker, loop: threading.Thread) -> None:
        def drain(number: int, frame: FrameType | None) -> None:
            for each in previous:
                signal.signal(each, lambda number, _: os._exit(128 + number))
            worker.stop()
            self.stderr.write("Finishing the steps in flight. Signal again to exit at once.", str)

        is_main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
        for number in previous:
            signal.signal(number, drain)
        loop.start()
        while loop.is_alive():
            loop.join(0.2)
        for number, handler in previous.items():
            signal.signal(number, handler)

    def _run_with_reloader(self, worker: Worker, loop: threading.Thread) -> None:
        try:
            autoreload.run_with_reloader(loop.start)
        finally:
            # Steps in flight finish on the old code. Cutting them off would cost each an attempt.
            worker.stop()
            if loop.is_alive():
                loop.join()
