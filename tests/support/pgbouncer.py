"""A throwaway PgBouncer on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from .postgres import free_port
from .processes import eventually

_CONFIGURATION = """
[databases]
* = host=127.0.0.1 port={server_port} user=postgres connect_query='{connect_query}'
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = {mode}
default_pool_size = {size}
server_round_robin = 1
"""


@contextmanager
def pgbouncer(server_port, *, mode, size, connect_query):
    """Gives its port."""
    port = free_port()
    # Debian keeps it off an ordinary user's PATH.
    program = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"
    # It refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    text = _CONFIGURATION.format(
        server_port=server_port, port=port, mode=mode, size=size, connect_query=connect_query
    )
    with tempfile.TemporaryDirectory(prefix="workflow-pgbouncer-") as folder:
        configuration = Path(folder, "pgbouncer.ini")
        configuration.write_text(text)
        if user:
            shutil.chown(folder, user)
        with subprocess.Popen([program, configuration], user=user) as process:
            try:
                eventually(lambda: process.poll() is not None or _accepts(port))
                assert process.poll() is None, "PgBouncer did not start."
                yield port
            finally:
                process.kill()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
