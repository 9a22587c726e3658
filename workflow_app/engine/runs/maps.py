"""Starts a map's children in batches, and gathers their results into one entry of the history."""

from collections import defaultdict
from collections.abc import Collection

from ...conf import conf
from ...host.database import chunks
from ...host.sql import SQL, build
from ...models import EngineMap, EngineMapItem, EngineRun, RunProgress
from ...protocol import values
from ...protocol.commands import Invoker, StartMap, StartRun
from ...protocol.history import STEP
from ...protocol.messages import RunAddress, StepAddress, plan_fields, step_fields
from ...protocol.options import RunOptions
from ..store.transaction import Chore, Transaction
from . import lifecycle

# The most children that one transaction starts or cancels for a map
BATCH_LENGTH = 500


def begin(transaction: Transaction, run: EngineRun, command: StartMap) -> None:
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


def advance(transaction: Transaction, chores: list[Chore]) -> None:
    """A chore with an ``item`` tells how that child ended."""
    by_map = defaultdict(list)
    for chore in chores:
        by_map[chore.run, chore.details["owner"]].append(chore.details)
    for (run, map_id), news in by_map.items():
        # There is no row once the map has ended, or has moved to the run that resumes this one.
        for row in transaction.sql.select(EngineMap, "WHERE id = %s AND run = %s", map_id, run.id):
            ends = {row.child_id(each["item"]): each["out"] for each in reversed(news) if "item" in each}
            _keep_results(transaction, row, ends)
            if run.is_live and row.room:
                _start_batch(transaction, run, row)
                # One message at a time asks for the next batch.
                if row.room and any("item" not in each for each in news):
                    transaction.enqueue_chore(Chore(Chore.ADVANCE, run, {"owner": row.id}))
            _write_counts(transaction, run, row)
            if row.done == row.total:
                _finish(transaction, run, row)


def abandon(transaction: Transaction, canceled: dict[str, EngineRun]) -> None:
    """The children of these runs' maps are canceled with them."""
    for row in transaction.sql.select(EngineMap, "WHERE run IN %s", set(canceled)) if canceled else []:
        live = EngineMapItem.objects.filter(map=row.id, is_done=False, position__lt=row.started)
        for run_ids in chunks(list(live.values_list("id", flat=True)), BATCH_LENGTH):
            details = {"owner": row.id, "runIds": list(run_ids)}
            transaction.chores.append(Chore(Chore.CANCEL, canceled[row.run], details))
        _delete([row.id])


def carry_over(transaction: Transaction, failed: EngineRun, run: EngineRun) -> None:
    """A map starts no children while its run has failed, and goes on when that is resumed."""
    for map_id in EngineMap.objects.filter(run=failed.id).values_list("id", flat=True):
        EngineMap.objects.filter(id=map_id).update(run=run.id)
        transaction.chores.append(Chore(Chore.ADVANCE, run, {"owner": map_id}))


def prune(run_pks: Collection[str]) -> None:
    _delete(list(EngineMap.objects.filter(run__in=run_pks).values_list("id", flat=True)))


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


def _finish(transaction: Transaction, run: EngineRun, row: EngineMap) -> None:
    result = step_fields(*row.step)
    # Results that no history could hold are not even read. The step then fails its run.
    if row.size <= conf.MAX_HISTORY_SIZE:
        ends = EngineMapItem.objects.filter(map=row.id).order_by("position").values_list("value", flat=True)
        result["out"] = f"[{','.join(ends)}]"
    _delete([row.id])
    lifecycle.add_result(transaction, run, result)


def _delete(map_ids: list[str]) -> None:
    EngineMapItem.objects.filter(map__in=map_ids).delete()
    EngineMap.objects.filter(id__in=map_ids).delete()
