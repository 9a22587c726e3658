"""A run's records as one value, read from the database or from an exported file.

The file is versioned JSON without credentials, and docs/replay.md describes it. The fields of the three
dataclasses here are its format.
"""

import hashlib
import json
import re
from base64 import b64decode
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from types import UnionType
from typing import Any, NoReturn, TypeVar, get_args, get_origin, get_type_hints

from django.db import reset_queries
from django.db.models import Exists, OuterRef, QuerySet

from ..client import Client
from ..codecs import chain, encryption
from ..conf import conf
from ..engine.pruning import has_tables
from ..engine.store.histories import load_entries
from ..exceptions import ProtocolError, WorkflowError
from ..execution.broker import Feature, get_broker
from ..host import targets
from ..models import Delivery, EngineEntry, EngineRun, RunStep, WorkflowRun
from ..models.records import LIVE_STATES
from ..protocol import headers as h
from ..protocol import history, values
from ..protocol.history import Entry, History, StepEntry, from_base64, to_base64
from ..protocol.messages import RunAddress
from ..protocol.names import full_run_id
from ..protocol.reports import RunState
from ..protocol.requests import Kind, Request
from ..protocol.results import is_failure
from .redaction import redact_entry, redact_output, with_output

T = TypeVar("T")

FORMAT = "workflow_app.run"
VERSION = 1
# How many live runs are read at a time
BATCH_LENGTH = 500

_UNDER_WAY = (RunStep.State.RUNNING, RunStep.State.SLEEPING, RunStep.State.WAITING)
_WEBHOOK_ID = re.compile(r"evt_[0-9a-f]{32}")
_JSON_TYPES = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}
_KINDS = [kind.value for kind in Kind if kind is not Kind.PLAIN_START]
_hints: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


class NotRecorded(WorkflowError):
    """The records lack what was asked for."""


class BadExport(WorkflowError):
    """A file is no export that this version can read."""


@dataclass(frozen=True)
class RecordedStep:
    number: int
    name: str
    kind: str
    group_size: int
    state: str
    attempts: int
    subject: str
    # Only while its result is published but not yet delivered. After that, the history has it.
    out: str | None
    # Older exports lack it.
    in_race: bool | None = None

    @property
    def has_begun(self) -> bool:
        """Whether it has claimed its place in the run. Asking for settings claims none."""
        return self.attempts > 0 or self.group_size > 1 or self.state in _UNDER_WAY

    @property
    def as_plan(self) -> StepEntry:
        return StepEntry(
            self.number, self.name, self.kind, self.group_size, is_plan=True, in_race=bool(self.in_race)
        )

    @property
    def undelivered_result(self) -> StepEntry | None:
        result = StepEntry(self.number, self.name, self.kind, self.group_size, self.out or None)
        return None if self.out is None else result


@dataclass(frozen=True)
class RecordedDelivery:
    id: int
    kind: str
    message_id: str
    retried: int
    history_length: int
    headers: dict[str, str]
    body: str
    # What happened at the time
    started_at: str
    step_number: int | None
    step_name: str
    decision: str
    status: int
    outcome: str
    error: str
    stack: str


@dataclass(frozen=True)
class Recording:
    run_id: str
    created_ms: int | None
    workflow: str
    url: str
    path: str
    state: str
    labels: list[str]
    # Not known before its first delivery
    headers: dict[str, str] | None
    entries: list[Entry]
    steps: list[RecordedStep]
    deliveries: list[RecordedDelivery]

    def request(self, kind: Kind, supplied: h.Headers) -> Request:
        """A request with the run's address, headers and labels."""
        run = RunAddress(self.run_id, self.url, self.created_ms)
        return Request(kind, run, {**(self.headers or {}), **supplied}, self.labels)

    def explain_missing(self, supplied: h.Headers) -> str:
        """What the workflow was sent but a replay cannot show it, if anything."""
        if self.headers is None and not supplied:
            return "The run's headers are not recorded yet. Supply them with --header."
        headers = {**(self.headers or {}), **supplied}
        if names := sorted(name for name, value in headers.items() if value == h.REDACTED):
            return f"The records do not keep the header {', '.join(names)}. Supply it with --header."
        return "The records do not keep a secret in the run's URL." if h.REDACTED in self.path else ""


def load_run(run_id: str) -> Recording:
    """The newest run of that id, with all its deliveries."""
    run = WorkflowRun.objects.filter(run_id=full_run_id(run_id)).order_by("id").last()
    if run is None:
        raise NotRecorded(
            f"Run {full_run_id(run_id)} is not in the records. It may have been pruned, or RECORD was off."
        )
    return _load(run, run.deliveries.select_related("decision").order_by("started_at", "id"))


def load_delivery(delivery_id: str) -> Recording:
    """The run of one delivery, with that delivery alone. A message id stands for its last attempt."""
    is_number = delivery_id.isascii() and delivery_id.isdecimal() and len(delivery_id) < 19
    found = Delivery.objects.filter(**{"id" if is_number else "message_id": delivery_id})
    delivery = found.select_related("run", "decision").order_by("id").last()
    if delivery is None:
        raise NotRecorded(f"Delivery {delivery_id!r:.80} is not in the records. For a run's id, use --run.")
    return _load(delivery.run, [delivery])


def _load(run: WorkflowRun, delivery_rows: Iterable[Delivery]) -> Recording:
    # In this order, so that the entries of a run that goes on meanwhile cover its deliveries and steps.
    deliveries = list(map(_read_delivery, delivery_rows))
    step_rows = list(run.steps.all())
    entries = _load_entries(run)
    if len(entries) < run.entry_count:
        raise NotRecorded(f"Part of the history of run {run.run_id} has been deleted from the records.")
    payload = Entry(run.first_message_id or "", to_base64(run.payload_json.encode()), history.STEP)
    delivered = {step.number for step in History(entries).steps() if not step.is_plan}
    steps = [_read_step(row, is_delivered=row.number in delivered) for row in step_rows]
    return _read_run(run, entries=entries or [payload], steps=steps, deliveries=deliveries)


def _load_entries(run: WorkflowRun) -> list[Entry]:
    """The records have a copy of QStash's history. The engine's own is redacted as it is read."""
    columns = ("message_id", "body", "call_type")
    copied = [Entry(*row) for row in run.entries.order_by("position").values_list(*columns)]
    if len(copied) >= run.entry_count or not has_tables():
        return copied
    own = EngineRun.objects.filter(run_id=run.run_id, created_ms=run.created_ms or 0).values("id")
    rows = EngineEntry.objects.filter(run__in=own, position__lt=run.entry_count).order_by("position")
    entries = [Entry(*row) for row in rows.values_list(*columns)]
    return [redact_entry(entry, step) for entry, step in _with_steps(entries)]


def _with_steps(entries: list[Entry]) -> list[tuple[Entry, StepEntry | None]]:
    steps = {step.position: step for step in History(entries).steps()}
    return [(entry, steps.get(position)) for position, entry in enumerate(entries)]


def _from_row(kind: type[T], row: Any, **given: Any) -> T:
    """Each field that is not given is the row's column of the same name."""
    return kind(**{name: getattr(row, name) for name in _hints(kind) if name not in given}, **given)


def _read_run(run: WorkflowRun, **given: Any) -> Recording:
    given.setdefault("headers", run.headers if run.entry_count else None)
    path = run.path or targets.local_path(run.url) or ""
    if path and not targets.endpoint_at(path) and Feature.LOCAL_RUNS.is_active:
        view = EngineRun.objects.filter(run_id=run.run_id).values_list("view", flat=True).last()
        targets.remember(path, view)
    return _from_row(Recording, run, path=path, labels=h.read_list(run.labels), **given)


def _read_step(step: RunStep, *, is_delivered: bool = False) -> RecordedStep:
    has_result = step.state == RunStep.State.SUCCEEDED or is_failure(step.output_json)
    return _from_row(RecordedStep, step, out=step.output_json if has_result and not is_delivered else None)


def _read_delivery(row: Delivery) -> RecordedDelivery:
    started_at = row.started_at.isoformat(" ", "seconds")
    decision = row.decision.action if hasattr(row, "decision") else ""
    return _from_row(RecordedDelivery, row, started_at=started_at, decision=decision)


def live_records() -> QuerySet[WorkflowRun]:
    return WorkflowRun.objects.filter(state__in=LIVE_STATES)


def live_recordings() -> Iterator[Recording | None]:
    """One item for each of ``live_records``: ``None`` if the broker says that the run has ended.

    The history is the broker's, which has results that are still to be delivered. Only one is held at a time.
    """
    ask_broker = _ask_engine if Feature.LOCAL_RUNS.is_active else _ask_qstash
    records, last = live_records().defer("payload_json", "error").order_by("id"), 0
    # Runs that start meanwhile are left out, or a busy project's check would never end.
    newest = WorkflowRun.objects.order_by("id").values_list("id", flat=True).last() or 0
    while batch := list(records.filter(id__gt=last, id__lte=newest)[:BATCH_LENGTH]):
        steps = defaultdict(list)
        for step in RunStep.objects.filter(run__in=batch, ended_at__isnull=True):
            steps[step.run_id].append(_read_step(step))
        for record, known in zip(batch, ask_broker(batch), strict=True):
            yield _read_run(record, steps=steps[record.pk], deliveries=[], **known) if known else None
        last = batch[-1].pk
        reset_queries()


def _ask_engine(records: list[WorkflowRun]) -> Iterator[dict[str, Any] | None]:
    live = EngineRun.objects.filter(run_id__in=[record.run_id for record in records], ended_at__isnull=True)
    runs = {(run.run_id, run.created_ms): run for run in live.only("run_id", "created_ms", "headers")}
    for record in records:
        run = runs.get((record.run_id, record.created_ms or 0))
        if run and (entries := load_entries(run)):
            # The records learn a run's headers only from its first delivery.
            yield {"entries": entries, "headers": h.redact_headers(h.users_own(run.headers))}
        else:
            yield None


def _ask_qstash(records: list[WorkflowRun]) -> Iterator[dict[str, Any] | None]:
    for record in records:
        entries = get_broker().history(record.run_id)
        # A live run of that id may be a later one.
        is_same = entries and record.first_message_id in (None, entries[0].message_id)
        yield {"entries": entries} if is_same else None


def unrecorded_runs() -> Iterator[tuple[str, str]]:
    """The id and the workflow of this project's live runs that the broker has and the records lack."""
    if Feature.LOCAL_RUNS.is_active:
        record = live_records().filter(run_id=OuterRef("run_id"), created_ms=OuterRef("created_ms"))
        live = EngineRun.objects.filter(ended_at__isnull=True, is_plain=False).exclude(path="")
        for run_id, path in live.filter(~Exists(record)).values_list("run_id", "path"):
            yield run_id, targets.workflow_name(conf.base_url + path)
        return
    for log in Client().logs(state=RunState.RUNNING):
        # One that someone else has queued is recorded with its first delivery, and has no step to break.
        is_ours = log.steps and log.url.startswith(f"{conf.base_url}/")
        if is_ours and not WorkflowRun.objects.filter(run_id=log.run_id).exists():
            yield log.run_id, targets.workflow_name(log.url)


def write_export(recording: Recording) -> str:
    """In ASCII, so that no shell or locale can change it on its way to a file."""
    paired = _with_steps(recording.entries)
    created = (step.out or "" for _, step in paired if step and step.kind == history.CREATE_WEBHOOK)
    # Whoever has a webhook's URL can wake its run, so its secret part is replaced wherever it occurs.
    disguises = {
        secret: f"evt_redacted_{hashlib.sha256(secret.encode()).hexdigest()[:12]}"
        for out in created
        for secret in _WEBHOOK_ID.findall(out)
    }

    def disguise(text: str) -> str:
        return _WEBHOOK_ID.sub(lambda match: disguises.get(match[0], match[0]), text)

    def disguise_base64(encoded: str) -> str:
        return to_base64(disguise(from_base64(encoded).decode("latin-1")).encode("latin-1"))

    entries = []
    for entry, step in paired:
        # A webhook's request is encoded twice, and a proxy may have put the URL in its headers.
        if step and step.out and step.kind == history.WAIT_FOR_WEBHOOK:
            entry = with_output(entry, disguise_base64(step.out))
        entries.append({**entry._asdict(), "body": disguise_base64(entry.body)})
    document = {"format": FORMAT, "version": VERSION, **asdict(replace(recording, entries=[]))}
    return disguise(json.dumps({**document, "entries": entries}, indent=1))


def decrypted(recording: Recording) -> Recording:
    """With encrypted values, and those that are kept in files, in plain text."""
    (first, _), *others = _with_steps(recording.entries)
    payload = to_base64(chain.escape(chain.unwrap(first.data, "The payload", "payload")))
    reveal = encryption.reveal
    return replace(
        recording,
        headers=recording.headers and {name: reveal(value) for name, value in recording.headers.items()},
        entries=[first._replace(body=payload), *(_decrypted_entry(entry, step) for entry, step in others)],
        steps=[
            replace(step, out=step.out and redact_output(step.kind, chain.open_output(step.kind, step.out)))
            for step in recording.steps
        ],
        deliveries=[
            replace(each, body=chain.opened(each.body), error=reveal(each.error), stack=reveal(each.stack))
            for each in recording.deliveries
        ],
    )


def _decrypted_entry(entry: Entry, step: StepEntry | None) -> Entry:
    if not (step and step.out):
        return entry
    what = f"The result of step {step.name!r}"
    if step.kind in history.EVENT_WAITS:
        out = to_base64(chain.escape(chain.unwrap(from_base64(step.out), what, "event")))
    else:
        chain.unwrap(step.out.encode(), what, None)  # it raises what open_output would pass over
        out = chain.open_output(step.kind, step.out)
    if out == step.out:
        return entry
    # The records could not redact what they could not read.
    return redact_entry(with_output(entry, out), step._replace(out=out))


def read_export(text: str, name: str) -> Recording:
    """``name`` is what an error calls the file."""
    again = "Export the run again with export_workflow_run."
    try:
        document = values.loads(text)
    except ValueError as error:
        raise BadExport(f"{name} is damaged or cut short: it is not JSON ({error}). {again}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BadExport(f"{name} is not an exported run. Make one with export_workflow_run.")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise BadExport(
            f"{name} has format version {version}, but this app reads up to {VERSION}. Upgrade workflow_app."
        )
    try:
        if type(version) is not int or version < 1:
            _refuse("version", "a whole number above 0")
        recording: Recording = _read(Recording, document, "")
        _check(recording)
    except (ValueError, ProtocolError) as error:
        raise BadExport(f"{name} is damaged: {error} {again}") from None
    return recording


def _read(expected: Any, value: Any, place: str) -> Any:
    """``value`` as the annotated type. Unknown fields are ignored, so that a version can gain some."""
    origin, arguments = get_origin(expected), get_args(expected)
    if origin is UnionType:  # always with None
        return None if value is None else _read(arguments[0], value, place)
    plain = origin or (expected if expected in _JSON_TYPES else dict)
    if type(value) is not plain:
        _refuse(place, _JSON_TYPES[plain])
    if origin is list:
        return [_read(arguments[0], item, f"{place}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        return {key: _read(arguments[1], item, f"{place}[{key!r:.80}]") for key, item in value.items()}
    if expected in _JSON_TYPES:
        return value
    prefix = f"{place}." if place else ""
    return expected(*(_read(hint, value.get(key), prefix + key) for key, hint in _hints(expected).items()))


def _check(recording: Recording) -> None:
    full_run_id(recording.run_id)
    if not recording.entries:
        _refuse("entries", "a list that begins with the payload")
    for index, entry in enumerate(recording.entries):
        try:
            b64decode(entry.body, validate=True)
        except ValueError:
            _refuse(f"entries[{index}].body", "base64")
    History(recording.entries).check()
    for index, delivery in enumerate(recording.deliveries):
        place, entry_count = f"deliveries[{index}]", len(recording.entries)
        if delivery.kind not in _KINDS:
            _refuse(f"{place}.kind", f"one of {', '.join(_KINDS)}")
        if not 0 <= delivery.history_length <= entry_count:
            _refuse(f"{place}.history_length", f"at most the number of entries, {entry_count}")
        if delivery.body and not isinstance(values.decode(delivery.body.encode()), dict):
            _refuse(f"{place}.body", "a callback's JSON")


def _refuse(place: str, expected: str) -> NoReturn:
    raise ValueError(f"{place} must be {expected}.")
