"""A throwaway MariaDB server on loopback.

Importing this module, or listing it in INSTALLED_APPS, makes PyMySQL the driver: it needs no compiler.
"""

import getpass
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pymysql

from .postgres import free_port
from .processes import Process

pymysql.install_as_MySQLdb()


def find_program(name):
    """Debian keeps the server off an ordinary user's PATH."""
    if program := shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"])):
        return program
    raise RuntimeError(f"MariaDB's server is not installed: {name} was not found.")


class MariaDB:
    def __enter__(self):
        self.port = free_port()
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="workflow-mariadb-")))
            options = ["--no-defaults", f"--datadir={folder / 'data'}", f"--user={getpass.getuser()}"]
            install = [
                find_program("mariadb-install-db"),
                *options,
                "--auth-root-authentication-method=normal",
            ]
            subprocess.run(install, check=True, stdout=subprocess.DEVNULL)
            address = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={folder / 'socket'}"]
            server = Process([find_program("mariadbd"), *options, *address], folder / "log")
            stack.callback(server.destroy)
            server.says("ready for connections")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def create_database(self, name):
        with pymysql.connect(host="127.0.0.1", port=self.port, user="root") as connection:
            connection.query(f"CREATE DATABASE {name} CHARACTER SET utf8mb4")
        return f"mysql://root@127.0.0.1:{self.port}/{name}"
