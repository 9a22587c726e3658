"""Starts runs, sends them events, and looks after them: alike on both brokers."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from datetime import datetime
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

from asgiref.sync import sync_to_async
from django.utils.functional import SimpleLazyObject

from ..codecs import chain, encryption
from ..codecs.chain import open_output
from ..codecs.files import Origin
from ..execution import listings
from ..execution.broker import Feature, get_broker, usable
from ..execution.listings import BROKER_STATES, FailedRun, RunFilter, RunLog, RunStatus, StepLog, Woken
from ..host import targets
from ..host.targets import Target
from ..middleware import carrying
from ..protocol import names, values
from ..protocol.commands import Notify, PinLimits, SetPaused, StartRun
from ..protocol.durations import Duration, to_timestamp
from ..protocol.messages import RunAddress
from ..protocol.names import Key, RunId, as_text, check_token, full_run_id, one_or_many
from ..protocol.options import RunOptions, SettingOptions, StartOptions, TriggerOptions
from ..protocol.reports import RunState
from ..protocol.results import is_failure
from ..protocol.schedules import Schedule, ScheduleStatus
from ..protocol.settings import check_count, check_period
from .definitions import Definition

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from . import following as _following
    from . import schedules as _schedules
    from . import status as _status
    from . import steering as _steering
else:
    # These need the models, so they load on first use: a models module may import the client.
    _following, _schedules, _status, _steering = (
        SimpleLazyObject(partial(import_module, name, __name__))
        for name in (".following", ".schedules", ".status", ".steering")
    )


class Client:
    """Inside a transaction, ``trigger`` and ``notify`` take effect only if it commits."""

    def trigger(
        self,
        target: Target,
        payload: Any = None,
        *,
        run_id: Key | None = None,
        **options: "Unpack[StartOptions]",
    ) -> RunId:
        """Start a run, and return its id. While a run with ``run_id`` is live, no second one starts."""
        run_ids = None if run_id is None else [run_id]
        return cast(RunId, self.trigger_many(target, [payload], run_ids=run_ids, **options)[0])

    def trigger_many(
        self,
        target: Target,
        payloads: Iterable[Any],
        *,
        run_ids: Sequence[Key] | None = None,
        progress: Callable[[int], object] | None = None,
        **given: "Unpack[StartOptions]",
    ) -> list[str]:
        """Start a run for each payload, and return their ids. One bad payload starts none.

        ``progress`` is called with the size of each batch that the broker has taken.
        """
        if isinstance(payloads, str | bytes | Mapping):  # each character or key would start a run
            raise ValueError(f"trigger_many() takes a list of payloads, not {type(payloads).__name__}.")
        url, defaults = targets.resolve(target)
        options = carrying(usable(RunOptions.of(given, StartOptions)).over(defaults))
        if options.unique_for and run_ids is None:
            raise ValueError("unique_for keeps an id taken, so it needs a run_id.")
        if options.debounce and run_ids is not None:
            raise ValueError("A debounced trigger cannot have a run_id: its key says which triggers are one.")
        options, declared = encryption.seal_options(options), targets.declared_type(url, "payload_type")
        bodies = [chain.write(payload, "The payload", "payload", declared).encode() for payload in payloads]
        has_new_ids = run_ids is None and not (options.debounce or options.exclusive)
        if run_ids is None:
            ids = [names.new_run_id() for _ in bodies]
        elif len(ids := list(map(full_run_id, one_or_many(run_ids)))) != len(bodies):
            raise ValueError(f"There are {len(bodies)} payloads, but {len(ids)} run ids.")
        starts = [
            StartRun(RunAddress(each, url), body, options, has_new_id=has_new_ids)
            for each, body in zip(ids, bodies, strict=True)
        ]
        from .sending import (  # it needs the models too, and a proxy would slow each trigger
            start_runs,
            work_if_eager,
        )

        started = start_runs(starts, progress)
        work_if_eager()
        return [*started]

    def notify(
        self,
        event_id: Key,
        event_data: Any = None,
        *,
        run_id: Key | None = None,
        idempotency_key: Key | None = None,
    ) -> Woken | None:
        """Send an event, and return who it woke, or ``None`` if it is put off until the commit.

        With ``run_id`` it is kept until that run waits for it. Without, nobody who waits later gets it.
        """
        event_id = names.check_event_id(event_id)
        full_id = None if run_id is None else full_run_id(run_id)
        data = chain.write_event(event_data, "The event's data")
        key = None
        if idempotency_key is not None:
            Feature.EVENT_KEYS.require()
            key = names.check_text_key(idempotency_key, "idempotency key")
        from .sending import send_event

        return send_event(Notify(event_id, data, full_id, key))

    def status(self, run_id: Key) -> RunStatus:
        """Where a run stands, or the run that continues it. Raises ``RunNotFound``."""
        return _status.status(full_run_id(run_id))

    def result(self, run_id: Key, *, timeout: Duration | None = None) -> Any:
        """Wait for a run's result. Raises ``RunFailed``, ``RunCanceled`` or ``TimeoutError``."""
        wait = _status.Wait(run_id, timeout)
        while (pause := wait.next_pause()) is not None:
            time.sleep(pause)
        return wait.result

    def stream(
        self, run_id: Key, *, after: int | None = None, timeout: Duration | None = None
    ) -> Iterator[listings.StreamEvent]:
        """What a run's steps emit after that offset, as it comes, up to an event for the run's end."""
        with closing(_following.follow(_following.Reader(run_id, after, timeout))) as events:
            yield from filter(None, events)

    async def astream(
        self, run_id: Key, *, after: int | None = None, timeout: Duration | None = None
    ) -> AsyncIterator[listings.StreamEvent]:
        async with aclosing(_following.afollow(_following.Reader(run_id, after, timeout))) as events:
            async for event in events:
                if event:
                    yield event

    async def atrigger(
        self, target: Target, payload: Any = None, **options: "Unpack[TriggerOptions]"
    ) -> RunId:
        return await sync_to_async(self.trigger)(target, payload, **options)

    async def anotify(
        self,
        event_id: Key,
        event_data: Any = None,
        *,
        run_id: Key | None = None,
        idempotency_key: Key | None = None,
    ) -> Woken | None:
        return await sync_to_async(self.notify)(
            event_id, event_data, run_id=run_id, idempotency_key=idempotency_key
        )

    async def astatus(self, run_id: Key) -> RunStatus:
        return await sync_to_async(self.status)(run_id)

    async def aresult(self, run_id: Key, *, timeout: Duration | None = None) -> Any:
        wait = _status.Wait(run_id, timeout)
        while (pause := await sync_to_async(wait.next_pause)()) is not None:
            await asyncio.sleep(pause)
        return wait.result

    def waiters(self, event_id: Key) -> list[listings.Waiter]:
        """The runs that are waiting for an event."""
        return get_broker().waiters(names.check_event_id(event_id))

    def cancel(
        self, *run_ids: Key, workflow: Target | None = None, children: bool = False, force: bool = False
    ) -> int:
        """Cancel these runs, or all live runs of ``workflow``, and return how many were live.

        The id of a run that was resumed or restarted stands for the run that continues it.
        With ``children``, all their descendants are canceled and counted too. On the engine,
        a run in a saga first executes its undos, even if it has failed, unless ``force`` is set.
        """
        if children and workflow is not None and not run_ids:
            live = self.logs(workflow=workflow, state="running", page_size=100)
            run_ids, workflow = tuple(log.run_id for log in live)[::-1], None
        if workflow is None:
            cancel = _steering.cancel_families if children else _steering.cancel_runs
            return cancel(list(dict.fromkeys(map(full_run_id, run_ids))), force=force)
        if run_ids:
            raise ValueError("Give run ids or a workflow, not both.")
        return _steering.cancel_workflow(targets.resolve(workflow)[0], force=force)

    def logs(
        self,
        run_id: Key | Iterable[Key] | None = None,
        *,
        workflow: Target | None = None,
        state: str | None = None,
        label: Key | Iterable[Key] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        page_size: int | None = None,
    ) -> Iterator[RunLog]:
        """Runs with their steps, newest first, as the broker knows them."""
        runs = _filter(run_id, workflow, label, since, until, page_size)
        if state is not None and state not in BROKER_STATES:
            raise ValueError(f"A broker knows the states {', '.join(BROKER_STATES)}, not {state!r}.")
        logs = get_broker().logs(replace(runs, state=RunState(state) if state else None))
        return (_open_log(log, fetch=run_id is not None) for log in logs)

    def failed(
        self,
        run_id: Key | Iterable[Key] | None = None,
        *,
        workflow: Target | None = None,
        label: Key | Iterable[Key] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        page_size: int | None = None,
    ) -> Iterator[FailedRun]:
        """The failed runs that can be resumed or restarted."""
        runs = get_broker().failed(_filter(run_id, workflow, label, since, until, page_size))
        return (_open_failed(run, fetch=run_id is not None) for run in runs)

    def resume(self, run_id: Key, **settings: "Unpack[SettingOptions]") -> str:
        """Continue a failed or canceled run from where it stopped, and return its new id."""
        return _steering.retry(run_id, RunOptions.of(settings, SettingOptions), restart=False)

    def restart(self, run_id: Key, *, force: bool = False, **settings: "Unpack[SettingOptions]") -> str:
        """Start a failed run again with its payload, and return its new id.

        Here and below, ``force`` passes over the undos that a failed run has still to do.
        """
        return _steering.retry(run_id, RunOptions.of(settings, SettingOptions), restart=True, force=force)

    def rerun(self, run_id: Key, *, from_step: str, force: bool = False) -> str:
        """Start a run from an ended one, with its results before that step, and return the new run's id."""
        Feature.RERUN.require()
        return get_broker().rerun(full_run_id(run_id), names.check_step_name(from_step), force=force).run_id

    def discard(self, run_id: Key, *, force: bool = False) -> None:
        """Give a failed run up, so that it can no longer be resumed."""
        _steering.discard(run_id, force=force)

    def schedule(self, name: Key, target: Target, schedule: Schedule) -> None:
        """Start runs of ``target`` on a schedule. It replaces a schedule of that name."""
        _schedules.save(Definition.of(as_text(name), target, schedule, carries=True))

    def unschedule(self, name: Key) -> bool:
        """Remove a schedule, and return whether there was one. Its live runs go on."""
        return _schedules.remove(as_text(name))

    def schedules(self) -> list[ScheduleStatus]:
        """Those in the code and those made at run time, by name."""
        return _schedules.statuses()

    def pause(
        self,
        *,
        key: Key | None = None,
        queue: str | None = None,
        workflow: Target | None = None,
        schedule: Key | None = None,
        run_id: Key | None = None,
    ) -> None:
        """Let nothing start under a key, in a queue, of a workflow or run, or by a schedule. Steps finish."""
        _pause(key, queue, workflow, schedule, run_id, is_paused=True)

    def unpause(
        self,
        *,
        key: Key | None = None,
        queue: str | None = None,
        workflow: Target | None = None,
        schedule: Key | None = None,
        run_id: Key | None = None,
    ) -> None:
        _pause(key, queue, workflow, schedule, run_id, is_paused=False)

    def flow_keys(self, search: Key = "") -> list[listings.FlowKey]:
        """The flow-control keys whose name contains ``search``, with their limits and load."""
        return get_broker().flow_keys(as_text(search))

    def queues(self) -> list[listings.Queue]:
        """The queues that have due messages or a worker, or are paused. QStash has none."""
        return get_broker().queues()

    def paused_workflows(self) -> list[str]:
        return get_broker().paused_workflows()

    def set_limit(
        self,
        key: Key,
        *,
        parallelism: int | None = None,
        rate: int | None = None,
        period: Duration | None = None,
    ) -> None:
        """Override those of the code's limits that are given, until ``reset_limit``."""
        get_broker().pin(pin(as_text(key), parallelism, rate, period))

    def reset_limit(self, key: Key) -> None:
        get_broker().pin(PinLimits(check_token(key, "flow-control key")))


def _filter(
    run_id: Key | Iterable[Key] | None,
    workflow: Target | None,
    label: Key | Iterable[Key] | None,
    since: datetime | None,
    until: datetime | None,
    page_size: int | None,
) -> RunFilter:
    return RunFilter(
        run_ids=None if run_id is None else [full_run_id(each) for each in one_or_many(run_id)],
        url=None if workflow is None else targets.resolve(workflow)[0],
        labels=None if label is None else names.check_labels(label),
        since_ms=None if since is None else int(to_timestamp(since) * 1000),
        until_ms=None if until is None else int(to_timestamp(until) * 1000),
        page_size=page_size or None,
    )


def _open_log(log: RunLog, *, fetch: bool) -> RunLog:
    """With its values decrypted. Without ``fetch``, a large value stays a reference."""
    return replace(
        log,
        payload=_open(log.payload, log.stored_payload, "payload", fetch),
        result=_open(log.result, log.stored_result, "result", fetch),
        error=log.error and encryption.reveal(log.error),
        steps=[_open_step(step, fetch) for step in log.steps],
        failed_attempts=[
            replace(each, message=encryption.reveal(each.message)) for each in log.failed_attempts
        ],
    )


def _open_failed(run: FailedRun, *, fetch: bool) -> FailedRun:
    payload = _open(run.payload, run.stored_payload, "payload", fetch)
    return replace(run, payload=payload, message=encryption.reveal(run.message))


def _open(decoded: object, stored: str, origin: Origin, fetch: bool) -> object:
    return chain.show(stored, origin, fetch=fetch) if chain.is_wrapped(stored) else decoded


def _open_step(step: StepLog, fetch: bool) -> StepLog:
    stored = step.entry.out
    if not stored or (out := open_output(step.kind, stored, fetch=fetch)) is stored:
        return step
    output = values.decode(out)
    return replace(step, output=next(iter(output.values())) if is_failure(stored) else output)


def _pause(
    key: Key | None,
    queue: str | None,
    workflow: Target | None,
    schedule: Key | None,
    run_id: Key | None,
    *,
    is_paused: bool,
) -> None:
    if [key, queue, workflow, schedule, run_id].count(None) != 4:
        raise ValueError("Give one of key, queue, workflow and schedule, or a run_id.")
    if run_id is not None:
        Feature.RUN_PAUSES.require()
        get_broker().pause_run(full_run_id(run_id), is_paused=is_paused)
    elif schedule is None:
        get_broker().pause(pause(as_text(key), queue, workflow, is_paused=is_paused))
    else:
        _schedules.pause(as_text(schedule), is_paused=is_paused)


def pause(key: str | None, queue: str | None, workflow: Target | None, *, is_paused: bool) -> SetPaused:
    """The command for the one of the three that is given."""
    if key is None:
        Feature.PAUSES.require()
    if queue is not None:
        return SetPaused(names.queue_key(check_token(queue, "queue name")), is_paused)
    if workflow is not None:
        return SetPaused(names.workflow_key(targets.name_of(workflow)), is_paused)
    return SetPaused(check_token(key, "flow-control key"), is_paused)


def pin(key: str, parallelism: int | None, rate: int | None, period: Duration | None) -> PinLimits:
    if parallelism is None and rate is None:
        raise ValueError("Give a parallelism, a rate or both.")
    if period is not None and rate is None:
        raise ValueError("A period is that of a rate. Give the rate too.")
    for name, limit in (("parallelism", parallelism), ("rate", rate)):
        # To FlowControl, 0 is no limit: the opposite of what an operator would mean by it.
        if limit is not None and not check_count(limit, name):
            raise ValueError(f"{name} must be 1 or more. To let nothing start, pause the key.")
    seconds = None if period is None else check_period(period)
    return PinLimits(check_token(key, "flow-control key"), parallelism, rate, seconds)
