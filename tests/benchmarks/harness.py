"""Runs the sides of a comparison alternately, each in a new process, and prints medians and ratios."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import venv
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..support.postgres import Postgres

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
PEERS = ROOT / ".venv" / "peers"
GROUPS = {}


class Side(NamedTuple):
    """A function of a module in this folder. Modules named ``peer_*`` run in the peers' environment."""

    module: str
    scenario: str
    arguments: dict


def ours(scenario, **arguments):
    return Side("ours", scenario, arguments)


def group(*databases):
    """Declare a group of rows, for the named databases or else for both."""

    def declare(function):
        GROUPS[function.__name__] = function, databases or ("sqlite", "postgresql")
        return function

    return declare


class Bench:
    def __init__(self, database, rounds, resources, server_options=()):
        self.database, self.rounds, self._numbers = database, rounds, itertools.count()
        self._folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        self._server = database == "postgresql" and resources.enter_context(Postgres(*server_options))

    def alternate(self, *sides, rounds=None, keep_databases=False):
        """Measure each side in turn, again and again, each time in a new process on a new database."""
        sides = [Side(*side) for side in sides]
        kept = [self._new_database(side) if keep_databases else None for side in sides]
        results = [
            [
                self._measure(url or self._new_database(side), side)
                for url, side in zip(kept, sides, strict=True)
            ]
            for _ in range(rounds or self.rounds)
        ]
        return [_summarize(side) for side in zip(*results, strict=True)]

    def against_best(self, unit, own, candidates):
        """Our sides' figures, and then a peer's at its best. A trial round picks two of its settings."""
        trial = self.alternate(*candidates, rounds=1)
        ranked = sorted(zip(trial, candidates, strict=True), key=lambda pair: -pair[0][unit])
        *figures, first, second = self.alternate(*own, *(side for _, side in ranked[:2]))
        return *figures, max(first, second, key=lambda each: each[unit])

    def _new_database(self, side):
        name = f"bench{next(self._numbers)}"
        if not self._server:
            return f"sqlite:///{self._folder}/{name}.sqlite3"
        is_ours = side.module.startswith("ours")
        return self._server.create_database(name, self._migrated if is_ours else "template1")

    @cached_property
    def _migrated(self):
        """A database to copy, which is quicker than to migrate."""
        command = [sys.executable, "-m", "django", "migrate", "workflow_app", "--verbosity=0"]
        self._run(
            [*command, "--settings=tests.benchmarks.settings"], self._server.create_database("migrated")
        )
        return "migrated"

    def _measure(self, url, side):
        python = sys.executable if side.module.startswith("ours") else PEERS / "bin" / "python"
        command = [python, "-m", f"tests.benchmarks.{side.module}", side.scenario, json.dumps(side.arguments)]
        return json.loads(self._run(command, url).splitlines()[-1])

    def _run(self, command, url):
        environment = {**os.environ, "DATABASE_URL": url}
        return subprocess.run(
            command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True, timeout=3600
        ).stdout

    def row(self, work, unit, ours, other=None, name=""):
        beside = f"{name}: {_spell(other, unit)} | {ours[unit] / other[unit]:.2f}×" if other else "|"
        print(f"| {work} | {self.database} | {_spell(ours, unit)} {unit} | {beside} |", flush=True)


def _summarize(rounds):
    """Each figure's median, and under ``(name, "range")`` its least and its greatest."""
    figures = {name: [each[name] for each in rounds] for name in rounds[0]}
    medians = {name: statistics.median(values) for name, values in figures.items()}
    return medians | {(name, "range"): (min(values), max(values)) for name, values in figures.items()}


def pick(figures, name, unit):
    """One figure with its range, under the unit that a row asks for."""
    return {unit: figures[name], (unit, "range"): figures[name, "range"]}


def _spell(figures, unit):
    least, greatest = map(_number, figures.get((unit, "range"), [figures[unit]] * 2))
    return _number(figures[unit]) + (f" ({least} to {greatest})" if least != greatest else "")


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def install_peers():
    if not PEERS.exists():
        venv.create(PEERS, with_pip=True)
    pip = [PEERS / "bin" / "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "-r", HERE / "requirements.txt"], check=True)
