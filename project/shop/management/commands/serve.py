import secrets
import signal
import threading
from contextlib import suppress
from typing import Any

from django.contrib.auth.models import User
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.management.base import CommandError, CommandParser
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application

from workflow_app.conf import EMBEDDED, conf
from workflow_app.engine.worker.loop import Worker
from workflow_app.management.base import WorkflowCommand, require_tables
from workflow_app.protocol.settings import DEFAULT_QUEUE
from workflow_app.views import deliver

from ... import samples

HOST = "127.0.0.1"
USERNAME = "demo"


class Command(WorkflowCommand):
    help = "Serve the admin on this machine, with a worker, sample runs in every state and a login."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--port", type=int, default=8000, help="0 takes any free one (default: 8000).")

    def handle(self, *args: Any, port: int, **options: Any) -> None:
        if conf.broker != EMBEDDED:
            raise CommandError(
                "QStash cannot reach this server. Unset QSTASH_TOKEN to use the embedded engine."
            )
        require_tables()
        try:
            server = ThreadedWSGIServer((HOST, port), WSGIRequestHandler)
        except (OSError, OverflowError) as error:
            raise CommandError(f"Port {port} cannot be used: {error}. Choose another with --port.") from None
        server.set_app(StaticFilesHandler(get_wsgi_application()))
        # SIGINT too: a script's background job starts with it ignored.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)

        password, worker = _new_login(), Worker(deliver, queues=[DEFAULT_QUEUE])
        loop = threading.Thread(target=worker.run, daemon=True)
        loop.start()
        with server, suppress(KeyboardInterrupt):
            samples.start()
            self.say(f"Admin:     http://{HOST}:{server.server_port}/admin/workflow_app/workflowrun/")
            self.say(f"Schedules: http://{HOST}:{server.server_port}/admin/workflow_app/workflowschedule/")
            self.say(f"Orders:    http://{HOST}:{server.server_port}/admin/shop/order/")
            self.say(f"Backfill:  http://{HOST}:{server.server_port}/backfill/")
            self.say(f"Answer:    http://{HOST}:{server.server_port}/answer/")
            self.say(f"Username:  {USERNAME}")
            self.say(f"Password:  {password}")
            self.say("Some sample runs fail on purpose, and are logged below. Ctrl-C stops the server.")
            self.stdout.flush()
            server.serve_forever()
        worker.stop()
        loop.join()
        samples.stop()


def _new_login() -> str:
    password = secrets.token_hex(6)
    user, _ = User.objects.get_or_create(username=USERNAME, defaults={"is_staff": True, "is_superuser": True})
    user.set_password(password)
    user.save()
    return password
