"""Keeps a number of worker processes running. Python cannot stop a thread, but it can replace a process.

Each worker has a socket to the supervisor. It gets orders of one byte, and answers with heartbeats:
lines of JSON with its statuses so far, its vitals, and what it has counted since the last one.
"""

import ctypes
import json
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
from enum import IntEnum, IntFlag
from queue import Empty, SimpleQueue

from django.db import Error, connections

from ...conf import conf
from ...host import clock
from ...host.database import agree_on_time, connection
from ...protocol.values import printable
from ..queue import leases
from .loop import Worker
from .safeguards import own_connection
from .vitals import Counters, Key, Vitals

logger = logging.getLogger("workflow_app")

# The environment variable that gives a worker its channel's descriptor and its id
VARIABLE = "WORKFLOW_APP_SUPERVISOR"
# Seconds between two heartbeats
BEAT = 0.1
# Seconds before a worker is started in place of one that could not start
MIN_BACKOFF, MAX_BACKOFF = 0.5, 30.0
# Seconds that a step has to return after its timeout, before its worker is replaced
GRACE = 2.0
_PR_SET_PDEATHSIG = 1
# A program that reads which process groups there are, and kills those that are left when its input ends
_SWEEP = """
import contextlib, os, signal, sys
groups = []
for line in sys.stdin:
    groups = line.split()
for group in groups:
    with contextlib.suppress(OSError):
        os.killpg(int(group), signal.SIGKILL)
"""


class Status(IntFlag):
    WORKING = 1
    # It asks to be replaced, and goes on serving until that is so.
    WORN = 2
    DONE = 4
    FAILED = 8


class Order(IntEnum):
    # Not a signal, which would count as the second if a service manager has sent one to every process
    DRAIN = 1
    TAKE_OVER = 2


class Channel:
    """A worker's end of the socket."""

    def __init__(self, variable: str, max_memory: int | None) -> None:
        descriptor, self.worker_id = variable.split()
        self._socket = socket.socket(fileno=int(descriptor))
        self._socket.set_inheritable(False)
        self._socket.settimeout(BEAT)
        self._max_memory, self._status, self._unsent = max_memory, Status(0), b""
        self._sending = threading.Lock()

    def attach(self, worker: Worker) -> None:
        self._worker = worker
        if sys.platform == "linux":
            # The thread below cannot end the process while a step holds the GIL.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        threading.Thread(target=self._serve, name="workflow-channel", daemon=True).start()

    @contextmanager
    def working(self) -> Iterator[None]:
        self._beat(Status.WORKING)
        try:
            yield
        except BaseException:
            self._beat(Status.FAILED)
            raise
        self._beat(Status.DONE)

    def _beat(self, status: int = 0) -> None:
        with self._sending, suppress(OSError):
            self._status |= status
            if status or not self._unsent:  # or heartbeats would pile up while the supervisor is frozen
                counts = list(self._worker.counters.read(resets=True).items())
                self._unsent += json.dumps([self._status, self._worker.vitals(), counts]).encode() + b"\n"
            while self._unsent:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]

    def _serve(self) -> None:
        while True:
            orders = self._receive()
            if Order.DRAIN in orders:
                self._worker.stop()
            if Order.TAKE_OVER in orders:
                self._worker.take_over()
            if self._status == Status.WORKING and (why := self._reason_to_retire()):
                logger.warning(
                    "Worker %d %s. It is replaced, and finishes its other steps.", os.getpid(), why
                )
                self._beat(Status.WORN)
            if self._status < Status.DONE:
                self._beat()

    def _receive(self) -> bytes:
        try:
            if orders := self._socket.recv(4096):
                return orders
        except TimeoutError:
            return b""
        except OSError:
            pass
        os._exit(1)  # the supervisor is gone

    def _reason_to_retire(self) -> str | None:
        import resource  # Windows lacks it

        if self._worker.pool.hangs_for > GRACE:
            return "has given up on a step that hangs"
        megabyte = 2**20 if sys.platform == "darwin" else 2**10
        used = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / megabyte
        # Only once it has done some work, or too low a limit would keep all work from being done.
        if self._max_memory and self._worker.pool.has_started and used > self._max_memory:
            return f"has used {used:.0f} MB, which is above --max-memory"
        return None


class Child:
    """A worker process, as its supervisor sees it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.worker_id = leases.new_worker_id()
        self.status, self.vitals, self._unread = Status(0), Vitals(), b""
        # Seconds without a heartbeat, counted in looks so that the supervisor's own delays are left out
        self.quiet_for = 0.0
        # Whether another has taken its place, so that it only finishes its steps
        self.is_retired = False
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        with theirs:
            environment = {**environment, VARIABLE: f"{theirs.fileno()} {self.worker_id}"}
            # It leads a process group, which has the programs that its steps start.
            self.process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
            )

    def look(self, counters: Counters) -> int | None:
        """Read its heartbeats, and return its exit status if it has ended."""
        exit_status = self.process.poll()
        self.quiet_for += BEAT
        with suppress(OSError):
            while received := self._channel.recv(4096):
                *lines, self._unread = (self._unread + received).split(b"\n")
                for status, vitals, counts in map(json.loads, lines):
                    self.status, self.vitals, self.quiet_for = Status(status), Vitals(*vitals), 0
                    counters.add([(Key(*key), amount) for key, amount in counts])
        if Status.WORKING in self.status and self.quiet_for > conf.LEASE:
            self.vitals = self.vitals._replace(is_stuck=True, is_ready=False)
        if exit_status is not None:
            self._channel.close()
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        return exit_status

    def can_serve(self) -> bool:
        return not (Status.WORN in self.status and self.vitals.is_stuck)

    def tell(self, order: Order) -> None:
        with suppress(OSError):
            self._channel.send(bytes([order]))

    @property
    def must_be_killed(self) -> bool:
        if self.status >= Status.DONE:  # a thread that is no daemon keeps it from exiting
            return self.quiet_for > conf.LEASE
        return Status.WORKING in self.status and self.quiet_for > conf.DELIVERY_TIMEOUT + 1


class Supervisor:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        count: int,
        *,
        burst: bool,
        is_patient: bool,
    ) -> None:
        """Unless it ``is_patient``, it gives up if its very first worker cannot start."""
        self._is_patient = is_patient
        self._command, self._environment, self._count, self._burst = command, environment, count, burst
        self._children: list[Child] = []
        # The workers' counts are added up here, so that they outlast a worker.
        self.counters = Counters()
        # The ids of workers that have died, and None at the end
        self._dead: SimpleQueue[str | None] = SimpleQueue()
        self._draining = self._has_failed = False
        self._backoff = self._next_start = 0.0
        self._groups = b""

    def stop(self) -> None:
        self._draining = True

    def vitals(self) -> Vitals:
        """Any thread may ask. One worker that retires is no fault, since it is being replaced."""
        workers = [child.vitals for child in list(self._children)]
        serving = [child.vitals for child in list(self._children) if not child.is_retired]
        return Vitals(
            is_stuck=bool(serving) and all(each.is_stuck for each in serving),
            is_ready=not self._draining and any(each.is_ready for each in serving),
            threads=sum(each.threads for each in workers),
            busy=sum(each.busy for each in workers),
            hung=sum(each.hung for each in workers),
        )

    def run(self) -> bool:
        """False if it gave up, since its workers could not start."""
        # A database that is locked or away must not keep a worker from being replaced.
        keeper = threading.Thread(target=self._keep_leases, name="workflow-leases", daemon=True)
        keeper.start()
        sweep = [sys.executable, "-ISc", _SWEEP]  # for when this process is killed
        with subprocess.Popen(sweep, stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as sweeper:
            while self._children or (self._count and not self._draining):
                self._replenish()
                self._name_groups(sweeper)
                time.sleep(BEAT)
                for child in list(self._children):
                    self._look_after(child)
                self._reap_orphans()
            self._name_groups(sweeper)
        self._dead.put(None)
        keeper.join(conf.LEASE / 6)
        return not self._has_failed

    def _name_groups(self, sweeper: "subprocess.Popen[bytes]") -> None:
        groups = b" ".join(b"%d" % child.process.pid for child in self._children)
        if groups != self._groups and sweeper.stdin:
            self._groups = groups
            with suppress(OSError):
                sweeper.stdin.write(groups + b"\n")

    def _reap_orphans(self) -> None:
        """A container's first process inherits every program whose parent has ended."""
        with suppress(ChildProcessError):
            while os.getpid() == 1 and (
                ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            ):
                if ended.si_pid in [child.process.pid for child in self._children]:
                    return
                os.waitpid(ended.si_pid, 0)

    def _replenish(self) -> None:
        """A worn worker retires once another works in its place. That needs room among twice the number of
        processes, unless it can serve no more."""
        serving = [child for child in self._children if not child.is_retired]
        worn = [child for child in serving if Status.WORN in child.status]
        working = sum(Status.WORKING in child.status for child in serving)
        for child in worn[: max(working - self._count, 0)]:
            child.is_retired = True
        room = max(2 * self._count - len(self._children), self._count - sum(map(Child.can_serve, serving)))
        if not self._draining and time.monotonic() >= self._next_start:
            for _ in range(min(self._count - len(serving) + len(worn), room)):
                try:
                    self._children.append(Child(self._command, self._environment))
                except OSError as error:
                    self._back_off(f"A worker cannot be started: {error}")
                    return

    def _look_after(self, child: Child) -> None:
        status = child.look(self.counters)
        self._is_patient |= Status.WORKING in child.status
        if status is not None:
            self._children.remove(child)
            self._note_exit(child, status)
        elif child.must_be_killed:
            logger.error(
                "Worker %d has not answered for %.0f s, and is killed.", child.process.pid, child.quiet_for
            )
            child.process.kill()
            child.quiet_for = 0
        elif self._draining or child.is_retired:
            child.tell(Order.DRAIN)

    def _note_exit(self, child: Child, status: int) -> None:
        if Status.DONE in child.status:
            self._dead.put(child.worker_id)  # any hung steps have ended with it, and nothing waits for them
            if self._burst and Status.WORN not in child.status:
                self._count -= 1
            return
        self._dead.put(child.worker_id)
        how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        if Status.WORKING in child.status and Status.FAILED not in child.status:
            self._backoff = 0
            logger.error("Worker %d died with %s. Its messages are handed on.", child.process.pid, how)
        elif not self._draining:
            self._back_off(f"Worker {child.process.pid} could not run, and ended with {how}")

    def _back_off(self, cause: str) -> None:
        if self._burst or not self._is_patient:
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
        """Extend the leases of the workers that live, and expire those of the dead."""
        # A dead worker is in it twice, since its last transaction may still lock messages the first time.
        to_expire: list[str] = []
        dead: str | None = ""
        with own_connection():
            while dead is not None:
                with suppress(Empty):
                    if dead := self._dead.get(timeout=conf.LEASE / 6):
                        to_expire += [dead, dead]
                try:
                    agree_on_time()
                    for worker_id in (expired := set(to_expire)):
                        leases.expire(worker_id)
                        to_expire.remove(worker_id)
                    for child in list(self._children):
                        if Status.WORKING in child.status:
                            leases.extend(child.worker_id, clock.now())
                        if expired:
                            child.tell(Order.TAKE_OVER)
                except Error as error:
                    logger.warning("The supervisor cannot reach the database: %s", printable(error))
                    with suppress(Error):
                        connection().close()
        connections.close_all()
