"""What one simulation is made of, as plain values, and how Hypothesis draws them."""

from dataclasses import dataclass, field, replace
from enum import Enum

from hypothesis import strategies as st

from workflow_app import FlowControl, StepSettings

EPOCH = 1_800_000_000
EVENTS = ("paid", "shipped")
KEYS = {
    limits.key: limits
    for limits in (
        FlowControl("one", parallelism=1),
        FlowControl("two", parallelism=2),
        FlowControl("slow", rate=2, period=7),
        FlowControl("both", parallelism=1, rate=3, period=4),
    )
}
INHERIT = StepSettings()


class Named(Enum):
    def __repr__(self):
        return str(self)


class Mode(Named):
    # What a delivery publishes commits with its acknowledgement, as in a worker.
    BUFFERED = "buffered"
    # Each publish commits by itself, as on QStash.
    DIRECT = "direct"


class Fault(Named):
    CRASH_BEFORE_COMMIT = "crash before a commit"
    CRASH_AFTER_COMMIT = "crash after a commit"
    COMMIT_FAILS = "failed commit"
    COMMIT_UNCONFIRMED = "commit that lands but raises"
    FREEZE = "worker frozen past its lease"
    ANSWER_LOST = "lost answer"
    # Only a direct broker can suffer these.
    PUBLISH_FAILS = "failed publish"
    PUBLISH_UNCONFIRMED = "publish that lands but raises"
    BATCH_HALF_FAILS = "half-failed batch"
    REPEAT = "repeated delivery"


@dataclass(frozen=True)
class Run:
    settings: StepSettings = INHERIT
    atomic: bool = False
    # How many of its executions raise, and whether they forbid a retry
    failures: int = 0
    fatal: bool = False
    # Or they outlast the step's timeout, and then it "returns" or "hangs"
    overrun: str = ""


@dataclass(frozen=True)
class Saga:
    """Steps with their undos, and the seconds that it sleeps after each."""

    parts: list[tuple[Run, Run]]
    pause: int | None = None

    def places(self, place):
        return [(f"{place}:{n}", f"{place}:{n}:undo", *part) for n, part in enumerate(self.parts)]


@dataclass(frozen=True)
class Declined:
    """A step that raises what its ``catch`` names."""

    atomic: bool = False


@dataclass(frozen=True)
class Patch:
    pass


@dataclass(frozen=True)
class Sleep:
    seconds: int


@dataclass(frozen=True)
class SleepUntil:
    moment: int


@dataclass(frozen=True)
class Call:
    settings: StepSettings = INHERIT
    failures: int = 0


@dataclass(frozen=True)
class Wait:
    event: str
    timeout: int


@dataclass(frozen=True)
class Webhook:
    timeout: int


@dataclass(frozen=True)
class Notify:
    event: str


@dataclass(frozen=True)
class Invoke:
    program: "Program"


@dataclass(frozen=True)
class Continue:
    """The run goes on as new, with its results so far in its payload."""


class Race(list):
    """A stage of which only the first member to end counts."""

    def __repr__(self):
        return f"Race({list(self)})"


class Map(list):
    """A stage of children that have the same settings."""

    def __init__(self, children, parallelism=None):
        super().__init__(children)
        self.parallelism = parallelism

    def __repr__(self):
        return f"Map({list(self)}, {self.parallelism})"


def label_of(payload):
    return payload if isinstance(payload, str) else payload["label"]


@dataclass(frozen=True)
class Program:
    """A workflow. Each stage is one step, or a group."""

    stages: list[list]
    settings: StepSettings = INHERIT
    cancels: bool = False
    fairness_key: str | None = None

    def places(self, label):
        """Each stage as a dict of its steps, by a name that no other step of the scenario has."""
        return [
            {f"{label}/{number}.{index}": node for index, node in enumerate(stage)}
            for number, stage in enumerate(self.stages)
        ]

    def family(self, label):
        """This program and its descendants, by label. A child's label is the place that invokes it."""
        programs = {label: self}
        for stage in self.places(label):
            for place, node in stage.items():
                if isinstance(node, Invoke):
                    programs.update(node.program.family(place))
        return programs


@dataclass(frozen=True)
class Scenario:
    mode: Mode
    programs: list[Program]
    # For each fault, at which of its opportunities it strikes
    faults: dict[Fault, set[int]] = field(default_factory=dict)
    events: int = 0
    cancels: int = 0
    workers: int = 2
    # Decides the order of everything
    seed: int = 0
    pauses: int = 0
    # Whether a call of a workflow may go on past a step. Otherwise each delivery replays.
    goes_on: bool = False


_limits = st.sampled_from([None, *KEYS.values()]) | st.lists(
    st.sampled_from(list(KEYS.values())), min_size=2, max_size=3, unique=True
)
_retrying = st.sampled_from([None, 0, 1, 2, 5]), st.sampled_from([None, "0", "1000 * (1 + retried)"])
_priorities = st.sampled_from([None, None, 5, -5])
_call_settings = st.just(INHERIT) | st.builds(StepSettings, _limits, *_retrying)
_settings = st.just(INHERIT) | st.builds(
    StepSettings, _limits, *_retrying, st.sampled_from([None, None, "gpu", "default"]), _priorities
)
_seconds = st.sampled_from([3, 0, 1, 8, 40, 86400])
_events = st.sampled_from(EVENTS)
_failures = st.sampled_from([0, 0, 0, 1, 2, 4])
_plain_runs = st.builds(
    Run, _settings, st.booleans(), _failures, st.sampled_from([False, False, False, True])
)


@st.composite
def _runs(draw):
    run, overrun = draw(_plain_runs), draw(st.sampled_from(["", "", "", "", "hangs", "returns"]))
    timed = replace(
        run, settings=replace(run.settings, timeout="1h"), failures=run.failures or 1, overrun=overrun
    )
    return timed if overrun else run


_writes = _runs().map(lambda run: replace(run, atomic=True))
_parts = st.tuples(_writes, _writes) | st.tuples(_runs(), _runs())
_sagas = st.builds(Saga, st.lists(_parts, min_size=1, max_size=3), st.none() | _seconds)
_MEMBERS = {
    Run: _runs(),
    Sleep: st.builds(Sleep, _seconds),
    SleepUntil: st.builds(SleepUntil, _seconds.map(lambda seconds: EPOCH + seconds)),
    Call: st.builds(Call, _call_settings, _failures),
    Wait: st.builds(Wait, _events, _seconds),
    Webhook: st.builds(Webhook, _seconds),
    Notify: st.builds(Notify, _events),
}
_KINDS = [Run, Run, Run, Run, Run, Wait, Wait, Sleep, SleepUntil, Call, Webhook, Notify]
_loners = st.builds(Declined, st.booleans()) | st.just(Patch())


@st.composite
def _programs(draw, depth):
    def member(kinds=_KINDS):
        kind = draw(st.sampled_from(kinds + [Invoke, Invoke] * bool(depth)))
        return Invoke(draw(_programs(depth - 1))) if kind is Invoke else draw(_MEMBERS[kind])

    def race():
        members = [member([Wait, Wait, Sleep, SleepUntil, Webhook]) for _ in range(draw(st.integers(2, 3)))]
        # No two may wait for one event.
        return Race({getattr(each, "event", index): each for index, each in enumerate(members)}.values())

    def mapped():
        settings, programs = draw(_settings), draw(st.lists(_programs(0), min_size=1, max_size=4))
        children = [Invoke(replace(each, settings=settings)) for each in programs]
        return Map(children, draw(st.sampled_from([None, 1, 2])))

    def stage():
        if draw(st.sampled_from([False] * 6 + [True])):
            return [draw(_sagas)]
        if special := draw(st.sampled_from([None] * 8 + [race, mapped if depth else race])):
            return special()
        width = draw(st.sampled_from([1, 1, 1, 1, 1, 2, 2, 3, 0]))
        return [member() for _ in range(width)] or [draw(_loners)]

    stages = [stage() for _ in range(draw(st.integers(1, 2 + depth)))]
    if draw(st.sampled_from([False, False, False, True])):
        stages.insert(draw(st.sampled_from(range(len(stages), -1, -1))), [Continue()])
    return Program(stages, draw(_settings), cancels=draw(st.sampled_from([False] * 7 + [True])))


@st.composite
def crowds(draw):
    """Enough short runs for a backlog: of two rival fairness keys, and of a third at some priority."""
    limits = draw(st.none() | st.none() | _limits)
    third = StepSettings(limits, priority=draw(st.sampled_from([5, -5, None])))
    bursts = [("a", StepSettings(limits), 3), ("b", StepSettings(limits), 14), (None, third, 3)]
    return [Program([[Run()]], settings, fairness_key=key) for key, settings, n in bursts for _ in range(n)]


@st.composite
def _roots(draw):
    is_crowd = draw(st.sampled_from([False] * 9 + [True]))
    return draw(crowds() if is_crowd else st.lists(_programs(depth=2), min_size=1, max_size=3))


def _strikes(fault):
    # Commits are many, and batches few.
    opportunities = 60 if "COMMIT" in fault.name else 3 if fault is Fault.BATCH_HALF_FAILS else 20
    return st.sets(st.sampled_from(range(opportunities)), min_size=1, max_size=4)


def scenarios(modes=tuple(Mode), programs=None):
    return st.builds(
        Scenario,
        mode=st.sampled_from(modes),
        programs=_roots() if programs is None else programs,
        faults=st.fixed_dictionaries({}, optional={fault: _strikes(fault) for fault in Fault}),
        events=st.sampled_from([0, 3, 6, 12]),
        cancels=st.sampled_from([0, 0, 1, 2]),
        pauses=st.sampled_from([0, 0, 1, 3]),
        workers=st.integers(1, 3),
        seed=st.integers(0, 2**16),
        goes_on=st.booleans(),
    )
