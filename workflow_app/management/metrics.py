"""The worker's ``--metrics-port`` and ``--metrics-host``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from django.core.management.base import CommandError, CommandParser, SystemCheckError

from ..checks import missing_library
from .base import WorkflowCommand, argument

if TYPE_CHECKING:
    from ..contrib.prometheus import Watched

LOOPBACK = "127.0.0.1"


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument(
        "--metrics-port",
        type=argument(_port),
        metavar="N",
        help="Serve /metrics, /healthz and /readyz on this port. With 0, a free one is chosen.",
    )
    parser.add_argument("--metrics-host", metavar="H", help=f"The address for them (default: {LOOPBACK}).")


def are_wanted(options: dict[str, Any]) -> bool:
    if options["metrics_port"] is None and options["metrics_host"]:
        raise CommandError("--metrics-host needs --metrics-port.")
    return options["metrics_port"] is not None


@contextmanager
def serving(watched: "Watched", options: dict[str, Any], command: WorkflowCommand) -> Iterator[None]:
    if not are_wanted(options):
        yield
        return
    if missing := missing_library("prometheus", "--metrics-port"):
        raise SystemCheckError(str(missing))
    from ..contrib.prometheus import Server

    host, port = options["metrics_host"] or LOOPBACK, options["metrics_port"]
    try:
        server = Server(watched, host, port)
    except (OSError, TypeError) as error:  # the latter for a host name that cannot be encoded
        raise CommandError(
            f"Metrics cannot be served at {host}, port {port}: {error}. "
            "Choose another --metrics-port or --metrics-host."
        ) from None
    with server:
        if options["verbosity"]:
            command.say(f"Metrics and probes are served at {host}, port {server.server_address[1]}.")
            command.stdout.flush()
        yield


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError(f"{text!r} is not a port, which is a whole number up to 65535.")
    return int(text)
