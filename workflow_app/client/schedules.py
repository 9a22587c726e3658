"""The schedules' rows: what the client, the workers and QStash's ticks read of them and do to them.

The rows hold the schedules on both brokers. QStash is told first, so that a refusal changes nothing.
"""

import hashlib
import logging
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from django.utils.translation import gettext_lazy as _

from ..codecs import chain
from ..exceptions import BrokerError
from ..execution.broker import Publisher, broker_class, get_broker
from ..host import clock, targets
from ..host.database import after_commit, chunks, connection, in_callers_transaction, writing
from ..models import Receipt, WorkflowSchedule
from ..protocol import answers, values
from ..protocol.answers import Answer
from ..protocol.commands import StartRun
from ..protocol.requests import Request
from ..protocol.schedules import SCHEDULE_NAME, ScheduleStatus, Ticks
from ..qstash.schedules import HostedSchedules
from .definitions import Definition, check_name, declared, naming

logger = logging.getLogger("workflow_app")

BATCH_LENGTH = 100
# Seconds by which this host's clock may be behind QStash's
CLOCK_SKEW = 20
# Why a tick gets no run
CAUSES = {
    "overtaken": _("a later tick was due before any worker could start it"),
    "late": _("it was older than catch_up when a worker came to it"),
    "overlap": _("the schedule's last run was still live"),
    "paused": _("the schedule was paused"),
    "changed": _("the schedule was changed before its run could start"),
}


def save(definition: Definition) -> None:
    _refuse_declared(definition.name, "Choose another name.")
    _with_transaction(_save, definition)


def _save(definition: Definition) -> None:
    _tell_qstash(definition.name, partial(_send, definition=definition, is_declared=False))
    with changing(definition.name, is_declared=False) as row:
        define(row, definition, is_declared=False)


def remove(name: str) -> bool:
    _refuse_declared(check_name(name), "Remove it there, or pause it.")
    exists = WorkflowSchedule.objects.filter(name=name, is_declared=False).exists()
    _with_transaction(_remove, name)
    return exists


def _remove(name: str) -> None:
    _tell_qstash(name, lambda hosted: hosted.remove(name, is_declared=False))
    with writing():
        WorkflowSchedule.objects.filter(name=name, is_declared=False).delete()


def pause(name: str, *, is_paused: bool) -> None:
    _with_transaction(_pause, *_find(name), is_paused)


def _pause(definition: Definition, is_declared: bool, is_paused: bool) -> None:
    name = definition.name
    _tell_qstash(name, lambda hosted: hosted.pause(name, is_declared=is_declared, is_paused=is_paused))
    with changing(name, is_declared=is_declared) as row:
        if row.paused != is_paused:
            row.paused, definition = is_paused, _in_force(row) or definition
            drop_until(row, definition.ticks, clock.now(), "paused")
            settle(row, definition, clock.now())


def run_now(name: str) -> str:
    """Start a run between the ticks, also if the schedule is paused or its last run is live."""
    definition, _is_declared = _find(name)
    now = clock.now()
    start = definition.start(now, f"{definition.run_id(int(now))}-{secrets.token_hex(3)}")
    _with_transaction(_start, get_broker(), start, name, now)
    return start.run.run_id


def sync() -> tuple[list[str], list[str]]:
    """Put the code's schedules in force. Returns the names of those sent to QStash, and removed there."""
    in_code = declared(strict=True)  # one with a mistake would count as removed
    sent, removed = [], []
    if not broker_class().is_local:
        there = HostedSchedules().listed()
        # Those that were made at run time under another broker, account or address
        made = WorkflowSchedule.objects.filter(is_declared=False)
        lost = [row for row in made if (row.name, False) not in there and row.name not in in_code]
        for definition in [*in_code.values(), *(Definition.load(row.name, row.definition) for row in lost)]:
            name = definition.name
            _tell_qstash(name, partial(_send, definition=definition, is_declared=name in in_code))
            sent.append(name)
        for name, is_declared in sorted(there):
            if is_declared != (name in in_code):
                _tell_qstash(name, partial(HostedSchedules.remove, name=name, is_declared=is_declared))
                removed.append(name)
    declare(in_code)
    return sent, removed


def _with_transaction(operation: Callable[..., object], *arguments: object) -> None:
    """The engine joins the caller's transaction on its database. Anything else waits for the commit."""
    if broker_class().is_local and in_callers_transaction(connection()):
        operation(*arguments)
    else:
        after_commit(partial(operation, *arguments))


def _tell_qstash(name: str, tell: Callable[[HostedSchedules], None]) -> None:
    """The engine needs no telling: its workers read the rows."""
    if not broker_class().is_local:
        with naming(name):
            tell(HostedSchedules())


def _send(hosted: HostedSchedules, definition: Definition, *, is_declared: bool) -> None:
    name = definition.name
    hosted.save(name, definition.url, definition.ticks, definition.payload, is_declared=is_declared)
    if WorkflowSchedule.objects.filter(name=name, paused=True).exists():
        hosted.pause(name, is_declared=is_declared, is_paused=True)


def _in_force(row: WorkflowSchedule) -> Definition | None:
    return Definition.load(row.name, row.definition) if row.definition else None


def _find(name: str) -> tuple[Definition, bool]:
    """A schedule's definition, and whether it is declared."""
    if definition := declared().get(check_name(name)):
        return definition, True
    for row in WorkflowSchedule.objects.filter(name=name).exclude(definition={}):
        return Definition.load(name, row.definition), row.is_declared
    raise ValueError(f"No schedule has the name {name!r}. `manage.py workflow_schedules` lists them.")


def _refuse_declared(name: str, fix: str) -> None:
    if name in declared():
        raise ValueError(f"Schedule {name!r} is declared in the code. {fix}")


def names(search: str = "") -> list[str]:
    rows = WorkflowSchedule.objects.filter(name__icontains=search).exclude(definition={})
    if broker_class().is_local:  # QStash goes on ticking what the code has dropped, until it is told
        rows = rows.filter(is_declared=False)
    in_code = (name for name in declared() if search.lower() in name.lower())
    return sorted({*rows.values_list("name", flat=True), *in_code})


def statuses(only: Collection[str] | None = None) -> list[ScheduleStatus]:
    """It writes nothing, so it also lists what the code declares and nobody has put in force."""
    in_code, now = declared(), clock.now()
    rows = WorkflowSchedule.objects.in_bulk(only)
    found = []
    for name in names() if only is None else only:
        row = rows.get(name) or WorkflowSchedule(name)
        if definition := in_code.get(name) or _in_force(row):
            found.append(_status(row, definition, name in in_code, now))
    return found


def _status(row: WorkflowSchedule, definition: Definition, is_in_code: bool, now: float) -> ScheduleStatus:
    ticks, dropped_at, cause = definition.ticks, row.dropped_at, row.dropped_because
    if row.paused and ticks.latest(now) > row.settled_until:
        dropped_at, cause = ticks.latest(now), "paused"
    return ScheduleStatus(
        name=row.name,
        workflow=targets.workflow_name(definition.url),
        **ticks._asdict(),
        payload=chain.show(definition.payload, "payload"),
        overlap=definition.overlap,
        declared=is_in_code or row.is_declared,
        pending=not definition.is_stored_as(row.definition) if is_in_code else row.is_declared,
        paused=row.paused,
        next_at=None if row.paused else ticks.local(ticks.after(max(now, row.settled_until))),
        last_at=None if row.last_at is None else ticks.local(row.last_at),
        last_run_id=row.last_run_id or None,
        waiting=len(row.waiting),
        dropped_at=None if dropped_at is None else ticks.local(dropped_at),
        dropped_because=str(CAUSES[cause]) if cause else None,
    )


@contextmanager
def changing(name: str, *, is_declared: bool) -> Iterator[WorkflowSchedule]:
    """Its row, which is made if need be, locked in the block, and then saved."""
    with writing():
        rows = WorkflowSchedule.objects.select_for_update()
        row, _is_new = rows.get_or_create(name=name, defaults={"is_declared": is_declared})
        yield row
        row.save(using=rows.db)


def define(row: WorkflowSchedule, definition: Definition, *, is_declared: bool) -> None:
    """Put a definition in force. A new or changed one starts no run for a tick that has passed."""
    if row.is_declared == is_declared and definition.is_stored_as(row.definition):
        return
    old, now = _in_force(row), clock.now()
    if not old or definition.overlap != "queue":
        if row.waiting:
            drop(row, definition.ticks, row.waiting[0], row.waiting[-1], "changed")
        row.waiting, row.first_waiting = [], None
    # A change of catch_up alone is about the very ticks that were missed.
    is_alike = old and replace(definition, catch_up=old.catch_up).is_stored_as(row.definition)
    if old and not is_alike:
        drop_until(row, old.ticks, now, "paused" if row.paused else "changed")
    row.definition, row.is_declared = definition.stored, is_declared
    settle(row, definition, row.settled_until if is_alike else now)


def drop_until(row: WorkflowSchedule, ticks: Ticks, moment: float, cause: str) -> None:
    """Note that the ticks which are owed a run, up to that moment, get none."""
    if row.settled_until and (last := ticks.latest(moment)) > row.settled_until:
        drop(row, ticks, ticks.after(row.settled_until), last, cause)


def drop(row: WorkflowSchedule, ticks: Ticks, first: float, last: float, cause: str) -> None:
    row.dropped_at, row.dropped_because = last, cause
    start, end = (ticks.local(each).isoformat(" ", "seconds") for each in (first, last))
    which = f"The tick of {end} is" if first >= last else f"The ticks from {start} to {end} are"
    logger.warning("Schedule %s: %s dropped, since %s.", row.name, which, CAUSES[cause])


def settle(row: WorkflowSchedule, definition: Definition, moment: float) -> None:
    """Note that no tick up to ``moment`` is owed a run."""
    row.settled_until = max(row.settled_until, moment)
    row.due = None if row.is_declared or row.paused else definition.ticks.after(row.settled_until)


def declare(definitions: Mapping[str, Definition]) -> None:
    """Put the code's schedules in force.

    The rows of other code's schedules lose their definitions, but stay: a worker that has that code goes on
    ticking them, and a pause outlives a rollback.
    """
    in_force = dict(WorkflowSchedule.objects.filter(is_declared=True).values_list("name", "definition"))
    changed = [
        name for name, definition in definitions.items() if not definition.is_stored_as(in_force.get(name))
    ]
    for names in chunks(sorted(changed), BATCH_LENGTH):
        with writing():
            for name in names:
                with changing(name, is_declared=True) as row:
                    define(row, definitions[name], is_declared=True)
    for name in [name for name, stored in in_force.items() if stored and name not in definitions]:
        with writing():
            WorkflowSchedule.objects.filter(name=name, is_declared=True).update(definition={})


def answer_tick(request: Request, broker: Publisher) -> Answer:
    """Start the run of a tick that QStash delivers, once however often it comes."""
    name = request.headers[SCHEDULE_NAME]
    row = WorkflowSchedule.objects.filter(name=name).first() or WorkflowSchedule(name)
    # What QStash was sent goes first: during a deploy, this process may have older code.
    definition = _in_force(row) or declared().get(name)
    if definition is None:
        logger.warning("QStash ticks the unknown schedule %s. Delete it there.", values.printable(name))
        return answers.handled("", "unknown-schedule")
    tick = _tick(definition, request.message_id)
    run_id = definition.run_id(tick)
    if Receipt.objects.filter(key=_key("tick", run_id)).exists():
        return answers.handled(run_id, "duplicate")
    outcome, may_overlap = "started", definition.overlap == "allow" or row.last_run_id in ("", run_id)
    try:
        if row.paused:
            outcome = "paused"
        elif not may_overlap and broker.history(row.last_run_id) is not None:
            outcome = "skipped"
        else:  # QStash drops a start whose run is live, so two deliveries may get here together
            _start(broker, definition.start(tick), name, tick)
    except BrokerError as error:
        logger.warning("Schedule %s: its run could not be started. %s", name, values.printable(error))
        return answers.failed(error)
    if outcome != "started":
        with changing(name, is_declared=True) as row:
            drop(row, definition.ticks, tick, tick, "paused" if row.paused else "overlap")
            row.settled_until = max(row.settled_until, tick)
    Receipt.once(_key("tick", run_id), run_id, lambda: outcome)
    return answers.handled(run_id, outcome)


def _start(broker: Publisher, start: StartRun, name: str, tick: float) -> None:
    broker.publish([start])
    with changing(name, is_declared=True) as row:  # only a declared schedule can lack its row
        if tick >= (row.last_at or 0):
            row.last_at, row.last_run_id = tick, start.run.run_id
        if not broker_class().is_local:  # QStash decides which ticks are owed a run
            row.settled_until = max(row.settled_until, tick)


def _tick(definition: Definition, message_id: str) -> float:
    """The newest tick when the message first came, however late it comes again."""
    tick = definition.ticks.latest(clock.now() + CLOCK_SKEW)
    if not message_id:
        return tick
    key = _key("message", definition.name, message_id)
    return float(Receipt.once(key, definition.run_id(tick), lambda: str(tick)))


def _key(*parts: str) -> str:
    return hashlib.sha256(":".join(parts).encode()).hexdigest()
