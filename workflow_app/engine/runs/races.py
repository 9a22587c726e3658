"""Begins a race and ends it, each in one transaction, so that all replays see the same winner."""

from dataclasses import replace

from ...execution.listings import Json
from ...models import EngineEvent, EngineMessage, EngineRun
from ...protocol import values
from ...protocol.commands import Contender, StartRace
from ...protocol.history import INVOKE, SLEEPS, STEP, from_base64
from ...protocol.messages import plan_fields, step_fields
from ...protocol.settings import NO_SETTINGS
from ..store import messages, runs
from ..store.formats import new_id
from ..store.transaction import Chore, Transaction
from . import lifecycle


def begin(transaction: Transaction, run: EngineRun, race: StartRace) -> None:
    members = race.contenders
    # The plan steps, from this position on, are all that the engine keeps of the race.
    membership = {"race": run.entry_count, "owner": new_id()}
    plans = [_plan(member, transaction.now) for member in members]
    for plan in plans:
        transaction.append(run, values.dumps(plan).encode(), STEP)
    if ended := _won_already(run, members):
        _record_winner(transaction, run, plans, {**ended, **membership})
        return
    timer = _first_due(plans)
    for member, plan in zip(members, plans, strict=True):
        if timer and (member.event_id or plan is timer):
            # Each waiter ends with the race, so an event that comes after the deadline is kept.
            details = {**step_fields(*member.step), **membership}
            fields = {"due": timer["due"], "event_id": member.event_id, "details": details}
            transaction.enqueue(run, EngineMessage.Kind.WAIT, NO_SETTINGS, **fields)
    starts = [
        replace(start, invoker=start.invoker._replace(membership=membership))
        for member in members
        if (start := member.start) and start.invoker
    ]
    if starts:
        lifecycle.start(transaction, starts, run)


def _plan(member: Contender, now: float) -> Json:
    plan = {**plan_fields(member.step), "race": True}
    if member.timing:
        plan["due"] = member.timing.due(now)
    if member.start:
        plan["child"] = member.start.run.run_id
    return plan


def _won_already(run: EngineRun, members: list[Contender]) -> Json | None:
    """The result of a member that a test has stubbed, or else of the one whose event was kept first."""
    for member in members:
        if member.result is not None:
            return {**step_fields(*member.step), **member.result}
    waits = {member.event_id: member.step for member in members if member.event_id}
    kept = EngineEvent.objects.filter(owner__in=[run.id, run.run_id], event_id__in=waits)
    if event := kept.order_by("id").first():
        kept.filter(id=event.id).delete()  # event.delete() would ask the routers
        return {**step_fields(*waits[event.event_id]), "out": event.data}
    return None


def open_plans(transaction: Transaction, run: EngineRun, member: Json) -> list[Json]:
    """The plan steps of a member's race, or none once that is decided."""
    transaction.flush()
    rows = runs.entries_of_type(transaction.sql, run.id, STEP, member["race"])
    entries = [values.decode(from_base64(row.body)) for row in rows]
    is_decided = any(entry.get("stepId") == member["stepId"] for entry in entries)
    return [] if is_decided else entries[: member["concurrent"]]


def _first_due(plans: list[Json]) -> Json | None:
    """The member that wins if nothing happens."""
    return min((plan for plan in plans if "due" in plan), key=lambda plan: plan["due"], default=None)


def decide(transaction: Transaction, run: EngineRun, result: Json) -> str:
    """A member has ended, or the race's deadline has come. Returns the id of the winner's entry."""
    if not (plans := open_plans(transaction, run, result)):
        return ""
    timer = _first_due(plans)
    # A child may end after the deadline, and yet before a worker has noticed that.
    if timer and (
        "waitTimeout" in result or (result["stepType"] == INVOKE and timer["due"] <= transaction.now)
    ):
        ending = {} if timer["stepType"] in SLEEPS else {"waitTimeout": True}
        result = {**_address(timer), **ending, "owner": result["owner"]}
    for waiter in messages.waits_of(transaction.sql, run.id):
        # One that a worker holds will find the race decided.
        if "race" in waiter.details and not waiter.lease:
            transaction.remove(waiter)
    if children := [plan["child"] for plan in plans if "child" in plan]:
        transaction.chores.append(Chore(Chore.CANCEL, run, {"owner": result["owner"], "runIds": children}))
    return _record_winner(transaction, run, plans, result)


def _record_winner(transaction: Transaction, run: EngineRun, plans: list[Json], result: Json) -> str:
    losers = [
        {**_address(plan), "withdrawn": True} for plan in plans if plan["targetStep"] != result["stepId"]
    ]
    winner = {name: value for name, value in result.items() if name != "owner"}
    for fields in (*losers, winner):
        entry = transaction.append(run, values.dumps({**fields, "race": True}).encode(), STEP)
    transaction.enqueue(run, EngineMessage.Kind.DELIVERY, run.settings)
    return entry.message_id


def _address(plan: Json) -> Json:
    return step_fields(plan["targetStep"], plan["stepName"], plan["stepType"], plan["concurrent"])
