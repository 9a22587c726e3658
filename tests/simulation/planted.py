"""Shows that the simulation has teeth: each of these slips, made in memory, must be caught."""

import ast
import inspect
import textwrap
import time
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from hypothesis import strategies as st

from workflow_app import StepSettings
from workflow_app.engine import pruning
from workflow_app.engine.queue import claims, limits, lines
from workflow_app.engine.queue.search import Room
from workflow_app.engine.runs import attempts, children, holds, interruptions, lifecycle, successors
from workflow_app.engine.store import messages
from workflow_app.engine.worker import dispatcher
from workflow_app.execution.saga import Saga
from workflow_app.host.stopping import Stop
from workflow_app.models import EngineMap, EngineRun, Receipt
from workflow_app.protocol.history import History

from . import operators, search
from . import scenarios as s
from .journal import Broken
from .simulation import Simulation


class Bug(NamedTuple):
    name: str
    function: Callable
    right: str
    wrong: str
    # The programs to search among, if too few of all show it
    programs: object = None


# In place of programs: it shows only in what operators do.
OPERATORS = object()
WRITE = s.Run(atomic=True)
TIMED = StepSettings(s.KEYS["one"], retries=1, retry_delay="0", timeout="1h")
FAILS = s.Saga([(WRITE, WRITE), (WRITE, WRITE), (s.Run(TIMED, True, failures=2, overrun="hangs"), WRITE)])

BUGS = [
    Bug(
        "A failed run drops its message, so that it cannot be resumed",
        attempts._set_aside,
        "if run.is_open:",
        "if run.is_live:",
    ),
    Bug(
        "A repeated result is taken for a new one",
        History.is_repeat.fget,
        "return step is not",
        "return None is",
    ),
    Bug(
        "An atomic step ignores its receipt",
        Receipt.once.__func__,
        "return receipt.get().out",
        "pass",
    ),
    Bug(
        "A batch forgets the slots that it has just given out",
        limits.Gate.admit,
        "self.running += count",
        "pass",
    ),
    Bug(
        "An event at the deadline wakes a wait that belongs to its timeout",
        messages.lock_waiters,
        "each.due > now",
        "each.due >= now",
    ),
    Bug("A worker takes from any queue", Room.serves, "or queue in self.queues", "or True"),
    Bug(
        "The lowest priority goes first",
        claims.Admission._rank,
        "-row.priority",
        "row.priority",
        s.crowds(),
    ),
    Bug("A line that was served keeps its turn", lines.save, "line.served or not", "not", s.crowds()),
    Bug(
        "Only a step's first limit is taken",
        claims.Admission._admit,
        "_gates_of(line):",
        "_gates_of(line)[:1]:",
    ),
    Bug("A child that loses its race goes on", children.decide_race, 'if "child" in plan', "if False"),
    Bug("A map ignores its parallelism", EngineMap.room.fget, "self.parallelism", "self.total"),
    Bug(
        "A generation drops the kept events",
        successors.begin_generation,
        "= last.identity, None",
        "= None, None",
        st.just([s.Program([[s.Run()], [s.Sleep(3)], [s.Continue()], [s.Wait("paid", 8)]])]),
    ),
    Bug("Undos execute in the order of their steps", Saga._execute, "reversed(undos)", "undos"),
    Bug(
        "A cancel undoes nothing",
        interruptions.cancel,
        "if force or",
        "if not force or",
        st.just([s.Program([[replace(FAILS, pause=3)]])]),
    ),
    Bug(
        "A result that comes after the timeout counts",
        Stop.check_time,
        "if self.timeout",
        "if False",
        st.just([s.Program([[s.Run(TIMED, failures=1, overrun="returns")]])]),
    ),
    Bug(
        "A step that hangs gives its slot up at once",
        dispatcher._keep_taken,
        "in slots])",
        "in []])",
        st.just([s.Program([[s.Run(TIMED, failures=1, overrun="hangs")]])]),
    ),
    Bug("A pause holds nothing back", limits.Gate.room.fget, "self.key.is_paused", "False"),
    Bug(
        "A resume frees the run's id",
        lifecycle.start,
        "newest[run_id].is_live",
        "previous.is_live",
        OPERATORS,
    ),
    Bug(
        "A prune cuts an id off from its run",
        pruning._expired,
        "if run.id not in held",
        "if (run.state == 'failed' and not run.dlq_id) or run.id not in held",
        OPERATORS,
    ),
    Bug("A second run takes an exclusive key", holds.take_turn, "holds=is_free", "holds=True", OPERATORS),
    Bug(
        "A rerun goes on from an undone result",
        successors.RerunPoints._undoer,
        "first < start <= last",
        "False",
        OPERATORS,
    ),
    Bug(
        "A cancel misses earlier generations' children",
        lifecycle._describe,
        "parent.identity",
        "parent.id",
        OPERATORS,
    ),
    Bug("A paused run goes on", EngineRun.is_held.fget, "self.is_paused or ", "", OPERATORS),
    Bug(
        "A resume drops the kept events",
        successors._successor,
        "    if identity:",
        "    transaction.close(ended)\n    if identity:",
        OPERATORS,
    ),
]


@contextmanager
def planted(bug):
    """Give the function the code that its source would have with the slip."""
    source = textwrap.dedent(inspect.getsource(bug.function))
    if source.count(bug.right) != 1:
        raise LookupError(f"{bug.function.__qualname__} no longer has {bug.right!r} once. Update this bug.")
    tree = ast.parse(source.replace(bug.right, bug.wrong))
    tree.body[0].decorator_list = []
    namespace = {}
    exec(
        compile(tree, f"<planted in {bug.function.__module__}>", "exec"), bug.function.__globals__, namespace
    )
    original, bug.function.__code__ = bug.function.__code__, namespace[bug.function.__name__].__code__
    try:
        yield
    finally:
        bug.function.__code__ = original


def catch(bug, examples, seed):
    """Search at random, and return whether it was caught."""
    counts, started = Counter(), time.monotonic()
    try:
        with planted(bug):
            if bug.programs is OPERATORS:
                operators.at_random(examples, seed, counts)
            else:
                search.at_random(
                    examples=examples, seed=seed, shrink=False, counts=counts, programs=bug.programs
                )
    except Broken as error:
        broken = error
    else:
        print(f"SURVIVED  {bug.name}", flush=True)
        return False
    # It counts only if the same scenario passes without the bug.
    (operators.Shift if bug.programs is OPERATORS else Simulation)(broken.scenario).play()
    passed = sum(count for name, count in counts.items() if name.startswith("scenario"))
    print(f"caught    {bug.name}")
    print(f"          scenario {passed + 1}, {time.monotonic() - started:.1f} s: {broken!s:.150}", flush=True)
    return True


def catch_all(examples, seed):
    caught = sum(catch(bug, examples, seed) for bug in BUGS)
    print(f"{caught} of {len(BUGS)} planted bugs were caught.")
    return caught == len(BUGS)
