"""Three workers, fed with runs, and the faults that strike them while steps are in flight."""

import time
from collections import Counter

from django.db import connection

from workflow_app import Client

from .audit import Freeze
from .journal import Journal
from .workflows import Order

WORKERS = 3
CONCURRENCY = 8
# Seconds
LEASE = 2
MAX_STANDSTILL = 60
# How often a fault may miss its moment before the soak gives up
MAX_MISSES = 50


class Fleet:
    def __init__(self, deployment, server, random):
        # Each accepted run's number
        self.numbers = {}
        self.freezes = []
        self.tally = Counter()
        self._deployment, self._server, self._random = deployment, server, random
        self._journals = {}
        self._workers, self._draining = [], []
        deployment.configure(LEASE=LEASE)

    @property
    def executions(self):
        return [each for journal in self._journals.values() for each in journal.executions]

    def endure(self, faults, runs):
        """Spread the runs over the faults, so that the last fault meets as much work as the first."""
        for done, fault in enumerate(faults):
            for _ in range(MAX_MISSES):
                self._replenish()
                self._feed(max((runs - len(self.numbers)) // (len(faults) - done), 1))
                time.sleep(self._random.uniform(0, 0.08))
                if (victim := self._busy_worker()) and getattr(self, fault)(victim):
                    break
            else:
                raise SystemExit(f"No step was in flight for a {fault}, {MAX_MISSES} times in a row.")
            self.tally[fault] += 1
            yield fault

    def finish(self):
        """Wait until every run has ended or none makes progress, and stop the workers."""
        self._replenish()
        live, since = None, time.monotonic()
        while live != 0 and time.monotonic() - since < MAX_STANDSTILL:
            time.sleep(0.5 + (live or 0) / 500)
            if (count := sum(1 for _ in Client().logs(state="running"))) != live:
                live, since = count, time.monotonic()
        for worker in self._workers:
            worker.terminate()
        for worker in self._workers + self._draining:
            self.tally["bad exit"] += worker.exit_status() != 0
            self.tally["cut off by a drain"] += len(self._journals[worker].close())

    def kill(self, victim):
        victim.destroy()
        self._workers.remove(victim)
        cut_off = self._journals[victim].close()
        self.tally["cut off by a kill"] += len(cut_off)
        self.tally["kill between steps"] += not cut_off
        return bool(cut_off)

    def terminate(self, victim):
        victim.terminate()
        self._workers.remove(victim)
        self._draining.append(victim)
        return True

    def freeze(self, victim):
        start = time.monotonic()
        victim.freeze()
        if is_in_step := bool(self._journals[victim].in_flight()):
            time.sleep(2 * LEASE)
            self.freezes.append(Freeze(victim.pid, start, time.monotonic()))
        victim.thaw()
        return is_in_step

    def restart(self, _):
        """In turn a crash with a long outage, and an orderly restart."""
        is_crash = self.tally["restart"] % 2 == 0
        self._server.stop("immediate" if is_crash else "fast")
        time.sleep(1.5 * LEASE if is_crash else 0)
        self._server.start()
        connection.close()
        return True

    def _replenish(self):
        for worker in [each for each in self._workers if each.poll() is not None]:
            print(worker.output)
            self.tally["bad exit"] += 1
            self._workers.remove(worker)
            self._journals[worker].close()
        while len(self._workers) < WORKERS:
            worker = self._deployment.start("workflow_worker", "--concurrency", CONCURRENCY)
            self._journals[worker] = Journal(self._deployment.folder, worker.pid)
            self._workers.append(worker)
        for worker in self._workers:
            worker.says("is running")

    def _feed(self, count):
        numbers = range(len(self.numbers), len(self.numbers) + count)
        payloads = [{"number": number, "journal": str(self._deployment.folder)} for number in numbers]
        self.numbers.update(zip(Client().trigger_many(Order, payloads), numbers, strict=True))

    def _busy_worker(self):
        deadline = time.monotonic() + 2 * LEASE
        while time.monotonic() < deadline:
            if busy := [each for each in self._workers if self._journals[each].in_flight()]:
                return self._random.choice(busy)
            time.sleep(0.002)
        return None
