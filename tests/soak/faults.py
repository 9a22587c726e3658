"""Three supervised workers, fed with runs, and the faults that strike them while steps are in flight."""

import math
import os
import signal
import time
from collections import Counter

from django.conf import settings
from django.db import connection

from tests.support.processes import eventually, is_gone
from workflow_app import Client

from .audit import Freeze
from .journal import Journal
from .workflows import POISON_STATUS, Order, Poison, double

WORKERS = 3
# Seconds
LEASE = 2
KEEP = 20
MAX_STANDSTILL = 60
# How often a fault may miss its moment before the soak gives up
MAX_MISSES = 50
# How many runs meet a fault that must not fail them
GOOD_RUNS = 12
OUTAGES = ("restart", "silence", "poison")


class Fleet:
    def __init__(self, deployment, server, relay, random):
        # Each accepted run's number
        self.numbers, self.tasks = {}, {}
        # The log of each that has ended, read before KEEP has it pruned, and when that was
        self.ended, self.ended_at, self._live, self._read_at = {}, {}, set(), 0
        self.freezes = []
        # When all the workers were first up, and the times in which possibly none could reach the database
        self.up_since, self.outages = math.inf, []
        self.tally = Counter()
        self._deployment, self._server, self._relay, self._random = deployment, server, relay, random
        self._journals = {}
        self._workers, self._draining, self._killed = [], [], []
        deployment.configure(LEASE=LEASE, KEEP=KEEP, **settings.WORKFLOW)

    @property
    def executions(self):
        return [each for journal in self._journals.values() for each in journal.executions]

    def endure(self, faults, runs):
        """Spread the runs over the faults, so that the last fault meets as much work as the first."""
        for done, fault in enumerate(faults):
            began = time.time()
            for _ in range(MAX_MISSES):
                self._replenish()
                self._feed(max((runs - len(self.numbers)) // (len(faults) - done), 1))
                time.sleep(self._random.uniform(0, 0.08))
                if (victim := self._busy_worker()) and getattr(self, fault)(victim):
                    break
            else:
                raise SystemExit(f"No step was in flight for a {fault}, {MAX_MISSES} times in a row.")
            if fault in OUTAGES:
                self.outages.append((began, time.time()))
            self.tally[fault] += 1
            yield fault

    def finish(self):
        """Wait until every run has ended or none makes progress, and stop the workers."""
        self._replenish()
        live, since = None, time.monotonic()
        while live != 0 and time.monotonic() - since < MAX_STANDSTILL:
            time.sleep(0.5 + (live or 0) / 500)
            self._replenish()
            if (count := sum(1 for _ in Client().logs(state="running"))) != live:
                live, since = count, time.monotonic()
        self.up_until = time.time()
        self._read_endings()
        for worker in self._workers:
            worker.terminate()
        for worker in self._workers + self._draining:
            self.tally["bad exit"] += worker.exit_status() != 0
        self.tally["cut off by a drain"] += sum(len(each.close()) for each in self._open_journals())
        for worker in self._workers + self._draining + self._killed:
            deaths, by_poison = worker.lines("died with"), worker.lines(f"died with status {POISON_STATUS}")
            self.tally["death by poison"] += len(by_poison)
            if others := len(deaths) - len(by_poison) - len(worker.lines("died with signal 9")):
                self.tally["bad exit"] += others
                print(worker.output)

    def kill(self, journal):
        """Every third time its supervisor dies too, so that its leases have to run out."""
        supervisor = self._supervisor_of(journal)
        started, moment = len(supervisor.lines("is running")), time.monotonic()
        os.kill(journal.pid, signal.SIGKILL)
        if self.tally["kill"] % 3 == 0:
            supervisor.destroy()
            self._workers.remove(supervisor)
            self._killed.append(supervisor)
        else:
            supervisor.says("is running", started + 1)
        eventually(lambda: is_gone(journal.pid))
        cut_off = journal.close(moment)
        self.tally["cut off by a kill"] += len(cut_off)
        self.tally["kill between steps"] += not cut_off
        return bool(cut_off)

    def terminate(self, journal):
        self._drain(self._supervisor_of(journal))
        return True

    def freeze(self, journal):
        """With its supervisor, as when their host stands still."""
        supervisor, start = self._supervisor_of(journal), time.monotonic()
        os.kill(journal.pid, signal.SIGSTOP)
        supervisor.freeze()
        if is_in_step := bool(journal.in_flight()):
            time.sleep(2 * LEASE)
            self.freezes.append(Freeze(journal.pid, start, time.monotonic()))
        os.kill(journal.pid, signal.SIGCONT)
        supervisor.thaw()
        return is_in_step

    def restart(self, _):
        """In turn a crash with a long outage, and an orderly restart."""
        is_crash = self.tally["restart"] % 2 == 0
        self._server.stop("immediate" if is_crash else "fast")
        time.sleep(1.5 * LEASE if is_crash else 0)
        self._server.start()
        connection.close()
        return True

    def poison(self, _):
        """A step that ends its process at every attempt."""
        good = self._feed(GOOD_RUNS)
        bad = Client().trigger(Poison, {"journal": str(self._deployment.folder)})
        self._live.add(bad)
        self.tally["poison that did not fail"] += self._wait_for([bad]) != ["failed"]
        return self._count_failures(good)

    def silence(self, _):
        good = self._feed(GOOD_RUNS)
        self._relay.silence()
        self._count_failures(good)
        self._relay.drop_silent()
        return True

    def deploy(self, _):
        """The workers are replaced one by one with a release that has a step more."""
        self._deployment.settings["RELEASE"] = self._deployment.settings.get("RELEASE", 1) + 1
        good = []
        for worker in list(self._workers):
            self._drain(worker)
            self._replenish()
            good += self._feed(GOOD_RUNS // WORKERS, retries=0)
            time.sleep(0.3)
        return self._count_failures(good)

    def _count_failures(self, run_ids):
        self.tally["good run"] += len(run_ids)
        self.tally["good run that failed"] += sum(state != "succeeded" for state in self._wait_for(run_ids))
        return True

    def _wait_for(self, run_ids):
        """Their states, once they have ended or have had their time."""
        deadline = time.monotonic() + 2 * MAX_STANDSTILL
        while self._live.intersection(run_ids) and time.monotonic() < deadline:
            self._replenish()
            time.sleep(0.1)
        return [self.ended[each].state if each in self.ended else "running" for each in run_ids]

    def _read_endings(self):
        for log in Client().logs(list(self._live)) if self._live else ():
            if log.state not in ("running", "continued"):
                self.ended[log.run_id], self.ended_at[log.run_id] = log, time.time()
                self._live.remove(log.run_id)
        self._read_at = time.monotonic()

    def _drain(self, worker):
        worker.terminate()
        self._workers.remove(worker)
        self._draining.append(worker)

    def _replenish(self):
        for worker in [each for each in self._workers if each.poll() is not None]:
            print(worker.output)
            self.tally["bad exit"] += 1
            self._workers.remove(worker)
        draining = {each.pid for each in self._draining}
        for journal in [each for each in self._open_journals() if is_gone(each.pid)]:
            self.tally["cut off by a drain"] += len(journal.close()) * (journal.supervisor_pid in draining)
        while len(self._workers) < WORKERS:
            self._workers.append(self._deployment.start("workflow_worker"))
        for worker in self._workers:
            worker.says("is running")
        self.up_since = min(self.up_since, time.time())
        if time.monotonic() > self._read_at + 1:
            self._read_endings()

    def _feed(self, count, **options):
        """So many orders, and a task for each."""
        numbers, folder = range(len(self.numbers), len(self.numbers) + count), str(self._deployment.folder)
        payloads = [{"number": number, "journal": folder} for number in numbers]
        order = {"priority": self._random.randint(0, 2), "fairness_key": self._random.choice("abc")}
        run_ids = Client().trigger_many(Order, payloads, **order, **options)
        self.numbers.update(zip(run_ids, numbers, strict=True))
        tasks = {double.enqueue(folder, number).id: number for number in numbers}
        self.tasks.update(tasks)
        self._live.update(run_ids, tasks)
        return run_ids

    def _open_journals(self):
        for path in set(self._deployment.folder.glob("*.journal")) - self._journals.keys():
            self._journals[path] = Journal(path)
        return [each for each in self._journals.values() if not each.is_closed]

    def _supervisor_of(self, journal):
        return next((each for each in self._workers if each.pid == journal.supervisor_pid), None)

    def _busy_worker(self):
        """Its journal."""
        deadline = time.monotonic() + 2 * LEASE
        while time.monotonic() < deadline:
            serving = [each for each in self._open_journals() if self._supervisor_of(each)]
            if busy := [each for each in serving if each.in_flight() and not is_gone(each.pid)]:
                return self._random.choice(busy)
            time.sleep(0.002)
        return None
