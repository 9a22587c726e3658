"""What steps really did, noted by the steps themselves: in a file a process, outside the database."""

import json
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Execution:
    pid: int
    run_id: str
    step: str
    # Greater for each later attempt at the step
    attempt: int | list[int]
    keys: list[str]
    # By the machine's monotonic clock, which its processes share
    start: float
    end: float | None = None
    # Of a limited step: when its worker claimed it, and how far that worker's clock was behind
    claimed: float = 0
    clock_error: float = 0


@contextmanager
def noted(folder, run_id, step, attempt, keys=(), **timing):
    """The step's side."""
    began = time.monotonic()
    with Path(folder, f"{os.getppid()}-{os.getpid()}.journal").open("ab", buffering=0) as file:

        def note(event, moment):
            file.write(json.dumps([event, run_id, step, attempt, keys, moment, timing]).encode() + b"\n")

        note("start", began)
        try:
            yield
        finally:
            note("end", time.monotonic())


class Journal:
    """Follows the file of one process."""

    def __init__(self, path):
        self.executions = []
        self.supervisor_pid, self.pid = map(int, path.stem.split("-"))
        self.is_closed = False
        self._path = path
        self._offset = 0
        self._open = {}

    def in_flight(self):
        """Read on, and return the executions that have not ended."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            *lines, _unfinished = file.read().split(b"\n")
        for line in lines:
            self._offset += len(line) + 1
            event, *identity, moment, timing = json.loads(line)
            if event == "start":
                self._open[repr(identity)] = execution = Execution(self.pid, *identity, moment, **timing)
                self.executions.append(execution)
            else:
                self._open.pop(repr(identity)).end = moment
        return list(self._open.values())

    def close(self, end=0):
        """The process is gone. Return the executions that it did not finish.

        Without ``end``, it crashed at its last note, however much later that is noticed.
        """
        cut_off = self.in_flight()
        for execution in cut_off:
            execution.end = max(end, *(each.start for each in cut_off))
        self._open.clear()
        self.is_closed = True
        return cut_off
