"""Runs a command as the shell would, but in this process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from django.core.management import execute_from_command_line
from django.db import connections


class Finished(NamedTuple):
    status: int
    out: str
    err: str


class Terminal(io.StringIO):
    def isatty(self):
        return True


def manage(*arguments, stderr=io.StringIO):
    status, out, err = 0, io.StringIO(), stderr()
    # A command closes the connections as it exits, which would end the test's transaction.
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        mock.patch.object(connections, "close_all", _close_others),
    ):
        try:
            execute_from_command_line(["manage.py", *map(str, arguments), "--no-color", "--skip-checks"])
        except SystemExit as exit:
            status = exit.code
    return Finished(status, out.getvalue(), err.getvalue())


def _close_others():
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()
