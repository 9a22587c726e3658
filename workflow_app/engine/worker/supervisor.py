"""Keeps a number of worker processes running. Python cannot stop a thread, but it can replace a process."""

import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from queue import Empty, SimpleQueue

from django.db import Error, connections

from ...conf import conf
from ...host import clock
from ...host.database import connection
from ...protocol.values import printable
from ..queue import leases
from .loop import Worker
from .silence import own_connection
from .vitals import Counters, Vitals

logger = logging.getLogger("workflow_app")

# The environment variable that gives a worker its channel's descriptor and its id
VARIABLE = "WORKFLOW_APP_SUPERVISOR"
# Seconds between two statuses
BEAT = 0.1

_PR_SET_PDEATHSIG = 1


# Seconds before a worker is started in place of one that could not start
MIN_BACKOFF, MAX_BACKOFF = 0.5, 30.0


# A worker's end of the channel to its supervisor.
#
# An order or a status is one byte. Between the statuses, a worker may send its counts as lines of text.


class Status(IntEnum):
    STARTING = 1
    WORKING = 2
    # It finishes its steps, and is to be replaced.
    RETIRING = 3
    DONE = 4
    FAILED = 5


class Order(IntEnum):
    # Not a signal, which would count as the second if the whole process group had the first
    DRAIN = 1
    TAKE_OVER = 2


class Channel:
    def __init__(self, variable: str, max_memory: int | None) -> None:
        descriptor, self.worker_id = variable.split()
        self._socket = socket.socket(fileno=int(descriptor))
        self._socket.set_inheritable(False)
        self._socket.settimeout(BEAT)
        self._max_memory = max_memory
        self._status = Status.STARTING
        self._counting: Worker | None = None
        self._unsent = b""
        self._sending = threading.Lock()

    def attach(self, worker: Worker) -> None:
        self._counting = worker if worker.is_counting else None
        if sys.platform == "linux":
            # The thread below cannot end the process while a step holds the GIL.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        threading.Thread(target=self._serve, args=(worker,), name="workflow-channel", daemon=True).start()

    @contextmanager
    def working(self) -> Iterator[None]:
        self._enter(Status.WORKING)
        try:
            yield
        except BaseException:
            self._enter(Status.FAILED)
            raise
        self._enter(Status.DONE)

    def _enter(self, status: Status) -> None:
        self._status = max(self._status, status)
        with self._sending, suppress(OSError):
            self._socket.send(bytes([status]))
            if worker := self._counting:
                self._unsent += worker.counters.hand_over(worker.vitals())
            while self._unsent:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]

    def _serve(self, worker: Worker) -> None:
        while True:
            orders = self._receive()
            if Order.DRAIN in orders:
                worker.stop()
            if Order.TAKE_OVER in orders:
                worker.take_over()
            if self._status is Status.WORKING and (reason := self._reason_to_retire(worker)):
                logger.warning(
                    "Worker %d %s. It is replaced, and finishes its other steps.", os.getpid(), reason
                )
                self._enter(Status.RETIRING)
                worker.stop()
            if self._status < Status.DONE:
                self._enter(self._status)

    def _receive(self) -> bytes:
        try:
            if orders := self._socket.recv(4096):
                return orders
        except TimeoutError:
            return b""
        except OSError:
            pass
        os._exit(1)  # the supervisor is gone

    def _reason_to_retire(self, worker: Worker) -> str | None:
        if worker.pool.hung:
            return "has given up on a step that hangs"
        # Only once it has done some work, or too low a limit would keep all work from being done.
        if self._max_memory and worker.pool.has_started and (used := _peak_megabytes()) > self._max_memory:
            return f"has used {used:.0f} MB, which is above --max-memory"
        return None


def _peak_megabytes() -> float:
    import resource  # Windows lacks it

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


_STATUSES = bytes(Status)


class Child:
    """A worker process, as its supervisor sees it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.worker_id = leases.new_worker_id()
        self.statuses: set[int] = set()
        self._vitals, self._unread = Vitals(), b""
        # Seconds, counted in looks, so that a supervisor that was itself held up blames nobody
        self.silence = 0.0
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        with theirs:
            self.process = subprocess.Popen(
                command,
                env={**environment, VARIABLE: f"{theirs.fileno()} {self.worker_id}"},
                pass_fds=[theirs.fileno()],
            )

    def look(self, counters: Counters) -> int | None:
        """Take in what it has said, and return its exit status if it has ended."""
        status = self.process.poll()
        self.silence += BEAT
        with suppress(OSError):
            while said := self._channel.recv(4096):
                self.statuses.update(set(said).intersection(_STATUSES))
                *lines, self._unread = (self._unread + said.translate(None, _STATUSES)).split(b"\n")
                for line in lines:
                    self._vitals = counters.take_in(line)
                self.silence = 0
        if status is not None:
            self._channel.close()
        return status

    def tell(self, order: Order) -> None:
        with suppress(OSError):
            self._channel.send(bytes([order]))

    def vitals(self) -> Vitals:
        if Status.WORKING in self.statuses and self.silence > conf.LEASE:
            return self._vitals._replace(is_stuck=True, is_ready=False)
        return self._vitals

    @property
    def is_stuck(self) -> bool:
        if self.statuses & {Status.DONE, Status.FAILED}:  # a thread that is no daemon keeps it from exiting
            return self.silence > conf.LEASE
        return Status.WORKING in self.statuses and self.silence > conf.DELIVERY_TIMEOUT + 1


class Supervisor:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], count: int, *, burst: bool
    ) -> None:
        self._command, self._environment, self._count, self._burst = command, environment, count, burst
        self._children: list[Child] = []
        # Of all its workers, so that none of it is lost with one
        self.counters = Counters()
        # The ids of workers that have died, and None at the end
        self._dead: SimpleQueue[str | None] = SimpleQueue()
        self._draining = self._has_failed = False
        self._backoff = self._next_start = 0.0

    def stop(self) -> None:
        self._draining = True

    def vitals(self) -> Vitals:
        """Any thread may ask. One worker that retires is no fault, since it is being replaced."""
        children = list(self._children)
        workers = [child.vitals() for child in children]
        serving = [child.vitals() for child in children if Status.RETIRING not in child.statuses]
        return Vitals(
            is_stuck=bool(serving) and all(each.is_stuck for each in serving),
            is_ready=not self._draining and any(each.is_ready for each in serving),
            threads=sum(each.threads for each in workers),
            busy=sum(each.busy for each in workers),
            hung=sum(each.hung for each in workers),
        )

    def run(self) -> bool:
        """False if it gave up a burst, since its workers could not start."""
        # A database that is locked or away must not keep a worker from being replaced.
        keeper = threading.Thread(target=self._keep_leases, name="workflow-leases", daemon=True)
        keeper.start()
        while self._children or (self._count and not self._draining):
            self._replenish()
            time.sleep(BEAT)
            for child in list(self._children):
                self._look_after(child)
        self._dead.put(None)
        keeper.join(conf.LEASE / 6)
        return not self._has_failed

    def _replenish(self) -> None:
        """One that retires is replaced while it finishes its steps, up to twice the number of processes."""
        serving = sum(Status.RETIRING not in child.statuses for child in self._children)
        if not self._draining and time.monotonic() >= self._next_start:
            for _ in range(min(self._count - serving, 2 * self._count - len(self._children))):
                try:
                    self._children.append(Child(self._command, self._environment))
                except OSError as error:
                    self._back_off(f"A worker cannot be started: {error}")
                    return

    def _look_after(self, child: Child) -> None:
        status = child.look(self.counters)
        if status is not None:
            self._children.remove(child)
            self._bury(child, status)
        elif child.is_stuck:
            logger.error(
                "Worker %d has not answered for %.0f s, and is killed.", child.process.pid, child.silence
            )
            child.process.kill()
            child.silence = 0
        elif self._draining:
            child.tell(Order.DRAIN)

    def _bury(self, child: Child, status: int) -> None:
        if Status.DONE in child.statuses:
            if Status.RETIRING in child.statuses:
                self._dead.put(child.worker_id)  # its hung steps have ended with it, and need no slots
            elif self._burst:
                self._count -= 1
            return
        self._dead.put(child.worker_id)
        how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        if Status.WORKING in child.statuses and Status.FAILED not in child.statuses:
            self._backoff = 0
            logger.error("Worker %d died with %s. Its messages are handed on.", child.process.pid, how)
        elif not self._draining:
            self._back_off(f"Worker {child.process.pid} could not run, and ended with {how}")

    def _back_off(self, cause: str) -> None:
        if self._burst:
            self._draining = self._has_failed = True
            logger.error("%s.", cause)
            return
        now = time.monotonic()
        if now >= self._next_start:
            is_recent = now - self._next_start < MAX_BACKOFF
            self._backoff = min(max(2 * self._backoff * is_recent, MIN_BACKOFF), MAX_BACKOFF)
            self._next_start = now + self._backoff
        logger.error("%s; trying again in %.1f s.", cause, self._next_start - now)

    def _keep_leases(self) -> None:
        # Twice, since the first time the dead worker's last transaction may still lock some of its messages
        to_expire: dict[str, int] = {}
        is_last = False
        with own_connection():
            while not is_last:
                with suppress(Empty):
                    dead = self._dead.get(timeout=conf.LEASE / 6)
                    to_expire.update({dead: 2} if dead else {})
                    is_last = dead is None
                try:
                    self._update_leases(to_expire)
                except Error as error:
                    logger.warning("The supervisor cannot reach the database: %s", printable(error))
                    with suppress(Error):
                        connection().close()
                to_expire = {worker_id: times for worker_id, times in to_expire.items() if times}
        connections.close_all()

    def _update_leases(self, to_expire: dict[str, int]) -> None:
        for worker_id in to_expire:
            leases.expire(worker_id)
            to_expire[worker_id] -= 1
        for child in list(self._children):
            if Status.WORKING in child.statuses:
                leases.extend(child.worker_id, clock.now())
            if to_expire:
                child.tell(Order.TAKE_OVER)
