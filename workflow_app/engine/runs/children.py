"""The steps with many children or members that the engine carries out by itself: races and maps.

A race begins in one transaction and is decided in one, so all replays see the same winner. A map starts its
children in batches, and gathers their results into one entry. Starting and canceling children are chores:
a transaction collects them, and does them together at its end.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from ...conf import conf
from ...execution.listings import Json
from ...host.database import chunks
from ...host.sql import SQL, build
from ...models import EngineEvent, EngineMap, EngineMapItem, EngineMessage, EngineRun, RunProgress
from ...protocol import values
from ...protocol.commands import Contender, Invoker, StartMap, StartRace, StartRun
from ...protocol.history import INVOKE, SLEEPS, STEP, from_base64
from ...protocol.messages import RunAddress, StepAddress, plan_fields, step_fields
from ...protocol.options import RunOptions
from ...protocol.settings import NO_SETTINGS
from ..store import messages, runs
from ..store.formats import new_id
from ..store.transaction import Chore, Transaction
from . import lifecycle

# The most children that one transaction starts or cancels for a map
BATCH_LENGTH = 500


def begin_race(transaction: Transaction, run: EngineRun, race: StartRace) -> None:
    members = race.contenders
    # The plan steps, from this position on, are all that the engine keeps of the race.
    membership = {"race": run.entry_count, "owner": new_id()}
    plans = [_plan(member, transaction.now) for member in members]
    for plan in plans:
        transaction.append(run, values.dumps(plan).encode(), STEP)
    if ended := _won_already(transaction, run, members):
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


def _won_already(transaction: Transaction, run: EngineRun, members: list[Contender]) -> Json | None:
    """The result of a member that a test has stubbed, or else of the one whose event was kept first."""
    for member in members:
        if member.result is not None:
            return {**step_fields(*member.step), **member.result}
    waits = {member.event_id: member.step for member in members if member.event_id}
    kept = EngineEvent.objects.filter(owner__in=[run.identity, run.run_id], event_id__in=waits)
    if event := kept.order_by("id").first():
        runs.consume(transaction.sql, event)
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


def decide_race(transaction: Transaction, run: EngineRun, result: Json) -> str:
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


def begin_map(transaction: Transaction, run: EngineRun, command: StartMap) -> None:
    child, options, total = command.child.run, command.child.options, len(command.payloads)
    row = build(
        EngineMap,
        id=child.run_id,
        run=run.id,
        step=command.step,
        url=child.url,
        depth=child.invoke_count,
        settings=options.settings,
        options={name: value for name, value in options.given.items() if name != "settings"},
        parallelism=min(command.parallelism or total, total),
        total=total,
    )
    transaction.sql.insert([row])
    for some in chunks(range(total), BATCH_LENGTH):
        transaction.sql.insert(
            [
                build(EngineMapItem, id=row.child_id(n), map=row.id, position=n, value=command.payloads[n])
                for n in some
            ]
        )
    transaction.append(run, values.dumps(plan_fields(command.step)).encode(), STEP)
    transaction.chores.append(Chore(Chore.ADVANCE, run, {"owner": row.id}))


def advance_maps(transaction: Transaction, chores: list[Chore]) -> None:
    """A chore with an ``item`` tells how that child ended."""
    by_map = defaultdict(list)
    # A run that is canceled hears of its children only if it is resumed.
    for chore in [each for each in chores if each.run.is_listening]:
        by_map[chore.run, chore.details["owner"]].append(chore.details)
    for (run, map_id), news in by_map.items():
        # There is no row once the map has ended, or has moved to the run that resumes this one.
        for row in transaction.sql.select(EngineMap, "WHERE id = %s AND run = %s", map_id, run.id):
            ends = {row.child_id(each["item"]): each["out"] for each in reversed(news) if "item" in each}
            _keep_results(transaction, row, ends)
            if run.is_live and not run.is_held and row.room:
                _start_batch(transaction, run, row)
                # One message at a time asks for the next batch.
                if row.room and any("item" not in each for each in news):
                    transaction.enqueue_chore(Chore(Chore.ADVANCE, run, {"owner": row.id}))
            _write_counts(transaction, run, row)
            if row.done == row.total:
                _finish_map(transaction, run, row)


def open_children(row: EngineMap) -> list[list[str]]:
    """The ids of those that have started and not been heard of, in batches."""
    items = EngineMapItem.objects.filter(map=row.id, is_done=False, position__lt=row.started)
    return list(chunks(items.order_by("position").values_list("id", flat=True), BATCH_LENGTH))


def abandon_maps(transaction: Transaction, canceled: dict[str, EngineRun]) -> None:
    """The children of these runs' maps are canceled with them. A map stays, in case its run is resumed."""
    for row in transaction.sql.select(EngineMap, "WHERE run IN %s", set(canceled)) if canceled else []:
        for run_ids in open_children(row):
            details = {"owner": row.id, "runIds": run_ids, "isMap": True}
            transaction.chores.append(Chore(Chore.CANCEL, canceled[row.run], details))


def carry_over_maps(
    transaction: Transaction, ended: EngineRun, run: EngineRun, *, was_canceled: bool
) -> None:
    """A map starts no children while its run has ended, and goes on when that is resumed."""
    for row in list(EngineMap.objects.filter(run=ended.id)):
        EngineMap.objects.filter(id=row.id).update(run=run.id)
        transaction.chores.append(Chore(Chore.ADVANCE, run, {"owner": row.id}))
        for run_ids in open_children(row) if was_canceled else ():
            transaction.chores.append(Chore(Chore.RESUME, run, {"owner": row.id, "runIds": run_ids}))


def prune_maps(run_pks: Collection[str]) -> None:
    _delete_maps(list(EngineMap.objects.filter(run__in=run_pks).values_list("id", flat=True)))


def _read_items(sql: SQL, ids: list[str], *fields: str) -> list[EngineMapItem]:
    return sql.select(EngineMapItem, "WHERE id IN %s", ids, only=("id", *fields)) if ids else []


def _keep_results(transaction: Transaction, row: EngineMap, ends: dict[str, str]) -> None:
    """A child that failed and was resumed ends twice. Its first end counts, as with ``invoke``."""
    items = [item for item in _read_items(transaction.sql, list(ends), "is_done") if not item.is_done]
    for item in items:
        item.is_done, item.value = True, ends[item.id]
        row.done, row.size = row.done + 1, row.size + len(item.value)
    transaction.sql.update(items, ("is_done", "value"))


def _start_batch(transaction: Transaction, run: EngineRun, row: EngineMap) -> None:
    positions = range(row.started, row.started + min(row.room, BATCH_LENGTH))
    row.started = positions.stop
    items = _read_items(transaction.sql, [row.child_id(each) for each in positions], "position", "value")
    parent, step, options = run.address, StepAddress(*row.step), RunOptions(row.settings, **row.options)
    starts = [
        StartRun(
            RunAddress(item.id, row.url, None, row.depth),
            item.value.encode(),
            options,
            Invoker(parent, step, {"owner": row.id, "item": item.position}),
        )
        for item in sorted(items, key=lambda item: item.position)
    ]
    lifecycle.start(transaction, starts, run)


def _write_counts(transaction: Transaction, run: EngineRun, row: EngineMap) -> None:
    step, counts = StepAddress(*row.step), values.dumps({"done": row.done, "total": row.total})
    progress = {"created_ms": run.created_ms, "step_number": step.number, "step": step.name}
    progress |= {"value_json": counts, "written_at": transaction.now}
    rows = [build(RunProgress, run_id=run.run_id, **progress)]
    with transaction.sql.together():
        transaction.sql.update([row], ("started", "done", "size"))
        transaction.sql.insert(rows, if_absent=True)
        transaction.sql.update(rows, tuple(progress))


def _finish_map(transaction: Transaction, run: EngineRun, row: EngineMap) -> None:
    result = step_fields(*row.step)
    # Results that no history could hold are not even read. The step then fails its run.
    if row.size <= conf.MAX_HISTORY_SIZE:
        ends = EngineMapItem.objects.filter(map=row.id).order_by("position").values_list("value", flat=True)
        result["out"] = f"[{','.join(ends)}]"
    _delete_maps([row.id])
    lifecycle.add_result(transaction, run, result)


def _delete_maps(map_ids: list[str]) -> None:
    EngineMapItem.objects.filter(map__in=map_ids).delete()
    EngineMap.objects.filter(id__in=map_ids).delete()
